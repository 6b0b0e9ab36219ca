"""Named acoustic models as scikit-learn parameters."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from thmm_ext.classify.combine import WEIGHTED_RULES, log_combine
from thmm_ext.classify.segment_graph import LIKELIHOOD, equal_weights
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Float64Array


class NamedModels(BaseEstimator):
    """An estimator whose `models` are reached as `name` and `name__argument`, also after `models__`."""

    models: Any

    def _named(self) -> dict[str, Any]:
        models = self.models
        pairs: list[Any]
        if isinstance(models, Mapping):
            pairs = list(models.items())
        elif isinstance(models, list | tuple):
            pairs = [
                item if isinstance(item, tuple | list) else (f"model{i}", item)
                for i, item in enumerate(models)
            ]
        else:
            pairs = [("model", models)]
        if not pairs or any(len(pair) != 2 or not isinstance(pair[0], str) for pair in pairs):
            raise ValueError(
                'models must be one model or several with names, as in {"hmm": hmm, "ldm": ldm}.'
            )
        names = [name for name, _ in pairs]
        for name in names:
            if names.count(name) > 1 or "__" in name or name in self._get_param_names():
                raise ValueError(
                    f"The model name {name!r} is repeated, holds '__', or is an argument's. Choose another."
                )
        return dict(pairs)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params = super().get_params(deep)
        for name, model in self._named().items() if deep else ():
            inner = model.get_params() if hasattr(model, "get_params") else {}
            params |= {name: model} | {f"{name}__{key}": value for key, value in inner.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        self.models = params.pop("models", self.models)
        named, inner = self._named(), dict[str, dict[str, Any]]()
        for key in list(params):
            name, _, argument = key.removeprefix("models__").partition("__")
            if name in named and argument:
                inner.setdefault(name, {})[argument] = params.pop(key)
            elif name in named:
                named[name] = params.pop(key)
                self.models = named if isinstance(self.models, Mapping) else list(named.items())
        super().set_params(**params)
        for name, values in inner.items():
            named[name].set_params(**values)
        return self


def given_weights(weights: Any, rule: str, names: list[str]) -> Float64Array:
    """One weight a model, from "equal", one number for all, a list, or a dict by name."""
    if isinstance(weights, str):
        arguments.choice("weights, if text,", weights, ("equal",))
        return equal_weights(len(names), rule)
    if isinstance(weights, Mapping):
        if set(weights) != set(names):
            raise ValueError(f"weights names {list(weights)}, but the models are {names}.")
        weights = [weights[name] for name in names]
    values = np.array([weights] * len(names) if np.ndim(weights) == 0 else weights, np.float64)
    log_combine(
        np.zeros((len(names), 1, 2)), "sum" if rule in (LIKELIHOOD, *WEIGHTED_RULES) else rule, values
    )
    return values
