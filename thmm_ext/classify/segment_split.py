"""The development data of a segment classifier: given by the user, or held out of training."""

from typing import Any, NamedTuple

import numpy as np

from thmm_ext.classify.align import complete
from thmm_ext.classify.segment_data import Segments, as_segments, one_each, split
from thmm_ext.classify.segment_scorers import small_hmms
from thmm_ext.inference.batch import Batch, IndexArray

FEW_UTTERANCES = 20  # fewer are cut into pieces, so that some of each can be held out


class Labelled(NamedTuple):
    segments: Segments
    labels: IndexArray  # (segments,); -1 for one that training never saw

    @property
    def transcripts(self) -> list[IndexArray]:
        return split(self.labels, self.segments.offsets)

    def take(self, utterances: IndexArray) -> "Labelled":
        return Labelled(self.segments.take(utterances), self.labels[self.segments.rows(utterances)])

    def divided(self, most: int) -> "Labelled":
        return Labelled(self.segments.divided(most), self.labels)


def hold_out(whole: Labelled, fraction: float, rng: np.random.Generator) -> tuple[Labelled, Labelled | None]:
    """The parts to train and to develop on. Training keeps at least half of every label's examples."""
    few = len(whole.segments.utterances) < FEW_UTTERANCES
    pieces = whole.divided(max(len(whole.labels) // FEW_UTTERANCES, 10)) if few else whole
    transcripts, totals = pieces.transcripts, np.bincount(whole.labels)
    left, wanted, chosen = totals, np.ceil(fraction * len(transcripts)), np.zeros(len(transcripts), bool)
    for utterance in rng.permutation(len(transcripts)):
        if not wanted:
            break
        after = left - np.bincount(transcripts[utterance], minlength=len(totals))
        if (2 * after >= totals).all():
            left, wanted, chosen[utterance] = after, wanted - 1, True
    if not chosen.any():
        return whole, None
    return pieces.take(np.flatnonzero(~chosen)), pieces.take(np.flatnonzero(chosen))


def with_times(
    utterances: Batch, bounds: list[Any], transcripts: list[IndexArray], train: Labelled, seed: int
) -> Labelled:
    """Development data as segments. Utterances without times are aligned by HMMs of the training data."""
    if any(given is None for given in bounds):
        scorer = small_hmms(8, 10, seed).fit(*train, int(train.labels.max()) + 1)
        pairs = zip(transcripts, bounds, strict=True)  # a label that training never saw cannot be aligned
        transcripts = [own[own >= 0] if given is None else own for own, given in pairs]
        for number, own in enumerate(transcripts):
            if not len(own):
                raise ValueError(f"development utterance {number}: it has no label that training saw.")
        bounds = complete(scorer, utterances, bounds, transcripts, "development utterance {}".format)
    segments = as_segments(utterances, bounds)
    return Labelled(segments, one_each(transcripts, segments.offsets))
