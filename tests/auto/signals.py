"""Generated signals whose classes are known by construction."""

import numpy as np


def ramps(counts, rng, lengths=(8, 16), width=2, noise=0.3):
    """Class 0 rises, class 1 falls through the same values, and class 2 stays above both."""
    X, y = [], np.repeat(np.arange(len(counts)), counts)
    for label in y:
        course = np.linspace(*[(-1, 1), (1, -1), (2, 2)][label], rng.integers(*lengths))
        X.append(course[:, None] + noise * rng.standard_normal((len(course), width)))
    return X, y


def utterances(n, rng, spread=0.3):
    """Labels a, b and c at the levels 0, 2 and 4, never the same twice running."""
    X, y = [], []
    for _ in range(n):
        labels = rng.integers(1, 3, 8).cumsum() % 3
        X.append([2.0 * label + spread * rng.standard_normal((rng.integers(4, 9), 2)) for label in labels])
        y.append(["abc"[label] for label in labels])
    return X, y
