import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import thmm_ext as te
from tests.auto.signals import ramps, utterances
from thmm_ext.classify.auto.transform import Transform
from thmm_ext.classify.ensemble.weights import fit_fusion
from thmm_ext.classify.holdout import Labelled
from thmm_ext.inference.validation import as_batch
from thmm_ext.speech import FrontEnd


def awkward(X, rng):
    """Units far apart, a large offset, a constant feature, and gaps."""
    X = [np.column_stack([x * [1e-6, 1e5] + [1, 0], np.full(len(x), 7)]) for x in X]
    return [np.where(rng.random(x.shape) < 0.1, np.nan, x) for x in X]


@pytest.fixture(scope="module")
def fitted():
    rng = np.random.default_rng(0)
    X, y = ramps((12, 5, 1), rng)
    return te.auto().fit(awkward(X, rng), np.array(["rise", "fall", "stay"])[y])


def test_few_unbalanced_examples_in_any_units_with_gaps(fitted):
    X, y = ramps((20, 20, 20), rng := np.random.default_rng(1))
    assert fitted.score(awkward(X, rng), np.array(["rise", "fall", "stay"])[y]) >= 0.95


def test_odd_sequences_get_probabilities(fitted):
    odd = [np.array([[1.0, 0, 7]]), np.full((5, 3), np.nan), np.full((300, 3), 1e30)]
    assert fitted.predict_proba(odd).sum(axis=1) == pytest.approx(1)


def test_saving_keeps_the_answers_and_a_failed_fit_changes_nothing(fitted, tmp_path):
    X = awkward(ramps((2, 2), rng := np.random.default_rng(2))[0], rng)
    expected = fitted.predict_log_proba(X)
    with pytest.raises(ValueError, match="4 sequences, but y has 1"):
        fitted.fit(X, ["rise"])
    te.save(fitted, tmp_path / "model")
    assert te.load(tmp_path / "model").predict_log_proba(X) == pytest.approx(expected)
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)


@pytest.mark.parametrize(("width", "lengths"), [(1, (1, 2)), (50, (2, 5))])
def test_one_short_example_a_class(width, lengths):
    X, y = ramps((1, 1, 1), rng := np.random.default_rng(3), lengths, width, 0.1)
    assert te.auto().fit(X, y).score(*ramps((5, 5, 5), rng, lengths, width, 0.1)) >= 0.9


def test_the_segment_default_classifies_and_recognises(tmp_path):
    X, y = utterances(20, rng := np.random.default_rng(4))
    te.save(te.auto(segments=True).fit(X, y), tmp_path / "model")
    classifier, (X, y) = te.load(tmp_path / "model"), utterances(5, rng)
    assert classifier.predict(X) == y
    assert te.Decoder(classifier).score([np.vstack(segments) for segments in X], y) >= 0.95


def test_transforms_of_cepstra_ignore_the_gain():
    samples = np.random.default_rng(5).normal(0, 0.05, 4000) * np.hanning(4000).clip(0.2)
    loud, soft = (as_batch([FrontEnd.auto(8000)(gain * samples)]) for gain in (1, 0.1))
    with_deltas = Transform.reduced(loud, cepstra=True).with_deltas(loud)
    for transform in Transform.standardized(loud, relative=True), with_deltas:
        assert transform(soft).frames == pytest.approx(transform(loud).frames, abs=1e-2)


def test_weights_recover_the_true_posterior_and_drop_noise():
    rng = np.random.default_rng(6)
    first, second, noise = 2 * rng.standard_normal((3, 4000, 4))
    labels = (softmax(first + second, axis=1).cumsum(axis=1) < rng.random((4000, 1))).sum(axis=1)
    scores = np.array([100 * first, second / 100, noise])
    weights = fit_fusion(scores - scores.max(axis=2, keepdims=True), np.zeros(4), labels)
    assert weights == pytest.approx([0.01, 100, 0], rel=0.1)


def test_a_fold_is_one_speaker_across_all_classes():
    labels, speakers = np.tile(np.arange(4), 30), np.repeat(np.arange(3), 40)
    X = (rng := np.random.default_rng(7)).normal(0, 0.1, (120, 5, 2)) + (labels + speakers)[:, None, None]
    held = Labelled(as_batch(X), labels).folds(rng)
    assert sorted(speakers[rows].tolist() for rows in held) == [[speaker] * 40 for speaker in range(3)]


@settings(max_examples=15)
@given(st.lists(st.integers(1, 7), min_size=2, max_size=4))
def test_every_class_keeps_half_of_its_examples(counts):
    labels, rng = np.repeat(np.arange(len(counts)), counts), np.random.default_rng(8)
    for rows in Labelled(as_batch(rng.standard_normal((len(labels), 3, 2))), labels).folds(rng):
        assert (2 * np.bincount(labels[rows], minlength=len(counts)) <= counts).all()
