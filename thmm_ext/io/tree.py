"""Objects to a JSON tree beside a set of arrays, and back.

None, booleans, integers, finite floats and text stand for themselves. Any other value is a list whose first
item is its type. Mutable values are numbered as they are met, and ["same", number] is a later use of one.
An instance is ["object", name, state], or ["record", name, state] for a named tuple. The name is a tag of
`KINDS`, or "module:Class" for a class that is not ours.
"""

import datetime
import decimal
import enum
import fractions
import math
import pathlib
import uuid
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from thmm_ext.io import foreign
from thmm_ext.io.kinds import ADDED, KINDS, PLAIN, TAGS, TORCH_GROUPS, full_name, is_ours, tag_of
from thmm_ext.io.state import blank, record, restore, state_of

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "frozenset": frozenset, "list": list, "set": set}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "defaultdict": defaultdict,
}
_FACTORIES = {cls.__name__: cls for cls in (dict, list, set, int, float)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_TORCH_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class Unsavable(Exception):
    """A value has no place in a model file."""


def _generator(state: dict[str, Any]) -> Any:
    """NumPy would read past its buffers from a position that is out of range."""
    name, position = state["bit_generator"], state["state"].get("pos", 0)
    if name not in _BIT_GENERATORS or not (0 <= position <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("not the state of a generator")
    bits = getattr(np.random, name)(0)
    bits.state = state
    return bits


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    value = np.random.RandomState(_generator(state))
    value.set_state(state)
    return value


# For each kind of value: its type, the arguments that rebuild it, and what rebuilds it from them.
_VALUES: dict[str, tuple[type, Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    "float": (float, lambda x: [repr(x)], float),
    "complex": (complex, lambda x: [x.real, x.imag], complex),
    "bytes": (bytes, lambda x: [x.hex()], bytes.fromhex),
    "range": (range, lambda x: [x.start, x.stop, x.step], range),
    "slice": (slice, lambda x: [x.start, x.stop, x.step], slice),
    "date": (datetime.date, lambda x: [x.isoformat()], datetime.date.fromisoformat),
    "time": (datetime.time, lambda x: [x.isoformat()], datetime.time.fromisoformat),
    "datetime": (datetime.datetime, lambda x: [x.isoformat()], datetime.datetime.fromisoformat),
    "timedelta": (datetime.timedelta, lambda x: [x.days, x.seconds, x.microseconds], datetime.timedelta),
    "decimal": (decimal.Decimal, lambda x: [str(x)], decimal.Decimal),
    "fraction": (
        fractions.Fraction,
        lambda x: x.as_integer_ratio(),
        lambda a, b: fractions.Fraction(int(a), b),
    ),
    "uuid": (uuid.UUID, lambda x: [str(x)], uuid.UUID),
    "path": (type(pathlib.Path()), lambda x: [x.as_posix()], pathlib.Path),
    "torch.dtype": (torch.dtype, lambda x: [str(x)], _TORCH_DTYPES.__getitem__),
    "torch.device": (torch.device, lambda x: [], lambda: torch.device("cpu")),
    "torch.Size": (torch.Size, lambda x: [tuple(x)], torch.Size),
    "torch.Generator": (torch.Generator, lambda x: [x.get_state()], lambda s: torch.Generator().set_state(s)),
    "Generator": (
        np.random.Generator,
        lambda x: [x.bit_generator.state],
        lambda state: np.random.Generator(_generator(state)),
    ),
    "RandomState": (np.random.RandomState, lambda x: [x.get_state(legacy=False)], _random_state),
}
_VALUE_NAMES = {cls: name for name, (cls, _, _) in _VALUES.items()}


def _name(cls: type, place: str) -> str:
    name = full_name(cls)
    if is_ours(cls) and name not in TAGS:
        raise Unsavable(f"{place} is a {cls.__name__}, which has no row in thmm_ext.io.kinds. Leave it out.")
    return TAGS.get(name, name)


class Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._seen: dict[int, tuple[int, Any]] = {}  # holding each value keeps its id from being used again

    def tree(self, value: Any, place: str) -> Any:
        """`place` is what errors call the value, and the name of its array."""
        cls: Any = type(value)
        if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
            return value
        if id(value) in self._seen:
            return ["same", self._seen[id(value)][0]]
        if cls in _VALUE_NAMES:
            return [_VALUE_NAMES[cls], *self._items(_VALUES[_VALUE_NAMES[cls]][1](value), place)]
        if cls in (tuple, frozenset):
            return [cls.__name__, *self._items(value, place)]
        if isinstance(value, enum.Enum):
            return ["enum", _name(cls, place), value.name]
        if isinstance(value, np.generic):
            return ["scalar", self._array(np.asarray(value), place)]
        if isinstance(value, np.dtype):
            return ["dtype", value.str]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["record", _name(cls, place), self._named(state_of(value).items(), place)]
        self._seen[id(value)] = len(self._seen), value
        return self._mutable(value, place)

    def _mutable(self, value: Any, place: str) -> list[Any]:
        cls: Any = type(value)
        if cls in (list, set):
            return [cls.__name__, *self._items(value, place)]
        if cls in (dict, OrderedDict, Counter):
            return [cls.__name__, self._pairs(value, place)]
        if cls is defaultdict and value.default_factory in _FACTORIES.values():
            return [cls.__name__, self._pairs(value, place), value.default_factory.__name__]
        if cls in (np.ndarray, np.memmap):
            return self._array(value, place)
        if cls in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            data = value.detach().float() if value.dtype == torch.bfloat16 else value
            flags = [cls is torch.nn.Parameter, value.requires_grad and value.is_leaf]
            array = self._array(data.numpy(force=True), place)
            return ["tensor", array, str(value.dtype), *flags, self._named(vars(value).items(), place)]
        if is_ours(cls) or (foreign.is_plain(cls) and not isinstance(value, tuple)):
            name, state = _name(cls, place), self._named(state_of(value).items(), place)
            items = [self._pairs(value, place)] if isinstance(value, dict) else []
            return ["object", name, state, *items]
        named = f" ({value.__qualname__})" if hasattr(value, "__qualname__") else ""
        raise Unsavable(
            f"{place} is a {cls.__name__}{named}, and a model file holds only data, never code or handles. "
            "Make it a method of the class, or replace it by numbers, text, tensors or modules."
        )

    def _items(self, values: Iterable[Any], place: str) -> list[Any]:
        if isinstance(values, set | frozenset):  # whose order differs from run to run
            values = sorted(values, key=repr)
        return [self.tree(value, f"{place}[{i}]") for i, value in enumerate(values)]

    def _named(self, pairs: Iterable[tuple[str, Any]], place: str) -> dict[str, Any]:
        inner = (ADDED, *TORCH_GROUPS)
        return {
            name: self.tree(value, place if name in inner else f"{place}.{name}") for name, value in pairs
        }

    def _pairs(self, mapping: dict[Any, Any], place: str) -> Any:
        if all(type(key) is str for key in mapping):
            return self._named(mapping.items(), place)
        return self._items((item for pair in mapping.items() for item in pair), place)

    def _array(self, array: np.ndarray, place: str) -> list[Any]:
        dtype = array.dtype
        if dtype.kind in "OT":
            return ["objects", dtype.kind, list(array.shape), *self._items(array.flat, place)]
        if dtype.kind == "V":
            raise Unsavable(f"{place} is a structured array. Give each field an array of its own.")
        name = f"{len(self.arrays)}:{ascii(place)[1:-1][-100:]}"
        if dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative:
            self.arrays[name] = np.asarray(array, order="C")
            return ["array", name]
        self.arrays[name] = np.frombuffer(array.tobytes(), np.uint8)
        return ["array", name, dtype.str, list(array.shape)]


class Reader:
    """For a file of an earlier format, `rename` gives a name's tag and `convert` a tag's present state."""

    def __init__(
        self,
        arrays: dict[str, np.ndarray],
        given: list[type],
        rename: Callable[[str], str] = lambda name: name,
        convert: Callable[[str, dict[str, Any]], dict[str, Any]] = lambda tag, state: state,
        finish: Callable[[Any], None] = lambda value: None,
    ) -> None:
        self._arrays, self._given = arrays, given
        self._rename, self._convert, self._finish = rename, convert, finish
        self._seen: list[Any] = []
        self._classes: dict[str, type] = {}

    def value(self, tree: Any) -> Any:
        if isinstance(tree, dict):
            raise ValueError("a value has no kind")
        if not isinstance(tree, list):
            return tree
        kind, *parts = tree
        if kind == "same":
            return self._seen[parts[0]]
        if kind in _VALUES:
            return _VALUES[kind][2](*map(self.value, parts))
        if kind in ("tuple", "frozenset"):
            return _COLLECTIONS[kind](map(self.value, parts))
        if kind == "enum":
            return self._class(parts[0]).__members__[parts[1]]
        if kind == "scalar":
            return self._array(*parts[0])[()]
        if kind == "dtype":
            return np.dtype(str(parts[0]))
        if kind == "record":
            return self._instance(None, *parts)
        return self._mutable(kind, parts)

    def _mutable(self, kind: str, parts: list[Any]) -> Any:
        number = len(self._seen)
        self._seen.append(None)
        value: Any
        if kind in ("list", "set"):
            value = self._seen[number] = _COLLECTIONS[kind]()
            (value.extend if kind == "list" else value.update)([self.value(part) for part in parts])
        elif kind in _MAPPINGS:
            value = self._seen[number] = _MAPPINGS[kind](*(_FACTORIES[name] for name in parts[1:]))
            value.update(self._pairs(parts[0]))
        elif kind == "tensor":
            array, dtype, is_parameter, requires_grad, attributes = parts
            value = torch.from_numpy(self._array(*array)).to(_TORCH_DTYPES[dtype])
            value = torch.nn.Parameter(value, False) if is_parameter else value
            self._seen[number] = value.requires_grad_(requires_grad)
            vars(value).update(self._named(attributes))
        elif kind == "object":
            value = self._seen[number] = self._instance(number, *parts)
        else:
            value = self._seen[number] = self._array(kind, *parts)
        return value

    def _instance(self, number: int | None, name: str, trees: dict[str, Any], items: Any = ()) -> Any:
        """The class decides how it is built, so one may change between a named tuple and a plain class."""
        if self._rename(name) == PLAIN:
            return self._named(trees) | self._pairs(items)
        if not foreign.is_plain(cls := self._class(name)):
            raise ValueError(f"{cls.__name__} is not plain data")
        if issubclass(cls, tuple):
            return record(cls, self._state(cls, trees))
        value = blank(cls)
        if number is not None:  # its own state may refer to it
            self._seen[number] = value
        restore(value, self._state(cls, trees))
        if isinstance(value, dict):
            dict.update(value, self._pairs(items))
        if tag_of(cls):
            self._finish(value)
        return value

    def _state(self, cls: type, trees: dict[str, Any]) -> dict[str, Any]:
        state = self._named(trees)
        return self._convert(tag, state) if (tag := tag_of(cls)) else state

    def _class(self, name: str) -> Any:
        if name not in self._classes:
            kind = KINDS.get(self._rename(name))
            self._classes[name] = kind.load_class() if kind else foreign.find(name, self._given)
        return self._classes[name]

    def _named(self, trees: dict[str, Any]) -> dict[str, Any]:
        return {name: self.value(tree) for name, tree in trees.items()}

    def _pairs(self, trees: Any) -> dict[Any, Any]:
        if isinstance(trees, dict):
            return self._named(trees)
        items = [self.value(tree) for tree in trees]
        return dict(zip(items[::2], items[1::2], strict=True))

    def _array(self, kind: str, *parts: Any) -> np.ndarray:
        if kind == "objects":
            array = np.fromiter(map(self.value, parts[2:]), object, len(parts) - 2).reshape(parts[1])
            return array.astype("T") if parts[0] == "T" else array
        if kind != "array":
            raise ValueError(f"{kind!r} is no kind of value")
        array = self._arrays.pop(parts[0])  # each is used once, so memory is bounded by the file's size
        if len(parts) == 1:
            return array.copy()
        dtype, shape = np.dtype(str(parts[1])), parts[2]
        if dtype.kind not in "iufcmMSU" or array.nbytes != math.prod(shape) * dtype.itemsize:
            raise ValueError("an array does not fit its type")
        return np.frombuffer(array, dtype).reshape(shape).copy()
