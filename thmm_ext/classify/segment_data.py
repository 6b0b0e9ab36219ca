"""Utterances cut into segments: the forms that users give, checked and packed."""

from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from thmm_ext.inference.batch import Batch, IndexArray, offsets_of, spans
from thmm_ext.inference.validation import as_array, as_batch


@dataclass
class Segments:
    """Stretches of whole utterances. Those of a decoder's graph overlap; all others are in order."""

    utterances: Batch
    starts: IndexArray  # (segments,): rows of `utterances.frames`
    stops: IndexArray
    offsets: IndexArray  # (utterances + 1,): each utterance's range of segments

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> IndexArray:
        return self.stops - self.starts

    def batch(self, depth: int = 0, which: Any = slice(None)) -> Batch:
        """The segments, or some, as sequences, each with the `depth` frames before it."""
        whole, starts = self.utterances, self.starts[which]
        lengths, before = self.stops[which] - starts, None
        if depth:
            rows = starts[:, None] - np.arange(1, depth + 1)
            first = whole.offsets[np.searchsorted(whole.offsets, starts, side="right") - 1]
            before = whole.frames.take(rows, axis=0, mode="clip")
            before[rows < first[:, None]] = np.nan
        frames = whole.frames.take(spans(starts, lengths), axis=0)
        return replace(
            whole, frames=frames, offsets=offsets_of(lengths), before=before, stacked=False, numbers=None
        )

    def rows(self, utterances: IndexArray) -> IndexArray:
        """The numbers of these utterances' segments."""
        return spans(self.offsets[utterances], np.diff(self.offsets)[utterances])

    def take(self, utterances: IndexArray) -> "Segments":
        taken, rows = self.utterances.take(utterances), self.rows(utterances)
        counts = np.diff(self.offsets)[utterances]
        shift = np.repeat(taken.offsets[:-1] - self.utterances.offsets[utterances], counts)
        return Segments(taken, self.starts[rows] + shift, self.stops[rows] + shift, offsets_of(counts))

    def divided(self, most: int) -> "Segments":
        """The same segments, with each utterance cut into several of at most `most` segments."""
        firsts = np.concatenate([np.arange(start, stop, most) for start, stop in pairwise(self.offsets)])
        edges = self.starts[firsts]
        edges[np.searchsorted(firsts, self.offsets[:-1])] = self.utterances.offsets[:-1]
        utterances = replace(self.utterances, offsets=np.append(edges, self.utterances.offsets[-1]))
        return Segments(utterances, self.starts, self.stops, np.append(firsts, len(self)))

    def place(self, segment: int) -> str:
        utterance = int(np.searchsorted(self.offsets, segment, side="right")) - 1
        number = utterance if self.utterances.numbers is None else self.utterances.numbers[utterance]
        return f"utterance {number}, segment {segment - self.offsets[utterance]}"


def split(values: Any, offsets: IndexArray) -> list[Any]:
    return [values[start:stop] for start, stop in pairwise(offsets.tolist())]


def listed(X: Any) -> list[Any]:
    one = hasattr(X, "bounds") or getattr(X, "ndim", 0) == 2
    if one or isinstance(X, str | bytes | dict) or not hasattr(X, "__iter__"):
        raise ValueError("X must be a list of utterances. For one utterance, pass [X].")
    return list(X)


def as_utterances(
    X: Any, n_features: int | None = None, columns: tuple[str, ...] | None = None
) -> tuple[Batch, list[IndexArray | None]]:
    """Whole utterances, and the (segments, 2) bounds of each that has any.

    An utterance is a list of (T_i, d) segments, something with `frames` and `bounds`, or (T, d) frames.
    """
    parts, bounds = [], []
    for number, utterance in enumerate(listed(X)):
        try:
            if hasattr(utterance, "bounds") or _is_frames(utterance):
                batch = as_batch([getattr(utterance, "frames", utterance)], n_features, columns=columns)
                given = _check_bounds(getattr(utterance, "bounds", None), batch)
            else:
                batch = as_batch(utterance, n_features, columns=columns)
                given = np.column_stack([batch.offsets[:-1], batch.offsets[1:]])
        except ValueError as error:
            cause = str(error).replace("sequence", "segment").replace("X holds", "it holds")
            raise ValueError(f"utterance {number}: {cause}") from None
        n_features, columns = batch.n_features, columns or batch.columns
        parts.append(batch.frames)
        bounds.append(given)
    if not parts:
        raise ValueError("X holds no utterances.")
    return replace(as_batch(parts), columns=columns), bounds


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


def as_transcripts(y: Any, X: Any) -> list[list[Any]]:
    """A list of plain labels for each utterance, from `y` or else from the utterances' own `labels`."""
    if y is None:
        if not all(hasattr(utterance, "labels") for utterance in X):
            raise ValueError("y is missing. Give a list of labels for each utterance.")
        y = [utterance.labels for utterance in X]
    transcripts = []
    for number, labels in enumerate(y):
        if isinstance(labels, str | bytes) or not np.iterable(labels):
            raise ValueError(
                f'y[{number}] is {labels!r}. Give a list of labels for each utterance: [["a", "b"], ["c"]].'
            )
        transcripts.append([label.item() if getattr(label, "ndim", None) == 0 else label for label in labels])
        for label in transcripts[-1]:
            if not isinstance(label, str | Real) or label != label:
                raise ValueError(
                    f"y[{number}] holds {label!r}. Give every segment one label: text or a number."
                )
    if len(transcripts) != len(X):
        raise ValueError(f"X has {len(X)} utterances, but y has labels for {len(transcripts)}.")
    return transcripts


def classes_of(transcripts: list[list[Any]]) -> list[Any]:
    found = {label for labels in transcripts for label in labels}
    try:
        return sorted(found)
    except TypeError:
        raise ValueError("y mixes labels of several types. Make them all text, or all numbers.") from None


def encode(transcripts: list[list[Any]], classes: list[Any]) -> list[IndexArray]:
    """Each label's place among the classes, or -1."""
    codes = {label: code for code, label in enumerate(classes)}
    return [np.array([codes.get(label, -1) for label in labels], np.int64) for labels in transcripts]


def one_each(transcripts: list[IndexArray], offsets: IndexArray) -> IndexArray:
    """The labels joined, after checking that there is one for each segment."""
    for number, (labels, count) in enumerate(zip(transcripts, np.diff(offsets), strict=True)):
        if len(labels) != count:
            raise ValueError(f"utterance {number} has {count} segments, but {len(labels)} labels.")
    return np.concatenate(transcripts)


def _is_frames(utterance: Any) -> bool:
    if hasattr(utterance, "ndim"):
        return utterance.ndim == 2
    return isinstance(utterance, list | tuple) and len(utterance) > 0 and np.ndim(utterance[0]) == 1


def _check_bounds(given: Any, frames: Batch) -> IndexArray | None:
    if given is None:
        return None
    bounds = as_array(given)
    if bounds.ndim != 2 or bounds.shape[1] != 2 or not len(bounds) or bounds.dtype.kind not in "iu":
        raise ValueError("bounds must be whole numbers of frames: a start and a stop for each segment.")
    bounds = bounds.astype(np.int64)
    starts, stops = bounds.T
    wrong = (starts >= stops) | (starts < np.append(0, stops[:-1])) | (stops > len(frames.frames))
    if wrong.any():
        raise ValueError(
            f"segment {wrong.argmax()} has the bounds {bounds[wrong.argmax()].tolist()}. Each must have "
            f"a frame or more, follow the one before, and lie within the {len(frames.frames)} frames."
        )
    return bounds
