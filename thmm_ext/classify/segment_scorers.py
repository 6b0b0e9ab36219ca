"""The public path to the base classes of acoustic models."""

from thmm_ext.decode.scorer import FrameScorer as FrameScorer
from thmm_ext.decode.scorer import Scorer as Scorer
