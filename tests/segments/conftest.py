from types import SimpleNamespace

import numpy as np
import pytest

from thmm_ext.classify.segment import SegmentClassifier
from thmm_ext.models.hmm.model import TemporalHMM
from thmm_ext.models.ldm.model import LinearDynamicModel

PATHS = {"a": ([0, 3], [3, 0]), "b": ([3, 0], [0, 3]), "c": ([-3, -3], [-3, 3]), "pause": ([4, -4], [4, -4])}


def make_corpus(n, seed, noise=0.5, length=12):
    """Utterances whose labels each move along a line, and never follow themselves."""
    rng, X, y = np.random.default_rng(seed), [], []
    for _ in range(n):
        y.append([list(PATHS)[k] for k in np.cumsum(rng.integers(1, 4, length)) % 4])
        lines = [np.linspace(*PATHS[label], rng.integers(6, 14)) for label in y[-1]]
        X.append([line + noise * rng.normal(size=line.shape) for line in lines])
    frames = [np.concatenate(segments) for segments in X]
    stops = [np.cumsum([len(segment) for segment in segments]) for segments in X]
    return SimpleNamespace(X=X, y=y, frames=frames, stops=stops)


def make_models():
    hmm = TemporalHMM.gaussian(3, n_components=2, topology="left-right", temporal=False, max_iter=5)
    return {"hmm": hmm, "ldm": LinearDynamicModel(2, max_iter=5)}


@pytest.fixture(scope="session")
def corpus():
    return make_corpus


@pytest.fixture
def models():
    return make_models()


@pytest.fixture(scope="session")
def classifier():
    train = make_corpus(30, 0)
    return SegmentClassifier(make_models(), weights="equal").fit(train.X, train.y)
