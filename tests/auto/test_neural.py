import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import thmm_ext as te
from tests.auto.signals import ramps, utterances
from thmm_ext.classify.features import interpolated
from thmm_ext.classify.segment.data import as_segments, as_utterances
from thmm_ext.inference.validation import as_batch
from thmm_ext.neural import network
from thmm_ext.neural.layers import Convolution
from thmm_ext.neural.optimizer import Optimizer


def test_a_convolution_is_the_sum_over_its_taps():
    layer, x = Convolution(rng := np.random.default_rng(0), 2, 3, 3, 2), rng.standard_normal((7, 2), "f4")
    taps, padded = layer.weight.detach().numpy().reshape(3, 3, 2), np.pad(x, ((2, 2), (0, 0)))
    expected = sum(padded[2 * tap : 2 * tap + 7] @ taps[:, tap].T for tap in range(3))
    assert layer(torch.from_numpy(x)).detach().numpy() == pytest.approx(expected, abs=1e-6)


@settings(max_examples=30)
@given(st.lists(st.lists(st.floats(-9, 9) | st.just(np.nan), min_size=1, max_size=6), min_size=1, max_size=4))
def test_gaps_are_filled_within_each_sequence(values):
    X, expected = [np.array(x)[:, None] for x in values], []
    for x in X:
        seen = np.flatnonzero(~np.isnan(x))
        expected += [*(np.interp(np.arange(len(x)), seen, x[seen, 0]) if len(seen) else np.zeros(len(x)))]
    assert interpolated(as_batch(X)).frames[:, 0] == pytest.approx(expected, abs=1e-9)


def test_a_seed_decides_the_network_whatever_the_threads_and_torch_is_left_alone(threads, monkeypatch):
    monkeypatch.setattr(network, "PART", 64)  # so that even this batch is shared out
    X, y = ramps((10, 10), rng := np.random.default_rng(1))
    state, found = torch.get_rng_state(), []
    for n, seed in (1, 0), (2, 0), (2, 1):
        threads(n)
        model = te.NeuralClassifier("shape", random_state=seed).fit(X, y)
        found.append(model.predict_proba(X))
        assert torch.get_num_threads() == n
    assert np.array_equal(found[0], found[1]) and not np.array_equal(found[1], found[2])
    assert torch.equal(state, torch.get_rng_state())
    assert model.score(*ramps((20, 20), rng)) >= 0.95


def test_the_optimizer_is_torchs_adamw_under_our_schedule():
    gradients = torch.from_numpy(np.random.default_rng(0).standard_normal((20, 3)))
    ours, theirs = torch.ones(3, dtype=torch.float64), torch.ones(3, dtype=torch.float64)
    optimizer, reference = (
        Optimizer([ours], [], 20),
        torch.optim.AdamW([theirs], betas=(0.9, 0.98), weight_decay=0.05),
    )
    for step, gradient in enumerate(gradients):
        theirs.grad, reference.param_groups[0]["lr"] = (
            gradient,
            4e-3 * min((step + 1) / 1.6, (20 - step) / 14, 1),
        )
        reference.step()
        optimizer.step([gradient])
    assert ours.numpy() == pytest.approx(theirs.numpy(), abs=1e-12)


def test_an_utterance_scores_alike_in_any_company():
    X, y = utterances(6, np.random.default_rng(2))
    segments = as_segments(*as_utterances(X))
    scorer = te.NeuralScorer().fit(segments, np.unique(y, return_inverse=True)[1].ravel(), 3)
    alone = [segments.take(np.array([number])) for number in range(6)]
    expected = np.vstack([scorer.score_segments(part) for part in alone])
    assert scorer.score_segments(segments) == pytest.approx(expected, abs=1e-4)
    expected = np.vstack([scorer.score_frames(part.utterances) for part in alone])
    assert scorer.score_frames(segments.utterances) == pytest.approx(expected, abs=1e-4)


def test_an_unknown_design_is_refused():
    with pytest.raises(ValueError, match="design must be one of"):
        te.NeuralClassifier("large").fit(*ramps((2, 2), np.random.default_rng(3)))


def folded(n, rng):
    """A tent map with noise of deviation 0.1, which no linear model can predict."""
    X = np.zeros((n, 50, 1))
    X[:, 0] = rng.uniform(-0.5, 0.5, (n, 1))
    for t in range(1, 50):
        X[:, t] = 1 - 1.5 * np.abs(X[:, t - 1]).clip(max=1) + 0.1 * rng.standard_normal((n, 1))
    return X


def test_a_neural_emission_nears_the_true_density_and_em_never_falls(tmp_path):
    X, new = folded(40, rng := np.random.default_rng(4)), folded(40, rng)
    model = te.TemporalHMM([te.NeuralNormal()], max_iter=8, tol=None).fit(X)
    assert np.diff(model.history.objective).min() >= -1e-6
    emission, frames = model.distributions[0], torch.from_numpy(new)
    scores = emission.log_probability(frames[:, 1:].reshape(-1, 1), frames[:, :-1].reshape(-1, 1, 1))
    assert scores.mean().item() == pytest.approx(-0.5 * np.log(2 * np.pi * np.e * 0.01), abs=0.1)
    grid = torch.linspace(-9, 9, 9001, dtype=torch.float64)[:, None]
    density = emission.log_probability(grid, torch.full((9001, 1, 1), 0.5, dtype=torch.float64)).exp()
    assert density.sum().item() * 0.002 == pytest.approx(1)
    drawn = model.sample(20, 50, random_state=0).numpy()
    assert np.std(drawn[:, 1:] - 1 + 1.5 * np.abs(drawn[:, :-1]).clip(max=1)) == pytest.approx(0.1, rel=0.3)
    te.save(model, tmp_path / "model")
    assert torch.equal(te.load(tmp_path / "model").log_probability(new), model.log_probability(new))


def test_neural_emissions_are_states_like_any_other():
    X, y = ramps((8, 8), rng := np.random.default_rng(5))
    states = [te.NeuralNormal(steps=5), te.NeuralNormal(order=2, steps=5)]
    classifier = te.SequenceClassifier(te.TemporalHMM(states, topology="left-right", max_iter=3)).fit(X, y)
    assert classifier.score(*ramps((10, 10), rng)) >= 0.9


def test_a_classifier_takes_a_weight_as_repeats_in_any_order():
    X, y = ramps((4, 4), np.random.default_rng(0))
    weights = [3, 1, 0, 1, 2, 1, 1, 1]
    rows = np.repeat(range(8), weights)[::-1]
    weighted = te.NeuralClassifier().fit(X, y, weights)
    repeated = te.NeuralClassifier().fit([X[i] for i in rows], [y[i] for i in rows])
    assert np.array_equal(weighted.predict_proba(X), repeated.predict_proba(X))


def test_a_classifier_believes_the_heavier_label():
    X = np.random.default_rng(0).normal(size=(2, 40, 2)) + np.array([-2, 2])[:, None, None]
    model = te.NeuralClassifier().fit([*X, *X], [0, 1, 1, 0], [1, 1, 20, 20])
    assert model.predict_proba(X)[[0, 1], [1, 0]].min() > 0.7


def test_a_neural_emission_takes_a_weight_as_repeats_in_any_order():
    X, weights = np.random.default_rng(0).normal(size=(4, 50, 2)).cumsum(axis=1), [3, 1, 0, 2]

    def build():
        return te.TemporalHMM([te.NeuralNormal(steps=10) for _ in range(2)], max_iter=4, random_state=0)

    repeated = build().fit(X.repeat(weights, axis=0)[::-1])
    assert build().fit(X, sample_weight=weights).score(X) == pytest.approx(repeated.score(X), rel=1e-7)
