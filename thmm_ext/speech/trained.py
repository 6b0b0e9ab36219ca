"""A classifier together with the front end that it was trained behind."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from thmm_ext.speech import gaps
from thmm_ext.speech.audio import StrPath
from thmm_ext.speech.features import FrontEnd


@dataclass
class AudioClassifier:
    """What `thmm train` saves. Save one of your own, and the other commands take that too."""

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
        """The label of each recording or, with `segments`, the labels that are recognised in it."""
        frames = self.front_end.many(paths)
        if not self.segments:
            return self.classifier.predict(frames).tolist()
        from thmm_ext.classify.decoder import Decoder

        return [gaps.without(labels) for labels in Decoder(self.classifier).predict(frames)]
