"""Classifying and recognising the labelled segments of utterances."""

from thmm_ext.classify.segment.classifier import PAPER, SegmentClassifier

__all__ = ["PAPER", "SegmentClassifier"]
