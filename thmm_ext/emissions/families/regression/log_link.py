"""Poisson and gamma regressions, whose linear predictor is the log of the mean."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import digamma

from thmm_ext.emissions.families.gamma import Gammas, gamma_tails, solve_shapes
from thmm_ext.emissions.families.poisson import Poissons, poisson_tails
from thmm_ext.emissions.families.regression.generalized import Expansion, GeneralizedRegressions, share_for
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.in_torch import LEAST
from thmm_ext.emissions.tails import Tails
from thmm_ext.inference.batch import Float64Array, FloatArray
from thmm_ext.inference.updates import STARVED
from thmm_ext.parameters.domains import POSITIVE
from thmm_ext.parameters.record import Node, Parameters
from thmm_ext.parameters.update import Update

FARTHEST = 500.0  # the exponential of more is a density of 0 anyway, and would overflow in a sum


def _exp(logs: Float64Array) -> Float64Array:
    return np.exp(np.minimum(logs, FARTHEST))


class PoissonRegressions(GeneralizedRegressions):
    DISCRETE, SUPPORT, outside = True, Poissons.SUPPORT, staticmethod(Poissons.outside)

    @classmethod
    def link(cls, node: Node, frames: Frames, parameters: Parameters) -> Float64Array:
        return np.log(np.maximum(frames.moments()[0], LEAST))

    def log_mass(self, x: torch.Tensor, predictors: torch.Tensor, **parameters: Any) -> torch.Tensor:
        logs = predictors[..., 0]
        return x * logs - logs.clamp(max=FARTHEST).exp() - torch.lgamma(x + 1)

    def expanded(self, x: Float64Array, predictors: Float64Array) -> tuple[Any, Any, Any]:
        means = _exp(predictors)
        return x[..., None] - means, means[..., None], 0.0

    def safe_share(self, sums: Expansion, change: Float64Array) -> Float64Array:
        return share_for(sums.largest(change)[..., 0])

    def distribution(self, x: Float64Array, predictors: Float64Array) -> Tails:
        return poisson_tails(x, _exp(predictors[..., 0]))

    def moments(self, predictors: Float64Array) -> tuple[Float64Array, Float64Array]:
        return (means := _exp(predictors[..., 0])), means

    def random(self, column: int, predictors: Float64Array, rng: np.random.Generator) -> FloatArray:
        if (largest := predictors.max(initial=0)) > 43:
            raise ValueError(
                f"These inputs give {self.names[column]} a mean of exp({largest:.3g}), too large to draw."
            )
        return rng.poisson(np.exp(predictors[..., 0]))


class GammaRegressions(GeneralizedRegressions):
    """As for a stock Gamma, the density at exactly 0 is taken as 0."""

    PARAMETERS = GeneralizedRegressions.PARAMETERS | {"shapes": POSITIVE}
    CONSTANTS = {"narrows": True}
    SUPPORT, outside = Gammas.SUPPORT, staticmethod(Gammas.outside)
    shapes: Float64Array

    @classmethod
    def link(cls, node: Node, frames: Frames, parameters: Parameters) -> Float64Array:
        return np.log(np.where((mean := frames.moments()[0]) > 0, mean, LEAST))

    @classmethod
    def placeholders(cls, node: Node, frames: Frames, parameters: Parameters) -> dict[int, Any]:
        shapes = np.ones(frames.values.shape[1])
        return super().placeholders(node, frames, parameters) | {node.slots["shapes"]: shapes}

    def check(self) -> None:
        super().check()
        self.require(self.shapes > 0, "shapes above 0")

    def log_mass(self, x: torch.Tensor, predictors: torch.Tensor, **parameters: Any) -> torch.Tensor:
        shapes, logs = parameters["shapes"], x.masked_fill(x == 0, 1).log()
        ratios = logs - predictors[..., 0]
        kernel = shapes * (ratios - ratios.clamp(max=FARTHEST).expm1())
        constant = shapes * (shapes.log() - 1) - shapes.lgamma()
        return (kernel + constant - logs).masked_fill(x == 0, -math.inf)

    def expanded(self, x: Float64Array, predictors: Float64Array) -> tuple[Any, Any, Any]:
        logs = np.log(np.where(x > 0, x, 1))[..., None]
        ratios = np.minimum(logs - predictors, FARTHEST) * (x > 0)[..., None]
        return (excess := np.expm1(ratios)), excess[..., None] + 1, (excess - ratios)[..., 0]

    def safe_share(self, sums: Expansion, change: Float64Array) -> Float64Array:
        return share_for(sums.largest(-change)[..., 0])

    def distribution(self, x: Float64Array, predictors: Float64Array) -> Tails:
        return gamma_tails(x, self.shapes, self.shapes * _exp(-predictors[..., 0]))

    def moments(self, predictors: Float64Array) -> tuple[Float64Array, Float64Array]:
        return (means := _exp(predictors[..., 0])), means**2 / self.shapes

    def random(self, column: int, predictors: Float64Array, rng: np.random.Generator) -> FloatArray:
        return rng.gamma(self.shapes[column], _exp(predictors[..., 0]) / self.shapes[column])

    def expected_deviance(self) -> Float64Array:
        return np.log(self.shapes) - digamma(self.shapes)

    def derivatives(self, statistics: Expansion) -> dict[str, Float64Array]:
        scaled = replace(statistics, gradient=statistics.gradient * self.shapes[:, :, None, None])
        shapes = statistics.counts * self.expected_deviance() - statistics.deviance
        return super().derivatives(scaled) | {"shapes": shapes}

    def estimate(self, statistics: Expansion, update: Update) -> None:
        counts, deviance = (self.pooled("shapes", each) for each in (statistics.counts, statistics.deviance))
        fed = counts > STARVED * statistics.counts.sum(axis=0)
        target = -np.maximum(deviance / np.where(fed, counts, 1), 1e-8)  # a perfect fit has no finite shape
        shapes = self.blend("shapes", solve_shapes(target, np.ones(target.shape, bool)), fed)
        self.assign(update, "shapes", shapes)
        self.climb(statistics, update, shapes)
