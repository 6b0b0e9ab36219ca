"""The parameters that training may change, each once, as one vector of unconstrained numbers."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from thmm_ext.inference.batch import Float64Array
from thmm_ext.parameters.domains import Chart
from thmm_ext.parameters.record import Parameters

Record = TypeVar("Record", bound=Parameters)


class Coordinates(Generic[Record]):
    """Made at one record, and good for any that differs from it only in free values.

    Zeros among probabilities are structure, not parameters. A record's `modules` are left out.
    """

    def __init__(self, origin: Record) -> None:
        self.origin, self.size = origin, 0
        # A table's slots (two where `ends` completes the rows of `edges`), its chart, and its part of the vector.
        self.tables: list[tuple[tuple[int, ...], Chart, slice]] = []
        for i, slot in enumerate(origin.slots):
            if slot.domain is None or slot.inertia == 1 or origin.values[i] is None:
                continue
            rest = slot.rest
            alone = rest is None or origin.values[rest] is None or origin.slots[rest].inertia == 1
            slots = (i,) if alone or rest is None else (i, rest)
            chart = slot.domain.chart(_joined(origin.values, slots))
            self.tables.append((slots, chart, slice(self.size, self.size + chart.size)))
            self.size += chart.size

    @cached_property
    def logs(self) -> np.ndarray:
        """Which coordinates are logs, and so have no unit."""
        return self._mask("logs")

    @cached_property
    def odds(self) -> np.ndarray:
        """Which are the log odds of an entry against the one that was its row's largest."""
        return self._mask("odds")

    def _mask(self, name: str) -> np.ndarray:
        mask = np.zeros(self.size, bool)
        for _, chart, part in self.tables:
            mask[part] = getattr(chart, name)
        return mask

    def vector(self, record: Record) -> Float64Array:
        parts = [chart.free(_joined(record.values, slots)) for slots, chart, _ in self.tables]
        return np.concatenate([np.empty(0), *parts])

    def record(self, vector: Float64Array) -> Record:
        """The record that has this vector. Any finite numbers give valid parameters."""
        if np.shape(vector) != (self.size,):
            raise ValueError(f"The vector has shape {np.shape(vector)}, but needs {self.size} numbers.")
        values: dict[int, Any] = {}
        for slots, chart, part in self.tables:
            new = chart.bound(vector[part])
            values.update(
                zip(slots, [new] if len(slots) == 1 else [new[:, :-1].copy(), new[:, -1].copy()], strict=True)
            )
        return self.origin.replace(values)

    def gradient(self, record: Record, by_slot: Mapping[int, Float64Array] | Sequence[Any]) -> Float64Array:
        """The gradient by the vector, from those by each free slot's value at `record`."""
        parts = [
            chart.pull(_joined(record.values, slots), _joined(by_slot, slots))
            for slots, chart, _ in self.tables
        ]
        return np.concatenate([np.empty(0), *parts])


def _joined(values: Any, slots: tuple[int, ...]) -> Float64Array:
    return values[slots[0]] if len(slots) == 1 else np.column_stack([values[slot] for slot in slots])
