"""The von Mises distribution of angles."""

import math
from typing import Any

import numpy as np
import torch
from scipy.special import i0e, i1e

from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.in_torch import LEAST, ExponentialFamily
from thmm_ext.emissions.roots import uphill_root
from thmm_ext.emissions.served import FrameDistribution
from thmm_ext.emissions.tails import Tails
from thmm_ext.inference.batch import FLOAT64, Float64Array, FloatArray
from thmm_ext.parameters.domains import POSITIVE, REAL
from thmm_ext.parameters.record import Node
from thmm_ext.parameters.update import Update

TURN = 2 * math.pi
MOST_CONCENTRATED = 1e8  # a deviation of 1e-4 radians, below which sums of cosines keep too few digits
NODES, WEIGHTS = np.polynomial.legendre.leggauss(28)
DEPTH = 36.0  # nats below its peak at which an integrand is cut off


class VonMises(FrameDistribution):
    """Independent angles, in any range of radians: p(x) = exp(κ cos(x - μ)) / (2π I0(κ)).

    Parameters
    ----------
    means : (d,) mean directions μ. Those that are learned lie from -π to π, as samples do.
    concentrations : (d,) κ, at least 0. With 0, all directions are equally likely.
    """

    def __init__(
        self,
        means: Any = None,
        concentrations: Any = None,
        inertia: float = 0.0,
        frozen: bool = False,
        check_data: bool = True,
    ) -> None:
        super().__init__({"means": means, "concentrations": concentrations}, inertia, frozen, check_data)


def wrapped(angles: Float64Array) -> Float64Array:
    """The same directions, from -π to π."""
    return angles - TURN * np.round(angles / TURN)


class Angles(ExponentialFamily):
    DISTRIBUTIONS = (VonMises,)
    PARAMETERS = {"means": REAL, "concentrations": POSITIVE}
    CONSTANTS = {"narrows": True, "traits": True}
    means: Float64Array
    concentrations: Float64Array

    @staticmethod
    def outside(values: FloatArray) -> Any:
        return False

    @classmethod
    def traits(cls, node: Node, values: FloatArray) -> FloatArray:
        return np.hstack([np.cos(values), np.sin(values)])

    @classmethod
    def guess(cls, node: Node, frames: Frames) -> dict[str, Any]:
        means = np.angle(np.nansum(np.exp(1j * frames.as_type(FLOAT64)), axis=0))
        return {"means": means, "concentrations": np.ones_like(means)}

    def sufficient(self, X: torch.Tensor) -> list[torch.Tensor]:
        return [torch.ones_like(X), X.cos(), X.sin()]

    def natural(self, **parameters: Any) -> list[torch.Tensor]:
        means, kappas = parameters.values()
        return [
            -kappas - (TURN * torch.special.i0e(kappas)).log(),
            kappas * means.cos(),
            kappas * means.sin(),
        ]

    def moments(self) -> tuple[Float64Array, Float64Array]:
        """Of the angle from -π to π: what lies beyond the nearer end comes back a whole turn away."""
        means, kappas = wrapped(self.means), self.concentrations
        room = math.pi - np.abs(means)
        beyond, pull = (np.exp(_log_integral(room, math.pi, kappas, power)) for power in (0, 1))
        squares = 2 * np.exp(_log_integral(0.0, math.pi, kappas, 2))
        variances = squares - 2 * TURN * pull + TURN**2 * beyond * (1 - beyond)
        return means - np.sign(means) * TURN * beyond, variances

    def tails(self, frames: Frames, joint: bool) -> Float64Array:
        # Residuals are of observed angles, in any turn. The search for a quantile needs a function that only rises.
        return super().tails(
            Frames(wrapped(frames.as_type(FLOAT64)), frames.gaps) if joint else frames, joint
        )

    def cdf(self, x: Float64Array) -> Tails:
        means, kappas = wrapped(self.means), self.concentrations
        offsets = np.clip(x, -math.pi, math.pi) - means
        below, above = _log_arc(-math.pi - means, offsets, kappas), _log_arc(offsets, math.pi - means, kappas)
        return Tails(below, above, kappas * (np.cos(offsets) - 1) - np.log(TURN * i0e(kappas)))

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return wrapped(self.means[column] + rng.vonmises(0.0, self.concentrations[column], (n, self.d)))

    def estimate(self, statistics: Float64Array, update: Update) -> None:
        count, resultant = statistics[..., 0], statistics[..., 1] + 1j * statistics[..., 2]
        best = np.angle(self.pooled("means", resultant * np.maximum(self.concentrations, LEAST)))
        nearest = self.means + wrapped(best - self.means)  # so that inertia takes the short way round
        means = wrapped(self.blend("means", nearest, self.averages("means", statistics)[1]))
        along = (resultant * np.exp(-1j * means)).real
        (_, length), fed = self.averages("concentrations", np.stack([count, along], axis=2))
        kappas = uphill_root(
            lambda k: length - i1e(k) / i0e(k),
            np.maximum(self.concentrations, LEAST),
            LEAST,
            MOST_CONCENTRATED,
        )
        self.assign(update, "means", means)
        self.assign(update, "concentrations", self.blend("concentrations", kappas, fed))


VonMises.family = Angles


def _log_arc(start: Float64Array, stop: Float64Array, kappas: Float64Array) -> Float64Array:
    """The log probability between two offsets from the mean, each within a turn of it."""
    start, stop, kappas = np.broadcast_arrays(start, stop, kappas)
    total = np.full(start.shape, -np.inf)
    for first in math.pi * np.arange(-2, 2):  # on each half turn the density only rises or only falls
        ends = np.abs(wrapped(np.clip([start, stop], first, first + math.pi)))
        near, far = ends.min(axis=0), ends.max(axis=0)
        own = far > near
        total[own] = np.logaddexp(total[own], _log_integral(near[own], far[own], kappas[own]))
    return total


@np.errstate(divide="ignore")
def _log_integral(near: Any, far: Any, kappas: Float64Array, power: int = 0) -> Float64Array:
    """Of t**power times the density at an offset t, for 0 <= near <= t <= far <= π, by Gauss-Legendre."""
    peak = np.sin(near / 2) ** 2
    cut = 2 * np.arcsin(np.sqrt(np.minimum(peak + DEPTH / (2 * kappas), 1)))
    half, total = np.maximum(np.minimum(far, cut) - near, 0) / 2, 0.0
    for node, weight in zip(NODES, WEIGHTS, strict=True):
        t = near + half * (node + 1)
        total += weight * t**power * np.exp(2 * kappas * (peak - np.sin(t / 2) ** 2))
    return np.log(total * half / (TURN * i0e(kappas))) - 2 * kappas * peak
