"""Checking a claimed class against the background, and answering "none of these"."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from thmm_ext.classify.evaluation import det_curve, equal_error_rate
from thmm_ext.classify.sequence_base import known_positions, positions, read_labels
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Float64Array, IndexArray


class Scored(NamedTuple):
    scores: Float64Array  # (sequences, classes), and then any background
    lengths: IndexArray
    numbers: IndexArray  # what errors call each sequence


@dataclass(frozen=True)
class Threshold:
    """What a sequence must reach under its best class, for each frame, to be given that class."""

    ratio: float  # of the log-likelihood over the background's
    floor: float  # of the log-likelihood: far from all the data, a ratio only says which model is wider


class Verifier:
    """The methods of a classifier that rest on its background model."""

    background_: Any
    classes_: np.ndarray
    threshold_: Threshold | None

    def _scored(self, X: Any, background: bool = False) -> Scored:
        raise NotImplementedError

    def _per_frame(self, X: Any) -> tuple[Float64Array, Float64Array]:
        """(sequences, classes): the log-likelihood ratios, and the log-likelihoods."""
        check_is_fitted(self)
        if self.background_ is None:
            raise ValueError(
                "Verification needs a background model. Fit with adapt=True, or pass background=X to fit."
            )
        scores, lengths, _ = self._scored(X, background=True)
        classes, background = np.hsplit(scores / lengths[:, None], [-1])
        return classes - np.where(classes == -np.inf, 0, background), classes

    def verification_scores(self, X: Any, claims: Any = None) -> Float64Array:
        """The log-likelihood ratio of class to background for each frame: (sequences, classes) or, with one
        claimed label a sequence, (sequences,)."""
        ratios = self._per_frame(X)[0]
        if claims is None:
            return ratios
        return ratios[np.arange(len(ratios)), known_positions(claims, len(ratios), self.classes_)]

    def equal_error_rate(self, X: Any, y: Any) -> float:
        """That of every sequence claiming every class. A label outside `classes_` marks an outsider."""
        ratios = self._per_frame(X)[0]
        true = self._truth(y, ratios)
        return equal_error_rate(_bounded(ratios[true]), _bounded(ratios[~true]))

    def fit_threshold(self, X: Any, y: Any, false_accepts: float | None = None) -> Self:
        """Set the threshold of `identify` on held-out sequences, to let in that share of outsiders or, by
        default, as many as the members it turns away.

        A label outside `classes_` marks an outsider. If there is none, each sequence plays one too, with its
        own class taken away.
        """
        if false_accepts is not None and arguments.amount("false_accepts", false_accepts) >= 1:
            raise ValueError(f"false_accepts is a share below 1, not {false_accepts}.")
        ratios, likelihoods = self._per_frame(X)
        true = self._truth(y, ratios)
        outside, rivals = ~true.any(axis=1), np.where(true, -np.inf, ratios).max(axis=1)
        members, outsiders = _bounded(ratios[true]), _bounded(rivals[outside] if outside.any() else rivals)
        accepts, rejects, thresholds = det_curve(members, outsiders)
        first = int(np.argmax(accepts <= (rejects if false_accepts is None else false_accepts)))
        # Any value since the last score gives the same errors here, and the middle is the safest elsewhere.
        below = thresholds[max(first - 1, 0)]
        ratio = (below + thresholds[first]) / 2 if thresholds[first] < np.inf else np.nextafter(below, np.inf)
        own = _bounded(likelihoods[true])
        self.threshold_ = Threshold(float(ratio), float(own.min() - max(np.ptp(own), 1.0)))
        return self

    def identify(self, X: Any, unknown: Any = None) -> np.ndarray:
        """Each sequence's likeliest label, or `unknown` if that class does not reach the threshold."""
        ratios, likelihoods = self._per_frame(X)
        if self.threshold_ is None:
            raise ValueError("identify needs a threshold. Call fit_threshold on held-out sequences first.")
        if unknown in self.classes_.tolist():
            raise ValueError(f"{unknown!r} is the label of a class. Give another as unknown.")
        known = (ratios.max(axis=1) >= self.threshold_.ratio) & (
            likelihoods.max(axis=1) >= self.threshold_.floor
        )
        answers = np.fromiter([*self.classes_.tolist(), unknown], object)
        return answers[np.where(known, likelihoods.argmax(axis=1), -1)]

    def _truth(self, y: Any, ratios: Float64Array) -> np.ndarray:
        true = positions(read_labels(y, len(ratios)), self.classes_)[:, None] == np.arange(ratios.shape[1])
        if true.all() or not true.any():
            raise ValueError(
                "y must hold both a label that was trained, and another that can be an impostor."
            )
        return true


def _bounded(scores: Float64Array) -> Float64Array:
    return np.clip(scores, -1e300, 1e300)
