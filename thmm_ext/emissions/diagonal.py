"""The fast path for Gaussians with diagonal covariance."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from thmm_ext.emissions import gaussians
from thmm_ext.emissions.floors import is_movable, variance_floor
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group, Settings
from thmm_ext.emissions.probabilities import STARVED
from thmm_ext.emissions.stack import size_of
from thmm_ext.inference.batch import Float64Array, FloatArray
from thmm_ext.inference.densities import DiagonalBank


@dataclass
class Moments:
    """Weighted sums of 1, x - centre and its square, each (columns, features)."""

    centre: Float64Array
    count: Float64Array
    first: Float64Array
    second: Float64Array

    def about(self, centre: Float64Array) -> "Moments":
        shift = self.centre - centre
        first = self.first + self.count * shift
        return Moments(centre, self.count, first, self.second + shift * (self.first + first))

    def __add__(self, other: "Moments") -> "Moments":
        other = other if other.centre is self.centre else other.about(self.centre)
        return Moments(
            self.centre, self.count + other.count, self.first + other.first, self.second + other.second
        )

    def __mul__(self, factor: Any) -> "Moments":
        return Moments(self.centre, self.count * factor, self.first * factor, self.second * factor)


class DiagonalNormals(Group):
    def __init__(self, leaves: list[Any], names: list[str]) -> None:
        super().__init__(leaves, names)
        firsts = np.cumsum([0, *map(size_of, leaves)])
        read = [
            gaussians.read(leaf, names[first], full=False)
            for leaf, first in zip(leaves, firsts, strict=False)
        ]
        self.means, self.variances = (np.concatenate(part) for part in zip(*read, strict=True))
        self.reach, self.least = float(np.abs(self.means).max()), float(self.variances.min())
        if not (self.reach < np.inf and self.least > 0 and self.variances.max() < np.inf):
            valid = np.isfinite(self.means) & np.isfinite(self.variances) & (self.variances > 0)
            raise ValueError(
                f"{names[np.argmin(valid.all(axis=1))]} needs finite means and positive variances."
            )
        self._banks: dict[np.dtype, DiagonalBank] = {}

    allocate = staticmethod(gaussians.allocate)

    def holds_in_float32(self, largest: float) -> bool:
        span = largest + self.reach
        return 1e-24 < self.least < 1e24 and span < 1e15 and span * span < 1e24 * self.least

    def _bank(self, dtype: np.dtype) -> DiagonalBank:
        if (bank := self._banks.get(dtype)) is None:
            bank = self._banks[dtype] = DiagonalBank(self.means, self.variances, dtype)
        return bank

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        return self._bank(dtype).densities(frames.as_type(dtype), frames.gaps, stride)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Any:
        return self._bank(weights.dtype).add_moments(
            sums, frames.as_type(weights.dtype), frames.gaps, weights
        )

    def statistics(self, sums: Any, dtype: np.dtype) -> Moments:
        return Moments(*self._bank(dtype).moments(sums))

    def needs_float64(self, statistics: Moments) -> bool:
        # A mean that moves ten of its new deviations leaves two digits fewer for the variance.
        moved = statistics.first**2 > 0.99 * statistics.count * statistics.second
        return bool((moved & (statistics.count > 2)).any())

    def update(self, statistics: Moments, settings: Settings) -> float:
        fed = statistics.count > STARVED * statistics.count.sum(axis=0)
        count = np.where(fed, statistics.count, 1.0)
        step = statistics.first / count
        best, spread = statistics.centre + step, np.maximum(statistics.second / count - step**2, 0)
        floor = variance_floor(statistics.count * fed, best, spread, self.variances, settings)
        holds = gaussians.holds(self.leaves, settings)
        if is_movable(settings):
            floor = np.minimum(floor, self.variances)
        variances = spread + (holds.means == 1) * (best - self.means) ** 2
        round_ = np.repeat(
            [leaf.covariance_type == "sphere" for leaf in self.leaves], [*map(size_of, self.leaves)]
        )
        if round_.any():
            variances[round_] = np.average(variances, axis=1, weights=count)[round_, None]
        variances = np.maximum(variances, np.maximum(floor, holds.min_cov))
        gaussians.write(
            self.leaves,
            gaussians.blend(self.means, best, np.where(fed, holds.means, 1.0)),
            gaussians.blend(self.variances, variances, np.where(fed, holds.covs, 1.0)),
        )
        return 0.0

    def draw(self, column: Any, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        """`column` may also be one for each frame."""
        drawn = rng.standard_normal((n, self.means.shape[1]))
        drawn *= np.sqrt(self.variances).take(column, axis=0)
        drawn += self.means.take(column, axis=0)
        return drawn

    def count_parameters(self) -> int:
        d = self.means.shape[1]
        return sum(
            size_of(leaf) * (d + (1 if leaf.covariance_type == "sphere" else d)) for leaf in self.leaves
        )
