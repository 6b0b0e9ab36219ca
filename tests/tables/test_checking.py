"""Filtered probabilities, residuals and long-run figures, against enumeration, SciPy, mpmath and statsmodels."""

import itertools

import mpmath
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from pomegranate import distributions as dist
from pomegranate.gmm import GeneralMixtureModel
from scipy import integrate, stats
from scipy.special import log_ndtr, logsumexp
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
from statsmodels.tsa.statespace.structural import UnobservedComponents
from statsmodels.tsa.stattools import acf

import thmm_ext as te
from tests.hmm import oracle
from tests.hmm.builders import KINDS, random_data, random_model
from tests.ldm import oracles
from thmm_ext import plot
from thmm_ext.inference import chunks
from thmm_ext.inference.kalman import innovations

EDGES = np.array([[0.9, 0.1], [0.3, 0.7]])


def normal(mean, variance=1.0):
    return dist.Normal(np.array([mean], float), np.array([variance], float), covariance_type="diag")


def pair(**options):
    return te.TemporalHMM([normal(0), normal(2, 4)], **{"edges": EDGES, "starts": [0.75, 0.25]} | options)


def unended(model):
    flat = oracle.flatten(model)
    return flat._replace(ends=0 * np.nan_to_num(flat.ends))


@pytest.mark.parametrize("kind", KINDS)
def test_filter_is_the_last_posterior_of_each_prefix_whatever_the_ends(kind):
    rng = np.random.default_rng(0)
    model, X = random_model(kind, rng, zeros=True, ends=True), random_data(kind, rng, [4, 1, 3], gaps=True)
    flat = unended(model)
    for x, found in zip(X, model.filter(X), strict=True):
        last = [oracle.enumerate_paths(flat, x[: t + 1]).occupancy[-1] for t in range(len(x))]
        assert_allclose(found, [np.bincount(flat.states, row) for row in last], atol=1e-10)


def test_filter_and_residuals_match_statsmodels_after_a_wild_value():
    y = pair().sample(1, 300, random_state=0).numpy().ravel()
    peer = MarkovRegression(y, 2, switching_variance=True).filter([0.9, 0.3, 0, 2, 1, 4])
    assert_allclose(pair().filter(y), peer.filtered_marginal_probabilities, atol=1e-12)
    levels = (peer.predicted_marginal_probabilities * stats.norm.cdf(y[:, None], [0, 2], [1, 2])).sum(axis=1)
    assert_allclose(pair().residuals(y), stats.norm.ppf(levels), atol=1e-9)
    assert_allclose(pair().filter(np.append(1e8, y))[100:], pair().filter(y)[99:], atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"max_duration": 3}])
def test_pieces_of_a_long_sequence_join_exactly(options, monkeypatch):
    model = random_model("mixed", rng := np.random.default_rng(1), **options)
    X = random_data("mixed", rng, [90, 5, 60], gaps=True)
    expected = [torch.cat(method(X)) for method in (model.filter, model.residuals)]
    monkeypatch.setattr(chunks, "CACHE_BYTES", 1)
    monkeypatch.setattr(chunks, "WORKING_BYTES", 1)
    for method, whole in zip((model.filter, model.residuals), expected, strict=True):
        assert_allclose(torch.cat(method(X)), whole, atol=1e-10)


def test_explicit_durations_match_enumeration():
    durations, x = np.array([[0.1, 0.5, 0.2], [0.6, 0.3, 0.1]]), np.array([0.3, -1, 2.5, 0.1, 3, 0.4])
    model, states = pair(durations=durations), stats.norm([0, 2], [1, 2])
    pmf = np.array([[0.1, 0.5, *0.2 * 0.5 ** np.arange(60)], [0.6, 0.3, 0.1, *[0] * 59]])
    for t in range(len(x)):
        before = np.zeros(2)
        for path in itertools.product(range(2), repeat=t + 1):
            *stays, (last, age) = [(state, len(list(run))) for state, run in itertools.groupby(path)]
            weight = (
                [0.75, 0.25][path[0]]
                * np.prod([pmf[s, n - 1] for s, n in stays])
                * pmf[last, age - 1 :].sum()
            )
            before[last] += weight * np.prod([states.pdf(x[u])[path[u]] for u in range(t)])
        after = before * states.pdf(x[t])
        assert_allclose(model.filter(x)[t], after / after.sum())
        assert_allclose(model.residuals(x)[t], stats.norm.ppf(before @ states.cdf(x[t]) / before.sum()))
    assert_allclose(model.expected_durations(), means := pmf @ np.arange(1, 63))
    assert_allclose(model.stationary_distribution(), means / means.sum())


@pytest.mark.parametrize("kind", ["full", "gmm-hmm", "per-state", "shared", "mixed", "temporal-gmm"])
def test_residuals_integrate_the_density_given_all_earlier_values(kind):
    rng = np.random.default_rng(2)
    model, (x,) = random_model(kind, rng, ends=True), random_data(kind, rng, [4])
    x[0, 0], flat = np.nan, unended(model)
    alpha = flat.starts
    for logs in flat.densities(x)[:-1]:
        alpha = logsumexp((alpha + logs)[:, None] + flat.edges, axis=0)

    def mass(last):
        frames = np.vstack([x[:-1], last])
        return np.exp(alpha + [oracle.density(cell[2], frames, 3) for cell in flat.cells]).sum()

    first = integrate.fixed_quad(np.vectorize(lambda v: mass([v, np.nan])), -14, x[3, 0], n=40)[0]
    second = integrate.fixed_quad(np.vectorize(lambda v: mass([x[3, 0], v])), -14, x[3, 1], n=40)[0]
    found, expected = model.residuals([x])[0], [first / mass([np.nan] * 2), second / mass([x[3, 0], np.nan])]
    assert_allclose(stats.norm.cdf(found[3]), expected, atol=1e-5)
    assert_array_equal(found.isnan(), np.isnan(x))
    x[3, 0] = np.nan
    alone = integrate.fixed_quad(np.vectorize(lambda v: mass([np.nan, v])), -14, x[3, 1], n=40)[0]
    assert_allclose(stats.norm.cdf(model.residuals([x])[0][3, 1]), alone / mass([np.nan] * 2), atol=1e-5)


@pytest.mark.parametrize("kind", ["per-state", "shared", "discrete"])
def test_geometric_durations_change_nothing(kind):
    plain, timed = (
        random_model(kind, np.random.default_rng(7), ends=True, max_duration=d) for d in (None, 3)
    )
    X = random_data(kind, np.random.default_rng(8), [9, 2], gaps=True)
    assert_allclose(torch.cat(timed.filter(X)), torch.cat(plain.filter(X)), atol=1e-12)
    assert_allclose(torch.cat(timed.residuals(X, 0)), torch.cat(plain.residuals(X, 0)), atol=1e-10)


def floats(*values):
    return np.array(values, float)


def half_normal(covs):
    half = dist.HalfNormal(covs)  # which pomegranate takes to have no parameters until it is fitted
    half.means, half.d, half._initialized = torch.nn.Parameter(torch.zeros(len(covs)), False), len(covs), True
    return half


COVARIANCE = np.array([[1, 0.8], [0.8, 2]])
FAMILIES = {
    "poisson": lambda s: dist.Poisson(floats(s, 2 * s)),
    "bernoulli": lambda s: dist.Bernoulli(floats(s / 4, 1 - s / 4)),
    "categorical": lambda s: dist.Categorical(floats([s, 1, 2], [3, 0, s]) / (s + 3)),
    "joint": lambda s: dist.JointCategorical(floats([s, 1, 0], [1, 4, s]) / (2 * s + 6)),
    "symbol chain": lambda s: te.TemporalCategorical(floats([s, 1], [1, s]) / (s + 1)),
    "exponential": lambda s: dist.Exponential(floats(s, s * s)),
    "gamma": lambda s: dist.Gamma(floats(s, 0.5), floats(1, s)),
    "uniform": lambda s: dist.Uniform(floats(0, -s), floats(s, 1)),
    "student": lambda s: dist.StudentT(3, floats(s, 0), floats(s, s * s)),
    "lognormal": lambda s: dist.LogNormal(floats(s, 0), s * COVARIANCE),
    "half normal": lambda s: half_normal(s * s * COVARIANCE),
    "zeros": lambda s: GeneralMixtureModel([dist.DiracDelta(floats(1)), dist.Gamma(floats(s), floats(1))]),
    "side by side": lambda s: dist.IndependentComponents([dist.Poisson(floats(s * s)), normal(s)]),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_residuals_of_a_models_own_samples_are_independent_standard_normals(family):
    model = te.TemporalHMM([FAMILIES[family](s) for s in (1, 3)], EDGES, random_state=0)
    x = model.sample(40, 100).double()
    z = model.residuals(x).numpy().reshape(4000, -1)
    assert min(stats.kstest(column, "norm").pvalue for column in z.T) > 1e-3
    assert np.abs(np.corrcoef(np.hstack([z[1:], z[:-1]]).T) - np.eye(2 * z.shape[1])).max() < 0.06
    assert_array_equal(model.residuals(x).reshape(z.shape), z)
    drawn = model.sample(4000, 2, random_state=1)[:, 1].double()
    found = model.forecast(np.full((1, 1, model.d), np.nan)).quantiles(levels := floats(0.1, 0.55, 0.9))[0, 0]
    assert ((drawn[..., None] < found).double().mean(0).numpy() < levels + 0.03).all()
    assert ((drawn[..., None] <= found).double().mean(0).numpy() > levels - 0.03).all()


def test_a_count_lies_within_its_step_where_the_seed_puts_it():
    model, x = te.TemporalHMM([dist.Poisson(floats(3))]), np.arange(9)
    levels = stats.norm.cdf(model.residuals(x, random_state=0))
    assert ((stats.poisson.cdf(x - 1, 3) < levels) & (levels < stats.poisson.cdf(x, 3))).all()
    assert (model.residuals(x, random_state=0) != model.residuals(x, random_state=1)).all()


def student_tail(dofs, t):
    return mpmath.betainc(dofs / 2, 0.5, 0, dofs / (dofs + mpmath.mpf(t) ** 2), regularized=True) / 2


@pytest.mark.parametrize(
    ("emission", "x", "tail"),
    [
        (normal(0), -1e6, lambda: -mpmath.ncdf(-1e6)),
        (dist.Exponential(floats(2)), 1e5, lambda: mpmath.exp(-5e4)),
        (dist.Gamma(floats(2.5), floats(2)), 900, lambda: mpmath.gammainc(2.5, 1800, regularized=True)),
        (
            dist.Gamma(floats(5000), floats(1)),
            2500,
            lambda: -mpmath.gammainc(5000, 0, 2500, regularized=True),
        ),
        (dist.StudentT(5, floats(0), floats(1)), 1e100, lambda: student_tail(5, 1e100)),
        (dist.StudentT(2000, floats(0), floats(1)), -60, lambda: -student_tail(2000, 60)),
        (half_normal(np.eye(1)), 1e-30, lambda: -mpmath.erf(1e-30 / 2**0.5)),
    ],
)
def test_residuals_keep_their_digits_far_in_the_tails(emission, x, tail):
    z = te.TemporalHMM([emission]).residuals([x]).item()
    assert np.sign(z) == mpmath.sign(tail())
    assert log_ndtr(-abs(z)) == pytest.approx(float(mpmath.log(abs(tail()))), rel=1e-10)


def test_far_counts_the_edge_of_a_support_and_a_remote_state_stay_finite():
    z = te.TemporalHMM([dist.Poisson(floats(3))]).residuals([2000]).item()
    assert stats.poisson.logpmf(2001, 3) < log_ndtr(-z) < stats.poisson.logpmf(2000, 3) + 0.01
    assert -9 < te.TemporalHMM([dist.Exponential(floats(1))]).residuals([0.0]).item() < -8
    # After a 0 the second state has the weight exp(-5000), and yet it holds all the tail beyond 200.
    model = te.TemporalHMM([normal(0), normal(100)], np.eye(2))
    assert log_ndtr(-model.residuals([0.0, 200.0])[1].item()) == pytest.approx(-5000 + log_ndtr(-100))


def test_an_emission_of_ones_own_needs_a_cdf():
    class Laplace(torch.nn.Module):
        def log_probability(self, X):
            return -X[:, 0].abs() - np.log(2)

    class Known(Laplace):
        def cdf(self, X):
            return stats.laplace.cdf(X.numpy())

    x = floats(-2, np.nan, 0.5)
    with pytest.raises(ValueError, match=r"state 0 \(Laplace\) has no distribution function.*cdf\(X\)"):
        te.TemporalHMM([Laplace()]).residuals(x)
    assert_allclose(te.TemporalHMM([Known()]).residuals(x), stats.norm.ppf(stats.laplace.cdf(x)))


def test_a_neural_emission_has_residuals():
    x = np.random.default_rng(0).normal(size=(1, 60, 2)).cumsum(axis=1)
    state = (model := te.TemporalHMM([te.NeuralNormal(steps=1)], max_iter=1).fit(x)).distributions[0]
    means, logs = state._predict(torch.tensor(x[0, :-1, None]))
    assert_allclose(model.residuals(x)[0, 1:], (torch.tensor(x[0, 1:]) - means) / logs.exp(), atol=1e-9)


def test_an_impossible_frame_is_named():
    model = te.TemporalHMM([dist.Uniform(floats(0), floats(1))])
    for method in (model.filter, model.residuals):
        with pytest.raises(ValueError, match="sequence 1, frame 2 has probability 0"):
            method([floats(0.5), floats(0.1, 0.2, 3, 0.5)])


def test_ldm_residuals_whiten_the_joint_gaussian(monkeypatch):
    rng = np.random.default_rng(3)
    parameters = oracles.random_parameters(rng, 2, 3)
    X = [oracles.with_gaps(rng, rng.normal(size=(length, 3))) for length in (7, 1, 4)]
    monkeypatch.setattr(innovations, "WORKING_BYTES", 2400)  # three frames at a time
    for x, found in zip(X, oracles.build(parameters).residuals(X), strict=True):
        _, mean, joint = oracles.condition(parameters, np.nan * x)
        seen = 2 * len(x) + np.flatnonzero(~np.isnan(x))
        expected = np.linalg.solve(
            np.linalg.cholesky(joint[np.ix_(seen, seen)]), x[~np.isnan(x)] - mean[seen]
        )
        assert_allclose(found[~np.isnan(x)], expected, atol=1e-9)
        assert_array_equal(found.isnan(), np.isnan(x))


def test_diffuse_residuals_match_statsmodels_and_a_vague_start():
    y = np.random.default_rng(4).normal(size=30).cumsum()
    y[[1, 9]] = np.nan
    trend = te.LinearDynamicModel(
        2, [[1, 1], [0, 1]], [[1, 0]], np.diag([0.5, 0.1]), 2, [0, 0], 0, initial="diffuse"
    )
    peer = UnobservedComponents(y, "lltrend", use_exact_diffuse=True).filter([2, 0.5, 0.1])
    expected = np.where(np.isnan(y) | (np.arange(30) < 3), np.nan, peer.standardized_forecasts_error[0])
    assert_allclose(trend.residuals(y), expected, atol=1e-7)
    parameters, x = oracles.random_parameters(np.random.default_rng(5), 2, 3), y[12:].reshape(1, 6, 3)
    vague = oracles.build(parameters._replace(initial_state_covariance=1e8 * np.eye(2))).residuals(x).ravel()
    assert_allclose(
        oracles.with_start(parameters, "diffuse").residuals(x).ravel(),
        [np.nan, np.nan, *vague[2:]],
        atol=1e-4,
    )


def test_long_run_shares_and_stays():
    assert_allclose(pair().stationary_distribution(), [0.75, 0.25])
    assert_allclose(pair().expected_durations(), [10, 1 / 0.3])
    assert_allclose(pair(edges=[[0, 1], [1, 0]]).stationary_distribution(), [0.5, 0.5])
    assert_allclose(te.TemporalGMM([normal(0), normal(1)], EDGES).stationary_distribution(), [0.75, 0.25])
    plain = te.TemporalGMM([normal(0), normal(1)], priors=[0.2, 0.8], temporal=False)
    assert_allclose([plain.stationary_distribution(), plain.expected_durations()], [[0.2, 0.8], [1.25, 5]])
    for options in ({}, {"max_duration": 4}):
        absorbed = pair(edges=[[0.5, 0.5], [0, 1]], **options)
        assert_allclose(
            [absorbed.stationary_distribution(), absorbed.expected_durations()], [[0, 1], [2, np.inf]]
        )
        ending = pair(edges=EDGES / 2, ends=[0.5, 0.5], **options)
        assert_allclose(ending.expected_durations(), [1 / 0.55, 1 / 0.65])
        for model, message in ((ending, "has ends"), (pair(edges=np.eye(2), **options), "has several")):
            with pytest.raises(ValueError, match=message):
                model.stationary_distribution()
    with pytest.raises(ValueError, match=r"row 0 of edges sums to 0\.5"):
        pair(edges=EDGES / 2, normalized=False).expected_durations()


def test_the_diagnostic_plot_shows_dates_quantiles_and_autocorrelations():
    y = pd.Series(
        np.random.default_rng(6).normal(size=50), pd.period_range("1970-01-01", periods=50, freq="D")
    )
    y.iloc[3] = np.nan
    z = pair().residuals(y)
    course, quantiles, memory = plot.residuals(z, lags=5, axes=Figure().subplots(3))
    assert_allclose(course.lines[0].get_xydata(), np.column_stack([np.arange(50), z]))
    assert_allclose(
        quantiles.lines[0].get_data(), [stats.norm.ppf(np.arange(0.5, 49) / 49), np.sort(z.dropna())]
    )
    heights = [segment[1, 1] for segment in memory.collections[0].get_segments()]
    assert_allclose(heights, acf(z, nlags=5, missing="conservative")[1:])
    means, variances = pair().forecast(y, 3)
    assert_allclose(
        plot.bands(means, variances, ax=Figure().subplots()).lines[0].get_data(), [[50, 51, 52], means]
    )
