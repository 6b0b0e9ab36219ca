"""The stretches that label files leave out, as most TextGrids do silence, learnt as a label of their own.

Recognition and alignment account for every frame, so without it they would fill each pause with labels.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from thmm_ext.speech.corpus import Utterance

GAP = ""  # no label file can give this label
SHORTEST = 5  # frames; less comes from rounding
LEAST_SHARE = 0.02  # of all frames
_DECISIVE = 1e6  # nats


def worth_learning(recordings: Iterable[tuple[Any, int]]) -> bool:
    """Whether recordings with these bounds and numbers of frames leave enough unlabelled."""
    unlabelled = total = 0
    for bounds, n_frames in recordings:
        if bounds is not None:
            lengths = np.diff(_stretches(bounds, n_frames)[::2])
            unlabelled, total = unlabelled + lengths[lengths >= SHORTEST].sum(), total + n_frames
    return bool(unlabelled > LEAST_SHARE * total)


def filled(utterance: Utterance) -> Utterance:
    """The utterance with a segment labelled `GAP` in each gap."""
    stretches = _stretches(utterance.bounds, len(utterance.frames))
    labels = [GAP] * len(stretches)
    labels[1::2] = utterance.labels
    kept = np.diff(stretches)[:, 0] >= SHORTEST
    kept[1::2] = True
    return Utterance(utterance.frames, stretches[kept], [labels[i] for i in np.flatnonzero(kept)])


def pause_of(classifier: Any) -> str | None:
    """`GAP`, if the classifier has learnt it."""
    return GAP if GAP in classifier.classes_.tolist() else None


def acoustic_scores(classifier: Any, utterances: Sequence[Utterance]) -> Any:
    """Scores under which any gaps, and no other segments, come out as `GAP`."""
    if pause_of(classifier) is None:
        return classifier.acoustic_scores(utterances)
    utterances = [filled(utterance) for utterance in utterances]
    scores, column = classifier.acoustic_scores(utterances), classifier.classes_.tolist().index(GAP)
    is_gap = np.array([label == GAP for utterance in utterances for label in utterance.labels])
    for own in scores.acoustic.values():
        own[:, column] = -np.inf
        best = own.max(axis=1)
        own[:, column] = np.where(best > -np.inf, best, 0) + np.where(is_gap, _DECISIVE, -_DECISIVE)
    return scores


def without(labels: Iterable[Any]) -> list[Any]:
    return [label for label in labels if label != GAP]


def _stretches(bounds: Any, n_frames: int) -> Any:
    """The bounds of what precedes each segment and of the segment, in turn, and of what follows the last."""
    edges = np.concatenate([[0], bounds.ravel(), [n_frames]])
    return np.column_stack([edges[:-1], edges[1:]])
