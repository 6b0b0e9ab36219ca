"""What the emissions of one kind have in common when they are evaluated together."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from thmm_ext.emissions import stock
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.probabilities import DEFAULT_SMOOTHING
from thmm_ext.emissions.stack import size_of
from thmm_ext.inference.batch import FloatArray
from thmm_ext.inference.densities import WIDEST
from thmm_ext.inference.dispatch import padded


@dataclass(frozen=True)
class Settings:
    """What a model tells its emissions about an update."""

    smoothing: float = DEFAULT_SMOOTHING
    min_variance: Any = None  # an absolute floor, one number or one a feature, in place of the relative one
    typical_variance: Any = None  # (features,): of data beyond this model's own, such as other classes
    starting: bool = False  # the old parameters are placeholders: no inertia, and they bound nothing
    held: frozenset[str] = frozenset()  # the names of parameters that stay, whoever owns them
    has_prior: bool = False  # the statistics hold a prior already, so no part adds pseudo-counts of its own
    inherited: dict[int, float] = field(default_factory=dict)  # by id: what a part's holder keeps

    def inside(self, holders: list[Any]) -> "Settings":
        """For the parts of these emissions, which are as frozen or as inert as what holds them."""
        inherited = dict(self.inherited)
        for holder in holders:
            if kept := 1.0 if stock.is_frozen(holder) else stock.inertia_of(holder):
                for part in stock.walk(holder):
                    inherited[id(part)] = max(kept, inherited.get(id(part), 0.0))
        return replace(self, inherited=inherited)

    def keeps(self, owner: Any, name: str) -> float:
        """How much of the named parameter an update leaves: 1 if it is frozen, or else its inertia."""
        if self.starting:
            return 0.0
        if name in self.held or stock.is_frozen(owner, name):
            return 1.0
        return max(stock.inertia_of(owner), self.inherited.get(id(owner), 0.0))


class Group:
    """Distinct emissions of one kind, a column each, with their parameters as they were when it was built."""

    thread_safe = True

    def __init__(self, leaves: list[Any], names: list[str]) -> None:
        self.leaves, self.names = leaves, names  # one name a column
        self.n_columns = sum(map(size_of, leaves))

    @classmethod
    def allocate(cls, leaf: Any, frames: Frames) -> None:
        """Give a leaf that has no parameters placeholder ones, which an update can then replace."""

    def holds_in_float32(self, largest: float) -> bool:
        """Whether float32 data of at most this size may stay float32."""
        return False

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        """Log densities in rows of at least `stride` numbers, with zeros up to a whole vector of columns."""
        raise NotImplementedError

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Any:
        """`sums`, or new ones if it is None, plus these frames'. `weights` is laid out as the densities."""
        raise NotImplementedError

    def statistics(self, sums: Any, dtype: np.dtype) -> Any:
        """The sums as something that can be added to others and multiplied by a number."""
        return sums

    def needs_float64(self, statistics: Any) -> bool:
        """Whether float32 sums have cancelled too far to be trusted."""
        return False

    def absorb(self, statistics: Any) -> Any:
        """Hand over what the emissions sum up themselves, and return the rest."""
        return statistics

    def update(self, statistics: Any, settings: Settings) -> float:
        """Write new parameters to the leaves, and return the log prior of the old ones."""
        raise NotImplementedError

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        """n frames from one column, (n, features). `past` is as long as any emission in the model needs."""
        raise NotImplementedError

    def count_parameters(self) -> int:
        raise NotImplementedError


def widened(columns: FloatArray, dtype: np.dtype, stride: int = 0) -> FloatArray:
    """(frames, columns) as rows padded with zeros for any kernel."""
    rows = np.zeros((len(columns), max(stride, padded(columns.shape[1], WIDEST))), dtype)
    rows[:, : columns.shape[1]] = columns
    return rows
