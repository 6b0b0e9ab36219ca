"""`n_parameters` against counts by hand."""

import numpy as np
import pytest
from pomegranate import distributions as dist
from pomegranate.gmm import GeneralMixtureModel

import thmm_ext as te
from tests.interop.emissions import Bare, Drift

X = np.random.default_rng(0).uniform(0.1, 3, (4, 30, 3))
QUICK = {"max_iter": 2, "n_init": 1, "random_state": 0}


class OwnNormal(dist.Normal):
    def log_probability(self, X):
        return super().log_probability(X)


@pytest.mark.parametrize(
    ("build", "x", "count"),
    [
        (dist.Normal, X, 3 + 6),
        (OwnNormal, X, 3 + 6),
        (lambda: dist.Normal(covariance_type="diag"), X, 3 + 3),
        (lambda: dist.Normal(covariance_type="sphere"), X, 3 + 1),
        (dist.LogNormal, X, 3 + 6),
        (lambda: dist.HalfNormal(covariance_type="diag"), X, 3),
        (lambda: dist.StudentT(4, covariance_type="diag"), X, 3 + 3),
        (dist.Gamma, X, 6),
        (dist.Exponential, X, 3),
        (dist.Uniform, X, 6),
        (dist.Poisson, X // 1, 3),
        (dist.Bernoulli, 1.0 * (X > 1), 3),
        (dist.Categorical, X // 1, 3 * 2),
        (dist.JointCategorical, X // 1, 27 - 1),
        (te.TemporalCategorical, X[..., :1] // 1, 2 + 3 * 2),
        (lambda: te.AutoregressiveNormal(2, covariance_type="diag"), X, 18 + 3 + 3 + 6),
        (lambda: GeneralMixtureModel([dist.Gamma(), dist.Exponential()]), X, 1 + 6 + 3),
        (lambda: dist.IndependentComponents([dist.Normal(), dist.Gamma(), dist.Exponential()]), X, 2 + 2 + 1),
    ],
)
def test_each_family(build, x, count):
    assert te.TemporalHMM([build(), build()], **QUICK).fit(x).n_parameters == 1 + 2 + 2 * count


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"starts": "stationary"}, 6 + 18),
        ({"topology": "left-right"}, 3 + 18),
        ({"edges": [[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]]}, 2 + 3 + 18),
        ({"max_duration": 4}, 2 + 3 + 12 + 18),
        ({"n_components": 2, "temporal": False}, 2 + 6 + 3 * (1 + 12)),
        ({"n_components": 2}, 2 + 6 + 3 * (1 + 2 + 12)),
        ({"n_components": 2, "shared": True}, 2 + 6 + 3 * (1 + 2) + 12),
    ],
)
def test_each_kind_of_chain(options, count):
    assert te.TemporalHMM.gaussian(3, **options, **QUICK).fit(X).n_parameters == count


def test_a_zero_that_was_learned_still_counts():
    model = te.TemporalHMM.discrete(1, 3, smoothing=0, **QUICK).fit(np.array([0, 1, 2, 0, 1, 2, 0]))
    assert (model.distributions[0].edges == -np.inf).any() and model.n_parameters == 2 + 3 * 2


@pytest.mark.parametrize("emission", [Drift, Bare])
def test_plain_numbers_are_asked_for(emission):
    model = te.TemporalHMM([emission()], **QUICK).fit(X)
    with pytest.raises(ValueError, match=r"\(rho, variance\).*n_parameters"):
        model.bic(X)
    model.distributions[0].n_parameters = 2
    assert model.n_parameters == 2 + 6
    assert model.freeze().n_parameters == 0
