import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

from tests.ldm.oracles import assert_never_falls, build, em_step, parameters_of, random_parameters, with_gaps
from thmm_ext.inference.kalman.system import COVARIANCES, NAMES
from thmm_ext.models.ldm.model import LinearDynamicModel


def assert_same(ours, theirs, tolerance=1e-8):
    for name, a, b in zip(NAMES, ours, theirs, strict=True):
        assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=name)


def radius(model):
    return np.abs(np.linalg.eigvals(model.transition_matrices.numpy())).max()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 6), st.integers(1, 19), st.sampled_from([0, 0.1, 0.6]), st.integers(0, 10**6))
def test_one_step_is_the_textbook_update(n, d, share, seed):
    rng = np.random.default_rng(seed)
    parameters = random_parameters(rng, n, d)
    X = [with_gaps(rng, rng.standard_normal((T, d)), share * (T % 2)) for T in rng.integers(1, 7, 12)]
    weights = rng.random(12) * (np.arange(12) > 0)
    model = build(parameters, max_iter=1, min_variance=0)
    model.summarize(X[:5], weights[:5])
    model.summarize(X[5:], weights[5:])
    expected = em_step(parameters, X, weights)
    if np.linalg.cond(expected.observation_covariance) < 1e8:
        model.from_summaries()
        assert_same(parameters_of(model), expected)


@pytest.mark.parametrize("share", [0, 0.2])
def test_one_step_on_long_and_on_many_sequences(share):
    rng = np.random.default_rng(0)
    parameters = random_parameters(rng, 2, 2)
    X = [with_gaps(rng, rng.standard_normal((T, 2)), share) for T in [260, 150, 150, *rng.integers(1, 9, 70)]]
    model = build(parameters, max_iter=1, min_variance=0).fit(X)
    assert_same(parameters_of(model), em_step(parameters, X, np.ones(len(X))))


RULES = [
    {},
    {"covariance_type": "diag"},
    {"stable": True},
    {"stable": True, "inertia": 0.5, "fixed": "transition_offsets"},
    {"min_variance": 0.5},
    {"min_variance": 0.5, "inertia": 0.3, "covariance_type": "diag"},
    {"fixed": ("observation_matrices", "transition_offsets", "initial_state_mean")},
]


def awkward_data(kind, rng):
    walk = rng.standard_normal((4, 40, 2)).cumsum(1)
    return {
        "flat": walk * [1, 0],
        "constant": walk * [1, 0] + [0, 1],
        "offset": rng.standard_normal((1, 100, 2)) + 1e6,
        "scales": walk * [1e-3, 1e3],
        "copies": walk[:, :, [0, 0, 1]],
        "growth": 1.1 ** np.arange(40.0)[:, None] * (1 + rng.random((4, 1, 2))) + 0.1 * walk,
        "ramp": np.arange(30.0).reshape(1, 30, 1),
        "gaps": with_gaps(rng, walk, 0.4),
        "unseen channel": walk * [1, np.nan],
        "two values": np.array([1.0, 1, 1, 2, 2, 2]).reshape(1, 6, 1),
        "one frame": walk[:1, :1],
        "single frames": walk.reshape(-1, 1, 2),
    }[kind]


KINDS = ["flat", "constant", "offset", "scales", "copies", "growth", "ramp", "gaps", "unseen channel"]
KINDS += ["two values", "one frame", "single frames"]


@pytest.mark.parametrize("kind", KINDS)
def test_awkward_data_gives_a_finite_fit_that_never_falls(kind):
    X = awkward_data(kind, np.random.default_rng(0))
    for n, rules in zip(itertools.cycle([3, 1, 6]), [{}, *RULES]):
        model = LinearDynamicModel(n, max_iter=30, tol=None, random_state=0, **rules).fit(X)
        assert_never_falls(model)
        assert model.log_probability(X).sum() > model.history.objective[0]
        assert radius(model) < 1 or not rules.get("stable")
        for name in COVARIANCES:
            value = getattr(model, name).numpy()
            assert np.linalg.eigvalsh(value)[0] > 0.999 * rules.get("min_variance", 0)
            if "covariance_type" in rules and name != "initial_state_covariance":
                assert_array_equal(value, np.diag(value.diagonal()))


@pytest.mark.parametrize("rules", [{}, {"stable": True}, {"min_variance": 0}])
@pytest.mark.parametrize("rank", [0, 1])
def test_singular_process_noise_trains(rules, rank):
    rng = np.random.default_rng(rank)
    parameters = random_parameters(rng, 3, 2, rank)
    X = build(parameters).sample(20, 10, 0) + 0.3
    assert_never_falls(build(parameters, max_iter=20, tol=None, **rules).fit(X))


@pytest.mark.parametrize("offset", [1e6, 1e8])
def test_a_start_far_from_the_data_trains(offset):
    eye, zero = np.eye(2), np.zeros(2)
    model = LinearDynamicModel(2, eye, eye, eye, eye, zero, zero, zero, eye, max_iter=30, tol=None)
    assert_never_falls(model.fit(np.random.default_rng(0).standard_normal((1, 100, 2)) + offset))


def test_known_dynamics_are_recovered():
    rng = np.random.default_rng(0)
    turn = 0.95 * np.array([[np.cos(0.5), -np.sin(0.5)], [np.sin(0.5), np.cos(0.5)]])
    truth = build(random_parameters(rng, 2, 4)._replace(transition_matrices=turn))
    X, held_out = truth.sample(1000, 20, 1), truth.sample(1000, 20, 2)
    model = LinearDynamicModel(2, random_state=0, tol=1e-6, max_iter=500).fit(X)
    values = np.linalg.eigvals(model.transition_matrices.numpy())
    assert_allclose(np.abs(values), 0.95, atol=0.01)
    assert_allclose(np.abs(np.angle(values)), 0.5, atol=0.01)
    assert model.log_probability(held_out).mean() > truth.log_probability(held_out).mean() - 0.1
    assert model.history.converged
    assert LinearDynamicModel(2, max_iter=2).fit(X).history.stop_reason == "max_iter"


def test_more_states_than_features_are_all_used():
    # Three states seen through one channel are far likelier than any model with a dead state.
    F = np.array([[0.95, 0, 0], [0, 0.3, -0.9], [0, 0.9, 0.3]])
    truth = LinearDynamicModel(3, F, [1, 1, 0], np.eye(3), 0.1, np.zeros(3), 0, np.zeros(3), np.eye(3))
    X = truth.sample(10, 500, 0)
    model = LinearDynamicModel(3, random_state=0).fit(X)
    assert model.history.objective[-1] > truth.log_probability(X).sum() - 0.005 * 5000


def test_units_and_offsets_of_channels_change_nothing():
    X = build(random_parameters(np.random.default_rng(0), 2, 3)).sample(30, 10, 0).numpy()
    scale = np.array([1e-3, 1, 1e3])
    plain, scaled = (
        LinearDynamicModel(2, random_state=0, max_iter=15).fit(Y) for Y in (X, (X + 1e6) * scale)
    )
    assert scaled.history.objective == approx(plain.history.objective, rel=1e-7)
    assert_allclose(
        scaled.observation_covariance.numpy() / np.outer(scale, scale), plain.observation_covariance, 1e-5
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_fixed_parameter_stays_and_the_others_move(name):
    rng = np.random.default_rng(0)
    parameters = random_parameters(rng, 2, 3)
    model = build(parameters, fixed=[name], max_iter=5).fit(rng.standard_normal((10, 8, 3)))
    assert_never_falls(model)
    for other, old, new in zip(NAMES, parameters, parameters_of(model), strict=True):
        assert np.array_equal(old, new) == (other == name)


@pytest.mark.parametrize("name", NAMES)
def test_any_one_parameter_can_be_given_alone(name):
    rng = np.random.default_rng(0)
    value = getattr(random_parameters(rng, 3, 2), name)
    model = LinearDynamicModel(3, **{name: value}, fixed=name, max_iter=10, random_state=0)
    assert_never_falls(model.fit(5 + rng.standard_normal((10, 8, 2))))
    assert_array_equal(getattr(model, name), value)


def test_inertia_blends_and_frozen_holds():
    rng = np.random.default_rng(0)
    old, X = random_parameters(rng, 2, 3), rng.standard_normal((10, 8, 3))
    blend = [0.3 * a + 0.7 * b for a, b in zip(old, em_step(old, X, np.ones(10)), strict=True)]
    assert_same(parameters_of(build(old, max_iter=1, inertia=0.3).fit(X)), blend)
    assert_same(parameters_of(build(old, frozen=True).fit(X)), old, 0)
    assert_same(parameters_of(build(old).freeze().fit(X)), old, 0)


def test_a_weight_is_a_number_of_copies_and_batches_are_their_union():
    X = list(build(random_parameters(np.random.default_rng(0), 2, 3)).sample(6, 10, 0).numpy())

    def fitted(*data):
        return parameters_of(LinearDynamicModel(2, random_state=0, max_iter=5).fit(*data))

    assert_same(fitted(X, [2, 0, 1, 1, 1, 1]), fitted([X[0], X[0], *X[2:]]))
    assert_same(fitted([X[:2], X[2:]]), fitted(X))


def test_a_label_seen_once_wins_only_near_its_frame():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200, 10, 39))
    common, rare = (LinearDynamicModel(12, max_iter=10, random_state=0).fit(Y) for Y in (X, X[:1, :1]))
    for others in (X[1:], X[1:, :1]):
        assert rare.log_probability(others).isfinite().all()
        assert (rare.log_probability(others) < common.log_probability(others)).all()


def test_the_seed_alone_decides_the_result():
    rng = np.random.default_rng(0)
    X = [with_gaps(rng, rng.standard_normal((T, 39)), 0.1 * (T == 3)) for T in rng.integers(1, 20, 1500)]
    results, threads = [], torch.get_num_threads()
    for count in (1, 2, 3):
        torch.set_num_threads(count)
        torch.manual_seed(count)
        np.random.seed(count)
        model = LinearDynamicModel(12, max_iter=2, random_state=7).fit(X)
        results.append([*parameters_of(model), model.log_probability(X), model.sample(2, 5)])
    torch.set_num_threads(threads)
    for result in results[1:]:
        for a, b in zip(results[0], result, strict=True):
            assert_array_equal(a, b)


def test_a_collapse_without_floors_is_refused_and_changes_nothing():
    model = LinearDynamicModel(1, min_variance=0, tol=None, max_iter=5000, random_state=0)
    with pytest.raises(ValueError, match="min_variance"):
        model.fit(awkward_data("copies", np.random.default_rng(0)))
    assert model.transition_matrices is None and model.d is None
