"""Choosing and weighting the members of an ensemble, from their scores on held-out data."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from thmm_ext.classify.calibration import POSTERIOR_FLOOR, cross_entropy, fit_positive, median_margin
from thmm_ext.classify.ensemble.rules import WEIGHTED_RULES, log_combine
from thmm_ext.inference.batch import Float64Array, IndexArray

SHRINKAGE = 2.0  # toward equal weights, in nats for a change as large as all of them together
MIN_SHARE = 0.04  # of the weight; less is not worth a model


class Candidate(NamedTuple):
    """A system's errors and loss on held-out data, and its parameters."""

    errors: int
    loss: float
    parameters: Any


def forward_selection(alone: Sequence[Candidate], extend: Callable[[list[int], Candidate], Candidate]) -> Any:
    """Start from the best model and try the others, best first. Returns the parameters of those that help.

    `extend(models, so_far)` fits a system of these models, of which the last is new.
    """
    first, *others = sorted(range(len(alone)), key=lambda model: alone[model][:2])
    kept, best = [first], alone[first]
    for model in others:
        candidate = extend([*kept, model], best)
        # Errors that fall by no more than chance count only if the posteriors improve too.
        gain = best.errors - candidate.errors
        if gain > 0.5 * best.errors**0.5 or (gain >= 0 and candidate.loss < best.loss):
            kept, best = [*kept, model], candidate
    return best.parameters


def fit_weights(
    log_posteriors: Sequence[Float64Array], labels: IndexArray, rule: str, errors: Sequence[int] | None = None
) -> Float64Array:
    """A weight for each model's (items, classes) log posteriors, which never adds held-out errors.

    `errors` are each model's own, if it decides by something other than its largest posterior.
    """
    rows, units = np.arange(len(labels)), np.eye(len(log_posteriors))

    def evaluate(weights: Float64Array) -> Candidate:
        combined = apply_weights(log_posteriors, rule, weights)
        wrong = int((combined.argmax(axis=1) != labels).sum())
        return Candidate(wrong, cross_entropy(np.exp(combined[rows, labels])), weights)

    def extend(models: list[int], so_far: Candidate) -> Candidate:
        if rule not in WEIGHTED_RULES:
            return evaluate(units[models].sum(axis=0))
        start = np.append(0.7 * so_far.parameters[models[:-1]], 0.3)
        found = fit_positive(lambda values: evaluate(values @ units[models]).loss, start, len(labels))
        # The weights with the best posteriors may add an error or two where a shorter step would add none.
        for step in (1, 0.75, 0.5, 0.25):
            candidate = evaluate(step * found @ units[models] + (1 - step) * so_far.parameters)
            if candidate.errors <= so_far.errors:
                break
        return candidate

    alone = [evaluate(unit) for unit in units]
    if errors is not None:
        alone = [candidate._replace(errors=count) for candidate, count in zip(alone, errors, strict=True)]
    return forward_selection(alone, extend)


def apply_weights(log_posteriors: Sequence[Float64Array], rule: str, weights: Float64Array) -> Float64Array:
    """The combined log posteriors of the models that have a weight. A lone one is used as it is."""
    used = np.flatnonzero(weights).tolist()
    if len(used) == 1:
        return log_softmax(log_posteriors[used[0]], axis=1)
    return log_combine([log_posteriors[model] for model in used], rule, weights[used])


def near_best(scores: Float64Array, labels: IndexArray) -> np.ndarray:
    """Which of (models, items, classes) scores make at most about twice the errors of the best."""
    errors = (scores.argmax(axis=2) != labels).sum(axis=1)
    return errors <= 2 * errors.min() + 2 * np.sqrt(errors.min() + 1)


def fit_fusion(scores: Float64Array, log_priors: Float64Array, labels: IndexArray) -> Float64Array:
    """Logistic-regression fusion of (models, items, classes) scores, shrunk toward equal weights.

    Unlike `fit_weights` it keeps every model `near_best`, since a few held-out errors cannot rank them.
    """
    kept = np.flatnonzero(near_best(scores + 1e-9 * log_priors, labels))
    margins, alone = np.array([median_margin(own) for own in scores]), np.zeros(len(scores))
    for model, unit in zip(kept, 1 / margins[kept], strict=True):
        alone[model] = unit * _regress(unit * scores[[model]], log_priors, labels, 0)[0]
    while True:
        weights = _regress(alone[kept, None, None] * scores[kept], log_priors, labels, SHRINKAGE)
        shares = weights * alone[kept] * margins[kept]
        if shares.min() >= MIN_SHARE * shares.sum():
            return np.bincount(kept, weights, len(scores)) * alone
        kept = np.delete(kept, shares.argmin())


def _regress(scores: Float64Array, log_priors: Float64Array, labels: IndexArray, l2: float) -> Float64Array:
    rows, start = np.arange(len(labels)), np.full(len(scores), 1 / len(scores))
    smoothing = 1 / (len(labels) + 2)  # Platt's targets, with the rest given to the strongest rival
    rivals = scores.sum(axis=0)
    rivals[rows, labels] = -np.inf
    rivals = rivals.argmax(axis=1)

    def objective(weights: Float64Array) -> tuple[float, Float64Array]:
        logs = log_softmax(np.einsum("m,mnk->nk", weights, scores) + log_priors, axis=1)
        right = np.exp(logs[rows, labels])
        trust = (1 - smoothing) * right / (right + POSTERIOR_FLOOR)
        slopes = np.exp(logs) * (trust + smoothing)[:, None]
        slopes[rows, labels] -= trust
        slopes[rows, rivals] -= smoothing
        loss = (1 - smoothing) * cross_entropy(right) - smoothing * logs[rows, rivals].sum()
        away = weights - start
        return loss + l2 * away @ away, np.einsum("mnk,nk->m", scores, slopes) + 2 * l2 * away

    return minimize(objective, start, jac=True, bounds=[(0, 1e6)] * len(start)).x
