"""An emission whose mean and variance a small network predicts from the frames before."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from thmm_ext.emissions import tails
from thmm_ext.emissions.conditional import ConditionalEmission
from thmm_ext.emissions.frames import placeholder_moments
from thmm_ext.inference import arguments
from thmm_ext.neural.layers import uniform_weights
from thmm_ext.neural.optimizer import Optimizer
from thmm_ext.neural.threads import one_thread

BATCH = 256
NEGLIGIBLE = 1e-8  # of the largest weight; such frames are not kept
REACH = 3.0  # the network changes a deviation by at most exp(REACH) times


class NeuralNormal(ConditionalEmission):
    """A diagonal Gaussian whose mean and deviation depend on the `order` frames before, through a linear
    term and one hidden layer of `width` units.

    It starts as a linear autoregression. Each M-step takes `steps` of gradient descent and keeps them only if
    they raise the weighted likelihood, so EM stays monotone. Until then it holds the E-step's frames.
    """

    def __init__(
        self,
        order: int = 1,
        width: int = 32,
        steps: int = 50,
        random_state: Any = 0,
        initial: Any = None,
        frozen: bool = False,
    ) -> None:
        super().__init__(order, initial, frozen=frozen)
        self.width, self.steps = arguments.count("width", width), arguments.count("steps", steps)
        self.seed, self.updates = int(arguments.generator(random_state).integers(2**31)), 0
        self.has_parameters = False
        self._held: list[tuple[torch.Tensor, ...]] = []

    @property
    def n_parameters(self) -> int:
        """The network's weights. The buffers only rescale them, or repeat the linear term."""
        return sum(
            weights.numel() for weights in (self.hidden, self.output) if not getattr(weights, "frozen", False)
        )

    def log_probability(self, X: torch.Tensor, past: torch.Tensor) -> torch.Tensor:
        means, logs = self._predict(past)
        return -(0.5 * ((X - means) / logs.exp()).square() + logs + 0.5 * math.log(2 * math.pi)).sum(1)

    def sample(self, past: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        means, logs = self._predict(past)
        noise = torch.randn(means.shape, generator=generator, dtype=means.dtype, device=means.device)
        return means + logs.exp() * noise

    def _tails(self, X: torch.Tensor, past: torch.Tensor) -> tails.Tails:
        means, logs = self._predict(past)
        return tails.normal((X - means).numpy(force=True), (2 * logs).exp().numpy(force=True))

    def summarize(self, X: torch.Tensor, past: torch.Tensor, sample_weight: torch.Tensor) -> None:
        kept = sample_weight > NEGLIGIBLE * sample_weight.max()
        self._held = [*self._held, (X[kept], past[kept], sample_weight[kept])]

    def _reset_cache(self) -> None:
        self._held = []

    def from_summaries(self) -> None:
        held, self._held = self._held, []
        if not sum(len(part[0]) for part in held):
            return
        X, past, weights = _distinct(*map(torch.cat, zip(*held, strict=True)))
        weights, rng = weights / weights.sum(), np.random.default_rng([self.seed, self.updates])
        self.updates += 1
        with one_thread():
            if self.has_parameters:
                self._descend(X, past, weights, rng)
            else:
                self._start(X, past, weights, rng)

    def _inputs(self, past: torch.Tensor) -> torch.Tensor:
        return nn.functional.pad(((past - self.centre) / self.unit).flatten(1), (0, 1), value=1.0)

    def _predict(self, past: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.has_parameters:
            raise ValueError("This NeuralNormal has no parameters yet. Train it in a TemporalHMM.")
        inputs = self._inputs(past)
        seen = torch.cat([(inputs @ self.hidden.T).tanh(), inputs], 1)
        shift, scale = (seen @ self.output.T).chunk(2, 1)
        means = self.centre + inputs @ self.regression + self.deviation * shift
        return means, self.deviation.log() + REACH * (scale / REACH).tanh()

    def _start(self, X: torch.Tensor, past: torch.Tensor, weights: torch.Tensor, rng: Any) -> None:
        centre, variance = (X.new_tensor(moment) for moment in placeholder_moments(X.numpy(force=True)))
        self.register_buffer("centre", centre)
        self.register_buffer("unit", variance.sqrt())
        inputs, self.d = self._inputs(past), X.shape[1]
        n, weighted = inputs.shape[1], inputs.T * weights
        ridge = weights.square().sum() * 1e-2 * torch.eye(n).to(X)
        self.register_buffer(
            "regression", torch.linalg.solve(weighted @ inputs + ridge, weighted @ (X - centre))
        )
        errors = weights @ (X - centre - inputs @ self.regression).square()
        self.register_buffer("deviation", (errors + variance * ridge[0, 0]).sqrt())
        self.hidden = nn.Parameter(
            3 * uniform_weights(rng, self.width, n).detach().to(X), requires_grad=False
        )
        self.output = nn.Parameter(X.new_zeros(2 * self.d, self.width + n), requires_grad=False)
        self.has_parameters = True

    def _descend(self, X: torch.Tensor, past: torch.Tensor, weights: torch.Tensor, rng: Any) -> None:
        own = [self.hidden, self.output]
        old, asked = [weight.detach().clone() for weight in own], [weight.requires_grad for weight in own]
        optimizer = Optimizer(own, [], self.steps, rate_scale=8 / math.sqrt(self.updates), decay=0)
        with torch.no_grad():
            before = weights @ self.log_probability(X, past)
        with torch.enable_grad():
            for weight in own:
                weight.requires_grad_(True)
            for rows in rng.choice(len(X), (self.steps, BATCH), p=weights.numpy(force=True)):
                optimizer.step(torch.autograd.grad(-self.log_probability(X[rows], past[rows]).mean(), own))
        with torch.no_grad():
            gained = weights @ self.log_probability(X, past) >= before
            for weight, value, flag in zip(own, old, asked, strict=True):
                weight.requires_grad_(flag).copy_(weight if gained else value)


def _distinct(X: torch.Tensor, past: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each frame and past once, with the weight of all its copies, in an order set by its values. Minibatches
    then depend neither on the order of the sequences nor on whether a weight stands for repeats."""
    rows = torch.cat([X, past.flatten(1)], 1).numpy(force=True)
    order = np.lexsort([(rows * np.sqrt(np.arange(2, rows.shape[1] + 2))).sum(axis=1), rows[:, 0]])
    firsts = np.flatnonzero(np.append(True, np.diff(rows[order], axis=0).any(axis=1)))
    totals = np.add.reduceat(weights.numpy(force=True)[order], firsts)
    return X[order[firsts]], past[order[firsts]], weights.new_tensor(totals)
