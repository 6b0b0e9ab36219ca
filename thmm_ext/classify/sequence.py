"""Classifying whole sequences with one generative model a class."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from thmm_ext.classify.per_class import fit_classes, score_per_class
from thmm_ext.classify.sequence_base import ScoringClassifier, class_priors, distinct, positions, read_labels
from thmm_ext.classify.sequence_data import ClassData, each_batch, in_batches, in_memory
from thmm_ext.emissions.probabilities import log
from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.validation import as_batch


class SequenceClassifier(ScoringClassifier):
    """Bayes' rule over a copy of `model` for each class."""

    def __init__(self, model, *, priors=None, random_state=None) -> None:
        self.model, self.priors, self.random_state = model, priors, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        batch = as_batch(X, sample_weight=sample_weight)
        classes = distinct(labels := read_labels(y, len(batch)))
        return self._fit(in_memory(batch, positions(labels, classes), len(classes), classes.tolist()))

    def fit_batches(self, sources: Mapping[Any, Any]) -> Self:
        names = distinct(list(sources)).tolist()
        return self._fit(in_batches([sources[name] for name in names], names))

    def _fit(self, data: ClassData) -> Self:
        classes = distinct(data.names)
        prior = class_priors(self.priors, classes, data.counts)
        self.models_ = fit_classes(
            self.model, data, data.typical_variance(), data.largest_values(), self.random_state
        )
        self.classes_, self.class_prior_ = classes, prior
        self.n_features_in_, self.columns_ = data.n_features, data.columns
        return self

    def log_likelihoods(self, X: Any) -> Float64Array:
        check_is_fitted(self)
        return np.vstack(each_batch(X, self.n_features_in_, self.columns_, lambda b: score_per_class(self.models_, b)))

    def _log_scores(self, X: Any) -> Float64Array:
        scores = self.log_likelihoods(X) + log(self.class_prior_)
        if not (fits := np.isfinite(scores.max(axis=1))).all():
            raise ValueError(f"No class fits sequence {fits.argmin()}.")
        return scores
