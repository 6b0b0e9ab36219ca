"""Checks of the scalar arguments that models share."""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def amount(name: str, value: Any, least: float = 0.0) -> float:
    if not isinstance(value, Real) or not least <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of at least {least:g}, not {value!r}.")
    return float(value)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    return str(value)


def one_of(*allowed: str) -> Callable[[str, Any], str]:
    return lambda name, value: choice(name, value, allowed)


def optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)


def anything(name: str, value: Any) -> Any:
    return value


def generator(random_state: Any) -> np.random.Generator:
    """A generator of its own for a seed or None; one that draws on the caller's for a generator."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError):
        raise ValueError(
            f"random_state must be None, a whole number of at least 0 or a NumPy generator, not {random_state!r}."
        ) from None
