"""The acoustic model that has one generative model per label."""

import copy
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from thmm_ext.classify.features import resampled
from thmm_ext.classify.segment.states import frames_suffice, label_chains, min_length, state_scores
from thmm_ext.classify.sequence.per_class import fit_per_class, order_of, score_per_class
from thmm_ext.decode.scorer import BLOCK, Scorer
from thmm_ext.decode.segments import Segments
from thmm_ext.inference.batch import Batch, Float64Array, FloatArray, IndexArray, offsets_of
from thmm_ext.inference.lattice.first_pass import LabelChains
from thmm_ext.inference.threads import parallel_map
from thmm_ext.models.base import quietly
from thmm_ext.models.hmm.model import TemporalHMM
from thmm_ext.training.effort import AUTO

REFIT_ITERATIONS = 3


@dataclass
class PerLabel(Scorer):
    """A copy of `model`, ours or pomegranate's, trained on each label's segments."""

    model: Any
    best_path: bool = False
    models: list[Any] = field(default_factory=list)
    chains: LabelChains | None = None

    def fit(self, segments: Segments, labels: IndexArray, n_classes: int) -> Self:
        self.models = fit_per_class(self.model, self._training(segments, slice(None)), labels, n_classes)
        self.chains = label_chains(self.models, segments.lengths, labels)
        return self

    def refit(self, segments: Segments, labels: IndexArray) -> None:
        most = self.models[0].max_iter
        for _ in range(REFIT_ITERATIONS if most == AUTO else min(REFIT_ITERATIONS, most)):
            self._summarize(segments, labels)
            self._from_summaries(segments.lengths, labels)

    def score_frames(self, utterances: Batch) -> FloatArray:
        assert self.chains is not None
        return state_scores(self.models, utterances, self.chains.entry.shape[1])

    def score_segments(self, segments: Segments) -> Float64Array:
        batch = segments.batch(order_of(self.model))
        scores = np.array(score_per_class(self.models, batch, self.best_path), np.float64)
        for length in (2, 3, 4, 6, 8, 16, 32, 64):  # a segment too short for every path has frames repeated
            if len(lost := np.flatnonzero(scores.max(axis=1) == -np.inf)):
                longer = resampled(batch.take(lost), length)
                shares = batch.lengths[lost] / longer.lengths
                scores[lost] = score_per_class(self.models, longer, self.best_path) * shares[:, None]
        return scores

    def score_arcs(self, arcs: Segments, labels: IndexArray, frames: FloatArray | None) -> Float64Array:
        if frames is not None and self.chains is not None and frames_suffice(self.models[0]):
            return self.chains.score(frames, arcs.starts, arcs.stops, labels)
        scores, order = np.empty(len(labels)), np.argsort(labels, kind="stable")
        blocks = offsets_of(arcs.lengths[order])[:-1] // BLOCK
        for own in np.split(order, np.flatnonzero(np.diff(labels[order]) | np.diff(blocks)) + 1):
            scores[own] = self._scores(self.models[labels[own[0]]], arcs, own)
        return scores

    def _scores(self, model: Any, segments: Segments, which: IndexArray) -> Float64Array:
        return score_per_class([model], segments.batch(order_of(self.model), which), self.best_path)[:, 0]

    def _training(self, segments: Segments, which: Any) -> Batch:
        return resampled(segments.batch(order_of(self.model), which), min_length(self.model))

    def _summarize(self, segments: Segments, labels: IndexArray) -> None:
        def one(label: int) -> None:
            with quietly():
                self.models[label].summarize(self._training(segments, labels == label))

        parallel_map(one, np.unique(labels).tolist())

    def _from_summaries(self, lengths: IndexArray, labels: IndexArray) -> None:
        def one(model: Any) -> None:
            with quietly():
                model.from_summaries()

        parallel_map(one, self.models)
        self.chains = label_chains(self.models, lengths, labels)


def small_hmms(components: int, iterations: int, seed: int) -> PerLabel:
    """GMM-HMMs that are quick to train and to run over every frame."""
    hmm = TemporalHMM.gaussian(3, components, "left-right", False, max_iter=iterations, random_state=seed)
    return PerLabel(hmm)


def as_scorer(name: str, model: Any, best_path: bool, seed: int) -> Scorer:
    """An unfitted scorer of its own for one entry of a classifier's `models`."""
    if not isinstance(model, Scorer) and not hasattr(model, "log_probability"):
        raise ValueError(
            f"The model {name!r} is a {type(model).__name__}. Give a sequence model or a Scorer."
        )
    if not isinstance(model := _seeded(model, seed), Scorer):
        return PerLabel(model, best_path)
    if isinstance(model, PerLabel):
        model.model = _seeded(model.model, seed)
    return model


def _seeded(model: Any, seed: int) -> Any:
    if not hasattr(model, "get_params"):
        return copy.deepcopy(model)
    unseeded = model.get_params().get("random_state", seed) is None
    return clone(model).set_params(random_state=seed) if unseeded else clone(model)
