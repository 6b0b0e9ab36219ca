"""Rows of probabilities, stored as logs: taking them in and checking them."""

from typing import Any

import numpy as np

from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.validation import as_array

TOLERANCE = 1e-5  # rows that were rounded to float32 pass
TRACE = 1e-12  # a pseudo-count that keeps what was not seen possible and changes no other digit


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
