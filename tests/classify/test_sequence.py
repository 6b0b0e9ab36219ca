import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pomegranate.distributions import Categorical, IndependentComponents, Normal
from pomegranate.gmm import GeneralMixtureModel
from pomegranate.hmm import DenseHMM, SparseHMM
from pomegranate.markov_chain import MarkovChain
from pytest import approx
from scipy.special import softmax
from scipy.stats import norm
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

import thmm_ext as te
from tests.classify.examples import MODELS, QUICK, G, H, corpus
from thmm_ext.parameters.update import Update

Classifier = te.SequenceClassifier


def gaussian():
    return G.gaussian(1, temporal=False)


@pytest.mark.parametrize("priors", [None, "uniform", {"a": 1, "b": 2, "c": 5}, [0.5, 0, 0.5]])
def test_posteriors_are_bayes_rule_over_the_closed_form_fit(priors):
    (X, y), new = corpus(20, apart=0.3), corpus(6, apart=0.3, seed=1)[0]
    fitted = Classifier(gaussian(), priors=priors).fit(X, y)
    frames = [np.vstack([x for x, label in zip(X, y, strict=True) if label == k]) for k in "abc"]
    scores = np.array([[norm(f.mean(0), f.std(0)).logpdf(x).sum() for f in frames] for x in new])
    shares = {"None": [7, 7, 6], "unif": [1, 1, 1], "{'a'": [1, 2, 5], "[0.5": [1, 0, 1]}[str(priors)[:4]]
    joint = softmax(scores, axis=1) * shares
    assert fitted.log_likelihoods(new) == approx(scores)
    assert fitted.predict_proba(new) == approx(joint / joint.sum(axis=1, keepdims=True))
    assert list(fitted.predict(new)) == ["abc"[k] for k in joint.argmax(axis=1)]


STOCK = {
    "normal": Normal,
    "mixture": lambda: GeneralMixtureModel([Normal(), Normal()], max_iter=3, random_state=0),
    "dense": lambda: DenseHMM([Normal(), Normal()], max_iter=3, random_state=0),
    "sparse": lambda: SparseHMM(
        states := [Normal(), Normal()], [(a, b, 0.5) for a in states for b in states], max_iter=3
    ),
}


@pytest.mark.parametrize("make", [*MODELS.values(), *STOCK.values()], ids=[*MODELS, *STOCK])
def test_every_model_classifies_and_survives_pickling(make):
    new, truth = corpus(9, seed=1)
    fitted = clone(Classifier(make(), random_state=0)).fit(*corpus())
    assert fitted.score(new, truth) == 1
    assert np.array_equal(
        pickle.loads(pickle.dumps(fitted)).log_likelihoods(new), fitted.log_likelihoods(new)
    )


def test_a_stock_mixture_keeps_its_frames_independent():
    X, y = corpus()
    fitted = Classifier(STOCK["mixture"]()).fit(X, y)
    assert fitted.log_likelihoods([X[0][::-1]]) == approx(fitted.log_likelihoods(X[:1]))


atoms = st.integers() | st.text(max_size=2) | st.floats(allow_nan=False) | st.none()


@settings(max_examples=20)
@given(st.lists(atoms | st.tuples(atoms, atoms), min_size=1, max_size=4, unique=True))
def test_any_labels_come_back_unchanged(labels):
    X, y = corpus(8, labels, apart=9)
    fitted = Classifier(gaussian()).fit(X, y)
    predicted = fitted.predict(X).tolist()
    assert predicted == y and list(map(type, predicted)) == list(map(type, y))
    assert fitted.score(X, y) == 1


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0, 1], "3 sequences, but y has 2"),
        ([0, np.nan, 1], "sequence 1 has the label nan"),
        ([0, 1, [2]], "sequence 2"),
        (pd.Series([0, None, 1], dtype="Int64"), "sequence 1"),
        (np.eye(3), "shape"),
        ("abc", "not str"),
    ],
)
def test_bad_labels_are_named(y, message):
    with pytest.raises(ValueError, match=message):
        Classifier(gaussian()).fit(corpus(3)[0], y)


def test_weights_count_as_repeats_and_zero_as_absence():
    X, y = corpus(12, apart=0.3)
    weights = np.array([2, 1, 0] * 4) * np.repeat([1, 3], 6)
    rows = np.repeat(np.arange(12), weights)
    repeated = Classifier(gaussian()).fit([X[i] for i in rows], [y[i] for i in rows])
    weighted = Classifier(gaussian()).fit(X, y, weights)
    assert list(weighted.classes_) == ["a", "b"]
    assert weighted.predict_proba(X) == approx(repeated.predict_proba(X))
    odds = weighted.predict_proba(X)
    assert weighted.decision_function(X) == approx(np.log(odds[:, 1] / odds[:, 0]))


@pytest.mark.parametrize("options", [{}, {"adapt": True}, {"shared_codebook": True}])
def test_the_thread_count_changes_nothing(threads, options):
    (X, y), results = corpus(40, range(8), apart=0.5), []
    for count in (1, 3):
        threads(count)
        fitted = Classifier(G.gaussian(2, max_iter=3), random_state=np.random.default_rng(0), **options)
        results.append(fitted.fit(X, y).fit_mmi(X, y, iterations=1).log_likelihoods(X))
    assert np.array_equal(*results)


def test_scikit_learns_tools():
    X, y = corpus(18, apart=4)
    search = GridSearchCV(Classifier(G.gaussian(5, **QUICK)), {"model__n_components": [1, 2]}, cv=2).fit(X, y)
    assert search.best_score_ == 1
    assert search.best_estimator_.models_[0].k == search.best_params_["model__n_components"]
    discrete = make_pipeline(te.Quantizer(6, random_state=0), Classifier(H.discrete(2, 6, **QUICK)))
    assert cross_val_score(discrete, X, y, cv=2).mean() > 0.9
    with pytest.raises(NotFittedError):
        clone(search.best_estimator_).predict(X)


def test_reordered_columns_are_read_by_name():
    X, y = corpus()
    tables = [pd.DataFrame(x, columns=["u", "v"]) for x in X]
    swapped = [table[["v", "u"]] for table in tables]
    expected = Classifier(gaussian()).fit(X, y).log_likelihoods(X)
    fitted = Classifier(gaussian()).fit(tables[:1] + swapped[1:], y)
    streamed = Classifier(gaussian()).fit_batches(
        {"a": [tables[::3]], "b": [swapped[1::3]], "c": swapped[2::3]}
    )
    for classifier in (fitted, streamed):
        assert classifier.log_likelihoods(swapped) == approx(expected)
        assert classifier.log_likelihoods([swapped[:4], tables[4:]]) == approx(expected)
    with pytest.raises(ValueError, match="sequence 0 has the columns"):
        fitted.predict([tables[0].rename(columns={"u": "w"})])


@pytest.mark.parametrize("options", [{}, {"adapt": True}])
def test_batches_give_what_memory_gives(options):
    X, y = corpus(30)
    X, y = [x for k in range(3) for x in X[k::3]], sorted(y)
    sources = {label: [X[10 * k : 10 * k + 4], X[10 * k + 4 : 10 * k + 10]] for k, label in enumerate("abc")}
    classifier = Classifier(G.gaussian(2, **QUICK), **options)
    assert clone(classifier).fit_batches(sources).log_likelihoods(X) == approx(
        classifier.fit(X, y).log_likelihoods(X)
    )
    with pytest.raises(ValueError, match="class 'z': sequence 0 has 1 features"):
        classifier.fit_batches(sources | {"z": [[X[0][:, :1]]]})


@pytest.mark.parametrize(
    "model",
    [
        Categorical(),
        MarkovChain(k=1),
        H([te.TemporalCategorical(), te.TemporalCategorical()], **QUICK),
        DenseHMM([Categorical(), Categorical()], max_iter=3),
    ],
)
def test_discrete_models_agree_on_the_symbols(model):
    X = [np.array(symbols)[:, None] for symbols in ([0, 1, 0, 1, 1, 0], [3, 2, 3, 3, 2, 2])]
    scores = Classifier(model).fit(X, [0, 1]).log_likelihoods(X)
    assert np.isfinite(scores).all() and list(scores.argmax(axis=1)) == [0, 1]


def test_symbols_are_counted_for_each_feature():
    X = [np.array([[0, 90.5], [1, 80.0], [0, 70.0]]), np.array([[2, 1.5], [2, 3.0], [1, 2.0]])]
    fitted = Classifier(IndependentComponents([Categorical(), Normal()])).fit(X, [0, 1])
    assert fitted.models_[0].distributions[0].distributions[0].probs.shape == (1, 3)


def test_no_class_fits_is_an_error():
    X = [np.array([[0], [0]]), np.array([[1], [1]])]
    fitted = Classifier(H.discrete(1, 3, temporal=False, smoothing=0)).fit(X, [0, 1])
    for method in (fitted.predict, fitted.predict_proba, fitted.decision_function):
        with pytest.raises(ValueError, match="No class fits sequence 2"):
            method([*X, np.array([[0], [1]])])


def test_a_failed_fit_names_class_and_sequence_and_changes_nothing(monkeypatch):
    X = [np.array([[i % 2], [1]]) for i in range(6)]
    fitted = Classifier(H.discrete(2, 2, **QUICK)).fit(X, list("ababab"))
    before = dict(vars(fitted))
    with pytest.raises(ValueError, match="class 'y': sequence 5, frame 1 holds the symbol 7"):
        fitted.fit([*X[:5], np.array([[0], [7]])], list("xyxyxy"))

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Update, "finish", interrupt)
    for train in (fitted.fit, fitted.fit_mmi):
        with pytest.raises(KeyboardInterrupt):
            train(X, list("ababab"))
    assert all(vars(fitted)[name] is value for name, value in before.items())


@pytest.mark.parametrize("estimator", ["baum-welch", "posterior-product"])
def test_one_codebook_tells_classes_apart_by_order_alone(estimator):
    rng = np.random.default_rng(0)
    words = [np.tile([0, 1], 8), np.repeat([0, 1], 8)] * 6
    X = [rng.normal(8.0 * word[:, None], 1) for word in words]
    model = G.gaussian(2, scoring="chain", estimator=estimator, random_state=0)
    fitted = Classifier(model, shared_codebook=True).fit(X, [0, 1] * 6)
    assert fitted.score(X, [0, 1] * 6) == 1
    low = int(fitted.background_.distributions[1].means < fitted.background_.distributions[0].means)
    for own, scores in zip(fitted.models_, fitted.log_likelihoods(X).T, strict=True):
        assert own.distributions[0].means == fitted.background_.distributions[0].means
        codes = [word ^ low for word in words]
        assert scores == approx([float(own.starts[c[0]] + own.edges[c[:-1], c[1:]].sum()) for c in codes])
        assert scores == approx(own.log_probability(X).numpy())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("gmm", {}, "not a model"),
        (gaussian(), {"priors": [1, 2]}, "each of the 3 classes"),
        (gaussian(), {"priors": {"a": 1}}, "class 'b'"),
        (gaussian(), {"adapt": ["mean"]}, "'means'"),
        (gaussian(), {"adapt": True, "relevance": 0}, "relevance"),
        (gaussian(), {"adapt": True, "shared_codebook": True}, "Choose"),
        (te.LinearDynamicModel(1), {"shared_codebook": True}, "needs a TemporalGMM"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(ValueError, match=message):
        Classifier(model, **options).fit(*corpus())


@pytest.mark.parametrize("options", [{}, {"adapt": True}])
def test_a_dask_collection_a_class(options):
    dask, bag = pytest.importorskip("dask"), pytest.importorskip("dask.bag")
    X, y = corpus(12, "ab")
    classifier = Classifier(gaussian(), **options)
    expected = clone(classifier).fit(X, y).log_likelihoods(X)
    with dask.config.set(scheduler="synchronous"):
        classifier.fit_batches({k: bag.from_sequence(X[i::2], npartitions=2) for i, k in enumerate("ab")})
        assert classifier.log_likelihoods(bag.from_sequence(X, npartitions=3)) == approx(expected)
