"""`likelihood`, against models that are built with the same values, and against differences."""

import math
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from pomegranate.distributions import Normal, Poisson, StudentT

import thmm_ext as te
from tests.summary.examples import local_level, normals, two_regimes

X = np.abs(two_regimes(3)).round().reshape(3, 100, 1)[:, :20]
EDGES = np.array([[0.7, 0.3], [0.4, 0.6]])
STATES = {
    "normal": lambda values: [Normal(own[None], np.ones(1), "diag") for own in values],
    "student": lambda values: [StudentT(4, own[None], np.ones(1)) for own in values],
    "poisson": lambda values: [Poisson(own[None]) for own in values],
}


def tensor(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("kind", STATES)
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (te.TemporalHMM, {"starts": [0.2, 0.8]}),
        (te.TemporalHMM, {"starts": "stationary"}),
        (te.TemporalGMM, {"starts": "stationary"}),
    ],
)
def test_it_scores_as_a_model_with_those_values(kind, build, options):
    weights, values, name = (
        np.array([1, 0.5, 3]),
        np.array([0.5, 3]),
        "lambdas" if kind == "poisson" else "means",
    )
    likelihood = build(STATES[kind](np.ones(2)), np.full((2, 2), 0.5), **options).likelihood(X, weights)
    expected = build(STATES[kind](values), EDGES, **options).log_probability(X).numpy() @ weights
    assert likelihood(edges=EDGES, **{name: values}).item() == pytest.approx(expected, rel=1e-12)
    assert torch.autograd.gradcheck(
        lambda edges, own: -2 * likelihood(edges=edges, **{name: own}), (tensor(EDGES), tensor(values))
    )


def test_a_factory_a_tie_and_one_state_by_its_path():
    model = te.TemporalHMM.gaussian(2, max_iter=2, n_init=1, random_state=0).fit(X.astype(np.float32))
    likelihood = pickle.loads(pickle.dumps(model.likelihood(X.astype(np.float32))))
    assert likelihood().item() == pytest.approx(model.score(X), rel=1e-12)
    assert torch.autograd.gradcheck(
        lambda starts, covs: likelihood(starts=starts, covs=covs), (tensor([0.3, 0.7]), tensor([[1], [2]]))
    )
    low, high = normals(0, 3)
    high.covs = low.covs
    likelihood = te.TemporalHMM([low, high]).likelihood(X)
    assert torch.autograd.gradcheck(lambda covs: likelihood(covs=covs), tensor(2))
    assert likelihood(**{"distributions[1].means": [4.0]}) == likelihood(means=[0.0, 4.0])


def test_an_ldm():
    model = local_level().set_params(max_iter=2).fit(X)
    likelihood = model.likelihood(X)
    assert likelihood().item() == pytest.approx(model.score(X))
    assert torch.autograd.gradcheck(
        lambda F, Q: likelihood(transition_matrices=F, transition_covariance=Q), (tensor(0.9), tensor([[2]]))
    )
    assert likelihood(observation_covariance=0.0, transition_covariance=0.0) == -math.inf


def test_float32_tensors_get_float32_gradients_and_the_model_is_a_snapshot():
    model, means = te.TemporalHMM(normals(0)), torch.tensor([1.0], requires_grad=True)
    likelihood = model.likelihood(X)
    model.distributions[0].covs.data *= 9
    likelihood(means=means).backward()
    assert means.grad.dtype == torch.float32
    assert_allclose(means.grad, (X - 1).sum())


@pytest.mark.parametrize("covs", [[0, 1], [math.inf, 1], [math.nan, 1]])
def test_overflow_in_a_sampler_is_impossible_and_no_error(covs):
    score = te.TemporalHMM(normals(0, 3)).likelihood(X)(covs=(covs := tensor(covs)))
    score.backward()
    assert score == -math.inf and not covs.grad.any()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"variances": [1, 1]}, r"no parameter 'variances'.*'covs', 'edges', 'means'\]"),
        ({"starts": [0.5, 0.5]}, "no parameter 'starts'"),
        ({"means": [1, 2, 3]}, r"must have shape \(2, 1\)"),
        ({"edges": np.log(EDGES)}, "not their logs"),
        ({"edges": EDGES.T}, "row 0 of edges sums to 1.1"),
    ],
)
def test_slips_are_named(given, message):
    with pytest.raises(ValueError, match=message):
        te.TemporalHMM(normals(0, 3), starts="stationary").likelihood(X)(**given)
