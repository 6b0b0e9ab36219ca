"""The state of an emission that keeps its own: what differs between it and a copy, and how to carry that over."""

import copy
import io
import pickle
import weakref
import zlib
from collections.abc import Collection, Iterable, Sequence
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from thmm_ext.parameters.modules import parts, prepare_copy, walk

Changes: TypeAlias = dict[str, list[Any]]  # by dotted name: [the value], or [] for no such attribute

_TORCHS_OWN = frozenset(vars(Module())) - {"training"}


def attributes_of(module: Module) -> dict[str, Any]:
    own = {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}
    return own | module._parameters | module._buffers | module._modules


class _Contents(pickle.Pickler):
    """Writes what a value holds, whichever objects hold it. Modules in `inside` are compared on their own."""

    inside: Collection[int]

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.detach().to_dense().double().cpu().numpy()
        if isinstance(value, np.ndarray | np.number | float) and np.asarray(value).dtype != object:
            return repr(np.shape(value)), zlib.crc32(np.asarray(value).tobytes())
        if isinstance(value, Module):
            return type(value).__name__, id(value) in self.inside or attributes_of(value)
        if isinstance(value, Optimizer):
            return [sorted(each.items()) for each in (*value.param_groups, *value.state.values())]
        if isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__qualname__, value.__code__.co_names, value.__defaults__, cells
        if isinstance(value, weakref.ref):  # a recurrent layer's, to its own weights
            return "weak"
        return value.__qualname__ if isinstance(value, type) else None


def _digest(value: Any, inside: Collection[int]) -> int | None:
    """None for a value that cannot be looked into."""
    writer = _Contents(written := io.BytesIO(), 4)
    writer.fast, writer.inside = True, inside
    try:
        writer.dump(value)
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError):
        return None
    return zlib.crc32(written.getvalue())


def holder_of(module: Module, dotted: str) -> tuple[Module | None, str]:
    for name, part in parts(module).items():
        if dotted.startswith(f"{name}."):
            return holder_of(part, dotted[len(name) + 1 :])
    return None if "." in dotted else module, dotted


def checksum(module: Module, names: Iterable[str] | None = None) -> int:
    """Of what a module holds under public names, or under those in `names`, and of its own settable properties.

    An optimiser's settings are no part of what an emission has learned, so it is left out of `names`.
    """
    inside, found = set(map(id, walk(module))), list[Any]()
    for dotted in sorted(attributes_of(module) if names is None else names):
        holder, name = holder_of(module, dotted)
        if not name.startswith("_") and name not in ("training", "d", "name"):
            value: Any = None if holder is None else attributes_of(holder).get(name)
            whole = isinstance(value, Module) and id(value) in inside
            if names is None or not isinstance(value, Optimizer):
                found.append(checksum(value) if whole else _digest(value, inside))
    for name, member in vars(type(module)).items():
        if isinstance(member, property) and member.fset and not name.startswith("_"):
            found.append(_digest(getattr(module, name, None), inside))
    return zlib.crc32(repr(found).encode())


def differences(modules: Sequence[Module], twins: Sequence[Module], apart: Collection[int]) -> list[Changes]:
    """For each module, what would give it its twin's state. Parts whose ids are in `apart` are left out.

    The values are copies that refer to the module's own parts and parameters, not to the twin's.
    """
    memo: dict[int, Any] = {}
    inside = {id(part) for module in (*modules, *twins) for part in walk(module)}

    def compare(module: Module, twin: Module, path: str) -> Changes:
        memo[id(twin)] = module
        if id(module) in apart:
            return {}
        own, other, inner = attributes_of(module), attributes_of(twin), parts(module)
        found: Changes = {path + name: [] for name in own.keys() - other.keys()}
        for name, part in parts(twin).items():
            if type(inner.get(name)) is type(part):
                found |= compare(inner[name], part, f"{path}{name}.")
        for name, theirs in other.items():
            ours, digest = own.get(name), _digest(theirs, inside)
            same = name in own and digest is not None and digest == _digest(ours, inside)
            in_place = _is_kept(ours) and isinstance(theirs, torch.Tensor)
            if same or in_place:
                memo[id(theirs)] = ours
            if not same:
                found[path + name] = [theirs.detach() if in_place else theirs]
        return found

    changes = [compare(module, twin, "") for module, twin in zip(modules, twins, strict=True)]
    for module, own in zip(modules, changes, strict=True):
        for dotted, value in own.items():
            if value and isinstance(value[0], Optimizer):
                theirs: Any = value[0]
                holder, name = holder_of(module, dotted)
                ours: Any = getattr(holder, name, None)
                if type(ours) is type(theirs) and _trained_by(theirs, memo) == _trained_by(ours, {}):
                    memo[id(theirs)], value[0] = ours, (state := theirs.state_dict())
                    if _digest(state["param_groups"], ()) == _digest(ours.state_dict()["param_groups"], ()):
                        del state["param_groups"]  # so that a later edit to them outlasts these changes
    for twin in twins:
        prepare_copy(twin, memo)
    return copy.deepcopy(changes, memo)


def _is_kept(value: Any) -> bool:
    """Whether this is a tensor that ties and optimisers know by its identity."""
    return (
        isinstance(value, torch.Tensor)
        and value.is_leaf
        and (isinstance(value, Parameter) or value.requires_grad)
    )


def _trained_by(optimizer: Any, memo: dict[int, Any]) -> list[list[int]]:
    return [[id(memo.get(id(p), p)) for p in group["params"]] for group in optimizer.param_groups]


def apply(module: Module, changes: Changes) -> None:
    """Parameters, optimisers and all that has not changed stay the objects that the caller knows."""
    for dotted, value in changes.items():
        holder, name = holder_of(module, dotted)
        if holder is None:
            continue
        ours: Any = attributes_of(holder).get(name)
        theirs = value[0] if value else None
        tables: list[Any] = [vars(holder), holder._parameters, holder._buffers, holder._modules]
        if _is_kept(ours) and isinstance(theirs, torch.Tensor):
            ours.data = theirs.to(ours.device)
        elif isinstance(ours, Optimizer) and isinstance(theirs, dict):
            ours.load_state_dict(ours.state_dict() | theirs)
        elif value and theirs is None:
            setattr(holder, name, None)
        else:
            as_buffer = type(theirs) is torch.Tensor and name not in vars(holder)
            for table in tables:
                table.pop(name, None)
            if as_buffer:
                holder._buffers[name] = theirs
            elif value:
                setattr(holder, name, theirs)
