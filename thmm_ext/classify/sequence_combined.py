"""Several classifiers of whole sequences, combined by a rule with weights learned on held-out data."""

import copy
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import log_softmax
from sklearn.utils.validation import check_is_fitted

from thmm_ext.classify.calibration import Calibration, fit_calibration
from thmm_ext.classify.combine import RULES, log_combine
from thmm_ext.classify.holdout import as_if_unseen, offsets_in_class
from thmm_ext.classify.segment_params import NamedModels
from thmm_ext.classify.sequence import SequenceClassifier
from thmm_ext.classify.sequence_base import (
    ScoringClassifier,
    distinct,
    known_positions,
    positions,
    read_labels,
)
from thmm_ext.classify.sequence_data import naming
from thmm_ext.classify.sequence_members import Items, is_ours, member_scores, trained
from thmm_ext.classify.verification import Comparison, Verifier
from thmm_ext.classify.weights import apply_weights, fit_temperature, fit_weights
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray, spans
from thmm_ext.inference.validation import as_batch


class CombinedClassifier(Verifier, ScoringClassifier, NamedModels):
    """Calibrated classifiers, joined by a rule of `combine`. One that does not help gets the weight 0.

    Parameters
    ----------
    models : a list, or a mapping by name, of sequence models, SequenceClassifiers, or any estimators with
        `predict_log_proba` or `predict_proba`. Wrap one that is fitted already in `FrozenEstimator`.
    rule : a rule of `combine`.
    weights : one a model, to combine their own probabilities as `combine` does. None learns them.
    validation_fraction : the share of each class that is held out when `fit` gets no `dev`.
    random_state : the seed of that split, and of any sequence model that has none.

    Attributes
    ----------
    weights_, dev_errors_ : by name, each model's weight and its held-out error rate.
    dev_error_ : the held-out error rate of the combination, which is at most the least of those.
    models_ : by name, the fitted classifiers that have a weight.
    """

    def __init__(
        self,
        models: Any,
        rule: str = "product",
        *,
        weights: Any = None,
        validation_fraction: float = 0.2,
        random_state: Any = 0,
    ) -> None:
        self.models, self.rule, self.weights = models, rule, weights
        self.validation_fraction, self.random_state = validation_fraction, random_state

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        dev: tuple[Any, Any] | None = None,
        background: Any = None,
    ) -> Self:
        """`dev` is a pair (X, y) like the data to come. Without one, the models are trained on most of `X`,
        weighed on the rest, and those that help are trained again on all of it.

        `background` goes to each `SequenceClassifier`'s `fit`, and lets the combination verify.
        """
        named, rule = self._named(), arguments.choice("rule", self.rule, RULES)
        if not 0 < arguments.amount("validation_fraction", self.validation_fraction) < 1:
            raise ValueError(f"validation_fraction must lie between 0 and 1, not {self.validation_fraction}.")
        if self.weights is not None:
            log_combine(np.zeros((len(named), 1, 2)), rule, self.weights)
        rng, items = arguments.generator(self.random_state), Items(X, sample_weight)
        seed, labels = int(rng.integers(2**31)), read_labels(y, len(items))
        rows = np.arange(len(items)) if items.weights is None else np.flatnonzero(items.weights)
        if not len(rows):
            raise ValueError("Every sequence has the weight 0, so there is nothing to fit.")
        classes = distinct([labels[row] for row in rows])
        places = positions(labels, classes)

        ours = all(map(is_ours, named.values()))
        order = _outlying(items.batch.take(rows), places[rows], rng) if ours else rng.random(len(rows))
        held, models, unseen = _held_out(places[rows], self.validation_fraction, order), {}, None
        unweighed = self.weights is not None or (dev is None and not held.any())

        def train(names: Any, rows: IndexArray) -> dict[str, Any]:
            options = classes, places, seed, background, unweighed
            return {name: trained(name, named[name], items, rows, *options) for name in names}

        if unweighed:
            weights = np.broadcast_to(1 / len(named) if self.weights is None else self.weights, len(named))
            found = _Weighed(np.array(weights, np.float64), [None] * len(named), 1.0, [], None)
        elif dev is None:
            unseen = train(named, rows[~held]), items, rows[held], places[rows[held]]
            found = _weigh(*unseen, classes, rule)
        elif not isinstance(dev, tuple | list) or len(dev) != 2:
            raise ValueError("dev must be a pair (X, y).")
        else:
            with naming("dev"):
                truth = known_positions(dev[1], len(others := Items(dev[0])), classes)
            models = train(named, rows)
            with naming("dev"):
                found = _weigh(*(unseen := (models, others, None, truth)), classes, rule)
        # Under Dempster-Shafer a given exponent of 0 means full reliability, not absence.
        exponents = rule == "dempster-shafer" and self.weights is not None
        used = [name for name, weight in zip(named, found.weights, strict=True) if weight or exponents]
        fitted = copy.copy(self)
        fitted.__dict__.update(
            threshold_=None,
            strangers_=None,
            models_={name: models[name] for name in used} if models else train(used, rows),
            classes_=classes,
            rule_=rule,
            weights_=dict(zip(named, found.weights.tolist(), strict=True)),
            calibrations_=dict(zip(named, found.calibrations, strict=True)),
            temperature_=found.temperature,
            dev_errors_=dict(zip(named, found.errors, strict=False)),
            dev_error_=found.error,
        )
        verifiable = ours and all(model.background_ is not None for model in fitted.models_.values())
        if verifiable and len(classes) > 1:
            fitted._fit_claims(unseen or (fitted.models_, items, rows, places[rows]), seen=unseen is None)
        self.__dict__.update(vars(fitted))
        return self

    def _fit_claims(self, trial: Any, seen: bool) -> None:
        models, items, rows, truth = trial
        tried = copy.copy(self)
        tried.models_ = {name: models[name] for name in self.models_}
        compared = tried._compared(items.batch if rows is None else items.batch.take(rows))
        if seen:
            compared = compared._replace(
                evidence=as_if_unseen(compared.evidence, truth), ratios=as_if_unseen(compared.ratios, truth)
            )
        self._fit_verifier(compared, truth)

    def enroll(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add the new classes in `y` to every model. Weights and calibrations stay as they are."""
        batch = as_batch(X)
        models = {
            name: copy.copy(model).enroll(batch, y, sample_weight) for name, model in self._ours().items()
        }
        self.__dict__.update(models_=models, classes_=next(iter(models.values())).classes_)
        return self

    def _ours(self) -> dict[str, SequenceClassifier]:
        check_is_fitted(self)
        for name, model in self.models_.items():
            if not isinstance(model, SequenceClassifier):
                raise ValueError(
                    f"The model {name!r} is no SequenceClassifier, so it cannot enroll or verify."
                )
        return self.models_

    def _compared(self, X: Any) -> Comparison:
        batch = as_batch(X)
        parts = [model._compared(batch) for model in self._ours().values()]
        weights = np.array([self.weights_[name] or 1.0 for name in self.models_])
        ratios, likelihoods = (
            np.average([getattr(part, field) for part in parts], axis=0, weights=weights)
            for field in ("ratios", "likelihoods")
        )
        priors = np.maximum(next(iter(self.models_.values())).class_prior_, 1e-300)
        evidence = self._log_scores(batch) - np.log(priors)
        return parts[0]._replace(evidence=evidence, ratios=ratios, likelihoods=likelihoods)

    def _log_scores(self, X: Any) -> Float64Array:
        check_is_fitted(self)
        items, logs = Items(X), []
        for name, model in self.models_.items():
            if (calibration := self.calibrations_[name]) is None:
                logs.append(member_scores(name, model, items, None, self.classes_, raw=False)[0])
            else:
                scores, log_priors = member_scores(name, model, items, None, self.classes_, raw=True)
                logs.append(calibration(scores, items.lengths) + log_priors)
        join = log_combine if self.dev_error_ is None else apply_weights
        return (
            join(logs, self.rule_, np.array([self.weights_[name] for name in self.models_]))
            / self.temperature_
        )


class _Weighed(NamedTuple):
    weights: Float64Array
    calibrations: list[Calibration | None]
    temperature: float
    errors: list[float]
    error: float | None


def _weigh(
    models: dict[str, Any], items: Items, rows: Any, truth: IndexArray, classes: Any, rule: str
) -> _Weighed:
    """Score the held-out items once with each model, and fit everything else to those scores."""
    lengths = items.lengths if rows is None else items.lengths[rows]
    calibrations: list[Any] = []
    logs = []
    for name, model in models.items():
        scores, log_priors = member_scores(name, model, items, rows, classes, raw=True)
        calibrations.append(fit_calibration(scores, lengths, truth, log_priors, wary=True))
        logs.append(log_softmax(calibrations[-1](scores, lengths) + log_priors, axis=1))
    combined = apply_weights(logs, rule, weights := fit_weights(logs, truth, rule))
    *errors, error = (float(np.mean(each.argmax(axis=1) != truth)) for each in (*logs, combined))
    several = len(classes) > 1 and np.count_nonzero(weights) > 1
    return _Weighed(
        weights, calibrations, fit_temperature(combined, truth, wary=True) if several else 1.0, errors, error
    )


def _outlying(batch: Batch, labels: IndexArray, rng: np.random.Generator) -> Float64Array:
    """Each sequence's place along the main direction in which those of one class differ, as speakers do."""
    offsets = offsets_in_class(batch, labels)
    return offsets @ np.linalg.eigh(offsets.T @ offsets)[1][:, -1] * rng.choice([-1, 1])


def _held_out(labels: IndexArray, fraction: float, places: Float64Array) -> np.ndarray:
    """The share of each class with the lowest `places`: at least one item, and never its last."""
    counts, order = np.bincount(labels), np.lexsort((places, labels))
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = spans(0 * counts, counts)
    return ranks < np.minimum(np.maximum(np.round(fraction * counts), 1), counts - 1)[labels]
