"""Carrying a segment classifier's training on over more utterances than memory holds."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from thmm_ext.classify import segment_data as data
from thmm_ext.classify.align import complete, namer
from thmm_ext.classify.segment import SegmentClassifier
from thmm_ext.classify.segment_scorers import REFIT_ITERATIONS, PerLabel
from thmm_ext.classify.segment_split import Labelled
from thmm_ext.inference.batch import IndexArray, offsets_of
from thmm_ext.inference.threads import parallel_map
from thmm_ext.models.base import quietly

Batches = Callable[[], Iterable[tuple[list[Any], list[list[Any]], list[Any]]]]


def refit_in_batches(classifier: SegmentClassifier, batches: Batches) -> None:
    """A few EM iterations of each label's models, and new counts of durations and labels.

    Each call of `batches` gives the whole corpus as (X, y, names), with no label that is new to the
    classifier. Scales and weights stay, as do models that are not one a label.
    """
    scorers = [scorer for scorer in classifier.scorers_.values() if type(scorer) is PerLabel]
    for _ in range(REFIT_ITERATIONS):
        lengths, transcripts = [], []
        for X, y, names in batches():
            utterances, bounds = classifier._utterances(X)
            codes = data.encode(y, classifier.classes_.tolist())
            if any(given is None for given in bounds):
                bounds = [
                    *complete(classifier._search().first, utterances, bounds, codes, namer(names, len(X)))
                ]
            segments = data.as_segments(utterances, bounds)
            labels = data.one_each(codes, segments.offsets)
            for scorer in scorers:
                parallel_map(partial(_summarize, scorer, segments, labels), np.unique(labels).tolist())
            lengths.append(segments.lengths)
            transcripts += codes
        with quietly():
            for scorer in scorers:
                for model in scorer.models:
                    model.from_summaries()
        stops, offsets = np.concatenate(lengths), offsets_of([len(own) for own in transcripts])
        # Only the lengths and the labels are read from here on.
        whole = Labelled(data.Segments(utterances, 0 * stops, stops, offsets), np.concatenate(transcripts))
        for scorer in scorers:
            scorer._find_chains(*whole)
    classifier._count(whole, classifier.smoothing)


def _summarize(scorer: PerLabel, segments: data.Segments, labels: IndexArray, label: int) -> None:
    with quietly():
        scorer.models[label].summarize(scorer._training(segments, labels == label))
