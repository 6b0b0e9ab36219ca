"""Which components a structural model has, and where they lie in its state."""

from functools import cached_property
from typing import Any

import numpy as np

from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.kalman.stationary import Stationary, radius
from thmm_ext.inference.kalman.system import Effect, Matrices, System

COMPONENTS = ("irregular", "level", "slope", "seasonal", "autoregressive")
MAX_PARTIAL = 1 - 1e-6


class Form:
    """The state is the level, the slope, the last `period` - 1 seasonal effects, and the autoregression's last
    `order` values. Variances come in the order of `names`, which begins with the irregular."""

    def __init__(self, trend: str, period: int | None, order: int) -> None:
        self.degree, self.period, self.order = 1 + (trend == "slope"), period or 1, order
        sizes = {"level": 1, "slope": self.degree - 1, "seasonal": self.period - 1, "autoregressive": order}
        starts = np.cumsum([0, *sizes.values()]).tolist()
        self.first_states = {name: start for name, start in zip(sizes, starts, strict=False) if sizes[name]}
        self.names, self.n_flat, self.n_states = ("irregular", *self.first_states), starts[-2], starts[-1]
        self.driven = np.array(list(self.first_states.values()))  # the states that have noise

    @cached_property
    def _matrices(self) -> tuple[Float64Array, Float64Array]:
        F, H, k = np.eye(self.n_states, k=-1), np.zeros((1, self.n_states)), self.degree
        F[self.driven] = 0
        F[:k, :k] = np.tri(k).T
        F[k : k + 1, k : self.n_flat] = -1
        H[0, [state for name, state in self.first_states.items() if name != "slope"]] = 1
        return F, H

    @cached_property
    def filters(self) -> dict[str, Float64Array]:
        """By component, the moving average of its noise that is left in the `differenced` series."""
        step, season = np.array([1.0, -1]), np.ones(self.period)
        trend = np.convolve(step, step) if self.degree == 2 else step
        level, whole = np.convolve(step, season) if self.degree == 2 else season, np.convolve(trend, season)
        return {
            "irregular": whole,
            "level": level,
            "slope": season,
            "seasonal": trend,
            "autoregressive": whole,
        }

    def differenced(self, table: Float64Array, positions: np.ndarray) -> Float64Array:
        """Packed frames, after the differences that remove a fixed trend and season. Each sequence loses `n_flat`."""
        rows, whole = np.flatnonzero(positions >= self.n_flat), self.filters["irregular"]
        return np.sum([whole[lag] * table[rows - lag] for lag in np.flatnonzero(whole)], axis=0)

    def system(self, variances: Float64Array, lags: Any, effect: Effect | None) -> System:
        (F, H), n, k = self._matrices, self.n_states, self.n_flat
        Q, P, zeros = np.zeros((n, n)), np.zeros((n, n)), np.zeros(n)
        Q[self.driven, self.driven] = variances[1:]
        if self.order:
            (F := F.copy())[k, k:] = lags
            if not radius(F[k:, k:]) < 1:
                raise ValueError(f"autoregressive_coefficients are {lags.tolist()}, which is not stationary.")
            P[k:, k:] = Stationary(F[k:, k:]).spread(Q[k:, k:])
        matrices = Matrices(F, H, Q, variances[None, :1], zeros, zeros[:1], zeros, P)
        return System(matrices, n, 1, "diffuse", effect and {"observation": effect}, k)


def from_partials(partials: Float64Array) -> tuple[Float64Array, Float64Array]:
    """The coefficients (..., order) that have these partial autocorrelations, and their derivatives by those,
    (..., partial, coefficient). This is Durbin and Levinson's recursion."""
    lags, slopes = partials.copy(), np.zeros((*partials.shape, partials.shape[-1]))
    for k in range(partials.shape[-1]):
        own, back = partials[..., k, None], lags[..., :k][..., ::-1].copy()
        slopes[..., :k] -= own[..., None] * slopes[..., :k][..., ::-1]
        slopes[..., k, :k], slopes[..., k, k] = -back, 1
        lags[..., :k] -= own * back
    return lags, slopes


def to_partials(lags: Float64Array) -> Float64Array:
    partials = lags.copy()
    for k in range(len(lags) - 1, -1, -1):
        own = partials[k] = np.clip(partials[k], -MAX_PARTIAL, MAX_PARTIAL)
        partials[:k] = (partials[:k] + own * partials[:k][::-1]) / (1 - own**2)
    return partials
