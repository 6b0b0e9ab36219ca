"""Subclasses of models with arguments of their own, and subclasses of chains with methods of their own."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pomegranate.distributions import Normal
from sklearn.base import clone

import thmm_ext as te
from thmm_ext.emissions.families.symbols.history import CategoricalHistory

X = np.random.default_rng(0).normal(size=(6, 30, 1))


class Sized(te.TemporalHMM):
    def __init__(self, size=2, **options):
        super().__init__([Normal() for _ in range(size)], **options)
        self.size = size


class Tagged(te.TemporalHMM):
    def __init__(self, *given, tag="a", **options):
        super().__init__(*given, **options)
        self.tag = tag


def test_copies_keep_the_arguments_of_a_subclass():
    model = Sized(3, max_iter=2)
    classifier = clone(te.SequenceClassifier(model, calibration=None)).fit(X, [0, 1] * 3)
    assert classifier.get_params()["model__size"] == 3
    for twin in (clone(model), *classifier.models_, clone(model).set_params(smoothing=2.0)):
        assert type(twin) is Sized and twin.get_params()["size"] == twin.k == 3


def test_a_new_argument_of_a_subclass_goes_through_its_constructor():
    model = Sized(3, max_iter=2, smoothing=2.0).fit(X).set_params(size=4, tol=0.5).fit(X)
    assert (model.size, model.k, model.max_iter, model.smoothing, model.tol) == (4, 4, 2, 2.0, 0.5)
    for model in (Tagged([Normal(), Normal()], starts=[1, 0]), Tagged.gaussian(2, starts=[1, 0])):
        model.set_params(tag="b").fit(X)
        assert (model.tag, model.k, model.starts.exp().tolist()) == ("b", 2, [1, 0])


@pytest.mark.parametrize("method", ["log_probability", "summarize", "from_summaries", "sample"])
@pytest.mark.parametrize(
    ("base", "options"), [(te.TemporalCategorical, {}), (CategoricalHistory, {"order": 2})]
)
def test_a_chain_that_overrides_a_method_trains_as_its_base_class_does(base, options, method):
    calls = []

    def own(self, *given, **named):
        calls.append(any(tensor.isnan().any() for tensor in given[:2] if hasattr(tensor, "isnan")))
        return getattr(base, method)(self, *given, **named)

    symbols = np.random.default_rng(0).choice([0, 1, 2, np.nan], (8, 20, 1), p=[0.6, 0.25, 0.1, 0.05])
    symbols[:, 0] = 2
    expected, found = (
        te.TemporalHMM([cls(**options), cls(**options)], smoothing=3, max_iter=3, random_state=0).fit(symbols)
        for cls in (base, type("Mine", (base,), {method: own}))
    )
    assert_allclose(found.history.objective, expected.history.objective)
    assert_allclose(found.log_probability(symbols), expected.log_probability(symbols))
    assert set(found.sample(3, 10, 0).ravel().tolist()) <= {0, 1, 2} and calls and not any(calls)
