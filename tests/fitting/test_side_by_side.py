"""Starts that run as one record take the steps that each would take alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pomegranate import distributions as dist
from scipy.special import softmax

import thmm_ext as te
from thmm_ext.emissions.families.symbols.history import CategoricalHistory
from thmm_ext.inference.hmm import lanes
from thmm_ext.inference.validation import as_batch
from thmm_ext.models.markov.population import SideBySide
from thmm_ext.training.sources import InMemory

H, G = te.TemporalHMM, te.TemporalGMM


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_the_kernel_sums_over_all_paths(instruction_set, n):
    rng, chains, offsets = np.random.default_rng(n), 16, np.array([0, 1, 5])
    starts, edges = rng.dirichlet(np.ones(n), chains), rng.dirichlet(np.ones(n), (chains, n))
    edges[0] = np.eye(n)
    logs = rng.normal(size=(5, n, chains)) * 5 - 1e3
    rows = logs.reshape(5, -1).copy()
    scores, firsts, moves = lanes.expect(rows, offsets, starts, edges)
    for k in range(chains):
        score, counts, posteriors = 0.0, np.zeros((n, n)), np.zeros((5, n))
        for frames in (np.arange(1), np.arange(1, 5)):
            paths = np.array(list(np.ndindex(*[n] * len(frames))))
            with np.errstate(divide="ignore"):
                chain = np.log(starts[k, paths[:, 0]] * edges[k, paths[:, :-1], paths[:, 1:]].prod(axis=1))
            joint = chain + logs[frames, paths, k].sum(axis=1)
            score += np.logaddexp.reduce(joint)
            np.add.at(posteriors, (frames, paths), softmax(joint)[:, None])
            np.add.at(counts, (paths[:, :-1], paths[:, 1:]), softmax(joint)[:, None])
        assert_allclose(scores[k], score, rtol=1e-12)
        assert_allclose(rows.reshape(logs.shape)[:, :, k], posteriors, atol=1e-10)
        assert_allclose(moves[k], counts, atol=1e-10)
        assert_allclose(firsts[k], posteriors[:2].sum(axis=0), atol=1e-10)


def tied():
    states = [
        dist.Normal([0.0, 1.0], [1.0, 2.0], covariance_type="diag"),
        dist.Normal(covariance_type="diag"),
    ]
    states[1].covs = states[0].covs
    return H(states)


MODELS = {
    "diagonal": lambda: H.gaussian(3),
    "full": lambda: H.gaussian(2, covariance_type="full"),
    "spherical": lambda: H([dist.Normal(covariance_type="sphere") for _ in range(2)]),
    "autoregressive": lambda: H.gaussian(2, order=2),
    "tied": tied,
    "frozen edges": lambda: H([dist.Normal(), dist.Normal()], [[0.9, 0.1], [0, 1]][::-1], frozen=True),
    "temporal mixture": lambda: G.gaussian(3),
    "mixture": lambda: G.gaussian(2, temporal=False),
    "two families": lambda: H([dist.Gamma(), dist.LogNormal(covariance_type="diag"), dist.StudentT(4)]),
    "by feature": lambda: H(
        [dist.IndependentComponents([dist.Poisson(), dist.Categorical()]) for _ in range(2)]
    ),
    "symbol histories": lambda: H([CategoricalHistory(2) for _ in range(2)]),
    "symbol chains": lambda: H.discrete(2, 6),
}


@pytest.mark.parametrize("kind", MODELS)
def test_each_member_takes_its_own_step(kind):
    rng = np.random.default_rng(0)
    frames = rng.gamma(3, size=(90, 1 if kind == "symbol chains" else 2))
    frames = frames.round().clip(0, 5) if "symbol" in kind or kind == "by feature" else frames
    frames[7] = np.nan
    source, given = InMemory(batch := as_batch([frames[:40], frames[40:]])), MODELS[kind]()._read().parameters
    population = given.started(source, rng).explorer(given, batch, rng).restarts(16).only(np.arange(16)[::-2])
    assert isinstance(population, SideBySide)
    before, scores = [population.record(k) for k in range(8)], population.step()
    assert len(set(scores)) > 4
    for k, record in enumerate(before):
        statistics = source.expectation(record)
        assert_allclose(scores[k], statistics["log_likelihood"], rtol=1e-11)
        assert_allclose(
            population.record(k).score(batch), record.maximize(statistics)[0].score(batch), rtol=1e-8
        )
