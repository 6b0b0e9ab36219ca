import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pykalman import KalmanFilter, UnscentedKalmanFilter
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
def test_a_parameter_that_varies_with_time_is_refused_by_name(name):
    values = random_parameters(np.random.default_rng(0), 2, 3)._asdict()
    values[name] = np.stack([values[name]] * 5)
    with pytest.raises(ValueError, match=f"{name} .* varied with time"):
        LinearDynamicModel.from_pykalman(KalmanFilter(**values))


@pytest.mark.parametrize(
    ("peer", "message"),
    [
        (UnscentedKalmanFilter(), "UnscentedKalmanFilter"),
        (KalmanFilter(observation_covariance=0), "observation_covariance is singular"),
        (KalmanFilter(em_vars=["transition_matrix"]), "em_vars names 'transition_matrix'"),
    ],
)
def test_whatever_else_cannot_be_held_is_refused_by_name(peer, message):
    with pytest.raises(ValueError, match=message):
        LinearDynamicModel.from_pykalman(peer)
