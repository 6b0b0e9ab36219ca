"""The trial by which a `SequenceClassifier` learns how its models do on sequences that they have not seen."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from thmm_ext.classify import holdout
from thmm_ext.classify.per_class import score_per_class
from thmm_ext.classify.sequence_data import ClassData, in_memory
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray, join
from thmm_ext.models.temporal_hmm import TemporalHMM

FEWEST_CLASSES, SHARE_OF_CLASSES = 24, 0.2  # that are tried, if there are more
CLASS_FRAMES = 20_000


class Scored(NamedTuple):
    scores: Float64Array  # (sequences, classes), and then any background
    lengths: IndexArray
    numbers: IndexArray  # what errors call each sequence
    spreads: Float64Array  # (sequences, features) beside a background; otherwise no columns


class Trial(NamedTuple):
    scored: Scored
    labels: IndexArray
    tried: np.ndarray  # (classes,): whether each was trained without the held-out sequences


def run_trial(classifier: Any, data: ClassData, train: Callable[[ClassData], Any]) -> Trial:
    """Scores of held-out sequences, from classifiers that `train` fits as the fitted `classifier` was."""
    rng, verifying = np.random.default_rng(0), classifier.background_ is not None
    # Two numbers are wanted of it, for which some of many classes will do.
    classes = np.sort(rng.permutation(len(data))[: max(FEWEST_CLASSES, int(SHARE_OF_CLASSES * len(data)))])
    tried, (batch, labels) = np.isin(np.arange(len(data)), classes), _sample(data, classes)
    if in_parts := not _has_a_set_order(classifier.models_[0]):
        batch, labels = holdout.divided(batch, labels)

    def fold(held: IndexArray) -> tuple[Scored, IndexArray]:
        rest, unseen, truths = np.setdiff1d(np.arange(len(batch)), held), batch.take(held), labels[held]
        own = train(in_memory(batch.take(rest), labels[rest], len(classes), [data.names[k] for k in classes]))
        if in_parts:
            unseen, owners = holdout.excerpts(unseen, rng)
            truths = truths[owners]
        found = own._scored(unseen, background=verifying)
        scores = np.full((len(unseen), len(data) + verifying), -np.inf)
        scores[:, np.append(tried, [True] * verifying).astype(bool)] = found.scores
        if verifying and not tried.all():  # a stranger's best score depends on how many classes there are
            others = np.flatnonzero(~tried)
            scores[:, others] = score_per_class([classifier.models_[k] for k in others], unseen)
        return found._replace(scores=scores), classes[truths]

    parts = []
    for held in holdout.folds(batch, labels, rng, severe=False):
        with suppress(ValueError):  # what is left of scant data may be too little for the model
            parts.append(fold(held))
    if sum(len(truths) for _, truths in parts) >= holdout.FEWEST_HELD:
        found = Scored(*map(np.concatenate, zip(*(scored for scored, _ in parts), strict=True)))
        truths = np.concatenate([truths for _, truths in parts])
    else:
        found, truths = classifier._scored(batch, background=verifying), classes[labels]
        found.scores[:, : len(data)] = holdout.as_if_unseen(found.scores[:, : len(data)], truths)
    # Where even a sequence's own class rules it out, no scale can help.
    usable = np.isfinite(found.scores[np.arange(len(truths)), truths]) & (classifier.class_prior_[truths] > 0)
    return Trial(Scored(*(field[usable] for field in found)), truths[usable], tried)


def _sample(data: ClassData, classes: IndexArray) -> tuple[Batch, IndexArray]:
    """Distinct sequences of these classes, and each one's place among the classes."""
    samples = [data.source(k).sample(CLASS_FRAMES) for k in classes]
    weights = np.concatenate([np.ones(len(own)) if own.weights is None else own.weights for own in samples])
    pooled = replace(join([replace(own, weights=None, numbers=None) for own in samples]), weights=weights)
    return holdout.without_repeats(pooled, np.repeat(np.arange(len(classes)), [len(own) for own in samples]))


def _has_a_set_order(model: Any) -> bool:
    """Whether it is an HMM that never goes back, to which a stretch of a sequence is not as good as the whole."""
    return isinstance(model, TemporalHMM) and len(model.edges) > 1 and not model.edges.exp().tril(-1).any()
