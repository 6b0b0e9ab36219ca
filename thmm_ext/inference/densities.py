"""Emission parameters laid out for the kernels, one emission to a vector lane."""

import numpy as np

from thmm_ext.inference.batch import FLOAT64, Float64Array, FloatArray, IndexArray
from thmm_ext.inference.chunks import aligned
from thmm_ext.inference.dispatch import kernel, padded

TILE = 4
WIDEST = 16  # lanes in the widest vector


class _Bank:
    def __init__(self, n_columns: int, dtype: np.dtype) -> None:
        self.n_columns, self.dtype = n_columns, dtype
        self.kernel = kernel("densities", dtype, n_columns)
        self.width = padded(n_columns, self.kernel.lanes)

    def _by_lane(self, values: np.ndarray) -> FloatArray:
        """(columns, ...) as (vectors, ..., lanes), with zeros in the spare lanes."""
        lanes, inner = self.kernel.lanes, values.shape[1:]
        whole = np.zeros((self.width, *inner), self.dtype)
        whole[: self.n_columns] = values
        out = aligned(self.width // lanes, whole.size // self.width * lanes, self.dtype, always=True)
        out.reshape(len(out), -1, lanes)[...] = whole.reshape(len(out), lanes, -1).transpose(0, 2, 1)
        return out.reshape(len(out), *inner, lanes)

    def _by_column(self, values: np.ndarray) -> Float64Array:
        flat = values.reshape(len(values), -1, values.shape[-1]).transpose(0, 2, 1)
        return flat.reshape(self.width, *values.shape[1:-1])[: self.n_columns]

    def _rows(self, n: int, stride: int) -> FloatArray:
        return aligned(n, padded(max(stride, self.width), self.kernel.lanes), self.dtype)


class DiagonalBank:
    """Gaussians of (columns, features) means and variances. Without `normalized` they lack their constants."""

    def __init__(
        self, means: Float64Array, variances: Float64Array, dtype: np.dtype, normalized: bool = True
    ) -> None:
        module = kernel("densities", dtype, len(means))
        self.compiled, self.lanes = module.DiagonalBank(means, variances, normalized), module.lanes

    def densities(self, frames: FloatArray, gaps: bool, stride: int) -> FloatArray:
        out = aligned(len(frames), padded(max(stride, self.compiled.width), self.lanes), frames.dtype)
        self.compiled.densities(frames, gaps, out)
        return out


class AffineBank(_Bank):
    """Gaussians in which whitener @ (x - slope @ past), taken from a centre, is standard normal."""

    def __init__(self, whiteners: Float64Array, slopes: Float64Array) -> None:
        super().__init__(len(whiteners), FLOAT64)
        n, d, self.regressors = slopes.shape
        self.size = self.regressors + d
        rows = np.zeros((n, padded(d, TILE), padded(self.size, TILE)))
        rows[:, :d, : self.size] = np.concatenate([-whiteners @ slopes, whiteners], axis=2) * np.sqrt(0.5)
        self.whiteners = self._by_lane(rows)
        self.constants = np.zeros(self.width)
        self.constants[:n] = np.log(np.einsum("kii->ki", whiteners)).sum(axis=1) - 0.5 * d * np.log(2 * np.pi)

    def densities(self, frames: Float64Array, centres: Float64Array, stride: int) -> FloatArray:
        out = self._rows(len(frames), stride)
        self.kernel.affine_densities(
            frames, self.regressors, self._by_lane(centres), self.whiteners, self.constants, out
        )
        return out

    def scatter(self, frames: Float64Array, centres: Float64Array, weights: FloatArray) -> Float64Array:
        """The weighted outer products of (frame - centre, 1)."""
        entries = padded(self.size + 1, TILE)
        sums = np.zeros((len(self.whiteners), entries, entries, self.kernel.lanes))
        if len(frames):
            self.kernel.affine_moments(frames, self._by_lane(centres), weights, sums)
        lower = np.tril(self._by_column(sums)[:, : self.size + 1, : self.size + 1])
        return lower + np.tril(lower, -1).transpose(0, 2, 1)


class TableBank(_Bank):
    def __init__(self, logs: Float64Array, dtype: np.dtype) -> None:
        super().__init__(len(logs), dtype)
        self.table = np.zeros((logs.shape[1], self.width), dtype)
        self.table[:, : len(logs)] = logs.T

    def densities(self, rows: IndexArray, stride: int) -> FloatArray:
        out = self._rows(len(rows), stride)
        self.kernel.table_densities(rows, self.table, out)
        return out

    def add_counts(self, counts: Float64Array | None, rows: IndexArray, weights: FloatArray) -> Float64Array:
        counts = np.zeros(self.table.shape) if counts is None else counts
        self.kernel.table_counts(rows, weights, counts)
        return counts


class Pool:
    """Mixtures over the runs of columns between `bounds`."""

    def __init__(self, bounds: IndexArray, log_weights: Float64Array, dtype: np.dtype) -> None:
        self.bounds, self.dtype = bounds, dtype
        self.kernel = kernel("densities", dtype, int(np.diff(bounds).max()))
        self.stride = padded(len(log_weights) + self.kernel.lanes - 1, WIDEST)
        self.log_weights = np.zeros(self.stride, dtype)
        self.log_weights[: len(log_weights)] = log_weights

    def densities(
        self, leaves: FloatArray, stride: int, keep_shares: bool
    ) -> tuple[FloatArray, FloatArray | None]:
        runs = len(self.bounds) - 1
        out = aligned(len(leaves), max(stride, runs), self.dtype)
        shares = aligned(len(leaves), self.stride, self.dtype) if keep_shares else None
        self.kernel.pool(leaves, self.bounds, self.log_weights, out, shares)
        return out, shares

    def share_out(self, shares: FloatArray, weights: FloatArray) -> FloatArray:
        out = aligned(len(shares), self.stride, self.dtype)
        self.kernel.unpool(shares, self.bounds, weights, out)
        return out

    def add_counts(self, counts: Float64Array | None, weights: FloatArray) -> Float64Array:
        counts = np.zeros(padded(int(self.bounds[-1]), self.kernel.lanes)) if counts is None else counts
        self.kernel.column_sums(weights, counts)
        return counts


def kmeans(
    points: FloatArray, k: int, rng: np.random.Generator, restarts: int, iterations: int
) -> IndexArray:
    """Each point's cluster. Points are centred and of moderate size, with no NaN."""
    module = kernel("kmeans", np.float32)
    trials = 2 + int(np.log(k))
    labels = np.empty((restarts, len(points)), np.int64)
    points = np.ascontiguousarray(points, np.float32)
    costs = [module.kmeans(points, rng.random((k, trials)), iterations, row) for row in labels]
    return labels[np.argmin(costs)]
