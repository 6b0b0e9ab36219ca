"""Diffuse and stationary starts."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from sklearn.base import clone

import thmm_ext as te
from tests.ldm import oracles
from tests.ldm.oracles import assert_never_falls, build, random_parameters, with_gaps, with_start
from tests.ldm.test_training import KINDS, RULES, awkward_data
from thmm_ext.inference.kalman.system import NAMES, Matrices
from thmm_ext.models.ldm.model import LinearDynamicModel

STARTS = ["diffuse", "stationary"]
PARAMETERS = random_parameters(np.random.default_rng(0), 2, 3)
X = np.random.default_rng(1).standard_normal((4, 9, 3))


def assert_diffuse(mean, covariance, expected, rows):
    """Finite where the oracle's infinite part is 0, and there equal to it."""
    _, means, joint, flat = expected
    known = flat.diagonal()[rows] < 1e-13
    assert_array_equal(np.isfinite(covariance.diagonal()), known)
    assert_allclose(mean[known], means[rows[known]], 1e-6, 1e-6)
    assert_allclose(covariance[known][:, known], joint[np.ix_(rows[known], rows[known])], 1e-6, 1e-6)


def assert_matches_least_squares(parameters, X):
    model, (d, n) = with_start(parameters, "diffuse"), parameters.observation_matrices.shape
    scores, filtered, smoothed, ahead = (
        model.log_probability(X),
        model.filter(X),
        model.smooth(X),
        model.forecast(X, 2),
    )
    for i, x in enumerate(X):
        whole, T = oracles.diffuse(parameters, np.vstack([x, np.full((2, d), np.nan)])), len(x)
        assert scores[i].item() == approx(whole[0], rel=1e-7, abs=1e-7)
        assert_diffuse(*(part[i][1].numpy() for part in ahead), whole, np.arange(-d, 0))
        stream = model.stream()
        for t in range(T):
            rows, so_far = np.arange(t * n, t * n + n), oracles.diffuse(parameters, x[: t + 1])
            assert_diffuse(*(part[i][t].numpy() for part in smoothed), whole, rows)
            assert_diffuse(*(part[i][t].numpy() for part in filtered), so_far, rows)
            assert_diffuse(*(part[0].numpy() for part in stream.update(x[t : t + 1])), so_far, rows)
        assert stream.log_probability == approx(whole[0], rel=1e-7, abs=1e-7)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(1, 9), st.sampled_from([None, 1]), st.integers(0, 10**6))
def test_a_diffuse_start_is_least_squares_on_the_first_state(n, d, rank, seed):
    rng = np.random.default_rng(seed)
    turn = np.linalg.qr(rng.standard_normal((n, n)))[0] * rng.uniform(0.7, 1.2, n)
    X = [
        with_gaps(rng, rng.standard_normal((T, d)), share)
        for T, share in [(6, 0), (1, 0), (6, 0.6), (3, 0.3)]
    ]
    X[2][0] = np.nan
    assert_matches_least_squares(random_parameters(rng, n, d, rank)._replace(transition_matrices=turn), X)


@pytest.mark.parametrize(
    ("F", "H"),
    [
        ([[1, 1], [0, 1]], [[1, 0]]),
        ([[1, 1], [0, 1]], [[1, 0], [2, 0]]),
        ([[1, 0], [0, 1]], [[1, 0.3]]),  # never determined
        ([[0.5, 0], [1, 0]], [[1, 0]]),  # F loses a direction before it is seen
        ([[1, 0, 0, 0], [0, -1, -1, -1], [0, 1, 0, 0], [0, 0, 1, 0]], [[1, 1, 0, 0]]),
    ],
)
def test_structured_systems(F, H, instruction_set):
    rng, F, H = np.random.default_rng(0), np.array(F, float), np.array(H, float)
    X = rng.standard_normal((2, 8, len(H)))
    X[1, [0, 2], 0] = np.nan
    assert_matches_least_squares(Matrices(F, H, *random_parameters(rng, len(F), len(H))[2:]), X)


@pytest.mark.parametrize("initial", STARTS)
@pytest.mark.parametrize("share", [0, 0.01, 0.3])
def test_long_sequences_agree_with_statsmodels(initial, share):
    rng = np.random.default_rng(0)
    parameters = random_parameters(rng, 3, 2)
    parameters = parameters._replace(observation_covariance=np.diag([0.5, 2.0]))
    x = with_gaps(rng, build(parameters).sample(1, 700, 0)[0].numpy(), share)
    model, peer = with_start(parameters, initial), oracles.statsmodels_smoother(parameters, x, initial)
    assert model.log_probability([x]).item() == approx(peer.llf, rel=1e-10)
    means, covariances = model.smooth(x[None])
    assert_allclose(means[0], peer.smoothed_state.T, atol=1e-7)
    assert_allclose(covariances[0, 3:], peer.smoothed_state_cov.T[3:], atol=1e-7)


def test_a_long_gap_at_the_start_only_scales_the_diffuse_likelihood():
    F = np.array([[0.9, 0.4], [0.1, 0.3]])
    model = with_start(
        random_parameters(np.random.default_rng(0), 2, 1)._replace(transition_matrices=F), "diffuse"
    )
    late, early = model.log_probability([np.vstack([np.full((140, 1), np.nan), X[0, :, :1]]), X[0, :, :1]])
    assert late.item() == approx(early.item() - 140 * np.log(np.linalg.det(F)))


def test_the_units_of_states_and_channels_cost_no_digits():
    F, H, Q, R, b, d, *_ = parameters = random_parameters(np.random.default_rng(0), 3, 2)
    z, c, x = np.array([1e-7, 1, 1e9]), np.array([1e8, 1e-6]), X[0, :, :2]
    scaled = F * z[:, None] / z, H * c[:, None] / z, Q * np.outer(z, z), R * np.outer(c, c), b * z, d * c
    expected = oracles.diffuse(parameters, x)[0] + np.log(z).sum() - len(x) * np.log(c).sum()
    assert with_start(scaled, "diffuse").log_probability([x * c]).item() == approx(expected, rel=1e-9)


def test_a_stationary_start_is_the_fixed_point_of_the_moves():
    model, same = with_start(PARAMETERS, "stationary"), build(oracles.stationary(PARAMETERS))
    assert_allclose(model.log_probability(X), same.log_probability(X), 1e-12)
    assert_allclose(model.sample(3, 4, 0), same.sample(3, 4, 0), 1e-10)
    assert model.to_pykalman().loglikelihood(X[0]) == approx(same.log_probability(X)[0].item())
    model.transition_matrices = np.eye(2)
    with pytest.raises(ValueError, match="no stationary distribution"):
        model.log_probability(X)


def test_diffuse_draws():
    model, x = with_start(random_parameters(np.random.default_rng(0), 2, 1), "diffuse"), X[:1, :4, :1]
    paths, (means, covariances) = model.sample_paths(x, 2000, 0)[0].numpy(), model.smooth(x)
    white = np.linalg.solve(np.linalg.cholesky(covariances[0, 0]), (paths[:, 0] - means[0, 0].numpy()).T)
    assert_allclose(white @ white.T / 2000, np.eye(2), atol=0.1)
    assert model.sample(4000, 1, 0).mean().item() == approx(model.observation_offsets.item(), abs=0.1)
    with pytest.raises(ValueError, match="sequence 1 do not determine"):
        model.sample_paths([x[0], x[0, :1]])


@pytest.mark.parametrize("initial", STARTS)
def test_gradients_are_those_of_the_joint_gaussian(initial):
    rng = np.random.default_rng(0)
    parameters, data = random_parameters(rng, 3, 2), [X[0, :, :2], with_gaps(rng, X[1, :, :2], 0.4)]
    data[1][0, 0] = np.nan
    model = with_start(parameters, initial).requires_grad_()
    (model.log_probability(data) @ torch.tensor([1, -0.5]).double()).backward()

    def total(values):
        if initial == "diffuse":
            return np.dot([oracles.diffuse(values, x)[0] for x in data], [1, -0.5])
        return np.dot([oracles.condition(oracles.stationary(values), x)[0] for x in data], [1, -0.5])

    for name, value in zip(NAMES[:6], parameters, strict=False):
        step = 1e-5 * rng.standard_normal(value.shape)
        step = step + step.T if "covariance" in name else step
        up, down = (total(parameters._replace(**{name: value + sign * step})) for sign in (1, -1))
        assert (getattr(model, name).grad.numpy() * step).sum() == approx((up - down) / 2, rel=1e-4), name


@pytest.mark.parametrize("initial", STARTS)
@pytest.mark.parametrize("kind", KINDS)
def test_awkward_data_never_falls(initial, kind):
    X = awkward_data(kind, np.random.default_rng(0))
    for n, rules in zip([2, 3, 1], RULES[KINDS.index(kind) % 3 :: 2], strict=False):
        model = LinearDynamicModel(n, initial=initial, max_iter=15, tol=None, random_state=0, **rules).fit(X)
        assert_never_falls(model)
        assert model.log_probability(X).isfinite().all()


@pytest.mark.parametrize("initial", STARTS)
def test_weights_are_copies_in_ragged_batches(initial):
    data = [X[0, :, :1], X[1, :1, :1], X[2, :5, :1], np.where(np.arange(9)[:, None] % 3, X[3, :, :1], np.nan)]
    parameters = random_parameters(np.random.default_rng(0), 2, 1)
    weighted, copies = (
        with_start(parameters, initial, max_iter=8, tol=None).fit(*arguments)
        for arguments in [(data, [2, 1, 0, 1]), ([[data[0], data[1]], [data[0], data[3]]],)]
    )
    assert_never_falls(weighted)
    assert_allclose(weighted.history.objective, copies.history.objective, 1e-8)


def test_learning_under_a_diffuse_start_does_not_depend_on_the_basis():
    F, H, Q, R, b, d, *_ = PARAMETERS
    A = np.array([[30, 2], [-1, 0.1]])
    other = A @ F @ np.linalg.inv(A), H @ np.linalg.inv(A), A @ Q @ A.T, R, A @ b, d
    one, two = (with_start(each, "diffuse", max_iter=10, tol=None).fit(X) for each in (PARAMETERS, other))
    assert_allclose(one.history.objective, two.history.objective, 1e-8)


@pytest.mark.parametrize("initial", STARTS)
def test_the_start_is_saved_cloned_and_replaces_m_and_p(initial, tmp_path):
    model = LinearDynamicModel(2, initial=initial, max_iter=3, random_state=0).fit(X)
    model.summarize(X)
    te.save(model, tmp_path / "model.thmm")
    for other in (te.load(tmp_path / "model.thmm"), clone(model).fit(X)):
        assert other.initial == initial and other.initial_state_mean is None
        assert_array_equal(other.log_probability(X), model.log_probability(X))
    with pytest.raises(ValueError, match="takes the place of initial_state_mean"):
        build(PARAMETERS, initial=initial)
    converted = LinearDynamicModel.from_pykalman(build(PARAMETERS).to_pykalman(), initial=initial)
    assert_array_equal(converted.log_probability(X), with_start(PARAMETERS, initial).log_probability(X))


def test_pykalman_has_no_diffuse_start():
    with pytest.raises(ValueError, match="no diffuse start"):
        with_start(PARAMETERS, "diffuse").to_pykalman()
