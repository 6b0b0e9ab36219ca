"""Rows of probabilities, stored as logs: checking them and re-estimating them."""

from typing import Any

import numpy as np

from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.validation import as_array

DEFAULT_SMOOTHING = 1.0
TOLERANCE = 1e-5  # rows that were rounded to float32 pass
TRACE = 1e-12  # a pseudo-count that keeps what was not seen possible and changes no other digit
STARVED = 1e-12  # of all the weight: with less than this, a part keeps its parameters


def log(probabilities: Any) -> Float64Array:
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


def as_probabilities(name: str, given: Any, shape: tuple[int, ...]) -> Float64Array:
    try:
        array = as_array(given).astype(np.float64)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} must be an array of probabilities: {error}") from None
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {shape}.")
    if not (valid := (array >= 0) & (array <= 1 + TOLERANCE)).all():
        place = np.argwhere(~valid)[0]
        raise ValueError(f"{name}{place.tolist()} is {array[tuple(place)]}, which is not a probability.")
    return array


def check_sums(name: str, probabilities: Float64Array, ends: Float64Array | None = None) -> None:
    """Each row sums to 1, alone or with its entry of `ends`."""
    sums = probabilities.sum(axis=-1)
    good = np.abs(sums - 1) <= TOLERANCE
    if ends is not None:
        good |= np.abs(sums + ends - 1) <= TOLERANCE
    if not good.all():
        if probabilities.ndim == 1:
            raise ValueError(f"{name} sums to {sums:.6g}, but must sum to 1.")
        row = int(np.argmin(good))
        either = "" if ends is None else f", alone or with its end probability {ends[row]:.6g}"
        raise ValueError(f"row {row} of {name} sums to {sums[row]:.6g}, but must sum to 1{either}.")


def as_logs(name: str, given: Any, shape: tuple[int, ...]) -> Float64Array:
    array = as_probabilities(name, given, shape)
    check_sums(name, array)
    return log(array)


def reestimate(
    old: Float64Array, counts: Float64Array, pseudo: Any = 0.0, inertia: float = 0.0
) -> tuple[Float64Array, float]:
    """New rows of probabilities from the old ones, and the log prior of the old ones.

    Pseudo-counts go only where the old row allows, so zeros stay zero. A row with no counts stays as it was:
    0/0 here would reach every state on the next pass. Inertia blends probabilities, so rows still sum to 1.
    """
    log_prior = 0.0
    if np.any(pseudo):
        pseudo = pseudo * (old > 0)
        used = pseudo > 0
        peak = pseudo / np.maximum(pseudo.sum(axis=-1, keepdims=True), 1e-300)
        ratio = np.divide(old, peak, out=np.ones_like(old), where=used)
        log_prior = float((pseudo * np.log(ratio)).sum())
        counts = counts + pseudo
    totals = counts.sum(axis=-1, keepdims=True)
    new = np.divide(counts, totals, out=old.copy(), where=totals > STARVED * totals.max())
    if inertia:
        new = inertia * old / np.maximum(old.sum(axis=-1, keepdims=True), 1e-300) + (1 - inertia) * new
    return new, log_prior


def count_free(probabilities: Float64Array) -> int:
    """The free parameters of rows that sum to 1 and keep their zeros."""
    return int(np.maximum((probabilities > 0).sum(axis=-1) - 1, 0).sum())
