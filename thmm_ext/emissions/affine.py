"""The fast path for Gaussians with full covariance, and for autoregressive ones.

Both regress a frame x on `order` earlier frames, none for a plain Gaussian. They always run in float64:
whitening a strongly correlated frame cancels too many digits for float32.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from thmm_ext.emissions import gaussians, stock
from thmm_ext.emissions.floors import floored_covariances, is_movable, placeholder_moments, variance_floor
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group, Settings
from thmm_ext.emissions.probabilities import STARVED
from thmm_ext.emissions.stack import size_of
from thmm_ext.inference.batch import Float64Array, FloatArray, IndexArray
from thmm_ext.inference.densities import AffineBank

RIDGE = 1e-11  # toward the old coefficients, which then stay wherever the data says nothing


def _transposed(matrices: Float64Array) -> Float64Array:
    return matrices.swapaxes(-1, -2)


@dataclass
class Scatter:
    """Weighted outer products of (past - centre, x - centre, 1), for each column."""

    centre: Float64Array  # (columns, entries)
    sums: Float64Array  # (columns, entries + 1, entries + 1)

    def about(self, centre: Float64Array) -> "Scatter":
        shift = np.pad(self.centre - centre, ((0, 0), (0, 1)))
        sums = self.sums + shift[:, :, None] * self.sums[:, -1:, :]
        return Scatter(centre, sums + sums[:, :, -1:] * shift[:, None, :])

    def __add__(self, other: "Scatter") -> "Scatter":
        if not self.sums[:, -1, -1].any():
            return other
        return Scatter(self.centre, self.sums + other.about(self.centre).sums)

    def __mul__(self, factor: Any) -> "Scatter":
        return Scatter(self.centre, self.sums * factor)


class FullNormals(Group):
    order = 0

    def __init__(self, leaves: list[Any], names: list[str]) -> None:
        super().__init__(leaves, names)
        self.slopes, self.intercepts, self.covs = self._read()
        factors = np.empty_like(self.covs)
        for k, cov in enumerate(self.covs):
            try:
                factors[k] = np.linalg.cholesky(cov)
            except np.linalg.LinAlgError:
                factors[k] = np.nan
        deviations = np.sqrt(np.abs(np.einsum("kii->ki", self.covs)))
        skew = (
            np.abs(self.covs - _transposed(self.covs)) > 1e-5 * deviations[:, :, None] * deviations[:, None]
        )
        checked = factors.sum(axis=(1, 2)) + self.slopes.sum(axis=(1, 2)) + self.intercepts.sum(axis=1)
        if not (valid := np.isfinite(checked) & ~skew.any(axis=(1, 2))).all():
            raise ValueError(
                f"{names[np.argmin(valid)]} needs finite parameters and a symmetric, positive definite covariance."
            )
        self.factors = factors
        self.whiteners = np.tril(np.linalg.inv(factors / deviations[:, :, None]) / deviations[:, None, :])
        self.bank = AffineBank(self.whiteners, self.slopes)

    allocate = staticmethod(gaussians.allocate)

    def _read(self) -> tuple[Float64Array, Float64Array, Float64Array]:
        """Slopes (columns, d, order * d), intercepts (columns, d) and covariances (columns, d, d)."""
        firsts = np.cumsum([0, *map(size_of, self.leaves)])
        read = [
            gaussians.read(leaf, self.names[k], True) for leaf, k in zip(self.leaves, firsts, strict=False)
        ]
        means, covs = (np.concatenate(part) for part in zip(*read, strict=True))
        return np.empty((*means.shape, 0)), means, covs

    def _write(self, slopes: Float64Array, intercepts: Float64Array, covs: Float64Array) -> None:
        gaussians.write(self.leaves, intercepts, covs)

    def _joined(self, frames: Frames) -> Float64Array:
        """(past, x) for each frame."""
        if not self.order:
            return frames.as_type(np.dtype(np.float64))
        if "joined" not in frames.memo:
            past = frames.past(self.order).reshape(len(frames), -1)
            frames.memo["joined"] = np.concatenate([past, frames.values], axis=1, dtype=np.float64)
        return frames.memo["joined"]

    def _centres(self, joined: Float64Array) -> Float64Array:
        """A point of each column's regression plane that lies near the data."""
        past = joined[0, : self.slopes.shape[2]]
        return np.hstack([np.tile(past, (self.n_columns, 1)), self.intercepts + self.slopes @ past])

    def _gapped(
        self, joined: Float64Array
    ) -> Iterator[tuple[IndexArray, int, Float64Array, IndexArray, Any]]:
        """For frames that lack equally many features, and each column: the frames with those features at
        their conditional means, which features they are, and their conditional precision."""
        p, d = self.slopes.shape[2], self.covs.shape[1]
        missing = np.isnan(joined[:, p:])
        lacking = missing.sum(axis=1)
        for m in np.unique(lacking[(lacking > 0) & (lacking < d)]):
            rows = np.flatnonzero(lacking == m)
            places, each = np.nonzero(missing[rows])[1].reshape(-1, m), np.arange(len(rows))[:, None]
            for k, whitener in enumerate(self.whiteners):
                filled, precision = joined[rows], whitener.T @ whitener
                expected = self.intercepts[k] + filled[:, :p] @ self.slopes[k].T
                pull = (np.nan_to_num(filled[:, p:] - expected) @ precision)[each, places]
                block = precision[places[:, :, None], places[:, None, :]]
                filled[each, p + places] = (
                    expected[each, places] - np.linalg.solve(block, pull[..., None])[..., 0]
                )
                yield rows, k, filled, p + places, block

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        joined, p = self._joined(frames), self.slopes.shape[2]
        centres = self._centres(joined)
        out = self.bank.densities(joined, centres, stride)
        if frames.gaps:
            out[np.isnan(frames.values).any(axis=1)] = 0
            for rows, k, filled, places, block in self._gapped(joined):
                offsets = filled - centres[k]
                white = (offsets[:, p:] - offsets[:, :p] @ self.slopes[k].T) @ self.whiteners[k].T
                left_out = places.shape[1] * np.log(2 * np.pi) - np.linalg.slogdet(block)[1]
                out[rows, k] = self.bank.constants[k] + (left_out - (white**2).sum(axis=1)) / 2
        return out

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Any:
        joined = self._joined(frames)
        centres = self._centres(joined) if sums is None else sums.centre
        whole = ~np.isnan(frames.values).any(axis=1) if frames.gaps else slice(None)
        added = self.bank.scatter(joined[whole], centres, weights[whole])
        for rows, k, filled, places, block in self._gapped(joined) if frames.gaps else ():
            offsets, weight = np.hstack([filled - centres[k], np.ones((len(rows), 1))]), weights[rows, k]
            added[k] += (offsets.T * weight) @ offsets
            doubt = np.linalg.inv(block) * weight[:, None, None]
            np.add.at(added[k], (places[:, :, None], places[:, None, :]), doubt)
        return Scatter(centres, added if sums is None else added + sums.sums)

    def update(self, statistics: Scatter, settings: Settings) -> float:
        p, d = self.slopes.shape[2], self.covs.shape[1]
        counts = statistics.sums[:, -1, -1]
        fed = counts > STARVED * counts.sum()
        moments = statistics.sums / np.where(fed, counts, 1.0)[:, None, None]
        step = moments[:, -1, :-1]
        scatter, mean = moments[:, :-1, :-1] - step[:, :, None] * step[:, None, :], statistics.centre + step
        holds = gaussians.holds(self.leaves, settings, "bias" if self.order else "means")
        fixed = holds.means == 1
        slopes, offset = self.slopes, mean[:, p:] - self.intercepts - _apply(self.slopes, mean[:, :p])
        if self.order:
            free = [settings.keeps(leaf, "coefficients") < 1 for leaf in self.leaves]
            slopes = slopes + self._slope_step(scatter, mean * fixed, offset) * np.array(free)[:, None, None]
        best = mean[:, p:] - _apply(slopes, mean[:, :p])
        residual = np.concatenate([-slopes, np.broadcast_to(np.eye(d), self.covs.shape)], axis=2)
        miss = (best - self.intercepts) * fixed
        covs = residual @ scatter @ _transposed(residual) + miss[:, :, None] * miss[:, None, :]
        # A residual variance is a difference of large terms, and says nothing below their rounding error.
        noise = RIDGE * _apply(residual**2, np.einsum("kii->ki", moments[:, :-1, :-1])) * bool(self.order)
        covs = self._floored(
            (covs + _transposed(covs)) / 2, counts * fed, mean[:, p:], noise, holds, settings
        )
        inertia = np.where(fed[:, None], holds.means, 1.0)
        self._write(
            gaussians.blend(self.slopes, slopes, np.where(fixed & fed[:, None], 0.0, inertia)[..., None]),
            gaussians.blend(self.intercepts, best, inertia),
            gaussians.blend(self.covs, covs, np.where(fed[:, None], holds.covs, 1.0)[..., None]),
        )
        return 0.0

    def _slope_step(self, scatter: Float64Array, pinned: Float64Array, offset: Float64Array) -> Float64Array:
        """The regression of the old residuals on the past; through the origin where `pinned` is the mean."""
        p = self.slopes.shape[2]
        gram = scatter[:, :p, :p] + pinned[:, :p, None] * pinned[:, None, :p]
        cross = (
            scatter[:, p:, :p] - self.slopes @ scatter[:, :p, :p] + offset[:, :, None] * pinned[:, None, :p]
        )
        spread = np.einsum("kii->ki", gram)
        noise = np.tile(np.einsum("kii->ki", self.covs), self.order)
        scale = 1 / np.sqrt(np.where(spread > 1e-12 * noise, spread, np.inf))
        gram = gram * scale[:, :, None] * scale[:, None, :] + RIDGE * np.eye(p)
        return _transposed(np.linalg.solve(gram, _transposed(cross * scale[:, None, :]))) * scale[:, None, :]

    def _floored(
        self,
        covs: Float64Array,
        counts: Float64Array,
        means: Float64Array,
        noise: Float64Array,
        holds: Any,
        settings: Settings,
    ) -> Float64Array:
        variances, old = np.maximum(np.einsum("kii->ki", covs), 0), np.einsum("kii->ki", self.covs)
        floor = variance_floor(np.broadcast_to(counts[:, None], old.shape), means, variances, old, settings)
        floor = np.maximum(np.maximum(floor, noise), holds.min_cov)
        diagonal = np.repeat(
            [leaf.covariance_type == "diag" for leaf in self.leaves], [*map(size_of, self.leaves)]
        )
        covs[diagonal] *= np.eye(covs.shape[1])
        covs[counts == 0] = self.covs[counts == 0]
        movable = is_movable(settings) and not holds.min_cov.any()
        return floored_covariances(covs, floor, self.covs if movable else None)

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        drawn = (
            self.intercepts[column] + rng.standard_normal((n, self.covs.shape[1])) @ self.factors[column].T
        )
        if past is not None and self.order:
            drawn += past[:, : self.order].reshape(n, -1) @ self.slopes[column].T
        return drawn

    def count_parameters(self) -> int:
        _, d, p = self.slopes.shape
        noise = {"diag": d, "full": d * (d + 1) // 2}
        return sum(size_of(leaf) * (d * p + d + noise[leaf.covariance_type]) for leaf in self.leaves)


def _apply(matrices: Float64Array, vectors: Float64Array) -> Float64Array:
    return np.einsum("kij,kj->ki", matrices, vectors)


class Autoregressions(FullNormals):
    """Autoregressive Gaussians of one order, on frames whose past is complete."""

    def __init__(self, leaves: list[Any], names: list[str]) -> None:
        self.order = leaves[0].order
        super().__init__(leaves, names)

    @classmethod
    def allocate(cls, leaf: Any, frames: Frames) -> None:
        mean, variance = placeholder_moments(frames.values)
        d, covs = len(mean), variance if leaf.covariance_type == "diag" else np.diag(variance)
        for name, value in (("coefficients", np.zeros((leaf.order, d, d))), ("bias", mean), ("covs", covs)):
            stock.assign(leaf, name, value)
        stock.mark_initialized(leaf, d)

    def _read(self) -> tuple[Float64Array, Float64Array, Float64Array]:
        slopes = np.stack([np.hstack(list(stock.values(leaf.coefficients))) for leaf in self.leaves])
        covs = [stock.values(leaf.covs) for leaf in self.leaves]
        intercepts = np.stack([stock.values(leaf.bias) for leaf in self.leaves])
        return slopes, intercepts, np.stack([cov if cov.ndim == 2 else np.diag(cov) for cov in covs])

    def _write(self, slopes: Float64Array, intercepts: Float64Array, covs: Float64Array) -> None:
        for leaf, slope, intercept, cov in zip(self.leaves, slopes, intercepts, covs, strict=True):
            stock.assign(leaf, "coefficients", np.stack(np.hsplit(slope, self.order)))
            stock.assign(leaf, "bias", intercept)
            stock.assign(leaf, "covs", cov.diagonal() if leaf.covariance_type == "diag" else cov)
