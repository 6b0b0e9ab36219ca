"""The models that the default tries on sequences of any features, each sized from the training data."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from pomegranate.distributions import Normal

from thmm_ext.classify.auto.member import TrainingSet
from thmm_ext.classify.auto.transform import N_CEPSTRA, Transform
from thmm_ext.classify.features import SAMPLE
from thmm_ext.classify.networks import NeuralClassifier
from thmm_ext.classify.sequence.classifier import SequenceClassifier
from thmm_ext.emissions.families.normal.autoregressive import AutoregressiveNormal
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.threads import parallel_map
from thmm_ext.models.gmm import TemporalGMM
from thmm_ext.models.hmm.model import TemporalHMM
from thmm_ext.neural.augmentation import FeatureAugmentation
from thmm_ext.neural.network import DESIGNS, Design

GAIN = 7.0  # in nats of energy: 30 dB
FLOOR, RIDGE = 0.05, 0.15  # the least of a full covariance, and what is added to it, in variances of all data
MAX_GAUSSIANS = 20_000  # of all classes together, which bounds the time of scoring
FOLD_EFFORT = 0.25
SHAPE_NETWORKS = 4  # one network's errors on a new speaker vary much with its seed


@dataclass
class Classifiers:
    """The mean of one or more classifiers, behind a feature transform."""

    transform: Transform
    classifiers: list[Any]
    ridge: float = 0.0  # added to the covariances of each class's own states

    @property
    def generative(self) -> bool:
        return isinstance(self.classifiers[0], SequenceClassifier)

    def scores(self, batch: Batch) -> Float64Array:
        seen = self.transform(batch)
        if getattr(self.classifiers[0], "background_", None) is not None:
            return self.classifiers[0].verification_scores(seen)
        totals = np.mean([own.log_likelihoods(seen) for own in self.classifiers], axis=0)
        return totals / seen.lengths[:, None]

    def enrolled(self, batch: Batch, labels: IndexArray) -> Self:
        known = len(self.classifiers[0].classes_)
        classifier = copy.copy(self.classifiers[0]).enroll(self.transform(batch), known + labels)
        _add_ridge(classifier.models_[known:], self.ridge)
        return replace(self, classifiers=[classifier])


def _add_ridge(models: list[Any], ridge: float) -> None:
    for state in (state for own in models if ridge for state in list(own.distributions)[1:-1]):
        state.covs.data.diagonal().add_(ridge)


def _per_class(data: TrainingSet, transform: Transform, model: Any, ridge: float = 0.0) -> Classifiers:
    classifier = SequenceClassifier(model, calibration=None)
    classifier.fit(transform(data.batch), data.labels, background=True)
    _add_ridge([*classifier.models_, classifier.background_], ridge)
    return Classifiers(transform, [classifier], ridge)


def _networks(data: TrainingSet, transform: Transform, design: Design, effort: float, n: int) -> Classifiers:
    seen = transform(data.batch)
    networks = [NeuralClassifier(design, effort, data.seed + i) for i in range(n)]
    return Classifiers(transform, parallel_map(lambda network: network.fit(seen, data.labels), networks))


def _mixture(data: TrainingSet) -> Classifiers:
    """A GMM-UBM, with transitions between components where that may pay."""
    transform, n_frames = Transform.standardized(data.batch, data.cepstra), len(data.batch.frames)
    n = int(np.clip(min(n_frames / 150, MAX_GAUSSIANS / (data.labels.max() + 1)), 1, 128))
    temporal = n <= 64 and not data.cepstra  # on speakers the transitions added errors
    model = TemporalGMM.gaussian(n, temporal=temporal, min_variance=1e-3, max_iter=12, random_state=data.seed)
    seen, rng = transform(data.batch), np.random.default_rng(data.seed)
    some = rng.permutation(len(seen))[: max(len(seen) * SAMPLE // n_frames, 200)]
    classifier = SequenceClassifier(model, adapt=True, relevance=8, calibration=None)
    return Classifiers(transform, [classifier.fit(seen, data.labels, background=seen.take(some))])


def _gmm_hmm(data: TrainingSet) -> Classifiers:
    n, transform = data.n_states(5, 3), Transform.reduced(data.batch, data.cepstra)
    transform = transform.with_deltas(data.batch) if data.cepstra else Transform.standardized(data.batch)
    components = int(np.clip(data.frames_per_class / n / 40, 1, 4))
    model = TemporalHMM.gaussian(n, components, "left-right", False, max_iter=8, random_state=data.seed)
    return _per_class(data, transform, model)


def _full_hmm(data: TrainingSet) -> Classifiers:
    """Full covariances, between two optional filler states that all classes share."""
    n = data.n_states(10, 5)
    transform = Transform.reduced(data.batch, data.cepstra).with_deltas(data.batch, n)
    seen = transform(data.batch)
    ends = seen.frames[np.append(seen.offsets[:-1], seen.offsets[1:] - 1)[:SAMPLE]].astype(np.float64)
    spread = np.cov(ends.T, bias=True) + RIDGE * np.eye(seen.n_features)
    filler = Normal(ends.mean(axis=0), spread, frozen=True)
    edges, starts, stops = (np.eye(n + 2) + np.eye(n + 2, k=1)) / 2, np.zeros(n + 2), np.zeros(n + 2)
    edges[n], starts[:2], stops[n:] = edges[n] * 2 / 3, 0.5, (1 / 3, 0.5)
    states = [filler, *(Normal() for _ in range(n)), filler]
    model = TemporalHMM(states, edges, starts, stops, min_variance=FLOOR, max_iter=5, random_state=data.seed)
    return _per_class(data, transform, model, RIDGE)


def _autoregressive(data: TrainingSet) -> Classifiers:
    transform = Transform.reduced(data.batch, data.cepstra)
    assert transform.projection is not None
    n = data.n_states(5, 20 * transform.projection.shape[1])
    states = [AutoregressiveNormal(order=2) for _ in range(n)]
    model = TemporalHMM(states, topology="left-right", max_iter=5, random_state=data.seed)
    return _per_class(data, transform, model)


def _frame_network(data: TrainingSet) -> Classifiers:
    # A speaker's level tells much, but must not be relied on: the same voice may come louder or softer.
    design = replace(DESIGNS["frames"], augmentation=FeatureAugmentation(level=GAIN * data.cepstra))
    return _networks(data, Transform(), design, FOLD_EFFORT if data.in_fold else 1, 1)


def shape_network(
    data: TrainingSet, design: Design = DESIGNS["shape"], n_cepstra: int = N_CEPSTRA
) -> Classifiers:
    if not data.cepstra:  # the classes of other signals may not survive as much augmentation as words
        design = replace(design, augmentation=FeatureAugmentation(0.5, 0.1, 0.1, 0.1, 0.2, 0, 0.2, 0.1, 0.1))
    effort, seeds = (2 * FOLD_EFFORT, 1) if data.in_fold else (1, SHAPE_NETWORKS)
    reduced = Transform.reduced(data.batch, data.cepstra, n_cepstra)
    return _networks(data, reduced.with_deltas(data.batch, design.n_states), design, effort, seeds)


MEMBERS: dict[str, Callable[[TrainingSet], Classifiers]] = {
    "mixture": _mixture,
    "gmm-hmm": _gmm_hmm,
    "full-hmm": _full_hmm,
    "autoregressive": _autoregressive,
    "frame-network": _frame_network,
    "shape-network": shape_network,
}
