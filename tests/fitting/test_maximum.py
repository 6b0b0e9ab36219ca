"""A default fit ends at the best sound maximum, as a peer or a direct maximisation finds it."""

import warnings

import numpy as np
import pytest
from hmmlearn import hmm
from numpy.testing import assert_allclose
from pomegranate.distributions import (
    Categorical,
    Exponential,
    Gamma,
    IndependentComponents,
    LogNormal,
    Normal,
    Poisson,
)
from pytest import approx
from scipy import optimize, special, stats
from sklearn.exceptions import ConvergenceWarning
from statsmodels.datasets import macrodata

import thmm_ext as te

H, G = te.TemporalHMM, te.TemporalGMM
GROWTH = 100 * np.diff(np.log(macrodata.load_pandas().data.realcons.to_numpy()))


def regimes(seed, length=400, gap=4):
    return np.random.default_rng(seed).normal(size=length) + gap * (np.arange(length) // 50 % 2)


def column(model, name):
    return np.array([getattr(state, name).item() for state in model.distributions])


def normal(mean, variance=1.0):
    return Normal([float(mean)], [variance], covariance_type="diag")


def test_a_loaded_die_is_found():
    faces = [Categorical([[1 / 6] * 6]), Categorical([[0.11] * 5 + [0.45]])]
    true = H(faces, [[0.96, 0.04], [0.08, 0.92]])
    rolls = true.sample(1, 10_000, random_state=0)
    model = H.discrete(2, 6, temporal=False, random_state=0).fit(rolls)
    assert model.history.converged and model.score(rolls) > true.score(rolls)


def test_overlapping_components_reach_the_direct_maximum():
    rng = np.random.default_rng(1)
    x = rng.normal(size=2000) + 2 * (rng.random(2000) > 0.25)

    def loss(p):
        logs = stats.norm.logpdf(x[:, None], p[1:3], np.exp(p[3:])) + special.log_expit([p[0], -p[0]])
        return -special.logsumexp(logs, axis=1).sum()

    direct = optimize.minimize(loss, [-1, 0, 2, 0, 0])
    model = G.gaussian(2, temporal=False, random_state=0).fit(x)
    assert model.score(x) == approx(-direct.fun, abs=1e-3)
    assert model.priors[0].item() == approx(special.expit(direct.x[0]), abs=2e-3)


def test_states_that_alternate_are_found():
    """As vowels and consonants do. No stretch of the text looks unlike another."""
    rng = np.random.default_rng(0)
    tables = np.kron(np.eye(2), rng.dirichlet(np.ones(6))) * 0.94 + 0.005
    true = H([Categorical(row[None]) for row in tables], [[0.25, 0.75], [0.8, 0.2]])
    text = true.sample(1, 800, random_state=0)
    for seed in range(3):
        assert H([Categorical(), Categorical()], random_state=seed).fit(text).score(text) > true.score(text)


def test_every_seed_gives_one_model_at_least_as_good_as_hmmlearns_best():
    x = GROWTH[:, None]
    peers = (hmm.GaussianHMM(3, n_iter=300, tol=1e-5, random_state=seed).fit(x) for seed in range(4))
    first, *others = (H.gaussian(3, random_state=seed).fit([x]) for seed in range(4))
    assert first.score([x]) > max(peer.score(x) for peer in peers) - 0.01
    assert (np.diff(column(first, "means")) > 0).all()
    for other in others:
        assert_allclose(column(other, "means"), column(first, "means"), atol=2e-3)
        assert_allclose(other.edges.exp(), first.edges.exp(), atol=2e-3)


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: H.gaussian(2, order=1, **options),
        lambda **options: G.gaussian(2, **options),
        lambda **options: H.gaussian(2, starts="stationary", **options),
    ],
)
def test_the_maximum_does_not_depend_on_the_start(build):
    scores = [
        build(random_state=seed, n_init=n).fit(GROWTH).score(GROWTH)
        for seed, n in enumerate(["auto", "auto", 8])
    ]
    assert np.ptp(scores) < 0.02


def test_the_fit_moves_with_the_datas_units():
    model, moved = (H.gaussian(3, random_state=0).fit(x) for x in (GROWTH, 1e-6 * GROWTH + 1e-3))
    assert_allclose(column(moved, "means"), 1e-6 * column(model, "means") + 1e-3, atol=1e-9, rtol=0)
    assert_allclose(moved.edges.exp(), model.edges.exp(), atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_acceleration_is_monotone_and_ends_where_plain_em_does(seed):
    x = regimes(seed, gap=1)
    quick, plain = (
        H([normal(-2), normal(3, 4.0)], smoothing=0, **options).fit(x) for options in ({}, {"tol": 1e-13})
    )
    assert (np.diff(quick.history.objective) > -1e-10).all()
    assert quick.score(x) == approx(plain.score(x), abs=1e-4)
    assert quick.history.remaining_gain < 1e-5


def test_a_probability_that_is_tiny_but_growing_is_not_taken_for_converged():
    x = regimes(0, gap=1.5)
    stuck, free = (H([normal(0), normal(1.5)], starts=[p, 1 - p], smoothing=0).fit(x) for p in (1e-200, 0.5))
    assert stuck.score(x) == approx(free.score(x), abs=1e-3)


def test_a_fit_that_ends_short_says_how_far():
    x, states = regimes(0, gap=1), lambda: [normal(-2), normal(3, 4.0)]
    with pytest.warns(ConvergenceWarning, match="about .* nats left"):
        short = H(states(), max_iter=20).fit(x)
    left = H(states()).fit(x).history.objective[-1] - short.history.objective[-1]
    assert not short.history.converged and left / 10 < short.history.remaining_gain < 10 * left
    with warnings.catch_warnings(action="error"):
        H(states(), max_iter=3, tol=None).fit(x)


def test_settings_that_are_given_keep_their_meaning():
    x = regimes(0, gap=1)
    by_hand = H([normal(-2), normal(3)])
    for _ in range(7):
        by_hand.summarize(x)
        by_hand.from_summaries()
    assert_allclose(H([normal(-2), normal(3)], max_iter=7).fit(x).edges, by_hand.edges)
    gains = np.diff(H([normal(-2), normal(3)], tol=1e-3).fit(x).history.objective)
    assert gains[-1] < 1e-3 * len(x) < gains[:-1].min()


def test_what_the_user_gave_or_ordered_stays_in_place():
    x = regimes(0)
    assert_allclose(column(H([normal(4), normal(0)]).fit(x), "means"), [4, 0], atol=0.2)
    for seed in range(4):
        assert_allclose(column(H([normal(4), Normal()], random_state=seed).fit(x), "means"), [4, 0], atol=0.2)
    falling = -regimes(0, 100)
    assert_allclose(column(H.gaussian(2, topology="left-right").fit(falling), "means"), [0, -4], atol=0.3)


def test_states_of_several_parts_are_sorted_whole():
    rng, high = np.random.default_rng(0), np.arange(300) // 50 % 2 == 0
    x = np.column_stack([rng.gamma(np.where(high, 20, 2)), rng.poisson(np.where(high, 1, 9))])
    for seed in range(4):
        model = H([IndependentComponents([Gamma(), Poisson()]) for _ in range(2)], random_state=seed).fit([x])
        assert_allclose(
            [state.distributions[1].lambdas.item() for state in model.distributions], [9, 1], atol=0.5
        )


def test_a_start_learned_from_one_sequence_is_not_certain():
    x = regimes(0)
    model, exact = (H.gaussian(2, random_state=0, smoothing=smoothing).fit(x) for smoothing in (None, 0))
    assert model.predict_proba(np.full(20, 4.0))[0, 1] > 0.99
    assert 0 < exact.score(x) - model.score(x) < 0.01


@pytest.mark.parametrize(
    "rounded",
    [
        np.round,
        lambda x: np.where(np.arange(len(x)) % 20, x.round(), x.mean()),
        lambda x: np.log(x.round() + 20),
        lambda x: (x / 2.5).round().clip(0, 2),
    ],
)
def test_rounded_data_does_not_get_a_state_for_each_value(rounded):
    assert te.choose_size(H.gaussian, range(1, 5), rounded(regimes(0)), random_state=0).size == 2


@pytest.mark.parametrize(
    "family, whole",
    [
        (Exponential, np.round),
        (Gamma, np.ceil),
        (LogNormal, np.ceil),
        (lambda: LogNormal(covariance_type="diag"), np.ceil),
    ],
)
def test_no_state_of_a_positive_family_shrinks_onto_a_rounded_value(family, whole):
    x = whole(np.random.default_rng(0).gamma(2, 0.4 + 2 * (np.arange(200) % 50 > 37)))
    model = H([family() for _ in range(4)], random_state=0).fit(x)
    assert model.log_probability(x) < -len(x) / 2 and np.diff(model.history.objective).min() > -1e-9
    assert "not at a maximum" not in set(model.summary(x).note)


def test_a_gamma_at_the_floor_of_rounded_data_is_the_likeliest_there():
    x, floor = np.repeat([1.0, 2, 3, 4], [190, 6, 2, 2]), 1 / (2 * np.pi)
    best = optimize.minimize_scalar(
        lambda a: -stats.gamma.logpdf(x, a, scale=np.sqrt(floor / a)).sum(), bounds=(1, 100)
    )
    model = H([Gamma()]).fit(x)
    assert model.log_probability(x).item() == approx(-best.fun, abs=1e-6)
    assert set(model.summary(x).filter(like="distributions", axis=0).note) == {"on a boundary"}


def test_no_exponential_shrinks_onto_scattered_zeros():
    rng = np.random.default_rng(0)
    x = rng.exponential(1 + 9 * (np.arange(400) // 50 % 2)) * (rng.random(400) > 0.2)
    assert column(H([Exponential(), Exponential()], random_state=0).fit(x), "scales").min() > 0.3


def test_a_flag_among_the_features_does_not_take_over():
    x = np.column_stack([regimes(0), np.random.default_rng(1).random(400) < 0.1])
    assert_allclose(
        [state.means[0] for state in H.gaussian(2, random_state=0).fit([x]).distributions], [0, 4], atol=0.2
    )


def test_collinear_features_give_one_maximum():
    x = [np.column_stack([regimes(0), 2 * regimes(0) + 1])]
    assert (
        np.ptp(
            [H.gaussian(2, covariance_type="full", random_state=seed).fit(x).score(x) for seed in range(3)]
        )
        < 0.1
    )


@pytest.mark.parametrize("idle", [0.0, 0.3])
def test_a_quiet_regime_with_the_same_mean_is_no_collapse(idle):
    quiet = np.arange(400) // 50 % 2 == 0
    x = np.random.default_rng(0).normal(size=400) * np.where(quiet, idle, 10)
    states = np.asarray(H.gaussian(2, random_state=0).fit(x := x.round() if idle else x).predict(x))
    assert ((states == states[0]) == quiet).mean() > 0.98


def test_a_rare_regime_beyond_the_searchs_sample_is_found():
    x = regimes(0, 15_000)
    x[14_000:14_040] += 12
    for seed in range(3):
        assert_allclose(column(H.gaussian(3, random_state=seed).fit(x), "means"), [0, 4, 12], atol=0.4)


@pytest.mark.parametrize("build", [H.gaussian, lambda n, **options: G.gaussian(n, temporal=False, **options)])
@pytest.mark.parametrize("spoil", ["filled", "clipped"])
def test_no_state_shrinks_onto_scattered_repeats(build, spoil):
    x = regimes(0)
    x = (
        x.clip(max=4.7)
        if spoil == "clipped"
        else np.where(np.random.default_rng(1).random(len(x)) < 0.15, 1.0, x)
    )
    for n in (2, 3):
        assert column(build(n, random_state=0).fit(x), "covs").min() > 0.01


def test_a_regime_that_is_constant_keeps_its_state_and_does_not_inflate_the_size():
    phase = np.arange(450) // 50 % 3
    x = np.where(phase == 0, 0, np.random.default_rng(0).normal(size=450) + 3 * phase - 1)
    choice = te.choose_size(H.gaussian, range(2, 5), x, random_state=0)
    assert choice.size == 3 and column(choice.model, "covs")[0] < 1e-3
    assert ((np.asarray(choice.model.predict(x)) == 0) == (phase == 0)).all()


def test_a_narrow_state_with_many_values_is_left_narrow():
    rng = np.random.default_rng(0)
    x = np.where(rng.random(400) < 0.3, 1e-4 * rng.normal(size=400), rng.normal(size=400) + 3)
    assert_allclose(column(H.gaussian(2, random_state=0).fit(x), "covs"), [1e-8, 1], rtol=0.3)
