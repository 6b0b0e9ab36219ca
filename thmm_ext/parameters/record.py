"""A model's parameters as one immutable record of plain arrays, which is all that inference and training see."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from thmm_ext.inference.columns import Columns, InputChoice, InputNames
from thmm_ext.parameters.domains import Domain
from thmm_ext.parameters.modules import copied
from thmm_ext.parameters.probabilities import check_sums

DEFAULT_SMOOTHING = 1.0
INPUT_SETTINGS = ("inputs", "transition_inputs", "observation_inputs")  # where a node holds an `InputChoice`


class Slot(NamedTuple):
    """One array of the record. Tied parameters share a slot."""

    name: str
    path: str  # where the model first holds it, as in "distributions.0.means"
    domain: Domain | None  # None for one that is not estimated, such as a Student's t's degrees of freedom
    inertia: float  # λ in θ ← λ θ_old + (1 − λ) θ_new; 1 if frozen
    optimized: bool  # whether it requires a gradient, so that its rows need not sum to 1
    optional: bool  # whether it has a default, or is not needed, while its value is None
    rest: int | None  # the slot that holds what each row leaves of 1, as `ends` does for `edges`


class Scope(NamedTuple):
    """Where a part lies in its model, and the settings that it inherits there."""

    path: str = ""  # empty, or ending in a dot
    smoothing: float = DEFAULT_SMOOTHING
    inertia: float = 0.0
    min_variance: tuple[float, ...] | None = None  # one for all features, or one each
    typical_variance: tuple[float, ...] | None = None
    feature: int | None = None  # the first that it sees, inside IndependentComponents
    n_features: int = 1  # how many it sees there
    logarithmic: bool = False  # whether it sees the logs of the frames

    def inside(self, name: Any, **changes: Any) -> "Scope":
        return self._replace(path=f"{self.path}{name}.", **changes)


class Node(NamedTuple):
    """A model or a distribution, without its values. A distribution that is used twice is one node."""

    kind: Any  # the class that evaluates it
    scope: Scope
    slots: dict[str, int]
    settings: dict[str, Any]
    parts: tuple["Node", ...] = ()
    size: int = 1  # how many distributions it stands for; its values then have that many rows

    def walk(self) -> Iterator["Node"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def has(self, setting: str) -> bool:
        """Whether this or any part has the setting, and it is true."""
        return any(node.settings.get(setting) for node in self.walk())

    def input_choices(self) -> tuple[InputChoice, ...]:
        """The distinct choices of inputs that this and its parts make."""
        chosen = (node.settings.get(name) for node in self.walk() for name in INPUT_SETTINGS)
        return tuple(dict.fromkeys(filter(None, chosen)))


@dataclass(eq=False, repr=False)
class Parameters:
    """Never changed: `replace` gives another. What is derived from one is cached on it."""

    root: Node
    slots: tuple[Slot, ...]
    values: tuple[Any, ...]  # float64 arrays, or None where the model has no value yet
    modules: tuple[Any, ...] = ()  # emissions that keep their own state; only copies of them are trained
    n_features: int | None = None
    columns: Columns | None = None
    least_variances: Any = None  # (features,): what the data being fitted can show, as when it is rounded
    conflict: str | None = None  # a tie that EM cannot honour
    input_choices: tuple[InputChoice, ...] = ()  # the root's
    input_names: InputNames | None = None  # the columns of inputs that the first fit saw
    _derived: dict[Any, Any] = field(default_factory=dict)
    _prototypes: dict[Any, Any] = field(default_factory=dict)  # shared by records that differ only in values

    def replace(self, values: Mapping[int, Any] | None = None, **fields: Any) -> Self:
        """A record with new values in these slots, and with these fields."""
        new, twin = list(self.values), object.__new__(type(self))
        for slot, value in values.items() if values else ():
            new[slot] = value
            if value is not None:
                value.setflags(False)  # not writeable
        twin.__dict__ = own = self.__dict__ | fields
        own["values"], own["_derived"] = tuple(new), {}
        if fields and fields.keys() != {"modules"}:
            own["_prototypes"] = {}
        return twin

    def filled(self, values: Mapping[int, Any]) -> Self:
        """The record with these values in the slots that have none."""
        missing = {
            slot: np.array(value, np.float64) for slot, value in values.items() if self.values[slot] is None
        }
        return (
            self.replace(missing, root=self.root) if missing else self
        )  # a field, for they bring new shapes

    def extended(self, slots: tuple[Slot, ...], values: list[Any]) -> Self:
        """The record with more slots, which none of its nodes uses."""
        new = self.replace(slots=self.slots + slots)
        new.values += tuple(values)
        return new

    def with_inertia(self, inertia: Callable[[int, Slot], float]) -> Self:
        """A record in which each slot has the inertia that this gives for its number and itself."""
        return self.replace(slots=tuple(s._replace(inertia=inertia(i, s)) for i, s in enumerate(self.slots)))

    def detached(self) -> Self:
        """A record that shares nothing with the model."""
        return self.replace(modules=copied(self.modules)) if self.modules else self

    def derived(self, key: Any, build: Callable[[], Any]) -> Any:
        """What `build` gives. It runs once for a layout of slots; other values get that result's `at(self)`."""
        if (found := self._derived.get(key)) is None:
            prototype = self._prototypes.get(key)
            found = self._derived[key] = build() if prototype is None else prototype.at(self)
            self._prototypes[key] = found
        return found

    def trains_as(self, other: "Parameters") -> bool:
        """Whether a record of the same model and values also has the same inertia and floors."""
        scopes = [[node.scope for node in record.root.walk()] for record in (self, other)]
        return not self.modules and self.slots == other.slots and scopes[0] == scopes[1]

    def value(self, node: Node, name: str) -> Any:
        return self.values[node.slots[name]]

    def features_of(self, node: Node) -> int | None:
        return self.n_features if node.scope.feature is None else node.scope.n_features

    def lacks(self, node: Node) -> bool:
        """Whether the node, or a part of it, has a parameter that only data can supply."""
        if "module" in node.settings:
            module = self.modules[node.settings["module"]]
            return not getattr(module, "has_parameters", getattr(module, "_initialized", True))
        missing = any(self.values[i] is None and not self.slots[i].optional for i in node.slots.values())
        return missing or any(map(self.lacks, node.parts))

    def check_rows(
        self, slot: int, name: str, shape: tuple[int, ...], logs: bool = True, sums: bool = True
    ) -> None:
        """Raise an error unless a slot holds rows of probabilities, or under an optimiser of any weights."""
        if (value := self.values[slot]).shape != shape:
            raise ValueError(f"{name} has shape {value.shape}, but must have shape {shape}.")
        if not ((value < np.inf) & (logs or value >= 0)).all():
            raise ValueError(f"{name} holds {'NaN or +inf' if logs else 'NaN, inf or a negative number'}.")
        if sums and not self.slots[slot].optimized:
            rest = self.slots[slot].rest
            ends = None if rest is None or self.values[rest] is None else np.exp(self.values[rest])
            check_sums(name, np.exp(value) if logs else value, ends)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_derived": {}, "_prototypes": {}}
