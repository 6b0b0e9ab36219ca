"""Inputs reach the right frames through batches, Dask, files, classifiers and a user's emission."""

import dask
import dask.array
import dask.bag
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch.utils.data import DataLoader

import thmm_ext as te
from tests.covariates.test_regression import chain, data, known
from thmm_ext.testing import check_emission

QUICK = {"n_init": 1, "max_iter": 4, "tol": None, "random_state": 0}


def untrained(family="poisson", inputs=True, n=2, **options):
    return te.TemporalHMM([te.Regression(family, inputs) for _ in range(n)], **QUICK, **options)


def sequences(family="poisson"):
    x, U = data(family, 120)
    return x.reshape(6, 20, 1), U.reshape(6, 20, 2)


def table():
    x, U = data("normal", 60)
    return pd.DataFrame({"x": x, "u": U[:, 0], "v": U[:, 1]}, pd.date_range("2020", periods=60))


@pytest.mark.parametrize(
    "split",
    [
        lambda X, U: (DataLoader([{"X": x, "inputs": u} for x, u in zip(X, U, strict=True)], 4), None),
        lambda X, U: (dask.bag.from_sequence(X, npartitions=2), dask.bag.from_sequence(U, npartitions=2)),
        lambda X, U: (dask.array.from_array(X, (4, 20, 1)), dask.array.from_array(U, (1, 7, 1))),
        lambda X, U: (dask.array.from_array(X, (4, 20, 1)), list(U)),
    ],
)
def test_sources_give_the_model_of_the_same_data_in_memory(split):
    X, U = sequences()
    expected, (source, inputs) = untrained(transition_inputs=[1]).fit(X, inputs=U), split(X, U)
    with dask.config.set(scheduler="synchronous"):
        model = untrained(transition_inputs=[1]).fit(source, inputs=inputs)
        assert_allclose(model.log_probability(source, inputs=inputs), expected.log_probability(X, inputs=U))
        assert model.bic(source, inputs=inputs) == approx(expected.bic(X, inputs=U))


def test_a_bad_input_in_a_later_batch_is_named():
    X, U = sequences()
    U[4, 7, 1] = np.nan
    with pytest.raises(ValueError, match="sequence 4, frame 7: the input column 1 is NaN"):
        untrained().fit([X[:3], X[3:]], inputs=[U[:3], U[3:]])
    with pytest.raises(ValueError, match="sequence 3 has no inputs"):
        chain("poisson").score([{"X": X[:3], "inputs": U[:3]}, X[3:]])


@pytest.mark.parametrize("family", ["normal", "categorical", "gamma"])
def test_summaries_add_up_and_survive_a_file(family, tmp_path):
    (X, U), model = sequences(family), chain(family)
    model.summarize(X[:2], inputs=U[:2])
    te.save(model, tmp_path / "model")
    (model := te.load(tmp_path / "model")).summarize(X[2:], inputs=U[2:])
    model.from_summaries()
    expected = chain(family, max_iter=1, tol=None).fit(X, inputs=U)
    assert model.score(X, inputs=U) == approx(expected.score(X, inputs=U))


def test_a_saved_model_finds_its_columns_by_name(tmp_path):
    rows = table()
    model = untrained("normal").fit(rows.x, inputs=rows[["u", "v"]])
    te.save(model, tmp_path / "model")
    shuffled = rows[["v", "x", "u"]].assign(note="text")[::-1]
    expected = model.score(rows.x.to_numpy(), inputs=rows[["u", "v"]].to_numpy())
    assert te.load(tmp_path / "model").score(rows.x, inputs=shuffled) == expected
    assert clone(model).input_names is None
    assert clone(model.freeze()).score(rows.x, inputs=shuffled) == expected


def test_a_forecast_takes_the_rows_that_follow_in_a_table():
    rows, model = table(), te.TemporalHMM([known("normal", 0, inputs=["u", "v"])])
    means = model.forecast(rows.x[10:50], 3, inputs=rows).means
    pd.testing.assert_series_equal(means, (1 + 0.8 * rows.u - 0.5 * rows.v)[50:53], check_names=False)
    rows["id"] = np.arange(60) % 2
    grouped = model.forecast(rows[:50].groupby("id").x, 2, inputs=rows.groupby("id")).means
    assert_allclose(grouped, (1 + 0.8 * rows.u - 0.5 * rows.v).iloc[[50, 52, 51, 53]])
    with pytest.raises(ValueError, match="followed by those of its 3 steps"):
        model.forecast(rows.x, 3, inputs=rows)


def test_samples_follow_their_own_inputs():
    sharp = te.Regression(intercept=0, coefficients=1, covs=1e-20)
    lagging = te.AutoregressiveNormal(1, [[[0.0]]], [0.0], [1.0], initial=sharp)
    model, U = te.TemporalHMM([sharp, lagging], np.eye(2), [1, 0]), np.arange(6.0).reshape(2, 3, 1)
    assert_allclose(model.sample(2, inputs=U), U, atol=1e-8)
    assert_allclose(model.sample(2, inputs=U[1]), U[[1, 1]], atol=1e-8)
    assert_allclose(torch.cat(model.sample(2, inputs=[U[0, :2], U[1]]))[:, 0], [0, 1, 3, 4, 5], atol=1e-8)


@pytest.mark.parametrize("family", ["normal", "gamma"])
def test_gradients_reach_the_inputs(family):
    model, (x, U) = chain(family), data(family, 5)
    U = torch.tensor(U, requires_grad=True)
    assert torch.autograd.gradcheck(lambda U: model.log_probability(x, inputs=U), U)
    pieces = [x[:2], x[2:]]
    assert torch.autograd.gradcheck(lambda U: model.log_probability(pieces, inputs=[U[:2], U[2:]]), U)
    with pytest.raises(ValueError, match="Only emissions give a gradient"):
        chain(family, transition_inputs=True, **QUICK).fit(x, inputs=U).log_probability(x, inputs=U)


def test_choose_size_passes_inputs_on():
    X, U = sequences()
    choice = te.choose_size(lambda n: untrained(n=n), [1, 2], X, inputs=U)
    assert choice.criteria[2] == approx(untrained().fit(X, inputs=U).bic(X, inputs=U))


@pytest.mark.parametrize("family", ["normal", "poisson", "gamma"])
def test_adaptation_runs_from_the_background_to_the_data(family):
    (x, U), background = data(family, 100, states=1), te.TemporalHMM([known(family, 1)])
    scores = [
        background.adapt(x, inputs=U, relevance=r, iterations=25).score(x, inputs=U) for r in (1e12, 50, 1e-6)
    ]
    assert scores[0] == approx(background.score(x, inputs=U))
    assert (
        scores[0] < scores[1] < scores[2] == approx(background.fit(x, inputs=U).score(x, inputs=U), abs=1e-3)
    )


def classes(n, length, seed):
    """They differ only in the sign of a slope, so nothing but the inputs tells them apart."""
    rng, y = np.random.default_rng(seed), np.arange(n) % 2
    U = rng.standard_normal((n, length, 1))
    return U * (2 * y - 1)[:, None, None] + 0.5 * rng.standard_normal(U.shape), y, U


@pytest.mark.parametrize(("n", "length"), [(12, 120), (2, 400)])
def test_a_classifier_holds_out_inputs_with_their_frames(n, length):
    (X, y, U), (test, labels, V) = classes(n, length, 0), classes(10, 30, 1)
    classifier = te.SequenceClassifier(untrained("normal", n=1), adapt=True).fit(X, y, inputs=U)
    own = np.column_stack([model.log_probability(test, inputs=V) for model in classifier.models_])
    assert_allclose(classifier.log_likelihoods(test, inputs=V), own)
    assert classifier.predict_proba(test, inputs=V)[np.arange(10), labels].min() > 0.8
    assert classifier.equal_error_rate(test, labels, inputs=V) == 0
    assert classifier.fit_mmi(X, y, inputs=U).score(test, labels, inputs=V) == 1
    with pytest.raises(ValueError, match="has no inputs"):
        classifier.predict(test)


@pytest.mark.parametrize("foreign", [False, True])
def test_a_combination_gives_inputs_to_the_models_that_use_them(foreign):
    (X, y, U), (test, labels, V) = classes(20, 20, 0), classes(10, 20, 1)
    means = make_pipeline(FunctionTransformer(lambda X: X.mean(axis=1)), LogisticRegression())
    blind = means if foreign else te.TemporalHMM.gaussian(1, **QUICK)
    models = [blind, untrained("normal", n=1)]
    for options, dev in (({}, None), ({}, (test, labels, V)), ({"weights": [1, 1]}, None)):
        combined = te.CombinedClassifier(models, **options).fit(X, y, inputs=U, dev=dev)
        assert combined.score(test, labels, inputs=V) == 1
    with pytest.raises(ValueError, match="none of the models uses any"):
        te.CombinedClassifier([blind]).fit(X, y, inputs=U)


def test_what_cannot_take_inputs_refuses_them():
    for convert in (te.to_pomegranate, lambda model: te.to_pgmpy(model, 3)):
        with pytest.raises(ValueError, match=r"depends? on inputs"):
            convert(chain("normal"))
    X, y, U = classes(4, 20, 0)
    with pytest.raises(ValueError, match="takes no inputs"):
        te.NeuralClassifier(effort=0.01).fit(X, y).predict(X, inputs=U)


class Slope(te.ConditionalEmission):
    """x = the frame before, if order is 1, plus slope * input, plus standard noise."""

    def __init__(self, order):
        super().__init__(order, inputs=["v"])
        self.slope, self.sums = torch.nn.Parameter(torch.ones((), dtype=torch.float64), False), 0

    def law(self, past, inputs):
        return torch.distributions.Normal(past.sum(dim=1) + self.slope * inputs, 1.0)

    def log_probability(self, X, past, inputs):
        return self.law(past, inputs).log_prob(X)[:, 0]

    def cdf(self, X, past, inputs):
        return self.law(past, inputs).cdf(X)

    def summarize(self, X, past, inputs, sample_weight):
        self.sums += sample_weight @ (inputs * torch.hstack([X - past.sum(dim=1), inputs]))

    def from_summaries(self):
        self.slope.data, self.sums = self.sums[0] / self.sums[1], 0

    def sample(self, past, inputs, generator):
        return self.law(past, inputs).mean + torch.randn(len(past), 1, generator=generator)


@pytest.mark.parametrize("order", [0, 1])
def test_an_emission_of_ones_own_gets_its_columns(order, tmp_path):
    rows = table()
    check_emission(Slope(order), rows.x, inputs=rows)
    model = te.TemporalHMM([emission := Slope(order)], **QUICK).fit(rows.x, inputs=rows)
    x, v = (rows.x.diff()[1:] if order else rows.x), rows.v[order:]
    slope = x @ v / (v @ v)
    assert emission.slope.item() == approx(slope)
    assert_allclose(model.residuals(rows.x, inputs=rows)[order:], x - slope * v, atol=1e-7)
    if not order:
        assert model.score(rows.x, inputs=rows) == approx(stats.norm.logpdf(x, slope * v).sum())
        errors = model.summary(rows.x, inputs=rows).std_error
        assert errors["distributions[0].slope"] == approx((v @ v) ** -0.5, rel=1e-3)
    ahead = model.forecast(rows.x[:-1], inputs=rows).means.item()
    assert ahead == approx(order * rows.x.iloc[-2] + slope * v.iloc[-1], abs=0.05)
    te.save(model, tmp_path / "model")
    assert te.load(tmp_path / "model", [Slope]).score(rows.x, inputs=rows) == model.score(rows.x, inputs=rows)
