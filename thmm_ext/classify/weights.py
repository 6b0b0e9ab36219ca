"""Fitting scales and combination weights to development data, from scores that were computed once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from thmm_ext.classify.combine import WEIGHTED_RULES, log_combine
from thmm_ext.inference.batch import Float64Array, IndexArray

# A wrong reference label can be scored thousands of nats down. No item may cost more than -log of this.
DOUBT = 1e-3
REACH = 7.0  # a fitted value stays within exp(REACH) times its start, either way


class Trial(NamedTuple):
    """How a system did on the development data, and whatever describes that system."""

    errors: int
    loss: float
    system: Any


def loss(true_posteriors: Float64Array) -> float:
    """A bounded cross-entropy, summed over the items."""
    return float(-np.log(true_posteriors + DOUBT).sum())


def overconfidence(log_posteriors: Float64Array, labels: IndexArray) -> float:
    """The cross-entropy of half an error, shared among the items: to add to a `loss` on few of them.

    Items without an error show only that errors are rarer than about one in their number.
    """
    rivals = np.where(np.arange(log_posteriors.shape[1]) == labels[:, None], -np.inf, log_posteriors).max(
        axis=1
    )
    return float(-0.5 * np.median(rivals.clip(-1e3)))


def fit_positive(objective: Callable[[Float64Array], float], start: Any, n_items: int) -> Float64Array:
    """The positive values that minimise a `loss`, held near `start` where the data says little."""
    start = np.asarray(start, np.float64)

    def penalised(logs: Float64Array) -> float:
        # The first step is the gradient itself. On the mean loss it is so short that the search stops there.
        return 20 * (objective(start * np.exp(logs)) + 0.25 * float(logs @ logs)) / n_items

    if not len(start):
        return start
    options = {"maxiter": 25, "eps": 1e-5, "ftol": 1e-4, "gtol": 3e-3}
    bounds = [(-REACH, REACH)] * len(start)
    found = minimize(penalised, np.zeros(len(start)), method="L-BFGS-B", bounds=bounds, options=options)
    return start * np.exp(found.x)


def fit_temperature(scores: Float64Array, labels: IndexArray, wary: bool = False) -> float:
    """The number by which to divide (items, classes) log scores so that their softmax can be believed."""
    rows = np.arange(len(labels))

    def objective(values: Float64Array) -> float:
        logs = log_softmax(scores / values[0], axis=1)
        return loss(np.exp(logs[rows, labels])) + (overconfidence(logs, labels) if wary else 0)

    return float(fit_positive(objective, [typical_margin(scores) / 4], len(labels))[0])


def typical_margin(scores: Float64Array) -> float:
    """The median lead of the best class over the next: the unit in which a model speaks."""
    top = np.sort(scores, axis=1)[:, -2:]
    margins = np.ptp(top[np.isfinite(top[:, 0])], axis=1)
    return float(np.median(margins[margins > 0])) if margins.any() else 1.0


def select(alone: Sequence[Trial], attempt: Callable[[list[int], Trial], Trial]) -> Trial:
    """Start from the best model and offer it the others, best first, keeping each only if it helps.

    `attempt(models, so_far)` fits a system of these models, of which the last is new. A weak model comes
    last, so it can never add errors on the development data.
    """
    first, *others = sorted(range(len(alone)), key=lambda model: alone[model][:2])
    kept, best = [first], alone[first]
    for model in others:
        trial = attempt([*kept, model], best)
        # Errors that fall by no more than chance count only if the posteriors improve too.
        gain = best.errors - trial.errors
        if gain > 0.5 * best.errors**0.5 or (gain >= 0 and trial.loss < best.loss):
            kept, best = [*kept, model], trial
    return best


def fit_weights(
    log_posteriors: Sequence[Float64Array], labels: IndexArray, rule: str, errors: Sequence[int] | None = None
) -> Float64Array:
    """A weight for each model's (items, classes) log posteriors under a rule of `combine`.

    A model of weight 0 is to be left out, and one that remains alone to be used as it is: `apply_weights`
    does both. `errors` are each model's own, if it decides by something other than its largest posterior.
    """
    rows, units = np.arange(len(labels)), np.eye(len(log_posteriors))

    def judge(weights: Float64Array) -> Trial:
        combined = apply_weights(log_posteriors, rule, weights)
        wrong = int((combined.argmax(axis=1) != labels).sum())
        return Trial(wrong, loss(np.exp(combined[rows, labels])), weights)

    def attempt(models: list[int], so_far: Trial) -> Trial:
        if rule not in WEIGHTED_RULES:
            return judge(units[models].sum(axis=0))
        start = np.append(0.7 * so_far.system[models[:-1]], 0.3)
        found = fit_positive(lambda values: judge(values @ units[models]).loss, start, len(labels))
        # The weights with the best posteriors may add an error or two where a smaller say would add none.
        for say in (1, 0.75, 0.5, 0.25):
            trial = judge(say * found @ units[models] + (1 - say) * so_far.system)
            if trial.errors <= so_far.errors:
                break
        return trial

    alone = [judge(unit) for unit in units]
    if errors is not None:
        alone = [trial._replace(errors=count) for trial, count in zip(alone, errors, strict=True)]
    return select(alone, attempt).system


def apply_weights(log_posteriors: Sequence[Float64Array], rule: str, weights: Float64Array) -> Float64Array:
    """The combined log posteriors of the models that have a weight."""
    used = np.flatnonzero(weights).tolist()
    if len(used) == 1:
        return log_softmax(log_posteriors[used[0]], axis=1)
    return log_combine([log_posteriors[model] for model in used], rule, weights[used])
