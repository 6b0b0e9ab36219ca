"""The stationary distribution of a Markov chain."""

import numpy as np

from thmm_ext.inference.batch import Float64Array

LEAK = 1e-150  # added to every move, so that the elimination never divides by 0


def stationary(log_edges: Float64Array) -> Float64Array:
    """The probabilities (..., n) that are unchanged by the log transition matrices (..., n, n).

    The diagonal is not read: it is what a row leaves of 1. A state that is left for good has 0. Where several
    distributions are stationary, this is the one that a uniform start leads to.

    It is the elimination of Grassmann, Taksar and Heyman, which never subtracts, so that every probability
    has nearly full precision however rare the moves are.
    """
    moves, n = np.exp(log_edges) + LEAK, log_edges.shape[-1]
    for k in range(n - 1, 0, -1):
        into, out = moves[..., :k, k : k + 1], moves[..., k : k + 1, :k]
        into /= out.sum(axis=-1, keepdims=True)
        if k > 1:
            moves[..., :k, :k] += into * out
    shares = moves[..., 0, :].copy()
    shares[..., 0] = 1
    for k in range(1, n - 1):
        shares[..., k + 1 :] += shares[..., k : k + 1] * moves[..., k, k + 1 :]
    shares /= shares.sum(axis=-1, keepdims=True)
    shares[shares < 1e30 * LEAK] = 0
    return shares
