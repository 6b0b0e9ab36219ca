"""The interface of an acoustic model."""

from typing import Self

import numpy as np

from thmm_ext.decode.segments import Segments, blocks
from thmm_ext.inference.batch import Batch, Float64Array, FloatArray, IndexArray
from thmm_ext.inference.lattice.first_pass import LabelChains

BLOCK = 1 << 16  # frames that are gathered or scored at once
EARLY_EXIT_SCALE = 3.0  # multiplies an early exit's log probability, which must compete with frame scores


class Scorer:
    """An acoustic model of all labels. Scores are logs, on any scale; labels run from 0."""

    chains: LabelChains | None = None  # each label's HMM transitions; set by `fit` if the model scores frames

    def fit(self, segments: Segments, labels: IndexArray, n_classes: int) -> Self:
        """Train on `segments` with the (segments,) `labels`."""
        raise NotImplementedError

    def refit(self, segments: Segments, labels: IndexArray) -> None:
        """Go on training, if that is cheap, on all utterances: those of `fit` and those held out."""

    def score_segments(self, segments: Segments) -> Float64Array:
        """Return (segments, labels) scores."""
        raise NotImplementedError

    def score_frames(self, utterances: Batch) -> FloatArray:
        """Return (frames, labels, states) scores, for the states of `chains`."""
        raise NotImplementedError

    def score_arcs(self, arcs: Segments, labels: IndexArray, frames: FloatArray | None) -> Float64Array:
        """Return the (arcs,) scores of lattice arcs under their `labels`. `frames` is `score_frames`, or None."""
        distinct, which = np.unique(arcs.starts * (arcs.stops.max() + 1) + arcs.stops, return_inverse=True)
        starts, stops = np.divmod(distinct, arcs.stops.max() + 1)
        offsets = np.searchsorted(starts, arcs.utterances.offsets)
        return self.score_segments(Segments(arcs.utterances, starts, stops, offsets))[which, labels]


class FrameScorer(Scorer):
    """A model that scores each frame under each HMM state of each label. A segment scores its Viterbi path."""

    def fit_cells(self, segments: Segments, labels: IndexArray, n_classes: int, n_states: int) -> IndexArray:
        """Give each label `n_states` left-right states. Return (frames,) targets: `label * n_states + state`, or -1."""
        steps = np.eye(n_states, dtype=bool)
        entry, exits = (np.tile(np.where(steps[state], 0, -np.inf), (n_classes, 1)) for state in (0, -1))
        within = np.tile(np.where(steps | np.eye(n_states, k=1, dtype=bool), 0, -np.inf), (n_classes, 1, 1))
        self.chains = LabelChains(entry, within, with_early_exits(exits, segments.lengths, labels))
        owners, states = segments.uniform_alignment(n_states)
        return np.where(owners < 0, -1, labels[owners] * n_states + states)

    def score_segments(self, segments: Segments) -> Float64Array:
        assert self.chains is not None
        n, parts = len(self.chains.entry), []
        for part in map(segments.take, blocks(segments.utterances, BLOCK)):
            arcs = np.repeat(part.starts, n), np.repeat(part.stops, n), np.tile(np.arange(n), len(part))
            parts.append(self.chains.score(self.score_frames(part.utterances), *arcs))
        return np.concatenate(parts).reshape(-1, n)

    def score_arcs(self, arcs: Segments, labels: IndexArray, frames: FloatArray | None) -> Float64Array:
        assert self.chains is not None
        frames = self.score_frames(arcs.utterances) if frames is None else frames
        return self.chains.score(frames, arcs.starts, arcs.stops, labels)


def with_early_exits(exits: Float64Array, lengths: IndexArray, labels: IndexArray) -> Float64Array:
    """Let a segment end in any state, about as often as its label's examples had fewer frames than states."""
    n, n_states = exits.shape
    share = (np.bincount(labels, lengths < n_states, n) + 1e-3) / (np.bincount(labels, minlength=n) + 1)
    return np.where(exits > -np.inf, exits, EARLY_EXIT_SCALE * np.log(share)[:, None])
