"""Labelling the segments of utterances with several acoustic models, durations and a label model."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from thmm_ext.classify import segment_data as data
from thmm_ext.classify.align import flat_start, namer
from thmm_ext.classify.combine import RULES
from thmm_ext.classify.decoder_search import BEAM, Search, longest_runs
from thmm_ext.classify.decoder_tuning import fit_decoder_scales, guess_decoder_scales
from thmm_ext.classify.evaluation import error_rate
from thmm_ext.classify.segment_graph import (
    LIKELIHOOD,
    Combination,
    LabelGraph,
    Scales,
    fit_combination,
    guess_combination,
)
from thmm_ext.classify.segment_params import NamedModels, given_weights
from thmm_ext.classify.segment_scorers import as_scorer, checked_scores, small_hmms
from thmm_ext.classify.segment_split import FEW_UTTERANCES, Labelled, hold_out, with_times
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.models.durations import LogGaussianDurations
from thmm_ext.models.mgram import MGram

#: The settings of Leutnant and Haeb-Umbach's experiment, as in `SegmentClassifier(models, **PAPER)`.
PAPER: Mapping[str, Any] = {
    "scoring": "viterbi",
    "smoothing": 0.0,
    "duration_scale": 8.0,
    "language_scale": 8.0,
    "posterior_scale": 8.0,
    "weights": "equal",
}
LONGEST_TUNED = 400  # segments; the decoder's tuning takes its share of a longer utterance in pieces


@dataclass
class SegmentScores:
    """The acoustic scores of some utterances. The classifier's methods take these in place of `X`."""

    acoustic: dict[str, Float64Array]  # (segments, labels) for each model
    lengths: IndexArray  # (segments,)
    offsets: IndexArray  # (utterances + 1,)

    def __len__(self) -> int:
        return len(self.offsets) - 1


class SegmentClassifier(NamedModels):
    """Give each segment of an utterance a label.

    `X` is a list of utterances, each a list of (frames, features) segments or something with `frames` and
    `bounds`, such as `speech.Utterance`. `y` is a list of labels for each utterance.

    Parameters
    ----------
    models : one model, or several as a dict or as (name, model) pairs. Each is copied for every label,
        unless it is a `Scorer`.
    rule : a rule of `combine` for the models' graph posteriors, or "likelihood" to average their scores.
    weights : None fits them, leaving out a model that does not help; or "equal", a list, or a dict by name.
    scoring : "forward" sums over an HMM's paths, and "viterbi" takes the best.
    order, smoothing : of the m-gram model of labels. A smoothing of 0 gives relative frequencies.
    duration_scale, language_scale : the powers of those two models. None fits one for each acoustic model.
    posterior_scale : divides the whole score before posteriors are taken. None fits it likewise.
    validation_fraction : the share of the utterances held out to fit those on, if `fit` gets no `dev`.
    recognition : whether to prepare for a `Decoder` too: a model for its first pass, and its scales.
    random_state : the seed of the split, and of models that have none.
    """

    def __init__(
        self,
        models: Any,
        rule: str = "product",
        *,
        weights: Any = None,
        scoring: str = "forward",
        order: int = 2,
        smoothing: float = 1.0,
        duration_scale: float | None = None,
        language_scale: float | None = None,
        posterior_scale: float | None = None,
        validation_fraction: float = 0.1,
        recognition: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.models = models
        self.rule = rule
        self.weights = weights
        self.scoring = scoring
        self.order = order
        self.smoothing = smoothing
        self.duration_scale = duration_scale
        self.language_scale = language_scale
        self.posterior_scale = posterior_scale
        self.validation_fraction = validation_fraction
        self.recognition = recognition
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, dev: Any = None, names: Sequence[Any] | None = None) -> Self:
        """Train every model, then fit scales and weights on `dev`: a pair (X, y), or a list of `Utterance`.

        An utterance of bare (frames, features) has its boundaries found from its labels, starting flat.
        Errors in such transcripts call the utterances by their `names`. If training fails, nothing changes.
        """
        fitted = copy.copy(self)
        fitted._fit(data.listed(X), y, dev, names)
        self.__dict__ = fitted.__dict__
        return self

    def tune(self, X: Any, y: Any = None) -> Self:
        """Fit scales and weights anew, under the present `rule` and the like. The models stay."""
        scores = self.acoustic_scores(X := X if isinstance(X, SegmentScores) else data.listed(X))
        codes = data.encode(data.as_transcripts(y, X), self.classes_.tolist())
        labels = data.one_each(codes, scores.offsets)
        graph, acoustic = self._graph(scores)
        self.combination_ = fit_combination(graph, acoustic, labels, *self._settings())
        return self

    def acoustic_scores(self, X: Any) -> SegmentScores:
        """Every model's score of every segment under every label, to decide from as often as one likes."""
        if isinstance(X, SegmentScores):
            return X
        segments = X if isinstance(X, data.Segments) else data.as_segments(*self._utterances(X))
        n = len(self.classes_)
        acoustic = {name: checked_scores(name, scorer, segments, n) for name, scorer in self.scorers_.items()}
        return SegmentScores(acoustic, segments.lengths, segments.offsets)

    def predict(self, X: Any, model: str | None = None) -> list[list[Any]]:
        """The labels of each utterance, from all models together or from the named one alone."""
        scores = self.acoustic_scores(X)
        best = self._combination(model).best(*self._graph(scores))
        return data.split(self.classes_[best].tolist(), scores.offsets)

    def predict_proba(self, X: Any, model: str | None = None) -> list[Float64Array]:
        """The (segments, labels) graph posteriors of each utterance, in the order of `classes_`."""
        scores = self.acoustic_scores(X)
        return data.split(self._combination(model).posteriors(*self._graph(scores)), scores.offsets)

    def score(self, X: Any, y: Any = None) -> float:
        """The share of segments labelled rightly. A label that training never saw is an error."""
        X = X if isinstance(X, SegmentScores) else data.listed(X)
        truths, scores = data.as_transcripts(y, X), self.acoustic_scores(X)
        labels = data.one_each(data.encode(truths, self.classes_.tolist()), scores.offsets)
        return 1 - error_rate(labels, self.combination_.best(*self._graph(scores))).rate

    @property
    def weights_(self) -> dict[str, float]:
        return dict(zip(self.scorers_, self.combination_.weights.tolist(), strict=True))

    @property
    def scales_(self) -> dict[str, Scales]:
        return dict(zip(self.scorers_, self.combination_.scales, strict=True))

    def _fit(self, X: list[Any], y: Any, dev: Any, names: Sequence[Any] | None) -> None:
        rule, fixed, weights = self._settings()
        rng = arguments.generator(self.random_state)
        seed, best_path = int(rng.integers(2**31)), self.scoring == "viterbi"
        named = self._named().items()
        self.scorers_ = {name: as_scorer(name, model, best_path, seed) for name, model in named}
        utterances, bounds = data.as_utterances(X)
        transcripts = data.as_transcripts(y, X)
        classes = data.classes_of(transcripts)
        self.classes_, codes = np.array(classes), data.encode(transcripts, classes)
        self.n_features_in_, self.columns_ = utterances.n_features, utterances.columns
        if dev is not None:
            pair = isinstance(dev, tuple) and len(dev) == 2 and not hasattr(dev[0], "bounds")
            X_dev, y_dev = (data.listed(dev[0]), dev[1]) if pair else (data.listed(dev), None)
            development = *self._utterances(X_dev), data.encode(data.as_transcripts(y_dev, X_dev), classes)
        if any(given is None for given in bounds):
            bounds = [*flat_start(utterances, bounds, codes, len(classes), namer(names, len(X)), seed)]
        segments = data.as_segments(utterances, bounds)
        whole = Labelled(segments, data.one_each(codes, segments.offsets))
        train, held = whole, None if dev is None else with_times(*development, whole, seed)
        if dev is None and (len(fixed) < 3 or (weights is None and len(named) > 1) or self.recognition):
            train, held = hold_out(whole, self.validation_fraction, rng)

        for scorer in self.scorers_.values():
            scorer.fit(*train, len(classes))
        self._count(train, self.smoothing or 1.0)  # unsmoothed, it might allow no labelling of `held`
        if held is None:
            sample = self.acoustic_scores(segments.take(np.arange(min(len(X), FEW_UTTERANCES))))
            self.combination_ = guess_combination(list(sample.acoustic.values()), rule, fixed, weights)
        else:
            graph, acoustic = self._graph(self.acoustic_scores(held.segments))
            self.combination_ = fit_combination(graph, acoustic, held.labels, rule, fixed, weights)
        self._fit_decoder(train, held, seed)
        for scorer in self.scorers_.values() if train is not whole else ():
            scorer.refit(*whole)
        self._count(whole, self.smoothing)

    def _fit_decoder(self, train: Labelled, held: Labelled | None, seed: int) -> None:
        framed = [scorer.chains is not None for scorer in self.scorers_.values()]
        first = next((model for model in self.combination_.ranking if framed[model]), None)
        self.first_pass_: Any = None if first is None else [*self.scorers_][first]
        self.decoder_scales_ = guess_decoder_scales(self.combination_, first)
        if self.recognition and first is None:
            self.first_pass_ = small_hmms(8, 10, seed).fit(*train, len(self.classes_))
        if self.recognition and held is not None:
            held = held.divided(LONGEST_TUNED)
            self.decoder_scales_ = fit_decoder_scales(
                self._search(), held.segments.utterances, held.transcripts, self.combination_, BEAM
            )

    def _count(self, train: Labelled, smoothing: float) -> None:
        transcripts, n = train.transcripts, len(self.classes_)
        self.durations_ = LogGaussianDurations.estimate(train.segments.lengths, train.labels, n)
        self.language_ = self.bigram_ = MGram.estimate(transcripts, n, self.order, smoothing)
        if self.order > 2 or not smoothing:
            self.bigram_ = MGram.estimate(transcripts, n, min(self.order, 2), smoothing or 1.0)
        self.longest_runs_ = longest_runs(transcripts, n)

    def _settings(self) -> tuple[str, dict[str, float], Float64Array | None]:
        """The rule, the scales that are given, and the weights if they are: checked."""
        rule = arguments.choice("rule", self.rule, (*RULES, LIKELIHOOD))
        arguments.choice("scoring", self.scoring, ("forward", "viterbi"))
        arguments.count("order", self.order)
        arguments.amount("smoothing", self.smoothing)
        if not arguments.amount("validation_fraction", self.validation_fraction) <= 0.5:
            raise ValueError(f"validation_fraction must be at most 0.5, not {self.validation_fraction!r}.")
        fixed = {
            name: arguments.amount(f"{name}_scale", value, 1e-6 if name == "posterior" else 0.0)
            for name in Scales._fields
            if (value := getattr(self, f"{name}_scale")) is not None
        }
        return (
            rule,
            fixed,
            None if self.weights is None else given_weights(self.weights, rule, [*self._named()]),
        )

    def _utterances(self, X: Any) -> tuple[Batch, list[Any]]:
        check_is_fitted(self, "classes_")
        return data.as_utterances(X, self.n_features_in_, self.columns_)

    def _graph(self, scores: SegmentScores) -> tuple[LabelGraph, list[Float64Array]]:
        graph = LabelGraph(self.durations_.log_probability(scores.lengths), scores.offsets, self.language_)
        return graph, [scores.acoustic[name] for name in self.scorers_]

    def _combination(self, model: str | None) -> Combination:
        if model is None:
            return self.combination_
        return self.combination_.only([*self.scorers_].index(arguments.choice("model", model, self.scorers_)))

    def _search(self) -> Search:
        if self.first_pass_ is None:
            raise ValueError(
                "None of this classifier's models scores single frames. Fit it with recognition=True."
            )
        first = self.scorers_[self.first_pass_] if isinstance(self.first_pass_, str) else self.first_pass_
        scorers = list(self.scorers_.values())
        return Search(scorers, first, self.durations_, self.language_, self.bigram_, self.longest_runs_)
