"""Classifying whole sequences with one generative model a class."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from thmm_ext.classify import discriminative
from thmm_ext.classify.background import background_model, check_codebook, on_codebook
from thmm_ext.classify.calibration import Calibration, fit_calibration, needed_calibration
from thmm_ext.classify.per_class import each_class, fit_classes, fresh, largest_symbols, score_per_class
from thmm_ext.classify.sequence_base import (
    ScoringClassifier,
    class_priors,
    distinct,
    known_positions,
    new_classes,
)
from thmm_ext.classify.sequence_data import (
    ClassData,
    aligned,
    checked_source,
    from_labels,
    from_sources,
    weighted,
)
from thmm_ext.classify.sequence_trial import Scored, run_trial
from thmm_ext.classify.verification import Comparison, Verifier, spreads_of
from thmm_ext.emissions.probabilities import log
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch, Float64Array
from thmm_ext.inference.validation import as_batch
from thmm_ext.models.base import SequenceModel
from thmm_ext.models.revision import adapted
from thmm_ext.training.adaptation import RELEVANCE, held_parameters


class SequenceClassifier(Verifier, ScoringClassifier):
    """Bayes' rule over one copy of `model` a class. Labels may be any hashable values.

    Parameters
    ----------
    model : one of our sequence models, a stock pomegranate one, or a distribution of single frames.
    priors : None for the classes' shares of the training sequences, "uniform", a mapping from label to
        probability, or probabilities in the order of `classes_`.
    adapt : train one background model on all classes and adapt it to each by MAP. True adapts everything;
        or name some of "means", "variances", "weights" and "chain".
    relevance : how many frames of a class the background is worth, for each Gaussian.
    adapt_iterations : the EM iterations of each adaptation.
    shared_codebook : all classes keep the components of the background, and train only weights and chains.
    calibration : "held-out" trains again on part of the data, and on the rest fits how far the models' scores
        can be believed. None gives Bayes' rule on the scores as they are.
    random_state : the seed of a `model` that has none.

    Attributes
    ----------
    classes_, models_, class_prior_ : the labels in order, and the model and the prior of each.
    background_ : the background model, or None.
    """

    calibration: str | None = None  # of a file that was saved without this setting

    def __init__(
        self,
        model: Any,
        *,
        priors: Any = None,
        adapt: Any = False,
        relevance: float = RELEVANCE,
        adapt_iterations: int = 1,
        shared_codebook: bool = False,
        calibration: str | None = "held-out",
        random_state: Any = None,
    ) -> None:
        self.model, self.priors, self.random_state = model, priors, random_state
        self.adapt, self.relevance, self.adapt_iterations = adapt, relevance, adapt_iterations
        self.shared_codebook, self.calibration = shared_codebook, calibration

    # Training. Each method changes the classifier in one last step, so a failure leaves it as it was.

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, background: Any = None) -> Self:
        """Train on sequences in memory. One of weight 0 counts as absent.

        `background` is a trained model, sequences to train one on in place of all of `X`, or True for a sample
        of `X`.
        """
        batch = aligned(as_batch(X, sample_weight=sample_weight), None, _columns_of(background))
        return self._fit(from_labels(batch, y), background)

    def fit_batches(self, sources: Mapping[Any, Any], *, background: Any = None) -> Self:
        """Train on a corpus larger than memory. `sources` maps each label to what a model's `fit` takes: a
        source of batches, or sequences. Classes are read side by side."""
        return self._fit(from_sources(sources, _columns_of(background)), background)

    def _fit(self, data: ClassData, given: Any) -> Self:
        self._check_arguments()
        fitted = copy.copy(self)._fit_models(data, given)
        if self.calibration is not None and len(data) > 1:
            fitted._fit_held_out(data, given)
        self.__dict__.update(vars(fitted))
        return self

    def _fit_held_out(self, data: ClassData, given: Any) -> None:
        """Calibrate, and prepare to verify, from a trial."""
        given = given if given is None or given is True else self.background_
        trial = run_trial(
            self, data, lambda part: copy.copy(self).set_params(priors=None)._fit_models(part, given)
        )
        if len(trial.labels):
            scores = np.where(trial.tried, trial.scored.scores[:, : len(data)], -np.inf)
            self.calibration_ = needed_calibration(
                scores, trial.scored.lengths, trial.labels, log(self.class_prior_)
            )
            if self.background_ is not None:
                self._fit_verifier(self._comparison(trial.scored), trial.labels)

    def _fit_models(self, data: ClassData, given: Any) -> Self:
        classes = distinct(data.names)
        prior = class_priors(self.priors, classes, data.counts)
        typical, largest, background = data.typical_variance(), largest_symbols(self.model, data), None
        if self.adapt or self.shared_codebook or given is not None:
            background = background_model(self.model, given, data, largest, self.random_state)
        self.__dict__.update(
            models_=self._train(data, background, typical, largest),
            classes_=classes,
            class_prior_=prior,
            class_count_=data.counts,
            background_=background,
            n_features_in_=data.n_features,
            columns_=data.columns,
            typical_variance_=typical,
            largest_symbols_=largest,
            codewords_shared_=bool(self.shared_codebook) and getattr(background, "scoring", None) == "chain",
            calibration_=Calibration(),
            threshold_=None,
            strangers_=None,
            mmi_objective_=[],
        )
        return self

    def _check_arguments(self) -> None:
        template = fresh(self.model)
        if self.calibration is not None:
            arguments.choice("calibration", self.calibration, ("held-out",))
        if self.adapt and self.shared_codebook:
            raise ValueError('Choose adapt or shared_codebook. adapt=("weights", "chain") does both.')
        if self.shared_codebook:
            check_codebook(template)
        if self.adapt:
            held_parameters("adapt", self.adapt)
            arguments.amount("relevance", self.relevance, np.finfo(float).tiny)
            arguments.count("adapt_iterations", self.adapt_iterations)

    def _train(self, data: ClassData, background: Any, typical: Any, largest: Any) -> list[SequenceModel]:
        if self.shared_codebook:
            check_codebook(background)
            return each_class(lambda k: on_codebook(background, data.source(k)), data)
        if self.adapt:
            options = self.relevance, self.adapt, self.adapt_iterations
            return each_class(lambda k: adapted(background, data.source(k), *options), data)
        return fit_classes(self.model, data, typical, largest, self.random_state)

    def enroll(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add the new classes in `y`. The background and the models of the others stay as they are."""
        data = from_labels(self._packed(X, sample_weight), y)
        classes, order = new_classes(self.classes_, data.names)
        self._check_arguments()
        if (self.adapt or self.shared_codebook) and self.background_ is None:
            raise ValueError("This classifier was fitted without a background. Fit it again.")
        counts = np.concatenate([self.class_count_, data.counts])[order]
        prior = class_priors(self.priors, classes, counts)
        new = self._train(data, self.background_, self.typical_variance_, self.largest_symbols_)
        models = [(self.models_ + new)[k] for k in order]
        self.__dict__.update(models_=models, classes_=classes, class_prior_=prior, class_count_=counts)
        return self

    def fit_mmi(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        iterations: int = discriminative.ITERATIONS,
        scale: float | None = None,
        parts: Any = discriminative.PARTS,
    ) -> Self:
        """Train the fitted models against each other, to raise the posterior of the right class.

        Log-likelihoods are multiplied by `scale` meanwhile, by default so that the best class typically
        leads by 4 nats. `mmi_objective_` records the rise. Any calibration and threshold are dropped.
        """
        batch = self._packed(X, sample_weight)
        batch, labels = weighted(batch, known_positions(y, len(batch), self.classes_))
        trained = discriminative.train_mmi(
            self.models_, batch, labels, log(self.class_prior_), iterations, scale, parts
        )
        self.__dict__.update(
            models_=trained.models,
            mmi_objective_=trained.objective,
            calibration_=Calibration(),
            threshold_=None,
            strangers_=None,
        )
        return self

    def calibrate(self, X: Any, y: Any) -> Self:
        """Scale the log-likelihoods on held-out sequences, so that `predict_proba` can be believed."""
        scored = self._explained(X)
        labels = known_positions(y, len(scored.scores), self.classes_)
        self.calibration_ = fit_calibration(scored.scores, scored.lengths, labels, log(self.class_prior_))
        return self

    # Scoring. `X` may be a source of batches here.

    def log_likelihoods(self, X: Any) -> Float64Array:
        """(sequences, classes): each class model's own score, without priors or calibration."""
        return self._scored(X).scores

    def verification_scores(self, X: Any, claims: Any = None) -> Float64Array:
        """The log-likelihood ratio of class to background for each frame: (sequences, classes) or, with one
        claimed label a sequence, (sequences,)."""
        return self._claimed(self._compared(X).ratios, claims)

    def _claim_scores(self, compared: Comparison) -> Float64Array:
        return compared.ratios

    def _compared(self, X: Any) -> Comparison:
        check_is_fitted(self)
        if self.background_ is None:
            raise ValueError(
                "Verification needs a background model. Fit with adapt=True, or pass background=True to fit."
            )
        return self._comparison(self._scored(X, background=True))

    def _comparison(self, scored: Scored) -> Comparison:
        classes, background = np.hsplit(scored.scores / scored.lengths[:, None], [-1])
        evidence = self.calibration_(scored.scores[:, :-1], scored.lengths)
        ratios = classes - np.where(classes == -np.inf, 0, background)
        return Comparison(evidence, ratios, classes, scored.lengths, scored.spreads)

    def _packed(self, X: Any, sample_weight: Any) -> Batch:
        check_is_fitted(self)
        return aligned(as_batch(X, self.n_features_in_, sample_weight), None, self.columns_)

    def _scored(self, X: Any, background: bool = False) -> Scored:
        check_is_fitted(self)
        models = [*self.models_, self.background_] if background else self.models_
        score = partial(
            _score_batch, models, self.background_ if self.codewords_shared_ else None, background
        )
        parts = checked_source(X, self.n_features_in_, self.columns_).map(score)
        return Scored(*map(np.concatenate, zip(*parts, strict=True)))

    def _explained(self, X: Any) -> Scored:
        """The scores of sequences that some class can produce."""
        scored = self._scored(X)
        if not (fits := np.isfinite((scored.scores + log(self.class_prior_)).max(axis=1))).all():
            raise ValueError(
                f"No class fits sequence {scored.numbers[fits.argmin()]}: it has probability 0 under each. "
                "Check its frames and its length, train with smoothing, or leave it out."
            )
        return scored

    def _log_scores(self, X: Any) -> Float64Array:
        scored = self._explained(X)
        return self.calibration_(scored.scores, scored.lengths) + log(self.class_prior_)


def _columns_of(background: Any) -> tuple[str, ...] | None:
    return background.columns if isinstance(background, SequenceModel) else None


def _score_batch(models: list[Any], codebook: Any, verifying: bool, batch: Batch) -> Scored:
    if codebook is None:
        scores = score_per_class(models, batch)
    else:
        codewords = codebook.codewords(batch)
        scores = np.column_stack([model.score_codewords(codewords, batch.offsets) for model in models])
    numbers = np.arange(len(batch)) if batch.numbers is None else batch.numbers
    return Scored(
        scores, batch.lengths, numbers, spreads_of(batch) if verifying else np.empty((len(batch), 0))
    )
