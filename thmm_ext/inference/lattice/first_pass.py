"""Searches over frame scores: the Viterbi path, lattice generation, and forced alignment."""

from typing import NamedTuple

import numpy as np

from thmm_ext.inference.batch import Float64Array, FloatArray, IndexArray
from thmm_ext.inference.hsmm.tape import SemiMarkov, Tape, compiled
from thmm_ext.inference.lattice.lattice import Lattice

SHORT = 32  # frames; a longer arc must start and stop near boundaries of the best path, or silence costs T^2
NEAR = 3  # frames
SPAN = 4  # the most segments of the best path that such an arc may cover
MAX_DENSITY = 150  # arcs a frame, past which the beam narrows
MAX_BACK_POINTERS = 1 << 27  # back pointers, past which an alignment keeps a band of the transcript


class LabelChains(NamedTuple):
    """The log transition weights of each label's HMM."""

    entry: Float64Array  # (labels, states)
    within: Float64Array  # (labels, states, states)
    exits: Float64Array  # (labels, states)

    def score(
        self, frames: FloatArray, starts: IndexArray, stops: IndexArray, labels: IndexArray
    ) -> Float64Array:
        """The best path of each segment through its label, given (frames, labels, states) log scores."""
        self._check(frames, labels)
        if not len(starts) == len(stops) == len(labels) or ((starts < 0) | (starts >= stops)).any():
            raise ValueError("Each segment needs a label, and a start before its stop.")
        if stops.max(initial=0) > len(frames):
            raise ValueError(f"A segment stops at {stops.max()}, but there are {len(frames)} frames.")
        order = np.lexsort((stops, labels, starts))
        scores = np.empty(len(order))
        arcs = (part[order].astype(np.int64) for part in (starts, stops, labels))
        scores[order] = compiled().score_arcs(np.ascontiguousarray(frames), *self, *arcs)
        return scores

    def align(
        self, frames: FloatArray, labels: IndexArray, width: int | None = None
    ) -> tuple[float, IndexArray]:
        """The score of the best path through a transcript, or -inf, and its labels' (labels, 2) bounds."""
        self._check(frames, labels)
        if not 0 < len(labels) <= len(frames):
            return -np.inf, np.zeros((len(labels), 2), np.int64)
        width = min(width or max(MAX_BACK_POINTERS // (len(frames) * frames.shape[2]), 64), len(labels))
        score, starts = compiled().align(np.ascontiguousarray(frames), *self, labels.astype(np.int64), width)
        return score, np.column_stack([starts, np.append(starts[1:], len(frames))])

    def _check(self, frames: FloatArray, labels: IndexArray) -> None:
        n, k = self.entry.shape
        if (frames.shape[1:], self.within.shape, self.exits.shape) != ((n, k), (n, k, k), (n, k)):
            raise ValueError(f"The frame scores are {frames.shape}, but must be (frames, {n}, {k}).")
        if ((labels < 0) | (labels >= n)).any():
            raise ValueError(f"Labels must run from 0 to {n - 1}.")


class FirstPass:
    """One recording's frames under the labels' chains and a bigram of starts, edges and ends."""

    def __init__(
        self, chains: LabelChains, frames: FloatArray, bigram: tuple[Float64Array, Float64Array, Float64Array]
    ) -> None:
        chains._check(frames, np.zeros(0, np.int64))
        self.chains, (self.starts, edges, self.ends) = chains, bigram
        free = np.zeros((len(edges), 1))
        finish = (chains.exits + self.ends[:, None])[:, None]
        starts = self.starts[:, None] + chains.entry
        chain = SemiMarkov(
            starts, edges, chains.entry[:, None], chains.within, chains.exits, free, free, finish
        )
        self.tape = Tape(chain, frames, None, best=True)
        self.possible = self.tape.finished() > -np.inf

    def best(self) -> Lattice:
        """The best path, as a lattice with no alternatives."""
        path = self.tape.trace(None)[1:]
        starts = np.flatnonzero(path[:, 3])
        arcs = starts, np.append(starts[1:], len(path)), path[starts, 0]
        return Lattice.of(arcs, len(path))

    def lattice(self, beam: float) -> Lattice:
        """Every segment that lies on a path within `beam` of the best."""
        best, tape = self.best(), self.tape
        beta, leave = tape.backward(None, None)
        arrive, leave = tape.arrive[:, 0], np.vstack([leave[:, 0], self.ends - tape.finished()])
        arrive[0] = self.starts
        nodes = np.append(best.starts, best.last)
        furthest = nodes[np.minimum(np.arange(len(nodes)) + SPAN, len(nodes) - 1)] + NEAR
        reach = np.zeros(best.last + 1, np.int64)
        for step in range(-NEAR, NEAR + 1):
            np.maximum.at(reach, np.clip(nodes + step, 0, best.last), furthest)
        scaled = tape.frames - tape.scales[:, None, None]
        arguments = scaled, *self.chains, arrive, leave, beta[1:, :, 0]
        for _ in range(12):
            found = compiled().find_arcs(*arguments, beam + 1e-6, SHORT, reach, MAX_DENSITY * best.last)
            if found is not None and found.size:
                return Lattice.of(found, best.last).take(np.argsort(found[1], kind="stable"))
            beam *= 0.7
        return best  # no beam is narrow enough: the scores hardly differ between labels
