"""A model's memory of the arguments that it was built from, which scikit-learn's tools work on."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

from thmm_ext.emissions.stock import copied

Function = TypeVar("Function", bound=Callable[..., Any])

# Changing one of these keeps the model's parameters; changing any other argument builds it anew.
TRAINING_OPTIONS = frozenset({"max_iter", "tol", "verbose", "n_init", "random_state"})


class Recipe(NamedTuple):
    factory: str | None  # the name of a class method, or None for the constructor
    arguments: dict[str, Any]


def remembered(function: Function) -> Function:
    """Make a constructor or a factory record its arguments, copied before training can change them."""
    signature = inspect.signature(function)
    factory = None if function.__name__ == "__init__" else function.__name__
    rest = [p.name for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD]

    @functools.wraps(function)
    def wrapper(first: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(first, *args, **kwargs)
        bound = signature.bind(first, *args, **kwargs)
        bound.apply_defaults()
        arguments = dict(list(bound.arguments.items())[1:])
        for name in rest:
            arguments.update(arguments.pop(name))
        (first if factory is None else result)._recipe = Recipe(factory, copied(arguments))
        return result

    return wrapper  # type: ignore[return-value]


_signature = functools.cache(inspect.signature)


def keyword_defaults(cls: type) -> dict[str, Any]:
    """The keyword-only options that every constructor and factory of `cls` passes on."""
    return {
        parameter.name: parameter.default
        for base in reversed(cls.__mro__)
        if issubclass(base, Remembers) and "__init__" in vars(base)
        for parameter in _signature(vars(base)["__init__"]).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY
    }


class Remembers:
    """`get_params`, `set_params` and `sklearn.base.clone` for a class whose builders are `remembered`."""

    _recipe: Recipe

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments that the model was built from."""
        return keyword_defaults(type(self)) | self._recipe.arguments

    def set_params(self, **params: Any) -> Self:
        """Change arguments. Unless they only steer training, the model is built anew, unfitted."""
        known = self.get_params()
        if unknown := sorted(set(params) - set(known)):
            raise ValueError(f"{type(self).__name__} has no argument {unknown[0]!r}. It has {sorted(known)}.")
        rebuilt = self._build(copied(self._recipe.arguments) | params)
        if set(params) <= TRAINING_OPTIONS:
            self.__dict__.update({name: getattr(rebuilt, name) for name in [*params, "_recipe"]})
        else:
            self.__dict__ = rebuilt.__dict__
        return self

    def __sklearn_clone__(self) -> Self:
        return self._build(copied(self._recipe.arguments))

    def _build(self, arguments: dict[str, Any]) -> Self:
        factory = self._recipe.factory
        return (type(self) if factory is None else getattr(type(self), factory))(**arguments)
