"""Context-dependent models of segments."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from thmm_ext.classify.segment.combination import default_scales
from thmm_ext.classify.segment.per_label import PerLabel
from thmm_ext.decode.durations import LogGaussianDurations
from thmm_ext.decode.ngram import NGram
from thmm_ext.decode.segment_lattice import SegmentLattice
from thmm_ext.decode.segments import Segments, split
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Float64Array, IndexArray
from thmm_ext.inference.threads import parallel_map
from thmm_ext.training.sources import InMemory

SIDES = (-1, 1)
SHORTLIST = 5  # labels of a segment that are scored in context
MIN_POSTERIOR = 0.02  # the least posterior of a neighbour's label that counts


@dataclass
class InContext(PerLabel):
    """Left and right biphones: `model` for each label, and a MAP-adapted copy for each neighbouring label.

    A pair of labels with fewer than `fewest` examples backs off to the context-independent model. `relevance` is
    MAP's relevance factor. A neighbour's label is unknown, so the gain from each is weighted by its lattice
    posterior. A `Decoder` uses the context-independent models.
    """

    relevance: float = 8.0
    fewest: int = 5
    pairs: list[Any] = field(default_factory=list)  # (side, neighbour, label, model)

    def fit(self, segments: Segments, labels: IndexArray, n_classes: int) -> Self:
        arguments.count("fewest", self.fewest)
        super().fit(segments, labels, n_classes)._adapt(segments, labels)
        return self

    def refit(self, segments: Segments, labels: IndexArray) -> None:
        super().refit(segments, labels)
        self._adapt(segments, labels)

    def _adapt(self, segments: Segments, labels: IndexArray) -> None:
        n, found = len(self.models), []
        self.durations = LogGaussianDurations.estimate(segments.lengths, labels, n)
        self.bigram = NGram.estimate(split(labels, segments.offsets), n)
        sample = segments.take(np.arange(min(len(segments.utterances), 20)))
        self.scales = default_scales(super().score_segments(sample), {})
        for side in SIDES:
            rows = _with_neighbour(segments, side)
            for pair, own in _groups(labels[rows + side] * n + labels[rows]):
                if len(own) >= self.fewest:
                    found.append((side, *divmod(pair, n), rows[own]))

        def one(item: tuple[int, int, int, IndexArray]) -> tuple[int, int, int, Any]:
            source = InMemory(self._training(segments, item[3]))
            return *item[:3], self.models[item[2]].adapt(source, relevance=self.relevance)

        self.pairs = parallel_map(one, found)

    def score_segments(self, segments: Segments) -> Float64Array:
        plain = super().score_segments(segments)
        durations = self.durations.log_probability(segments.lengths)
        posteriors = SegmentLattice(durations, segments.offsets, self.bigram).posteriors(plain, self.scales)
        listed = plain >= np.sort(plain, axis=1)[:, -min(SHORTLIST, plain.shape[1]), None]
        candidates = {}
        for side in SIDES:
            rows = _with_neighbour(segments, side)
            candidates[side] = [rows[own] for own in (listed & np.isfinite(plain))[rows].T]

        def one(pair: tuple[int, int, int, Any]) -> tuple[IndexArray, Any]:
            side, neighbour, label, model = pair
            rows = candidates[side][label]
            rows = rows[posteriors[rows + side, neighbour] >= MIN_POSTERIOR]
            if not len(rows):
                return rows, 0.0
            scores = self._scores(model, segments, rows)
            gains = np.where(np.isfinite(scores), scores - plain[rows, label], 0)
            return rows, posteriors[rows + side, neighbour] * gains

        scores = plain.copy()
        for pair, (rows, gains) in zip(self.pairs, parallel_map(one, self.pairs), strict=True):
            scores[rows, pair[2]] += gains
        return scores


def _with_neighbour(segments: Segments, side: int) -> IndexArray:
    """The segments that have another on this side in their utterance."""
    outermost = segments.offsets[:-1] if side < 0 else segments.offsets[1:] - 1
    return np.delete(np.arange(len(segments)), outermost)


def _groups(keys: IndexArray) -> Iterator[tuple[int, IndexArray]]:
    order = np.argsort(keys, kind="stable")
    values, firsts = np.unique(keys[order], return_index=True)
    return zip(values.tolist(), np.split(order, firsts[1:]), strict=False)
