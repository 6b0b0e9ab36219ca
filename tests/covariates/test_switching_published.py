"""Default fits of the classic switching regressions, on the series in statsmodels' wheel.

The log-likelihoods are those in statsmodels' tests, from EViews and Stata. The errors are statsmodels' own.
"""

from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from statsmodels.tsa.regime_switching.markov_autoregression import MarkovAutoregression
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
from statsmodels.tsa.regime_switching.tests.test_markov_autoregression import rgnp
from statsmodels.tsa.regime_switching.tests.test_markov_regression import areturns, fedfunds, inf, ogap

import thmm_ext as te

FILARDO = pd.read_csv(str(files("statsmodels.tsa.regime_switching.tests") / "results" / "mar_filardo.csv"))
MEAN = ["intercept", "lags", "inputs"]
HAMILTON = {"order": 4, "centered": True, "switching": ["intercept"]}
# The series, its inputs, the model and its log-likelihood
CASES = {
    "fedfunds": (fedfunds, None, {"switching": MEAN}, -508.63592),
    "fedfunds with a lag": (fedfunds, None, {"order": 1, "switching": MEAN}, -264.71069),
    "fedfunds with inputs": (
        fedfunds[3:],
        np.nan_to_num(np.column_stack([ogap, inf])[3:]),
        {"order": 1, "inputs": True, "switching": MEAN},
        -229.25614,
    ),
    "areturns": (areturns, None, {"order": 1}, -745.7977),
    "hamilton": (rgnp, None, HAMILTON, -181.26339),
    "hamilton with switching lags": (
        rgnp,
        None,
        {"order": 2, "centered": True, "switching": MEAN},
        -179.32354,
    ),
    "filardo": (
        FILARDO.dlip.to_numpy()[1:],
        FILARDO.dmdlleading.to_numpy()[:-1],
        HAMILTON | {"transition_inputs": True},
        -586.5718,
    ),
}


def peer(x, u, options):
    """statsmodels' model, and the rows of a summary that are its parameters."""
    order, varies = options.get("order", 0), "transition_inputs" in options
    switching = options.get("switching", [*MEAN, "variance"])

    def rows(term, *names):
        return [f"distributions[{j}].{name}" for name in names for j in range(1 + (term in switching))]

    lags, variance = rows("lags", *(f"lags[0, {k}]" for k in range(order))), rows("variance", "covs[0]")
    names = ["edges[0, 0]", "edges[1, 0]", *rows("intercept", "intercept[0]" if order else "means[0]")]
    if options.get("centered"):
        moves = np.column_stack([np.ones(len(x)), u]) if varies else None
        if varies:
            names[:2] = [
                f"transition_{own}"
                for own in ("intercepts[0, 1]", "intercepts[1, 0]", "slopes[0, 1, 0]", "slopes[1, 0, 0]")
            ]
        return MarkovAutoregression(
            x, 2, order, switching_ar="lags" in switching, exog_tvtp=moves
        ), names + variance + lags
    inputs = [] if u is None else rows("inputs", "coefficients[0, 0]", "coefficients[0, 1]")
    regressors = np.column_stack([x[:-1], *([] if u is None else [u[1:]])]) if order else None
    model = MarkovRegression(x[order:], 2, exog=regressors, switching_variance="variance" in switching)
    return model, names + lags + inputs + variance


@pytest.mark.parametrize("name", CASES)
def test_a_default_fit_gives_the_published_maximum_and_statsmodels_errors(name):
    x, u, options, published = CASES[name]
    x, order = np.array(x), options.get("order", 0)
    model = te.TemporalHMM.regression(2, starts="stationary", random_state=0, **options).fit(x, inputs=u)
    assert model.score(x, inputs=u) == pytest.approx(published, abs=2e-4)

    theirs, names = peer(x, u, options)
    table = model.summary(x, inputs=u).loc[names]
    signs = [
        -1 if row.startswith("transition") and "[0, 1" in row else 1 for row in names
    ]  # theirs are into state 0
    result = theirs.smooth(table.estimate.to_numpy() * signs, cov_type="approx")
    assert model.score(x, inputs=u) == pytest.approx(result.llf, abs=1e-8)
    assert model.bic(x, inputs=u) == pytest.approx(result.bic, abs=1e-7)
    np.testing.assert_allclose(table.std_error, result.bse, rtol=0.01)
    np.testing.assert_allclose(
        model.filter(x, inputs=u)[order:], result.filtered_marginal_probabilities, atol=1e-8
    )
    np.testing.assert_allclose(
        model.predict_proba(x, inputs=u)[order:], result.smoothed_marginal_probabilities, atol=1e-8
    )
