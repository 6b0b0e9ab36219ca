"""The stationary distribution of transition matrices, and its gradient. Arrays may have any leading axes."""

import numpy as np

from thmm_ext.inference.batch import Float64Array

LEAK = 1e-150  # added to every move, so that the elimination never divides by 0


def stationary(log_edges: Float64Array) -> Float64Array:
    """The probabilities (..., n) that are unchanged by the log transition matrices (..., n, n).

    The diagonal is not read: it is what a row leaves of 1. A state that is left for good has 0. Where several
    distributions are stationary, this is the one that a uniform start leads to.
    """
    shares = Elimination(log_edges).shares
    return shares * (shares > 1e30 * LEAK)


class Elimination:
    """That of Grassmann, Taksar and Heyman. It never subtracts, so that each of the stationary `shares` has
    nearly full precision however rare the moves are."""

    def __init__(self, log_edges: Float64Array) -> None:
        self.edges, n = np.exp(log_edges), log_edges.shape[-1]
        self.moves = moves = self.edges + LEAK
        self.totals = {}
        for k in range(n - 1, 0, -1):  # state k goes, and the paths through it become moves
            into, out = moves[..., :k, k : k + 1], moves[..., k : k + 1, :k]
            self.totals[k] = np.add.reduce(out, -1, keepdims=True) if k > 1 else out
            into /= self.totals[k]
            if k > 1:
                moves[..., :k, :k] += into * out
        shares = moves[..., 0, :].copy()
        shares[..., 0] = 1
        for k in range(1, n - 1):
            shares[..., k + 1 :] += shares[..., k : k + 1] * moves[..., k, k + 1 :]
        self.shares = shares / np.add.reduce(shares, -1, keepdims=True)

    def gradient(self, counts: Float64Array) -> Float64Array:
        """Of `counts @ log(shares)` by the log edges."""
        return self._backwards(counts / self.shares - np.add.reduce(counts, -1, keepdims=True), False)

    def tree_shares(self) -> Float64Array:
        """The share of the chain's spanning trees, by the products of their moves, that hold each move."""
        return self._backwards(np.ones(self.shares.shape), True)

    def _backwards(self, by_share: Float64Array, with_totals: bool) -> Float64Array:
        """The steps above, from a gradient by the shares before they are normalised, and by the logs of the totals."""
        moves, n = self.moves, by_share.shape[-1]
        for k in range(n - 1, 1, -1):
            by_share[..., 1:k] += by_share[..., k : k + 1] * moves[..., 1:k, k]
        by_into, by_move = self.shares[..., :, None] * by_share[..., None, :], np.zeros(moves.shape)
        for k in range(1, n):
            into, own, rest = moves[..., :k, k : k + 1], by_into[..., :k, k : k + 1], by_move[..., :k, :k]
            own = (own + rest @ moves[..., k, :k, None] if k > 1 else own) / self.totals[k]
            by_move[..., :k, k : k + 1] = own
            by_move[..., k : k + 1, :k] = into.mT @ (rest - own)
            if with_totals:
                by_move[..., k : k + 1, :k] += 1 / self.totals[k]
        return by_move * self.edges
