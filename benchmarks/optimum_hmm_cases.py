"""The HMMs of optimum.py, beside hmmlearn's best of ten converged runs and statsmodels' search.

A peer's parameters are scored in our model, so both answer to one likelihood and one test of soundness.
"""

import re
from importlib import import_module

import numpy as np
import pandas as pd
import torch
from hmmlearn import hmm
from optimum import Case
from pomegranate.distributions import Categorical, Normal, Poisson
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

import thmm_ext as te

RUNS, THOROUGH = 10, 100  # of hmmlearn in one search, and of ours in the long one
CONVERGED = {"n_iter": 1000, "tol": 1e-4, "implementation": "scaling"}
FEWEST, NARROW = (
    5,
    0.02,
)  # a state is unsound if it rests on fewer values for each coefficient, and is this much narrower


def statsmodels_data(name):
    return import_module(f"statsmodels.datasets.{name}").load_pandas().data


def growth(levels):
    return 100 * np.diff(np.log(np.asarray(levels, float)))


def letters(text):
    return [max(ord(letter) - 96, 0) for letter in re.sub("[^a-z]+", " ", text.lower()).strip()]


def as_sequence(values):
    return np.asarray(values, float).reshape(len(values), -1)


def is_sound(model, x):
    """No Gaussian state is far narrower than the main one while resting on a handful of values."""
    if not hasattr(model.distributions[0], "covs"):
        return True
    weights = np.asarray(model.predict_proba([x])[0])
    variances = np.array([float(state.covs.prod()) for state in model.distributions])
    lags = getattr(model.distributions[0], "order", 0)
    places = np.unique(x, axis=0, return_inverse=True)[1].ravel()
    for own, variance in zip(weights.T, variances, strict=True):
        shares = np.bincount(places, own) / max(own.sum(), 1e-300)
        if variance < NARROW * variances[weights.sum(axis=0).argmax()] and shares @ shares > 1 / (
            FEWEST * (1 + lags)
        ):
            return False
    return True


def sound_score(model, x):
    return model.score([x]) if is_sound(model, x) else -np.inf


def beside_hmmlearn(kind, values, build, peer_class, states_of):
    x = as_sequence(values)

    def peer(seed):
        runs = []
        for run in range(RUNS):
            try:
                runs.append(
                    peer_class(random_state=seed * RUNS + run, **CONVERGED).fit(
                        x if kind == "Gaussian" else x.astype(int)
                    )
                )
            except ValueError:  # it underflowed
                continue
        return runs

    def converted(run):
        return te.TemporalHMM(states_of(run), run.transmat_, run.startprob_)

    def peer_score(runs):
        valid = (run for run in runs if np.allclose(run.transmat_.sum(axis=1), 1))
        return max((sound_score(converted(run), x) for run in valid), default=-np.inf)

    def thorough():
        return sound_score(build(n_init=THOROUGH, random_state=0).fit([x]), x)

    return Case(
        kind,
        lambda seed: build(random_state=seed).fit([x]),
        peer,
        lambda model: sound_score(model, x),
        peer_score,
        thorough,
    )


def gaussian(n, values):
    return beside_hmmlearn(
        "Gaussian",
        values,
        lambda **options: te.TemporalHMM.gaussian(n, **options),
        lambda **options: hmm.GaussianHMM(n, covars_prior=1e-12, **options),
        lambda run: [
            Normal(mean, np.diag(covs).copy(), covariance_type="diag")
            for mean, covs in zip(run.means_, run.covars_, strict=True)
        ],
    )


def counts(n, values):
    return beside_hmmlearn(
        "count",
        values,
        lambda **options: te.TemporalHMM([Poisson() for _ in range(n)], **options),
        lambda **options: hmm.PoissonHMM(n, **options),
        lambda run: [Poisson(torch.tensor(rates)) for rates in run.lambdas_],
    )


def symbols(n, values):
    return beside_hmmlearn(
        "symbol",
        values,
        lambda **options: te.TemporalHMM([Categorical() for _ in range(n)], **options),
        lambda **options: hmm.CategoricalHMM(n, **options),
        lambda run: [Categorical(torch.tensor(row[None])) for row in run.emissionprob_],
    )


def autoregressive(n, order, values):
    """statsmodels' likelihood is conditional on the first frames, and ours is not. So its answer is scored as the
    start of our fit, which ends at the maximum of ours that lies next to it."""
    x = as_sequence(values)
    lags = np.hstack([x[order - lag : -lag] for lag in range(1, order + 1)])

    def build(**options):
        return te.TemporalHMM.gaussian(n, order=order, **options)

    def peer(seed):
        model = MarkovRegression(x[order:, 0], n, exog=lags, switching_variance=True)
        for repeats in (20, 0):
            try:
                return model.fit(search_reps=repeats, maxiter=1000, cov_type="none", rng=seed)
            except (RuntimeError, np.linalg.LinAlgError):  # one bad start ends its whole search
                continue

    def peer_score(result):
        if result is None or not np.isfinite(result.params).all():
            return -np.inf
        part = result.model.parameters
        states = [
            te.AutoregressiveNormal(
                order, own[1:].reshape(order, 1, 1), own[:1], result.params[part[j, "variance"]]
            )
            for j, own in enumerate(result.params[part[j, "exog"]] for j in range(n))
        ]
        edges = result.regime_transition[:, :, 0].T.clip(1e-12, 1)
        return sound_score(te.TemporalHMM(states, edges, n_init=1, random_state=0).fit([x]), x)

    def thorough():
        return sound_score(build(n_init=THOROUGH, random_state=0).fit([x]), x)

    return Case(
        "autoregressive",
        lambda seed: build(random_state=seed).fit([x]),
        peer,
        lambda model: sound_score(model, x),
        peer_score,
        thorough,
    )


def cases(folder):
    def series(name, column):
        return pd.read_csv(folder / f"{name}.csv")[column].dropna()

    macro, spots = statsmodels_data("macrodata"), statsmodels_data("sunspots").SUNACTIVITY
    waiting, market, quakes = (
        series("geyser", "waiting"),
        series("capm", "rmrf"),
        series("earthquakes", "count"),
    )
    text = letters(import_module("statsmodels.datasets.macrodata").NOTE)
    directions = np.digitize(series("elk", "angle"), np.linspace(-np.pi, np.pi, 7)[1:-1])
    return {
        **{f"geyser waiting, {n} states": gaussian(n, waiting) for n in (2, 3, 4)},
        **{f"geyser duration, {n} states": gaussian(n, series("geyser", "duration")) for n in (2, 3)},
        **{f"market returns, {n} states": gaussian(n, market) for n in (2, 3)},
        "Nile, 2 states": gaussian(2, series("nile", "volume")),
        "GNP growth, 2 states": gaussian(2, series("hamilton_gnp", "rgnp")),
        "GNP growth, 3 states": gaussian(3, series("hamilton_gnp", "rgnp")),
        "federal funds rate, 4 states": gaussian(4, series("fedfunds", "fedfunds")),
        "industrial production, 3 states": gaussian(3, series("filardo", "dlip")),
        "GDP growth and inflation, 3 states": gaussian(
            3, np.column_stack([growth(macro.realgdp), macro.infl[1:]])
        ),
        **{f"earthquakes, {n} states": counts(n, quakes) for n in (2, 3, 4)},
        **{f"sunspots in tens, {n} states": counts(n, (spots / 10).round()) for n in (3, 4)},
        **{f"English letters, {n} states": symbols(n, text) for n in (2, 3)},
        "elk headings, 2 states": symbols(2, directions),
        "quintiles of market returns, 3 states": symbols(3, pd.qcut(market, 5, labels=False)),
        "quartiles of geyser waiting, 3 states": symbols(3, pd.qcut(waiting, 4, labels=False)),
        "absolute returns, 2 states of order 1": autoregressive(2, 1, series("areturns", "areturns")),
        "federal funds rate, 2 states of order 1": autoregressive(2, 1, series("fedfunds", "fedfunds")),
        "federal funds rate, 3 states of order 1": autoregressive(3, 1, series("fedfunds", "fedfunds")),
        "GNP growth, 2 states of order 2": autoregressive(2, 2, series("hamilton_gnp", "rgnp")),
        "sunspots, 2 states of order 2": autoregressive(2, 2, spots),
    }
