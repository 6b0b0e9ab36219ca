"""What a stationary start asks of an HMM, and what it means where states have explicit durations.

There the first state is drawn by its long-run share of the frames, and begins a stay. Those shares are stationary
for a chain that leaves each state for the same others, at the rate of one over its mean duration.
"""

import math
from typing import Any

import numpy as np
import torch

from thmm_ext.inference.batch import Float64Array
from thmm_ext.models.markov.stationary import Elimination, tracked_stationary


def require_endless(topology: str, ends: Any, normalized: bool) -> None:
    """Raise an error for a chain that has no stationary distribution."""
    if topology == "left-right" or ends is not None:
        raise ValueError(
            'starts="stationary" is for a chain that runs for ever, but one with '
            f"{'ends' if topology == 'ergodic' else 'the left-right topology'} finishes. Leave out one or the other."
        )
    if not normalized:
        raise ValueError(
            'starts="stationary" needs edges that are probabilities. Leave out normalized=False.'
        )


class Stays:
    """The stationary `shares` for log probabilities of the next state (n, n) and log hazards (n, D, 2)."""

    def __init__(self, switch: Float64Array, hazards: Float64Array) -> None:
        # The frames that a stay spends at each age. The last age repeats until the stay ends.
        self.spent = np.exp(np.pad(hazards[:, :-1, 1].cumsum(axis=1), ((0, 0), (1, 0))))
        self.spent[:, -1] /= np.maximum(np.exp(hazards[:, -1, 0]), 1e-100)
        self.rates = switch - np.log(self.spent.sum(axis=1, keepdims=True))
        self.chain = Elimination(self.rates)
        self.shares = self.chain.shares


class BySwitch(Stays):
    def gradient(self, counts: Float64Array) -> Float64Array:
        """Of `counts @ log(shares)` by `switch`."""
        return self.chain.gradient(counts)


class ByHazards(Stays):
    def gradient(self, counts: Float64Array) -> Float64Array:
        """Of `counts @ log(shares)` by the hazards, as (n * D, 2)."""
        later = self.spent[:, ::-1].cumsum(axis=1)[:, ::-1]
        by_hazard = np.zeros((*later.shape, 2))
        by_hazard[:, :-1, 1], by_hazard[:, -1, 0] = later[:, 1:], -later[:, -1]
        by_mean = (counts - counts.sum() * self.shares) / later[:, 0]
        return (by_hazard * by_mean[:, None, None]).reshape(-1, 2)


def tracked_shares(switch: torch.Tensor, hazards: torch.Tensor) -> torch.Tensor:
    """The logs of `Stays.shares`, in torch."""
    reached = torch.nn.functional.pad(hazards[:, :-1, 1].cumsum(dim=1), (1, 0))
    last = reached[:, -1:] - hazards[:, -1:, 0].clamp(min=math.log(1e-100))
    return tracked_stationary(
        switch - torch.cat([reached[:, :-1], last], dim=1).logsumexp(dim=1, keepdim=True)
    )
