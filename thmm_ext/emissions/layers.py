"""What the small networks share: seeded layers, their optimiser, and one thread for each task."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from thmm_ext.inference.threads import in_parallel

Map = Callable[[Any, Any], Iterable[Any]]
ADAM_RATE, MUON_RATE, DECAY = 4e-3, 0.02, 0.05


_lock = threading.Lock()
_limited: dict[int, int] = {}  # the threads inside `one_thread`, and the count that they will restore


@contextmanager
def one_thread() -> Iterator[None]:
    """Run torch's operations on the calling thread alone.

    Its own threads spin while they wait, which made these small networks 50 times slower on a busy machine.
    """
    if (ident := threading.get_ident()) in _limited:
        yield
        return
    with _lock:
        # A new thread starts with the count that any other set last, so only the first to come can be asked.
        _limited[ident] = next(iter(_limited.values()), torch.get_num_threads())
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            torch.set_num_threads(_limited.pop(ident))


@contextmanager
def side_by_side() -> Iterator[Map]:
    """A `map` over two threads where there are cores for them. Results do not depend on whether there are."""
    alone = in_parallel() or torch.get_num_threads() < 2
    with one_thread(), ThreadPoolExecutor(1) as helper:
        if alone:
            yield map
            return

        def shared(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
            others = [helper.submit(function, item) for item in items[1:]]
            return [function(items[0]), *(other.result() for other in others)]

        helper.submit((limit := ExitStack()).enter_context, one_thread())
        try:
            yield shared
        finally:
            helper.submit(limit.close)


def drawn(rng: np.random.Generator, n_out: int, n_in: int) -> nn.Parameter:
    """Starting weights. torch's own layers would draw them from its global generator."""
    return nn.Parameter(torch.from_numpy(rng.uniform(-1, 1, (n_out, n_in)) / math.sqrt(n_in)).float())


class Convolution(nn.Module):
    """A dilated convolution down the rows of (rows, channels), with zeros beyond both ends."""

    def __init__(
        self, rng: np.random.Generator, n_in: int, n_out: int, taps: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        self.taps, self.dilation = taps, dilation
        self.weight = drawn(rng, n_out, taps * n_in)
        self.bias = nn.Parameter(torch.zeros(n_out, dtype=torch.float32))

    def convolve(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        # Seen as an image with its channels last, the rows reach the fastest kernels without a copy.
        image = x[None, None].permute(0, 3, 1, 2)
        weight = self.weight.view(len(self.weight), 1, self.taps, -1).permute(0, 3, 1, 2)
        reach = self.dilation * (self.taps // 2)
        out = functional.conv2d(image, weight, bias, padding=(0, reach), dilation=(1, self.dilation))
        return out.permute(0, 2, 3, 1).reshape(len(x), -1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.convolve(x, self.bias)


class Layer(Convolution):
    """A convolution, batch normalisation and a ReLU."""

    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(
        self, rng: np.random.Generator, n_in: int, n_out: int, taps: int = 1, dilation: int = 1
    ) -> None:
        super().__init__(rng, n_in, n_out, taps, dilation)
        self.gain = nn.Parameter(torch.ones_like(self.bias))
        self.register_buffer("mean", torch.zeros_like(self.bias))
        self.register_buffer("variance", torch.ones_like(self.bias))

    def forward(self, x: torch.Tensor, track: bool = True) -> torch.Tensor:
        """Of the threads that share a training step, only one may `track` the running statistics."""
        mean, variance = (self.mean, self.variance) if track else (None, None)
        x = self.convolve(x, None)
        return functional.batch_norm(x, mean, variance, self.gain, self.bias, self.training, 0.05).relu_()


class Optimizer:
    """Muon for the hidden matrices and AdamW for the rest, warmed up, held, and run down over `steps`."""

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        hidden: Iterable[torch.Tensor],
        steps: int,
        pace: float = 1,
        decay: float = DECAY,
    ) -> None:
        self.parameters, self.steps, self.pace, self.done = list(parameters), steps, pace, 0
        self.hidden, self.decay = {id(weight) for weight in hidden}, decay
        self.means, self.squares = ([torch.zeros_like(w) for w in self.parameters] for _ in range(2))

    def step(self, *gradients: Sequence[torch.Tensor], run: Map = map) -> None:
        """Each argument holds a gradient for every parameter, from one part of the batch."""
        share, self.done = self.done / self.steps, self.done + 1
        rate = self.pace * min(self.done / (0.08 * self.steps), (1 - share) / 0.7, 1)
        largest_first = sorted(range(len(self.parameters)), key=lambda i: -self.parameters[i].numel())

        def update(numbers: list[int]) -> None:
            with torch.no_grad():
                for i in numbers:
                    self._update(i, sum((part[i] for part in gradients[1:]), gradients[0][i]), rate)

        list(run(update, [largest_first[i :: len(gradients)] for i in range(len(gradients))]))

    def _update(self, i: int, gradient: torch.Tensor, rate: float) -> None:
        weight, mean = self.parameters[i], self.means[i].lerp_(gradient, 0.1)
        if id(weight) in self.hidden:
            rate, move = rate * MUON_RATE, _orthogonalized(gradient.lerp(mean, 0.9))
        else:
            spread = self.squares[i].lerp_(gradient.square(), 0.02).sqrt().add_(1e-8)
            rate, move = (
                rate * ADAM_RATE,
                mean / spread * ((1 - 0.98**self.done) ** 0.5 / (1 - 0.9**self.done)),
            )
        weight.mul_(1 - rate * self.decay).add_(move, alpha=-rate)


def _orthogonalized(gradient: torch.Tensor) -> Any:
    """Four Newton-Schulz steps. torch's own Muon takes them in bfloat16, which most processors emulate."""
    tall = gradient.shape[0] > gradient.shape[1]
    x = (gradient.T if tall else gradient) / (gradient.norm() + 1e-7)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x
