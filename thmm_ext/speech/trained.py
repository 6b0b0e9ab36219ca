"""A classifier together with the front end that it was trained behind."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from thmm_ext._cepstra import Frames
from thmm_ext.speech import gaps
from thmm_ext.speech.audio import StrPath
from thmm_ext.speech.features import FrontEnd, map_in_threads
from thmm_ext.speech.pauses import shortened

FILES_AT_ONCE = 256


@dataclass
class AudioClassifier:
    """What `thmm train` saves. Save one of your own, and the other commands take that too.

    Its methods take a list of recordings: paths or, for whole recordings, mono samples at the front end's rate.
    """

    front_end: FrontEnd
    classifier: Any

    @property
    def segments(self) -> bool:
        """Whether it labels the segments of a recording rather than the whole."""
        return hasattr(self.classifier, "acoustic_scores")

    def audio_settings(self) -> dict[str, Any]:
        """What a saved file repeats in its header, as plain data."""
        return {"front_end": asdict(self.front_end), "segments": self.segments}

    def predict(self, paths: Iterable[StrPath]) -> list[Any]:
        """The label of each recording, or None if it has no voice. With `segments`, the labels recognised in it."""
        if not self.segments:
            return self._each(paths, lambda X: self.classifier.predict(X).tolist(), None)
        from thmm_ext.classify.segment.decoder import Decoder

        return [gaps.without(labels) for labels in self._each(paths, Decoder(self.classifier).predict, [])]

    def predict_proba(self, paths: Iterable[StrPath]) -> NDArray[np.float64]:
        """(recordings, classes), in the order of `classifier.classes_`. One with no voice has 0 for every class."""
        return self._table(paths, self._whole().predict_proba, 0)

    def identify(self, paths: Iterable[StrPath], unknown: Any = None) -> list[Any]:
        """Each recording's label, or `unknown` if it is of none of the classes or has no voice."""
        return self._each(paths, lambda X: self._whole().identify(X, unknown).tolist(), unknown)

    def verify(self, paths: Iterable[StrPath], claims: Any = None) -> NDArray[np.float64]:
        """Calibrated log-likelihood ratios: accept a claim above 0. A recording with no voice has -inf.

        `claims` is one label, or a list with one for each recording. Without it, each claims every class.
        """
        scores = self._table(paths, self._whole().verify, -np.inf)
        if claims is None:
            return scores
        from thmm_ext._labels import encode_known

        known = isinstance(claims, tuple | frozenset) and claims in self.classifier.classes_.tolist()
        if known or isinstance(claims, str | bytes) or not np.iterable(claims):
            claims = [claims] * len(scores)
        return scores[np.arange(len(scores)), encode_known(claims, len(scores), self.classifier.classes_)]

    def equal_error_rate(self, paths: Iterable[StrPath], labels: Iterable[Any]) -> float:
        """That of `verify`, with every recording claiming every class. A label of no class marks a stranger."""
        from thmm_ext.classify.sequence.verification import equal_error_rate_of

        return equal_error_rate_of(self.verify(paths), labels, self.classifier.classes_)

    def enroll(self, paths: Iterable[StrPath], labels: Iterable[Any]) -> Self:
        """Add the new classes in `labels`, one for each recording. The old recordings are not needed."""
        classifier, frames = self._whole(), map_in_threads(self._frames, paths := _listed(paths))
        names = [
            str(path) if isinstance(path, str | Path) else f"recording {i}" for i, path in enumerate(paths)
        ]
        if silent := [name for name, own in zip(names, frames, strict=True) if not len(own)]:
            raise ValueError(f"No voice is heard in {', '.join(silent)}. Enroll with other recordings.")
        classifier.enroll(frames, labels)
        return self

    def _whole(self) -> Any:
        if self.segments:
            raise ValueError(
                "This model labels segments. This method is for one that labels whole recordings."
            )
        return self.classifier

    def _frames(self, source: Any) -> Frames:
        if self.segments:
            return shortened(source, self.front_end).frames
        return self.front_end.analyze(source).audible

    def _table(self, paths: Iterable[StrPath], answer: Callable[[list[Frames]], Any], silence: float) -> Any:
        width = len(self.classifier.classes_)
        return np.array(self._each(paths, answer, np.full(width, silence)), np.float64).reshape(-1, width)

    def _each(
        self, paths: Iterable[StrPath], answer: Callable[[list[Frames]], Any], silence: Any
    ) -> list[Any]:
        paths, answers = _listed(paths), []
        for start in range(0, len(paths), FILES_AT_ONCE):
            frames = map_in_threads(self._frames, paths[start : start + FILES_AT_ONCE])
            answers += where_heard(frames, answer, silence)
        return answers


def where_heard(frames: list[Frames], answer: Callable[[list[Frames]], Any], silence: Any) -> list[Any]:
    """`answer` for the recordings that have frames, and `silence` for the others."""
    heard = [x for x in frames if len(x)]
    answers = iter(answer(heard) if heard else ())
    return [next(answers) if len(x) else silence for x in frames]


def _listed(paths: Any) -> list[Any]:
    if isinstance(paths, str | Path) or (getattr(paths, "ndim", 0) == 1 and paths.dtype.kind in "iuf"):
        raise ValueError("Give a list of recordings. For one, pass [recording].")
    return list(paths)
