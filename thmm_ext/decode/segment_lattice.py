"""The lattice of every labelling of segments whose boundaries are known."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from thmm_ext.decode.ngram import NGram
from thmm_ext.decode.segments import split
from thmm_ext.inference.batch import Float64Array, IndexArray
from thmm_ext.inference.chunks import Given
from thmm_ext.inference.hmm import recursions
from thmm_ext.inference.hmm.chain import Chain
from thmm_ext.inference.lattice.lattice import Lattice
from thmm_ext.inference.threads import parallel_map


class Scales(NamedTuple):
    """A labelling scores (acoustic + duration * log P(lengths) + language * log P(labels)) / posterior."""

    duration: float = 8.0
    language: float = 8.0
    posterior: float = 8.0


@dataclass
class SegmentLattice:
    durations: Float64Array  # (segments, labels): log probabilities
    offsets: IndexArray  # (utterances + 1,)
    language: NGram
    shortlist: int | None = None  # above order 2, keep only this many labels of each segment

    def posteriors(self, acoustic: Float64Array, scales: Scales) -> Float64Array:
        """(segments, labels), by forward-backward."""
        return self._run(acoustic, scales, best=False)

    def best(self, acoustic: Float64Array, scales: Scales) -> IndexArray:
        """(segments,): the labels of the Viterbi path."""
        return self._run(acoustic, scales, best=True)

    def _run(self, acoustic: Float64Array, scales: Scales, best: bool) -> np.ndarray:
        scores = (acoustic + scales.duration * self.durations) / scales.posterior
        automaton = self.language.automaton.scaled(scales.language / scales.posterior)
        n_labels = scores.shape[1]

        # A chain over histories would hold a square matrix of them, with only `n_labels` entries a row.
        def through_histories(own: Float64Array) -> tuple[float, np.ndarray]:
            floor = np.sort(own, axis=1)[:, -min(self.shortlist or n_labels, n_labels), None]
            starts, labels = np.array(np.nonzero(own >= floor), np.int32, order="C")
            lattice = Lattice(starts, starts + 1, labels, len(own))
            if best:
                found = lattice.best(own[starts, labels], automaton)
                return (found[0][0], labels[found[0][1]]) if found else (-np.inf, np.zeros(len(own), int))
            shares = np.zeros(own.shape)
            total, shares[starts, labels] = lattice.posteriors(own[starts, labels], automaton)
            return total, shares

        if self.language.order <= 2:
            run = recursions.viterbi if best else recursions.smooth
            totals, result, *_ = run(Chain.plain(*automaton.bigram()), Given(scores), self.offsets)
        else:
            each, parts = zip(*parallel_map(through_histories, split(scores, self.offsets)), strict=True)
            totals, result = np.array(each), np.concatenate(parts)
        if self.shortlist is None and not np.isfinite(totals).all():
            raise ValueError(
                f"utterance {np.isfinite(totals).argmin()}: every labelling has the probability 0, since the "
                "language model never saw one that fits. Train with smoothing above 0."
            )
        return np.nan_to_num(result)
