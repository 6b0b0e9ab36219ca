"""The EM loop that trains every model."""

import time
from dataclasses import dataclass, field
from typing import Protocol

from thmm_ext._progress import QUIET_SECONDS, Step
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch
from thmm_ext.inference.statistics import Statistics
from thmm_ext.inference.threads import in_parallel, stop_if_interrupted
from thmm_ext.training.sources import Source


@dataclass
class History:
    """How a fit went.

    `objective` holds what EM maximises, as it stood before each update: the weighted log-likelihood plus
    the log prior of any smoothing. `stop_reason` is "converged" or "max_iter".
    """

    objective: list[float] = field(default_factory=list)
    frames: float = 0.0
    stop_reason: str = "max_iter"

    @property
    def converged(self) -> bool:
        return self.stop_reason == "converged"


class Steps(Protocol):
    """The two halves of an iteration."""

    def expect(self, batch: Batch) -> Statistics:
        """The batch's sums, among them "log_likelihood" and "frames". Changes nothing, and can be pickled."""

    def absorb(self, statistics: Statistics) -> Statistics:
        """Take in one batch's sums where the model lives, and return those that `maximize` still needs."""

    def maximize(self, statistics: Statistics) -> float:
        """Update the parameters, and return the objective as it stood before."""


def run_em(steps: Steps, source: Source, max_iter: int, tol: float | None, verbose: bool = False) -> History:
    """Iterate until the objective gains less than `tol` a frame; with `tol=None`, `max_iter` times."""
    history = History()
    started, bar = time.perf_counter(), None
    try:
        for iteration in range(arguments.count("max_iter", max_iter)):
            began = time.perf_counter()
            statistics = Statistics()
            for part in source.expectations(steps):
                stop_if_interrupted()
                statistics += part
            if not statistics["frames"] > 0:
                raise ValueError("Every sequence has the weight 0, so there is nothing to fit.")
            history.frames = statistics["frames"]
            history.objective.append(float(steps.maximize(statistics)))
            if iteration == 0:
                continue
            gain, now = history.objective[-1] - history.objective[-2], time.perf_counter()
            if verbose:
                print(f"[{iteration}] Improvement: {gain:.6g}, Time: {now - began:.4f}s")
            elif bar is not None:
                bar.update()
            elif now - started > QUIET_SECONDS and not in_parallel():
                bar = Step("EM", max_iter, iteration + 1, delay=0)
            if tol is not None and abs(gain) < tol * history.frames:
                history.stop_reason = "converged"
                break
    finally:
        if bar is not None:
            bar.close()
    return history
