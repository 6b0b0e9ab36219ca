"""The weights that the default learns for its models from held-out sequences."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from thmm_ext.classify.weights import DOUBT, typical_margin
from thmm_ext.inference.batch import Float64Array, IndexArray

PULL = 2.0  # toward equal weights, in nats for a change as large as all of them together
SMALLEST = 0.04  # a smaller share of the weight is not worth a model


def contenders(scores: Float64Array, labels: IndexArray) -> np.ndarray:
    """Which models are near the best. One far behind has little to add, and less on data unlike this."""
    errors = (scores.argmax(axis=2) != labels).sum(axis=1)
    return errors <= 2 * errors.min() + 2 * np.sqrt(errors.min() + 1)


def fit_weights(scores: Float64Array, log_priors: Float64Array, labels: IndexArray) -> Float64Array:
    """A weight of at least 0 for each model's (sequences, classes) scores, by cross-entropy."""
    kept = np.flatnonzero(contenders(scores + 1e-9 * log_priors, labels))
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
