"""Which sequences the default holds out, and the weights that it learns from them."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from thmm_ext.classify.auto_views import View
from thmm_ext.classify.neural_inputs import filled
from thmm_ext.classify.weights import DOUBT, typical_margin
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray

FOLDS = 3
ENOUGH = 400  # held-out sequences, after which no further fold is tried
MOST = 3000  # held-out sequences in a fold
MOST_FRAMES = 300_000  # of the training data times the number of folds, if that is above 1
PULL = 2.0  # toward equal weights, in nats for a change as large as all of them together
SMALLEST = 0.04  # a smaller share of the weight is not worth a model


def folds(batch: Batch, labels: IndexArray, rng: np.random.Generator) -> list[IndexArray]:
    """Sequences to hold out in turn. Every class keeps at least half of its own each time.

    A fold is a cluster of sequences that lie alike within their classes, as those of one speaker, microphone
    or sitting do. A random fold would reward models that have only learned those by heart.
    """
    frames, counts = filled(View.plain(batch)(batch)).frames, np.bincount(labels)
    means = np.add.reduceat(frames, batch.offsets[:-1], dtype=np.float64) / batch.lengths[:, None]
    means -= np.transpose([np.bincount(labels, column) / counts for column in means.T])[labels]
    clusters = _clusters(means, rng)
    found = []
    for cluster in np.unique(clusters):
        inside = rng.permutation(np.flatnonzero(clusters == cluster))
        inside = inside[np.argsort(labels[inside], kind="stable")]
        rank = np.arange(len(inside)) - np.searchsorted(labels[inside], labels[inside])
        if len(held := rng.permutation(inside[rank < counts[labels[inside]] // 2])[:MOST]):
            found.append(np.sort(held))
    found.sort(key=lambda held: abs(np.log(4 * len(held) / len(labels))))  # a quarter is the best size
    wanted = 1 + int(np.searchsorted(np.cumsum([len(held) for held in found]), ENOUGH))
    return found[: min(wanted, max(MOST_FRAMES // len(frames), 1))]


def _clusters(points: Float64Array, rng: np.random.Generator) -> IndexArray:
    n = min(FOLDS, len(np.unique(points, axis=0)))
    with threadpool_limits(1):
        return KMeans(n, n_init=4, random_state=int(rng.integers(2**31))).fit_predict(points)


def fit_weights(scores: Float64Array, log_priors: Float64Array, labels: IndexArray) -> Float64Array:
    """A weight of at least 0 for each model's (sequences, classes) scores, by cross-entropy."""
    errors = ((scores + 1e-9 * log_priors).argmax(axis=2) != labels).sum(axis=1)
    # A model far behind the best has little to add, and would fall further behind on data unlike this.
    kept = np.flatnonzero(errors <= 2 * errors.min() + 2 * np.sqrt(errors.min() + 1))
    alone = np.zeros(len(scores))
    for model in kept:
        unit = 1 / typical_margin(scores[model])
        alone[model] = unit * _fit(unit * scores[[model]], log_priors, labels, 0)[0]
    while True:
        shares = _fit(alone[kept, None, None] * scores[kept], log_priors, labels, PULL)
        says = shares * alone[kept] * [typical_margin(scores[model]) for model in kept]
        if says.min() >= SMALLEST * says.sum():
            return np.bincount(kept, shares, len(scores)) * alone
        kept = np.delete(kept, says.argmin())


def _fit(scores: Float64Array, log_priors: Float64Array, labels: IndexArray, pull: float) -> Float64Array:
    rows, start = np.arange(len(labels)), np.full(len(scores), 1 / len(scores))
    # Platt's targets: n sequences without an error show only that errors are rarer than about 1 in n.
    doubt = 1 / (len(labels) + 2)
    rivals = scores.sum(axis=0)
    rivals[rows, labels] = -np.inf
    rivals = rivals.argmax(axis=1)

    def objective(weights: Float64Array) -> tuple[float, Float64Array]:
        logs = log_softmax(np.einsum("m,mnk->nk", weights, scores) + log_priors, axis=1)
        # The floor keeps one wrong label, scored thousands of nats down, from flattening every posterior.
        right = np.exp(logs[rows, labels])
        trust, slopes = (1 - doubt) * right / (right + DOUBT), np.exp(logs)
        slopes *= (trust + doubt)[:, None]
        slopes[rows, labels] -= trust
        slopes[rows, rivals] -= doubt
        loss = -(1 - doubt) * np.log(right + DOUBT).sum() - doubt * logs[rows, rivals].sum()
        away = weights - start
        return loss + pull * away @ away, np.einsum("mnk,nk->m", scores, slopes) + 2 * pull * away

    return minimize(objective, start, jac=True, bounds=[(0, 1e6)] * len(start)).x
