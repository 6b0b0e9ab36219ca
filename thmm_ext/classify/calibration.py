"""Temperature scaling of log scores, and the loss by which every scale and weight is fitted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from thmm_ext.inference.batch import Float64Array, IndexArray

POSTERIOR_FLOOR = 1e-3  # a wrong reference label, scored thousands of nats down, must not decide a fit
MAX_LOG_CHANGE = 7.0  # of a fitted value from its start
CHANCE_GAIN = 4.0  # nats that fitting two numbers may gain on models that are calibrated already
MODEST_MARGIN = 6.0  # nats; a few held-out sequences cannot show that a larger margin is calibrated


@dataclass(frozen=True)
class Calibration:
    """Divides scores by `temperature * frames ** power`.

    A model that ignores correlation between frames grows more overconfident with a sequence's length.
    """

    temperature: float = 1.0
    power: float = 0.0

    def __call__(self, scores: Float64Array, lengths: IndexArray) -> Float64Array:
        return scores / (self.temperature * lengths[:, None] ** float(self.power))


def cross_entropy(true_posteriors: Float64Array) -> float:
    """Summed over the items, and bounded for each."""
    return float(-np.log(true_posteriors + POSTERIOR_FLOOR).sum())


def median_margin(scores: Float64Array, weights: Float64Array | None = None) -> float:
    """Median margin between the top two scores. Dividing by it puts models on one scale."""
    top = np.sort(scores, axis=1)[:, -2:]
    margins = np.ptp(top[finite := np.isfinite(top[:, 0])], axis=1)
    counts = (np.ones(len(top)) if weights is None else weights)[finite] * (margins > 0)
    if not counts.any():
        return 1.0
    # The mean of the lower and the upper weighted median is the usual median of the repeated values.
    low, high = (np.quantile(own, 0.5, weights=counts, method="inverted_cdf") for own in (margins, -margins))
    return float(low - high) / 2


def fit_positive(objective: Callable[[Float64Array], float], start: Any, n_items: int) -> Float64Array:
    """The positive values that minimise a summed loss, under a weak log-normal prior around `start`."""
    start = np.asarray(start, np.float64)

    def penalised(logs: Float64Array) -> float:
        # The first step is the gradient itself. On the mean loss it is so short that the search stops there.
        return 20 * (objective(start * np.exp(logs)) + 0.25 * float(logs @ logs)) / n_items

    if not len(start):
        return start
    options = {"maxiter": 25, "eps": 1e-5, "ftol": 1e-4, "gtol": 3e-3}
    bounds = [(-MAX_LOG_CHANGE, MAX_LOG_CHANGE)] * len(start)
    found = minimize(penalised, np.zeros(len(start)), method="L-BFGS-B", bounds=bounds, options=options)
    return start * np.exp(found.x)


def fit_temperature(scores: Float64Array, labels: IndexArray, smoothed: bool = False) -> float:
    """The divisor of (items, classes) log scores that calibrates their softmax."""
    start = [median_margin(scores) / 4]
    return float(fit_positive(lambda t: _loss(scores / t[0], labels, smoothed), start, len(labels))[0])


def fit_calibration(
    scores: Float64Array, lengths: IndexArray, labels: IndexArray, log_priors: Any, smoothed: bool = False
) -> Calibration:
    """The calibration of (items, classes) scores under which, with `log_priors`, the labels are likeliest."""
    usual = float(np.exp(np.log(lengths).mean()))

    def calibration(values: Float64Array) -> Calibration:
        power = float(values[1] / (1 + values[1]))
        return Calibration(float(values[0]) / usual**power, power)

    def objective(values: Float64Array) -> float:
        return _loss(calibration(values)(scores, lengths) + log_priors, labels, smoothed)

    # The loss is bounded, so it is flat far from the answer: the search must start near it.
    starts = [np.array([median_margin(scores) / margin, 1.0]) for margin in (4.0, 1.0, 0.25)]
    return calibration(fit_positive(objective, min(starts, key=objective), len(labels)))


def calibration_if_needed(
    scores: Float64Array, lengths: IndexArray, labels: IndexArray, log_priors: Any
) -> Calibration:
    """`fit_calibration`, or the identity where the raw posteriors are modest and do about as well."""
    fitted = fit_calibration(scores, lengths, labels, log_priors, smoothed=True)
    raw, best = (_loss(own + log_priors, labels, False) for own in (scores, fitted(scores, lengths)))
    return Calibration() if raw < best + CHANCE_GAIN and median_margin(scores) < MODEST_MARGIN else fitted


def _loss(scores: Float64Array, labels: IndexArray, smoothed: bool) -> float:
    """The cross-entropy. If `smoothed`, half an error is added: n items show none rarer than 1 in n."""
    logs, true = log_softmax(scores, axis=1), np.arange(scores.shape[1]) == labels[:, None]
    half_an_error = -0.5 * np.median(np.where(true, -np.inf, logs).max(axis=1).clip(-1e3)) if smoothed else 0
    return cross_entropy(np.exp(logs[true])) + float(half_an_error)
