"""Stock StudentTs, whose features are independent.

A Student's t is a Gaussian whose precision is drawn anew for each value, so its M-step is a Gaussian's with
each value weighted by that precision's posterior mean. pomegranate's own update can lower the likelihood.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pomegranate.distributions import StudentT
from scipy.special import betaln

from thmm_ext.emissions import tails
from thmm_ext.emissions.families.normal.diagonal import DiagonalNormals, Moments
from thmm_ext.emissions.family import Family
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.in_torch import InTorch
from thmm_ext.emissions.window import Window
from thmm_ext.inference.batch import FLOAT64, Float64Array, FloatArray
from thmm_ext.parameters.record import Parameters
from thmm_ext.parameters.update import Rule

BLOCK = 1 << 15  # numbers in one array: enough to outweigh a call's fixed cost, few enough for the cache


class StudentTs(InTorch, DiagonalNormals):
    DISTRIBUTIONS = (StudentT,)
    PARAMETERS = DiagonalNormals.PARAMETERS | {"dofs": None}
    DRAWS_COLUMNS = False
    derivatives: Any = None
    dofs: Float64Array  # (columns, 1)

    def shape(self, name: str, parameters: Parameters) -> tuple[int, ...]:
        return (1,) if name == "dofs" else (self.d,)

    def check(self) -> None:
        DiagonalNormals.check(self)
        self.require((self.dofs > 0) & (self.dofs < np.inf), "a finite number of dofs above 0")

    def holds_in_float32(self, largest: float) -> bool:
        return False

    def _blocks(self, n_frames: int) -> list[slice]:
        """Runs of columns that are worked on together."""
        size = max(BLOCK // max(n_frames * self.d, 1), 1)
        return [slice(first, first + size) for first in range(0, self.n_columns, size)]

    def log_density(self, window: Window, **parameters: Any) -> torch.Tensor:
        (X, seen), columns = self.filled(window), []
        for block in self._blocks(len(X)):
            means, covs, dofs = (value[block, :, None] for value in parameters.values())
            errors = (X.T - means) * ((dofs * covs).rsqrt() * (1 if seen is None else seen.T))
            factors = torch.addcmul(X.new_ones(()), errors, errors)  # (columns, features, frames)
            logs = factors.prod(dim=1).log()  # one log a frame, unless the product overflows
            logs = logs if logs.sum().isfinite() else factors.log().sum(dim=1)
            constants = ((dofs + 1) / 2).lgamma() - (dofs / 2).lgamma() - (math.pi * dofs * covs).log() / 2
            constant = constants.sum(dim=1) if seen is None else constants[:, :, 0] @ seen.T
            columns.append(constant - (dofs[:, 0] + 1) / 2 * logs)
        return torch.cat(columns).T

    def cdf(self, x: Float64Array) -> tails.Tails:
        dofs, t = self.dofs, (x - self.means) / np.sqrt(self.covs)
        density = -(dofs + 1) * np.log(np.hypot(1, t / np.sqrt(dofs))) - betaln(dofs / 2, 0.5)
        below, above = tails.log_student_below(dofs, t), tails.log_student_below(dofs, -t)
        return tails.Tails(below, above, density - np.log(dofs * self.covs) / 2)

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return self.means[column] + np.sqrt(self.covs[column]) * rng.standard_t(
            self.dofs[column], (n, self.d)
        )

    def linear_forms(self, known: int) -> list[Any]:
        return [None] * self.n_columns

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Moments:
        X, added = np.array(frames.values.T, FLOAT64, order="C"), np.empty((self.n_columns, self.d, 4))
        seen = ~np.isnan(X)
        X[~seen] = 0
        by_column = np.array(weights[:, : self.n_columns].T, order="C")
        for k in self._blocks(len(frames)):
            offsets, counts, dofs = (
                X - self.means[k, :, None],
                seen * by_column[k, None],
                self.dofs[k, :, None],
            )
            trust = counts * (dofs + 1) / (dofs + offsets**2 / self.covs[k, :, None])
            parts = trust, trust * offsets, trust * offsets**2, counts
            added[k] = np.stack([part.sum(axis=2) for part in parts], axis=2)
        return Moments(self.means, added if sums is None else added + sums.sums)

    def statistics(self, sums: Moments, dtype: np.dtype) -> Moments:
        return sums

    def revised(self, observed: Sequence[Any], rule: Rule, past: Any = None) -> Moments:
        return Family.revised(self, observed, rule)
