"""A run of frames as emissions see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from thmm_ext.inference.batch import Batch, Float64Array, FloatArray, IndexArray
from thmm_ext.inference.updates import OF_WITHIN, ROUNDING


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
    largest: Float64Array | None = None  # (features,): of all the data, where these frames are a sample of it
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
        if ("feature", i) not in self.memo:
            values, past = np.ascontiguousarray(self.values[:, i : i + 1]), self.past
            largest = None if self.largest is None else self.largest[i : i + 1]
            self.memo["feature", i] = Frames(
                values, self.gaps, lambda order: past(order)[:, :, i : i + 1], self.place, False, largest
            )
        return self.memo["feature", i]

    def moments(self) -> tuple[Float64Array, Float64Array]:
        if "moments" not in self.memo:
            self.memo["moments"] = placeholder_moments(self.values)
        return self.memo["moments"]

    def as_type(self, dtype: np.dtype) -> FloatArray:
        return self.values.astype(dtype, copy=False)


def placeholder_moments(values: FloatArray) -> tuple[Float64Array, Float64Array]:
    """Each feature's mean and variance. A constant gets a small variance that depends on its value alone."""
    seen = ~np.isnan(values)
    count = np.maximum(seen.sum(axis=0), 1)
    origin = np.nan_to_num(values[seen.argmax(axis=0), np.arange(values.shape[1])]).astype(np.float64)
    offsets = np.where(seen, values - origin, 0)
    mean = offsets.sum(axis=0) / count
    variance = np.maximum(np.einsum("ij,ij->j", offsets, offsets) / count - mean**2, 0)
    mean += origin
    return mean, np.where(variance > ROUNDING * mean**2, variance, OF_WITHIN * np.where(mean, mean**2, 1))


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
