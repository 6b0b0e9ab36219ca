"""Combining classifiers: the rules, their weights, and `CombinedClassifier`."""
