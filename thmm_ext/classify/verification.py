"""Checking a claimed class against the background, and answering "none of these"."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logsumexp

from thmm_ext.classify.evaluation import det_curve, equal_error_rate
from thmm_ext.classify.sequence_base import known_positions, positions, read_labels
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray

SATURATION = 300  # frames, past which more of the same recording says little more about who it is not
NEARER = 1.2  # over the root of the number of classes; it balanced both errors for 2 to 30 speakers
STEADY_FRAMES = 20  # fewer may be alike by chance
FURTHEST, IMPLAUSIBLE = 1e4, -5.0  # nats


class Comparison(NamedTuple):
    """How each class explains each sequence, beside the others and beside the background."""

    evidence: Float64Array  # (sequences, classes): calibrated log-likelihoods, up to a constant for each row
    ratios: Float64Array  # (sequences, classes): log-likelihood ratios to the background, for each frame
    likelihoods: Float64Array  # (sequences, classes): log-likelihoods for each frame, or 0 if there are none
    lengths: IndexArray
    spreads: Float64Array  # (sequences, features): see `spreads_of`

    def nearer(self, true: np.ndarray) -> "Comparison":
        """With the ratios of false claims moved toward those of true ones, to stand for strangers'.

        Another class is in the background, which is then at its best against the claim. A stranger is not, and
        scores higher. The fewer the classes, the more of the background each is.
        """
        ratios = self.ratios.clip(-FURTHEST, FURTHEST)
        gaps = np.maximum(np.median(ratios[true]) - ratios, 0)
        return self._replace(ratios=ratios + ~true * gaps * NEARER / np.sqrt(true.shape[1]))

    def without(self, lost: np.ndarray) -> "Comparison":
        """As if these (sequences, classes) had never been enrolled."""
        return self._replace(
            evidence=np.where(lost, -np.inf, self.evidence), ratios=np.where(lost, -np.inf, self.ratios)
        )


@dataclass(frozen=True)
class Threshold:
    """What a sequence must reach under its best class to be given that class."""

    ratio: float  # the verification score
    floor: float  # the log-likelihood a frame: far from all the data, a ratio only says which model is wider
    spreads: Any = 0.0  # of each feature: hiss, hum or a stuck sensor varies far less than any member did


@dataclass(frozen=True)
class Strangers:
    """A logistic regression from ratios to the log odds of a class against one that was never enrolled."""

    slope: float
    threshold: float

    def __call__(self, compared: Comparison) -> Float64Array:
        margins = np.clip(compared.ratios - self.threshold, -FURTHEST, FURTHEST)
        return self.slope * margins * _reliability(compared.lengths)[:, None]

    @classmethod
    def of(cls, compared: Comparison, true: np.ndarray) -> Self:
        """Every other class plays a stranger. Both sides weigh the same, and each has one item's doubt."""
        ratios = np.clip(compared.ratios, -FURTHEST, FURTHEST)
        reliability = _reliability(compared.lengths)[:, None]
        usual, middle = reliability.mean(), (np.median(ratios[true]) + np.median(ratios[~true])) / 2
        unit = float(np.median(np.abs(ratios[true] - middle))) or 1.0
        margins = ((ratios - middle) / unit).clip(-5, 5)  # one wild score must not set the slope
        inputs = (np.array([margins, np.full(true.shape, -1)]) * reliability / usual).reshape(2, -1)
        doubt = 1 / (true.sum() + 2)
        weights = np.where(true, 1 / true.sum(), 1 / (~true).sum()).ravel()
        targets = np.where(true, 1 - doubt, doubt * true.sum() / (~true).sum()).ravel()

        def objective(values: Float64Array) -> tuple[float, Float64Array]:
            odds = np.einsum("k,kn->n", values, inputs)
            loss = (weights * (np.logaddexp(0, odds) - targets * odds)).sum()
            return loss, np.einsum("kn,n->k", inputs, weights * (expit(odds) - targets))

        slope, offset = minimize(objective, [1.0, 0.0], jac=True, bounds=[(1e-3, 100), (-100, 100)]).x
        return cls(float(slope / unit / usual), float(middle + unit * offset / slope))


class Verifier:
    """The methods of a classifier that rest on its background model."""

    classes_: np.ndarray
    threshold_: Threshold | None = None
    strangers_: Strangers | None = None

    def _compared(self, X: Any) -> Comparison:
        raise NotImplementedError

    def _claim_scores(self, compared: Comparison) -> Float64Array:
        return self._log_odds(compared)

    def _log_odds(self, compared: Comparison) -> Float64Array:
        if self.strangers_ is None:
            raise ValueError(
                "This classifier is not calibrated to verify. Fit it again with two classes or more, or call "
                "fit_threshold with members and outsiders."
            )
        # An impostor is taken to be another class or a stranger, with even odds.
        return np.log(2) - np.logaddexp(-_against_others(compared.evidence), -self.strangers_(compared))

    def verify(self, X: Any, claims: Any = None) -> Float64Array:
        """The calibrated log-likelihood ratio of each claim being true to its being false: accept it above 0.

        Gives (sequences, classes) or, with one claimed label a sequence, (sequences,).
        """
        compared = self._compared(X)
        odds = self._log_odds(compared)
        return self._claimed(np.where(self._plausible(compared), odds, np.minimum(odds, IMPLAUSIBLE)), claims)

    def verification_scores(self, X: Any, claims: Any = None) -> Float64Array:
        """The scores that `identify` and `equal_error_rate` rest on, which here are those of `verify`."""
        return self.verify(X, claims)

    def _plausible(self, compared: Comparison) -> np.ndarray:
        """(sequences, classes): whether each is near enough to what was held out for a ratio to mean anything."""
        assert self.threshold_ is not None
        varied = (compared.spreads >= self.threshold_.spreads).all(axis=1, keepdims=True)
        return varied & (compared.likelihoods >= self.threshold_.floor)

    def _claimed(self, scores: Float64Array, claims: Any) -> Float64Array:
        if claims is None:
            return scores
        return scores[np.arange(len(scores)), known_positions(claims, len(scores), self.classes_)]

    def equal_error_rate(self, X: Any, y: Any) -> float:
        """That of every sequence claiming every class. A label outside `classes_` marks an outsider."""
        return equal_error_rate_of(self.verification_scores(X), y, self.classes_)

    def fit_threshold(self, X: Any, y: Any, false_accepts: float | None = None) -> Self:
        """Set the threshold of `identify` on held-out sequences, to let in that share of outsiders or, by
        default, as many as the members it turns away. `verify` is calibrated on them too.

        A label outside `classes_` marks an outsider. If there is none, each sequence plays one too, with its
        own class taken away.
        """
        if false_accepts is not None and arguments.amount("false_accepts", false_accepts) >= 1:
            raise ValueError(f"false_accepts is a share below 1, not {false_accepts}.")
        compared = self._compared(X)
        self._fit_verifier(compared, _truth(y, len(compared.ratios), self.classes_), false_accepts)
        return self

    def _fit_verifier(
        self, compared: Comparison, true: np.ndarray, false_accepts: float | None = None
    ) -> None:
        """`true` marks each sequence's class in (sequences, classes), or is its number."""
        true = true if true.ndim == 2 else true[:, None] == np.arange(compared.ratios.shape[1])
        outside = ~true.any(axis=1)
        strange = compared if outside.any() else compared.nearer(true)
        self.strangers_ = Strangers.of(strange, true)
        rivals = self._claim_scores(strange.without(true)).max(axis=1)
        members = _bounded(self._claim_scores(compared)[true])
        outsiders = _bounded(rivals[outside] if outside.any() else rivals)
        accepts, rejects, thresholds = det_curve(members, outsiders)
        first = int(np.argmax(accepts <= (rejects if false_accepts is None else false_accepts)))
        # Any value since the last score gives the same errors here, and the middle is the safest elsewhere.
        below = thresholds[max(first - 1, 0)]
        ratio = (below + thresholds[first]) / 2 if thresholds[first] < np.inf else np.nextafter(below, np.inf)
        own = _bounded(compared.likelihoods[true])
        floor, least = own.min() - max(np.ptp(own), 1.0), compared.spreads[~outside].min(axis=0)
        self.threshold_ = Threshold(float(ratio), float(floor), np.where(least < np.inf, least / 3, 0))

    def identify(self, X: Any, unknown: Any = None) -> np.ndarray:
        """Each sequence's likeliest label, or `unknown` if that class does not reach the threshold."""
        compared, threshold = self._compared(X), self.threshold_
        if threshold is None:
            raise ValueError("identify needs a threshold. Call fit_threshold on held-out sequences first.")
        if unknown in self.classes_.tolist():
            raise ValueError(f"{unknown!r} is the label of a class. Give another as unknown.")
        rows, best = np.arange(len(compared.lengths)), compared.evidence.argmax(axis=1)
        known = self._claim_scores(compared)[rows, best] >= threshold.ratio
        known &= self._plausible(compared)[rows, best]
        answers = np.fromiter([*self.classes_.tolist(), unknown], object)
        return answers[np.where(known, best, -1)]


def equal_error_rate_of(scores: Float64Array, y: Any, classes: np.ndarray) -> float:
    """That of (sequences, classes) scores, where `y` has each sequence's label."""
    true = _truth(y, len(scores), classes)
    return equal_error_rate(_bounded(scores[true]), _bounded(scores[~true]))


def _truth(y: Any, n: int, classes: np.ndarray) -> np.ndarray:
    true = positions(read_labels(y, n), classes)[:, None] == np.arange(len(classes))
    if true.all() or not true.any():
        raise ValueError(
            "The labels must hold both one that was trained, and another that can be an impostor."
        )
    return true


def spreads_of(batch: Batch) -> Float64Array:
    """(sequences, features): each feature's range within each sequence, or inf where there are too few values."""
    starts = batch.offsets[:-1]
    highest, lowest = (extreme.reduceat(batch.frames, starts) for extreme in (np.fmax, np.fmin))
    counts = np.add.reduceat(~np.isnan(batch.frames), starts) if batch.gaps else batch.lengths[:, None]
    return np.where(counts >= STEADY_FRAMES, highest.astype(np.float64) - lowest, np.inf)


def _against_others(evidence: Float64Array) -> Float64Array:
    """Each class's log-likelihood less the log of the mean likelihood of the other classes."""
    rows, best = np.arange(len(evidence)), evidence.argmax(axis=1)
    top = evidence[rows, best]
    evidence = np.maximum(evidence - np.where(np.isfinite(top), top, 0)[:, None], -FURTHEST)
    others = np.log(np.maximum(np.exp(evidence).sum(axis=1, keepdims=True) - np.exp(evidence), 1e-300))
    rest = evidence.copy()
    rest[rows, best] = -FURTHEST
    others[rows, best] = logsumexp(rest, axis=1)  # the subtraction has lost this one
    return evidence - others + np.log(max(evidence.shape[1] - 1, 1))


def _reliability(lengths: IndexArray) -> Float64Array:
    return np.sqrt(lengths / (1 + lengths / SATURATION))


def _bounded(scores: Float64Array) -> Float64Array:
    return np.clip(scores, -1e300, 1e300)
