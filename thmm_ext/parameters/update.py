"""One M-step: the parts of a model hand in their statistics, and tied parameters are estimated from all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from thmm_ext.inference import updates
from thmm_ext.inference.batch import Float64Array
from thmm_ext.parameters.modules import copied
from thmm_ext.parameters.record import Node, Parameters

TIE = (
    "{}, and EM has no update for that tie. Tie the same parameter of distributions of one of our families, "
    "freeze it, or train by gradient."
)


class Rule(Protocol):
    """An update other than maximum likelihood, as a change to the statistics in front of the one M-step.

    Each part of a model is a Gaussian regression, whose statistics are a matrix of moments, or a row of
    probabilities, whose statistics are counts. A rule sees a part's `observed` statistics beside its `own`: those
    that one frame drawn from its parameters would give on average, from which the M-step returns the parameters.
    """

    @property
    def drawn(self) -> float:
        """The weight of frames drawn from an emission that is neither. With 0, such emissions stay as they are."""

    def moments(self, own: Float64Array, observed: Sequence[Float64Array], one: int) -> Float64Array:
        """(..., m, m) each, with the count at [one, one]."""

    def rows(self, own: Float64Array, observed: Sequence[Float64Array]) -> Float64Array:
        """(..., outcomes) each."""


@dataclass(slots=True)
class Rows:
    """A slot that holds rows of probabilities, and their pseudo-counts: `smoothing` times `shares` an entry."""

    slot: int
    logs: bool
    smoothing: float = 0.0
    shares: Float64Array | None = None  # (outcomes,); ones by default
    seen_only: bool = False  # whether a row that has no counts stays as it is

    def read(self, parameters: Parameters) -> Float64Array:
        return parameters.values[self.slot]

    def write(self, update: "Update", new: Float64Array) -> None:
        update.assign(self.slot, new)

    def estimate(self, counts: Float64Array, update: "Update") -> None:
        """Write the rows that these counts give, and add the log prior of the old ones."""
        old, inertia = self.read(update.old), update.old.slots[self.slot].inertia
        smoothing = self.smoothing if update.smoothed else 0.0
        new, log_prior = updates.reestimate(
            old, counts, smoothing, self.shares, inertia, self.logs, self.seen_only
        )
        update.log_prior += log_prior
        self.write(update, new)


class Update:
    daring = 1.0  # above 1, a step that is cut to be sure of a gain may go further
    cut_short = False  # whether such a step was cut by much

    def __init__(
        self, old: Parameters, modules: Any = None, *, starting: bool = False, smoothed: bool = True
    ):
        if old.conflict:
            raise ValueError(TIE.format(old.conflict))
        self.old, self._modules = old, modules
        self.starting = starting  # the old values are placeholders, which bound nothing
        self.strict = starting  # whether floors hold even for old values below them
        self.smoothed = smoothed  # whether parts add pseudo-counts; not where a rule brings its own prior
        self.log_prior = 0.0  # of the old values
        self._values: dict[int, Float64Array] = {}
        self._rows: dict[int, tuple[Rows, Float64Array]] = {}
        self._families: dict[Any, Any] = {}

    @property
    def modules(self) -> tuple[Any, ...]:
        """The copies of the record's modules that are being trained."""
        if self._modules is None:
            self._modules = copied(self.old.modules)
        return self._modules

    def count(self, rows: Rows, counts: Float64Array) -> None:
        """Hand in the expected counts of rows of probabilities."""
        if self.old.slots[rows.slot].inertia < 1:
            tied = self._rows.get(rows.slot)
            if tied is not None and (type(tied[0]), tied[0].logs) != (type(rows), rows.logs):
                raise self._refusal(rows.slot)
            self._rows[rows.slot] = (rows, counts) if tied is None else (tied[0], tied[1] + counts)

    def count_chain(
        self, node: Node, starts: Float64Array, edges: Float64Array, smoothing: float, priors: Any
    ) -> None:
        """Hand in the counts of a chain of symbols or components, which is smoothed toward its `priors`."""
        shares = None if priors is None else len(priors) * priors
        self.count(Rows(node.slots["starts"], True, smoothing, shares), starts)
        self.count(Rows(node.slots["edges"], True, smoothing, shares), edges)

    def estimate(self, family: Any, statistics: Any) -> None:
        """Hand in the statistics of a `Family`."""
        self._families[family] = statistics

    def assign(self, slot: int, value: Float64Array) -> None:
        if slot in self._values:
            raise self._refusal(slot)
        self._values[slot] = value

    def latest(self, slot: int) -> Float64Array:
        """A slot's new value or, if it has none so far, its old one."""
        return self._values.get(slot, self.old.values[slot])

    def default(self, slot: int, value: Float64Array) -> None:
        """A value for a slot that has none, unless another use of it has given one."""
        self._values.setdefault(slot, value)

    def _refusal(self, slot: int) -> ValueError:
        return ValueError(TIE.format(f"{self.old.slots[slot].path} is tied to a parameter of another kind"))

    def apply(self, rule: Rule, anchor: Parameters, others: Sequence["Update"]) -> None:
        """Replace what was handed in by what the rule makes of it, and of what the `others` were handed."""
        updates = [self, *others]
        for slot, (rows, counts) in {k: v for each in updates for k, v in each._rows.items()}.items():
            own = np.exp(rows.read(anchor)) if rows.logs else rows.read(anchor)
            observed = [each._rows.get(slot, (rows, 0 * counts))[1] for each in updates]
            self._rows[slot] = rows, rule.rows(own, observed)
        for family, statistics in {k: v for each in updates for k, v in each._families.items()}.items():
            observed = [each._families.get(family, statistics * 0.0) for each in updates]
            self._families[family] = family.at(anchor).revised(observed, rule)

    def finish(self) -> Any:
        """The new record."""
        for rows, counts in self._rows.values():
            rows.estimate(counts, self)
        for family, statistics in self._pooled() if len(self._families) > 1 else self._families.items():
            family.estimate(statistics, self)
        if self._modules is None:
            return self.old.replace(self._values)
        return self.old.replace(self._values, modules=self._modules)

    def _pooled(self) -> list[tuple[Any, Any]]:
        """Families of one kind that share a slot, as features of IndependentComponents may, become one."""
        pools: list[list[Any]] = []
        for family in self._families:
            joined = [pool for pool in pools if any(map(family.is_tied_to, pool))]
            pools = [pool for pool in pools if pool not in joined]
            pools.append([member for pool in joined for member in pool] + [family])
        return [pool[0].joined(pool[1:], [self._families[each] for each in pool], self.old) for pool in pools]
