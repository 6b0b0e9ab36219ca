"""Durations, n-grams, and decisions over segments whose boundaries are known."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.special import log_softmax, softmax
from scipy.stats import lognorm

from thmm_ext.classify.calibration import fit_temperature
from thmm_ext.classify.ensemble.rules import RULES
from thmm_ext.classify.ensemble.weights import apply_weights, fit_weights
from thmm_ext.decode.durations import LogGaussianDurations
from thmm_ext.decode.ngram import NGram
from thmm_ext.decode.segment_lattice import Scales, SegmentLattice


def witten_bell(sequences, n_labels, history, symbol, smoothing):
    """The textbook recursion, by counting."""
    padded = [("<s>", *sequence, "</s>") for sequence in sequences]
    seen = [
        s[t]
        for s in padded
        for t in range(max(len(history), 1), len(s))
        if s[t - len(history) : t] == history
    ]
    lower = (
        witten_bell(sequences, n_labels, history[1:], symbol, smoothing) if history else 1 / (n_labels + 1)
    )
    weight = smoothing * len(set(seen))
    return (seen.count(symbol) + weight * lower) / (len(seen) + weight) if seen else lower


def sequence_probability(sequences, labels, order, smoothing):
    padded = ("<s>", *labels, "</s>")
    terms = [(padded[max(t - order + 1, 0) : t], padded[t]) for t in range(1, len(padded))]
    return np.prod([witten_bell(sequences, 3, *term, smoothing) for term in terms])


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1), st.sampled_from([0.0, 1.0]), st.sampled_from([0.0, 0.7, 8.0]))
def test_decoding_and_posteriors_match_enumeration(order, seed, smoothing, language_scale):
    rng, lengths = np.random.default_rng(seed), [1, 4, 2]
    sequences = [tuple(rng.integers(3, size=n).tolist()) for n in lengths * 3]
    acoustic, durations = 5 * rng.normal(size=(2, 7, 3))
    offsets, scales = np.cumsum([0, *lengths]), Scales(1.5, language_scale, 3.0)
    lattice = SegmentLattice(durations, offsets, NGram.estimate(sequences, 3, order, smoothing))
    best, posteriors = lattice.best(acoustic, scales), lattice.posteriors(acoustic, scales)
    for start, n in zip(offsets, lengths, strict=False):
        rows, paths = np.arange(start, start + n), np.array(list(product(range(3), repeat=n)))
        language = np.array(
            [sequence_probability(sequences, path, order, smoothing) for path in paths.tolist()]
        )
        shares = np.exp((acoustic + 1.5 * durations)[rows, paths].sum(axis=1) / 3) * language ** (
            language_scale / 3
        )
        assert best[rows].tolist() == paths[shares.argmax()].tolist()
        expected = np.einsum("p,ptk->tk", shares / shares.sum(), np.eye(3)[paths])
        assert posteriors[rows] == approx(expected, abs=1e-9)


@pytest.mark.parametrize("order", [2, 3])
def test_an_utterance_that_an_unsmoothed_model_forbids_is_named(order):
    lattice = SegmentLattice(np.zeros((5, 2)), np.array([0, 2, 5]), NGram.estimate([[0, 1]], 2, order, 0))
    with pytest.raises(ValueError, match=r"utterance 1.*smoothing"):
        lattice.best(np.zeros((5, 2)), Scales())


def test_dropping_histories_that_are_far_behind_changes_next_to_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    language = NGram.estimate(rng.integers(12, size=(200, 20)), 12, order=4)
    lattice, acoustic = (
        SegmentLattice(np.zeros((30, 12)), np.array([0, 30]), language),
        30 * rng.normal(size=(30, 12)),
    )
    best, posteriors = lattice.best(acoustic, Scales()), lattice.posteriors(acoustic, Scales())
    monkeypatch.setattr("thmm_ext.inference.lattice.lattice.MAX_HISTORIES", 10**6)
    assert 0 < np.abs(posteriors - lattice.posteriors(acoustic, Scales())).max() < 1e-3
    assert (best == lattice.best(acoustic, Scales())).all()


def test_durations_are_log_normal_and_survive_one_example():
    lengths = np.rint(np.random.default_rng(0).lognormal(3, 0.4, 5000)).astype(int)
    model = LogGaussianDurations.estimate(np.append(lengths, 7), np.append(0 * lengths, 1), 2)
    assert (model.means[0], model.variances[0]) == approx((3, 0.16), abs=0.02)
    expected = lognorm(np.sqrt(model.variances), scale=np.exp(model.means)).logpdf([[1], [7], [300]])
    assert model.log_probability(np.array([1, 7, 300])) == approx(expected)
    same = LogGaussianDurations.estimate(np.array([5, 5]), np.array([0, 0]), 1)
    assert np.isfinite(same.log_probability(np.array([5, 6]))).all()


def noisy_views(strengths, n=1500):
    """Labels, and the true log posteriors of independent looks at them."""
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=n)
    return labels, [
        log_softmax(s * (s * np.eye(4)[labels] + rng.normal(size=(n, 4))), axis=1) for s in strengths
    ]


def test_fitted_numbers_recover_the_true_ones():
    labels, (first, second) = noisy_views([1.5, 1.2], 4000)
    assert fit_temperature(30 * first, labels) == approx(30, rel=0.1)
    assert fit_weights([first, 5 * second], labels, "product") == approx([1, 0.2], rel=0.15)


@pytest.mark.parametrize("rule", RULES)
def test_a_confident_fool_adds_no_errors(rule):
    labels, good = noisy_views([1.5, 1.2])
    fool = np.log(softmax(20 * np.random.default_rng(1).normal(size=good[0].shape), axis=1))

    def errors(models):
        return (apply_weights(models, rule, fit_weights(models, labels, rule)).argmax(axis=1) != labels).sum()

    assert errors([fool, *good]) <= errors(good) < errors(good[:1])
