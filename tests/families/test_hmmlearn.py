"""Tied and spherical covariances, and multinomials, against hmmlearn."""

import numpy as np
import pytest
from pytest import approx
from sklearn.base import clone

import thmm_ext as te

hmm = pytest.importorskip("hmmlearn.hmm")

rng = np.random.default_rng(0)
STATES = np.repeat(rng.integers(3, size=30), 8)
X = (rng.normal(size=(240, 2)) @ [[1, 0.5], [0, 1]] + np.array([[0, 0], [3, 0], [1, 4]])[STATES])[None]


def best_score(make, frames):
    return max(make(random_state=seed, n_iter=200, tol=1e-6).fit(frames).score(frames) for seed in range(3))


@pytest.mark.parametrize(("form", "n_covariances"), [("tied", 3), ("spherical", 3)])
def test_a_default_fit_reaches_hmmlearns_best(form, n_covariances):
    model = te.TemporalHMM.gaussian(3, covariance_type=form, random_state=0).fit(X)
    best = best_score(lambda **own: hmm.GaussianHMM(3, form, covars_prior=0, **own), X[0])
    assert model.log_probability(X).item() == approx(best, abs=0.02)
    assert model.n_parameters == 2 + 6 + 6 + n_covariances


def test_a_multinomial_fit_reaches_hmmlearns_best():
    own = np.random.default_rng(1)
    totals = own.integers(1, 30, 240)
    counts = own.multinomial(totals, np.array([[5, 3, 2], [2, 2, 6], [1, 7, 2]])[STATES] / 10)
    model = te.TemporalHMM([te.Multinomial() for _ in range(3)], random_state=0).fit([counts])
    best = best_score(lambda **own: hmm.MultinomialHMM(3, n_trials=totals, **own), counts)
    assert model.log_probability([counts]).item() == approx(best, abs=0.02)


@pytest.mark.parametrize("order", [0, 1])
def test_a_tie_survives_looking_cloning_saving_and_set_params(order, tmp_path):
    model = te.TemporalHMM.gaussian(3, order=order, random_state=0, max_iter=3, tol=None)
    model.set_params(covariance_type="tied")
    assert len(list(model.distributions)) == 3
    te.save(model, tmp_path / "blank")
    te.save(model.fit(X), tmp_path / "fitted")
    twins = [clone(model), te.load(tmp_path / "blank"), clone(te.load(tmp_path / "fitted"))]
    twins += [
        clone(model).set_params(n_states=2).set_params(n_states=3),
        clone(model).set_params(inertia=0.0),
    ]
    for twin in twins:
        assert twin.fit(X).score(X) == approx(model.score(X))
        assert twin.distributions[0].covs is twin.distributions[2].covs
    assert model.get_params()["covariance_type"] == "tied" and model.distributions[0].covs.shape == (2, 2)


def test_with_components_the_tie_is_within_each_state():
    model = te.TemporalHMM.gaussian(
        2, 2, temporal=False, covariance_type="tied", random_state=0, n_init=1
    ).fit(X)
    (a, b), (c, d) = (state.distributions for state in model.distributions)
    assert a.covs is b.covs and c.covs is d.covs and not a.covs.equal(c.covs)


def test_a_spherical_autoregression_has_the_mean_residual_variance():
    model = te.TemporalGMM.gaussian(1, "spherical", order=1).fit(X)
    squares = np.linalg.lstsq(np.column_stack([X[0, :-1], np.ones(239)]), X[0, 1:], rcond=None)[1]
    assert model.distributions[0].covs.numpy() == approx(np.full(2, squares.mean() / 239))
