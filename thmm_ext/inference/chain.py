"""A Markov chain over cells, as the recursions take it. A cell is one component of one state."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from thmm_ext.inference.batch import Float64Array, IndexArray
from thmm_ext.inference.dispatch import kernel

# Rescaling at each frame loses what falls below the precision's range. That is at most range / floor**2
# of the next frame's mass, so it is exact while no transition is below these floors.
LOG_FLOOR = {4: np.log(1e-12), 8: np.log(1e-130)}


class Counts(NamedTuple):
    """Expected counts, shaped as a chain's parameters."""

    starts: Float64Array
    ends: Float64Array
    entry: Float64Array
    switch: Float64Array
    within: Float64Array


@dataclass
class Chain:
    """Log probabilities for N blocks of at most K cells. Entries past a block's size are ignored.

    Staying in block j the cell moves by `within[j]`, and on entering it is drawn from `entry[j]`. If `shared`,
    it moves by `within[j]` in both cases.
    """

    sizes: IndexArray  # (N,)
    starts: Float64Array  # (N, K)
    ends: Float64Array  # (N, K); zeros let a sequence stop anywhere
    switch: Float64Array  # (N, N)
    within: Float64Array  # (N, K, K)
    entry: Float64Array  # (N, K)
    shared: bool = False
    shortest: int = 0  # a sequence with fewer frames may stop anywhere
    one_codebook: bool = False  # every block reads the same densities
    _recursions: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def plain(
        cls, starts: Float64Array, edges: Float64Array, ends: Float64Array | None = None, shortest: int = 0
    ) -> "Chain":
        """An ordinary chain, which is one block. Its rows need not be normalised."""
        ends = np.zeros(len(starts)) if ends is None else ends
        sizes = np.array([len(starts)], np.int64)
        return cls(
            sizes, starts[None], ends[None], np.zeros((1, 1)), edges[None], starts[None], False, shortest
        )

    @cached_property
    def live(self) -> np.ndarray:
        """(N, K): which entries are cells."""
        return np.arange(self.starts.shape[1]) < self.sizes[:, None]

    @cached_property
    def n_cells(self) -> int:
        return int(self.sizes.sum())

    @property
    def n_columns(self) -> int:
        """How many densities a frame has."""
        return int(self.sizes[0]) if self.one_codebook else self.n_cells

    @cached_property
    def spread(self) -> float:
        """A lower bound on the log of any transition between cells, and of any end, over the largest."""
        live = self.live
        within = self.within if live.all() else self.within[live[:, :, None] & live[:, None, :]]
        moves = within.min() if self.shared or len(live) == 1 else min(within.min(), self.entry[live].min())
        if max(within.max(), self.switch.max(), self.ends[live].max()) > 1.0:
            return -np.inf  # weights far from probabilities could leave the range at the top
        return float(min(moves + self.switch.min(), self.ends[live].min()))

    def is_floored(self, dtype: np.dtype) -> bool:
        return self.spread > LOG_FLOOR[dtype.itemsize]

    def recursion(self, dtype: np.dtype, mode: str | None = None) -> Any:
        """The compiled chain: by default in the fastest arithmetic that is exact for it."""
        found = self._recursions.get((dtype, mode))
        if found is None:
            found = self._recursions[dtype, mode] = kernel("chain", dtype, self.starts.shape[1]).Recursion(
                mode or ("scaled" if self.is_floored(dtype) else "wide"),
                self.sizes,
                self.starts,
                self.ends,
                self.switch,
                self.within,
                self.entry,
                self.shared,
                self.one_codebook,
            )
        return found

    def split(self, cells: IndexArray) -> tuple[IndexArray, IndexArray]:
        """The block of each cell, and its place in that block."""
        blocks, places = np.nonzero(self.live)
        return blocks[cells], places[cells]

    def count_paths(self, cells: IndexArray, offsets: IndexArray, weights: Float64Array | None) -> Counts:
        """The counts along known paths."""
        (n, k), lengths = self.starts.shape, np.diff(offsets)
        block, place = self.split(cells)
        weight = np.ones(len(cells)) if weights is None else np.repeat(weights, lengths)
        moves = np.delete(np.arange(len(cells)), offsets[:-1])
        carried = np.ones(len(moves), bool) if self.shared else block[moves - 1] == block[moves]

        def count(frames: IndexArray, shape: tuple[int, ...], *index: IndexArray) -> Float64Array:
            flat = np.ravel_multi_index(index, shape)
            return np.bincount(flat, weight[frames], int(np.prod(shape))).reshape(shape).astype(np.float64)

        def by_cell(frames: IndexArray) -> Float64Array:
            return count(frames, (n, k), block[frames], place[frames])

        stays = moves[carried]
        return Counts(
            starts=by_cell(offsets[:-1]),
            ends=by_cell(offsets[1:][lengths >= self.shortest] - 1),
            entry=by_cell(moves[~carried]),
            switch=count(moves, (n, n), block[moves - 1], block[moves]),
            within=count(stays, (n, k, k), block[stays], place[stays - 1], place[stays]),
        )
