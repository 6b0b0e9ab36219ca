"""Imports of the packages that come with an extra."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which command installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, which comes with the {extra} extra. "
            f'In your clone of thmm_ext, run: pip install ".[{extra}]"'
        ) from error
