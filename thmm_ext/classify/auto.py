"""The default: classifiers that choose their models, sizes and weights from the training data alone."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.special import logsumexp
from sklearn.utils.validation import check_is_fitted

from thmm_ext.classify.auto_trial import evidence, recipe_for, select
from thmm_ext.classify.decoder_search import Search
from thmm_ext.classify.members import Task
from thmm_ext.classify.neural import NeuralScorer
from thmm_ext.classify.segment import SegmentClassifier
from thmm_ext.classify.segment_split import Labelled
from thmm_ext.classify.sequence_base import (
    ScoringClassifier,
    class_priors,
    distinct,
    new_classes,
    positions,
    read_labels,
)
from thmm_ext.classify.sequence_data import aligned, checked_source
from thmm_ext.classify.verification import Comparison, Verifier, spreads_of
from thmm_ext.emissions.probabilities import log
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.validation import as_batch
from thmm_ext.models.mgram import MGram
from thmm_ext.models.temporal_hmm import TemporalHMM

MOST_TRIGRAM_LABELS = 150  # its table grows with their cube


def auto(segments: bool = False, *, cepstra: bool = False, random_state: Any = 0) -> Any:
    """Our best recipe, as an unfitted scikit-learn estimator.

    For audio, take the features from `speech.FrontEnd.auto(sample_rate, segments)` and pass `cepstra=True`.

    Parameters
    ----------
    segments : False gives an `AutoClassifier`, with a label for each sequence. True gives a
        `SegmentClassifier`, with a label for each segment of an utterance, which a `Decoder` takes too.
    cepstra : whether a frame is a log energy followed by cepstra in order. Otherwise nothing is assumed of
        the features. With the 128 of `FrontEnd.auto`, training also simulates noise, rooms and channels.
        Segments are treated alike either way.
    random_state : the seed of everything.
    """
    if not segments:
        return AutoClassifier(cepstra=cepstra, random_state=random_state)
    hmm = TemporalHMM.gaussian(3, 20, topology="left-right", temporal=False, max_iter=15)
    return AutoSegmentClassifier(
        {"network": NeuralScorer(random_state=None), "gmm-hmm": hmm}, random_state=random_state
    )


class AutoSegmentClassifier(SegmentClassifier):
    """Recognises under a trigram of labels. Given the boundaries, the network sees the neighbours itself."""

    def _count(self, train: Labelled, smoothing: float) -> None:
        super()._count(train, smoothing)
        n, transcripts = len(self.classes_), train.transcripts
        wanted = self.recognition and self.order == 2 and n <= MOST_TRIGRAM_LABELS
        self.trigram_ = MGram.estimate(transcripts, n, 3, smoothing or 1.0) if wanted else None

    def _search(self) -> Search:
        return replace(super()._search(), language=self.trigram_ or self.language_)


class AutoClassifier(Verifier, ScoringClassifier):
    """Tries several kinds of model on held-out sequences, and combines those that help.

    Parameters
    ----------
    cepstra, random_state : as in `auto`.
    priors : None for the classes' shares of the training data, "uniform", or one number a class.

    Attributes
    ----------
    weights_ : the weight of each kind of model, by name.
    generative_weights_ : the weights of the generative models by themselves, which enrol and verify.
    members_ : by name, the models that have a weight of either kind.
    held_out_errors_ : each one's error rate in the trial, which is harder than new data usually is.
    """

    # A classifier that was saved before it could enrol has these.
    generative_weights_: dict[str, float] = {}  # noqa: RUF012  (never changed in place)
    order_: IndexArray | None = None  # each class's column in the members, which put enrolled ones last

    def __init__(self, *, cepstra: bool = False, priors: Any = None, random_state: Any = 0) -> None:
        self.cepstra = cepstra
        self.priors = priors
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Train on sequences `X` with labels `y`. If training fails, nothing changes."""
        batch = as_batch(X)
        classes = distinct(labels := read_labels(y, len(batch)))
        codes, rng = positions(labels, classes), arguments.generator(self.random_state)
        counts = np.bincount(codes).astype(np.float64)
        priors = class_priors(self.priors, classes, counts)
        task = Task(batch, codes, bool(self.cepstra), int(rng.integers(2**30)))
        found, fitted = select(recipe_for(task), task, rng), copy.copy(self)
        fitted.__dict__.update(
            members_=found.members,
            weights_=found.weights,
            generative_weights_=found.generative_weights,
            held_out_errors_=found.errors,
            classes_=classes,
            class_prior_=priors,
            class_count_=counts,
            order_=np.arange(len(classes)),
            n_features_in_=batch.n_features,
            columns_=batch.columns,
            threshold_=None,
            strangers_=None,
        )
        if len(classes) > 1:
            fitted._fit_verifier(fitted._comparison(found.held_scores, found.held), found.truths)
        self.__dict__.update(vars(fitted))
        return self

    def enroll(self, X: Any, y: Any) -> Self:
        """Add the new classes in `y`, without the old training data.

        The generative models learn them. The networks stay as they are, and decide among the first classes.
        """
        self._check_generative()
        assert self.order_ is not None
        batch = aligned(as_batch(X, self.n_features_in_), None, self.columns_)
        added = distinct(labels := read_labels(y, len(batch)))
        codes, (classes, order) = positions(labels, added), new_classes(self.classes_, added.tolist())
        counts = np.concatenate([self.class_count_, np.bincount(codes)], dtype=np.float64)[order]
        priors = class_priors(self.priors, classes, counts)
        members = {
            name: member.enrolled(batch, codes) if member.generative else member
            for name, member in self.members_.items()
        }
        order = np.append(self.order_, len(self.order_) + np.arange(len(added)))[order]
        self.__dict__.update(
            members_=members, classes_=classes, class_prior_=priors, class_count_=counts, order_=order
        )
        return self

    def _check_generative(self) -> None:
        check_is_fitted(self, "members_")
        if not self.generative_weights_:
            raise ValueError(
                "This classifier was saved without the models that enrol and verify. Train it again."
            )

    def _log_scores(self, X: Any) -> Float64Array:
        check_is_fitted(self, "members_")
        parts = self._source(X).map(lambda batch: self._evidence(self._scores(batch), batch.lengths))
        return np.vstack(list(parts)) + log(self.class_prior_)

    def _compared(self, X: Any) -> Comparison:
        self._check_generative()
        parts = self._source(X).map(lambda batch: self._comparison(self._scores(batch), batch))
        return Comparison(*map(np.concatenate, zip(*parts, strict=True)))

    def _source(self, X: Any) -> Any:
        return checked_source(X, self.n_features_in_, self.columns_)

    def _scores(self, batch: Batch) -> dict[str, Float64Array]:
        return {name: member.scores(batch) for name, member in self.members_.items()}

    def _evidence(self, scores: dict[str, Float64Array], lengths: IndexArray) -> Float64Array:
        def total(weights: dict[str, float], classes: int | None) -> Any:
            return sum(
                weights[name] * evidence(own[:, :classes], lengths)
                for name, own in scores.items()
                if weights.get(name)
            )

        trained = min(own.shape[1] for own in scores.values())
        found = total(self.weights_, trained)
        if trained < len(self.classes_):
            # The models that know all classes say how likely the first ones are together.
            everyone = total(self.generative_weights_, None)
            together = logsumexp(everyone[:, :trained], axis=1) - logsumexp(found, axis=1)
            found = np.hstack([found + together[:, None], everyone[:, trained:]])
        return found if self.order_ is None else found[:, self.order_]

    def _comparison(self, scores: dict[str, Float64Array], batch: Batch) -> Comparison:
        weights = self.generative_weights_
        ratios = np.average([scores[name] for name in weights], axis=0, weights=[*weights.values()])
        ratios = ratios[:, self.order_]
        found = self._evidence(scores, batch.lengths)
        return Comparison(found, ratios, np.zeros_like(ratios), batch.lengths, spreads_of(batch))
