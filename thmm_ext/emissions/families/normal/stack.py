"""A list of Gaussians held as two arrays. Everywhere else it is a node whose `size` is above 1."""

from typing import Any

import numpy as np
import torch
from pomegranate.distributions import Normal

from thmm_ext.emissions.families.normal.full import Normals
from thmm_ext.emissions.frames import Frames
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Node, Parameters, Scope


class NormalStack(torch.nn.ModuleList):
    """Stock `Normal`s that come into being when one is first asked for.

    Building a module for each Gaussian takes longer than training it. Until anything looks inside the list,
    `means` and `covs` hold the parameters; from then on it is an ordinary ModuleList.
    """

    means: np.ndarray | None  # (size, features)
    covs: np.ndarray | None  # (size, features) or (size, features, features)

    def __init__(self, size: int, covariance_type: str) -> None:
        super().__init__()
        del self.__dict__["_modules"]
        self.__dict__.update(size=size, covariance_type=covariance_type, means=None, covs=None, frozen=False)

    @property
    def stacked(self) -> bool:
        return "_modules" not in self.__dict__

    @property
    def _initialized(self) -> bool:
        return self.means is not None and self.covs is not None

    @property
    def d(self) -> int | None:
        return None if self.means is None else self.means.shape[1]

    def __len__(self) -> int:
        return self.__dict__["size"] if self.stacked else super().__len__()

    def __getitem__(self, index: Any) -> Any:
        return (
            torch.nn.ModuleList(list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)
        )

    def __getattr__(self, name: str) -> Any:
        if name == "_modules" and "size" in self.__dict__:
            modules = self.__dict__.setdefault(name, {str(k): self._normal(k) for k in range(len(self))})
            self.__dict__.update(means=None, covs=None)
            return modules
        if name.isdigit():
            self._modules  # noqa: B018
        if self.stacked:
            raise AttributeError(name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.isdigit():
            self._modules  # noqa: B018
        super().__setattr__(name, value)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Moving to the CPU or to float64 changes nothing, and so leaves the stack stacked."""
        probe = torch.empty(0, dtype=torch.float64)
        return self if self.stacked and fn(probe) is probe else super()._apply(fn, recurse)

    def _normal(self, k: int) -> Normal:
        given = () if self.means is None or self.covs is None else (self.means[k], self.covs[k])
        return Normal(*given, covariance_type=self.covariance_type, frozen=self.frozen).double()


class Stacks(Normals):
    DISTRIBUTIONS = (NormalStack,)

    @classmethod
    def node(cls, module: Any, reader: Reader, scope: Scope) -> Node:
        settings = cls.CONSTANTS | {"covariance_type": reader.get(module, "covariance_type")}
        slots = {
            name: reader.slot(module, name, scope, domain, inertia=float(module.frozen), plain=True)
            for name, domain in cls.domains(settings).items()
        }
        return Node(cls, scope, slots, settings, size=len(module))

    @classmethod
    def placeholders(cls, node: Node, frames: Frames, parameters: Parameters) -> dict[int, Any]:
        one = super().placeholders(node, frames, parameters)
        return {slot: np.repeat(value[None], node.size, axis=0) for slot, value in one.items()}
