"""Utterances and their segments: the forms that users give, checked and packed."""

from dataclasses import replace
from typing import Any

import numpy as np

from thmm_ext.classify.errors import naming
from thmm_ext.decode.segments import Segments
from thmm_ext.inference.batch import Batch, IndexArray, offsets_of
from thmm_ext.inference.columns import Columns, merged
from thmm_ext.inference.validation import LARGEST, as_array, as_batch


def listed(X: Any) -> list[Any]:
    one = hasattr(X, "bounds") or getattr(X, "ndim", 0) == 2
    if one or isinstance(X, str | bytes | dict) or not hasattr(X, "__iter__"):
        raise ValueError("X must be a list of utterances. For one utterance, pass [X].")
    return list(X)


def as_utterances(
    X: Any, n_features: int | None = None, columns: Columns | None = None
) -> tuple[Batch, list[Any]]:
    """Whole utterances, and for each its (segments, 2) bounds or None.

    An utterance is a list of (T_i, d) segments, something with `frames` and `bounds`, or (T, d) frames.
    """
    parts, bounds = [], []
    for number, utterance in enumerate(listed(X)):
        with naming(f"utterance {number}"):
            if hasattr(utterance, "bounds") or _is_frames(utterance):
                batch = as_batch([getattr(utterance, "frames", utterance)], n_features, columns=columns)
                bounds.append(_checked_bounds(getattr(utterance, "bounds", None), len(batch.frames)))
            else:
                batch = _packed_segments(utterance, n_features, columns)
                bounds.append(np.column_stack([batch.offsets[:-1], batch.offsets[1:]]))
        n_features = batch.n_features
        parts.append(batch)
    if not parts:
        raise ValueError("X holds no utterances.")
    columns = columns or merged(part.columns for part in parts)
    for number, part in enumerate(parts if columns else ()):
        with naming(f"utterance {number}"):
            parts[number] = as_batch(part, columns=columns)
    return replace(as_batch([part.frames for part in parts]), columns=columns), bounds


def as_segments(utterances: Batch, bounds: list[Any]) -> Segments:
    for number, given in enumerate(bounds):
        if given is None:
            raise ValueError(
                f"utterance {number} is bare frames, with no boundaries. Give a list of (frames, features) "
                "segments, or frames with bounds. To find boundaries too, use a Decoder."
            )
    counts = [len(given) for given in bounds]
    starts, stops = np.concatenate(bounds).T + np.repeat(utterances.offsets[:-1], counts)
    return Segments(utterances, starts, stops, offsets_of(counts))


def segment_labels(transcripts: list[IndexArray], offsets: IndexArray) -> IndexArray:
    """The transcripts joined, after checking that there is one label for each segment."""
    for number, (labels, count) in enumerate(zip(transcripts, np.diff(offsets), strict=True)):
        if len(labels) != count:
            raise ValueError(f"utterance {number} has {count} segments, but {len(labels)} labels.")
    return np.concatenate(transcripts)


def _is_frames(utterance: Any) -> bool:
    if hasattr(utterance, "ndim"):
        return utterance.ndim == 2
    return isinstance(utterance, list | tuple) and len(utterance) > 0 and np.ndim(utterance[0]) == 1


def _packed_segments(segments: Any, n_features: int | None, columns: Columns | None) -> Batch:
    """`as_batch`, with the usual faults reported as those of segments."""
    try:
        return as_batch(segments, n_features, columns=columns)
    except ValueError:
        if not isinstance(segments, list | tuple):
            raise
        if not segments:
            raise ValueError("it holds no segments.") from None
        for i, frames in enumerate(np.atleast_2d(as_array(segment).astype(float)) for segment in segments):
            if not frames.size:
                raise ValueError(f"segment {i} has no frames.") from None
            if frames.shape[1] != (n_features := n_features or frames.shape[1]):
                raise ValueError(f"segment {i} has {frames.shape[1]} features, not {n_features}.") from None
            if len(wrong := np.argwhere(np.abs(frames) > LARGEST)):
                raise ValueError(f"segment {i}, frame {wrong[0, 0]} is infinite or too large.") from None
        raise


def _checked_bounds(given: Any, n_frames: int) -> IndexArray | None:
    if given is None:
        return None
    bounds = as_array(given)
    if bounds.ndim != 2 or bounds.shape[1] != 2 or not len(bounds) or bounds.dtype.kind not in "iu":
        raise ValueError("bounds must be whole numbers of frames: a start and a stop for each segment.")
    starts, stops = (bounds := bounds.astype(np.int64)).T
    if (wrong := (starts >= stops) | (starts < np.append(0, stops[:-1])) | (stops > n_frames)).any():
        raise ValueError(
            f"segment {wrong.argmax()} has the bounds {bounds[wrong.argmax()].tolist()}. Each must have "
            f"a frame or more, follow the one before, and lie within the {n_frames} frames."
        )
    return bounds
