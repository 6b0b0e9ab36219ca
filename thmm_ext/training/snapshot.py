"""Putting a model back as it was when training fails."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class Snapshot:
    """The state of a module and of everything in it. Restoring keeps each object's identity, so ties hold."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._visit(module)

    def _visit(self, value: Any) -> None:
        if id(value) in self._saved:
            return
        if isinstance(value, torch.nn.Module):
            self._visit(value.__dict__)
        elif isinstance(value, torch.Tensor):
            self._saved[id(value)] = (value, value.detach().clone())
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._saved[id(value)] = (value, value.copy())
        elif isinstance(value, dict | list):
            self._saved[id(value)] = (value, copy.copy(value))
            for item in value.values() if isinstance(value, dict) else value:
                if not isinstance(item, int | float | str | None):
                    self._visit(item)

    def restore(self) -> None:
        for value, saved in self._saved.values():
            if isinstance(value, torch.Tensor):
                if (value.shape, value.dtype) != (saved.shape, saved.dtype):
                    value.data = saved.clone()
                elif not torch.equal(value, saved):
                    value.data.copy_(saved)
            elif isinstance(value, dict):
                value.clear()
                value.update(saved)
            else:
                value[... if isinstance(value, np.ndarray) else slice(None)] = saved


@contextmanager
def unchanged_on_error(module: torch.nn.Module) -> Iterator[Snapshot]:
    snapshot = Snapshot(module)
    try:
        yield snapshot
    except BaseException:
        snapshot.restore()
        raise
