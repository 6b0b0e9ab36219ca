import numpy as np
import pytest
import torch
from pomegranate.bayes_classifier import BayesClassifier
from pomegranate.distributions import Normal
from pomegranate.gmm import GeneralMixtureModel
from pomegranate.hmm import DenseHMM, SparseHMM
from sklearn.metrics import adjusted_rand_score

import thmm_ext as te
from tests.hmm.builders import autoregressive, random_model


def two_kinds(n=24, symbols=False):
    """Ragged sequences whose frames are alike, and that differ only in how they move."""
    rng, X, y = np.random.default_rng(0), [], np.arange(n) % 2
    for label in y:
        x = rng.normal(size=(rng.integers(40, 70), 2))
        for t in range(1, len(x)):
            x[t] = (0.8 if label else -0.8) * x[t - 1] + 0.6 * x[t]
        X.append((x[:, :1] > 0).astype(int) if symbols else x)
    return X, y


MODELS = {
    "ldm": lambda: te.LinearDynamicModel(2, max_iter=10, random_state=0),
    "hmm": lambda: te.TemporalHMM.gaussian(2, 2, max_iter=10, random_state=0),
    "symbols": lambda: te.TemporalHMM.discrete(1, 2, max_iter=10, random_state=0),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_mixture_clusters_ragged_sequences(kind):
    X, y = two_kinds(symbols=kind == "symbols")
    rows, mixture = te.pad_rows(X), te.seeded_mixture([MODELS[kind]()] * 2, X, random_state=0, max_iter=4)
    before = mixture.log_probability(rows).sum()
    assert adjusted_rand_score(y, mixture.fit(rows).predict(rows)) == 1
    assert mixture.log_probability(rows).sum() > before - 1e-3
    assert mixture.predict(te.pad_rows(X[:3], 200)).tolist() == mixture.predict(rows)[:3].tolist()
    assert mixture.sample(2).shape == (2, rows.shape[1])


@pytest.mark.parametrize("kind", MODELS)
def test_a_bayes_classifier_trains_each_model_in_full(kind):
    X, y = two_kinds(symbols=kind == "symbols")
    rows = te.pad_rows(X)
    classifier = BayesClassifier([te.AsRows(MODELS[kind](), X[0].shape[1]) for _ in range(2)]).fit(rows, y)
    assert classifier.predict(rows).tolist() == y.tolist()
    expected = MODELS[kind]().fit(X[1::2]).log_probability(X).numpy()
    assert classifier.distributions[1].log_probability(rows).numpy() == pytest.approx(expected)


def test_a_fitted_model_takes_one_weighted_step_and_keeps_inner_gaps():
    (X, _), weights = two_kinds(4), torch.tensor([1.0, 2.0, 0.0, 0.5])
    X[0][3], X[1][-1, 0] = np.nan, np.nan
    direct, inside = (
        random_model("per-state", np.random.default_rng(0), ends=True, max_iter=1) for _ in "ab"
    )
    rows = te.pad_rows(X)
    scores = te.AsRows(inside, 2).fit(rows, weights[:, None].expand_as(rows)).log_probability(rows)
    assert scores.numpy() == pytest.approx(direct.fit(X, weights).log_probability(X).numpy(), rel=1e-12)


def test_an_unseeded_mixture_fits_whole_rows_and_says_what_padded_ones_need():
    def mixture():
        return GeneralMixtureModel([te.AsRows(MODELS["ldm"](), 2) for _ in "ab"], max_iter=2, random_state=0)

    X, y = two_kinds()
    rows = te.pad_rows([x[:40] + 9 * label for x, label in zip(X, y, strict=True)]).float()
    assert adjusted_rand_score(y, mixture().fit(rows).predict(rows)) == 1
    with pytest.raises(ValueError, match="seeded_mixture"):
        mixture().fit(te.pad_rows(X).float())


def sparse(parts):
    return SparseHMM(parts, [[a, b, 0.4] for a in parts for b in parts], [0.5, 0.5], [0.2, 0.2])


rng = np.random.default_rng(0)
MISPLACED = {
    "new gmm": lambda: te.TemporalGMM.gaussian(2),
    "new hmm": lambda: te.TemporalHMM.gaussian(2),
    "new ldm": lambda: te.LinearDynamicModel(1),
    "new emission": te.AutoregressiveNormal,
    "gmm": lambda: random_model("temporal-gmm", rng),
    "hmm": lambda: random_model("diag", rng),
    "ldm": lambda: te.LinearDynamicModel(1, max_iter=1).fit(rng.normal(size=(2, 9, 2))),
    "emission": lambda: autoregressive(rng),
    "new rows": lambda: te.AsRows(te.TemporalGMM.gaussian(2), 2),
    "rows": lambda: te.AsRows(random_model("diag", rng), 2),
}


@pytest.mark.parametrize("container", [DenseHMM, sparse, GeneralMixtureModel, BayesClassifier])
@pytest.mark.parametrize("kind", MISPLACED)
def test_a_model_where_it_cannot_work_says_what_to_use(kind, container):
    X = torch.randn(4, 10, 2, generator=torch.Generator().manual_seed(0))
    X = X.reshape(-1, 2) if container in (GeneralMixtureModel, BayesClassifier) else X
    labels = [torch.arange(len(X)) % 2] if container is BayesClassifier else []
    with pytest.raises(ValueError, match="TemporalHMM"):
        container([MISPLACED[kind](), MISPLACED[kind]()]).fit(X, *labels)
    if not kind.startswith("new"):
        with pytest.raises(ValueError, match="TemporalHMM"):
            container([MISPLACED[kind](), MISPLACED[kind]()]).log_probability(X)


def test_bad_rows_are_named():
    wrapped = te.AsRows(te.TemporalGMM([Normal([0.0, 0], [1.0, 1], "diag")]), 2)
    with pytest.raises(ValueError, match="pad_rows"):
        wrapped.log_probability(np.zeros((3, 5)))
    with pytest.raises(ValueError, match="row 1 is all padding"):
        wrapped.log_probability(np.array([[0.0] * 4, [np.nan] * 4]))
    with pytest.raises(ValueError, match="sequence 1 has 5 frames"):
        te.pad_rows([np.zeros((2, 1)), np.zeros((5, 1))], 4)
