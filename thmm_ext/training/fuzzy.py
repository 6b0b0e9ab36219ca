"""Fuzzy training: other weights for the emissions, made from each frame's ordinary posterior."""

import numpy as np

from thmm_ext.inference.batch import FloatArray

FUZZY_RULES = {"fuzzy-c-means": 1.2, "fuzzy-entropy": 1.2}  # with the default fuzziness of each


def fuzzy_weights(weights: FloatArray, rule: str, fuzziness: float) -> FloatArray:
    """`weights` is (frames, components): posteriors times their sequence's weight.

    The distance D is -log posterior. That differs from -log(weight x density) by one number a frame, but it
    is never negative and does not depend on the data's units.
    """
    totals = weights.sum(axis=1, keepdims=True, dtype=np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        distances = -np.log(weights / totals)
        if rule == "fuzzy-entropy":
            logs, power = -distances / fuzziness, 1.0
        else:
            logs, power = -np.log(np.maximum(distances, 1e-300)) / (fuzziness - 1), fuzziness
        memberships = np.exp(logs - logs.max(axis=1, keepdims=True))
        memberships /= memberships.sum(axis=1, keepdims=True)
    return np.where(totals > 0, memberships**power * totals, 0)
