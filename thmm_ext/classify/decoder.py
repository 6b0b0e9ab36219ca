"""Finding boundaries and labels together, and the times of known labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from thmm_ext.classify.align import align, check_transcripts, namer
from thmm_ext.classify.decoder_search import BEAM, DecoderScales, Path
from thmm_ext.classify.decoder_tuning import fit_decoder_scales
from thmm_ext.classify.evaluation import edit_errors
from thmm_ext.classify.segment import SegmentClassifier
from thmm_ext.classify.segment_data import as_transcripts, encode, listed
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.threads import parallel_map


class Hypothesis(NamedTuple):
    labels: list[Any]
    bounds: IndexArray  # (segments, 2): [start, stop) in frames, covering the whole recording
    confidences: Float64Array  # (segments,): the label's graph posterior, averaged over its frames
    score: float  # in logs; comparable between the hypotheses of one recording


class Alignment(NamedTuple):
    labels: list[Any]
    bounds: IndexArray
    score: float


@dataclass
class Decoder:
    """Recognition and forced alignment with a fitted `SegmentClassifier`.

    `X` is a list of (frames, features) recordings. Any boundaries that they come with are ignored.

    Parameters
    ----------
    classifier : gives the acoustic, duration and label models and the rule.
    beam : the first pass keeps segments on paths this close to the best, in nats of the label model.
    scales : by default those that the classifier fitted on its development data; `fit` sets others.
    """

    classifier: SegmentClassifier
    beam: float = BEAM
    scales: DecoderScales | None = None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the scales and the insertion penalty on development recordings and their transcripts."""
        utterances, classifier = self._recordings(X := listed(X)), self.classifier
        transcripts = encode(as_transcripts(y, X), classifier.classes_.tolist())
        search = classifier._search()
        self.scales = fit_decoder_scales(search, utterances, transcripts, classifier.combination_, self.beam)
        return self

    def decode(self, X: Any) -> list[Hypothesis]:
        """Each recording's best segments."""
        return [hypotheses[0] for hypotheses in self.n_best(X, 1)]

    def n_best(self, X: Any, n: int) -> list[list[Hypothesis]]:
        """Up to `n` hypotheses for each recording, best first, whose labels differ."""
        utterances, n = self._recordings(X), arguments.count("n", n)
        search, scales = self.classifier._search(), self.scales or self.classifier.decoder_scales_

        def one(number: int) -> list[Path]:
            return search.decode(utterances.take(np.array([number])), scales, self.beam, n)

        return [
            [Hypothesis(self.classifier.classes_[path.labels].tolist(), *path[1:]) for path in paths]
            for paths in parallel_map(one, range(len(utterances)))
        ]

    def predict(self, X: Any) -> list[list[Any]]:
        """Each recording's best labels."""
        return [hypothesis.labels for hypothesis in self.decode(X)]

    def score(self, X: Any, y: Any = None) -> float:
        """One less the error rate by edit distance."""
        return 1 - edit_errors(as_transcripts(y, X := listed(X)), self.predict(X)).rate

    def align(
        self, X: Any, y: Any = None, names: Sequence[Any] | None = None, pause: Any = None
    ) -> list[Alignment]:
        """The times of each recording's known labels. Errors call the recordings by their `names`.

        `pause` is a label that may come anywhere unannounced. The bounds have gaps where it does.
        """
        utterances = self._recordings(X := listed(X))
        transcripts, name = as_transcripts(y, X), namer(names, len(X))
        check_transcripts(utterances, transcripts, name)
        codes = encode(transcripts, self.classifier.classes_.tolist())
        for number, labels in enumerate(codes):
            if labels.min() < 0:
                raise ValueError(
                    f"{name(number)}: label {labels.argmin() + 1} of the transcript, "
                    f"{transcripts[number][labels.argmin()]!r}, is unknown to the model. Correct it, or "
                    "train on examples of it."
                )
        classes = self.classifier.classes_.tolist()
        if pause is not None and pause not in classes:
            raise ValueError(f"The pause label {pause!r} is unknown to the model. Give one of its labels.")
        code = None if pause is None else classes.index(pause)
        aligned = align(self.classifier._search().first, utterances, codes, name, code)
        return [
            Alignment(labels, bounds, score)
            for labels, (score, bounds) in zip(transcripts, aligned, strict=True)
        ]

    def _recordings(self, X: Any) -> Batch:
        arguments.amount("beam", self.beam)
        if not isinstance(self.classifier, SegmentClassifier):
            raise ValueError(
                f"A Decoder needs a fitted SegmentClassifier, not {type(self.classifier).__name__}."
            )
        return self.classifier._utterances(X)[0]
