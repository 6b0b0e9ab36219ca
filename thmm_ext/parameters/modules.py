"""Walking, copying and comparing the torch modules that users hold."""

import copy
import zlib
from collections.abc import Collection, Iterator, Sequence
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
def copy_tensors(module: Module, memo: dict[int, Any]) -> None:
    """Put copies of a module's tensors in `deepcopy`'s memo. torch's own copy drops `parameter.frozen`, refuses
    a tensor that has a graph, and takes twenty times as long."""
    for part in walk(module):
        for tensor in tensors_of(part).values():
            if id(tensor) not in memo and (type(tensor) is Parameter or tensor.grad_fn or not tensor.ndim):
                twin = tensor.detach().clone()
                twin = Parameter(twin, False) if type(tensor) is Parameter else twin
                memo[id(tensor)] = twin.requires_grad_(tensor.requires_grad and tensor.is_leaf)
                vars(twin).update(vars(tensor))


@torch.inference_mode(False)
def copied(modules: Any) -> Any:
    """A deep copy of a module, or of a tuple of them."""
    memo: dict[int, Any] = {}
    for module in modules if isinstance(modules, tuple) else [modules]:
        copy_tensors(module, memo)
    return copy.deepcopy(modules, memo)


def adopt(modules: Sequence[Module], twins: Sequence[Module], apart: Collection[int]) -> None:
    """Give each module its twin's state in place, so that ties and the caller's references hold.

    Parts whose ids are in `apart` stay as they are.
    """
    memo: dict[int, Any] = {}
    pairs = []

    def pair(module: Module, twin: Module) -> None:
        memo[id(twin)] = module
        if id(module) in apart:
            return
        pairs.append((module, twin))
        own, inner = tensors_of(module), parts(module)
        for name, theirs in tensors_of(twin).items():
            ours = own.get(name)
            if ours is not None and ours.is_leaf and (isinstance(ours, Parameter) or ours.requires_grad):
                ours.data, memo[id(theirs)] = theirs.detach().clone().to(ours.device), ours
        for name, part in parts(twin).items():
            if type(inner.get(name)) is type(part):
                pair(inner[name], part)

    for module, twin in zip(modules, twins, strict=True):
        pair(module, twin)
    for twin in twins:
        copy_tensors(twin, memo)
    for module, state in [(module, copy.deepcopy(vars(twin), memo)) for module, twin in pairs]:
        vars(module).clear()
        vars(module).update(state)


def checksum(module: Module) -> int:
    """Of the numbers that a module holds under public names, and of their frozen flags."""
    total = 0
    for part in walk(module):
        for name, value in sorted((vars(part) | tensors_of(part)).items()):
            if name.startswith("_") or name in ("training", "d"):
                continue
            if isinstance(value, torch.Tensor):
                total += bool(getattr(value, "frozen", False))
                value = value.detach().to_dense().double().cpu().numpy()
            if isinstance(value, int | float | np.number | np.ndarray) and np.asarray(value).dtype != object:
                total = zlib.crc32(np.asarray(value).tobytes(), total)
    return total
