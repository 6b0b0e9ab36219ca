"""Walking and copying the torch modules that users hold."""

import copy
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.nn import Module, Parameter


def parts(module: Module) -> dict[str, Module]:
    """The modules directly inside one. IndependentComponents does not register its own, and a list that is
    held as arrays has none."""
    own = vars(module)
    if isinstance(unregistered := own.get("distributions"), list | tuple):
        return {f"distributions.{k}": part for k, part in enumerate(unregistered)}
    return {name: part for name, part in own.get("_modules", {}).items() if part is not None}


def walk(module: Module) -> Iterator[Module]:
    yield module
    for part in parts(module).values():
        yield from walk(part)


def members(modules: Any) -> list[Any]:
    """The distributions in a list. One that is held as arrays is its own only member."""
    return [modules] if isinstance(modules, Module) and "_modules" not in vars(modules) else list(modules)


def tensors_of(module: Module) -> dict[str, torch.Tensor]:
    """A module's own parameters, buffers and plain tensors."""
    held = module._parameters | module._buffers | vars(module)
    return {name: value for name, value in held.items() if isinstance(value, torch.Tensor)}


def as_parameter(array: Any, device: Any = "cpu") -> Parameter:
    return Parameter(torch.from_numpy(np.array(array, np.float64)).to(device), requires_grad=False)


def inertia_of(module: Any) -> float:
    """How much of a distribution's old parameters an update keeps: 1 if it is frozen."""
    return 1.0 if getattr(module, "frozen", False) else float(getattr(module, "inertia", 0.0))


@torch.inference_mode(False)
def prepare_copy(module: Module, memo: dict[int, Any]) -> None:
    """Put in `deepcopy`'s memo what it would copy wrongly. torch's own copy of a tensor drops `parameter.frozen`,
    refuses one that has a graph, and takes twenty times as long."""
    inside = list(walk(module))
    for part in inside:
        for tensor in tensors_of(part).values():
            if id(tensor) not in memo and (type(tensor) is Parameter or tensor.grad_fn or not tensor.ndim):
                twin = tensor.detach().clone()
                twin = Parameter(twin, False) if type(tensor) is Parameter else twin
                memo[id(tensor)] = twin.requires_grad_(tensor.requires_grad and tensor.is_leaf)
                vars(twin).update(vars(tensor))
    functions = [f for part in inside for f in _functions(vars(part).values()) if id(f) not in memo]
    if functions:
        _rebind(
            functions,
            {id(x) for part in inside for x in (part, *part._parameters.values()) if x is not None},
            memo,
        )


def _functions(values: Iterable[Any]) -> Iterator[FunctionType]:
    for value in values:
        if type(value) is FunctionType:
            yield value
        elif isinstance(value, dict | list | tuple) and value:
            held = value.values() if isinstance(value, dict) else value
            yield from (f for f in held if type(f) is FunctionType)


def _rebind(functions: list[FunctionType], own: set[int], memo: dict[int, Any]) -> None:
    """`deepcopy` shares functions, so that in a copy a lambda over `self` would read the original."""
    pending = []
    for old in functions:
        cells = [CellType() if id(cell.cell_contents) in own else cell for cell in old.__closure__ or ()]
        emptied = [pair for pair in zip(cells, old.__closure__ or (), strict=True) if pair[0] is not pair[1]]
        if emptied or not own.isdisjoint(map(id, old.__defaults__ or ())):
            new = memo[id(old)] = FunctionType(old.__code__, old.__globals__, None, None, tuple(cells))
            new.__kwdefaults__ = old.__kwdefaults__
            pending.append((new, old, emptied))
    for new, old, emptied in pending:
        for cell, original in emptied:
            cell.cell_contents = copy.deepcopy(original.cell_contents, memo)
        if old.__defaults__:
            new.__defaults__ = tuple(copy.deepcopy(x, memo) if id(x) in own else x for x in old.__defaults__)


@torch.inference_mode(False)
def copied(modules: Any) -> Any:
    """A deep copy of a module, or of a tuple of modules and whatever else refers to them."""
    memo: dict[int, Any] = {}
    for module in modules if isinstance(modules, tuple) else [modules]:
        if isinstance(module, Module):
            prepare_copy(module, memo)
    return copy.deepcopy(modules, memo)
