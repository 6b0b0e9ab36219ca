"""A chain whose blocks have explicit durations, and its versions of the functions in `recursions`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from thmm_ext.inference import recursions, semimarkov
from thmm_ext.inference.batch import Float64Array, IndexArray
from thmm_ext.inference.chain import Chain
from thmm_ext.inference.chunks import CACHE_BYTES, WORKING_BYTES, Densities, aligned, require_memory
from thmm_ext.inference.densities import WIDEST
from thmm_ext.inference.dispatch import padded
from thmm_ext.inference.semimarkov import SemiMarkov, Sequence, Tape
from thmm_ext.inference.threads import parallel_map


class TimedCounts(NamedTuple):
    """A chain's `Counts`, with the stays on the diagonal of `switch`."""

    starts: Float64Array
    ends: Float64Array
    entry: Float64Array
    switch: Float64Array
    within: Float64Array
    hazards: Float64Array


@dataclass
class TimedChain(Chain):
    """`switch` and `ends` hold where a block leads once it ends, and `hazards` when it does."""

    hazards: Float64Array = field(kw_only=True)  # (N, D, 2): at each age, the logs of ending and of going on
    open_ended: bool = field(kw_only=True)  # whether the last block may outlast its sequence

    def is_floored(self, dtype: np.dtype) -> bool:
        return False

    def may_stop(self, length: int) -> bool:
        return self.open_ended or length < self.shortest

    def tables(self, length: int) -> SemiMarkov:
        return self._tables[self.may_stop(length)]

    @cached_property
    def _tables(self) -> tuple[SemiMarkov, SemiMarkov]:
        stop, go = self.hazards.transpose(2, 0, 1)
        entry = self.within if self.shared else self.entry[:, None]
        # A block that leads nowhere has no end of its own for the sequence's to coincide with.
        finish = np.where((stop > -np.inf).any(axis=1)[:, None], stop, 0)[:, :, None] + self.ends[:, None]
        closed = SemiMarkov(
            self.starts, self.switch, entry, self.within, np.zeros(self.live.shape), stop, go, finish
        )
        return closed, replace(closed, finish=np.zeros(finish.shape))

    def by_block(self, rows: np.ndarray) -> Float64Array:
        """Rows of densities as (frames, N, K)."""
        frames = np.full((len(rows), *self.live.shape), -np.inf)
        if self.one_codebook:
            frames[:] = rows[:, None, : self.n_columns]
        else:
            frames[:, self.live] = rows[:, : self.n_cells]
        return frames

    def counted(self, counts: semimarkov.Counts, length: int) -> TimedCounts:
        stop = counts.stop if self.may_stop(length) else counts.stop + counts.finish.sum(axis=2)
        return TimedCounts(
            starts=counts.starts,
            ends=counts.finish.sum(axis=1) * (length >= self.shortest),
            entry=np.zeros(self.live.shape) if self.shared else counts.entry[:, 0],
            switch=counts.switch + np.diag(counts.go.sum(axis=1)),
            within=counts.within + counts.entry if self.shared else counts.within,
            hazards=np.stack([stop, counts.go], axis=2),
        )

    def count_paths(self, cells: IndexArray, offsets: IndexArray, weights: Float64Array | None) -> Any:
        blocks, lengths, frames = self.split(cells)[0], np.diff(offsets), np.arange(len(cells))
        begins = np.append(True, blocks[1:] != blocks[:-1])
        begins[offsets[:-1]] = True
        ages = np.minimum(frames - np.maximum.accumulate(frames * begins), self.hazards.shape[1] - 1)
        weight = np.repeat(np.ones(len(lengths)) if weights is None else weights, lengths).astype(np.float64)
        weight[offsets[1:] - 1] *= [not self.may_stop(length) for length in lengths]
        hazards = np.zeros(self.hazards.shape)
        np.add.at(hazards, (blocks, ages, np.append(~begins[1:], 0)), weight)
        return TimedCounts(*super().count_paths(cells, offsets, weights), hazards)


class _Run:
    """The sequences of a batch, a chunk of densities at a time."""

    def __init__(
        self, chain: TimedChain, densities: Densities, offsets: IndexArray, best: bool = False
    ) -> None:
        self.chain, self.densities, self.offsets, self.best = chain, densities, offsets, best
        self.scores = np.empty(len(offsets) - 1)
        width = max(chain.live.size, densities.n_columns)
        require_memory(32 * width * int(np.diff(offsets).max()), "The densities of the longest sequence")
        firsts = np.unique(offsets[:-1] // max(CACHE_BYTES // (8 * width), 16), return_index=True)[1]
        self.chunks = list(pairwise([*firsts.tolist(), len(self.scores)]))

    def map(self, function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        return parallel_map(function, items) if self.densities.thread_safe else list(map(function, items))

    def evaluate(self, chunk: tuple[int, int], keep: bool = False) -> tuple[int, int, np.ndarray, Any]:
        start, stop = self.offsets[list(chunk)].tolist()
        return start, stop, *self.densities.evaluate(start, stop, self.chain.n_columns, keep)

    def sequences(
        self, chunk: tuple[int, int], rows: np.ndarray | None = None
    ) -> Iterator[tuple[int, slice, Sequence]]:
        """Each sequence's number, its place among the batch's frames, and its forward pass."""
        frames = self.chain.by_block(self.evaluate(chunk)[2] if rows is None else rows)
        for number in range(*chunk):
            first, start, stop = self.offsets[[chunk[0], number, number + 1]].tolist()
            run = Sequence(self.chain.tables(stop - start), frames[start - first : stop - first], self.best)
            self.scores[number] = run.score
            yield number, slice(start, stop), run

    def smooth(self, weights: Float64Array | None, out: np.ndarray | None) -> tuple[Any, list[Any]]:
        """Send the posteriors to `out` or, without one, to the densities' own sums."""
        chain = self.chain

        def task(chunks: list[tuple[int, int]]) -> tuple[list[Any], Any]:
            totals: list[Any] = [0.0] * len(TimedCounts._fields)
            sums = None
            for chunk in chunks:
                start, stop, rows, kept = self.evaluate(chunk, keep=out is None)
                columns = aligned(stop - start, padded(chain.n_columns, WIDEST), self.densities.dtype)
                columns[:] = 0
                for number, span, run in self.sequences(chunk, rows):
                    (occupancy, counts), weight = run.smooth(), 1.0 if weights is None else weights[number]
                    counted = chain.counted(counts, len(occupancy))
                    totals = [total + weight * part for total, part in zip(totals, counted, strict=True)]
                    if out is not None:
                        out[span] = weight * occupancy[:, chain.live]
                    else:
                        own = occupancy.sum(axis=1) if chain.one_codebook else occupancy[:, chain.live]
                        columns[span.start - start : span.stop - start, : chain.n_columns] = weight * own
                if out is None:
                    sums = self.densities.accumulate(sums, start, stop, kept, columns)
            return totals, sums

        totals, sums = zip(*self.map(task, recursions.tasks(self.chunks)), strict=True)
        counts: list[Any] = [sum(parts) for parts in zip(*totals, strict=True)]
        return TimedCounts(*counts), [part for part in sums if part is not None]

    def paths(self, draws: int, rng: np.random.Generator | None) -> recursions.Paths:
        firsts = self.chain.sizes.cumsum() - self.chain.sizes
        require_memory(32 * draws * int(self.offsets[-1]), "The paths")
        cells = np.zeros((draws, self.offsets[-1]), np.int64)
        seeds = (
            [None] * len(self.chunks) if rng is None else rng.integers(2**63, size=len(self.chunks)).tolist()
        )

        def trace(number: int) -> None:
            own = None if rng is None else np.random.default_rng(seeds[number])
            for _, span, run in self.sequences(self.chunks[number]):
                if run.score > -np.inf:
                    found = run.paths(draws, own)
                    cells[:, span] = firsts[found[:, :, 0]] + found[:, :, 1]

        self.map(trace, list(range(len(self.chunks))))
        return recursions.Paths(self.scores, cells)


@recursions.score.register
def _score(chain: TimedChain, densities: Densities, offsets: IndexArray, best: bool = False) -> Float64Array:
    run = _Run(chain, densities, offsets, best)
    run.map(lambda chunk: sum(1 for _ in run.sequences(chunk)), run.chunks)
    return run.scores


@recursions.expect.register
def _expect(
    chain: TimedChain, densities: Densities, offsets: IndexArray, weights: Float64Array | None = None
) -> recursions.Expectation:
    run = _Run(chain, densities, offsets)
    return recursions.Expectation(run.scores, *run.smooth(weights, None))


@recursions.smooth.register
def _smooth(
    chain: TimedChain, densities: Densities, offsets: IndexArray, weights: Float64Array | None = None
) -> recursions.Posterior:
    run = _Run(chain, densities, offsets)
    require_memory(int(offsets[-1]) * chain.n_cells * densities.dtype.itemsize, "The posteriors")
    occupancy = np.empty((offsets[-1], chain.n_cells), densities.dtype)
    return recursions.Posterior(run.scores, occupancy, run.smooth(weights, occupancy)[0])


@recursions.viterbi.register
def _viterbi(chain: TimedChain, densities: Densities, offsets: IndexArray) -> recursions.Paths:
    scores, cells = _Run(chain, densities, offsets, best=True).paths(1, None)
    return recursions.Paths(scores, cells[0])


@recursions.sample_paths.register
def _sample_paths(
    chain: TimedChain, densities: Densities, offsets: IndexArray, draws: int, rng: np.random.Generator
) -> recursions.Paths:
    return _Run(chain, densities, offsets).paths(draws, rng)


@recursions.log_alpha.register
def _log_alpha(chain: TimedChain, densities: Densities, offsets: IndexArray) -> Float64Array:
    require_memory(16 * int(offsets[-1]) * chain.n_cells, "The forward variables")
    return np.concatenate(
        [TimedFilter(chain).run(densities, *span)[0] for span in pairwise(offsets.tolist())]
    )


@dataclass(frozen=True)
class TimedFilter:
    """`recursions.Filter` for a chain with durations."""

    chain: TimedChain
    frames: int = 0
    scale: float = 0.0
    alpha: Float64Array | None = None  # (N, D, K)

    def advance(self, densities: Densities, frames: int) -> tuple[Float64Array, "TimedFilter"]:
        return self.run(densities, 0, frames)

    def run(self, densities: Densities, start: int, stop: int) -> tuple[Float64Array, "TimedFilter"]:
        chain, scale, alpha, parts = self.chain, self.scale, self.alpha, []
        for first in range(start, stop, step := max(WORKING_BYTES // (8 * chain.tables(0).finish.size), 1)):
            rows = densities.evaluate(first, min(first + step, stop), chain.n_columns)[0]
            tape = Tape(chain.tables(0), chain.by_block(rows), alpha, best=False)
            scales = scale + tape.scales.cumsum()
            parts.append(np.logaddexp.reduce(tape.alpha[1:], axis=2)[:, chain.live] + scales[:, None])
            scale, alpha = float(scales[-1]), tape.alpha[-1].copy()
        return np.concatenate(parts), TimedFilter(chain, self.frames + stop - start, scale, alpha)

    @property
    def log_probability(self) -> float:
        assert self.alpha is not None
        return self.scale + float(
            np.logaddexp.reduce(self.alpha + self.chain.tables(self.frames).finish, axis=None)
        )
