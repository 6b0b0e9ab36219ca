import pickle

import numpy as np
import pandas as pd
import pytest
from pomegranate.distributions import Normal
from pytest import approx
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier

import thmm_ext as te
from tests.classify.examples import QUICK, G, corpus
from thmm_ext.classify.ensemble.rules import RULES


def halves(n, seed):
    """Each of two features holds evidence of its own."""
    rng, y = np.random.default_rng(seed), np.arange(n) % 3
    return rng.normal(0.6 * y[:, None, None], 1, (n, 6, 2)), y


def column(X, i):
    return np.asarray(X)[:, :, i : i + 1]


def means(X):
    return np.array([x.mean(axis=0) for x in X])


def on(i, *steps):
    return make_pipeline(FunctionTransformer(column, kw_args={"i": i}), *steps)


def members():
    first = on(0, te.SequenceClassifier(Normal()))
    return {"first": first, "second": on(1, FunctionTransformer(means), LogisticRegression())}


@pytest.mark.parametrize("rule", RULES)
def test_combining_helps_and_a_weak_model_does_no_harm(rule):
    weak = {
        "tree": on(0, FunctionTransformer(means), DecisionTreeClassifier()),
        "dice": DummyClassifier(strategy="stratified", random_state=0),
    }
    dev = halves(600, 1)
    two = te.CombinedClassifier(members(), rule).fit(*halves(150, 0), dev=dev)
    four = te.CombinedClassifier(members() | weak, rule).fit(*halves(150, 0), dev=dev)
    assert four.dev_error_ == approx(1 - four.score(*dev))
    assert four.dev_error_ <= two.dev_error_ < min(two.dev_errors_.values())
    new = halves(2000, 2)
    assert four.score(*new) > max(model.score(*new) for model in two.models_.values()) + 0.02


@pytest.mark.parametrize(
    ("rule", "weights"), [("sum", [0.2, 0.8]), ("product", [1, 0]), ("dempster-shafer", [0, 2])]
)
def test_given_weights_are_those_of_combine(rule, weights):
    X, y = halves(60, 0)
    alone = [model.fit(X, y).predict_proba(X) for model in members().values()]
    combined = te.CombinedClassifier(members(), rule, weights=weights).fit(X, y)
    assert combined.predict_proba(X) == approx(te.combine(alone, rule, weights))


def test_a_split_is_followed_by_training_on_everything():
    X, y = corpus(30, ["a", 2, (3, 4)])
    models = {
        "gmm": G.gaussian(2, **QUICK),
        "linear": make_pipeline(FunctionTransformer(means), LogisticRegression()),
    }
    combined = te.CombinedClassifier(models).fit(X, y)
    assert pickle.loads(pickle.dumps(combined)).predict(X).tolist() == y
    alone = te.CombinedClassifier({"gmm": models["gmm"]}).fit(X, y).models_["gmm"]
    assert alone.log_likelihoods(X) == approx(
        te.SequenceClassifier(models["gmm"]).fit(X, y).log_likelihoods(X)
    )
    assert te.CombinedClassifier(models).fit(X[:3], y[:3]).score(X, y) > 0.8


def test_grid_search_frozen_members_weights_and_columns():
    X, y = corpus(18)
    search = GridSearchCV(
        te.CombinedClassifier({"gmm": G.gaussian(5, **QUICK)}), {"gmm__n_components": [1]}, cv=2
    )
    assert search.fit(X, y).best_estimator_.models_["gmm"].models_[0].k == 1
    tables = [pd.DataFrame(x, columns=["u", "v"]) for x in X]
    fitted = te.SequenceClassifier(Normal()).fit(tables, y)
    combined = te.CombinedClassifier([FrozenEstimator(fitted)]).fit(tables, y, dev=(tables, y))
    assert combined.models_["model0"].estimator is fitted
    assert list(combined.predict([table[["v", "u"]] for table in tables])) == y
    assert list(te.CombinedClassifier([Normal()]).fit(X, y, [1, 2, 0] * 6).classes_) == ["a", "b"]


def test_errors_name_the_model_and_the_callers_sequence():
    X = [np.array([[i % 2], [1]]) for i in range(20)]
    X[16] = np.array([[5], [0]])
    with pytest.raises(ValueError, match=r"model 'hmm'.*sequence 16, frame 0"):
        te.CombinedClassifier({"hmm": te.TemporalHMM.discrete(1, 2)}).fit(X, [0, 1] * 10)
    with pytest.raises(ValueError, match="dev: sequence 0 has the label 7"):
        te.CombinedClassifier([Normal()]).fit(X, [0, 1] * 10, dev=(X[:1], [7]))
    with pytest.raises(ValueError, match="no sequence model"):
        te.CombinedClassifier(["gmm"]).fit(X, [0, 1] * 10)
