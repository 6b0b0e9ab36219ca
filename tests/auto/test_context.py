import numpy as np
import pytest

import thmm_ext as te

LEVELS = {("low", "a"): -1, ("low", "b"): 1, ("high", "a"): 1, ("high", "b"): -1}


def coloured(n, rng):
    """The labels a and b swap levels with the label before them, so that neither has a level of its own."""
    X, y = [], []
    for _ in range(n):
        pairs = [list(LEVELS)[i] for i in rng.integers(4, size=4)]
        levels = [level for pair in pairs for level in (8 if pair[0] == "high" else -8, LEVELS[pair])]
        X.append([level + 0.3 * rng.standard_normal((5, 1)) for level in levels])
        y.append([label for pair in pairs for label in pair])
    return X, y


def test_context_separates_what_plain_models_cannot_and_backs_off_to_them(tmp_path):
    rng, model = np.random.default_rng(0), te.TemporalHMM.gaussian(1, random_state=0)
    models = {"plain": model, "context": te.InContext(model), "thin": te.InContext(model, fewest=1000)}
    te.save(te.SegmentClassifier(models, recognition=False).fit(*coloured(40, rng)), tmp_path / "model")
    classifier, (X, y) = te.load(tmp_path / "model"), coloured(20, rng)
    scores = classifier.acoustic_scores(X)
    assert np.mean(np.array(classifier.predict(scores, "plain")) == y) < 0.85
    assert classifier.predict(scores, "context") == y
    assert scores.acoustic["thin"] == pytest.approx(scores.acoustic["plain"])


def test_the_classifiers_seed_reaches_the_model_in_context():
    X, y = coloured(10, np.random.default_rng(1))
    classifier = te.SegmentClassifier(
        te.InContext(te.TemporalHMM.gaussian(1, 3, max_iter=2)), recognition=False
    )
    first, second = (classifier.fit(X, y).acoustic_scores(X).acoustic["model"] for _ in range(2))
    assert np.array_equal(first, second)
