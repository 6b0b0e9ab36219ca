"""Scores, posteriors, counts and paths of a chain over packed sequences.

Each function runs a chunk's densities and its recursion together while both are in the cache. A sequence
too long for a chunk is run forward in pieces, keeping a checkpoint between them; whatever looks back then
runs the pieces again, last to first. An impossible sequence scores -inf, and its other results mean nothing.
The chain supplies the kernel, so these functions also serve one with explicit durations, and one
whose transitions vary with the inputs of `densities.batch`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from thmm_ext.inference.batch import FLOAT64, Float64Array, FloatArray, IndexArray
from thmm_ext.inference.chunks import (
    CACHE_BYTES,
    WORKING_BYTES,
    Chunk,
    Densities,
    aligned,
    plan,
    require_memory,
)
from thmm_ext.inference.hmm.chain import Chain
from thmm_ext.inference.statistics import Statistics
from thmm_ext.inference.threads import parallel_map, stop_if_interrupted

MOST_TASKS = 64  # each has sums of its own


class Expectation(NamedTuple):
    scores: Float64Array  # (sequences,)
    counts: Statistics  # summed over the batch
    sums: list[Any]  # what `Densities.accumulate` built, in a fixed order


class Posterior(NamedTuple):
    scores: Float64Array  # (sequences,)
    occupancy: FloatArray  # (frames, substates)
    counts: Statistics


class Paths(NamedTuple):
    scores: Float64Array  # (sequences,)
    substates: IndexArray  # (frames,), or (draws, frames) if sampled


class _Visit(NamedTuple):
    """One kernel call: whole sequences, or one piece of one."""

    start: int
    stop: int
    arguments: tuple[IndexArray, Float64Array, int, int]  # offsets, scores, together, shortest
    resume: FloatArray | None = None
    finishes: bool = True


class _Pass:
    def __init__(
        self, chain: Chain, densities: Densities, offsets: IndexArray, mode: str | None = None
    ) -> None:
        self.chain, self.densities, self.offsets = chain.over(densities.batch), densities, offsets
        self.recursion = self.chain.recursion(densities.dtype, mode)
        self.scores = np.empty(len(offsets) - 1)

    def plan(self, looks_back: bool) -> list[Chunk]:
        tape = self.recursion.record if looks_back else 0
        return plan(self.offsets, self.densities, self.recursion.stride, tape, self.chain.starts.shape[1])

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return parallel_map(function, items) if self.densities.thread_safe else list(map(function, items))

    def evaluate(self, visit: _Visit, keep: bool = False) -> tuple[FloatArray, Any]:
        stop_if_interrupted()
        return self.densities.evaluate(visit.start, visit.stop, self.recursion.stride, keep)

    def whole(self, chunk: Chunk) -> _Visit:
        offsets = self.offsets[chunk.first : chunk.last + 1]
        arguments = offsets, self.scores[chunk.first : chunk.last], chunk.together, self.chain.shortest
        return _Visit(int(offsets[0]), int(offsets[-1]), arguments)

    def pieces(self, chunk: Chunk) -> Iterator[_Visit]:
        """Run a long sequence forward and score it, yielding each piece with the frame that it resumes from."""
        first, end = self.offsets[chunk.first : chunk.last + 1].tolist()
        shortest = self.chain.shortest if end - first < self.chain.shortest else 0
        total, resume = 0.0, None
        for start in range(first, end, chunk.piece):
            stop = min(start + chunk.piece, end)
            arguments = np.array([start, stop], np.int64), np.empty(1), 1, shortest
            visit = _Visit(start, stop, arguments, resume, stop == end)
            resume = None if visit.finishes else np.empty(self.recursion.record, self.recursion.dtype)
            self.recursion.forward(self.evaluate(visit)[0], *arguments, visit.resume, resume)
            total += arguments[1][0]
            yield visit
        self.scores[chunk.first] = total

    def backwards(self, chunk: Chunk) -> list[_Visit]:
        if not chunk.piece:
            return [self.whole(chunk)]
        visits = list(self.pieces(chunk))[::-1]
        return visits if self.scores[chunk.first] > -np.inf else []

    def forward(self, chunk: Chunk) -> None:
        if chunk.piece:
            for _ in self.pieces(chunk):
                pass
        else:
            visit = self.whole(chunk)
            self.recursion.forward(self.evaluate(visit)[0], *visit.arguments)

    def smooth(
        self, weights: FloatArray | None, out: Callable[..., None] | None
    ) -> tuple[Statistics, list[Any]]:
        """Send each chunk's posteriors to `out(start, stop, occupancy)` or, without one, to the densities' sums."""
        recursion, dtype = self.recursion, self.densities.dtype

        def task(
            chunks: "list[Chunk]",
        ) -> "tuple[Float64Array, Any]":  # quoted, or each call builds the types
            counts, sums = np.zeros(recursion.n_counts), None
            for chunk in chunks:
                link = np.empty(recursion.record, recursion.dtype) if chunk.piece else None
                weight = None if weights is None else weights[chunk.first : chunk.last]
                for visit in self.backwards(chunk):
                    rows, kept = self.evaluate(visit, keep=out is None)
                    occupancy = rows
                    if out is not None and self.chain.one_codebook:
                        occupancy = aligned(len(rows), recursion.substate_stride, dtype)
                    recursion.smooth(
                        rows, *visit.arguments, weight, occupancy, out is not None, counts,
                        visit.resume, link, visit.finishes,
                    )  # fmt: skip
                    if out is None:
                        sums = self.densities.accumulate(sums, visit.start, visit.stop, kept, occupancy)
                    else:
                        out(visit.start, visit.stop, occupancy[:, : self.chain.n_substates])
            return counts, sums

        chunks = self.plan(looks_back=True)
        done = [task(chunks)] if len(chunks) == 1 else self.map(task, _tasks(chunks, recursion.n_counts))
        counts = reduce(np.add, [counts for counts, _ in done])
        return self.chain.unpack(recursion, counts), [sums for _, sums in done if sums is not None]


def _tasks(chunks: list[Any], n_sums: int) -> list[list[Any]]:
    """Runs of chunks that share their sums: enough to keep threads busy, few enough to add up cheaply."""
    count = min(len(chunks), max(8, min(len(chunks) // 8 * 2, MOST_TASKS, WORKING_BYTES // n_sums)))
    return [chunks[i * len(chunks) // count : (i + 1) * len(chunks) // count] for i in range(count)]


def score(chain: Chain, densities: Densities, offsets: IndexArray, best: bool = False) -> Float64Array:
    """The log-likelihood of each sequence or, if `best`, that of its best path."""
    run = _Pass(chain, densities, offsets, "best" if best else None)
    run.map(run.forward, run.plan(looks_back=False))
    return run.scores


def expect(
    chain: Chain, densities: Densities, offsets: IndexArray, weights: Float64Array | None = None
) -> Expectation:
    """The E-step. `weights`, one a sequence, are at most 1, so that float32 holds their products."""
    run = _Pass(chain, densities, offsets)
    return Expectation(run.scores, *run.smooth(weights, None))


def smooth(
    chain: Chain,
    densities: Densities,
    offsets: IndexArray,
    weights: Float64Array | None = None,
    keep: Callable[[FloatArray], np.ndarray] = np.asarray,
) -> Posterior:
    """Forward-backward: each frame's posterior over the substates, times its sequence's weight.

    Only what `keep` makes of each chunk's (frames, substates) is kept.
    """
    run, form = _Pass(chain, densities, offsets), keep(np.empty((0, chain.n_substates), densities.dtype))
    require_memory(int(offsets[-1]) * math.prod(form.shape[1:]) * form.itemsize, "The posteriors")
    kept = np.empty((offsets[-1], *form.shape[1:]), form.dtype)

    def store(start: int, stop: int, occupancy: FloatArray) -> None:
        kept[start:stop] = keep(occupancy)

    return Posterior(run.scores, kept, run.smooth(weights, store)[0])


def viterbi(chain: Chain, densities: Densities, offsets: IndexArray) -> Paths:
    """The best path of each sequence through the substates, and its log-likelihood."""
    run = _Pass(chain, densities, offsets, "best")
    substates = np.zeros(offsets[-1], np.int64)

    def trace(chunk: Chunk) -> None:
        links = np.full(1, -1, np.int64)
        for visit in run.backwards(chunk):
            path = substates[None, visit.start : visit.stop]
            run.recursion.trace(run.evaluate(visit)[0], *visit.arguments, path, links, None, visit.resume)

    run.map(trace, run.plan(looks_back=True))
    return Paths(run.scores, substates)


def sample_paths(
    chain: Chain, densities: Densities, offsets: IndexArray, draws: int, rng: np.random.Generator
) -> Paths:
    """Paths drawn from the posterior of each sequence."""
    run = _Pass(chain, densities, offsets, "wide")
    require_memory(16 * draws * int(offsets[-1]), "The sampled paths")
    uniforms, substates = rng.random((draws, offsets[-1])), np.zeros((draws, offsets[-1]), np.int64)

    def trace(chunk: Chunk) -> None:
        links = np.full(draws, -1, np.int64)
        for visit in run.backwards(chunk):
            paths = np.zeros((draws, visit.stop - visit.start), np.int64)
            drawn = np.ascontiguousarray(uniforms[:, visit.start : visit.stop])
            run.recursion.trace(run.evaluate(visit)[0], *visit.arguments, paths, links, drawn, visit.resume)
            substates[:, visit.start : visit.stop] = paths

    run.map(trace, run.plan(looks_back=True))
    return Paths(run.scores, substates)


def sample_onward(
    chain: Chain, densities: Densities, frames: int, steps: int, draws: int, rng: np.random.Generator
) -> IndexArray:
    """(draws, steps): paths that follow the first `frames` of one sequence, and need not end there."""
    recursion, resume, score = chain.over(densities.batch).recursion(FLOAT64, "wide"), None, np.empty(1)
    for start in range(0, frames, size := max(CACHE_BYTES // (8 * recursion.stride), 16)):
        stop, leave = min(start + size, frames), np.empty(recursion.record)
        rows = densities.evaluate(start, stop, recursion.stride)[0]
        recursion.forward(rows, np.array([start, stop], np.int64), score, 1, 0, resume, leave)
        resume = leave
    require_memory(16 * draws * steps, "The sampled paths")
    paths, links = np.zeros((draws, steps), np.int64), np.full(draws, -1, np.int64)
    arguments = np.array([frames, frames + steps], np.int64), score, 1, steps + 1
    recursion.trace(
        np.zeros((steps, recursion.stride)), *arguments, paths, links, rng.random(paths.shape), resume
    )
    return paths


def log_alpha(chain: Chain, densities: Densities, offsets: IndexArray) -> Float64Array:
    """(frames, substates): the log probability of the frames so far and the substate, however small."""
    run = _Pass(chain, densities, offsets, "wide")
    require_memory(8 * int(offsets[-1]) * chain.n_substates, "The forward variables")
    out = np.empty((offsets[-1], chain.n_substates))

    def forward(chunk: Chunk) -> None:
        visit = run.whole(chunk)
        run.recursion.forward(
            run.evaluate(visit)[0], *visit.arguments, None, None, out[visit.start : visit.stop]
        )

    run.map(forward, run.plan(looks_back=False))
    return out


class Filter(NamedTuple):
    """The forward pass over one sequence whose frames arrive in pieces, in constant memory."""

    chain: Chain
    frames: int = 0
    scale: float = 0.0  # what `checkpoint` and `last` leave out of the log probability
    checkpoint: Any = None
    last: Any = None  # (substates,): the logs of the last frame's forward variables

    def advance(self, densities: Densities, frames: int) -> tuple[Float64Array, "Filter"]:
        """The log alphas of these frames, and the filter that has seen them."""
        # Checkpoints need one arithmetic throughout, and inputs to come may make a move as rare as they like.
        mode, gained = "wide" if self.chain.varies else None, np.empty(1)
        recursion = self.chain.over(densities.batch).recursion(FLOAT64, mode)
        out, checkpoint = np.empty((frames, self.chain.n_substates)), np.empty(recursion.record)
        rows = densities.evaluate(0, frames, recursion.stride)[0]
        recursion.forward(
            rows, np.array([0, frames], np.int64), gained, 1, 0, self.checkpoint, checkpoint, out
        )
        last = out[-1] - gained[0] if gained[0] > -np.inf else None
        out += self.scale
        return out, Filter(self.chain, self.frames + frames, self.scale + gained[0], checkpoint, last)

    @property
    def log_probability(self) -> float:
        return (
            self.scale + self.chain.log_end(self.last, self.checkpoint, self.frames) if self.frames else 0.0
        )


def most_probable(densities: Densities, frames: int, log_weights: Float64Array) -> IndexArray:
    """Each frame's column with the greatest weight times density."""
    size = max(CACHE_BYTES // (8 * densities.n_columns), 16)

    def best(start: int) -> IndexArray:
        rows = densities.evaluate(start, min(start + size, frames), 0)[0]
        return (rows[:, : len(log_weights)] + log_weights).argmax(axis=1)

    starts = range(0, frames, size)
    return np.concatenate(parallel_map(best, starts) if densities.thread_safe else list(map(best, starts)))
