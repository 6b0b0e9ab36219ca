"""How far a fit is from its maximum, and when it stops."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

NOISE = 2e-14  # of the objective: a change below this is rounding error
SLOWEST = 1 - 1e-4  # the most that a ratio of successive gains is taken to be


@dataclass
class History:
    """How a fit went.

    Attributes
    ----------
    objective : what EM maximises, as it stood before each update of the last run: the weighted log-likelihood
        plus the log prior of any smoothing.
    frames : how many there were, weighted.
    stop_reason : "converged" or "max_iter".
    remaining_gain : an estimate of how far the objective is below the maximum that it was climbing to, in nats.
        None where there were too few iterations to tell, or the estimator does not maximise the objective.
    """

    objective: list[float] = field(default_factory=list)
    frames: float = 0.0
    stop_reason: str = "max_iter"
    remaining_gain: float | None = None

    @property
    def converged(self) -> bool:
        return self.stop_reason == "converged"


class Stopping(NamedTuple):
    """When one run of EM ends. With neither `tol` nor `gain`, it takes all `max_iter` iterations."""

    max_iter: int
    tol: float | None = None  # stop once one iteration gains less than this a frame
    gain: float | None = None  # stop once all that is left to gain is less than this, in nats
    accelerated: bool = False


def gain_ratio(objectives: Sequence[Any]) -> Any:
    """The last gain of plain EM over the one before, for one run or several. Near a maximum it settles below 1."""
    earlier, last = objectives[-2] - objectives[-3], objectives[-1] - objectives[-2]
    ratio = np.minimum(last / np.maximum(earlier, 1e-200), SLOWEST)
    return np.where(last > NOISE * np.abs(objectives[-1]), ratio, 0.0)[()]


def gain_left(objectives: Sequence[Any], ratio: Any) -> Any:
    """Aitken's estimate: the sum of all later gains, if each is `ratio` times the last."""
    last = objectives[-1] - objectives[-2]
    return (last > NOISE * np.abs(objectives[-1])) * np.abs(last) * ratio / (1 - ratio)
