"""What classifiers of whole sequences share: labels of any kind, priors, and answers from log scores."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin

from thmm_ext.inference.batch import Float64Array, IndexArray


class ScoringClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that gives each class a log score whose softmax is the posterior."""

    classes_: np.ndarray

    def _log_scores(self, X: Any) -> Float64Array:
        """(sequences, classes), with a finite maximum in every row."""
        raise NotImplementedError

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each sequence."""
        best = self._log_scores(X).argmax(axis=1)
        return self.classes_[best]

    def predict_log_proba(self, X: Any) -> Float64Array:
        """(sequences, classes), in the order of `classes_`."""
        return log_softmax(self._log_scores(X), axis=1)

    def predict_proba(self, X: Any) -> Float64Array:
        """(sequences, classes), in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def decision_function(self, X: Any) -> Float64Array:
        """The log posteriors or, for two classes, the log odds of the second."""
        logs = self.predict_log_proba(X)
        return logs[:, 1] - logs[:, 0] if logs.shape[1] == 2 else logs

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of sequences that get their label. One that training never saw is an error."""
        best = self._log_scores(X).argmax(axis=1)
        right = best == positions(read_labels(y, len(best)), self.classes_)
        return float(np.average(right, weights=sample_weight))


def read_labels(y: Any, n: int) -> list[Any]:
    """`y` as n hashable Python values."""
    if isinstance(y, str | bytes | Mapping) or not hasattr(y, "__iter__"):
        raise ValueError(f"y must be a list with one label a sequence, not {type(y).__name__}.")
    if len(shape := getattr(y, "shape", ())) > 1:
        if tuple(shape[1:]) != (1,):
            raise ValueError(f"y has shape {tuple(shape)}, but must hold one label a sequence.")
        y = (y.to_numpy() if hasattr(y, "columns") else y)[:, 0]
    values = y.tolist() if hasattr(y, "tolist") else y
    labels = [label.item() if getattr(label, "ndim", None) == 0 else label for label in values]
    if len(labels) != n:
        raise ValueError(f"X has {n} sequences, but y has {len(labels)} labels.")
    for i, label in enumerate(labels):
        try:
            usable = bool(label == label) and label in {label}
        except (TypeError, ValueError):
            usable = False
        if not usable:
            raise ValueError(
                f"sequence {i} has the label {label!r}. Give a string, a number or a tuple, or leave it out."
            )
    return labels


def distinct(labels: list[Any]) -> np.ndarray:
    """The classes in order, as an array that gives each label back unchanged."""
    found: list[Any] = list(dict.fromkeys(labels))
    try:
        found = sorted(found)
    except TypeError:  # labels of several types
        found.sort(key=lambda label: (type(label).__name__, repr(label)))
    plain = set(map(type, found)) in ({str}, {int}, {float}, {bool})
    if plain and (array := np.array(found)).tolist() == found:
        return array
    return np.fromiter(found, object, len(found))


def positions(labels: list[Any], classes: np.ndarray) -> IndexArray:
    """Each label's place among the classes, or -1."""
    places = {label: k for k, label in enumerate(classes.tolist())}
    return np.array([places.get(label, -1) for label in labels], np.int64)


def known_positions(y: Any, n: int, classes: np.ndarray) -> IndexArray:
    """Each label's place among the classes, all of which it must be one of."""
    places = positions(labels := read_labels(y, n), classes)
    if n and places[i := int(places.argmin())] < 0:
        raise ValueError(f"sequence {i} has the label {labels[i]!r}, which training never saw. Leave it out.")
    return places


def new_classes(classes: np.ndarray, added: list[Any]) -> tuple[np.ndarray, IndexArray]:
    """The classes after enrolling some, and where each stands among the old ones followed by the added."""
    if taken := [label for label in added if label in classes.tolist()]:
        raise ValueError(f"{taken[0]!r} is a class already. Enroll under a new label, or fit again.")
    everyone = distinct(labels := [*classes.tolist(), *added])
    return everyone, np.argsort(positions(labels, everyone))


def class_priors(priors: Any, classes: np.ndarray, counts: Float64Array) -> Float64Array:
    """One probability a class from a classifier's `priors` argument."""
    if priors is None:
        return counts / counts.sum()
    if isinstance(priors, str) and priors == "uniform":
        return np.full(len(classes), 1 / len(classes))
    if hasattr(priors, "keys"):
        if missing := [label for label in classes.tolist() if label not in priors]:
            raise ValueError(f"priors has no value for the class {missing[0]!r}.")
        priors = [priors[label] for label in classes.tolist()]
    values = np.array([] if isinstance(priors, str) else priors, np.float64)
    if values.shape != classes.shape or not ((values >= 0).all() and 0 < values.sum() < np.inf):
        raise ValueError(
            f'priors is {priors!r}, but must be None, "uniform", or a number of at least 0 for each of the '
            f"{len(classes)} classes, not all 0."
        )
    return values / values.sum()
