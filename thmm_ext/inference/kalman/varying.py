"""Parameters that are given for each frame: reading `varying=`, and a model's own time axes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from thmm_ext.inference import arguments, tables
from thmm_ext.inference.batch import Batch, Float64Array
from thmm_ext.inference.inputs import with_inputs
from thmm_ext.inference.kalman.system import AXES, COVARIANCES, MAY_VARY, shape_of, triangular_roots
from thmm_ext.inference.validation import as_numbers

OUTLYING = 100  # times the first percentile: a variance beyond it, as of a bad frame, sets no scale


def with_varying(batch: Batch, varying: Any, n_states: int, n_features: int | None) -> Batch:
    """The batch with `varying`, which maps parameters' names to their values in the form of its sequences."""
    if not isinstance(varying, Mapping):
        raise ValueError(
            f"varying must be a dict by the names of parameters, not a {type(varying).__name__}."
        )
    for name, given in varying.items():
        shape = shape_of(arguments.choice("Each name in varying", name, MAY_VARY), n_states, n_features)
        batch = _holding(batch, name, _packed(name, given, shape, batch))
    return batch


def with_time_axes(batch: Batch, own: dict[str, Float64Array], first: int | None = None) -> Batch:
    """The batch with a model's `own` values for each frame, where it has none. A piece of a sequence begins at
    frame `first`. The transition after a sequence's last frame may be there or not."""
    for name, values in own.items():
        if name in (batch.varying or ()):
            continue
        if not len(values):
            raise ValueError(f"This model was fitted with {name} for each frame. Give it in varying=.")
        spare = len(values) - batch.lengths - (first or 0)
        wrong = (spare < 0) | ((first is None) & (spare > name.startswith("transition")))
        if wrong.any():
            i = int(wrong.argmax())
            raise ValueError(
                f"{batch.name(i)} has {len(values) - spare[i]} frames, with any to come, but the model has {name} "
                f"for {len(values)}. Give those of this sequence in varying=."
            )
        batch = _holding(batch, name, values[batch.positions() + (first or 0)])
    return batch


def typical(name: str, values: Float64Array) -> Float64Array:
    """One value that sets the scale for those of all frames. Inference does not depend on it."""
    if not len(values):
        return np.eye(*values.shape[1:]) if values.ndim == 3 else np.zeros(values.shape[1])
    if name in COVARIANCES and (sizes := values.trace(axis1=1, axis2=2)).max() > 0:
        most = OUTLYING * np.quantile(sizes[sizes > 0], 0.01, method="lower")
        values = values * (most / np.maximum(sizes, most))[:, None, None]
    mean = values.mean(axis=0)
    return np.copysign(np.sqrt((values**2).mean(axis=0)), mean) if name == "observation_matrices" else mean


def _holding(batch: Batch, name: str, values: Float64Array) -> Batch:
    """A covariance is held as its triangular root."""
    if name.startswith("transition"):  # nothing moves into a first frame, so anything may stand there
        firsts = batch.offsets[:-1]
        later = np.setdiff1d(np.arange(min(len(values), len(batch) + 1)), firsts)
        unusable = firsts[~np.isfinite(values[firsts]).reshape(len(firsts), -1).all(axis=1)]
        values[unusable] = values[later[0]] if len(later) else 0
    if not (finite := np.isfinite(values).reshape(len(values), -1).all(axis=1)).all():
        raise ValueError(f"{batch.place(int(finite.argmin()))}: {name} holds NaN or inf, but must be finite.")
    if name in COVARIANCES:
        values, sound = triangular_roots(values)
        if not sound.all():
            raise ValueError(
                f"{batch.place(int(sound.argmin()))}: {name} is not symmetric, or has a negative variance in some "
                "direction."
            )
    return replace(batch, varying={**(batch.varying or {}), name: values})


def _packed(name: str, given: Any, shape: tuple[int, ...], batch: Batch) -> Float64Array:
    """(frames, *shape). Axes of length 1 may be left out, and a table has a column for each entry."""
    parts = given if isinstance(given, list | tuple) else [given]
    if tables.is_groupby(given) or any(map(tables.is_table, parts)):
        try:
            values: Any = with_inputs(batch, given).inputs
        except ValueError as error:
            raise ValueError(f"{name} in varying is read as inputs is, and {error}") from None
        return _shaped(name, values, (len(batch.frames), *shape), "X", flat=True).copy()
    if not isinstance(given, list | tuple):
        given = as_numbers(given, name)
        if batch.layout is not None and batch.layout.rows is not None:
            return _shaped(name, given, (len(batch.layout.indexes[0]), *shape), "X")[batch.layout.rows]
        if not batch.n_features and _alike(given.shape, (batch.lengths[0], *shape)):
            given = [given] * len(batch)  # it serves all that are sampled
    if len(batch) == 1 and (getattr(given, "ndim", 1) == 0 or len(given) != 1):
        given = [given]
    if getattr(given, "ndim", 1) == 0 or len(given) != len(batch):
        raise ValueError(f"X has {len(batch)} sequences, so {name} in varying needs an array for each.")
    return np.concatenate(
        [
            _shaped(name, as_numbers(part, name), (length, *shape), batch.name(i))
            for i, (part, length) in enumerate(zip(given, batch.lengths.tolist(), strict=True))
        ]
    )


def _shaped(
    name: str, array: np.ndarray, shape: tuple[int, ...], owner: str, flat: bool = False
) -> Float64Array:
    if not (_alike(array.shape, shape) or (flat and array.size == np.prod(shape))):
        axes = ", ".join({"n": "states", "d": "features"}[axis] for axis in AXES[name])
        raise ValueError(
            f"{name} in varying has shape {array.shape} for {owner}, but needs {shape}: (frames, {axes})."
        )
    return np.ascontiguousarray(array, np.float64).reshape(shape)


def _alike(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return [size for size in shape if size != 1] == [size for size in other if size != 1]
