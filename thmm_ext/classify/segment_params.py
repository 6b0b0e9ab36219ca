"""Named acoustic models as scikit-learn parameters."""

from collections.abc import Mapping
from typing import Any, Self

from sklearn.base import BaseEstimator


class NamedModels(BaseEstimator):
    """An estimator whose `models` are reached as `name` and `name__argument`, also after `models__`."""

    models: Any

    def _named(self) -> dict[str, Any]:
        models = self.models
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
                    f"The model name {name!r} is used twice, holds '__', or is that of an argument. Choose another."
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
