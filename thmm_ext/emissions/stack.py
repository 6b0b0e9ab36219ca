"""A list of Gaussians held as two arrays."""

from typing import Any

import numpy as np
import torch
from pomegranate.distributions import Normal


def parameter(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)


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
        return self.means is not None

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


def members(modules: torch.nn.ModuleList) -> list[Any]:
    """The distributions in a list, a stack counting as one for as long as it is stacked."""
    return [modules] if isinstance(modules, NormalStack) and modules.stacked else list(modules)


def size_of(member: Any) -> int:
    return len(member) if isinstance(member, NormalStack) else 1
