"""The named members of an ensemble as scikit-learn parameters, and the weights that a user gives them."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from thmm_ext.classify.ensemble.rules import check_weights
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Float64Array


class NamedModels(BaseEstimator):
    """An estimator whose `models` are reached as `name` and `name__argument`, also after `models__`."""

    models: Any
    weights: Any

    def _named(self) -> dict[str, Any]:
        models = list(self.models.items()) if isinstance(self.models, Mapping) else self.models
        if not isinstance(models, list | tuple):
            return {"model": models}
        pairs = [own if isinstance(own, tuple | list) else (f"model{i}", own) for i, own in enumerate(models)]
        if not pairs or any(len(pair) != 2 or not isinstance(pair[0], str) for pair in pairs):
            raise ValueError('models must be one model, or named ones as in {"hmm": hmm, "ldm": ldm}.')
        names = [name for name, _ in pairs]
        for name in names:
            if names.count(name) > 1 or "__" in name or name in self._get_param_names():
                raise ValueError(
                    f"The model name {name!r} is repeated, holds '__', or is an argument's. Choose another."
                )
        return {pair[0]: pair[1] for pair in pairs}

    def _given_weights(self, rule: str) -> Float64Array | None:
        """One weight per model, from "equal", one number for all, a list, or a dict by name."""
        weights, names = self.weights, list(self._named())
        if weights is None:
            return None
        if isinstance(weights, str):
            arguments.choice("weights, if text,", weights, ("equal",))
            return check_weights(None, rule, len(names))
        if isinstance(weights, Mapping):
            if set(weights) != set(names):
                raise ValueError(f"weights names {list(weights)}, but the models are {names}.")
            weights = [weights[name] for name in names]
        return check_weights([weights] * len(names) if np.ndim(weights) == 0 else weights, rule, len(names))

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
