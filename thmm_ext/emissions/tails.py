"""Distribution functions as the logs of both tails, which keep their digits however far out a value lies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from thmm_ext.inference.batch import Float64Array

UNDERFLOW = 1e-280  # below this, a tail comes from its continued fraction
NEAR_ONE = 1e-3  # within this, an argument has lost digits that its complement keeps
TERMS = 60  # of such a fraction, which converges quickly that far out


class NoCDF(ValueError):
    """An emission has no distribution function."""


class Tails(NamedTuple):
    """Logs for each value x, as (frames, columns, features) or what broadcasts to that."""

    below: Any  # P(X < x)
    above: Any  # P(X > x)
    density: Any  # or probability, if X is discrete
    at: Any = -np.inf  # P(X = x)

    @classmethod
    def discrete(cls, below: Any, above: Any, at: Any) -> "Tails":
        return cls(below, above, at, at)

    def stacked(self, values: Float64Array, n_columns: int) -> Float64Array:
        """(4, frames, columns, features), with a density of 1 where the frames' `values` are missing."""
        out = np.empty((4, len(values), n_columns, values.shape[1]))
        out[0], out[1], out[2], out[3] = self
        np.copyto(out[2], 0, where=np.isnan(values)[:, None])
        return out


def mixed(log_weights: Float64Array, tails: Float64Array, joint: bool) -> Float64Array:
    """(4, frames, features): the stacked tails of a mixture of the columns, whose weights need not sum to 1.

    If `joint`, each feature's weights are their posterior given the features before it.
    """
    weights = log_weights[..., None]
    if joint and tails.shape[3] > 1:
        weights = weights + np.pad(tails[2, :, :, :-1].cumsum(axis=2), ((0, 0), (0, 0), (1, 0)))
    top = weights.max(axis=-2, keepdims=True)
    weights = np.where(top > -np.inf, weights - top, 0)
    weights -= np.log(np.exp(weights).sum(axis=-2, keepdims=True))
    terms = np.add(weights, tails, out=np.full(tails.shape, -np.inf), where=weights > -np.inf)
    largest = np.maximum(terms.max(axis=2), -1e308)
    return np.log(np.exp(terms - largest[:, :, None]).sum(axis=2)) + largest


def normal(errors: Any, variances: Any) -> Tails:
    z = errors / np.sqrt(variances)
    return Tails(special.log_ndtr(z), special.log_ndtr(-z), -(z * z + np.log(2 * np.pi * variances)) / 2)


def from_masses(x: Any, logs: Float64Array, pick: Callable[[Float64Array, Any], Any]) -> Tails:
    """For the log probabilities of 0, 1, ... on the last axis. `pick(table, k)` takes entry k of each value's row."""
    n, before, after = (
        logs.shape[-1],
        [(0, 0)] * (logs.ndim - 1) + [(1, 0)],
        [(0, 0)] * (logs.ndim - 1) + [(0, 1)],
    )
    below = np.pad(np.logaddexp.accumulate(logs, axis=-1), before, constant_values=-np.inf)
    onward = np.pad(
        np.logaddexp.accumulate(logs[..., ::-1], axis=-1)[..., ::-1], after, constant_values=-np.inf
    )
    first, following = (np.clip(k, 0, n).astype(np.int64) for k in (np.ceil(x), np.floor(x) + 1))
    at = np.where(following > first, pick(logs, np.minimum(first, n - 1)), -np.inf)
    return Tails.discrete(pick(below, first), pick(onward, following), at)


def log_gamma_below(a: Any, x: Any) -> Float64Array:
    """Of the regularised lower incomplete gamma function."""

    def far(a: Any, x: Any) -> Any:
        fraction = _fraction(lambda k: x * (k // 2 if k % 2 == 0 else -a - k // 2), lambda k: a + k)
        return special.xlogy(a, x) - x - special.gammaln(a) - np.log(fraction)

    return _mended(special.gammainc(a, x), far, a, x)


def log_gamma_above(a: Any, x: Any) -> Float64Array:
    """Of the regularised upper incomplete gamma function."""

    def far(a: Any, x: Any) -> Any:
        fraction = _fraction(lambda k: k * (a - k), lambda k: x - a + 2 * k + 1)
        return special.xlogy(a, x) - x - special.gammaln(a) - np.log(fraction)

    return _mended(special.gammaincc(a, x), far, a, x)


def log_beta_below(a: Any, b: Any, x: Any, rest: Any) -> Float64Array:
    """Of the regularised incomplete beta function. `rest` is 1 - x, which near 0 has more digits than x."""

    def far(a: Any, b: Any, x: Any, rest: Any) -> Any:
        log_x, log_rest = np.where(x < rest, [np.log(x), np.log1p(-x)], [np.log1p(-rest), np.log(rest)])
        front = a * log_x + b * log_rest - np.log(a) - special.betaln(a, b)
        return front - np.log(_beta_fraction(a, b, x))

    a, b, x, rest = np.broadcast_arrays(a, b, x, rest)
    found, high = np.empty(x.shape), rest < NEAR_ONE
    found[~high] = special.betainc(a[~high], b[~high], x[~high])
    found[high] = special.betaincc(b[high], a[high], rest[high])
    return _mended(found, far, a, b, x, rest)


def log_student_below(dofs: Any, t: Any) -> Float64Array:
    """Of Student's distribution function, which on the left is half an incomplete beta function."""

    def far(dofs: Any, t: Any) -> Any:
        a, log_ratio = dofs / 2, 2 * np.log(-t) - np.log(dofs)
        log_x = -np.logaddexp(0, log_ratio)
        front = a * log_x - np.logaddexp(0, -log_ratio) / 2 - np.log(dofs) - special.betaln(a, 0.5)
        return front - np.log(_beta_fraction(a, 0.5, np.exp(log_x)))

    return _mended(special.stdtr(dofs, t), far, dofs, t)


def _beta_fraction(a: Any, b: Any, x: Any) -> Any:
    def numerator(k: int) -> Any:
        m = k // 2
        return x * (-(a + m) * (a + b + m) if k % 2 else m * (b - m)) / ((a + k - 1) * (a + k))

    return _fraction(numerator, lambda k: 1.0)


def _mended(probabilities: Float64Array, far: Callable[..., Any], *arguments: Any) -> Float64Array:
    logs = np.log(probabilities)
    if (lost := probabilities < UNDERFLOW).any():
        found = far(*(np.broadcast_to(argument, logs.shape)[lost] for argument in arguments))
        logs[lost] = np.where(np.isnan(found), -np.inf, found)
    return logs


def _fraction(numerator: Callable[[int], Any], denominator: Callable[[int], Any]) -> Any:
    """b0 + a1 / (b1 + a2 / (b2 + ...))."""
    value = denominator(TERMS)
    for k in range(TERMS, 0, -1):
        value = denominator(k - 1) + numerator(k) / value
    return value
