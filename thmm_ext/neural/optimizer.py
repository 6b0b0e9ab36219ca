"""The optimiser and learning-rate schedule of the networks."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.optim.adamw import adamw  # constructing a `torch.optim.AdamW` imports torch._dynamo, which is slow

from thmm_ext.neural.threads import Map

ADAM_RATE, MUON_RATE, WEIGHT_DECAY = 4e-3, 0.02, 0.05
ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.98, "eps": 1e-8, "amsgrad": False, "maximize": False}


class Optimizer:
    """Muon for the `hidden` matrices and AdamW for the rest, with linear warm-up and decay over `steps`."""

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        hidden: Iterable[torch.Tensor],
        steps: int,
        rate_scale: float = 1,
        decay: float = WEIGHT_DECAY,
    ) -> None:
        self.parameters, self.steps, self.rate_scale, self.done = list(parameters), steps, rate_scale, 0
        self.hidden, self.decay = {id(weight) for weight in hidden}, decay
        self.moments = [(torch.zeros_like(w), torch.zeros_like(w), w.new_zeros(())) for w in self.parameters]

    def step(self, *gradients: Sequence[torch.Tensor], run: Map = map) -> None:
        """Each argument holds a gradient for every parameter, from one part of the batch."""
        share, self.done = self.done / self.steps, self.done + 1
        rate = self.rate_scale * min(self.done / (0.08 * self.steps), (1 - share) / 0.7, 1)
        largest_first = sorted(range(len(self.parameters)), key=lambda i: -self.parameters[i].numel())

        def update(numbers: list[int]) -> None:
            with torch.no_grad():
                for i in numbers:
                    self._update(i, sum((part[i] for part in gradients[1:]), gradients[0][i]), rate)

        list(run(update, [largest_first[i :: len(gradients)] for i in range(len(gradients))]))

    def _update(self, i: int, gradient: torch.Tensor, rate: float) -> None:
        weight, (mean, square, count) = self.parameters[i], self.moments[i]
        if id(weight) in self.hidden:
            move = _orthogonalized(gradient.lerp(mean.lerp_(gradient, 0.1), 0.9))
            weight.mul_(1 - rate * MUON_RATE * self.decay).add_(move, alpha=-rate * MUON_RATE)
        else:
            options: dict[str, Any] = ADAM | {"lr": rate * ADAM_RATE, "weight_decay": self.decay}
            adamw([weight], [gradient], [mean], [square], [], [count], foreach=False, **options)


def _orthogonalized(gradient: torch.Tensor) -> Any:
    """Four Newton-Schulz steps. torch's own Muon takes them in bfloat16, which most processors emulate."""
    tall = gradient.shape[0] > gradient.shape[1]
    x = (gradient.T if tall else gradient) / (gradient.norm() + 1e-7)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x
