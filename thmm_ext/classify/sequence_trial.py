"""The trial by which a `SequenceClassifier` learns how its models do on sequences that they have not seen."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from thmm_ext.classify import holdout
from thmm_ext.classify.per_class import score_per_class
from thmm_ext.classify.sequence_data import ClassData, in_memory
from thmm_ext.inference.batch import Float64Array, IndexArray, join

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
    tried, samples = (
        np.isin(np.arange(len(data)), classes),
        [data.source(k).sample(CLASS_FRAMES) for k in classes],
    )
    labels = np.repeat(np.arange(len(classes)), [len(sample) for sample in samples])
    weights = np.concatenate([np.ones(len(own)) if own.weights is None else own.weights for own in samples])
    pooled = replace(join([replace(own, weights=None, numbers=None) for own in samples]), weights=weights)
    batch, labels = holdout.without_repeats(pooled, labels)
    if in_parts := _explains_parts(classifier.models_[0]):
        batch, labels = holdout.divided(batch, labels)

    def scored(own: Any, unseen: Any) -> Scored:
        found = own._scored(unseen := replace(unseen, weights=None), background=verifying)
        scores = np.full((len(unseen), len(data) + verifying), -np.inf)
        scores[:, np.append(classes, len(data))[: len(classes) + verifying]] = found.scores
        if verifying and not tried.all():  # a stranger's best score depends on how many classes there are
            others = np.flatnonzero(~tried)
            scores[:, others] = score_per_class([classifier.models_[k] for k in others], unseen)
        return found._replace(scores=scores)

    parts, truths = [], []
    for held in (
        folds
        if sum(map(len, folds := holdout.folds(batch, labels, rng, severe=False))) >= holdout.FEWEST_HELD
        else ()
    ):
        rest = np.setdiff1d(np.arange(len(batch)), held)
        own = train(in_memory(batch.take(rest), labels[rest], len(classes), [data.names[k] for k in classes]))
        unseen, owners = (
            holdout.excerpts(batch.take(held), rng) if in_parts else (batch.take(held), slice(None))
        )
        parts.append(scored(own, unseen))
        truths.append(classes[labels[held][owners]])
    if not parts:
        found, truth = classifier._scored(batch, background=verifying), classes[labels]
        found.scores[:, : len(data)] = holdout.as_if_unseen(found.scores[:, : len(data)], truth)
    else:
        found, truth = Scored(*map(np.concatenate, zip(*parts, strict=True))), np.concatenate(truths)
    # Where even a sequence's own class rules it out, no scale can help.
    usable = np.isfinite(found.scores[np.arange(len(truth)), truth]) & (classifier.class_prior_[truth] > 0)
    return Trial(Scored(*(field[usable] for field in found)), truth[usable], tried)


def _explains_parts(model: Any) -> bool:
    """Whether a stretch of a sequence is as good as the whole to it, as to a model with no set order."""
    edges = getattr(model, "edges", None)
    return edges is None or bool(edges.isfinite().all())
