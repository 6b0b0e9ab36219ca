"""The parameters of emissions that keep their own state, which a record holds as modules and not as slots."""

from collections.abc import Iterator
from functools import reduce
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from pomegranate.distributions import JointCategorical

from thmm_ext.emissions.adapter import trained_tensors
from thmm_ext.emissions.group import base_kind
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.validation import as_array
from thmm_ext.parameters import attributes
from thmm_ext.parameters.domains import PROBABILITIES, REAL, Domain
from thmm_ext.parameters.origins import Origins
from thmm_ext.parameters.record import Node, Parameters


class Own(NamedTuple):
    """One attribute of a module that training may change."""

    module: int  # its number in the record
    name: str  # dotted
    path: str
    domain: Domain
    value: Float64Array
    plain: bool  # whether it is not a torch Parameter, and so may be a sum or a cache as well as a parameter

    def assign(self, modules: tuple[Any, ...], value: Float64Array) -> None:
        """Give this attribute of a copy of the module another value, of the type that it has."""
        *inner, name = self.name.split(".")
        old = getattr(holder := reduce(getattr, inner, modules[self.module]), name)
        if isinstance(old, torch.Tensor):
            old.data = torch.tensor(value, device=old.device).reshape(old.shape)
        else:
            setattr(holder, name, value.copy() if isinstance(old, np.ndarray) else value.tolist())


def own_parameters(record: Parameters, origins: Origins) -> Iterator[tuple[Node, list[Own]]]:
    """For each module that is not frozen: its torch Parameters, less those met before, and the plain numbers
    that training has changed."""
    seen, in_slots = set[int](), {slot.path for slot in record.slots}
    nodes = {node.settings["module"]: node for node in record.root.walk() if "module" in node.settings}
    for number, node in nodes.items():
        if node.settings["frozen"]:
            continue
        module, path, found = record.modules[number], node.scope.path, []
        domains = _inherited_domains(module)
        for name, tensor in trained_tensors(module).items():
            domain, value = domains.get(name, REAL), as_array(tensor).astype(np.float64)
            if (
                id(tensor) not in seen
                and domain is not None
                and (tensor.is_floating_point() or name in domains)
            ):
                table = value.ravel() if isinstance(module, JointCategorical) else value
                found.append(Own(number, name, path + name, domain, table, False))
            seen.add(id(tensor))
        for name in sorted(origins.get(path, [()])[0]):
            if path + name not in in_slots and (learned := _learned_numbers(module, name)) is not None:
                found.append(Own(number, name, path + name, REAL, learned, True))
        yield node, found


def count_own(record: Parameters, origins: Origins) -> int:
    """How many free parameters the record's modules have."""
    total = 0
    for node, found in own_parameters(record, origins):
        module = record.modules[node.settings["module"]]
        if (declared := getattr(module, "n_parameters", None)) is not None:
            total += arguments.count(f"{type(module).__name__}.n_parameters", declared, least=0)
            continue
        plain, tensors = [own.name for own in found if own.plain], trained_tensors(module, frozen_too=True)
        if plain or (node.settings["trained"] and not tensors):
            raise ValueError(
                f"{node.scope.path[:-1]} is a {type(module).__name__}, which keeps what it learns in plain "
                f"attributes{' (' + ', '.join(plain) + ')' if plain else ''}, so its free parameters cannot be "
                "counted. Give its class an attribute `n_parameters`, which leaves out those of `initial`."
            )
        # Its own code may have learned a probability of 0, which is still a parameter.
        total += sum(own.domain.chart(np.maximum(own.value, 1e-300)).size for own in found)
    return total


def _inherited_domains(module: Any) -> dict[str, Domain | None]:
    """Those of the stock distribution that this is a subclass of."""
    if isinstance(module, JointCategorical):
        return {"probs": PROBABILITIES}
    kind: Any = base_kind(type(module))
    if not hasattr(kind, "domains"):
        return {}
    return kind.domains({name: getattr(module, name, None) for name in kind.SETTINGS})


def _learned_numbers(module: Any, dotted: str) -> Float64Array | None:
    """An attribute's value, unless it is private, a Parameter, a count, or a sum that was set back to 0."""
    holder, name = attributes.holder_of(module, dotted)
    value = None if holder is None or name.startswith("_") else getattr(holder, name, None)
    if isinstance(value, list | tuple) and all(isinstance(entry, Real) for entry in value):
        value = np.array(value)
    if isinstance(value, torch.nn.Parameter) or not isinstance(value, Real | np.ndarray | torch.Tensor):
        return None
    array = as_array(value)
    return array.astype(np.float64) if array.dtype.kind == "f" and array.any() else None
