"""The door: whatever a caller gives as sequences becomes a checked `Batch`, or a clear error."""

from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from thmm_ext.inference.batch import CPU, Batch, Float64Array, offsets_of
from thmm_ext.inference.dispatch import kernel
from thmm_ext.inference.threads import parallel_map

LARGEST = 1e150  # squares of larger values overflow
LARGEST_FLOAT32 = 1e15
SCAN_BLOCK = 1 << 19

AMBIGUOUS = (
    "X has shape {shape}, which is ambiguous. For one sequence of {shape[0]} frames, pass [X] or X[None]. "
    "For {shape[0]} sequences of one feature, pass X[:, :, None]. If this model is inside a stock "
    "BayesClassifier or GeneralMixtureModel, wrap it in AsRows. A stock HMM would score its frames as "
    "independent: use TemporalHMM instead."
)


def as_array(values: Any) -> np.ndarray:
    """An array, tensor, DataFrame or nested list as an array, with NaN where it is masked."""
    if isinstance(values, torch.masked.MaskedTensor):
        return np.where(as_array(values.get_mask()), as_array(values.get_data()), np.nan)
    if isinstance(values, torch.Tensor):
        half = values.dtype in (torch.bfloat16, torch.float16)
        return (values.float() if half else values).numpy(force=True)
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.nan, values.data)
    if isinstance(values, list | tuple | deque) and _holds_arrays(values):
        return np.array([as_array(value) for value in values])
    array = np.asarray(values)
    if array.dtype == object and hasattr(values, "isna"):  # pandas, with mixed or nullable columns
        return values.to_numpy(dtype=np.float64, na_value=np.nan)
    return array.astype(np.float64) if array.dtype == object else array


def _holds_arrays(values: Any) -> bool:
    """Whether a nested list holds anything whose mask or graph NumPy would drop or refuse."""
    kinds = set(map(type, values))
    if any(issubclass(kind, np.ma.MaskedArray | torch.Tensor) for kind in kinds):
        return True
    nested = (
        [item for value in values if isinstance(value, list | tuple) for item in value]
        if kinds & {list, tuple}
        else []
    )
    return bool(nested) and _holds_arrays(nested)


def as_batch(
    X: Any,
    n_features: int | None = None,
    sample_weight: Any = None,
    priors: Any = None,
    columns: tuple[str, ...] | None = None,
    first: int = 0,
) -> Batch:
    """Check and pack `X`: an (n, T, d) array or tensor, or a list of (T_i, d) ones.

    DataFrames are read in the order of `columns`, or else of the first one. Errors count sequences from `first`.
    """
    batch = X if isinstance(X, Batch) else _scanned(_packed(X, n_features, columns, first))
    if n_features is not None and batch.n_features != n_features:
        raise ValueError(f"{batch.name(0)} has {batch.n_features} features, but the model has {n_features}.")
    if sample_weight is not None:
        batch = replace(batch, weights=_weights(sample_weight, batch))
    if priors is not None:
        batch = replace(batch, priors=_priors(priors, batch))
    return batch


def as_log_densities(emissions: Any, n_states: int) -> Batch:
    """Log densities in the form of X, with a column for each state. They may be -inf."""
    batch = _packed(emissions, n_states, None, 0)
    batch.frames = batch.frames.astype(np.float64)
    if batch.n_features != n_states:
        raise ValueError(f"emissions has {batch.n_features} columns, but the model has {n_states} states.")
    if len(wrong := np.argwhere(~(batch.frames < np.inf))):
        frame, state = wrong[0]
        raise ValueError(f"emissions is {batch.frames[frame, state]} at {batch.place(frame)}, state {state}.")
    return batch


def _packed(X: Any, n_features: int | None, columns: tuple[str, ...] | None, first: int) -> Batch:
    if hasattr(X, "ndim") and not (X.ndim == 1 and X.dtype == object):
        if X.ndim == 2:
            raise ValueError(AMBIGUOUS.format(shape=tuple(X.shape)))
        if X.ndim != 3:
            raise ValueError(
                f"X has shape {tuple(X.shape)}, but must be (sequences, frames, features) or a list of "
                "(frames, features) arrays. For one series of numbers, pass X.reshape(1, -1, 1)."
            )
        array = _numbers(X, "X")
        n, length, width = array.shape
        offsets = np.arange(n + 1, dtype=np.int64) * length
        batch = Batch(array.reshape(n * length, width), offsets, stacked=True, device=_device(X))
        empty = 0 if length == 0 else None
    elif isinstance(X, str | bytes | dict) or not hasattr(X, "__iter__"):
        raise ValueError(f"X must be an array or a list of sequences, not {type(X).__name__}.")
    else:
        batch, empty = _pack_list(X if type(X) is list else list(X), n_features, columns, first)
    if len(batch) == 0:
        raise ValueError("X holds no sequences.")
    if first:
        batch.numbers = np.arange(first, first + len(batch))
    if empty is not None or batch.n_features == 0:
        raise ValueError(f"{batch.name(empty or 0)} has no {'features' if empty is None else 'frames'}.")
    return batch


def _pack_list(
    items: list[Any], n_features: int | None, columns: tuple[str, ...] | None, first: int
) -> tuple[Batch, int | None]:
    """The batch, and the position of a sequence with no frames if there is one."""
    if not items:
        return Batch(np.empty((0, 0)), offsets_of([])), None
    device, names = _device(items[0]), None
    if set(map(type, items)) != {np.ndarray}:
        if any(hasattr(item, "columns") for item in items):
            items, names = _in_column_order(items, columns, first)
        items = [_numbers(item, f"sequence {i}") for i, item in enumerate(items, first)]
    try:
        frames = items[0] if len(items) == 1 else np.concatenate(items)
    except (ValueError, TypeError):
        frames = None
    if frames is None or frames.ndim != 2 or frames.dtype.kind not in "fiub":
        items = [_numbers(item, f"sequence {i}") for i, item in enumerate(items, first)]
        _check_shapes(items, n_features, first)
        frames = np.concatenate(items)
    lengths = list(map(len, items))
    offsets = np.array([0, lengths[0]], np.int64) if len(items) == 1 else offsets_of(lengths)
    return Batch(frames, offsets, device=device, columns=names), lengths.index(0) if 0 in lengths else None


def _check_shapes(items: list[np.ndarray], n_features: int | None, first: int) -> None:
    owner = f"sequence {first}" if n_features is None else "the model"
    for i, item in enumerate(items, first):
        if item.size == 0:
            raise ValueError(f"sequence {i} has no frames.")
        if item.ndim != 2:
            raise ValueError(
                f"sequence {i} has shape {item.shape}, but must be (frames, features). If it is a series of "
                "numbers, give it the shape (frames, 1). If X itself is one sequence, pass [X]."
            )
        if item.shape[1] != (expected := n_features or items[0].shape[1]):
            raise ValueError(f"sequence {i} has {item.shape[1]} features, but {owner} has {expected}.")


def _in_column_order(
    items: list[Any], columns: tuple[str, ...] | None, first: int
) -> tuple[list[Any], tuple[str, ...] | None]:
    ordered = []
    for i, item in enumerate(items, first):
        if hasattr(item, "columns"):
            names = tuple(map(str, item.columns))
            columns = columns or names
            if names != columns:
                if sorted(names) != sorted(columns) or len(set(names)) < len(names):
                    raise ValueError(f"sequence {i} has the columns {list(names)}, not {list(columns)}.")
                item = item[[item.columns[names.index(name)] for name in columns]]
        ordered.append(item)
    return ordered, columns


def _numbers(values: Any, name: str) -> np.ndarray:
    try:
        array = as_array(values)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} is not a regular array of numbers: {error}") from None
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} holds values of type {array.dtype}, but must hold real numbers.")
    return array


def _device(values: Any) -> torch.device:
    return values.device if isinstance(values, torch.Tensor) and not values.is_cpu else CPU


def _scanned(batch: Batch) -> Batch:
    single = batch.frames.dtype.kind == "f" and batch.frames.dtype.itemsize <= 4
    batch.frames = np.ascontiguousarray(batch.frames, np.float32 if single else np.float64)
    scan, values = kernel("scan", batch.frames.dtype).scan, batch.frames.reshape(-1)
    if len(values) <= SCAN_BLOCK:
        batch.largest, batch.gaps = scan(values)
    else:
        found = parallel_map(lambda i: scan(values[i : i + SCAN_BLOCK]), range(0, len(values), SCAN_BLOCK))
        batch.largest, batch.gaps = max(top for top, _ in found), any(gaps for _, gaps in found)
    if batch.largest > LARGEST_FLOAT32:
        batch.frames = batch.frames.astype(np.float64, copy=False)
    if batch.largest > LARGEST:
        frame, feature = np.argwhere(np.abs(batch.frames) > LARGEST)[0]
        raise ValueError(
            f"{batch.place(frame)}, feature {feature} is {batch.frames[frame, feature]}. Values must be "
            f"finite and at most {LARGEST:g} in size; NaN marks a missing one."
        )
    return batch


def _weights(sample_weight: Any, batch: Batch) -> Float64Array:
    weights = _numbers(sample_weight, "sample_weight").astype(np.float64)
    if weights.shape not in ((len(batch),), (len(batch), 1)):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but needs one value for each of {len(batch)} sequences."
        )
    weights = weights.reshape(-1)
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(
            f"{batch.name(bad[0])} has the weight {weights[bad[0]]}; it must be finite and >= 0."
        )
    return weights


def _priors(priors: Any, batch: Batch) -> Float64Array:
    try:
        given = _packed(priors, None, None, 0)
    except ValueError as error:
        raise ValueError(f"priors must have the form of X, with one column a state: {error}") from None
    if len(given) != len(batch):
        raise ValueError(f"priors has {len(given)} sequences, but X has {len(batch)}.")
    if len(bad := np.flatnonzero(given.lengths != batch.lengths)):
        i = bad[0]
        raise ValueError(f"{batch.name(i)} has {batch.lengths[i]} frames, but priors for {given.lengths[i]}.")
    rows = given.frames.astype(np.float64, copy=False)
    if len(bad := np.flatnonzero(~(np.abs(rows.sum(1) - 1) < 1e-4) | (rows < 0).any(1))):
        raise ValueError(f"{batch.place(bad[0])}: the priors {rows[bad[0]]} must be >= 0 and sum to 1.")
    return rows
