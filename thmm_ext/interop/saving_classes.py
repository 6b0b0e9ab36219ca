"""The classes that a model file may name, and how their instances are taken apart and put together."""

import enum
import functools
import inspect
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

import torch
from sklearn.base import BaseEstimator

import thmm_ext
from thmm_ext.emissions.stack import NormalStack
from thmm_ext.models.base import SequenceModel

_OUR_FOLDERS = ("models", "emissions", "classify", "training", "inference")
_OUR_MODULES = ("interop.rows", "speech.features", "speech.trained")  # their neighbours reach files and hosts
# The only other modules that loading imports.
_THEIR_MODULES = (
    "pomegranate.bayes_classifier",
    "pomegranate.bayesian_network",
    "pomegranate.factor_graph",
    "sklearn.pipeline",
)
# These follow torch's release, so they are made anew, not stored.
_MODULE_DEFAULTS = vars(torch.nn.Module())
_RNN_DERIVED = ("_flat_weights", "_flat_weight_refs")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class UnknownClass(Exception):
    """A file names a class that loading may not use."""


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


@functools.lru_cache(maxsize=256)
def is_plain(cls: type) -> bool:
    """Whether all that an instance holds is in its attributes or, for a dict or tuple, its items."""
    bases = [base for base in cls.__mro__ if base not in (object, dict, tuple)]
    in_python = all(base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE for base in bases)
    slots = any(vars(base).get("__slots__") for base in bases)
    return bool(bases) and in_python and not slots and not hasattr(cls, "__del__")


def state_of(value: Any) -> dict[str, Any]:
    """The attributes worth storing: none that is derived from the others."""
    cls: Any = type(value)
    ours = cls.__module__.startswith("thmm_ext.") or isinstance(value, SequenceModel)
    state = {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if not (ours and name.startswith("_cache")) and name not in _derived(cls)
    }
    if isinstance(value, torch.nn.Module):
        for name, default in _MODULE_DEFAULTS.items():
            if name in state and state[name] == default:
                del state[name]
    return state


def blank(cls: type) -> Any:
    """An instance with no attributes yet. No method of `cls` runs."""
    value: Any = dict.__new__(cls) if issubclass(cls, dict) else object.__new__(cls)
    if isinstance(value, torch.nn.Module):
        vars(value).update(vars(torch.nn.Module()))
    return value


def restore(value: Any, state: dict[str, Any]) -> None:
    if isinstance(value, NormalStack):
        del vars(value)["_modules"]  # having none is what keeps it stacked
    if name_of(type(value)) == "thmm_ext.speech.features:FrontEnd":
        state = state | (value.FORMER_SETTINGS | state)
    vars(value).update(state)
    if isinstance(value, torch.nn.RNNBase):
        torch.nn.RNNBase._init_flat_weights(value)
    # `clone` calls the factory by name.
    factory = getattr(state.get("_recipe"), "factory", None)
    if factory is not None and not isinstance(inspect.getattr_static(type(value), factory), classmethod):
        raise ValueError(f"{factory!r} is not a factory")
    # A pipeline unpickles what it finds in that folder.
    if name_of(type(value)) == "sklearn.pipeline:Pipeline":
        value.memory = None


def find(name: str, given: Iterable[type]) -> type:
    """The class of this name among ours, those `given`, and the user's that are already imported."""
    module, _, qualname = name.partition(":")
    last = qualname.rpartition(".")[2]
    for cls in given:
        if name_of(cls) == name:
            return cls
    if module.startswith("thmm_ext.") and (found := _ours(module, qualname)):
        return found
    if module in _THEIR_MODULES:
        import_module(module)
    imported = [cls for cls in _imported() if name_of(cls) == name]
    if imported:  # a notebook cell that ran twice leaves its first class behind
        current = getattr(sys.modules.get(module), "__dict__", {}).get(qualname)
        return next((cls for cls in imported if cls is current), imported[-1])
    for cls in given:  # a class may have moved, as from a notebook to a module
        if cls.__name__ == last:
            return cls
    if module.startswith("thmm_ext."):
        raise UnknownClass(f"it holds a {last[:80]!r}, which this release lacks. Upgrade thmm_ext.")
    raise UnknownClass(
        f"it holds the class {last[:80]!r} of the module {module[:80]!r}, and loading imports nothing that "
        "a file names. Import the class yourself, and give it as load(path, classes=[...])."
    )


def _ours(home: str, name: str) -> type | None:
    """Look where the class was when it was saved, and then wherever it may have moved."""
    for module in sorted(_our_modules(), key=lambda module: module != home):
        cls = vars(import_module(module)).get(name)
        if isinstance(cls, type) and cls.__module__ == module:
            return cls
    return None


@functools.cache
def _our_modules() -> list[str]:
    return [f"thmm_ext.{name}" for name in _OUR_MODULES] + [
        module.name
        for folder in _OUR_FOLDERS
        for module in pkgutil.walk_packages([f"{thmm_ext.__path__[0]}/{folder}"], f"thmm_ext.{folder}.")
    ]


def _imported() -> Iterator[type]:
    """Modules, optimisers, kinds of label, pipelines, scalers, and the user's subclasses of our classes."""
    for base in (torch.nn.Module, torch.optim.Optimizer, enum.Enum):
        yield from _subclasses(base)
    yield from (cls for cls in tuple.__subclasses__() if hasattr(cls, "_fields"))
    for cls in _subclasses(BaseEstimator):
        if cls.__module__.startswith(("sklearn.pipeline", "sklearn.preprocessing.")):
            yield cls
    for name, module in list(sys.modules.items()):
        if name.startswith("thmm_ext.classify."):
            for cls in list(vars(module).values()):
                if isinstance(cls, type) and cls.__module__ == name:
                    yield from _subclasses(cls)


def _subclasses(base: type) -> Iterator[type]:
    cls: type
    for cls in type.__subclasses__(base):
        yield cls
        yield from _subclasses(cls)


@functools.lru_cache(maxsize=256)
def _derived(cls: type) -> frozenset[str]:
    members = (member for base in cls.__mro__ for member in vars(base).items())
    cached = [name for name, member in members if isinstance(member, functools.cached_property)]
    return frozenset([*cached, *(_RNN_DERIVED if issubclass(cls, torch.nn.RNNBase) else ())])
