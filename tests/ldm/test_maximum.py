"""A default fit reaches the maximum, and a sound one."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.fft import dst
from scipy.optimize import minimize

from tests.ldm import oracles
from tests.ldm.oracles import assert_never_falls, build, parameters_of, random_parameters, with_gaps
from tests.ldm.test_training import KINDS, awkward_data, radius
from thmm_ext.inference.kalman.system import COVARIANCES, NAMES, Matrices
from thmm_ext.models.ldm.model import LinearDynamicModel
from thmm_ext.training.sources import as_source

NILE = sm.datasets.nile.load_pandas().data.volume.to_numpy(float)[None, :, None]
MACRO = sm.datasets.macrodata.load_pandas().data
COEFFICIENTS = ["transition_matrices", "observation_matrices", "transition_offsets", "observation_offsets"]


def local_level(**options):
    return LinearDynamicModel(
        1, **dict(zip(COEFFICIENTS, [1, 1, 0, 0], strict=True)), fixed=COEFFICIENTS, **options
    )


def level_likelihood(x, Q, R):
    """The diffuse one, from the differences: their covariance is tridiagonal, so sines are its eigenvectors."""
    steps = dst(np.diff(x.ravel()), type=1, norm="ortho")
    variances = Q + 2 * R * (1 - np.cos(np.pi * np.arange(1, x.size) / x.size))
    return -(x.size * np.log(2 * np.pi) + (np.log(variances) + steps**2 / variances).sum()) / 2


@pytest.mark.parametrize("initial", ["diffuse", None])
@pytest.mark.parametrize("scale", [1, 1e-9, 1e9])
def test_the_nile_has_durbin_and_koopmans_variances(initial, scale):
    model = local_level(initial=initial, random_state=0).fit(NILE * scale)
    assert model.observation_covariance.item() / scale**2 == approx(15099, rel=2e-4)
    assert model.transition_covariance.item() / scale**2 == approx(1469.1, rel=2e-4)
    mean, variance = model.forecast(NILE * scale)
    assert (mean.item() / scale, variance.item() ** 0.5 / scale) == approx((798.37, 143.53), abs=0.01)
    assert model.history.converged and model.history.remaining_gain < 1e-4
    assert_never_falls(model)


@pytest.mark.parametrize(("Q", "R", "seed"), [(1e-4, 1, 0), (0, 1, 1), (1, 0, 1)])
@pytest.mark.parametrize("given", [{}, {"transition_covariance": 1e-9, "observation_covariance": 1e-3}])
def test_variances_at_and_near_zero_are_reached(Q, R, seed, given):
    steps, noise = np.random.default_rng(seed).standard_normal((2, 1, 2000, 1))
    x = Q**0.5 * steps.cumsum(1) + R**0.5 * noise
    best = minimize(
        lambda roots: -level_likelihood(x, *roots**2), np.sqrt([Q, R]) + 0.003, method="Nelder-Mead"
    )
    model = local_level(initial="diffuse", random_state=0, **given).fit(x)
    assert model.score(x) == approx(-best.fun, abs=0.005)
    assert len(model.history.objective) < 60


def test_an_autoregression_in_companion_form_keeps_it_and_matches_statsmodels():
    x = sm.datasets.sunspots.load_pandas().data.SUNACTIVITY.to_numpy() - 50
    peer = sm.tsa.SARIMAX(x, order=(2, 0, 0), measurement_error=True).fit(disp=False, maxiter=200)
    model = LinearDynamicModel(
        2,
        [[0.5, 0], [1, 0]],
        [1, 0],
        np.diag([100, 0]),
        None,
        [0, 0],
        0,
        fixed=COEFFICIENTS[1:],
        initial="stationary",
    ).fit(x)
    assert model.score(x) == approx(peer.llf, abs=1e-3)
    assert_allclose(model.transition_matrices, [peer.params[:2], [1, 0]], atol=1e-3)
    assert model.n_parameters == 4


def test_the_search_finds_the_channel_that_a_factor_should_follow():
    x = MACRO[["tbilrate", "unemp", "infl"]].to_numpy()[1:]
    x = x - x.mean(0)
    peer = sm.tsa.DynamicFactor(x, k_factors=1, factor_order=1)
    starts = (
        [*np.eye(3)[j] * np.diff(x[:, j]).std(), *x.var(0) * (1.01 - np.eye(3)[j]), 0.9] for j in range(3)
    )
    maxima = [peer.fit(start, disp=False, maxiter=200, return_params=True) for start in starts]
    options = {"transition_offsets": 0, "observation_offsets": [0, 0, 0], "fixed": COEFFICIENTS[2:]}
    model = LinearDynamicModel(1, covariance_type="diag", initial="stationary", random_state=0, **options)
    assert model.fit([x]).score([x]) == approx(max(map(peer.loglike, maxima)), abs=0.01)


@pytest.mark.parametrize("initial", [None, "diffuse", "stationary"])
@pytest.mark.parametrize("rules", [{}, {"covariance_type": "diag", "min_variance": 0.1}, {"stable": True}])
def test_the_chart_has_the_gradient_of_the_objective(initial, rules):
    rng = np.random.default_rng(0)
    F, H, Q, R, *rest = random_parameters(rng, 3, 2)
    F = F * (1.11 if "stable" in rules and initial != "stationary" else 1)
    parameters = F, H, np.diag(Q.diagonal()), np.diag(R.diagonal()), *rest
    X = [with_gaps(rng, rng.standard_normal((T, 2)), 0.4) for T in (9, 1, 12)]
    X[0][:2] = np.nan
    source = as_source(X, 2, [1, 2, 0.5])
    origin = build(parameters[: 6 if initial else 8], initial=initial, **rules)._record().started(source, rng)
    chart = origin.chart(source.expectation(origin))

    def measure(vector):
        return chart.measure(vector, record := chart.record(vector), source.expectation(record))

    for old, new in zip(origin.system.parameters, chart.record(chart.start).system.parameters, strict=True):
        assert_allclose(old, new, atol=1e-9)
    vector, step = np.array([[0.02], [1e-6]]) * rng.standard_normal((2, len(chart.start)))
    vector = chart.layout.moved(chart.start + vector, 0.02 * F)
    change = (measure(vector + step)[0] - measure(vector - step)[0]) / 2
    assert measure(vector)[1] @ step == approx(change, rel=1e-5)


def test_a_limit_on_stability_or_on_variances_is_reached_and_kept():
    x = 1.03 ** np.arange(100) + 0.3 * np.random.default_rng(0).standard_normal(100)
    options = {
        "observation_matrices": 1,
        "transition_offsets": 0,
        "observation_offsets": 0,
        "initial": "diffuse",
    }
    model = LinearDynamicModel(1, stable=True, min_variance=0.2, fixed=COEFFICIENTS[1:], **options).fit(x)
    assert 1 - 1.1e-6 < radius(model) <= 1 - 1e-6
    best = minimize(lambda variances: -level_likelihood(x, *variances), [1, 1], bounds=[(0.2, None)] * 2)
    assert_allclose([model.transition_covariance.item(), model.observation_covariance.item()], best.x, 2e-3)
    assert model.observation_covariance.item() >= 0.2 * (1 - 1e-12)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_awkward_data_gives_a_finite_default_fit(kind):
    X, initial = (
        awkward_data(kind, np.random.default_rng(0)),
        [None, "diffuse", "stationary"][KINDS.index(kind) % 3],
    )
    model = LinearDynamicModel(2, initial=initial, n_init=1, max_iter=100, random_state=0).fit(X)
    assert_never_falls(model)
    assert model.log_probability(X).isfinite().all()


@pytest.mark.parametrize("make", [local_level, lambda **options: LinearDynamicModel(1, **options)])
def test_a_start_from_one_sequence_is_not_certain(make):
    steps, noise = np.random.default_rng(0).standard_normal((2, 300, 1))
    x = steps.cumsum(0) + noise
    model, far = make(random_state=0).fit([x]), np.abs(x - x[0]).argmax() - 10
    assert 0.6 < model.observation_covariance.item() < 1.5
    later = x[far : far + 10]
    first = model.filter([later]).means[0][0] * model.observation_matrices + model.observation_offsets
    assert first.item() == approx(later[0, 0], abs=1)
    assert model.score([later]) > model.score([x[:10]]) - 15


@pytest.mark.parametrize("options", [{}, {"inertia": 0.3}])
def test_the_first_state_does_not_shrink_with_a_channel_that_has_no_noise(options):
    x = MACRO[["tbilrate", "unemp", "infl"]].to_numpy()[None, 1:]
    model = LinearDynamicModel(1, random_state=0, **options).fit(x)
    assert model.initial_state_covariance > model.transition_covariance
    assert model.score(x[:, :1]) < 0


@pytest.mark.parametrize("fixed", [(), COEFFICIENTS[:1], COEFFICIENTS, NAMES[2:3], NAMES[4:]])
@pytest.mark.parametrize("kind", ["full", "diag"])
def test_the_formula_for_large_models_agrees_with_the_ranks(fixed, kind, monkeypatch):
    F, H, _, _, *rest = random_parameters(np.random.default_rng(0), 4, 2)
    model = build((F, H, np.diag([1, 2, 3, 4]), np.eye(2), *rest), fixed=fixed, covariance_type=kind)
    by_ranks = model.n_parameters
    monkeypatch.setattr("thmm_ext.models.ldm.basis.MOST_FOR_RANKS", 0)
    assert model.n_parameters == by_ranks


def test_many_sequences_give_the_likeliest_start():
    X = build(random_parameters(np.random.default_rng(0), 1, 2)).sample(30, 5, 0).numpy()
    model = LinearDynamicModel(1, random_state=0).fit(X)
    for ours, next_ in zip(own := parameters_of(model), oracles.em_step(own, X, np.ones(30)), strict=True):
        assert_allclose(ours, next_, atol=2e-3)


@pytest.mark.parametrize("initial", [None, "diffuse", "stationary"])
def test_seeds_agree_on_the_basis_when_nothing_was_given(initial):
    X = build(random_parameters(np.random.default_rng(3), 2, 3)).sample(12, 30, 0)
    one, two = (LinearDynamicModel(2, initial=initial, n_init=2, random_state=seed).fit(X) for seed in (0, 1))
    assert one.score(X) == approx(one.history.objective[-1], abs=1e-6)
    assert_allclose(one.observation_matrices, two.observation_matrices, atol=0.02)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_basis_that_the_user_chose_is_kept(seed):
    truth = random_parameters(np.random.default_rng(3), 2, 3)
    X, H = build(truth).sample(12, 30, 0), truth.observation_matrices * [1e-3, -1e3]
    model = LinearDynamicModel(2, observation_matrices=H, random_state=seed).fit(X)
    assert_array_equal(np.rint(np.log10(model.observation_matrices.norm(dim=0).numpy()) / 3), [-1, 1])


@pytest.mark.parametrize("initial", [None, "diffuse", "stationary"])
@pytest.mark.parametrize(("n", "d"), [(1, 1), (2, 3), (3, 1), (3, 2)])
def test_the_count_of_parameters_is_the_rank_of_the_information(initial, n, d):
    rng = np.random.default_rng(0)
    for fixed, kind in [
        ([], "full"),
        ([], "diag"),
        *((rng.choice(NAMES, k, replace=False), kind) for k in (1, 2, 4) for kind in ("full", "diag")),
    ]:
        F, H, Q, R, *rest = random_parameters(rng, n, d)
        Q, R = (np.diag(value.diagonal()) if kind == "diag" else value for value in (Q, R))
        parameters = Matrices(0.8 * F, H, Q, R, *rest)
        learned = [name for name in NAMES[: 6 if initial else 8] if name not in fixed]

        def moments(values):
            """Of 9 frames or, under a diffuse start, of what the first state does not reach in them."""
            values = oracles.stationary(values) if initial == "stationary" else values
            _, mean, joint = oracles.condition(values, np.full((9, d), np.nan))
            X = np.vstack([values[1] @ np.linalg.matrix_power(values[0], t) for t in range(9)])
            keep = np.eye(9 * d) - (X @ np.linalg.pinv(X)) * (initial == "diffuse")
            return np.append(keep @ mean[9 * n :], keep @ joint[9 * n :, 9 * n :] @ keep)

        slopes = []
        for name in learned:
            value = getattr(parameters, name)
            for step in 1e-5 * np.eye(value.size).reshape(-1, *value.shape):
                if name in COVARIANCES:
                    step = np.diag(step.diagonal()) if kind == "diag" and name != NAMES[-1] else step + step.T
                up, down = (moments(parameters._replace(**{name: value + sign * step})) for sign in (1, -1))
                slopes.append((up - down) / 2e-5)
        model = build(
            parameters[: 6 if initial else 8], initial=initial, fixed=list(fixed), covariance_type=kind
        )
        assert model.n_parameters == np.linalg.matrix_rank(slopes, 1e-6), (fixed, kind)
