"""Labelling the segments of utterances with several acoustic models, durations and a language model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from thmm_ext._labels import classes_of, encode_transcripts, read_transcripts
from thmm_ext.classify.ensemble.named import NamedModels
from thmm_ext.classify.ensemble.rules import RULES
from thmm_ext.classify.errors import atomic
from thmm_ext.classify.segment.combination import LIKELIHOOD, Combination, Settings, fit_combination
from thmm_ext.classify.segment.corpus import FEW_UTTERANCES, Corpus, LabelledSegments, utterance_names
from thmm_ext.classify.segment.data import as_segments, as_utterances, listed, segment_labels
from thmm_ext.classify.segment.per_label import REFIT_ITERATIONS, PerLabel, as_scorer, small_hmms
from thmm_ext.classify.segment.tuning import default_decoder_scales, fit_decoder_scales
from thmm_ext.decode.durations import LogGaussianDurations
from thmm_ext.decode.ngram import NGram
from thmm_ext.decode.search import BEAM, Search, longest_runs
from thmm_ext.decode.segment_lattice import Scales, SegmentLattice
from thmm_ext.decode.segments import Segments, split
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.columns import UNNAMED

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
    rule : a rule of `combine` for the models' lattice posteriors, or "likelihood" to average their scores.
    weights : None fits them, leaving out a model that does not help; or "equal", a list, or a dict by name.
    scoring : "forward" sums over an HMM's paths, and "viterbi" takes the best.
    order, smoothing : of the n-gram language model. A smoothing of 0 gives relative frequencies.
    duration_scale, language_scale : the exponents of those two models. None fits one for each acoustic model.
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
        self.models, self.rule, self.weights = models, rule, weights
        self.scoring, self.order, self.smoothing = scoring, order, smoothing
        self.duration_scale, self.language_scale = duration_scale, language_scale
        self.posterior_scale, self.validation_fraction = posterior_scale, validation_fraction
        self.recognition, self.random_state = recognition, random_state

    @atomic
    def fit(self, X: Any, y: Any = None, dev: Any = None, names: Sequence[Any] | None = None) -> Self:
        """Train every model, then fit scales and weights.

        Parameters
        ----------
        X, y : utterances and their labels. One of bare (frames, features) is aligned from a flat start.
        dev : a pair (X, y), or a list of `Utterance`, to fit scales and weights on. None holds some of `X` out.
        names : what errors in the transcripts call the utterances.
        """
        given, rng = self._settings(), arguments.generator(self.random_state)
        seed, best_path = int(rng.integers(2**31)), self.scoring == "viterbi"
        self.scorers_ = {name: as_scorer(name, own, best_path, seed) for name, own in self._named().items()}
        utterances, bounds = as_utterances(X := listed(X))
        self.n_features_in_, self.columns_ = utterances.n_features, utterances.columns
        self.classes_ = classes_of(chain.from_iterable(transcripts := read_transcripts(y, X)))
        codes, n = encode_transcripts(transcripts, self.classes_), len(self.classes_)
        corpus = Corpus(utterances, bounds, codes, utterance_names(names, len(X)))
        dev = None if dev is None else self._read_dev(dev)
        train = whole = (corpus.flat_started(n, seed) if corpus.untimed else corpus).labelled()
        weighted, held = given.weights is not None or len(self.scorers_) == 1, None
        if dev is not None:
            held = (dev.aligned(small_hmms(8, 10, seed).fit(*whole, n)) if dev.untimed else dev).labelled()
        elif self.recognition or len(given.scales) < 3 or not weighted:
            train, held = whole.train_and_dev(self.validation_fraction, rng)

        for scorer in self.scorers_.values():
            scorer.fit(*train, n)
        # Unsmoothed, the language model might allow no labelling of `held`.
        self._count(train.segments.lengths, train.transcripts, self.smoothing or 1.0)
        if held is None:
            sample = self.acoustic_scores(whole.segments.take(np.arange(min(len(X), FEW_UTTERANCES))))
            self.combination_ = Combination.default(list(sample.acoustic.values()), given)
        else:
            scores = self.acoustic_scores(held.segments)
            self.combination_ = fit_combination(*self._lattice(scores), held.labels, given)
        self._fit_decoder(train, held, seed)
        for scorer in self.scorers_.values() if train is not whole else ():
            scorer.refit(*whole)
        self._count(whole.segments.lengths, whole.transcripts, self.smoothing)
        return self

    def tune(self, X: Any, y: Any = None) -> Self:
        """Fit scales and weights anew, under the present `rule` and the like. The models stay."""
        scores, labels = self._scores_and_labels(X, y)
        self.combination_ = fit_combination(*self._lattice(scores), labels, self._settings())
        return self

    def acoustic_scores(self, X: Any) -> SegmentScores:
        """Return each model's (segments, labels) scores, which the other methods take in place of `X`."""
        if isinstance(X, SegmentScores):
            return X
        segments = X if isinstance(X, Segments) else as_segments(*self._utterances(X))
        acoustic = {name: self._checked_scores(name, segments) for name in self.scorers_}
        return SegmentScores(acoustic, segments.lengths, segments.offsets)

    def predict(self, X: Any, model: str | None = None) -> list[list[Any]]:
        """Return the labels of each utterance, from all models together or from the named one alone."""
        scores = self.acoustic_scores(X)
        best = self._combination(model).best(*self._lattice(scores))
        return split(self.classes_[best].tolist(), scores.offsets)

    def predict_proba(self, X: Any, model: str | None = None) -> list[Float64Array]:
        """Return the (segments, labels) lattice posteriors of each utterance, in the order of `classes_`."""
        scores = self.acoustic_scores(X)
        return split(self._combination(model).posteriors(*self._lattice(scores)), scores.offsets)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the accuracy over segments. A label that training never saw counts as an error."""
        scores, labels = self._scores_and_labels(X, y)
        return float(np.mean(self.combination_.best(*self._lattice(scores)) == labels))

    @property
    def weights_(self) -> dict[str, float]:
        return dict(zip(self.scorers_, self.combination_.weights.tolist(), strict=True))

    @property
    def scales_(self) -> dict[str, Scales]:
        return dict(zip(self.scorers_, self.combination_.scales, strict=True))

    def _refit_in_batches(self, batches: Callable[[], Iterable[Any]]) -> None:
        """A few EM iterations of each `PerLabel`, and new counts, over a corpus larger than memory.

        Each call of `batches` gives the whole corpus as (X, y, names), with no label that is new.
        """
        scorers = [scorer for scorer in self.scorers_.values() if type(scorer) is PerLabel]
        for _ in range(REFIT_ITERATIONS):
            lengths, transcripts = [], []
            for X, y, names in batches():
                corpus = self._corpus(X, y, names)
                part = (corpus.aligned(self._search().first) if corpus.untimed else corpus).labelled()
                for scorer in scorers:
                    scorer._summarize(*part)
                lengths.append(part.segments.lengths)
                transcripts += corpus.transcripts
            for scorer in scorers:
                scorer._from_summaries(np.concatenate(lengths), np.concatenate(transcripts))
        self._count(np.concatenate(lengths), transcripts, self.smoothing)

    def _fit_decoder(self, train: LabelledSegments, held: LabelledSegments | None, seed: int) -> None:
        framed = [scorer.chains is not None for scorer in self.scorers_.values()]
        first = next((model for model in self.combination_.ranking if framed[model]), None)
        self.first_pass_: Any = None if first is None else [*self.scorers_][first]
        self.decoder_scales_ = default_decoder_scales(self.combination_, first)
        if self.recognition and first is None:
            self.first_pass_ = small_hmms(8, 10, seed).fit(*train, len(self.classes_))
        if self.recognition and held is not None:
            held = held.divided(LONGEST_TUNED)
            self.decoder_scales_ = fit_decoder_scales(
                self._search(), held.segments.utterances, held.transcripts, self.combination_, BEAM
            )

    def _count(self, lengths: IndexArray, transcripts: list[IndexArray], smoothing: float) -> None:
        n = len(self.classes_)
        self.durations_ = LogGaussianDurations.estimate(lengths, np.concatenate(transcripts), n)
        self.language_ = self.bigram_ = NGram.estimate(transcripts, n, self.order, smoothing)
        if self.order > 2 or not smoothing:
            self.bigram_ = NGram.estimate(transcripts, n, min(self.order, 2), smoothing or 1.0)
        self.longest_runs_ = longest_runs(transcripts, self.classes_.tolist())

    def _settings(self) -> Settings:
        rule = arguments.choice("rule", self.rule, (*RULES, LIKELIHOOD))
        arguments.choice("scoring", self.scoring, ("forward", "viterbi"))
        arguments.count("order", self.order)
        arguments.amount("smoothing", self.smoothing)
        if not arguments.amount("validation_fraction", self.validation_fraction) <= 0.5:
            raise ValueError(f"validation_fraction must be at most 0.5, not {self.validation_fraction!r}.")
        scales = {
            name: arguments.amount(f"{name}_scale", value, 1e-6 if name == "posterior" else 0.0)
            for name in Scales._fields
            if (value := getattr(self, f"{name}_scale")) is not None
        }
        weights = self._given_weights("sum" if rule == LIKELIHOOD else rule)
        if weights is not None and not weights.any():
            raise ValueError("The weights are all 0, which leaves every model out.")
        return Settings(rule, scales, weights)

    def _utterances(self, X: Any) -> tuple[Batch, list[Any]]:
        check_is_fitted(self, "classes_")
        return as_utterances(X, self.n_features_in_, self.columns_ or UNNAMED)

    def _corpus(self, X: Any, y: Any, names: Sequence[Any] | None = None, noun: str = "utterance") -> Corpus:
        utterances, bounds = self._utterances(X := listed(X))
        codes = encode_transcripts(read_transcripts(y, X), self.classes_)
        return Corpus(utterances, bounds, codes, utterance_names(names, len(X), noun))

    def _read_dev(self, dev: Any) -> Corpus:
        pair = isinstance(dev, tuple) and len(dev) == 2 and not hasattr(dev[0], "bounds")
        X, y = dev if pair else (dev, None)
        return self._corpus(X, y, noun="development utterance").without_unknown_labels()

    def _checked_scores(self, name: str, segments: Segments) -> Float64Array:
        scores = np.asarray(self.scorers_[name].score_segments(segments), np.float64)
        if scores.shape != (shape := (len(segments), len(self.classes_))):
            raise ValueError(f"The model {name!r} gave scores of shape {scores.shape}, not {shape}.")
        if not (fits := np.isfinite(scores.max(axis=1))).all():
            raise ValueError(
                f"{segments.place(int(fits.argmin()))}: the model {name!r} rules out every label, or gives NaN. "
                "Check the segment's features, or train with smoothing."
            )
        return scores

    def _scores_and_labels(self, X: Any, y: Any) -> tuple[SegmentScores, IndexArray]:
        X = X if isinstance(X, SegmentScores) else listed(X)
        transcripts, scores = read_transcripts(y, X), self.acoustic_scores(X)
        return scores, segment_labels(encode_transcripts(transcripts, self.classes_), scores.offsets)

    def _lattice(self, scores: SegmentScores) -> tuple[SegmentLattice, list[Float64Array]]:
        durations = self.durations_.log_probability(scores.lengths)
        acoustic = [scores.acoustic[name] for name in self.scorers_]
        return SegmentLattice(durations, scores.offsets, self.language_), acoustic

    def _combination(self, model: str | None) -> Combination:
        if model is None:
            return self.combination_
        return self.combination_.only([*self.scorers_].index(arguments.choice("model", model, self.scorers_)))

    def _search(self) -> Search:
        if self.first_pass_ is None:
            raise ValueError(
                "None of the classifier's models scores single frames. Fit with recognition=True."
            )
        first = self.scorers_[self.first_pass_] if isinstance(self.first_pass_, str) else self.first_pass_
        scorers = list(self.scorers_.values())
        return Search(scorers, first, self.durations_, self.language_, self.bigram_, self.longest_runs_)
