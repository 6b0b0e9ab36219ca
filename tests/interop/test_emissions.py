import copy
import math
import pickle

import numpy as np
import pytest
import torch
from pomegranate import distributions as dist
from pomegranate.distributions._distribution import Distribution
from pomegranate.markov_chain import MarkovChain
from sklearn.base import clone

import thmm_ext as te
from tests.hmm.builders import autoregressive, mixture, normal, random_model, rows, side_by_side
from tests.hmm.oracle import enumerate_paths, flatten
from tests.interop.emissions import STYLES, Bare, Drift, drifting
from thmm_ext.emissions.neural import NeuralNormal
from thmm_ext.testing import check_emission

pytestmark = pytest.mark.filterwarnings("error:.*could not be integrated")
X = drifting()


@pytest.mark.parametrize("model", [te.TemporalHMM, te.TemporalGMM])
@pytest.mark.parametrize("style", STYLES)
def test_an_emission_in_any_style_does_everything(style, model):
    fitted = model([style(), style()], max_iter=8, random_state=0).fit(X)
    assert sorted(float(torch.as_tensor(d.rho).detach()) for d in fitted.distributions) == pytest.approx(
        [-0.7, 0.9], abs=0.06
    )
    assert np.diff(fitted.history.objective).min() > -1e-6
    scores = fitted.log_probability(X).numpy()
    for twin in (pickle.loads(pickle.dumps(fitted)), copy.deepcopy(fitted), clone(fitted).fit(X)):
        assert twin.log_probability(X).numpy() == pytest.approx(scores, rel=1e-12)
    assert torch.equal(fitted.sample(2, 5, 0), fitted.sample(2, 5, 0))


def test_an_emission_scores_as_the_built_in_one_that_it_equals():
    rng = np.random.default_rng(0)
    first, edges, x = normal(rng), rows(rng, 2, 2), rng.normal(size=(5, 2))
    x[2] = np.nan
    built_in = [
        te.AutoregressiveNormal(1, [r * np.eye(2)], [0, 0], [1, 1], initial=first) for r in (0.5, -0.25)
    ]
    expected = enumerate_paths(flatten(te.TemporalHMM(built_in, edges, [0.5, 0.5])), x).score
    ours = te.TemporalHMM([Drift(r, initial=first) for r in (0.5, -0.25)], edges)
    assert ours.log_probability([x]).item() == pytest.approx(expected, rel=1e-12)
    frames = torch.tensor(rng.normal(size=(1, 4, 2)), requires_grad=True)
    assert torch.autograd.gradcheck(ours.log_probability, frames)


def broken(**methods):
    return type("Broken", (Drift,), methods)


NAN = broken(log_probability=lambda self, X, past: X[:, 0] * math.nan)
WIDE = broken(log_probability=lambda self, X, past: X)


@pytest.mark.parametrize(("model", "part"), [(te.TemporalHMM, "state"), (te.TemporalGMM, "component")])
@pytest.mark.parametrize(
    ("kind", "message"), [(NAN, "the log density nan"), (WIDE, "log densities of shape")]
)
def test_a_bad_density_is_named_with_its_state(kind, message, model, part):
    with pytest.raises(ValueError, match=rf"{part} 1 \(Broken\) returned {message}"):
        model([Drift(), kind()]).fit(X)


rng = np.random.default_rng(1)
SOUND = {
    "diag": normal(rng),
    "full": normal(rng, "full"),
    "wide": dist.Normal(rng.normal(1e4, 1, 13), rng.uniform(1e-2, 1e2, 13), covariance_type="diag"),
    "autoregressive": autoregressive(rng, 2, "full"),
    "symbols": random_model("discrete", rng).distributions[0],
    "history": te.from_pomegranate(MarkovChain(k=2).fit(rng.integers(0, 2, (40, 6, 2)))).distributions[0],
    "categorical": dist.Categorical(rows(rng, 2, 4)),
    "bernoulli": dist.Bernoulli([0.2, 0.7]),
    "poisson": dist.Poisson([0.5, 40.0]),
    "exponential": dist.Exponential([0.1, 30.0]),
    "gamma": dist.Gamma([0.3, 5.0], [2.0, 0.1]),
    "student": dist.StudentT(1, [0.0, 5.0], [1.0, 9.0]),
    "uniform": dist.Uniform([-3.0, 2.0], [5.0, 2.5]),
    "mixture": mixture(rng),
    "side by side": side_by_side(rng),
}


@pytest.mark.parametrize("name", SOUND)
def test_our_emissions_and_stock_ones_conform(name):
    before = pickle.dumps([p.tolist() for p in SOUND[name].parameters()])
    check_emission(SOUND[name])
    assert pickle.dumps([p.tolist() for p in SOUND[name].parameters()]) == before


@pytest.mark.parametrize("style", [*STYLES, te.AutoregressiveNormal])
def test_an_unfitted_emission_conforms_on_data(style):
    check_emission(style(), X[:5])


class Angle(torch.nn.Module):
    def forward(self, X):
        return torch.distributions.VonMises(torch.tensor(1.0), 2.0).log_prob(X).sum(dim=1)


def test_a_module_on_a_bounded_support_is_no_false_alarm():
    check_emission(Angle(), np.random.default_rng(0).vonmises(1, 2, (500, 2)))


def doubled(self):
    Drift.from_summaries(self)
    self.variance = 1.5 * self.variance


def unforgetting(self):
    self.rho, self.variance = self.estimates()


FAULTS = {
    "does not normalise": broken(
        log_probability=lambda self, X, past: Drift.log_probability(self, X, past) + 0.1
    ),
    "not normalise": broken(
        log_probability=lambda self, X, past: Drift.log_probability(self, X, past) + self.variance.log()
    ),
    "sample_weight": broken(
        summarize=lambda self, X, past, sample_weight: Drift.summarize(self, X, past, X[:, 0] ** 0)
    ),
    "across batches": broken(
        summarize=lambda self, X, past, sample_weight: self.sums.copy_(self.moments(X, past, sample_weight))
    ),
    "lowers the likelihood": broken(from_summaries=doubled),
    "does not forget": broken(from_summaries=unforgetting),
    "another distribution": broken(
        sample=lambda self, past, generator: 1.5 * Drift.sample(self, past, generator)
    ),
    "nan": NAN,
    "shape": WIDE,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_caught(fault):
    with pytest.raises(AssertionError, match=fault):
        check_emission(FAULTS[fault](), X[:5])


def test_a_lognormal_is_a_density_of_x():
    check_emission(dist.LogNormal([1.0], [1.0], covariance_type="diag"))


def test_an_emission_without_parameters_needs_data():
    with pytest.raises(ValueError, match="Pass some sequences"):
        check_emission(Bare())


class Laplace(Distribution):
    """A plain distribution that never says that it is initialised."""

    def __init__(self):
        super().__init__(inertia=0.0, frozen=False, check_data=True)
        self.weight = self.size = 0.0

    def log_probability(self, X):
        return torch.distributions.Laplace(0.0, self.scale).log_prob(X).sum(dim=1)

    def summarize(self, X, sample_weight):
        self.weight, self.size = self.weight + sample_weight.sum(), self.size + sample_weight @ X.abs()

    def from_summaries(self):
        self.scale, self.weight, self.size = self.size / self.weight, 0.0, 0.0


def test_a_plain_distribution_of_ones_own():
    check_emission(Laplace(), X)
    (state,) = te.TemporalHMM([Laplace()]).fit(X).distributions
    assert state.scale.numpy() == pytest.approx(X.abs().mean(dim=(0, 1)).numpy())


def test_an_update_by_stochastic_gradients_is_no_false_alarm():
    check_emission(NeuralNormal(width=4, steps=5), X[:5])
