import itertools

import numpy as np
import pytest
from pomegranate.gmm import GeneralMixtureModel
from scipy.special import softmax

import thmm_ext as te
from tests.hmm.builders import KINDS, autoregressive, chain_of, normal, random_data, random_model
from tests.hmm.oracle import arr, flatten

STEPS = 3


def futures(model, x):
    """Every path through the coming frames, and its probability given that the sequence lasts."""
    flat = flatten(model)
    logs = flat.densities(x)
    alpha = flat.starts + logs[0]
    for row in logs[1:]:
        alpha = np.logaddexp.reduce(alpha[:, None] + flat.edges, axis=0) + row
    first = np.logaddexp.reduce(alpha[:, None] + flat.edges, axis=0)
    paths = np.array(list(itertools.product(range(len(alpha)), repeat=STEPS)))
    return flat, paths, softmax(first[paths[:, 0]] + flat.edges[paths[:, :-1], paths[:, 1:]].sum(axis=1))


def along(emissions, x):
    """The joint Gaussian of the coming frames along one path: (1 - slopes) frames = bias + noise."""
    T, d = x.shape
    slopes, bias, noise = np.zeros((STEPS, d, STEPS, d)), np.zeros((STEPS, d)), np.zeros((STEPS, d, STEPS, d))
    whole = np.vstack([x, np.zeros((STEPS, d))])
    for h, emission in enumerate(emissions):
        order = getattr(emission, "order", 0)
        if order and (T + h < order or np.isnan(whole[T + h - order : T + h]).any()):
            emission, order = emission.initial, 0
        bias[h], covs = arr(emission.bias if order else emission.means), arr(emission.covs)
        noise[h, :, h] = covs if covs.ndim == 2 else np.diag(covs)
        for lag in range(1, order + 1):
            bias[h] += arr(emission.coefficients)[lag - 1] @ whole[T + h - lag]
            if lag <= h:
                slopes[h, :, h - lag] = arr(emission.coefficients)[lag - 1]
    solve = np.linalg.inv(np.eye(STEPS * d) - slopes.reshape(STEPS * d, -1))
    covariance = (solve @ noise.reshape(STEPS * d, -1) @ solve.T).reshape(noise.shape)
    return (solve @ bias.ravel()).reshape(STEPS, d), np.einsum("hihj->hij", covariance)


def unmixed(emission):
    if not isinstance(emission, GeneralMixtureModel):
        return [(1.0, emission)]
    return list(zip(arr(emission.priors), emission.distributions, strict=True))


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_forecasts_against_every_future(kind, hard):
    rng = np.random.default_rng(3)
    model, X = random_model(kind, rng, zeros=hard, ends=hard), random_data(kind, rng, [4, 1], gaps=hard)
    means, covariances = forecast = model.forecast(X, STEPS, draws=100)
    for i, x in enumerate(X):
        flat, paths, weights = futures(model, x)
        states = [np.bincount(flat.states[cells], weights, model.k) for cells in paths.T]
        assert forecast.states[i].numpy() == pytest.approx(np.array(states), abs=1e-12)
        if kind in ("counts", "categorical", "discrete"):
            continue
        first, second = 0, 0
        for path, weight in zip(paths, weights, strict=True):
            for choice in (
                itertools.product(*(unmixed(flat.cells[cell][2]) for cell in path)) if weight else ()
            ):
                mean, covariance = along([emission for _, emission in choice], x)
                share = weight * np.prod([prior for prior, _ in choice])
                first, second = (
                    first + share * mean,
                    second + share * (covariance + mean[:, :, None] * mean[:, None]),
                )
        assert means[i].numpy() == pytest.approx(first, abs=1e-9)
        assert covariances[i].numpy() == pytest.approx(second - first[:, :, None] * first[:, None], abs=1e-9)


@pytest.mark.parametrize("kind", ["counts", "categorical", "discrete"])
def test_other_emissions_agree_with_samples_of_the_model(kind):
    model = random_model(kind, np.random.default_rng(4))
    samples = model.sample(60_000, 3, random_state=0).numpy().astype(float)
    start = samples[0, :1] if kind == "discrete" else np.full((1, model.d), np.nan)
    later = samples[samples[:, 0, 0] == start[0, 0], 1:] if kind == "discrete" else samples[:, 1:]
    means, covariances = model.forecast([start], 2, random_state=0)
    assert means[0].numpy() == pytest.approx(later.mean(axis=0), abs=0.05)
    assert covariances[0].diagonal(dim1=1, dim2=2).numpy() == pytest.approx(later.var(axis=0), rel=0.1)


def test_durations_that_are_geometric_change_nothing():
    rng = np.random.default_rng(5)
    states, X = [autoregressive(rng), chain_of(rng, [normal(rng), normal(rng)])], rng.normal(size=(2, 5, 2))
    plain, timed = (te.TemporalHMM(states, [[0.7, 0.3], [0.4, 0.6]], max_duration=d) for d in (None, 3))
    exact, simulated = plain.forecast(X, 2), timed.forecast(X, 2, random_state=0)
    assert simulated.states.numpy() == pytest.approx(exact.states.numpy())
    assert simulated.means.numpy() == pytest.approx(exact.means.numpy(), abs=0.06)


@pytest.mark.parametrize("criterion", ["aic", "bic"])
def test_choosing_a_size(criterion):
    rng = np.random.default_rng(6)
    X = rng.normal(size=(10, 60, 1)) + 8 * ((rng.random((10, 60, 1)) < 0.2).cumsum(axis=1) % 3)
    model, size, criteria = te.choose_size(
        te.TemporalHMM.gaussian, [1, 3, 2, 6], X, criterion, random_state=0
    )
    assert size == model.k == 3 and list(criteria) == [1, 3, 2, 6]
    assert criteria[3] == getattr(model, criterion)(X)
