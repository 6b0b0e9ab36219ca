"""Stock Normals. Those with a full covariance over several features are evaluated here."""

from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np
import torch
from pomegranate.distributions import Normal

from thmm_ext.emissions.families.normal.diagonal import DiagonalNormals
from thmm_ext.emissions.families.normal.regression import Regressions, full_log_density
from thmm_ext.emissions.families.normal.scatter import Scatter
from thmm_ext.emissions.group import Group
from thmm_ext.emissions.window import Window
from thmm_ext.parameters.record import Node, Parameters
from thmm_ext.parameters.update import Update


class Normals(Regressions):
    DISTRIBUTIONS: ClassVar[tuple[type, ...]] = (Normal,)

    @classmethod
    def group_of(cls, node: Node, parameters: Parameters) -> tuple[type[Group], Hashable]:
        full = node.settings["covariance_type"] == "full" and parameters.features_of(node) != 1
        return Normals if full else DiagonalNormals, None

    def shape(self, name: str, parameters: Parameters) -> tuple[int, ...]:
        return (self.d, self.d) if name == "covs" else (self.d,)

    def load(self, parameters: Parameters) -> None:
        super().load(parameters)
        self.regress(np.empty((*self.means.shape, 0)), self.means, self.covs)

    def log_density(self, window: Window, **parameters: Any) -> torch.Tensor:
        pairs = zip(parameters["means"], parameters["covs"], strict=True)
        return torch.stack([full_log_density(window.values, *pair) for pair in pairs], dim=1)

    def estimate(self, statistics: Scatter, update: Update) -> None:
        _, means, covs = self.maximized(statistics, update, "means")
        self.assign(update, "means", self.blend("means", means))
        self.assign(update, "covs", self.blend("covs", covs))
