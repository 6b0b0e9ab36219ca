"""The quantiles and the dates of forecasts, against closed forms."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pomegranate import distributions as dist
from scipy import stats

import thmm_ext as te
from tests.tables.test_checking import EDGES, floats, normal, pair

LEVELS = floats(1e-9, 0.025, 0.5, 0.975)


@pytest.mark.parametrize("options", [{}, {"max_duration": 3}])
def test_quantiles_invert_the_predictive_mixture(options):
    forecast = pair(**options).forecast([floats(0.2, 4)[:, None], floats(1)[:, None]], 3)
    found = forecast.quantiles(LEVELS)
    assert found.shape == (2, 3, 1, 4)
    levels = stats.norm.cdf(found[:, :, 0, :, None], [0, 2], [1, 2]) @ forecast.states[..., None].numpy()
    assert_allclose(levels[..., 0], np.broadcast_to(LEVELS, (2, 3, 4)), rtol=1e-10)
    means, _ = forecast
    assert_array_equal(
        pickle.loads(pickle.dumps(forecast)).quantiles(0.5), found[..., 2].reshape(means.shape)
    )


def test_counts_have_whole_quantiles():
    forecast = te.TemporalGMM([dist.Poisson(floats(0.5)), dist.Poisson(floats(30))], EDGES).forecast(
        [28, 31], 4
    )
    cdf = forecast.states.numpy() @ stats.poisson.cdf(np.arange(99), [[0.5], [30]])
    assert_array_equal(found := forecast.quantiles(LEVELS), [row.searchsorted(LEVELS) for row in cdf])
    assert found.dtype == torch.int64
    coin = te.TemporalHMM([dist.Bernoulli(floats(0.25))]).forecast([1])
    assert coin.quantiles([0.75, 0.7501]).tolist() == [[0, 1]]


def switching(**options):
    states = [te.AutoregressiveNormal(1, [[[a]]], [b], [v], initial=normal(0)) for a, b, v in REGIMES]
    return te.TemporalHMM(states, EDGES, **options)


REGIMES = [(0.9, 0.0, 1.0), (-0.5, 3.0, 0.25)]


def test_a_switching_autoregression_is_a_mixture_over_its_paths():
    model, x = switching(), floats(0.5, 1, 2)
    found, now = model.forecast(x, 4, draws=2).quantiles(LEVELS).numpy(), model.filter(x)[-1].numpy()
    for step, quantiles in enumerate(found):
        total = 0
        for path in itertools.product(range(2), repeat=step + 2):
            mean, variance = x[-1], 0
            for a, b, v in (REGIMES[state] for state in path[1:]):
                mean, variance = a * mean + b, a * a * variance + v
            total += (
                now[path[0]]
                * EDGES[path[:-1], path[1:]].prod()
                * stats.norm.cdf(quantiles, mean, variance**0.5)
            )
        assert_allclose(total, LEVELS, rtol=1e-10)
    simulated = switching(max_duration=2).forecast(x, 4, random_state=0)
    assert_allclose(simulated.quantiles(LEVELS)[0], found[0])
    assert_allclose(simulated.quantiles(LEVELS[1:]), found[:, 1:], atol=0.25)
    assert_array_equal(simulated.quantiles(0.5), simulated.quantiles([0.5])[:, 0])


def test_a_chain_of_symbols_has_exact_quantiles():
    tables = np.random.default_rng(0).dirichlet(np.ones(4), (2, 4))
    model = te.TemporalHMM([te.TemporalCategorical(table) for table in tables], EDGES)
    levels, joint = np.linspace(0.01, 0.99, 99), np.outer(model.filter([0, 3, 2])[-1], np.eye(4)[2])
    for found in model.forecast([0, 3, 2], 4, draws=2).quantiles(levels):
        joint = np.einsum("ia,ij,jab->jb", joint, EDGES, tables)
        assert_array_equal(found, joint.sum(axis=0).cumsum().searchsorted(levels))


def test_an_emission_without_a_cdf_is_simulated_as_it_was_at_the_forecast():
    class Flat(torch.nn.Module):
        d, width = 1, 2.0

        def log_probability(self, X):
            return 0 * X[:, 0]

        def sample(self, n):
            return self.width * torch.rand(n, 1)

    forecast = te.TemporalHMM([state := Flat()]).forecast([0.5], 2, random_state=0)
    state.width = 9.0
    assert_allclose(forecast.quantiles([0.1, 0.9]), [[0.2, 1.8]] * 2, atol=0.03)


def test_a_local_level_has_normal_quantiles():
    level = te.LinearDynamicModel(1, 1, 1, 0.5, 2, 0, 0, initial="diffuse")
    expected = stats.norm.ppf(LEVELS, 7, np.sqrt([[4.5], [5]]))
    assert_allclose(level.forecast([7.0], 2).quantiles(LEVELS), expected)


@pytest.mark.parametrize("levels", [0, 1.0, [0.5, 95], [], np.nan, "median", [[0.5]]])
def test_levels_must_be_probabilities(levels):
    with pytest.raises(ValueError, match="levels must be probabilities"):
        pair().forecast([1.0]).quantiles(levels)


def dates(*texts, **options):
    return pd.DatetimeIndex(texts, **options)


@pytest.mark.parametrize(
    ("index", "following"),
    [
        (dates("2020-01-31", "2020-02-29", "2020-03-31"), dates("2020-04-30", "2020-05-31")),
        (dates("2020-01", "2020-02", "2020-03", "2020-05"), dates("2020-06", "2020-07")),
        (dates("2024-06-28", "2024-07-02", "2024-07-03", "2024-07-05"), dates("2024-07-08", "2024-07-09")),
        (pd.date_range("2024-03-28", periods=3, tz="CET"), dates("2024-03-31", "2024-04-01", tz="CET")),
        (pd.period_range("2020Q3", periods=2, freq="Q"), pd.period_range("2021Q1", periods=2, freq="Q")),
        (pd.to_timedelta([0, 2, 4], "s"), pd.to_timedelta([6, 8], "s")),
        (pd.Index([1990, 1995, 2000]), [2005, 2010]),
        (dates("2020-01-01", "2020-01-04", "2020-03-09"), pd.Index([1, 2], name="step")),
    ],
)
def test_a_forecast_has_the_dates_that_follow(index, following):
    forecast = pair().forecast(pd.Series(1.0, index, name="y"), 2)
    for result in (*forecast, forecast.states, forecast.quantiles([0.1, 0.9])):
        assert result.index.tolist() == list(following)
    assert forecast.means.name == "y" and forecast.quantiles([0.1, 0.9]).columns.tolist() == [0.1, 0.9]


def test_a_forecast_of_groups_is_indexed_by_group_and_date():
    table = pd.DataFrame(
        np.random.default_rng(0).normal(size=(8, 2)), pd.date_range("2020", periods=4).repeat(2)
    )
    groups = table.set_axis(["u", "v"], axis=1).groupby(list("ba" * 4))
    model = te.LinearDynamicModel(1, max_iter=2, n_init=1).fit(groups)
    found, expected = model.forecast(groups, 2), model.forecast([table.to_numpy()[::2]], 2)
    assert_allclose(
        found.quantiles([0.1, 0.9]).loc[("b", "2020-01-06"), "v"], expected.quantiles([0.1, 0.9])[0, 1, 1]
    )
    assert_allclose(found.covariances.loc["b", ("u", "v")], expected.covariances[0, :, 0, 1])
    assert model.forecast([groups.get_group("b")[["v", "u"]]], 2).means[0].equals(found.means.loc["b"])
