import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pykalman import KalmanFilter, UnscentedKalmanFilter
from pykalman.datasets import load_robot
from pykalman.sqrt import CholeskyKalmanFilter
from pytest import approx

from tests.ldm.oracles import parameters_of, random_parameters
from thmm_ext.inference.kalman.system import NAMES
from thmm_ext.models.ldm.model import LinearDynamicModel


def peers():
    rng = np.random.default_rng(0)
    edited = KalmanFilter(n_dim_state=2, n_dim_obs=3)
    edited.transition_matrices = [[0.5, 1], [0, 0.5]]
    return [
        KalmanFilter(*random_parameters(rng, 2, 3)),
        KalmanFilter(*random_parameters(rng, 4, 3, rank=2)),
        CholeskyKalmanFilter(*random_parameters(rng, 2, 3)),
        KalmanFilter(n_dim_state=2, n_dim_obs=3),
        KalmanFilter(initial_state_mean=0, transition_covariance=0.1, observation_matrices=[[1], [2], [3]]),
        KalmanFilter(transition_matrices=[[1, 1], [0, 1]], observation_matrices=[1, 0]),
        KalmanFilter(),
        KalmanFilter(observation_covariance=0),
        edited,
    ]


@pytest.mark.parametrize("peer", peers())
def test_a_converted_filter_gives_the_same_answers(peer):
    model = LinearDynamicModel.from_pykalman(peer)
    x = np.random.default_rng(0).standard_normal((25, model.d))
    assert model.log_probability([x]).item() == approx(peer.loglikelihood(x), rel=1e-10)
    for method in ("filter", "smooth"):
        for ours, theirs in zip(getattr(model, method)([x]), getattr(peer, method)(x), strict=True):
            assert_allclose(ours[0], theirs, atol=1e-7)
    assert model.to_pykalman().loglikelihood(x) == approx(peer.loglikelihood(x), rel=1e-10)


def test_a_round_trip_changes_nothing_and_shares_nothing():
    parameters = random_parameters(np.random.default_rng(0), 2, 3)
    learned = ["transition_matrices", "observation_covariance"]
    model = LinearDynamicModel.from_pykalman(KalmanFilter(*parameters, em_vars=learned, random_state=5))
    back = model.to_pykalman()
    model.transition_matrices *= 2
    assert (back.em_vars, back.random_state) == (learned, 5)
    for name, value in parameters._asdict().items():
        assert_array_equal(getattr(back, name), value)


def test_one_step_with_fixed_offsets_is_pykalmans():
    rng = np.random.default_rng(0)
    peer = KalmanFilter(*random_parameters(rng, 3, 4), em_vars=[n for n in NAMES if "offsets" not in n])
    x = rng.standard_normal((60, 4))
    model = LinearDynamicModel.from_pykalman(peer, max_iter=1, min_variance=0).fit([x])
    peer.em(x, n_iter=1)
    for name, value in parameters_of(model)._asdict().items():
        assert_allclose(value, getattr(peer, name), atol=1e-10)


@pytest.mark.parametrize("name", NAMES[:6])
@pytest.mark.parametrize("spare", [0, 1])
def test_a_parameter_that_varies_with_time_keeps_its_axis(name, spare):
    rng, moving = np.random.default_rng(0), name.startswith("transition")
    values = random_parameters(rng, 2, 3)._asdict()
    values[name] = np.stack(
        [getattr(random_parameters(rng, 2, 3), name) for _ in range(6 - moving * (1 - spare))]
    )
    model, x = LinearDynamicModel.from_pykalman(peer := KalmanFilter(**values)), rng.standard_normal((6, 3))
    for method in ("filter", "smooth"):
        for ours, theirs in zip(getattr(model, method)([x]), getattr(peer, method)(x), strict=True):
            assert_allclose(ours[0], theirs, atol=1e-9)
    assert_array_equal(getattr(model.to_pykalman(), name), values[name])
    with pytest.raises(ValueError, match=f"sequence 0 has 4 frames.* {name} for"):
        model.smooth([x[:4]])


def test_pykalmans_robot():
    robot = load_robot()
    given = [robot.transition_matrix, robot.observation_matrix, robot.initial_transition_covariance]
    given += [robot.initial_observation_covariance, robot.transition_offsets, robot.observation_offset]
    peer = KalmanFilter(
        *given, robot.initial_state_mean, robot.initial_state_covariance, em_vars=list(NAMES[:4])
    )
    model, x = LinearDynamicModel.from_pykalman(peer, max_iter=1, min_variance=0), robot.observations
    assert_allclose(model.smooth([x]).means[0], peer.smooth(x)[0], atol=1e-7)
    assert model.score([x]) == approx(peer.loglikelihood(x), rel=1e-10)
    model.fit([x := x.filled(0)])  # pykalman's EM leaves a masked frame out, where ours fills it in
    peer.em(x, n_iter=1)
    for name in NAMES:
        assert_allclose(getattr(model.to_pykalman(), name), getattr(peer, name), atol=1e-6)


@pytest.mark.parametrize(
    ("peer", "message"),
    [
        (UnscentedKalmanFilter(), "UnscentedKalmanFilter"),
        (KalmanFilter(em_vars=["transition_matrix"]), "em_vars names 'transition_matrix'"),
    ],
)
def test_whatever_else_cannot_be_held_is_refused_by_name(peer, message):
    with pytest.raises(ValueError, match=message):
        LinearDynamicModel.from_pykalman(peer)
