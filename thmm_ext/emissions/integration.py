"""Integrating a density that can only be evaluated, by adaptive importance sampling."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, gammaln, log_expit, logit, logsumexp, softmax

from thmm_ext.inference.batch import Float64Array

LogDensity = Callable[[Float64Array], Float64Array]

SUPPORTS = ((-math.inf, math.inf), (0, math.inf), (0, 1), (-math.pi, math.pi), (0, 2 * math.pi))
REFUSALS = (ValueError, IndexError, RuntimeError)  # how a density may answer a point outside its support
DRAWS, TRIAL_DRAWS, ROUNDS = 30_000, 4000, 12
DOFS, SCALES = 4, np.array([0.2, 1, 1, 1, 1, 5])  # the proposal is a mixture of Student's t at these scales


class Integral(NamedTuple):
    total: float
    error: float  # its standard error
    effective: float  # how many exact draws the points are worth
    points: Float64Array
    weights: Float64Array

    def distance(self, drawn: Float64Array) -> float:
        """The largest gap between the density's marginal distribution functions and those of `drawn`."""
        cuts = np.quantile(drawn, [0.1, 0.3, 0.5, 0.7, 0.9], axis=0, method="lower")
        return max(np.abs(self.weights @ (self.points <= c) - (drawn <= c).mean(axis=0)).max() for c in cuts)


class _Space(NamedTuple):
    """A box whose points are the images of all of R^d. Whole-number features are rounded.

    A continuous feature that may be exactly 0 has a slab of its axis set aside for that value.
    """

    low: Float64Array
    high: Float64Array
    whole: np.ndarray
    slabs: Any = 0.0  # (features,): where each begins
    widths: Any = 0.0  # and 0 for a feature that has none

    def with_slabs(self, drawn: Float64Array, rng: np.random.Generator) -> "_Space":
        """For the features in which some of these draws are 0, in the middle of the others."""
        z, slabs, widths = self.unbounded(drawn, rng), np.zeros(len(self.whole)), np.zeros(len(self.whole))
        for i in np.flatnonzero(~self.whole & (drawn == 0).any(axis=0) & drawn.any(axis=0)):
            low, slabs[i], high = np.quantile(z[drawn[:, i] != 0, i], [0.25, 0.5, 0.75])
            widths[i] = high - low
        return self._replace(slabs=slabs, widths=widths)

    def _kinds(self) -> tuple[np.ndarray, np.ndarray]:
        bounded = ~self.whole & (self.high < math.inf)
        return ~self.whole & ~bounded & (self.low > -math.inf), bounded

    def unbounded(self, x: Float64Array, rng: np.random.Generator) -> Float64Array:
        (half, bounded), z = self._kinds(), x + self.whole * rng.uniform(-0.5, 0.5, x.shape)
        z[:, half] = np.log(np.maximum(x[:, half], 1e-100))
        shares = (x[:, bounded] - self.low[bounded]) / (self.high - self.low)[bounded]
        z[:, bounded] = logit(np.clip(shares, 1e-12, 1 - 1e-12))
        within = self.slabs + self.widths * rng.random(x.shape)
        return np.where((x == 0) & (self.widths > 0), within, z + self.widths * (z >= self.slabs))

    def points(self, z: Float64Array) -> tuple[Float64Array, Float64Array]:
        """The points, and the log of the volume that each stands for."""
        zero = (z >= self.slabs) & (z < self.slabs + self.widths)
        z = z - np.clip(z - self.slabs, 0, self.widths)
        (half, bounded), x = self._kinds(), np.where(self.whole, z.round(), z)
        x[:, half], width = np.exp(np.clip(z[:, half], -230, 230)), (self.high - self.low)[bounded]
        x[:, bounded] = self.low[bounded] + width * expit(z[:, bounded])
        volumes = z * half
        volumes[:, bounded] = np.log(width) + log_expit(z[:, bounded]) + log_expit(-z[:, bounded])
        volumes = np.where(zero, -np.log(np.where(zero, self.widths, 1)), volumes).sum(axis=1)
        inside = np.where(self.whole, (x >= self.low) & (x <= self.high), (x > self.low) & (x < self.high))
        inside = inside.all(axis=1) & (np.abs(z[:, half]) < 230).all(axis=1)
        return np.where(zero, 0, x), np.where(inside, volumes, -math.inf)


def integrals(
    logs: LogDensity, data: Float64Array, drawn: Float64Array | None, rng: np.random.Generator
) -> Iterator[Integral]:
    """The integral over each usual support that holds the data and that the density accepts.

    A formula often goes on beyond its support, as an angle's does, so several are tried.
    Features whose data are whole numbers are summed over. `drawn`, from the density, speeds the search.
    """
    near, d = data if drawn is None else drawn, data.shape[1]
    whole = (data == data.round()).all(axis=0) & (near == near.round()).all(axis=0)
    ranges = np.array([_whole_range(logs, data, i) if whole[i] else SUPPORTS[0] for i in range(d)]).T
    tried = set()
    for low, high in SUPPORTS:
        fits = (data.min(axis=0) >= low) & (data.max(axis=0) <= high) & (~whole | (high == math.inf))
        bounds = np.where(fits, [np.maximum(ranges[0], low), np.minimum(ranges[1], high)], ranges)
        if bounds.tobytes() not in tried and (fits.any() or low == -math.inf):
            tried.add(bounds.tobytes())
            try:
                space = _Space(bounds[0], bounds[1], whole)
                yield _integral(logs, space if drawn is None else space.with_slabs(drawn, rng), near, rng)
            except REFUSALS:
                continue


def _whole_range(logs: LogDensity, data: Float64Array, feature: int) -> tuple[float, float]:
    """How far past the data the density takes this feature, as a table of symbols does not for long."""

    def limit(start: float, step: int) -> float:
        point = data[:1].copy()
        for distance in range(1, 66 if step > 0 else int(np.clip(start, 0, 64)) + 2):
            point[0, feature] = start + step * distance
            try:
                logs(point)
            except REFUSALS:
                return point[0, feature] - step
        return step * math.inf

    return limit(data[:, feature].min(), -1), limit(data[:, feature].max(), 1)


def _integral(logs: LogDensity, space: _Space, near: Float64Array, rng: np.random.Generator) -> Integral:
    z = space.unbounded(near, rng)
    z = np.clip(z, *np.quantile(z, [0.01, 0.99], axis=0))
    weights = np.full(len(z), 1 / len(z))
    for _ in range(ROUNDS):
        z, _, ratios = _weighed(logs, space, z, weights, TRIAL_DRAWS, rng)
        power = 1.0  # below 1 while few points carry the weight, so that the search moves without collapsing
        while (weights := softmax(power * ratios)) @ weights > 20 / TRIAL_DRAWS and power > 1e-12:
            power /= 2
        if power == 1:
            break
    _, points, ratios = _weighed(logs, space, z, weights, DRAWS, rng)
    total, weights = math.exp(min(logsumexp(ratios) - math.log(DRAWS), 700)), softmax(ratios)
    squares = float(weights @ weights)
    return Integral(total, total * math.sqrt(max(squares - 1 / DRAWS, 0)), 1 / squares, points, weights)


def _weighed(
    logs: LogDensity, space: _Space, z: Float64Array, weights: Float64Array, n: int, rng: np.random.Generator
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """n draws from a proposal fitted to the weighted `z`, their points, and the logs of their weights."""
    d, errors = z.shape[1], z - (mean := weights @ z)
    covariance = (errors.T * weights) @ errors
    root = np.linalg.cholesky(covariance + np.diag(1e-9 * covariance.diagonal() + 0.05 * space.whole))
    steps = (
        rng.standard_normal((n, d)) * rng.choice(SCALES, (n, 1)) / np.sqrt(rng.chisquare(DOFS, (n, 1)) / DOFS)
    )
    radii = (steps**2).sum(axis=1, keepdims=True) / SCALES**2
    proposal = logsumexp(
        -(DOFS + d) / 2 * np.log1p(radii / DOFS) - d * np.log(SCALES), axis=1, b=1 / len(SCALES)
    )
    proposal += gammaln((DOFS + d) / 2) - gammaln(DOFS / 2) - d / 2 * math.log(DOFS * math.pi)
    points, ratios = space.points(z := mean + steps @ root.T)
    inside = ratios > -math.inf
    ratios[inside] += logs(points[inside])
    if not ratios.max() > -math.inf:
        raise ValueError("The density is 0 wherever it was tried.")
    return z, points, ratios - proposal + np.log(root.diagonal()).sum()
