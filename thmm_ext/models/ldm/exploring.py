"""The search for the best maximum of a linear dynamic model: quasi-Newton runs from starts that differ."""

from contextlib import suppress
from typing import Any

import numpy as np

from thmm_ext.inference.batch import Batch
from thmm_ext.inference.kalman.system import NAMES
from thmm_ext.models.ldm.proposals import Proposals
from thmm_ext.training.effort import STEP_WORK
from thmm_ext.training.quasi_newton import Ascent
from thmm_ext.training.search import SAME, Explorer, Maximum

WORK = 8e8  # of a whole search
MOST_STARTS = 48
FEWEST_PASSES, MOST_PASSES = (
    300,
    120,
)  # that a search needs to be worth beginning, and that one start may take
GAIN = 2e-3  # nats left at which a run ends
PATIENCE = 40  # a run is dropped that would not catch up in so many steps like its last ones


class LinearExplorer(Explorer[Any]):
    def __init__(self, first: Any, given: Any, sample: Batch, rng: np.random.Generator) -> None:
        super().__init__(given, sample, rng)
        values = {
            name: value for name, value in zip(NAMES, given.constants, strict=True) if value is not None
        }
        # One that is fixed but not given keeps what the data gave it: it is not the search's to choose.
        values |= {
            name: value for name, value in first.system.parameters._asdict().items() if name in first.fixed
        }
        self.first, self.proposals = (
            first,
            Proposals(first.system.parameters, values, first.initial, first.unexplained(sample), rng),
        )

    def restart(self) -> Any:
        return self.first.restarted(next(self.proposals))

    def maxima(self, first: Any) -> list[Maximum[Any]]:
        """It ends once enough starts were tried, and several of them have led to the best maximum."""
        n, d = first.system.n_states, first.system.n_features
        frame = (d + 2 * n + 8) ** 2 * (3 if self.sample.gaps or self.sample.varying else 0.3)
        passes = WORK / (2 * STEP_WORK + len(self.sample.frames) * frame)
        if passes < FEWEST_PASSES or not first.has_chart:
            return []
        relaxed = first.relaxed(self.source)
        fewest, repeats = self.proposals.enough()
        found, best = list[Maximum[Any]](), -np.inf
        for number in range(MOST_STARTS):
            with suppress(ValueError):  # a start that breaks down is one fewer
                ascent = self._climb(relaxed.restarted(next(self.proposals)) if number else relaxed, best)
                found.append(Maximum(ascent.point.objective, ascent.point.record))
                best, passes = max(best, found[-1].score), passes - ascent.passes - 5
            winners = [maximum for maximum in found if maximum.score > best - SAME]
            if passes < 0 or (number + 1 >= fewest and len(winners) >= repeats):
                break
        # The earliest winner, since the usual start stays closest to a basis that the user gave.
        others = [maximum for maximum in found if maximum.score <= best - SAME]
        return winners[:1] + sorted(others, key=lambda maximum: -maximum.score)[:1]

    def _climb(self, record: Any, best: float) -> Ascent:
        for _ in range(2):  # EM is the quicker far from a maximum
            record = record.roughly_maximized(self.source.expectation(record))
        statistics = self.source.expectation(record)
        ascent, objectives = Ascent(record, statistics, self.source), list[float]()
        for point in ascent.steps(GAIN):
            objectives.append(point.objective)
            pace = max((objectives[-1] - objectives[-5:][0]) / 4, ascent.remaining_gain)
            hopeless = len(objectives) > 6 and point.objective + PATIENCE * pace < best - 1
            if hopeless or ascent.passes > MOST_PASSES:
                break
        return ascent

    def adopted(self, record: Any) -> Any:
        """A fit that was not itself relaxed goes on with a first state of its own."""
        if record.strict and not self.first.strict:
            return record.hedged(self.source.expectation(record), 0.0)
        return record
