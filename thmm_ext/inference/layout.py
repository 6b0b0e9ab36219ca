"""Results in the form of the data: one sequence for one, and pandas with its index for pandas."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

FEATURE = "feature"  # the name of an axis that has an entry for each column of the data


@dataclass(frozen=True)
class Layout:
    """How sequences were given, unless that was as a 3-D array or a list of 2-D ones."""

    single: bool = False  # one bare sequence
    flat: bool = False  # each is a series of values, with no axis of features
    indexes: Sequence[Any] = ()  # of each pandas sequence, or the one of a groupby's whole table
    names: Sequence[Any] = ()  # pandas' labels of the features, in the batch's order
    keys: Any = None  # a groupby's index of groups
    rows: NDArray[np.int64] | None = None  # (frames,): where each lies in a groupby's table

    def labelled(self, values: np.ndarray, offsets: NDArray[np.int64], axes: Sequence[Any]) -> Any:
        """Packed values as pandas. Each of `axes` is the name of a further axis, or its name and labels."""
        table = self._table(values, axes)
        if self.rows is not None:  # as `transform` gives it, with NaN in the rows of no group
            whole = table.set_axis(self.rows).reindex(np.arange(len(self.indexes[0])))
            return whole.set_axis(self.indexes[0])
        parts = [
            table.iloc[start:stop].set_axis(index)
            for index, (start, stop) in zip(self.indexes, pairwise(offsets.tolist()), strict=True)
        ]
        return parts[0] if self.single else parts

    def _table(self, values: np.ndarray, axes: Sequence[Any]) -> Any:
        import pandas as pd

        if values.ndim == 1:
            return pd.Series(values, name=self.names[0] if FEATURE in axes else "state")
        names = pd.Index(list(self.names), tupleize_cols=values.ndim == 2)
        kept = [axis for axis in axes if not (self.flat and axis == FEATURE)]
        levels = [
            names if axis == FEATURE else pd.RangeIndex(size, name=axis) if isinstance(axis, str)
            else pd.Index(axis[1], name=axis[0])
            for axis, size in zip(kept, values.shape[1:], strict=False)
        ]  # fmt: skip
        columns = levels[0] if len(levels) == 1 else pd.MultiIndex.from_product(levels)
        return pd.DataFrame(values.reshape(len(values), -1), columns=columns)

    def index_of(self, sequence: int, offsets: NDArray[np.int64]) -> Any:
        """One sequence's pandas index, or None."""
        if self.rows is not None:
            return self.indexes[0][self.rows[offsets[sequence] : offsets[sequence + 1]]]
        return self.indexes[sequence] if self.indexes else None

    def following(self, offsets: NDArray[np.int64], steps: int) -> "Layout":
        """The layout of the `steps` frames after each sequence."""
        if self.rows is None:
            return replace(self, indexes=[_following(index, steps) for index in self.indexes])
        import pandas as pd

        own = (self.index_of(i, offsets) for i in range(len(offsets) - 1))
        # The row numbers of a long table say nothing about time.
        parts = [_following(index if dates_of(index) is not None else index[:0], steps) for index in own]
        if len({part.dtype for part in parts}) > 1:
            parts = [_following(parts[0][:0], steps)] * len(parts)
        levels = [self.keys.get_level_values(i).repeat(steps) for i in range(self.keys.nlevels)]
        index = pd.MultiIndex.from_arrays([*levels, parts[0].append(parts[1:])])
        return replace(self, indexes=[index], rows=np.arange(len(index)))


def dates_of(index: Any) -> Any:
    """The dates, periods or times of an index, or of its one such level; otherwise None."""
    import pandas as pd

    dated = [
        i
        for i, level in enumerate(getattr(index, "levels", [index]))
        if isinstance(level, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex)
        or (level.dtype == object and level.inferred_type == "date")
    ]
    if len(dated) != 1:
        return None
    dates = index.get_level_values(dated[0])
    return pd.DatetimeIndex(dates) if dates.dtype == object else dates


def _following(index: Any, steps: int) -> Any:
    """The labels that continue an index or, if it has no regular step, 1 to `steps` under the name "step"."""
    import pandas as pd

    if len(index) and (dates := dates_of(index)) is not None:
        if isinstance(dates, pd.PeriodIndex):
            return pd.period_range(dates[-1] + 1, periods=steps, name=dates.name)
        span = pd.date_range if isinstance(dates, pd.DatetimeIndex) else pd.timedelta_range
        if (frequency := _frequency(dates if dates.is_unique else dates.unique(), span)) is not None:
            return span(dates[-1], periods=steps + 1, freq=frequency, name=dates.name)[1:]
    elif len(index) > 1 and index.dtype.kind in "iu" and not index.hasnans:
        gaps = np.diff(index.to_numpy(np.int64))
        if (step := int(gaps.min())) > 0 and not (gaps % step).any():
            first = int(index[-1]) + step
            return pd.RangeIndex(first, first + step * steps, step, name=index.name)
    return pd.RangeIndex(1, steps + 1, name="step")


def _frequency(dates: Any, span: Any) -> Any:
    """That of a calendar on which all the dates lie, and of which they skip at most half, as with holidays."""

    def inferred(some: Any) -> Any:
        return type(some)(some, freq="infer").freq

    if len(dates) < 3:
        return dates.freq
    if regular := dates.freq or inferred(dates):
        return regular
    gaps = dates[1:] - dates[:-1]
    if (dates[-1] - dates[0]) / gaps.min() > 4 * len(dates):
        return None
    closest, weekdays = int(np.argmin(gaps[1:] + gaps[:-1])), "B" if dates.dtype.kind == "M" else None
    for frequency in filter(None, [weekdays, inferred(dates[closest : closest + 3]), gaps.min()]):
        calendar = span(dates[0], dates[-1], freq=frequency)
        if len(calendar) <= 2 * len(dates) and dates.isin(calendar).all():
            return frequency
    return None
