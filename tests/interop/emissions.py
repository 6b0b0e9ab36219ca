"""One emission, x = rho * previous + noise, in the styles that people write it in."""

import math

import torch
from pomegranate.distributions import Normal

import thmm_ext as te


class Drift(te.ConditionalEmission):
    """Buffers, and a constructor."""

    def __init__(self, rho=0.0, **options):
        super().__init__(order=1, **options)
        self.register_buffer("rho", torch.tensor(rho))
        self.register_buffer("variance", torch.tensor(1.0))
        self.register_buffer("sums", torch.zeros(4))

    def log_probability(self, X, past):
        errors = X - self.rho * past[:, 0]
        return -0.5 * (
            errors**2 / self.variance + math.log(2 * math.pi) + torch.as_tensor(self.variance).log()
        ).sum(dim=1)

    def moments(self, X, past, weights):
        before = past[:, 0]
        return torch.stack([weights @ part.sum(dim=1) for part in (X**0, X * X, X * before, before * before)])

    def summarize(self, X, past, sample_weight):
        self.sums += self.moments(X, past, sample_weight)

    def estimates(self):
        n, xx, xy, yy = self.sums
        return xy / yy, (xx - xy**2 / yy) / n

    def from_summaries(self):
        self.rho, self.variance = self.estimates()
        self.sums.zero_()

    def sample(self, past, generator):
        noise = torch.randn(past[:, 0].shape, generator=generator, dtype=past.dtype)
        return self.rho * past[:, 0] + self.variance**0.5 * noise


class Bare(Drift):
    """No constructor, plain numbers, and sums that appear when first needed."""

    __init__ = te.ConditionalEmission.__init__
    rho, variance, sums = 0.0, 1.0, None

    def summarize(self, X, past, sample_weight):
        added = self.moments(X, past, sample_weight)
        self.sums = added if self.sums is None else self.sums + added

    def from_summaries(self):
        self.rho, self.variance = map(float, self.estimates())
        self.sums = None


class Attributes(Drift):
    """float32 tensors as plain attributes, one of them a matrix."""

    def __init__(self):
        te.ConditionalEmission.__init__(self)
        self.rho, self.variance, self.sums, self.turn = (
            torch.zeros(()),
            torch.ones(()),
            torch.zeros(4),
            torch.eye(2),
        )

    def log_probability(self, X, past):
        return super().log_probability(X @ self.turn, past)


class Parameters(Drift):
    """float32 nn.Parameters, which the sums depend on and the update writes in place."""

    def __init__(self):
        te.ConditionalEmission.__init__(self)
        self.rho, self.variance = torch.nn.Parameter(torch.zeros(())), torch.nn.Parameter(torch.ones(()))
        self.sums = 0

    def summarize(self, X, past, sample_weight):
        self.sums = self.sums + self.moments(X, past, sample_weight) + 0 * self.rho

    def from_summaries(self):
        self.rho[...], self.variance[...] = self.estimates()
        self.sums = 0


STYLES = [Drift, Bare, Attributes, Parameters]


def drifting(n=12, length=120, seed=0):
    """Two regimes, with rho 0.9 and -0.7."""
    return te.TemporalHMM(
        [Drift(rho, initial=Normal([0.0, 0.0], [1.0, 1.0], "diag")) for rho in (0.9, -0.7)],
        [[0.97, 0.03], [0.03, 0.97]],
    ).sample(n, length, seed)
