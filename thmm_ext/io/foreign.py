"""Other people's classes, which a model file names in full and loading never imports by that name."""

import enum
import functools
import sys
from collections.abc import Iterable, Iterator
from importlib import import_module

import torch
from sklearn.base import BaseEstimator

from thmm_ext.io.kinds import full_name, is_ours

# The only modules, besides the homes of our kinds, that loading imports.
_THEIR_MODULES = (
    "pomegranate.bayes_classifier",
    "pomegranate.bayesian_network",
    "pomegranate.factor_graph",
    "sklearn.pipeline",
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class UnknownClass(Exception):
    """A file names a class that loading may not use."""


@functools.lru_cache(maxsize=256)
def is_plain(cls: type) -> bool:
    """Whether all that an instance holds is in its attributes or, for a dict or tuple, its items."""
    bases = [base for base in cls.__mro__ if base not in (object, dict, tuple)]
    in_python = all(base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE for base in bases)
    slots = any(vars(base).get("__slots__") for base in bases)
    return bool(bases) and in_python and not slots and not hasattr(cls, "__del__")


def find(name: str, given: Iterable[type]) -> type:
    """The class of this name among those `given` and those that are already imported."""
    module, _, qualname = name.partition(":")
    if not qualname or module.startswith("thmm_ext."):
        raise UnknownClass(f"it holds a {name[:80]!r}, which this release lacks. Upgrade thmm_ext.")
    for cls in given:
        if full_name(cls) == name:
            return cls
    if module in _THEIR_MODULES:
        import_module(module)
    imported = [cls for cls in _imported() if full_name(cls) == name]
    if imported:  # a notebook cell that ran twice leaves its first class behind
        current = getattr(sys.modules.get(module), "__dict__", {}).get(qualname)
        return next((cls for cls in imported if cls is current), imported[-1])
    last = qualname.rpartition(".")[2]
    for cls in given:  # a class may have moved, as from a notebook to a module
        if cls.__name__ == last:
            return cls
    raise UnknownClass(
        f"it holds the class {last[:80]!r} of the module {module[:80]!r}, and loading imports nothing that "
        "a file names. Import the class yourself, and give it as load(path, classes=[...])."
    )


def _imported() -> Iterator[type]:
    """Modules, optimisers, schedulers, kinds of label, pipelines, scalers, and the user's subclasses of our classes."""
    for base in (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, enum.Enum):
        yield from _subclasses(base)
    yield from (cls for cls in tuple.__subclasses__() if hasattr(cls, "_fields"))
    for cls in _subclasses(BaseEstimator):
        if cls.__module__.startswith(("sklearn.pipeline", "sklearn.preprocessing.")):
            yield cls
    for name, module in list(sys.modules.items()):
        if name.startswith("thmm_ext."):
            for cls in list(vars(module).values()):
                if isinstance(cls, type) and is_ours(cls):
                    yield from _subclasses(cls)


def _subclasses(base: type) -> Iterator[type]:
    cls: type
    for cls in type.__subclasses__(base):
        yield cls
        yield from _subclasses(cls)
