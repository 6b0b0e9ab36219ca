"""What the segment classifier and the decoder ask of an acoustic model, and one generative model a label."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from thmm_ext.classify.per_class import fit_per_class, score_per_class
from thmm_ext.classify.segment_data import Segments
from thmm_ext.classify.segment_frames import (
    fewest_frames,
    frames_suffice,
    label_chains,
    state_scores,
    with_early_exits,
)
from thmm_ext.emissions.nested import order_of
from thmm_ext.inference.batch import Batch, Float64Array, FloatArray, IndexArray, offsets_of, spans
from thmm_ext.inference.semimarkov_search import LabelChains
from thmm_ext.inference.threads import parallel_map
from thmm_ext.models.base import quietly
from thmm_ext.models.markov import MarkovModel
from thmm_ext.models.temporal_hmm import TemporalHMM

BLOCK = 1 << 16  # frames that are gathered or scored at once
REFIT_ITERATIONS = 3


class Scorer:
    """An acoustic model of all labels. Scores are logs, on any scale; labels run from 0."""

    chains: LabelChains | None = None  # set by `fit` if the model scores single frames

    def fit(self, segments: Segments, labels: IndexArray, n_classes: int) -> Self:
        raise NotImplementedError

    def refit(self, segments: Segments, labels: IndexArray) -> None:
        """Learn from the utterances that were held out too, if that is cheap. These are all of them."""

    def score_segments(self, segments: Segments) -> Float64Array:
        """(segments, labels)."""
        raise NotImplementedError

    def score_frames(self, utterances: Batch) -> FloatArray:
        """(frames, labels, cells), to be read through `chains`."""
        raise NotImplementedError

    def score_arcs(self, arcs: Segments, labels: IndexArray, frames: FloatArray | None) -> Float64Array:
        """(arcs,): overlapping segments, each under one label. `frames` is `score_frames`, if at hand."""
        distinct, which = np.unique(arcs.starts * (arcs.stops.max() + 1) + arcs.stops, return_inverse=True)
        starts, stops = np.divmod(distinct, arcs.stops.max() + 1)
        offsets = np.searchsorted(starts, arcs.utterances.offsets)
        return self.score_segments(Segments(arcs.utterances, starts, stops, offsets))[which, labels]


class FrameScorer(Scorer):
    """A model that scores each frame under each cell of each label. A segment scores its best path."""

    def fit_cells(self, segments: Segments, labels: IndexArray, n_classes: int, n_cells: int) -> IndexArray:
        """Make each label a row of cells, and return each frame's `label * n_cells + cell`, or -1."""
        steps = np.eye(n_cells, dtype=bool)
        entry, exits = (np.tile(np.where(steps[cell], 0, -np.inf), (n_classes, 1)) for cell in (0, -1))
        within = np.tile(np.where(steps | np.eye(n_cells, k=1, dtype=bool), 0, -np.inf), (n_classes, 1, 1))
        self.chains = LabelChains(entry, within, with_early_exits(exits, segments.lengths, labels))
        lengths, targets = segments.lengths, np.full(len(segments.utterances.frames), -1)
        cells = spans(0 * lengths, lengths) * n_cells // np.repeat(np.maximum(lengths, n_cells), lengths)
        targets[spans(segments.starts, lengths)] = np.repeat(labels, lengths) * n_cells + cells
        return targets

    def score_segments(self, segments: Segments) -> Float64Array:
        assert self.chains is not None
        n, parts = len(self.chains.entry), []
        blocks = segments.utterances.offsets[:-1] // BLOCK
        for block in np.unique(blocks):
            part = segments.take(np.flatnonzero(blocks == block))
            arcs = np.repeat(part.starts, n), np.repeat(part.stops, n), np.tile(np.arange(n), len(part))
            parts.append(self.chains.score(self.score_frames(part.utterances), *arcs))
        return np.concatenate(parts).reshape(-1, n)

    def score_arcs(self, arcs: Segments, labels: IndexArray, frames: FloatArray | None) -> Float64Array:
        assert self.chains is not None
        frames = self.score_frames(arcs.utterances) if frames is None else frames
        return self.chains.score(frames, arcs.starts, arcs.stops, labels)


@dataclass
class PerLabel(Scorer):
    """A copy of `model`, ours or pomegranate's, trained on each label's segments."""

    model: Any
    best_path: bool = False
    models: list[Any] = field(default_factory=list)
    chains: LabelChains | None = None

    def fit(self, segments: Segments, labels: IndexArray, n_classes: int) -> Self:
        self.models = fit_per_class(self.model, self._training(segments, slice(None)), labels, n_classes)
        self._find_chains(segments, labels)
        return self

    def refit(self, segments: Segments, labels: IndexArray) -> None:
        def one(label: int) -> None:
            model, batch = self.models[label], self._training(segments, labels == label)
            with quietly():
                for _ in range(min(REFIT_ITERATIONS, model.max_iter)):
                    model.summarize(batch)
                    model.from_summaries()

        parallel_map(one, range(len(self.models)))
        self._find_chains(segments, labels)

    def _training(self, segments: Segments, which: Any) -> Batch:
        return _slowed(segments.batch(order_of(self.model), which), fewest_frames(self.model))

    def _find_chains(self, segments: Segments, labels: IndexArray) -> None:
        if isinstance(self.models[0], MarkovModel):
            self.chains = label_chains(self.models, segments.lengths, labels)

    def score_frames(self, utterances: Batch) -> FloatArray:
        assert self.chains is not None
        return state_scores(self.models, utterances, self.chains.entry.shape[1])

    def score_segments(self, segments: Segments) -> Float64Array:
        batch = segments.batch(order_of(self.model))
        scores = np.array(score_per_class(self.models, batch, self.best_path), np.float64)
        for least in (2, 3, 4, 6, 8, 16, 32, 64):
            if len(lost := np.flatnonzero(scores.max(axis=1) == -np.inf)):
                slowed = _slowed(batch.take(lost), least)
                shares = batch.lengths[lost] / slowed.lengths
                scores[lost] = score_per_class(self.models, slowed, self.best_path) * shares[:, None]
        return scores

    def score_arcs(self, arcs: Segments, labels: IndexArray, frames: FloatArray | None) -> Float64Array:
        if frames is not None and self.chains is not None and frames_suffice(self.models[0]):
            return self.chains.score(frames, arcs.starts, arcs.stops, labels)
        scores, depth = np.empty(len(labels)), order_of(self.model)
        order = np.argsort(labels, kind="stable")
        blocks = offsets_of(arcs.lengths[order])[:-1] // BLOCK
        for own in np.split(order, np.flatnonzero(np.diff(labels[order]) | np.diff(blocks)) + 1):
            model = self.models[labels[own[0]]]
            scores[own] = score_per_class([model], arcs.batch(depth, own), self.best_path)[:, 0]
        return scores


def _slowed(batch: Batch, least: int) -> Batch:
    """With frames repeated in each sequence of fewer than `least`, which no path of a model would fit."""
    old, new = batch.lengths, np.maximum(batch.lengths, least)
    if (old == new).all():
        return batch
    rows = np.repeat(batch.offsets[:-1], new) + spans(0 * new, new) * np.repeat(old, new) // np.repeat(
        new, new
    )
    return replace(batch, frames=batch.frames[rows], offsets=offsets_of(new))


def small_hmms(components: int, iterations: int, seed: int) -> PerLabel:
    """GMM-HMMs that are quick to train and to run over every frame."""
    return PerLabel(
        TemporalHMM.gaussian(
            3, components, "left-right", temporal=False, max_iter=iterations, random_state=seed
        )
    )


def as_scorer(name: str, model: Any, best_path: bool, seed: int) -> Scorer:
    """An unfitted scorer of its own for one entry of a classifier's `models`."""
    if not isinstance(model, Scorer) and not hasattr(model, "log_probability"):
        raise ValueError(
            f"The model {name!r} is a {type(model).__name__}. Give a sequence model or a Scorer."
        )
    model = clone(model) if hasattr(model, "get_params") else copy.deepcopy(model)
    if hasattr(model, "get_params") and model.get_params().get("random_state", seed) is None:
        model.set_params(random_state=seed)
    return model if isinstance(model, Scorer) else PerLabel(model, best_path)


def checked_scores(name: str, scorer: Scorer, segments: Segments, n_classes: int) -> Float64Array:
    scores = np.asarray(scorer.score_segments(segments), np.float64)
    if scores.shape != (len(segments), n_classes):
        raise ValueError(
            f"The model {name!r} gave scores of shape {scores.shape}, not {len(segments), n_classes}."
        )
    if not (fits := np.isfinite(scores.max(axis=1))).all():
        raise ValueError(
            f"{segments.place(int(fits.argmin()))}: the model {name!r} rules out every label, or gives NaN. "
            "Check the segment's features, or train with smoothing."
        )
    return scores
