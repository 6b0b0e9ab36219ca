"""Segments of utterances, as ranges of packed frames."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from thmm_ext.inference.batch import Batch, IndexArray, offsets_of, spans


@dataclass
class Segments:
    """Ranges of frames in whole utterances. The arcs of a lattice overlap; all others are in order."""

    utterances: Batch
    starts: IndexArray  # (segments,): rows of `utterances.frames`
    stops: IndexArray
    offsets: IndexArray  # (utterances + 1,): each utterance's range of segments

    @classmethod
    def whole(cls, batch: Batch) -> Self:
        """Each sequence as an utterance of one segment."""
        return cls(batch, batch.offsets[:-1], batch.offsets[1:], np.arange(len(batch) + 1))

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
        frames, offsets = whole.frames.take(spans(starts, lengths), axis=0), offsets_of(lengths)
        return replace(whole, frames=frames, offsets=offsets, before=before, stacked=False, numbers=None)

    def uniform_alignment(self, n_states: int) -> tuple[IndexArray, IndexArray]:
        """Two of (frames,): each frame's segment or -1, and its state if segments are cut into equal parts."""
        lengths, rows = self.lengths, spans(self.starts, self.lengths)
        owners, states = np.full(len(self.utterances.frames), -1), np.zeros(len(self.utterances.frames), int)
        owners[rows] = np.arange(len(self)).repeat(lengths)
        states[rows] = spans(0 * lengths, lengths) * n_states // np.maximum(lengths, n_states).repeat(lengths)
        return owners, states

    def rows(self, utterances: IndexArray) -> IndexArray:
        """The indices of these utterances' segments."""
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
        return f"{utterance_name(self.utterances, utterance)}, segment {segment - self.offsets[utterance]}"


def utterance_name(utterances: Batch, index: int) -> str:
    return f"utterance {index if utterances.numbers is None else utterances.numbers[index]}"


def split(values: Any, offsets: IndexArray) -> list[Any]:
    return [values[start:stop] for start, stop in pairwise(offsets.tolist())]


def blocks(batch: Batch, size: int) -> list[IndexArray]:
    """The indices of the sequences, in runs of about `size` frames."""
    return np.split(np.arange(len(batch)), np.flatnonzero(np.diff(batch.offsets[:-1] // size)) + 1)
