import copy
import pickle

import numpy as np
import pytest
import torch
from pomegranate import distributions as dist
from pomegranate.markov_chain import MarkovChain
from torch.autograd import gradcheck
from torch.nn.utils.parametrize import register_parametrization

import thmm_ext as te
from tests.hmm.builders import KINDS, covariance, normal, random_data, random_model, rows
from tests.hmm.oracle import enumerate_paths, flatten

SYMBOLS = ("categorical", "discrete", "counts")


def check(model, sequences, frames=True, **given):
    """gradcheck moves each tensor in place, and the model sees that."""
    with torch.no_grad():
        expected = model.log_probability(sequences, **given)
    X = [torch.tensor(x, requires_grad=frames) for x in sequences]
    inputs = [p for p in model.requires_grad_().parameters() if p.dtype == torch.float64]
    for part in model.modules():
        for inner in part.distributions if isinstance(part, dist.IndependentComponents) else ():
            inputs += inner.requires_grad_().parameters()
    torch.manual_seed(0)
    scores = model.log_probability(X, **given)
    assert scores.requires_grad and scores.numpy() == pytest.approx(expected.numpy(), rel=1e-9)
    # The step is below the asymmetry that a covariance is allowed.
    assert gradcheck(
        lambda *_: model.log_probability(X, **given), (*inputs, *X), eps=1e-7, atol=1e-6, fast_mode=True
    )


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_gradcheck_on_every_kind_of_model(kind, hard):
    rng = np.random.default_rng(1)
    model = random_model(kind, rng, zeros=hard, ends=hard)
    check(model, random_data(kind, rng, [5, 1, 4], gaps=hard), frames=kind not in SYMBOLS)


@pytest.mark.parametrize("kind", ["diag", "shared", "temporal-gmm"])
def test_gradcheck_with_priors(kind):
    rng = np.random.default_rng(2)
    model = random_model(kind, rng)
    check(model, random_data(kind, rng, [4, 3]), priors=[rows(rng, t, model.k, zeros=True) for t in (4, 3)])


@pytest.mark.parametrize(
    "model",
    [
        te.TemporalHMM.gaussian(3, 2, topology="left-right"),
        te.TemporalHMM.gaussian(2, 2, temporal=False),
        te.TemporalHMM.gaussian(2, max_duration=3),
        te.TemporalHMM.gaussian(3, 2, topology="left-right", max_duration=2),
        te.TemporalGMM.gaussian(2, temporal=False),
        te.TemporalGMM([dist.LogNormal(), dist.LogNormal(covariance_type="diag")]),
    ],
    ids=repr,
)
def test_gradcheck_on_trained_models(model):
    rng = np.random.default_rng(3)
    model.set_params(max_iter=2, random_state=0).fit(np.exp(rng.normal(size=(6, 20, 2)) / 3))
    check(model, [np.exp(rng.normal(size=(length, 2)) / 3) for length in (6, 2, 4)])


def test_gradcheck_on_a_chain_of_second_order():
    symbols = np.random.default_rng(0).integers(0, 2, (30, 6, 2))
    check(te.from_pomegranate(MarkovChain(k=2).fit(symbols)), list(symbols[:2].astype(float)), frames=False)


@pytest.mark.parametrize("gaps", [False, True])
def test_gradcheck_on_a_linear_dynamic_model(gaps):
    rng = np.random.default_rng(4)
    F, H, (b, d, m) = *rng.normal(0, 0.5, (2, 2, 2)), rng.normal(size=(3, 2))
    Q, R, P = (covariance(rng, "full") for _ in range(3))
    check(te.LinearDynamicModel(2, F, H, Q, R, b, d, m, P), random_data("diag", rng, [6, 1, 4], gaps))


def test_the_gradients_of_the_logs_are_expected_counts():
    rng = np.random.default_rng(5)
    model, (x,) = random_model("diag", rng, ends=True), random_data("diag", rng, [5])
    exact, logs = enumerate_paths(flatten(model), x), flatten(model).densities(x)
    model.edges.requires_grad_()
    emissions = torch.tensor(logs[None], requires_grad=True)
    (score := model.log_probability(emissions=emissions)).backward()
    assert score.item() == pytest.approx(exact.score)
    assert model.edges.grad.numpy() == pytest.approx(exact.transitions)
    assert emissions.grad[0].numpy() == pytest.approx(exact.occupancy)


def test_an_impossible_sequence_leaves_the_other_gradients_finite():
    model = te.TemporalHMM([dist.Categorical([[0.5, 0.5, 0]]), dist.Categorical([[0.25, 0.75, 0]])])
    scores = model.requires_grad_().log_probability(np.array([[0, 2, 1], [0, 1, 1]])[:, :, None])
    scores.sum().backward()
    assert scores[0] == -np.inf
    assert model.edges.grad.sum().item() == pytest.approx(2)
    assert model.distributions[0].probs.grad.isfinite().all()


class Bump(torch.nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.mean = torch.nn.Parameter(torch.tensor([mean]))

    def forward(self, X):
        return torch.distributions.Normal(self.mean, 1.0).log_prob(X).sum(dim=1)


def test_an_optimiser_learns_modules_and_transitions():
    means = [dist.Normal([m], [1.0], covariance_type="diag") for m in (0.0, 4.0)]
    X = te.TemporalHMM(means, [[0.9, 0.1], [0.3, 0.7]]).sample(20, 100, random_state=0)
    model = te.TemporalHMM([Bump(1.0), Bump(2.0)], edges=np.full((2, 2), 0.5))
    register_parametrization(model, "edges", torch.nn.LogSoftmax(dim=1))
    optimiser = torch.optim.Adam(
        [p for p in model.requires_grad_().parameters() if p is not model.starts], 0.1
    )
    for _ in range(100):
        optimiser.zero_grad()
        (-model.log_probability(X).mean()).backward()
        optimiser.step()
    assert [state.mean.item() for state in model.distributions] == pytest.approx([0, 4], abs=0.15)
    assert model.edges.exp().diagonal().tolist() == pytest.approx([0.9, 0.7], abs=0.05)


@pytest.mark.parametrize("kind", ["per-state", "discrete", "gmm-hmm", "counts"])
def test_a_model_stays_usable_after_a_step_that_leaves_its_rows_unnormalised(kind):
    rng = np.random.default_rng(6)
    model, X = random_model(kind, rng, max_iter=2).requires_grad_(), random_data(kind, rng, [30, 30])
    (-model.log_probability(X).sum()).backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    assert model.edges.exp().sum() > 1.001 * model.k
    assert len(model.viterbi(X)) == 2 and np.isfinite(model.aic(X))
    assert copy.deepcopy(model.fit(X)).edges.exp().sum().item() == pytest.approx(model.k)


def test_scores_are_plain_unless_something_requires_a_gradient():
    rng = np.random.default_rng(7)
    model, X = te.TemporalGMM([normal(rng), normal(rng)]), rng.normal(size=(2, 5, 2))
    assert type(plain := model.log_probability(X)) is torch.Tensor and not plain.requires_grad
    model.distributions[1].means.requires_grad_()
    assert (scores := model.log_probability(X)).requires_grad
    assert np.asarray(scores) == pytest.approx(pickle.loads(pickle.dumps(scores)).numpy())
    with torch.no_grad():
        assert torch.equal(model.log_probability(X), plain)


def test_gradcheck_on_the_score_of_the_chain_alone():
    rng = np.random.default_rng(8)
    check(random_model("temporal-gmm", rng, scoring="chain"), random_data("diag", rng, [6, 1]), frames=False)
