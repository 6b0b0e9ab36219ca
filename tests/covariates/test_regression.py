"""`Regression` emissions, against statsmodels and against sums over all paths."""

import itertools

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose
from pomegranate.distributions import IndependentComponents
from pomegranate.gmm import GeneralMixtureModel
from pytest import approx
from scipy import special, stats

import thmm_ext as te
from thmm_ext.testing import check_emission
from thmm_ext.training.trainable import Trainable

FAMILIES = ["normal", "poisson", "bernoulli", "categorical", "gamma"]
EDGES, STARTS = np.array([[0.9, 0.1], [0.2, 0.8]]), np.array([0.4, 0.6])


def known(family, state, **options):
    """An emission with parameters, on two inputs."""
    intercept, coefficients = np.array(1.0 - state), np.array([0.8, -0.5]) * (1 - 2 * state)
    if family == "categorical":
        intercept, coefficients = np.array([intercept, 0.3]), np.array([coefficients, [0.2, 0.9]])
    rest = {"normal": {"covs": 0.5 + state}, "gamma": {"shapes": 3.0 + state}}.get(family, {})
    return te.Regression(family, intercept=intercept, coefficients=coefficients, **rest, **options)


def law(emission, u):
    """scipy's distribution of the one feature at one row of inputs."""
    eta = emission.intercept[0].numpy() + emission.coefficients[0].numpy() @ u
    if emission.family == "normal":
        return stats.norm(eta, emission.covs.item() ** 0.5)
    if emission.family == "gamma":
        return stats.gamma(emission.shapes.item(), scale=np.exp(eta) / emission.shapes.item())
    if emission.family == "categorical":
        return stats.rv_discrete(values=(range(3), special.softmax([0, *eta])))
    return stats.poisson(np.exp(eta)) if emission.family == "poisson" else stats.bernoulli(special.expit(eta))


def density(emission, x, u):
    own = law(emission, u)
    return 1.0 if np.isnan(x) else own.pdf(x) if hasattr(own, "pdf") else own.pmf(x)


def chain(family, **options):
    return te.TemporalHMM([known(family, 0), known(family, 1)], EDGES, STARTS, **options)


def data(family, length, states=2, seed=0):
    U = np.random.default_rng(seed).standard_normal((length, 2))
    model = chain(family) if states == 2 else te.TemporalHMM([known(family, 0)])
    return model.sample(1, inputs=U, random_state=seed + 1)[0, :, 0].double().numpy(), U


def peer(family, x, U):
    design = sm.add_constant(U)
    if family == "categorical":
        return sm.MNLogit(x, design).fit(disp=False)
    log = sm.families.links.Log()
    kinds = {
        "normal": sm.families.Gaussian(),
        "poisson": sm.families.Poisson(),
        "gamma": sm.families.Gamma(log),
    }
    return sm.GLM(x, design, kinds.get(family, sm.families.Binomial())).fit(tol=1e-12)


def rows(emission):
    return torch.cat([emission.intercept[..., None], emission.coefficients], dim=-1)[0].numpy()


def path_weights(model, x, U):
    masses = np.array(
        [[density(state, *frame) for state in model.distributions] for frame in zip(x, U, strict=True)]
    )
    paths = np.array(list(itertools.product(range(2), repeat=len(x))))
    moves = EDGES[paths[:, :-1], paths[:, 1:]].prod(axis=1)
    return paths, STARTS[paths[:, 0]] * moves * masses[np.arange(len(x)), paths].prod(axis=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_inference_is_the_sum_over_all_paths(family):
    model, (x, U) = chain(family), data(family, 6)
    x[2] = np.nan
    paths, weights = path_weights(model, x, U)
    assert model.score(x, inputs=U) == approx(np.log(weights.sum()), rel=1e-10)
    assert_allclose(model.predict_proba(x, inputs=U)[:, 1], weights @ paths / weights.sum())
    assert_allclose(model.viterbi(x, inputs=U), paths[weights.argmax()])
    stream = model.stream()
    pieces = [stream.update(x[part], inputs=U[part]) for part in (slice(1), slice(1, 6))]
    assert_allclose(torch.cat(pieces), model.filter(x, inputs=U))
    assert stream.log_probability == approx(np.log(weights.sum()))
    assert model.requires_grad_().log_probability(x, inputs=U).item() == approx(np.log(weights.sum()))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_from_statistics_is_that_of_autograd(family):
    model, (x, U) = chain(family), data(family, 20)
    record, batch = model._checked(x, inputs=U + 3)
    slots = [slot for state in record.root.parts for name, slot in state.slots.items() if name != "alphabet"]
    found, expected = record._differentiated(slots, batch), Trainable._differentiated(record, slots, batch)
    for slot in map(str, slots):
        assert_allclose(found[slot], expected[slot], atol=1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forecast_mixes_the_states_at_the_coming_inputs(family):
    model, (x, U) = chain(family), data(family, 5)
    x[3:] = np.nan
    paths, weights = path_weights(model, x, U)
    forecast = model.forecast(x[:3], 2, inputs=U)
    for step, (second, u) in enumerate(zip((weights @ paths / weights.sum())[3:], U[3:], strict=True)):
        shares, laws = np.array([1 - second, second]), [law(state, u) for state in model.distributions]
        mean = shares @ [own.mean() for own in laws]
        assert forecast.means[step].item() == approx(mean)
        assert forecast.covariances[step].item() == approx(shares @ [own.moment(2) for own in laws] - mean**2)
        found = forecast.quantiles(0.7)[step].item()
        below, upto = (shares @ [own.cdf(found + shift) for own in laws] for shift in (-1e-6, 1e-6))
        assert below < 0.7 < upto


@pytest.mark.parametrize("family", FAMILIES)
def test_one_state_is_a_generalised_linear_model(family):
    x, U = data(family, 300, states=1)
    expected, model = peer(family, x, U), te.TemporalHMM([te.Regression(family)], max_iter=40, tol=None)
    assert_allclose(rows(model.fit(x, inputs=U).distributions[0]), expected.params.T, atol=1e-6)
    if family != "gamma":  # whose dispersion statsmodels takes from moments
        table = model.summary(x, inputs=U)
        errors = table.std_error[table.index.str.contains("coefficients")]
        scale = np.sqrt(297 / 300) if family == "normal" else 1
        assert_allclose(errors, scale * expected.bse[1:].T.ravel(), rtol=1e-3)
        assert model.score(x, inputs=U) == approx(expected.llf)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_passes_the_emission_check_and_has_normal_residuals(family):
    x, U = data(family, 600)
    check_emission(te.Regression(family), x, inputs=U)
    assert stats.kstest(chain(family).residuals(x, 0, inputs=U), "norm").pvalue > 0.01


@pytest.mark.parametrize("family", FAMILIES)
def test_em_climbs_alike_at_any_scale_and_in_batches(family):
    x, U = data(family, 240)
    X, U = x.reshape(4, -1, 1), U.reshape(4, -1, 2)

    def objective(X, inputs):
        states = [te.Regression(family) for _ in range(2)]
        model = te.TemporalHMM(states, n_init=1, max_iter=12, tol=None, random_state=0)
        return np.array(model.fit(X, inputs=inputs).history.objective)

    plain = objective(X, U)
    assert np.diff(plain).min() > -1e-9
    assert_allclose(objective(X, U * [1e-6, 1e9] + [2000, 0]), plain, atol=1e-3)
    assert_allclose(objective(X, U + np.array([1e9, 0])), plain, atol=1e-3)
    assert_allclose(objective([X[:1], X[1:]], [U[:1], U[1:]]), plain, atol=1e-7)


@pytest.mark.parametrize("family", ["poisson", "bernoulli", "categorical", "gamma"])
def test_no_step_from_far_away_lowers_the_likelihood(family):
    x, U = data(family, 200, states=1)
    far = known(family, 1)
    far.coefficients.data *= 6
    objective = te.TemporalHMM([far], max_iter=120, tol=None).fit(x, inputs=U).history.objective
    assert np.diff(objective).min() > -1e-9
    assert_allclose(rows(far), peer(family, x, U).params.T, atol=1e-5)


@pytest.mark.parametrize("family", ["normal", "poisson", "categorical"])
@pytest.mark.parametrize("name", ["intercept", "coefficients"])
@pytest.mark.parametrize("how", ["tied", "frozen"])
def test_with_ties_or_freezing_the_fit_is_a_maximum_in_the_rest(family, name, how):
    x, U = data(family, 120)
    priors = np.eye(2)[np.arange(120) % 2]
    states = [known(family, 0), known(family, 0)]
    if how == "tied":
        setattr(states[1], name, getattr(states[0], name))
    getattr(states[0], name).frozen = how == "frozen"
    model = te.TemporalHMM(states, max_iter=30, tol=None).fit(x, priors=priors, inputs=U + 1)
    model.requires_grad_().log_probability(x, priors, inputs=U + 1).backward()
    for parameter in (own for state in states for key, own in state.named_parameters() if key != "_device"):
        if getattr(parameter, "frozen", False):
            assert torch.equal(parameter, getattr(known(family, 0), name))
        else:
            assert parameter.grad.abs().max() < 1e-4


def test_the_search_with_shared_slopes_does_not_depend_on_the_inputs_origin():
    x, U = data("poisson", 120)

    def reached(inputs):
        states = [te.Regression("poisson", coefficients=[0.8, -0.5]), te.Regression("poisson")]
        states[1].coefficients = states[0].coefficients
        return te.TemporalHMM(states, random_state=0).fit(x, inputs=inputs).score(x, inputs=inputs)

    assert reached(U + 2000) == approx(reached(U), abs=0.01)


@pytest.mark.parametrize("kind", [te.TemporalHMM, te.TemporalGMM])
def test_one_start_tells_apart_states_that_differ_only_in_their_slopes(kind):
    u, noise = np.random.default_rng(0).standard_normal((2, 2000))
    x = np.where(np.arange(2000) // 100 % 2, u, -u) + 0.5 * noise
    model = kind([te.Regression(), te.Regression()], n_init=1, max_iter=5, tol=None, random_state=0)
    slopes = [state.coefficients.item() for state in model.fit(x, inputs=u).distributions]
    assert sorted(slopes) == approx([-1, 1], abs=0.1)


def test_switching_regression_reaches_the_maximum_of_statsmodels():
    x, U = data("normal", 300)
    theirs = sm.tsa.MarkovRegression(x, 2, exog=U, switching_variance=True)
    model = te.TemporalHMM([te.Regression(), te.Regression()], starts="stationary", random_state=0).fit(
        x, inputs=U
    )
    own = np.column_stack([[*rows(state), state.covs.item()] for state in model.distributions])
    vector = np.append(model.edges.exp()[:, 0], own)
    assert model.score(x, inputs=U) == approx(theirs.loglike(vector))
    assert model.score(x, inputs=U) > theirs.fit(start_params=vector, em_iter=0).llf - 0.01


@pytest.mark.parametrize("covariance_type", ["diag", "full"])
def test_several_features_with_gaps_reach_a_maximum(covariance_type):
    rng = np.random.default_rng(0)
    U = rng.standard_normal((80, 2))
    X = U @ rng.standard_normal((2, 3)) + rng.standard_normal((80, 3)) @ rng.standard_normal((3, 3))
    X[rng.random(X.shape) < 0.1] = np.nan
    state = te.Regression(covariance_type=covariance_type)
    model = te.TemporalHMM([state], max_iter=60, tol=None).fit([X], inputs=[U])
    model.requires_grad_().log_probability([X], inputs=[U]).backward()
    assert max(own.grad.abs().max() for own in (state.intercept, state.coefficients, state.covs)) < 1e-4


def test_noise_far_below_the_signal_is_resolved():
    noise, U = data("normal", 100)
    x, state = 3 + U @ [1, 2] + 1e-8 * noise, te.Regression()
    te.TemporalHMM([state]).fit(x, inputs=U)
    assert state.covs.item() == approx(
        1e-16 * np.mean(peer("normal", noise, U).resid_response ** 2), rel=1e-3, abs=0
    )


def test_regressions_nest_in_features_and_mixtures():
    normals, counts = [known("normal", 0), known("normal", 1)], known("poisson", 0)
    state = IndependentComponents([GeneralMixtureModel(normals, [0.25, 0.75]), counts])
    model, U = te.TemporalHMM([state], max_iter=5, tol=None), data("normal", 30)[1]
    X = model.sample(1, inputs=U, random_state=0).numpy()
    each = [
        np.dot([0.25, 0.75], [density(own, x[0], u) for own in normals]) * density(counts, x[1], u)
        for x, u in zip(X[0], U, strict=True)
    ]
    assert model.score(X, inputs=U) == approx(np.log(each).sum())
    assert np.diff(model.fit(X, inputs=U).history.objective).min() > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_collinear_inputs_are_not_identified(family):
    x, U = data(family, 200, states=1)
    wide = np.column_stack([U, 3 * U[:, 0], np.zeros(200)])
    model = te.TemporalHMM([te.Regression(family)]).fit(x, inputs=wide)
    narrow = te.TemporalHMM([te.Regression(family)]).fit(x, inputs=U)
    assert model.score(x, inputs=wide) == approx(narrow.score(x, inputs=U), abs=0.01)
    notes = model.summary(x, inputs=wide).note.filter(like="coefficients")
    assert notes.tolist()[:4] == ["not identified", "", "not identified", "not identified"]


@pytest.mark.parametrize("family", ["bernoulli", "categorical"])
def test_an_input_that_separates_the_outcomes_leaves_no_error(family):
    u = np.random.default_rng(0).standard_normal(100)
    x = (u > 0.3).astype(float)
    model = te.TemporalHMM([te.Regression(family)]).fit(x, inputs=u)
    table = model.summary(x, inputs=u).filter(like="distributions", axis=0)
    assert model.score(x, inputs=u) > -0.01
    assert np.isfinite(table.estimate).all()
    assert set(table.note) <= {"not identified", "on a boundary"}
