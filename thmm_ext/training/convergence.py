"""How far a fit is from its maximum, and when it stops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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


def gain_ratio(objective: Sequence[float]) -> float:
    """The last gain of plain EM over the one before. Near a maximum it tends to a constant below 1."""
    earlier, last = objective[-2] - objective[-3], objective[-1] - objective[-2]
    if last <= NOISE * abs(objective[-1]):
        return 0.0
    return min(last / earlier, SLOWEST) if earlier > 0 else SLOWEST


def gain_left(objective: Sequence[float], ratio: float) -> float:
    """Aitken's estimate: the sum of all later gains, if each is `ratio` times the last."""
    last = objective[-1] - objective[-2]
    return last * ratio / (1 - ratio) if last > NOISE * abs(objective[-1]) and math.isfinite(last) else 0.0
