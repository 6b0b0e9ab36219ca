"""Chains that start from their own stationary distribution."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from pomegranate.distributions import Normal
from sklearn.base import clone

import thmm_ext as te
from tests.hmm import builders
from thmm_ext.models.markov.stationary import Elimination, improved, stationary
from thmm_ext.parameters.coordinates import Coordinates
from thmm_ext.parameters.probabilities import log


def test_the_distribution_is_the_limit_of_the_powers():
    for n in (1, 2, 3, 7):
        edges = np.random.default_rng(n).dirichlet(np.ones(n), (2, 3, n))
        assert_allclose(stationary(np.log(edges)), np.linalg.matrix_power(edges, 256)[..., 0, :], rtol=1e-11)


def test_rare_moves_lose_no_precision():
    up, down = np.array([0.3, 1e-30, 0.2]), np.array([0.1, 3e-30, 1e-20])
    edges = np.diag(up, 1) + np.diag(down, -1)
    balanced = np.cumprod([1, *(up / down)])
    found = stationary(log(edges + np.diag(1 - edges.sum(axis=1))))
    assert_allclose(found, balanced / balanced.sum(), rtol=1e-13)


def test_a_state_that_is_left_for_good_has_no_share():
    edges = np.array([[0.5, 0, 0.5, 0], [0, 0.9, 0.1, 0], [0, 0, 0.8, 0.2], [0, 0, 0.6, 0.4]])
    assert_allclose(stationary(log(edges)), [0, 0, 0.75, 0.25], rtol=1e-13)


def test_the_gradient_survives_rare_moves():
    rng = np.random.default_rng(0)
    logs, counts = np.log(rng.dirichlet(np.ones(4), 4)), rng.uniform(0, 2, 4)
    logs[:2, 2:] -= 60
    logs[2:, :2] -= 61
    steps = 1e-5 * np.eye(16).reshape(4, 4, 4, 4)
    expected = np.log(stationary(logs + steps) / stationary(logs - steps)) @ counts / 2e-5
    assert_allclose(Elimination(logs).gradient(counts), expected, atol=1e-8)


def test_a_step_never_lowers_the_objective_however_the_counts_lie():
    rng = np.random.default_rng(0)
    logs = np.log(rng.dirichlet(np.full(3, 0.3), (300, 3)))
    counts, starts = np.exp(rng.normal(0, 4, (300, 3, 3))), np.exp(rng.normal(0, 4, (300, 3)))

    def objective(logs):
        return (counts * logs).sum(axis=(1, 2)) + (starts * np.log(stationary(logs))).sum(axis=1)

    assert (objective(improved(logs, counts, starts)) > objective(logs)).all()


def normals(*means):
    return [Normal(np.array([mean], float), np.ones(1), covariance_type="diag") for mean in means]


def stationary_model(kind, **options):
    rng, options = np.random.default_rng(1), {"starts": "stationary", "smoothing": 0} | options
    edges = builders.rows(rng, 3, 3)
    if kind == "gmm":
        return te.TemporalGMM(normals(-4, 0, 4), edges, **options)
    if kind == "components":
        inner = te.TemporalGMM(normals(5, 11), [[0.6, 0.4], [0.5, 0.5]], "stationary")
        return te.TemporalHMM([*normals(-4, 0), inner], edges, **options)
    if kind == "durations":
        options["durations"] = builders.rows(rng, 3, 3)[:, :2]
    return te.TemporalHMM(normals(-4, 0, 4), edges, **options)


KINDS = ["plain", "gmm", "components", "durations"]


@pytest.mark.parametrize("kind", KINDS)
def test_em_climbs_to_where_the_likelihood_is_flat(kind):
    model = stationary_model(kind, tol=None, max_iter=150)
    X = model.sample(25, 6, random_state=0)
    X[:8, 0] = -4  # so that the first frames disagree with the others
    record, batch = model.fit(X)._checked(X)
    assert np.diff(model.history.objective).min() > -1e-9
    vector = (coordinates := Coordinates(record)).vector(record)
    for step in 1e-5 * np.eye(len(vector)):
        up, down = (coordinates.record(vector + sign * step).score(batch).sum() for sign in (1, -1))
        assert abs(up - down) / 2e-5 < 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_reach_edges_through_the_start(kind):
    model = stationary_model(kind)
    X = model.sample(4, 2, random_state=0)
    tables = {name: p for name, p in model.named_parameters() if name.endswith(("edges", "durations"))}
    model.requires_grad_().log_probability(X).sum().backward()
    for table in tables.values():
        step = 1e-6 * torch.randn(table.shape, generator=torch.Generator().manual_seed(0), dtype=table.dtype)
        table.data += step
        up = model.score(X)
        table.data -= 2 * step
        assert (up - model.score(X)) / 2 == pytest.approx(float((table.grad * step).sum()), rel=1e-4)
        table.data += step


def test_starts_follows_the_edges_and_is_no_parameter():
    model = stationary_model("plain")
    X = model.sample(3, 4, random_state=0)
    model.edges.data[0] = torch.tensor([0.5, 0.25, 0.25]).double().log()
    edges = model.edges.exp().numpy()
    free = te.TemporalHMM(normals(-4, 0, 4), edges, limit := np.linalg.matrix_power(edges, 256)[0])
    assert_allclose(model.starts.exp(), limit)
    assert model.score(X) == pytest.approx(free.score(X), rel=1e-12)
    assert te.to_pomegranate(model).log_probability(X).sum() == pytest.approx(free.score(X))
    assert model.n_parameters == free.n_parameters - 2
    free.starts = "stationary"
    assert free.n_parameters == model.n_parameters
    model.starts = torch.nn.Parameter(torch.full((3,), 1 / 3).double().log())
    assert_allclose(model.get_params()["starts"], 1 / 3)


def test_with_durations_the_start_is_the_share_of_the_frames():
    durations = [[0, 0, 1], [0.5, 0.25, 0.125]]  # means of 3 and 2
    model = te.TemporalHMM(normals(0, 9), [[0, 1], [1, 0]], "stationary", durations=durations)
    assert_allclose(model.starts.exp(), [0.6, 0.4])
    assert_allclose(model.predict_proba(np.full((1, 1, 1), np.nan))[0, 0], [0.6, 0.4])


@pytest.mark.parametrize("factory", [te.TemporalHMM.gaussian, te.TemporalGMM.gaussian])
def test_copies_keep_it(factory, tmp_path):
    X = stationary_model("plain").sample(2, 40, random_state=0)
    model = factory(2, starts="stationary", random_state=0).fit(X)
    te.save(model, tmp_path / "model.thmm")
    kept = [te.load(tmp_path / "model.thmm"), copy.deepcopy(model), te.from_pomegranate(model)]
    refitted = [clone(model).fit(X), clone(model).set_params(smoothing=1.0).fit(X)]
    for twin in kept + refitted:
        assert twin.get_params()["starts"] == "stationary"
        assert twin.score(X) == pytest.approx(model.score(X))
    adapted = model.adapt(X[:1])
    assert_allclose(adapted.starts.exp() @ adapted.edges.exp(), adapted.starts.exp())
    assert model.set_params(starts=None).fit(X).n_parameters == adapted.n_parameters + 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: te.TemporalHMM.gaussian(2, topology="left-right", starts="stationary"), "left-right"),
        (lambda: te.TemporalHMM(normals(0, 1), starts="stationary", ends=[0.1, 0.1]), "with ends"),
        (lambda: te.TemporalHMM(normals(0, 1), np.eye(2), "stationary").sample(1, 1), "has several"),
        (lambda: te.TemporalGMM.gaussian(2, temporal=False, starts="stationary"), "no chain"),
        (lambda: te.TemporalHMM.gaussian(2, starts="steady"), "stationary"),
    ],
)
def test_where_it_has_no_meaning(build, message):
    with pytest.raises(ValueError, match=message):
        build()
