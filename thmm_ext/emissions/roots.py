"""Solving many likelihood equations at once, each for one positive parameter."""

from collections.abc import Callable

import numpy as np

from thmm_ext.inference.batch import Float64Array

FIRST_STEP, GROWTH = 0.25, 3.0  # of the search for a bracket, in logs
TOLERANCE, MOST_STEPS = 1e-10, 80


def uphill_root(
    slope: Callable[[Float64Array], Float64Array], start: Float64Array, least: float, most: float
) -> Float64Array:
    """For each entry, a maximum that lies uphill of `start`, or else the limit on that side.

    `slope` has the sign of each entry's derivative. Growing steps bracket its root, and the Illinois form of
    false position closes in. The limits yield to a start that lies beyond them.
    """
    x = np.log(np.maximum(start, 1e-300))
    low, high = np.minimum(x, np.log(least)), np.maximum(x, np.log(most))
    here = slope(np.exp(x))
    other, there, step = x, here, FIRST_STEP * np.sign(here)  # the bracket's other end, once there is one
    for _ in range(MOST_STEPS):
        bracketed = here * there < 0
        secant = x - here * (x - other) / np.where(bracketed, here - there, 1)
        new = np.where(bracketed, secant, np.clip(x + step * (here != 0), low, high))
        if not (moving := np.abs(new - x) > TOLERANCE).any():
            break
        new = np.where(moving, new, x)
        found = slope(np.exp(new))
        crossed = found * here < 0
        other = np.where(crossed, x, other)
        there = np.where(crossed, here, np.where(moving, there / 2, there))
        x, here, step = new, found, step * GROWTH
    return np.exp(x)
