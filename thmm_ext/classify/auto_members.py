"""The models that the default tries on whole sequences, each sized from the training data."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from pomegranate.distributions import Normal

from thmm_ext.classify.auto_views import ENVELOPE, View
from thmm_ext.classify.members import Task
from thmm_ext.classify.neural import DESIGNS, NeuralClassifier
from thmm_ext.classify.neural_inputs import SAMPLE, Distortion
from thmm_ext.classify.neural_network import Design
from thmm_ext.classify.sequence import SequenceClassifier
from thmm_ext.emissions import stock
from thmm_ext.emissions.temporal import AutoregressiveNormal
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.threads import parallel_map
from thmm_ext.models.temporal_gmm import TemporalGMM
from thmm_ext.models.temporal_hmm import TemporalHMM

GAIN = 7.0  # in nats of energy: 30 dB
FLOOR, RIDGE = 0.05, 0.15  # the least of a full covariance, and what is added to it, in variances of all data
MOST_GAUSSIANS = 20_000  # of all classes together, which bounds the time of scoring
TRIAL_EFFORT = 0.25
SHAPE_NETWORKS = 4  # one network's errors on a new speaker vary much with its seed


@dataclass
class Member:
    view: View
    classifiers: list[Any]
    ridge: float = 0.0  # added to the covariances of each class's own states

    @property
    def generative(self) -> bool:
        return isinstance(self.classifiers[0], SequenceClassifier)

    def scores(self, batch: Batch) -> Float64Array:
        seen = self.view(batch)
        if getattr(self.classifiers[0], "background_", None) is not None:
            return self.classifiers[0].verification_scores(seen)
        return (
            np.mean([own.log_likelihoods(seen) for own in self.classifiers], axis=0) / seen.lengths[:, None]
        )

    def enrolled(self, batch: Batch, labels: IndexArray) -> Self:
        known = len(self.classifiers[0].classes_)
        classifier = copy.copy(self.classifiers[0]).enroll(self.view(batch), known + labels)
        _widen(classifier.models_[known:], self.ridge)
        return replace(self, classifiers=[classifier])


def _widen(models: list[Any], ridge: float) -> None:
    for state in (state for own in models if ridge for state in list(own.distributions)[1:-1]):
        stock.assign(state, "covs", stock.values(state.covs) + ridge * np.eye(len(state.covs)))


def _one_a_class(task: Task, view: View, model: Any, ridge: float = 0.0) -> Member:
    classifier = SequenceClassifier(model, calibration=None).fit(
        view(task.batch), task.labels, background=True
    )
    _widen([*classifier.models_, classifier.background_], ridge)
    return Member(view, [classifier], ridge)


def _networks(task: Task, view: View, *classifiers: Any) -> Member:
    seen = view(task.batch)
    return Member(view, parallel_map(lambda classifier: classifier.fit(seen, task.labels), classifiers))


def _mixture(task: Task) -> Member:
    """A background mixture adapted to each class, with a chain of components where that may pay."""
    view, n_frames = View.plain(task.batch, task.cepstra), len(task.batch.frames)
    n = int(np.clip(min(n_frames / 150, MOST_GAUSSIANS / (task.labels.max() + 1)), 1, 128))
    chained = n <= 64 and not task.cepstra  # on voices the chain added errors
    model = TemporalGMM.gaussian(n, temporal=chained, min_variance=1e-3, max_iter=12, random_state=task.seed)
    seen, rng = view(task.batch), np.random.default_rng(task.seed)
    some = rng.permutation(len(seen))[: max(len(seen) * SAMPLE // n_frames, 200)]
    classifier = SequenceClassifier(model, adapt=True, relevance=8, calibration=None)
    return Member(view, [classifier.fit(seen, task.labels, background=seen.take(some))])


def _gmm_hmm(task: Task) -> Member:
    n, view = task.states(5, 3), View.outline(task.batch, task.cepstra)
    view = view.course(task.batch) if task.cepstra else View.plain(task.batch)
    model = TemporalHMM.gaussian(
        n, task.components(4, n), "left-right", False, max_iter=8, random_state=task.seed
    )
    return _one_a_class(task, view, model)


def _full_hmm(task: Task) -> Member:
    """Full covariances, between two optional states that all classes share for whatever surrounds them."""
    n = task.states(10, 5)
    view = View.outline(task.batch, task.cepstra).course(task.batch, n)
    seen = view(task.batch)
    ends = seen.frames[np.append(seen.offsets[:-1], seen.offsets[1:] - 1)[:SAMPLE]].astype(np.float64)
    spread = np.cov(ends.T, bias=True) + RIDGE * np.eye(seen.n_features)
    filler = Normal(ends.mean(axis=0), spread, frozen=True)
    edges, starts, stops = (np.eye(n + 2) + np.eye(n + 2, k=1)) / 2, np.zeros(n + 2), np.zeros(n + 2)
    edges[n], starts[:2], stops[n:] = edges[n] * 2 / 3, 0.5, (1 / 3, 0.5)
    states = [filler, *(Normal() for _ in range(n)), filler]
    model = TemporalHMM(states, edges, starts, stops, min_variance=FLOOR, max_iter=5, random_state=task.seed)
    return _one_a_class(task, view, model, RIDGE)


def _autoregressive(task: Task) -> Member:
    view = View.outline(task.batch, task.cepstra)
    assert view.projection is not None
    n = task.states(5, 20 * view.projection.shape[1])
    states = [AutoregressiveNormal(order=2) for _ in range(n)]
    model = TemporalHMM(states, topology="left-right", max_iter=5, random_state=task.seed)
    return _one_a_class(task, view, model)


def _frame_network(task: Task) -> Member:
    # A speaker's level tells much, but must not be relied on: the same voice may come louder or softer.
    design = replace(DESIGNS["frames"], distortion=Distortion(level=GAIN * task.cepstra))
    return _networks(task, View(), NeuralClassifier(design, TRIAL_EFFORT if task.trial else 1, task.seed))


def shape_network(task: Task, design: Design = DESIGNS["shape"], envelope: int = ENVELOPE) -> Member:
    if not task.cepstra:  # nothing says that the classes of other signals outlast as much distortion as words
        design = replace(design, distortion=Distortion(0.5, 0.1, 0.1, 0.1, 0.2, 0, 0.2, 0.1, 0.1))
    effort, seeds = (2 * TRIAL_EFFORT, 1) if task.trial else (1, SHAPE_NETWORKS)
    view = View.outline(task.batch, task.cepstra, envelope).course(task.batch, design.cells)
    return _networks(task, view, *(NeuralClassifier(design, effort, task.seed + i) for i in range(seeds)))


MEMBERS: dict[str, Callable[[Task], Member]] = {
    "mixture": _mixture,
    "gmm-hmm": _gmm_hmm,
    "full-hmm": _full_hmm,
    "autoregressive": _autoregressive,
    "frame-network": _frame_network,
    "shape-network": shape_network,
}
