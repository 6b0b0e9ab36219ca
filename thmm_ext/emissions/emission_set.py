"""Any emissions at once: sorted into groups, with ties merged and mixtures pooled."""

from typing import Any

import numpy as np

from thmm_ext.emissions import stock
from thmm_ext.emissions.diagonal import DiagonalNormals
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group, Settings, widened
from thmm_ext.emissions.kinds import is_mixture, kind_of, make_group
from thmm_ext.emissions.nested import Composite
from thmm_ext.emissions.probabilities import check_sums, log, reestimate
from thmm_ext.emissions.stack import members, size_of
from thmm_ext.inference.batch import Float64Array, FloatArray, IndexArray
from thmm_ext.inference.densities import Pool
from thmm_ext.inference.statistics import Statistics


class Leaves(Composite):
    """Emissions that are not mixtures, a column each. One object may fill several columns."""

    def __init__(self, leaves: list[Any], names: list[str]) -> None:
        super().__init__(leaves, names)
        distinct: dict[Any, dict[int, tuple[Any, list[int]]]] = {}
        first = 0
        for leaf in leaves:
            distinct.setdefault(kind_of(leaf), {}).setdefault(id(leaf), (leaf, []))[1].append(first)
            first += size_of(leaf)
        self.groups = {}
        self.routes: dict[str, tuple[IndexArray, IndexArray]] = {}  # our columns, and the group's for each
        for kind, uses in distinct.items():
            columns: list[int] = []
            theirs: list[int] = []
            own_names: list[str] = []
            for leaf, firsts in uses.values():
                for first in firsts:
                    columns += range(first, first + size_of(leaf))
                    theirs += range(len(own_names), len(own_names) + size_of(leaf))
                own_names += names[firsts[0] : firsts[0] + size_of(leaf)]
            name = str(len(self.groups))
            self.groups[name] = make_group(kind, [leaf for leaf, _ in uses.values()], own_names, emission_set)
            self.routes[name] = np.array(columns), np.array(theirs)

    def simplest(self) -> Group:
        """The one group, if it has every column in order."""
        return self.groups["0"] if self.groups["0"].n_columns == self.n_columns else self

    def holds_in_float32(self, largest: float) -> bool:
        return all(group.holds_in_float32(largest) for group in self.groups.values())

    def needs_float64(self, statistics: Statistics) -> bool:
        return any(self.groups[name].needs_float64(part) for name, part in statistics.items())

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        out = widened(np.zeros((len(frames), self.n_columns), dtype), dtype, stride)
        for name, (columns, theirs) in self.routes.items():
            out[:, columns] = self.groups[name].evaluate(frames, dtype, 0).take(theirs, axis=1)
        return out

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> dict[str, Any]:
        sums = sums or {}
        for name, (columns, theirs) in self.routes.items():
            order = np.argsort(theirs, kind="stable")
            own = weights.take(columns[order], axis=1)
            if len(columns) > self.groups[name].n_columns:
                own = np.add.reduceat(own, np.flatnonzero(np.diff(theirs[order], prepend=-1)), axis=1)
            self._add(sums, name, frames, widened(own, weights.dtype))
        return sums

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        for name, (columns, theirs) in self.routes.items():
            if len(found := theirs[columns == column]):
                return self.groups[name].draw(int(found[0]), n, past, rng)
        raise IndexError(column)


class Mixtures(Group):
    """Emissions of which some are mixtures, nested to any depth: each column pools a run of leaves."""

    def __init__(self, emissions: list[Any], names: list[str]) -> None:
        super().__init__(emissions, names)
        self._flat: list[Any] = []
        self._flat_names: list[str] = []
        self._weights: list[float] = []
        self.mixtures: dict[
            int, tuple[Any, list[list[int]]]
        ] = {}  # each one's uses, as bounds among the leaves
        self.bounds = np.array(self._spread(emissions, names, np.ones(self.n_columns)), np.int64)
        self.inner = Leaves(self._flat, self._flat_names).simplest()
        self.weights = np.array(self._weights)
        self.thread_safe = self.inner.thread_safe
        self._pools: dict[np.dtype, Pool] = {}

    def _spread(self, emissions: list[Any], names: list[str], weights: Float64Array) -> list[int]:
        """Append the leaves of these emissions, and return the bounds of each one's run."""
        bounds = [len(self._weights)]
        for emission in emissions:
            k, size = len(bounds) - 1, size_of(emission)
            if is_mixture(emission):
                priors = stock.values(emission.priors)
                if not (stock.is_optimized(emission) and (priors >= 0).all()):
                    check_sums(f"the priors of {names[k]}", priors)
                inner_names = [f"component {i} of {names[k]}" for i in range(len(priors))]
                inner = self._spread(members(emission.distributions), inner_names, weights[k] * priors)
                self.mixtures.setdefault(id(emission), (emission, []))[1].append(inner)
                bounds.append(inner[-1])
            else:
                self._flat.append(emission)
                self._flat_names += names[k : k + size]
                self._weights += weights[k : k + size].tolist()
                bounds += range(bounds[-1] + 1, bounds[-1] + size + 1)
        return bounds

    def _pool(self, dtype: np.dtype) -> Pool:
        if (pool := self._pools.get(dtype)) is None:
            pool = self._pools[dtype] = Pool(self.bounds, log(self.weights), dtype)
        return pool

    def holds_in_float32(self, largest: float) -> bool:
        return self.inner.holds_in_float32(largest)

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        pool = self._pool(dtype)
        leaves = self.inner.evaluate(frames, dtype, pool.stride)
        out, frames.memo[self] = pool.densities(leaves, stride, keep_shares=frames.training)
        return out

    def shared_out(self, frames: Frames, weights: FloatArray) -> FloatArray:
        """The weights of the leaves."""
        if frames.memo.get(self) is None:
            frames.training = True
            self.evaluate(frames, weights.dtype, 0)
        return self._pool(weights.dtype).share_out(frames.memo[self], weights)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Any:
        return self.accumulate_leaves(sums, frames, self.shared_out(frames, weights))

    def accumulate_leaves(self, sums: Any, frames: Frames, weights: FloatArray) -> Any:
        inner, counts = sums or (None, None)
        return self.inner.accumulate(inner, frames, weights), self._pool(weights.dtype).add_counts(
            counts, weights
        )

    def statistics(self, sums: Any, dtype: np.dtype) -> Statistics:
        return Statistics(leaves=self.inner.statistics(sums[0], dtype), counts=sums[1][: len(self.weights)])

    def needs_float64(self, statistics: Statistics) -> bool:
        return self.inner.needs_float64(statistics["leaves"])

    def absorb(self, statistics: Statistics) -> Statistics:
        return Statistics(statistics, leaves=self.inner.absorb(statistics["leaves"]))

    def update(self, statistics: Statistics, settings: Settings) -> float:
        for mixture, uses in self.mixtures.values():
            if (kept := settings.keeps(mixture, "priors")) < 1:
                counts: Any = sum(np.add.reduceat(statistics["counts"][: use[-1]], use[:-1]) for use in uses)
                stock.assign_priors(mixture, reestimate(stock.values(mixture.priors), counts, 0.0, kept)[0])
        return self.inner.update(statistics["leaves"], settings)

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        weights = self.weights[self.bounds[column] : self.bounds[column + 1]]
        chosen = self.bounds[column] + rng.choice(len(weights), n, p=weights / weights.sum())
        return draw_each(self.inner, chosen, past, rng)

    def count_parameters(self) -> int:
        return self.inner.count_parameters() + sum(mixture.k - 1 for mixture, _ in self.mixtures.values())


def emission_set(emissions: list[Any], names: list[str]) -> Group:
    """One group with a column for each emission, or for each Gaussian of a stack."""
    return (
        Mixtures(emissions, names) if any(map(is_mixture, emissions)) else Leaves(emissions, names).simplest()
    )


def draw_each(
    group: Group, columns: IndexArray, past: FloatArray | None, rng: np.random.Generator
) -> FloatArray:
    """One frame from each of `columns`."""
    if isinstance(group, DiagonalNormals):
        return group.draw(columns, len(columns), past, rng)
    if len(columns) == 1:
        return group.draw(int(columns[0]), 1, past, rng)
    order = np.argsort(columns, kind="stable")
    drawn = np.concatenate(
        [
            group.draw(int(columns[rows[0]]), len(rows), None if past is None else past[rows], rng)
            for rows in np.split(order, np.flatnonzero(np.diff(columns[order])) + 1)
        ]
    )
    out = np.empty(drawn.shape)
    out[order] = drawn
    return out
