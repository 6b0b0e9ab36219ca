"""What happens when training fails: the error says where, and the estimator stays as it was."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def atomic(method: Method) -> Method:
    """Run a method on a shallow copy of its estimator, and keep the new attributes only if it succeeds."""

    @wraps(method)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        method(changed := copy.copy(self), *args, **kwargs)
        vars(self).update(vars(changed))
        return self

    return cast(Method, run)


@contextmanager
def naming(name: str | None) -> Iterator[None]:
    """Say where a ValueError arose."""
    try:
        yield
    except ValueError as error:
        if name is None:
            raise
        raise ValueError(f"In {name}: {error}") from error
