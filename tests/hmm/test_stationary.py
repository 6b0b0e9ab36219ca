"""Chains that start from their own stationary distribution."""

import numpy as np
from numpy.testing import assert_allclose

from thmm_ext.models.hmm.stationary import stationary
from thmm_ext.parameters.probabilities import log


def test_the_distribution_is_the_limit_of_the_powers():
    for n in (1, 2, 3, 7):
        edges = np.random.default_rng(n).dirichlet(np.ones(n), (2, 3, n))
        assert_allclose(stationary(np.log(edges)), np.linalg.matrix_power(edges, 256)[..., 0, :], rtol=1e-11)


def test_rare_moves_lose_no_precision():
    up, down = np.array([0.3, 1e-30, 0.2]), np.array([0.1, 3e-30, 1e-20])
    edges = np.diag(up, 1) + np.diag(down, -1)
    balanced = np.cumprod([1, *(up / down)])
    found = stationary(log(edges + np.diag(1 - edges.sum(axis=1))))
    assert_allclose(found, balanced / balanced.sum(), rtol=1e-13)


def test_a_state_that_is_left_for_good_has_no_share():
    edges = np.array([[0.5, 0, 0.5, 0], [0, 0.9, 0.1, 0], [0, 0, 0.8, 0.2], [0, 0, 0.6, 0.4]])
    assert_allclose(stationary(log(edges)), [0, 0, 0.75, 0.25], rtol=1e-13)
