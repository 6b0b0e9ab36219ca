"""Squared extrapolation of EM's steps (SQUAREM: Varadhan and Roland, 2008), in a record's free coordinates."""

from collections.abc import Sequence
from typing import Any, Generic

import numpy as np

from thmm_ext.inference.batch import Float64Array
from thmm_ext.parameters.coordinates import Coordinates, Record

GROWTH = 4.0  # of the longest step after each one that reaches it, and its shrinking after each failure
FARTHEST = 3.0  # that one extrapolation moves a log odds or the log of a scale
RAREST = -20.0  # log odds. Lower would gain nothing, and EM would take long to bring them back
VISIBLE = -9.0  # log odds at which a probability's growth shows in the objective


def step_length(ratio: Any, longest: Any) -> Any:
    """From the ratio of two gains rather than from the vectors' norms, so that it ignores the data's units."""
    return np.minimum(1 / (1 - np.sqrt(ratio)), longest)


def next_longest(longest: Any, length: Any, kept: Any) -> Any:
    """The limit on the next step's length, once this one has been kept or not."""
    return np.where(
        kept, np.where(length == longest, longest * GROWTH, longest), np.maximum(length / GROWTH, 2.0)
    )


def extrapolated(free: Coordinates[Any], vectors: Sequence[Float64Array], length: Any) -> Float64Array:
    """Beyond three successive vectors. A length of 1 gives the last."""
    first, second, third = vectors
    step = first + 2 * length * (second - first) + length**2 * (third - 2 * second + first) - third
    step[free.logs] = step[free.logs].clip(-FARTHEST, FARTHEST)
    new = third + step
    new[free.odds] = np.maximum(new[free.odds], np.minimum(third[free.odds], RAREST))
    return new


class Extrapolation(Generic[Record]):
    """Proposes records further along EM's path. The caller keeps one only if the objective rises."""

    def __init__(self) -> None:
        self.longest, self.length = GROWTH, 1.0
        self._coordinates: Coordinates[Record] | None = None

    def _vectors(self, path: Sequence[Record]) -> tuple[Coordinates[Record], list[Float64Array]]:
        """A probability that reaches 0 is no longer a coordinate."""
        if self._coordinates is None or not np.isfinite(self._coordinates.vector(path[-1])).all():
            self._coordinates = Coordinates(path[-1])
        return self._coordinates, [self._coordinates.vector(record) for record in path]

    def onward(self, path: Sequence[Record], ratio: float) -> Record | None:
        """From three successive records, and the ratio of their gains. None if that would add nothing."""
        self.length = step_length(ratio, self.longest)
        if self.length < 1.5:
            return None
        try:
            free, vectors = self._vectors(path)
        except ValueError:  # a singular covariance has no coordinates
            return None
        new = extrapolated(free, vectors, self.length)
        return free.record(new) if np.isfinite(new).all() else None

    def revived(self, path: Sequence[Record]) -> Record | None:
        """The last record with its probabilities raised that are tiny but growing, and so look converged."""
        self._coordinates = None  # for odds against the entries that are now largest
        try:
            free, (before, last) = self._vectors(path[-2:])
        except ValueError:
            return None
        rising = free.odds & (last < VISIBLE - 1) & (last > before + 1e-3)
        return free.record(np.where(rising, VISIBLE, last)) if rising.any() else None

    def judged(self, kept: bool) -> None:
        self.longest = float(next_longest(self.longest, self.length, kept))
