"""Classifiers of whole sequences, with one generative model per class."""
