import pickle

import numpy as np
import pytest
import torch
from pomegranate.bayes_classifier import BayesClassifier
from pomegranate.distributions import HalfNormal, IndependentComponents, LogNormal, Normal, Poisson
from pomegranate.gmm import GeneralMixtureModel
from pomegranate.hmm import DenseHMM, SparseHMM
from pomegranate.markov_chain import MarkovChain
from sklearn.base import clone

import thmm_ext as te
from tests.hmm.builders import random_data, random_model

rng = np.random.default_rng(0)
X = torch.tensor(rng.normal(size=(8, 12, 2)) + 3 * (rng.random((8, 12, 1)) < 0.4), dtype=torch.float32)


def normals():
    return [Normal([m, m], [1.0, 2.0], covariance_type="diag") for m in (0.0, 3.0)]


def by_edges(kind):
    model, (a, b) = kind(), normals()
    model.add_distributions([a, b])
    for edge in [(model.start, a, 1.0), (a, a, 0.7), (a, b, 0.3), (b, b, 0.8), (b, model.end, 0.2)]:
        model.add_edge(*edge)
    return model


def sparse():
    a, b = normals()
    return SparseHMM([a, b], [[a, a, 0.6], [a, b, 0.3], [b, b, 0.9]], [0.5, 0.5], [0.1, 0.1], max_iter=2)


HMMS = {
    "fitted": lambda: DenseHMM([Normal(), Normal()], max_iter=3, random_state=0).fit(X),
    "phantom ends": lambda: DenseHMM(normals(), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5]),
    "inertia": lambda: DenseHMM(normals(), [[0.9, 0.1], [0.2, 0.8]], inertia=0.5, max_iter=2).fit(X),
    "mixtures": lambda: DenseHMM([GeneralMixtureModel(normals()), normals()[0]], max_iter=2).fit(X),
    "dense edges": lambda: by_edges(DenseHMM),
    "sparse edges": lambda: by_edges(SparseHMM),
    "sparse": lambda: sparse().fit(X),
}


@pytest.mark.parametrize("kind", HMMS)
def test_an_hmm_keeps_its_likelihood_and_trains_on(kind):
    theirs = HMMS[kind]()
    ours, expected = te.from_pomegranate(theirs, max_iter=4), theirs.log_probability(X)
    assert ours.log_probability(X).numpy() == pytest.approx(expected.numpy(), rel=1e-5)
    assert torch.equal(clone(ours).log_probability(X), ours.log_probability(X))
    assert np.diff(ours.fit(X).history.objective).min() > -1e-6
    assert torch.equal(theirs.log_probability(X), expected)
    assert next(theirs.distributions[1].parameters()).dtype == torch.float32


@pytest.mark.parametrize("make", [lambda: GeneralMixtureModel(normals(), max_iter=3), Normal])
def test_a_model_of_frames_scores_their_sum(make):
    theirs = make().fit(X.reshape(-1, 2))
    expected = theirs.log_probability(X.reshape(-1, 2)).reshape(8, 12).sum(dim=1)
    ours = te.from_pomegranate(theirs)
    assert ours.log_probability(X).numpy() == pytest.approx(expected.numpy(), rel=1e-5)
    back = te.to_pomegranate(ours).log_probability(X.reshape(-1, 2)).reshape(8, 12).sum(dim=1)
    assert back.numpy() == pytest.approx(expected.numpy(), rel=1e-5)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("sizes", [[3], [2, 3]])
def test_a_markov_chain_of_any_order(order, sizes):
    symbols = torch.tensor(np.random.default_rng(order).integers(0, sizes, (30, 7, len(sizes))))
    theirs = MarkovChain(k=order).fit(symbols)
    expected = pytest.approx(theirs.log_probability(symbols).numpy(), rel=1e-5)
    ours = pickle.loads(pickle.dumps(te.from_pomegranate(theirs)))
    assert ours.log_probability(symbols).numpy() == expected
    assert (
        te.from_pomegranate(MarkovChain(k=order), smoothing=0).fit(symbols).log_probability(symbols)
        == expected
    )
    assert clone(ours).fit(symbols).log_probability(ours.sample(20, 9, 0)).isfinite().all()


@pytest.mark.parametrize(
    "make",
    [lambda: DenseHMM([Normal(), Normal()]), lambda: GeneralMixtureModel([Normal(), Normal()]), Normal],
)
def test_an_unfitted_model_converts_and_fits(make):
    theirs = make()
    assert clone(te.from_pomegranate(theirs)).fit(X).log_probability(X).isfinite().all()
    assert theirs.d is None


def test_ties_and_frozen_parameters_carry_over():
    tied, other = normals()
    other.means.frozen = True
    ours = te.from_pomegranate(DenseHMM([tied, other, tied], max_iter=2))
    for model in (clone(ours).fit(X), ours.fit(X)):
        assert model.distributions[0] is model.distributions[2]
        assert model.distributions[1].means.tolist() == [3, 3]


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("kind", ["diag", "full", "gmm-hmm", "categorical"])
def test_a_model_with_no_temporal_part_converts_back(kind, ends):
    ours, data = random_model(kind, rng, ends=ends), np.stack(random_data(kind, rng, [6, 6]))
    theirs = te.to_pomegranate(ours)
    scores = theirs.log_probability(data.astype(int) if kind == "categorical" else data)
    assert type(theirs) is DenseHMM
    assert scores.numpy() == pytest.approx(ours.log_probability(data).numpy(), rel=1e-9)


def test_a_trained_gmm_hmm_converts_back():
    ours = te.TemporalHMM.gaussian(2, 2, temporal=False, max_iter=3, random_state=0).fit(X)
    expected = ours.log_probability(X.double()).numpy()
    assert te.to_pomegranate(ours).log_probability(X.double()).numpy() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("per-state", "state 0 is a TemporalGMM"),
        ("mixed", "state 1 holds a Auto"),
        ("temporal-gmm", "temporal="),
    ],
)
def test_a_temporal_part_is_refused_by_name(kind, message):
    with pytest.raises(ValueError, match=message):
        te.to_pomegranate(random_model(kind, rng))


def test_other_models_are_refused_by_name():
    with pytest.raises(ValueError, match="BayesClassifier"):
        te.from_pomegranate(BayesClassifier([Poisson(), Poisson()]))
    with pytest.raises(ValueError, match="LinearDynamicModel"):
        te.to_pomegranate(te.LinearDynamicModel(2))


@pytest.mark.parametrize("kind", [LogNormal, HalfNormal])
@pytest.mark.parametrize(
    "wrap",
    [lambda a, b: a, lambda a, b: GeneralMixtureModel([a, b]), lambda a, b: IndependentComponents([a, b])],
)
def test_a_density_that_pomegranate_scores_otherwise_is_refused(kind, wrap):
    state = wrap(kind(covariance_type="diag"), kind(covariance_type="diag"))
    model = te.TemporalHMM([state], max_iter=1).fit(np.random.default_rng(0).gamma(2, 1, (2, 50, 2)))
    with pytest.raises(ValueError, match=f"state 0 holds a {kind.__name__}.*other scores"):
        te.to_pomegranate(model)
