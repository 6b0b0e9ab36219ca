"""Sequence models that do not take frames to be independent, as a plugin on pomegranate."""
