"""Stock Poissons."""

from typing import Any

import numpy as np
import torch
from pomegranate.distributions import Poisson

from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.in_torch import LEAST, ExponentialFamily
from thmm_ext.inference.batch import Float64Array, FloatArray
from thmm_ext.parameters.domains import POSITIVE
from thmm_ext.parameters.record import Node
from thmm_ext.parameters.update import Update


class Poissons(ExponentialFamily):
    DISTRIBUTIONS = (Poisson,)
    PARAMETERS = {"lambdas": POSITIVE}
    lambdas: Float64Array

    @classmethod
    def guess(cls, node: Node, frames: Frames) -> dict[str, Any]:
        return {"lambdas": np.maximum(frames.moments()[0], LEAST)}

    def natural(self, **parameters: Any) -> list[torch.Tensor]:
        return [-parameters["lambdas"], self.log(parameters["lambdas"])]

    def base(self, X: torch.Tensor) -> torch.Tensor:
        return -torch.lgamma(X + 1)

    def moments(self) -> tuple[Float64Array, Float64Array]:
        return self.lambdas, self.lambdas

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return rng.poisson(self.lambdas[column], (n, self.d))

    def estimate(self, statistics: Float64Array, update: Update) -> None:
        (_, mean), fed = self.averages("lambdas", statistics)
        self.assign(update, "lambdas", self.blend("lambdas", np.maximum(mean, LEAST), fed))
