"""The statistics of Gaussian regressions in square-root form, which keeps twice the digits of a `Scatter`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from thmm_ext.emissions.families.normal.scatter import Scatter, apply, diagonals
from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.updates import ROUNDING

RESOLVED = 1e-14  # the least eigenvalue of a correlation matrix that is more than rounding error


@dataclass
class Factor:
    """For each column, the R of a QR decomposition of its frames as rows: sqrt(weight) * (1, regressors, response)."""

    upper: Float64Array  # (columns, entries + 1, entries + 1)

    @classmethod
    def of(cls, statistics: "Scatter | Factor", slopes: Float64Array | None = None) -> "Factor":
        """With `slopes`, from a scatter of the residuals under them."""
        if isinstance(statistics, Factor):
            return statistics
        rows = square_root(statistics.sums)
        ones, entries = rows[:, :, -1:], rows[:, :, :-1] + rows[:, :, -1:] * statistics.centre[:, None]
        if slopes is not None:
            entries[:, :, slopes.shape[2] :] += entries[:, :, : slopes.shape[2]] @ slopes.mT
        return cls(triangular(np.concatenate([ones, entries], axis=2)))

    def __add__(self, other: "Scatter | Factor") -> "Factor":
        return Factor(triangular(np.concatenate([self.upper, Factor.of(other).upper], axis=1)))

    __radd__ = __add__

    def __mul__(self, factor: Any) -> "Factor":
        return Factor(self.upper * np.sqrt(factor))

    def residuals(self, slopes: Float64Array) -> Scatter:
        """The scatter with response - slopes @ regressors as its response, about its mean."""
        p, first = slopes.shape[2], self.upper[:, :1, 0]
        mean, rows = self.upper[:, 0, 1:] / np.where(first == 0, 1, first), self.upper[:, 1:, 1:].copy()
        mean[:, p:] -= apply(slopes, mean[:, :p])
        rows[:, :, p:] -= rows[:, :, :p] @ slopes.mT
        sums = np.zeros(self.upper.shape)
        sums[:, :-1, :-1], sums[:, -1:, -1] = rows.mT @ rows, first**2
        return Scatter(mean, sums)

    def regression(self, old: Float64Array, least: Float64Array) -> Float64Array:
        """The least-squares slopes. They stay `old` along directions whose variance is below `least`, or rounding."""
        d, p = old.shape[1:]
        regressors, responses = self.upper[:, :, 1 : p + 1], self.upper[:, :, p + 1 :]
        ridge = least * self.upper[:, :1, 0] ** 2 + ROUNDING * (regressors**2).sum(axis=1) + 1e-300
        rows = np.concatenate([regressors, responses - regressors @ old.mT], axis=2)[:, 1:]
        upper = triangular(np.concatenate([rows, np.sqrt(ridge)[:, :, None] * np.eye(p, p + d)], axis=1))
        return old + np.linalg.solve(upper[:, :p, :p], upper[:, :p, p:]).mT


def square_root(sums: Float64Array) -> Float64Array:
    """Rows whose outer products add up to these positive semidefinite matrices."""
    scale = np.sqrt(np.maximum(diagonals(sums), 0))[..., None, :]
    divisor = np.where(scale > 0, scale, 1)
    values, vectors = np.linalg.eigh(sums / divisor / divisor.mT)
    return np.sqrt(np.maximum(values, RESOLVED))[..., None] * vectors.mT * scale


def triangular(rows: Float64Array) -> Any:
    """The R of a QR decomposition."""
    return np.linalg.qr(rows, "r")
