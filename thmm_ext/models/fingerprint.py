"""A quick check that a model is as it was when something was derived from it."""

from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from torch.nn.utils.parametrize import ParametrizationList

from thmm_ext.emissions import stock
from thmm_ext.emissions.stack import NormalStack


class Fingerprint:
    """Users edit parameters in place, through `.data` or NumPy, or replace them or whole distributions.
    Version counters miss some of those, so this compares the objects, their addresses and their bytes."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._holders: list[Any] = []
        self._tensors: list[torch.Tensor] = []
        self._stacks: list[dict[str, Any]] = []
        self._views: list[Any] = []
        self._usable = True
        self._foreign: list[torch.nn.Module] = []
        self._elsewhere: list[torch.Tensor] = []
        for module in {id(module): module for module in stock.walk(root)}.values():
            if isinstance(module, NormalStack) and module.stacked:
                self._stacks.append(module.__dict__)
                self._views += [module.means, module.covs]
                continue
            self._holders += [module._modules.values(), module._parameters.values()]
            if isinstance(unregistered := module.__dict__.get("distributions"), list):
                self._holders.append(unregistered)
            if stock.is_stock(module) or type(module).__module__.startswith("thmm_ext."):
                self._watch(stock.own_parameters(module).values())
            elif not isinstance(module, torch.nn.ModuleList) or module._parameters:
                self._foreign.append(module)
                self._usable &= not isinstance(module, ParametrizationList)  # its values are made on demand
        self._objects, self._addresses, self._bytes = self._read()

    def _watch(self, tensors: Any) -> None:
        for tensor in tensors:
            self._usable &= tensor.is_cpu
            if tensor.is_cpu:
                self._tensors.append(tensor)
                self._views.append(stock.values(tensor))
            else:
                self._elsewhere.append(tensor)

    def _read(self) -> tuple[list[Any], list[int], list[bytes]]:
        objects = list(chain.from_iterable(self._holders))
        objects += [stack[name] for stack in self._stacks for name in ("means", "covs")]
        addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        return objects, addresses, list(map(np.ndarray.tobytes, self._views))

    def holds(self) -> bool:
        objects, addresses, content = self._read()
        same = len(objects) == len(self._objects) and all(map(is_, objects, self._objects))
        return same and self._usable and addresses == self._addresses and content == self._bytes

    def wants_gradient(self) -> bool:
        """Whether any tensor in the model requires a gradient."""
        for tensor in self._tensors + self._elsewhere:
            if tensor.requires_grad:
                return True
        for module in self._foreign:
            if stock.is_optimized(module) or any(t.requires_grad for t in stock.loose_tensors(module)):
                return True
        return False
