"""Stock Uniforms."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pomegranate.distributions import Uniform

from thmm_ext.emissions import tails
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Linear
from thmm_ext.emissions.in_torch import InTorch
from thmm_ext.emissions.window import Window
from thmm_ext.inference.batch import Float64Array, FloatArray
from thmm_ext.parameters.domains import REAL
from thmm_ext.parameters.record import Node
from thmm_ext.parameters.update import Update


@dataclass
class Extent:
    """(columns, features): the least and greatest value among frames that have weight, however little: one that
    lay outside would be impossible."""

    mins: Float64Array
    maxs: Float64Array

    def __add__(self, other: "Extent") -> "Extent":
        return Extent(np.minimum(self.mins, other.mins), np.maximum(self.maxs, other.maxs))

    def __mul__(self, factor: Any) -> "Extent":
        return self


class Uniforms(InTorch):
    DISTRIBUTIONS = (Uniform,)
    PARAMETERS = {"mins": REAL, "maxs": REAL}
    CONSTANTS = {"bounded": True}
    mins: Float64Array
    maxs: Float64Array

    @classmethod
    def guess(cls, node: Node, frames: Frames) -> dict[str, Any]:
        mean, variance = frames.moments()
        return {"mins": mean - 2 * np.sqrt(variance), "maxs": mean + 2 * np.sqrt(variance)}

    def check(self) -> None:
        self.require(
            np.isfinite(self.maxs - self.mins) & (self.mins < self.maxs), "finite mins below its maxs"
        )

    def log_density(self, window: Window, **parameters: Any) -> torch.Tensor:
        X, columns = window.values, []
        for mins, maxs in zip(*parameters.values(), strict=True):
            logs = -((~X.isnan()).double() @ (maxs - mins).log())
            columns.append(logs.masked_fill(((mins > X) | (maxs < X)).any(dim=1), -math.inf))
        return torch.stack(columns, dim=1)

    def cdf(self, x: Float64Array) -> tails.Tails:
        inside, width = np.clip(x, self.mins, self.maxs), self.maxs - self.mins
        return tails.Tails(
            *(np.log(part / width) for part in (inside - self.mins, self.maxs - inside, inside == x))
        )

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return rng.uniform(self.mins[column], self.maxs[column], (n, self.d))

    def linear_forms(self, known: int) -> list[list[Linear] | None]:
        return Linear.independent((self.mins + self.maxs) / 2, (self.maxs - self.mins) ** 2 / 12)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Extent:
        used = [frames.values[own > 0] for own in weights.T[: self.n_columns]]
        mins = np.array([np.fmin.reduce(X, initial=np.inf) for X in used], np.float64)
        added = Extent(mins, np.array([np.fmax.reduce(X, initial=-np.inf) for X in used], np.float64))
        return added if sums is None else sums + added

    def estimate(self, statistics: Extent, update: Update) -> None:
        wide = statistics.maxs > statistics.mins  # a column with one value, or none, keeps its bounds
        for name, how in (("mins", np.minimum), ("maxs", np.maximum)):
            own = np.where(wide, getattr(statistics, name), getattr(self, name))
            self.assign(update, name, self.blend(name, self.pooled(name, own, how)))
