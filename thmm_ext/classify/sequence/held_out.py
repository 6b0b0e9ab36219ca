"""Cross-validation scores of a `SequenceClassifier`, on which it calibrates itself."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from thmm_ext.classify.holdout import MIN_HELD, Labelled, discounted
from thmm_ext.classify.sequence.data import ClassData, concatenated, in_memory
from thmm_ext.classify.sequence.per_class import Scored, score_per_class
from thmm_ext.inference.batch import IndexArray
from thmm_ext.models.hmm.model import TemporalHMM

MIN_CLASSES, SHARE_OF_CLASSES = 24, 0.2  # that are cross-validated: enough to fit two numbers
CLASS_FRAMES = 20_000


def held_out_scores(
    classifier: Any, data: ClassData, train: Callable[[ClassData], Any]
) -> tuple[Scored, IndexArray, IndexArray]:
    """The scores and labels of held-out sequences, and the classes that `train` refitted without them."""
    rng, with_ubm = np.random.default_rng(0), classifier.background_ is not None
    classes = np.sort(rng.permutation(len(data))[: max(MIN_CLASSES, int(SHARE_OF_CLASSES * len(data)))])
    others, names = np.delete(np.arange(len(data)), classes), [data.names[k] for k in classes]
    sample = sample_of(data, classes).deduplicated()
    if ergodic := not _is_left_right(classifier.models_[0]):
        sample = sample.divided()

    def fold(held: IndexArray) -> tuple[Scored, IndexArray]:
        refitted = train(in_memory(*sample.without(held), len(classes), names))
        test = sample.take(held).with_excerpts(rng) if ergodic else sample.take(held)
        found = refitted._scored(test.batch, with_ubm)
        scores = np.full((len(test.labels), len(data)), -np.inf)
        scores[:, classes] = found.scores
        if with_ubm and len(others):  # an impostor's best score depends on how many classes there are
            scores[:, others] = score_per_class([classifier.models_[k] for k in others], test.batch)
        return found._replace(scores=scores), classes[test.labels]

    parts = []
    for held in sample.folds(rng, always_cluster=False):
        with suppress(ValueError):  # what is left of scant data may be too little for the model
            parts.append(fold(held))
    if sum(len(labels) for _, labels in parts) >= MIN_HELD:
        found, labels = map(concatenated, zip(*parts, strict=True))
    else:
        found, labels = classifier._scored(sample.batch, with_ubm), classes[sample.labels]
        found = found._replace(scores=discounted(found.scores, labels))
    # Where even a sequence's own class rules it out, no scale can help.
    usable = np.isfinite(found.scores[np.arange(len(labels)), labels]) & (classifier.class_prior_[labels] > 0)
    return Scored(*(field[usable] for field in found)), labels[usable], classes


def sample_of(data: ClassData, classes: Iterable[int]) -> Labelled:
    """Up to `CLASS_FRAMES` of each of these classes, labelled by their place among them."""
    return Labelled.join([_sample(data, k, code) for code, k in enumerate(classes)])


def _sample(data: ClassData, k: int, code: int) -> Labelled:
    batch = data.source(k).sample(CLASS_FRAMES)
    weights = np.ones(len(batch)) if batch.weights is None else batch.weights
    return Labelled(replace(batch, weights=weights, numbers=None), np.full(len(batch), code))


def _is_left_right(model: Any) -> bool:
    """Such a model cannot score an excerpt of a sequence."""
    return isinstance(model, TemporalHMM) and len(model.edges) > 1 and not model.edges.exp().tril(-1).any()
