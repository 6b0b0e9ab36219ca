"""The states that `TemporalHMM.regression` builds."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from pomegranate.distributions import Normal

from thmm_ext.emissions.families.regression.emission import LaggedRegression, Regression
from thmm_ext.inference import arguments
from thmm_ext.models.gmm import gaussians
from thmm_ext.parameters.modules import as_parameter

TERMS = ("intercept", "lags", "inputs", "variance")


def switching_terms(switching: Any) -> tuple[str, ...]:
    """The argument `switching`, checked."""
    if switching is all or (isinstance(switching, str) and switching == "all"):
        return TERMS
    named = switching if isinstance(switching, Iterable) and not isinstance(switching, str) else [switching]
    return tuple(arguments.choice("Each name in switching", name, TERMS) for name in named)


def regressions(
    n: int, order: int, inputs: Any, switching: tuple[str, ...], centered: bool, covariance_type: str
) -> Any:
    """n untrained states, tied in the terms that do not switch."""
    arguments.choice("covariance_type", covariance_type, ("diag", "full"))
    attributes = {"intercept": "intercept" if order or inputs else "means", "variance": "covs"}
    attributes |= ({"lags": "lags"} if order else {}) | ({"inputs": "coefficients"} if inputs else {})
    shared = [name for term, name in attributes.items() if term not in switching and n > 1]
    if len(shared) == len(attributes):
        raise ValueError(
            f"With switching={list(switching)} all states would be the same. Name one of this model's terms: "
            f"{[term for term in TERMS if term in attributes]}."
        )
    if order:
        make: Any = partial(LaggedRegression, order, inputs, centered)
    elif inputs:
        make = partial(Regression, "normal", inputs)
    elif shared:
        make = Normal
    else:
        return gaussians(n, covariance_type, 0)
    states = [make(covariance_type=covariance_type) for _ in range(n)]
    for name in shared:
        one = as_parameter([])
        for state in states:
            setattr(state, name, one)
    return states
