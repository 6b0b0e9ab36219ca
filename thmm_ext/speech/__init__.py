"""Audio, features, label files and corpus layouts. Nothing here imports torch or scikit-learn."""

from thmm_ext.speech.audio import Audio, choose_sample_rate, read_audio
from thmm_ext.speech.features import FrontEnd
from thmm_ext.speech.layouts import class_corpus, find_audio, splits

__all__ = ["Audio", "FrontEnd", "choose_sample_rate", "class_corpus", "find_audio", "read_audio", "splits"]
