"""Models that are given in part, frozen in part, or built from the rarer stock distributions."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pomegranate import distributions as dist
from scipy import stats

import thmm_ext as te

X = np.random.default_rng(0).normal(size=(6, 30, 2))


def normal(mean, d=2):
    return dist.Normal(np.full(d, float(mean)), np.ones(d), covariance_type="diag")


@pytest.mark.parametrize("stay", [1.0, 0.7])
def test_left_right_with_given_edges_runs_from_the_first_state_to_the_last(stay):
    model = te.TemporalHMM([normal(0, 1), normal(3, 1)], [[0.9, 0.1], [0, stay]], topology="left-right")
    only_path = stats.norm.logpdf([3, 0], [0, 3]).sum() + np.log(0.1 * (1 - stay or 1))
    assert model.log_probability([[[3.0], [0.0]]]).item() == pytest.approx(only_path)


def test_left_right_keeps_given_starts_and_ends():
    model = te.TemporalHMM([normal(0), normal(3)], starts=[0.5, 0.5], ends=[0.2, 0.4], topology="left-right")
    assert_allclose(model.starts.exp(), [0.5, 0.5])
    assert_allclose(model.ends.exp(), [0.2, 0.4])
    assert_allclose(model.edges.exp(), [[0.4, 0.4], [0, 0.6]])


@pytest.mark.parametrize("states", [lambda: [normal(0), normal(3)], lambda: [dist.Normal(), dist.Normal()]])
def test_left_right_holds_for_states_added_later(states):
    later = te.TemporalHMM(topology="left-right", max_iter=2)
    later.add_distributions(states())
    at_once = te.TemporalHMM(states(), topology="left-right", max_iter=2)
    assert_allclose(later.fit(X).log_probability(X), at_once.fit(X).log_probability(X))


def test_a_frozen_emission_keeps_its_parts():
    first, feature = normal(1), normal(1, 1)
    states = [
        te.AutoregressiveNormal(1, np.zeros((1, 2, 2)), np.zeros(2), np.ones(2), initial=first, frozen=True),
        dist.IndependentComponents([feature, normal(1, 1)]).freeze(),
    ]
    te.TemporalHMM(states, max_iter=2).fit(X)
    assert_array_equal(first.means, [1, 1])
    assert_array_equal(feature.means, [1])


def test_inertia_reaches_the_initial_distribution():
    def step(inertia):
        given = np.zeros((1, 2, 2)), np.zeros(2), np.ones(2)
        emission = te.AutoregressiveNormal(1, *given, initial=normal(1), inertia=inertia)
        te.TemporalHMM([emission], max_iter=1).fit(X)
        return emission.initial.means - 1

    assert_allclose(step(0.75), step(0.0) / 4)


@pytest.mark.parametrize("kind", [dist.Categorical, te.TemporalCategorical, dist.Uniform])
def test_a_value_outside_the_starting_sample_is_allowed_for(kind):
    long = np.random.default_rng(0).integers(3, size=(1, 100_100, 1))
    long[0, -1] = 5
    assert te.TemporalHMM([kind()], max_iter=1).fit(long).log_probability(long).isfinite().all()


@pytest.mark.parametrize("covariance_type", ["diag", "full"])
def test_half_normal_is_fitted_and_sampled_by_its_mean_square(covariance_type):
    data = 3 * np.abs(X[:, :, :1])
    model = te.TemporalHMM([dist.HalfNormal(covariance_type=covariance_type)]).fit(data)
    exact = stats.halfnorm.logpdf(data, scale=np.sqrt(np.mean(data**2))).sum(axis=(1, 2))
    assert_allclose(model.log_probability(data), exact)
    assert_allclose(model.log_probability(torch.tensor(data, requires_grad=True)).detach(), exact)
    drawn = model.sample(1, 20_000, 0)
    assert drawn.min() >= 0 and drawn.square().mean() == pytest.approx(np.mean(data**2), rel=0.05)


@pytest.mark.parametrize("given", [(), (np.zeros(2), np.ones(2))])
def test_a_round_student_t_keeps_one_scale(given):
    state, data = dist.StudentT(4, *given, covariance_type="sphere"), X * [1, 3]
    data[0, 0, 0] = np.nan
    model = te.TemporalHMM([state], max_iter=5, tol=None).fit(data)
    scale = np.sqrt(state.covs.unique().item())
    exact = np.nansum(stats.t.logpdf(data, 4, state.means.numpy(), scale), axis=(1, 2))
    assert_allclose(model.log_probability(data), exact)
    assert np.diff(model.history.objective).min() > 0
    assert model.sample(2, 3, 0).isfinite().all()


def test_joint_categorical_trains_samples_and_refuses_other_symbols():
    codes = (X > 0.5).astype(int)
    model = te.TemporalHMM([dist.JointCategorical()]).fit(codes)
    counts = np.bincount((codes @ [2, 1]).ravel())
    assert_allclose(model.distributions[0].probs.ravel(), counts / counts.sum(), rtol=1e-6)
    assert model.sample(2, 3, 0).shape == (2, 3, 2)
    for symbol in (0.5, 2):
        with pytest.raises(ValueError, match=f"sequence 0, frame 1 holds the symbol {symbol}"):
            model.log_probability([[[0, 0], [1, symbol]]])


@pytest.mark.parametrize(
    "part",
    [
        dist.ConditionalCategorical(),
        dist.StudentT(3, covariance_type="full"),
    ],
)
def test_a_stock_distribution_without_a_density_is_refused_by_name(part):
    with pytest.raises(ValueError, match=f"state 1 holds a {type(part).__name__}.*Use "):
        te.TemporalHMM([dist.Normal(), part])


def test_a_bad_seed_is_named():
    with pytest.raises(ValueError, match="random_state must be"):
        te.TemporalGMM.gaussian(2, random_state=1.5).fit(X)


def test_scoring_between_batches_loses_no_statistics():
    codes = (X > 0.5).astype(int)
    model = te.TemporalHMM([dist.JointCategorical(np.full((2, 2), 0.25))])
    model.summarize(codes[:3])
    model.summarize(codes[3:])
    model.log_probability(codes)
    model.from_summaries()
    counts = np.bincount((codes @ [2, 1]).ravel())
    assert_allclose(model.distributions[0].probs.ravel(), counts / counts.sum(), rtol=1e-6)


class OwnNormal(dist.Normal):
    pass


def test_a_subclass_of_normal_sees_edits_and_samples_its_variance():
    model = te.TemporalHMM([OwnNormal(np.zeros(2), np.ones(2), covariance_type="diag")])
    model.log_probability(X)
    model.distributions[0].covs[:] = 9
    assert_allclose(model.log_probability(X), stats.norm.logpdf(X, scale=3).sum(axis=(1, 2)))
    assert model.sample(1, 10_000, 0).var() == pytest.approx(9, rel=0.05)


def test_threads_that_share_the_global_generator_draw_the_same_samples():
    model = te.TemporalHMM([OwnNormal(np.full(2, float(k)), np.eye(2)) for k in range(8)])
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: model.sample(20, 9, 1), range(12))
    assert all(torch.equal(first, other) for other in others)


def test_a_deep_copy_keeps_frozen_parameters():
    model = te.TemporalHMM([normal(0), normal(3)], [[0.9, 0.1], [0.2, 0.8]], max_iter=2)
    model.edges.frozen = model.distributions[0].means.frozen = True
    twin = copy.deepcopy(model).fit(X)
    assert_array_equal(twin.edges, model.edges)
    assert_array_equal(twin.distributions[0].means, [0, 0])


def test_a_stream_refuses_a_score_that_it_does_not_give():
    with pytest.raises(ValueError, match='scoring="chain"'):
        te.TemporalGMM([normal(0), normal(3)], scoring="chain").stream()
