"""Standard errors against closed forms and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose
from pomegranate.distributions import Normal, Poisson
from scipy.special import expit, logit

import thmm_ext as te
from tests.interop.emissions import Bare, Drift
from tests.summary.examples import EXACT, local_level, normals, two_regimes


def test_a_switching_regression_agrees_with_statsmodels():
    y = pd.Series(two_regimes(2.5).ravel())
    table = te.TemporalHMM(normals(0, 2.5), starts="stationary", **EXACT).fit(y).summary(y)
    names = ["edges[0, 0]", "edges[1, 0]"]
    names += [f"distributions[{k}].{name}[0]" for name in ("means", "covs") for k in range(2)]
    peer = sm.tsa.MarkovRegression(y, 2, switching_variance=True).smooth(
        table.loc[names, "estimate"].to_numpy(), cov_type="approx"
    )
    assert_allclose(table.loc[names, "std_error"], peer.bse, rtol=1e-3)
    assert table.loc["edges[0, 1]", "std_error"] == pytest.approx(peer.bse.iloc[0], rel=1e-3)
    leave, come = peer.params.iloc[1], 1 - peer.params.iloc[0]
    slopes = np.array([leave, come]) / (leave + come) ** 2
    variance = slopes @ peer.cov_params().iloc[:2, :2] @ slopes
    assert table.loc["starts[0]", "std_error"] == pytest.approx(np.sqrt(variance), rel=1e-3)


def test_the_nile_agrees_with_statsmodels():
    y = sm.datasets.nile.load().data["volume"].to_numpy()
    table = local_level().fit(y).summary(y)
    names = ["observation_covariance[0, 0]", "transition_covariance[0, 0]"]
    peer = sm.tsa.UnobservedComponents(y, "llevel", use_exact_diffuse=True)
    errors = peer.smooth(table.loc[names, "estimate"].to_numpy(), cov_type="approx").bse
    assert_allclose(table.loc[names, "std_error"], errors, rtol=2e-3)
    assert (table.drop(names)["note"] == "frozen").all()


def test_a_full_covariance_has_the_errors_of_a_wishart():
    x = np.random.default_rng(0).normal(size=(1, 200, 2)) @ [[1, 0.5], [0, 2]]
    table, S = te.TemporalHMM([Normal()], **EXACT).fit(x).summary(x), np.cov(x[0].T, bias=True)
    for i, j in ((0, 0), (0, 1), (1, 1)):
        row = table.loc[f"distributions[0].covs[{i}, {j}]"]
        assert row.std_error == pytest.approx(np.sqrt((S[i, j] ** 2 + S[i, i] * S[j, j]) / 200), rel=1e-3)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 0), (1e9, 0), (1, 1e4), (1, 1e9)])
def test_an_autoregression_has_the_errors_of_least_squares_in_any_units(scale, offset):
    x = two_regimes(2).ravel()
    y, peer = scale * x + offset, sm.OLS(x[1:], sm.add_constant(x[:-1])).fit()
    errors = te.TemporalHMM.gaussian(1, order=1, **EXACT).fit(y).summary(y)["std_error"]
    covariance, to_bias = peer.cov_params() * peer.df_resid / peer.nobs, np.array([scale, -offset])
    expected = np.sqrt([covariance[1, 1], to_bias @ covariance @ to_bias])
    assert_allclose(errors.filter(regex="coefficients|bias"), expected, rtol=5e-3)


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e9, 0), (1, 1e9)])
@pytest.mark.parametrize("build", [local_level, lambda: te.TemporalHMM.gaussian(2, **EXACT)])
def test_units_change_nothing_else(build, scale, offset):
    x = two_regimes(3).ravel()
    plain, table = (build().fit(y).summary(y) for y in (x, scale * x + offset))
    powers = table.index.str.contains("means") + 2 * table.index.str.contains("cov")
    assert_allclose(table["std_error"] / float(scale) ** powers, plain["std_error"], rtol=5e-3)


def test_intervals_are_symmetric_in_the_logit_and_the_log():
    x = np.array([0, 0, 0, 1, 0, 0, 2, 0, 0, 0, 0, 1.0])
    row = te.TemporalHMM([Poisson()], **EXACT).fit(x).summary(x, level=0.9).iloc[-1]
    assert_allclose([row.lower, row.upper], np.exp([-1.644854 / 2, 1.644854 / 2]) / 3, rtol=1e-4)
    row = te.TemporalHMM.discrete(1, 3, temporal=False, smoothing=0, **EXACT).fit(x).summary(x).iloc[-1]
    half = 1.959964 / np.sqrt(11 / 12)
    assert_allclose([row.lower, row.upper], expit(logit(1 / 12) + np.array([-half, half])), rtol=1e-4)


def test_weights_batches_and_float32_give_the_errors_of_the_same_frames():
    X = two_regimes(3).astype(np.float32).reshape(4, -1, 1)
    X[0, 5:9] = np.nan
    repeated = X[[0, 0, 1, 3, 3, 3]].astype(np.float64)
    model = te.TemporalHMM(normals(0, 3), starts="stationary", **EXACT).fit(repeated)
    expected = model.summary(repeated)["std_error"]
    assert expected.notna().all()
    with torch.inference_mode():
        assert_allclose(model.summary(X, [2, 1, 0, 3])["std_error"], expected, rtol=1e-5)
    assert_allclose(model.summary([repeated[:2], repeated[2:]])["std_error"], expected, rtol=1e-5)


def test_tied_and_frozen_parameters_and_gaps():
    x, (low, high) = two_regimes(30).ravel(), normals(0, 30)
    x[::10] = np.nan
    high.covs, low.means.frozen = low.covs, True
    table = te.TemporalHMM([low, high], **EXACT).fit(x).summary(x).filter(like="distributions", axis=0)
    assert table["note"].tolist() == ["frozen", "", ""]
    variance = table.loc["distributions[0].covs[0]", "estimate"]
    expected = [variance * np.sqrt(2 / np.isfinite(x).sum()), np.sqrt(variance / (x > 15).sum())]
    assert_allclose(table["std_error"][1:], expected, rtol=1e-3)


@pytest.mark.parametrize("emission", [Drift, Bare])
def test_the_numbers_of_a_users_emission_get_errors(emission):
    x = two_regimes(2).ravel()
    model = te.TemporalHMM([emission()], max_iter=3, n_init=1).fit(x)
    score, table = model.score(x), model.summary(x)
    variance = table.loc["distributions[0].variance", "estimate"]
    expected = [np.sqrt(variance / (x[:-1] @ x[:-1])), variance * np.sqrt(2 / (len(x) - 1))]
    errors = table.loc[["distributions[0].rho", "distributions[0].variance"], "std_error"]
    assert_allclose(errors, expected, rtol=5e-3)
    assert model.score(x) == score
