"""Rules that turn several models' class posteriors into one."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

_TINY = -40.0  # below exp(_TINY), log1p(x) and expm1(x) are x to double precision


def combine(posteriors: Iterable[ArrayLike], rule: str, weights: ArrayLike | None = None) -> Array:
    """Combine a list of `(n, K)` probabilities, one a model, into one `(n, K)` whose rows sum to 1.

    With `p_i` a model's posterior, `H_i` its entropy and `w_i` its weight, the support for a class is:

    - `sum`: the sum of `w_i p_i`, and `product`: the product of `p_i ** w_i`. Weights default to 1 / models.
    - `inverse-entropy`: the sum of `w_i p_i / H_i`. Models of zero entropy share all the weight.
    - `max`, `min`: the largest, or smallest, `p_i`.
    - `min-entropy`: `p_i` of the model of lowest entropy, or the mean of those that tie.
    - `dempster-shafer`: Dempster's rule on {class, not class}, a model's reliability being
      `(1 - H_i / log K) ** w_i`. Here `weights` may be one number for all models, and defaults to 1.

    In the other rules a weight of 0 leaves a model out, which is all that weights do in `max`, `min` and
    `min-entropy`. Where a rule supports no class (total conflict or ignorance), the row is the sum rule's.
    """
    stacked = _stack(posteriors)
    with np.errstate(all="ignore"):
        valid = (stacked >= 0).all(axis=2) & (np.abs(stacked.sum(axis=2) - 1) <= 0.02)
        _check_rows(valid, "is not a set of probabilities. Give values from 0 to 1 that sum to 1")
        return np.exp(log_combine(np.log(stacked), rule, weights))


def log_combine(log_posteriors: Iterable[ArrayLike], rule: str, weights: ArrayLike | None = None) -> Array:
    """`combine` from logs to logs, keeping posteriors that would underflow. Rows need not be normalised."""
    if rule not in _RULES:
        raise ValueError(f"There is no rule {rule!r}. Choose from {', '.join(RULES)}.")
    log_p = _stack(log_posteriors)
    finite = np.isfinite(log_p.max(axis=2))
    _check_rows(finite, "holds NaN or +inf, or rules out every class. Check its scores")
    w = check_weights(weights, rule, len(log_p))
    if log_p.shape[2] == 1:
        return np.zeros(log_p.shape[1:])
    if rule != "dempster-shafer":
        log_p, w = log_p[w > 0], w[w > 0]
    with np.errstate(all="ignore"):  # logs of 0 are meant, and undefined rows are replaced below
        log_p = _normalize(log_p)
        support = _RULES[rule](log_p, w[:, None, None])
        undefined = ~np.isfinite(support.max(axis=1))
        shares = np.ones_like(w) if rule == "dempster-shafer" else w
        support[undefined] = _sum(log_p[:, undefined], shares[:, None, None])
        return _normalize(support)


def _sum(log_p: Array, w: Array) -> Array:
    return _log_sum(log_p + np.log(w), axis=0)[0]


def _min_entropy(log_p: Array, w: Array) -> Array:
    log_h, _ = _uncertainty(log_p)
    return _sum(log_p, (log_h == log_h.min(axis=0)).astype(np.float64))


def _inverse_entropy(log_p: Array, w: Array) -> Array:
    log_h, _ = _uncertainty(log_p)
    lowest = log_h.min(axis=0)
    return _sum(log_p + np.where(log_h == lowest, 0, lowest - log_h), w)


def _dempster_shafer(log_p: Array, w: Array) -> Array:
    log_h, log_not_p = _uncertainty(log_p)
    log_ratio = log_h - np.log(np.log(log_p.shape[2]))
    # A uniform row has no reliability, whichever way its entropy was rounded.
    log_base = np.where(log_ratio > -1e-14, -np.inf, np.log1p(-np.exp(log_ratio)))
    log_reliability = np.where(w == 0, 0, w * log_base)
    log_ignorance = np.where(log_ratio < _TINY, np.log(w) + log_ratio, np.log(-np.expm1(log_reliability)))
    masses = zip(log_reliability + log_p, log_reliability + log_not_p, log_ignorance, strict=True)
    yes, no, either = next(masses)
    for s, n, u in masses:  # conflicting mass is dropped, and the rest rescaled once at the end
        yes = np.logaddexp(yes + np.logaddexp(s, u), either + s)
        no = np.logaddexp(no + np.logaddexp(n, u), either + n)
        either = either + u
    return yes - np.logaddexp(np.logaddexp(yes, no), either)


_RULES: dict[str, Callable[[Array, Array], Array]] = {
    "min-entropy": _min_entropy,
    "max": lambda log_p, w: log_p.max(axis=0),
    "min": lambda log_p, w: log_p.min(axis=0),
    "sum": _sum,
    "product": lambda log_p, w: (w * log_p).sum(axis=0),
    "inverse-entropy": _inverse_entropy,
    "dempster-shafer": _dempster_shafer,
}
RULES = tuple(_RULES)
WEIGHTED_RULES = ("sum", "product", "inverse-entropy", "dempster-shafer")


def _uncertainty(log_p: Array) -> tuple[Array, Array]:
    """The logs of each row's entropy and of `1 - p`, accurate even where the largest `p` rounds to 1."""
    top = np.arange(log_p.shape[2]) == log_p.argmax(axis=2, keepdims=True)
    log_rest = _log_sum(np.where(top, -np.inf, log_p), axis=2)
    log_top_surprise = np.where(log_rest < _TINY, log_rest, np.log(-np.log1p(-np.exp(log_rest))))
    terms = log_p + np.where(top, log_top_surprise, np.log(-log_p))
    log_h = _log_sum(np.where(log_p == -np.inf, -np.inf, terms), axis=2)
    return log_h, np.where(top, log_rest, np.log1p(-np.exp(log_p)))


def _log_sum(x: Array, axis: int) -> Array:
    """Log-sum-exp that keeps the axis. Being in a hot loop, it skips the extra passes of scipy's."""
    peak = x.max(axis=axis, keepdims=True)
    peak[peak == -np.inf] = 0
    return peak + np.log(np.exp(x - peak).sum(axis=axis, keepdims=True))


def _normalize(x: Array) -> Array:
    shifted = x - x.max(axis=-1, keepdims=True)  # first, or a huge score swallows the log of the sum
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _as_array(values: Any) -> Array:
    return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values, np.float64)


def _stack(posteriors: Iterable[ArrayLike]) -> Array:
    arrays = [_as_array(posterior) for posterior in posteriors]
    shapes = {array.shape for array in arrays}
    if len(shapes) != 1 or arrays[0].ndim != 2 or not arrays[0].shape[1]:
        raise ValueError(
            f"The posteriors have shapes {sorted(shapes)}. Give a list with one (n, K) array for each model, "
            "all over the same items and classes."
        )
    return np.stack(arrays)


def _check_rows(valid: NDArray[np.bool_], fault: str) -> None:
    if not valid.all():
        model, row = np.argwhere(~valid)[0]
        raise ValueError(f"Row {row} of model {model} {fault}.")


def check_weights(weights: ArrayLike | None, rule: str, n_models: int) -> Array:
    """One weight per model. None gives equal ones."""
    exponents = rule == "dempster-shafer"
    if weights is None:
        return np.full(n_models, 1 if exponents else 1 / n_models, np.float64)
    w = _as_array(weights)
    if exponents and w.size == 1:
        w = np.full(n_models, w.item())
    if w.shape != (n_models,) or not np.all(np.isfinite(w) & (w >= 0)) or not (exponents or w.any()):
        raise ValueError(
            f"The weights are {w.tolist()}. Give {n_models} finite ones, none negative and not all 0."
        )
    if rule not in WEIGHTED_RULES and np.ptp(w[w > 0]):
        raise ValueError(
            f"The {rule} rule cannot weigh models. Give no weights, or use {', '.join(WEIGHTED_RULES)}."
        )
    return w
