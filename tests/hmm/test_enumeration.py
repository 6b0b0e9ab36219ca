"""Small random models of every kind against the sum over all their paths."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pomegranate import distributions as dist
from pomegranate.gmm import GeneralMixtureModel

import thmm_ext as te
from tests.hmm.builders import KINDS, random_data, random_model
from tests.hmm.oracle import arr, density, enumerate_paths, flatten, in_logs

pytestmark = pytest.mark.filterwarnings("ignore:No frame belongs")


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=5)
@given(st.integers(0, 2**32), st.booleans(), st.booleans(), st.booleans())
def test_inference_is_the_sum_over_all_paths(instruction_set, kind, seed, zeros, ends, gaps):
    rng = np.random.default_rng(seed)
    model, X = random_model(kind, rng, zeros, ends), random_data(kind, rng, [4, 1, 3], gaps)
    flat = flatten(model)
    exact = [enumerate_paths(flat, x) for x in X]
    assert_allclose(model.log_probability(X), [e.score for e in exact], rtol=1e-9, atol=1e-12)
    assert_allclose(
        model.log_probability([x.astype(np.float32) for x in X]), [e.score for e in exact], 1e-5, 1e-5
    )
    assert_allclose(model.best_path_log_probability(X), [e.best for e in exact], rtol=1e-9, atol=1e-12)
    for e, posterior, states, path in zip(
        exact, model.predict_proba(X), model.predict(X), model.viterbi(X), strict=True
    ):
        by_state = e.occupancy @ np.eye(model.k)[flat.states]
        assert_allclose(posterior, by_state, atol=1e-10)
        assert states.tolist() == by_state.argmax(axis=1).tolist()
        assert gaps or path.tolist() == flat.states[e.path].tolist()  # a missing frame allows ties


def leaf_weights(emission, x, weights, found):
    """Share each frame's weight out to the plain leaves of an emission."""
    found.setdefault(emission, []).append((x, weights))
    if isinstance(emission, GeneralMixtureModel):
        for prior, part in zip(arr(emission.priors), emission.distributions, strict=True):
            shares = [prior * np.exp(density(part, x, t) - density(emission, x, t)) for t in range(len(x))]
            leaf_weights(part, x, weights * shares, found)
    elif isinstance(emission, te.AutoregressiveNormal):
        leaf_weights(emission.initial, x, weights * (np.arange(len(x)) < emission.order), found)


def normalised(counts):
    return counts / counts.sum(axis=-1, keepdims=True)


def check_emission_step(old, new, uses, found):
    x, w = (np.concatenate(part) for part in zip(*uses, strict=True))
    if isinstance(old, GeneralMixtureModel):
        counts = [sum(weights.sum() for _, weights in found[part]) for part in old.distributions]
        assert_allclose(arr(new.priors), normalised(np.array(counts)), atol=1e-9)
    elif isinstance(old, te.TemporalCategorical):
        counts = np.zeros((4, 3))
        for codes, weights in uses:
            np.add.at(counts, (np.append(3, codes[:-1, 0]).astype(int), codes[:, 0].astype(int)), weights)
        seen = counts.any(axis=1)
        assert_allclose(
            np.exp(np.vstack([arr(new.edges), arr(new.starts)]))[seen], normalised(counts[seen]), atol=1e-9
        )
    elif isinstance(old, dist.Categorical):
        assert_allclose(
            arr(new.probs), normalised(np.einsum("t,tik->ik", w, np.eye(3)[x.astype(int)])), atol=1e-9
        )
    elif isinstance(old, dist.Poisson | dist.Exponential):
        found_mean = new.lambdas if isinstance(old, dist.Poisson) else new.scales
        assert_allclose(arr(found_mean), np.average(x, 0, w), rtol=1e-9)
    elif type(old) in (dist.Normal, te.AutoregressiveNormal):
        order = getattr(old, "order", 0)
        table = np.array(
            [
                [ws[t], *s[t], 1, *s[t - order : t][::-1].ravel()]
                for s, ws in uses
                for t in range(order, len(s))
            ]
        )
        w, x, design = table[:, 0], table[:, 1:3], table[:, 3:]
        solution = np.linalg.lstsq(design * w[:, None] ** 0.5, x * w[:, None] ** 0.5, rcond=None)[0]
        cov = np.cov((x - design @ solution).T, aweights=w, bias=True)
        assert_allclose(arr(new.bias if order else new.means), solution[0], atol=1e-6)
        assert_allclose(arr(new.covs), cov if old.covariance_type == "full" else cov.diagonal(), atol=1e-7)
        if order:
            assert_allclose(np.hstack(arr(new.coefficients)), solution[1:].T, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ends", [False, True])
def test_one_em_step_is_the_weighted_maximum(instruction_set, kind, ends):
    rng = np.random.default_rng(7 + ends)
    new = random_model(kind, rng, ends=ends, smoothing=0, min_variance=0, max_iter=1)
    old, X, weights = copy.deepcopy(new), random_data(kind, rng, [4] * 6 + [1, 2]), rng.uniform(0.5, 3, 8)
    new.fit(X, sample_weight=weights)
    flat, found = flatten(old), {}
    exact = [enumerate_paths(flat, x) for x in X]
    for x, w, e in zip(X, weights, exact, strict=True):
        for (_, _, emission), occupancy in zip(flat.cells, e.occupancy.T, strict=True):
            leaf_weights(emission, x, w * occupancy, found)
    partner = dict(zip(old.modules(), new.modules(), strict=True))
    for emission, uses in found.items():
        check_emission_step(emission, partner[emission], uses, found)

    assert new.history.objective == pytest.approx([weights @ [e.score for e in exact]])
    moves = sum(w * e.transitions for w, e in zip(weights, exact, strict=True))
    firsts, lasts = (weights @ [e.occupancy[t] for e in exact] for t in (0, -1))
    member = np.eye(new.k)[flat.states]
    counts, rows = member.T @ moves @ member, np.exp(arr(new.edges))
    if getattr(new, "ends", None) is not None:
        counts, rows = (
            np.column_stack([counts, lasts @ member]),
            np.column_stack([rows, np.exp(arr(new.ends))]),
        )
    assert_allclose(rows, normalised(counts), atol=1e-10)
    assert_allclose(np.exp(arr(new.starts)), normalised(firsts @ member), atol=1e-10)
    for j, state in enumerate(new.distributions if isinstance(new, te.TemporalHMM) else []):
        if isinstance(state, te.TemporalGMM):
            own = flat.states == j
            into = moves[:, own]
            carried = into.reshape(new.k, state.k, -1).sum(axis=0) if new.shared else into[own]
            entered = firsts[own] + (0 if new.shared else into[~own].sum(axis=0))
            assert_allclose(np.exp(arr(state.edges)), normalised(carried), atol=1e-10)
            assert_allclose(np.exp(arr(state.starts)), normalised(entered), atol=1e-10)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gaps", [False, True])
def test_the_objective_never_falls(kind, gaps):
    rng = np.random.default_rng(3)
    model = random_model(kind, rng, zeros=gaps, ends=not gaps, max_iter=25, tol=None)
    objective = np.array(model.fit(random_data(kind, rng, [30, 1, 12, 50] * 3, gaps)).history.objective)
    assert np.diff(objective).min() > -1e-7 and objective[-1] > objective[0] + 1


@pytest.mark.parametrize("kind", ["per-state", "shared", "gmm-hmm"])
def test_posteriors_and_paths_over_components(kind):
    rng = np.random.default_rng(2)
    model, (x,) = random_model(kind, rng), random_data(kind, rng, [4])
    flat = flatten(model)
    exact, joint = enumerate_paths(flat, x), model.predict_proba([x], components=True)[0]
    for (j, k, emission), occupancy in zip(flat.cells, exact.occupancy.T, strict=True):
        found = {}
        leaf_weights(emission, x, occupancy, found)
        for i, part in enumerate(getattr(emission, "distributions", [emission])):
            assert_allclose(joint[:, j, k + i], found[part][0][1], atol=1e-10)
    if kind != "gmm-hmm":
        assert model.viterbi([x], components=True)[0].tolist() == [
            list(flat.cells[c][:2]) for c in exact.path
        ]


@pytest.mark.parametrize("kind", KINDS)
def test_priors_multiply_the_densities(kind):
    rng = np.random.default_rng(4)
    model, (x,) = random_model(kind, rng), random_data(kind, rng, [4])
    flat, priors = flatten(model), rng.dirichlet(np.ones(model.k), 4)
    exact = in_logs(flat.starts, flat.edges, flat.ends, flat.densities(x) + np.log(priors)[:, flat.states])
    assert model.log_probability([x], priors=[priors]).item() == pytest.approx(exact.score, rel=1e-9)
    assert model.summarize([x], priors=[priors]).item() == pytest.approx(exact.score, rel=1e-9)
    model.from_summaries()
    assert model.log_probability([x], priors=[priors]).item() > exact.score


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_equals_the_batch(kind):
    rng = np.random.default_rng(5)
    model, (x,) = random_model(kind, rng, zeros=True, ends=True), random_data(kind, rng, [12], gaps=True)
    flat, stream = flatten(model), model.stream()
    for start, stop in [(0, 1), (1, 2), (2, 7), (7, 8), (8, 12)]:
        filtered, logs = stream.update(x[start:stop]), flat.densities(x[:stop])
        assert stream.log_probability == pytest.approx(
            in_logs(flat.starts, flat.edges, flat.ends, logs).score
        )
        open_ended = in_logs(flat.starts, flat.edges, np.zeros(len(flat.cells)), logs)
        assert_allclose(filtered[-1], open_ended.occupancy[-1] @ np.eye(model.k)[flat.states], atol=1e-10)
