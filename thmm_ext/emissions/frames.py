"""A run of frames as emissions see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from thmm_ext.inference.batch import Batch, FloatArray, IndexArray


def _by_number(row: int) -> str:
    return f"frame {row}"


def _no_past(order: int) -> FloatArray:
    raise ValueError("An emission that depends on earlier frames cannot be the `initial` of another.")


@dataclass(slots=True)
class Frames:
    values: FloatArray  # (frames, features)
    gaps: bool  # whether a value may be NaN
    past: Callable[[int], FloatArray] = _no_past  # order -> (frames, order, features), latest first, or NaN
    place: Callable[[int], str] = _by_number  # names a row in an error
    training: bool = False  # whether statistics will follow the densities
    memo: dict[Any, Any] = field(default_factory=dict)  # work that densities and statistics share

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def of(cls, batch: Batch, start: int = 0, stop: int | None = None) -> "Frames":
        end = len(batch.frames) if stop is None else stop
        return cls(
            batch.frames[start:end],
            batch.gaps,
            lambda order: _past(batch, start, end, order),
            lambda row: batch.place(start + row),
        )

    def take(self, rows: IndexArray) -> "Frames":
        # Not `self`, whose memo may hold the result: that cycle would keep every batch until a collection.
        past, place = self.past, self.place
        return Frames(
            self.values.take(rows, axis=0),
            self.gaps,
            lambda order: past(order).take(rows, axis=0),
            lambda row: place(rows[row]),
        )

    def feature(self, i: int) -> "Frames":
        values = np.ascontiguousarray(self.values[:, i : i + 1])
        return Frames(values, self.gaps, lambda order: self.past(order)[:, :, i : i + 1], self.place)

    def as_type(self, dtype: np.dtype) -> FloatArray:
        return self.values.astype(dtype, copy=False)


def _past(batch: Batch, start: int, stop: int, order: int) -> FloatArray:
    past = np.empty((stop - start, order, batch.n_features), batch.frames.dtype)
    for lag in range(1, order + 1):
        if (first := max(start, lag)) < stop:
            past[first - start :, lag - 1] = batch.frames[first - lag : stop - lag]
    sequences = np.arange(*np.searchsorted(batch.offsets, [start - order + 1, stop]))
    depth = 0 if batch.before is None else batch.before.shape[1]
    for position in range(order):
        rows = batch.offsets[sequences] + position
        inside = (rows >= start) & (rows < stop) & (rows < batch.offsets[sequences + 1])
        rows = rows[inside] - start
        past[rows, position:] = np.nan
        if batch.before is not None:
            known = min(depth, order - position)
            past[rows, position : position + known] = batch.before[sequences[inside], :known]
    return past
