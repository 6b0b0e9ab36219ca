"""The sets that parameters lie in, each with a map to unconstrained numbers and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import expit, logit, logsumexp

from thmm_ext.inference.batch import Float64Array
from thmm_ext.parameters.probabilities import TOLERANCE, log


class Domain(Protocol):
    def size(self, value: Float64Array) -> int:
        """How many free numbers the value has."""

    def free(self, value: Float64Array) -> Float64Array:
        """Those numbers, (size,)."""

    def bound(self, free: Float64Array, old: Float64Array) -> Float64Array:
        """The value for these numbers. What is not free is as in `old`."""


@dataclass(frozen=True)
class Interval:
    """Each entry lies between two bounds. One that lies on a bound stays there."""

    low: float
    high: float
    link: Callable[..., Float64Array]
    inverse: Callable[..., Float64Array]
    repeated: bool = False  # whether all entries are one number, as a spherical variance's are

    def size(self, value: Float64Array) -> int:
        return len(self.free(value))

    def free(self, value: Float64Array) -> Float64Array:
        return self.link(value[(value > self.low) & (value < self.high)][: 1 if self.repeated else None])

    def bound(self, free: Float64Array, old: Float64Array) -> Float64Array:
        new = old.copy()
        new[(old > self.low) & (old < self.high)] = self.inverse(free)
        return new


REAL = Interval(-np.inf, np.inf, np.array, np.array)
POSITIVE = Interval(0, np.inf, np.log, np.exp)  # which serves a diagonal covariance matrix too
SPHERICAL = Interval(0, np.inf, np.log, np.exp, repeated=True)
UNIT = Interval(0, 1, logit, expit)


@dataclass(frozen=True)
class Covariance:
    """Matrices (..., d, d), by their Cholesky factors with the log of the diagonal."""

    def size(self, value: Float64Array) -> int:
        return value.size * (value.shape[-1] + 1) // (2 * value.shape[-1])

    def free(self, value: Float64Array) -> Float64Array:
        try:
            root, d = np.linalg.cholesky(value), value.shape[-1]
        except np.linalg.LinAlgError:
            raise ValueError("A singular covariance has no unconstrained form. Freeze it.") from None
        root[..., range(d), range(d)] = np.log(np.einsum("...ii->...i", root))
        return root[..., np.tri(d, dtype=bool)].ravel()

    def bound(self, free: Float64Array, old: Float64Array) -> Float64Array:
        root, d = np.zeros(old.shape), old.shape[-1]
        root[..., np.tri(d, dtype=bool)] = free.reshape(*old.shape[:-2], -1)
        root[..., range(d), range(d)] = np.exp(np.einsum("...ii->...i", root))
        return root @ root.mT


@dataclass(frozen=True)
class Simplex:
    """Rows of probabilities, by the log odds of each entry against the row's first. Zeros stay zero."""

    logs: bool = False  # whether the value holds the logs of the probabilities
    fixed_diagonal: bool = False
    fixed_rows: tuple[int, ...] = ()

    def _entries(self, value: Float64Array) -> tuple[Float64Array, np.ndarray, np.ndarray]:
        """The logs, the entries that can move, and all of those but the first of each row."""
        logs = (value if self.logs else log(value)).reshape(-1, value.shape[-1])
        movable = logs > -np.inf
        if self.logs:  # a last column of `ends` is no part of a row that sums to 1 without it
            movable[:, -1] &= np.exp(logs).sum(axis=1) < 1 + TOLERANCE
        if self.fixed_diagonal:
            np.fill_diagonal(movable, False)
        movable[list(self.fixed_rows)] = False
        return logs, movable, movable & (movable.cumsum(axis=1) > 1)

    def size(self, value: Float64Array) -> int:
        return int(self._entries(value)[2].sum())

    def free(self, value: Float64Array) -> Float64Array:
        logs, movable, free = self._entries(value)
        return logs[free] - logs[range(len(logs)), movable.argmax(axis=1)][free.nonzero()[0]]

    def bound(self, free: Float64Array, old: Float64Array) -> Float64Array:
        logs, movable, places = self._entries(old)
        odds, new, rows = np.where(movable, 0.0, -np.inf), logs.copy(), movable.nonzero()[0]
        odds[places] = free
        mass = logsumexp(np.where(movable, logs, -np.inf), axis=1)
        new[movable] = odds[movable] - logsumexp(odds, axis=1)[rows] + mass[rows]
        return (new if self.logs else np.exp(new)).reshape(old.shape)


COVARIANCE, PROBABILITIES, LOG_PROBABILITIES = Covariance(), Simplex(), Simplex(logs=True)
