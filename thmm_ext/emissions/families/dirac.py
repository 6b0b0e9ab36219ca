"""Stock DiracDeltas: all the mass at 0, with nothing to estimate."""

import math
from typing import Any

import numpy as np
import torch
from pomegranate.distributions import DiracDelta

from thmm_ext.emissions import tails
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.in_torch import InTorch
from thmm_ext.emissions.window import Window, log
from thmm_ext.inference.batch import Float64Array, FloatArray
from thmm_ext.parameters.record import Node
from thmm_ext.parameters.update import Update


class DiracDeltas(InTorch):
    DISTRIBUTIONS = (DiracDelta,)
    PARAMETERS = {"alphas": None}
    CONSTANTS = {"mass_at_zero": True}
    DISCRETE = True
    alphas: Float64Array

    @classmethod
    def guess(cls, node: Node, frames: Frames) -> dict[str, Any]:
        return {"alphas": np.ones(frames.values.shape[1])}

    def check(self) -> None:
        self.require(
            self.alphas == 1, "alphas of 1 to be a distribution. Weigh it by a mixture's priors instead"
        )

    def log_density(self, window: Window, **parameters: Any) -> torch.Tensor:
        X = window.values
        logs = torch.where(X[:, None] == 0, log(parameters["alphas"]), -math.inf)
        return logs.masked_fill(X.isnan()[:, None], 0).sum(dim=2)

    def cdf(self, x: Float64Array) -> tails.Tails:
        at = np.log(1.0 * (x == 0))
        return tails.Tails(np.log(1.0 * (x > 0)), np.log(1.0 * (x < 0)), at + np.log(self.alphas), at)

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return np.zeros((n, self.d))

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> float:
        return 0.0

    def collect(self, statistics: Any, update: Update) -> None:
        """There is nothing to estimate."""
