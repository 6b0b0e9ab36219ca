"""The EM loop that trains every model."""

import time
from collections import deque
from contextlib import closing, suppress
from typing import Generic, NamedTuple

import numpy as np

from thmm_ext._progress import QUIET_SECONDS, Step
from thmm_ext.inference.statistics import Statistics
from thmm_ext.inference.threads import in_parallel, stop_if_interrupted
from thmm_ext.training.acceleration import Extrapolation
from thmm_ext.training.convergence import History, Stopping, gain_left, gain_ratio
from thmm_ext.training.effort import USUAL_TOL
from thmm_ext.training.quasi_newton import Ascent
from thmm_ext.training.sources import Source
from thmm_ext.training.trainable import Record

REMEMBERED = 4  # ratios of gains, of which the slowest counts
DARING = 4.0  # of the first bolder step, and its growth after each that gains


class Fit(NamedTuple, Generic[Record]):
    parameters: Record
    history: History
    statistics: Statistics  # of the last iteration


class _Step(NamedTuple, Generic[Record]):
    """One iteration, from `old` to `new`."""

    objective: float  # of `old`
    old: Record
    new: Record
    statistics: Statistics


def run_em(parameters: Record, source: Source, stopping: Stopping, verbose: bool = False) -> Fit[Record]:
    """Iterate until `stopping` says so. If it allows, every third step is followed by an extrapolation or,
    for a record that has a chart, quasi-Newton steps take over."""
    with closing(_Run[Record](source, stopping, verbose)) as run:
        return run.from_start(parameters)


class _Run(Generic[Record]):
    def __init__(self, source: Source, stopping: Stopping, verbose: bool) -> None:
        self.source, self.stopping, self.verbose = source, stopping, verbose
        self.history, self.passes = History(), 0
        self.extrapolation, self.daring = Extrapolation[Record](), DARING
        self.ratios: deque[float] = deque(maxlen=REMEMBERED if stopping.accelerated else 1)
        self._began = self._last_time = time.perf_counter()
        self._bar: Step | None = None

    def from_start(self, parameters: Record) -> Fit[Record]:
        history, stopping, step = self.history, self.stopping, self._step(parameters)
        path = [parameters]  # the last few records of plain EM, since any extrapolation
        while True:
            self._record(step.objective, step.statistics)
            path, ahead = [*path[-3:], step.new], None
            if stopping.accelerated and len(path) > parameters.STEPS_BEFORE_CHART and parameters.has_chart:
                return self._ascend(Ascent(step.old, step.statistics, self.source))
            if len(path) == 4 and stopping.gain is not None:
                self._estimate_gain()
                converged = self._is_close()
                if (proposal := self._proposal(path[1:], converged)) is not None:
                    ahead = self._leap(proposal, step.objective)
                    path = [step.new if ahead is None else ahead.old]
            else:
                converged = (
                    stopping.tol is not None and abs(self._last_gain()) < stopping.tol * history.frames
                )
            if ahead is None and (converged or self.passes >= stopping.max_iter):
                break
            step = ahead or self._bolder_step(step) or self._step(step.new)
            path[-1] = step.old
        if stopping.gain is None and len(path) == 4 and parameters.climbs:
            self._estimate_gain()
        history.stop_reason = "converged" if converged else "max_iter"
        return Fit(step.new, history, step.statistics)

    def _last_gain(self) -> float:
        objective = self.history.objective
        return objective[-1] - objective[-2] if len(objective) > 1 else np.inf

    def _bolder_step(self, step: _Step[Record]) -> _Step[Record] | None:
        """A step from a bolder record than `step.new`, if there is one and it gains."""
        exact = self.stopping.tol is None and self.stopping.gain is None  # just so many plain steps
        if (
            exact
            or self.passes + 2 > self.stopping.max_iter
            or (bold := step.new.bolder(self.daring)) is None
        ):
            return None
        with suppress(ValueError):
            if (found := self._step(bold)).objective > step.objective:
                self.daring = min(self.daring * DARING, 1e12)
                return found
        self.daring = max(self.daring / DARING**2, 2.0)
        return None

    def _estimate_gain(self) -> None:
        """An extrapolation stirs up quick modes, behind which the slowest hides for a while."""
        self.ratios.append(gain_ratio(self.history.objective))
        self.history.remaining_gain = float(gain_left(self.history.objective, max(self.ratios)))

    def _is_close(self) -> bool:
        """Early on, gains that shrink fast can hide a long plateau, so the last gain must be small too.
        A small fall is rounding error, below which nothing more can be seen."""
        last, history, allowed = self._last_gain(), self.history, self.stopping.gain or 0.0
        return max(history.remaining_gain or 0.0, last) < allowed and abs(last) < USUAL_TOL * history.frames

    def _proposal(self, path: list[Record], converged: bool) -> Record | None:
        # A user's emission keeps its parameters to itself. An estimate of the gain needs four more passes.
        if (
            not self.stopping.accelerated
            or path[0].root.has("trained")
            or self.passes + 4 > self.stopping.max_iter
        ):
            return None
        if converged:
            return self.extrapolation.revived(path)
        return self.extrapolation.onward(path, self.ratios[-1])

    def _ascend(self, ascent: Ascent) -> Fit[Record]:
        assert self.stopping.gain is not None
        before = self.passes
        for point in ascent.steps(self.stopping.gain):
            self.passes = before + ascent.passes
            self._record(point.objective, point.statistics)
            if self.passes >= self.stopping.max_iter:
                break
        else:
            self.history.stop_reason = "converged"
        self.history.remaining_gain = ascent.remaining_gain
        return Fit(ascent.point.record, self.history, ascent.point.statistics)

    def _expect(self, parameters: Record) -> Statistics:
        stop_if_interrupted()
        self.passes += 1
        statistics = self.source.expectation(parameters)
        if not statistics["frames"] > 0:
            raise ValueError("Every sequence has the weight 0, so there is nothing to fit.")
        return statistics

    def _step(self, parameters: Record) -> _Step[Record]:
        new, log_prior = parameters.maximize(statistics := self._expect(parameters))
        return _Step(statistics["log_likelihood"] + log_prior, parameters, new, statistics)

    def _leap(self, proposal: Record, to_beat: float) -> _Step[Record] | None:
        """A step from the proposal, once a first one has brought it within the floors, if that is no worse."""
        try:
            step = self._step(proposal.maximize_strictly(self._expect(proposal)))
        except ValueError:  # parameters so far off that the data is impossible
            step = None
        self.extrapolation.judged(kept := step is not None and step.objective > to_beat)
        return step if kept else None

    def _record(self, reached: float, statistics: Statistics) -> None:
        (objective := self.history.objective).append(reached)
        self.history.frames, now = statistics["frames"], time.perf_counter()
        if self.verbose and len(objective) > 1:
            gain, seconds = objective[-1] - objective[-2], now - self._last_time
            print(f"[{len(objective) - 1}] Improvement: {gain:.6g}, Time: {seconds:.4f}s")
        elif self._bar is not None:
            self._bar.update()
        elif now - self._began > QUIET_SECONDS and not self.verbose and not in_parallel():
            self._bar = Step("EM", self.stopping.max_iter, self.passes, delay=0)
        self._last_time = now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
