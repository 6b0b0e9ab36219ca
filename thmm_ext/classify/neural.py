"""Small neural networks as scorers of segments and of whole sequences."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from thmm_ext.classify.neural_inputs import Distortion, Examples, Stream, Units, filled, owners_of, stream
from thmm_ext.classify.neural_network import Design, Network
from thmm_ext.classify.segment_data import Segments
from thmm_ext.classify.segment_scorers import FrameScorer
from thmm_ext.classify.sequence_base import ScoringClassifier, distinct, positions, read_labels
from thmm_ext.classify.sequence_data import checked_source
from thmm_ext.emissions.layers import one_thread
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch, Float64Array, FloatArray, IndexArray, spans
from thmm_ext.inference.threads import parallel_map
from thmm_ext.inference.validation import as_batch

DESIGNS = {
    "segments": Design(
        128, (1, 2, 4), 3, "neighbours", 200, 2048, 24, 1.2e12, Distortion(1, 0.25, 0.25, 0.25)
    ),
    "frames": Design(256, (0, 0), 1, "frames", 8, 2048, 8, 1e12, Distortion()),
    "shape": Design(
        64, (2, 4, 8), 6, "mean", 200, 1024, 20, 1.2e11, Distortion(1.5, 0.3, 0.3, 0, 0.3, 0.5, 0.4, 0.4, 0.2)
    ),
}
BLOCK = 4096  # frames scored at once, in whole utterances
REFIT_EFFORT, REFIT_PACE = 0.15, 0.25


class NeuralScorer(FrameScorer, BaseEstimator):
    """A small convolutional network over all labels, as a model of a `SegmentClassifier`.

    Parameters
    ----------
    design : "segments" sees each segment's frames, its length, and three segments on either side. "frames"
        sees five frames at a time and averages, for classes that differ in texture. "shape" follows a
        segment from start to end, for classes that differ in their course. A `Design` sets every size.
    effort : scales the work of training, which follows the amount of data up to a fixed bound.
    random_state : the seed. torch's global generator is not used.
    """

    def __init__(self, design: str | Design = "segments", effort: float = 1.0, random_state: Any = 0) -> None:
        self.design = design
        self.effort = effort
        self.random_state = random_state

    def fit(self, segments: Segments, labels: IndexArray, n_classes: int) -> Self:
        design, utterances = self.design, segments.utterances
        if not isinstance(design, Design):
            design = DESIGNS[arguments.choice("design", design, DESIGNS)]
        rng = arguments.generator(self.random_state)
        self.units_, self.n_classes_ = Units.of(utterances), n_classes
        self.network_ = Network(design.sized(len(utterances.frames)), utterances.n_features, n_classes, rng)
        self._learn(segments, labels, arguments.amount("effort", self.effort), 1, rng)
        return self

    def refit(self, segments: Segments, labels: IndexArray) -> None:
        rng = arguments.generator(self.random_state).spawn(3)[2]  # `fit` has used the others
        self._learn(segments, labels, REFIT_EFFORT * self.effort, REFIT_PACE, rng)

    def _learn(
        self, segments: Segments, labels: IndexArray, effort: float, pace: float, rng: np.random.Generator
    ) -> None:
        design, n = self.network_.design, self.n_classes_
        segments = replace(segments, utterances=filled(self.units_(segments.utterances)))
        targets, lengths = self.fit_cells(segments, labels, n, design.cells), segments.utterances.lengths
        chances = np.maximum(lengths / design.crop, 1)
        if len(segments) == len(lengths):  # whole sequences, so rare classes can be shown more often
            chances /= np.sqrt(np.bincount(labels, chances)[labels])
        seen = np.repeat(chances * np.minimum(design.crop / lengths, 1), lengths)
        counts = np.bincount(targets + 1, seen, n * design.cells + 1)[1:]
        counts += 0.05 * counts.mean()  # as the smoothed targets do
        self.log_priors_ = np.log(counts / counts.sum()).astype(np.float32)
        examples = Examples(segments, targets, chances, design.cells)

        def batches(size: int, rng: np.random.Generator) -> Iterator[Stream]:
            longest, unit = min(design.crop, size // 2), self.units_.deviation[0]
            while True:
                yield examples.draw(size, longest, design.gap, design.distortion, unit, rng)

        self.network_.learn(batches, len(targets), effort, rng, pace)

    def score_frames(self, utterances: Batch) -> FloatArray:
        """Log posteriors less log priors, which stand in for log-likelihoods."""

        def score(hidden: torch.Tensor, laid: Stream) -> torch.Tensor:
            return self.network_.frame_head(hidden)[laid.rows].log_softmax(1)

        scores = self._run(whole(utterances), score)
        scores -= self.log_priors_
        return scores.reshape(len(scores), self.n_classes_, -1)

    def score_segments(self, segments: Segments) -> Float64Array:
        if self.network_.design.head != "neighbours":
            return super().score_segments(segments)

        def score(hidden: torch.Tensor, laid: Stream) -> torch.Tensor:
            return self.network_.segments(hidden, laid)[laid.used[:, 0] > 0].log_softmax(1)

        return self._run(segments, score).astype(np.float64)

    def _run(self, segments: Segments, score: Callable[[torch.Tensor, Stream], torch.Tensor]) -> FloatArray:
        design, blocks = self.network_.design, segments.utterances.offsets[:-1] // BLOCK

        def one(utterances: IndexArray) -> FloatArray:
            part = segments.take(utterances)
            batch, lengths, owners = filled(self.units_(part.utterances)), part.lengths, owners_of(part)
            cells = np.zeros_like(owners)
            cells[owners >= 0] = (
                spans(0 * lengths, lengths)
                * design.cells
                // np.maximum(lengths, design.cells).repeat(lengths)
            )
            laid = stream(batch.frames, batch.lengths, owners, cells, design.gap)
            with one_thread(), torch.no_grad():
                return score(self.network_(laid), laid).numpy()

        return np.concatenate(
            parallel_map(one, np.split(np.arange(len(blocks)), np.flatnonzero(np.diff(blocks)) + 1))
        )


class NeuralClassifier(ScoringClassifier):
    """A `NeuralScorer` for whole sequences. The design "frames" suits voices, and "shape" words."""

    def __init__(self, design: str | Design = "frames", effort: float = 1.0, random_state: Any = 0) -> None:
        self.design = design
        self.effort = effort
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        batch = as_batch(X)
        classes = distinct(labels := read_labels(y, len(batch)))
        codes = positions(labels, classes)
        scorer = NeuralScorer(self.design, self.effort, self.random_state)
        self.scorer_ = scorer.fit(whole(batch), codes, len(classes))
        self.classes_, self.class_prior_ = classes, np.bincount(codes) / len(codes)
        self.n_features_in_, self.columns_ = batch.n_features, batch.columns
        return self

    def log_likelihoods(self, X: Any) -> Float64Array:
        """(sequences, classes): the sum of the frames' scores along each class's best path."""
        return self._each(X, self._totals)

    def _log_scores(self, X: Any) -> Float64Array:
        # Each frame's score already speaks for many frames, so they are averaged.
        return self._each(X, lambda batch: self._totals(batch) / batch.lengths[:, None]) + np.log(
            self.class_prior_
        )

    def _totals(self, batch: Batch) -> Float64Array:
        return FrameScorer.score_segments(self.scorer_, whole(batch))

    def _each(self, X: Any, score: Callable[[Batch], Float64Array]) -> Float64Array:
        check_is_fitted(self, "scorer_")
        return np.vstack(list(checked_source(X, self.n_features_in_, self.columns_).map(score)))


def whole(batch: Batch) -> Segments:
    """Each sequence as an utterance of one segment."""
    return Segments(batch, batch.offsets[:-1], batch.offsets[1:], np.arange(len(batch) + 1))
