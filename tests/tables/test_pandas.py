"""pandas and bare series in and out. The expected values come from the same frames as plain arrays."""

import copy
import pickle

import dask.bag
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pomegranate.distributions import Categorical, IndependentComponents, Normal
from sklearn.base import clone

import thmm_ext as te

QUICK = {"max_iter": 3, "n_init": 1, "random_state": 0}
MODELS = {
    "hmm": lambda: te.TemporalHMM.gaussian(2, **QUICK),
    "gmm": lambda: te.TemporalGMM.gaussian(2, **QUICK),
    "ldm": lambda: te.LinearDynamicModel(2, **QUICK),
}


def series(n=30):
    return pd.Series(
        np.random.default_rng(0).normal(size=n), pd.date_range("2020", periods=n, freq="MS"), name="y"
    )


def panel():
    """Three subjects, whose rows are interleaved and share their dates."""
    rng, ids = np.random.default_rng(1), np.tile(["c", "a", "b"], 12)[:-1]
    columns = {"id": ids, "u": rng.normal(size=35), "v": rng.normal(5, 1, 35)}
    sky = rng.choice(["sun", "rain", "fog"], 35)
    return pd.DataFrame(columns | {"sky": sky}, pd.date_range("2020", periods=12).repeat(3)[:-1])


def arrays(table, columns):
    return [table.loc[table["id"] == key, columns].to_numpy() for key in "abc"]


def by_frame(model, X):
    return model.smooth(X).means if isinstance(model, te.LinearDynamicModel) else model.predict_proba(X)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    "form", [pd.Series.copy, pd.Series.to_frame, np.array, list, lambda y: torch.tensor(y.values)]
)
def test_a_bare_series_is_one_sequence(kind, form):
    y, x = series(), [series().to_numpy()[:, None]]
    model, expected = MODELS[kind]().fit(X := form(y)), MODELS[kind]().fit(x)
    assert_allclose(model.log_probability(X), expected.log_probability(x))
    assert model.log_probability(X).shape == (1,) and model.bic(X) == pytest.approx(expected.bic(x))
    assert_allclose(found := by_frame(model, X), by_frame(expected, x)[0])
    assert found.index.equals(y.index) if hasattr(X, "iloc") else isinstance(found, torch.Tensor)


def test_a_bare_tensor_keeps_its_gradient():
    model, x = te.TemporalHMM([Normal([1.0], [2.0], "diag")]), torch.tensor([0.0, 4.0], requires_grad=True)
    model.log_probability(x).sum().backward()
    assert_allclose(x.grad, [0.5, -1.5])


def test_what_could_be_frames_or_sequences_stays_ambiguous():
    x = np.random.default_rng(0).normal(size=(4, 9))
    for X in (x, list(x), x.tolist()):
        with pytest.raises(ValueError, match=r"pass \[X\]"):
            MODELS["hmm"]().fit(X)
    assert [len(path) for path in MODELS["hmm"]().fit([x[0], x[1, :5]]).predict(list(x[:2]))] == [9, 9]


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    "group",
    [
        lambda t: t.groupby("id")[["u", "v"]],
        lambda t: t.drop(columns="sky").groupby("id", as_index=False),
        lambda t: t.set_index("id", append=True)[["u", "v"]].groupby(level="id"),
        lambda t: t.astype({"id": pd.CategoricalDtype(list("azbc"))}).groupby("id", observed=False)[
            ["u", "v"]
        ],
    ],
)
def test_a_groupby_is_a_list_whose_results_line_up_with_the_rows(kind, group):
    table = panel()
    x, X = arrays(table, ["u", "v"]), group(table)
    model, expected = MODELS[kind]().fit(X), MODELS[kind]().fit(x)
    assert model.columns == ("u", "v")
    assert_allclose(model.log_probability(X), expected.log_probability(x))
    found = by_frame(model, X)
    assert found.index.equals(X.obj.index)
    for key, own in zip("abc", by_frame(expected, x), strict=True):
        assert_allclose(found[table["id"].to_numpy() == key], own)


def test_states_go_straight_into_the_table_and_rows_of_no_group_get_none():
    table = panel()
    table.iloc[4, 0] = None
    model = MODELS["hmm"]().fit(groups := table.groupby("id", sort=False)["u"])
    table["state"] = model.viterbi(groups)
    assert table["state"].isna().tolist() == [row == 4 for row in range(35)]
    assert_array_equal(table.loc[table["id"] == "a", "state"], model.viterbi(arrays(table, ["u"]))[0])


def test_results_with_more_axes_have_a_column_for_each_entry():
    y, x = series(), [series().to_numpy()[:, None]]
    hmm, ldm = te.TemporalHMM.gaussian(2, 3, **QUICK).fit(y), MODELS["ldm"]().fit(y)
    assert_allclose(hmm.predict_proba(y, components=True)[1], hmm.predict_proba(x, components=True)[0][:, 1])
    assert_array_equal(hmm.viterbi(y, components=True)["component"], hmm.viterbi(x, components=True)[0][:, 1])
    assert_array_equal(hmm.sample_paths([y], 4)[0].T, hmm.sample_paths(x, 4)[0])
    assert_allclose(ldm.sample_paths(y, 4)[3], ldm.sample_paths(x, 4)[0][3])
    assert_allclose(ldm.filter(y).covariances[0, 1], ldm.filter(x).covariances[0][:, 0, 1])
    assert hmm.stream().update(y[:5]).index.equals(y.index[:5])
    assert_allclose(ldm.stream().update(y.to_numpy()).means, ldm.filter(y).means)


def mixed_states():
    return [IndependentComponents([Normal(covariance_type="diag"), Categorical()]) for _ in range(2)]


@pytest.mark.parametrize(
    ("build", "columns"),
    [
        (lambda: te.TemporalHMM.discrete(2, 3, **QUICK), ["sky"]),
        (lambda: te.TemporalGMM([Categorical(), Categorical()], **QUICK), ["sky"]),
        (lambda: te.TemporalHMM(mixed_states(), **QUICK), ["u", "sky"]),
    ],
)
def test_symbols_keep_one_coding(build, columns, tmp_path):
    table = panel()
    table.iloc[7, 3] = None
    x = arrays(table.assign(sky=table["sky"].map({"fog": 0, "rain": 1, "sun": 2})), columns)
    model = build().fit(table.groupby("id")[columns])
    assert model.symbols == {"sky": ("fog", "rain", "sun")}
    assert_allclose(model.log_probability(x), build().fit(x).log_probability(x))
    own = table[table["id"] == "a"][columns[::-1]]
    kept = (own["sky"] != "fog").to_numpy()
    later, expected = own[kept], model.log_probability([x[0][kept]])
    te.save(model, tmp_path / "model")
    for twin in (model, te.load(tmp_path / "model"), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for dtype in (object, "string", pd.CategoricalDtype(["sun", "hail", "rain"])):
            assert_allclose(twin.log_probability(later.astype({"sky": dtype})), expected)
    stream = model.stream()
    for row in range(len(later)):
        stream.update(later.iloc[row : row + 1])
    assert stream.log_probability == pytest.approx(expected.item())
    with pytest.raises(ValueError, match="frame 0 holds 'hail' in the column 'sky'"):
        model.predict(later.assign(sky="hail"))
    assert not clone(model).symbols and clone(model.freeze()).symbols == model.symbols


def test_categories_that_are_listed_keep_their_order_and_numbers_go_by_value():
    levels = pd.Series(pd.Categorical(["low", "high", "low"] * 4, ["low", "high", "huge"], ordered=True))
    model = te.TemporalHMM([Categorical()], **QUICK).fit(levels)
    assert_allclose(model.distributions[0].probs, [[2 / 3, 1 / 3, 0]], atol=1e-3)
    dice = pd.Series([6, 1, 1, 4])
    model = te.TemporalHMM([Categorical()], **QUICK).fit(dice.astype("category"))
    assert model.log_probability(dice[:1]).exp().item() == pytest.approx(0.25, abs=1e-3)
    words = te.TemporalHMM.discrete(1, 2, temporal=False, smoothing=0, **QUICK).fit(["b", "a", None, "b"])
    assert_allclose(words.log_probability([["b"], np.array(["a", "a"])]).exp(), [2 / 3, 1 / 9])


def test_every_batch_and_every_class_adds_to_one_coding():
    parts = [pd.DataFrame({"sky": list(text)}) for text in ("ccbc", "bbcb", "abab", "aaba")]
    codes = [part["sky"].map("abc".index).to_numpy(float)[:, None] for part in parts]
    build = lambda: te.TemporalHMM([te.TemporalCategorical()], **QUICK)  # noqa: E731
    expected = build().fit(codes).log_probability(codes)
    with dask.config.set(scheduler="synchronous"):
        for X in ([parts[:2], parts[2:]], dask.bag.from_sequence(parts, npartitions=2)):
            assert_allclose(build().fit(X).log_probability(X), expected)
    given = te.TemporalHMM([Categorical([[0.2, 0.3, 0.5]])], **QUICK).fit([parts[:2], parts[2:]])
    assert given.symbols == {"sky": ("a", "b", "c")}
    fresh, y = te.SequenceClassifier(build(), calibration=None), [0, 0, 1, 1]
    expected = clone(fresh).fit(codes, y).log_likelihoods(codes[:1])
    for classifier in (clone(fresh).fit(parts, y), clone(fresh).fit_batches({0: parts[:2], 1: parts[2:]})):
        assert_allclose(classifier.log_likelihoods(parts[:1]), expected)
    groups = pd.concat(parts, keys=range(4)).groupby(level=0)
    assert te.CombinedClassifier({"chain": build()}).fit(groups, y).predict(parts[0]).tolist() == [0]


def test_weights_and_priors_go_by_their_labels():
    table, weights = panel().reset_index(), pd.Series({"c": 3.0, "a": 1.0, "b": 0.0})
    X, x = table.groupby("id")[["u"]], arrays(table, ["u"])
    expected = MODELS["hmm"]().fit(x, [1, 0, 3])
    for given in (weights, table["id"].map(weights)):
        assert_allclose(MODELS["hmm"]().fit(X, given).log_probability(x), expected.log_probability(x))
    priors = pd.get_dummies((table["u"] > 0).astype(int))
    for given in (priors, priors.iloc[::-1, ::-1], priors.groupby(table["id"])):
        assert_array_equal(expected.predict(X, given), table["u"] > 0)
    assert_array_equal(expected.predict(table["u"], priors.to_numpy()), table["u"] > 0)
    with pytest.raises(ValueError, match="group 'a'"):
        expected.fit(X, pd.Series([1.0, 2.0, 3.0]))


def test_a_few_dates_may_repeat():
    days = pd.Timestamp("2022-01-01") + pd.to_timedelta([0, 1, 1, 2, 3], "D")
    model, x = te.TemporalHMM([Normal([0.0], [1.0], "diag")]), pd.Series(np.zeros(5), days)
    assert model.predict(x).index.equals(days)
    assert model.forecast(x).means.index[0] == pd.Timestamp("2022-01-05")


def test_nullable_columns_have_gaps():
    table = pd.DataFrame({"a": [1, None, 4], "b": [True, False, None]}).astype({"a": "Int64", "b": "boolean"})
    model = te.TemporalHMM([Normal([0.0, 0.0], [1.0, 1.0], "diag")])
    assert model.log_probability(table).item() == pytest.approx(-9 - 2 * np.log(2 * np.pi))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: series().reset_index(), "dates or times in the column 'index'"),
        (lambda: series().to_period().reset_index(), "dates or times in the column 'index'"),
        (lambda: series()[::-1], "frame 1 is dated 2022-05-01.*sort_index"),
        (lambda: panel()[["u"]], "frame 1 is dated.*groupby"),
        (lambda: panel().set_index("id", append=True).swaplevel().sort_index()[["u"]], "frame 12 is dated"),
        (lambda: panel()[::-1].groupby("id")["u"], r"\(group 'a'\), frame 1 is dated"),
        (lambda: panel().groupby("id"), "text or categories in the column 'sky'"),
        (lambda: series()[:0], "no frames"),
        (lambda: series().rolling(3), "not Rolling"),
        (lambda: series() * 1j, "complex"),
    ],
)
def test_bad_tables_are_named(kind, make, message):
    with pytest.raises(ValueError, match=message):
        MODELS[kind]().fit(make())


def test_symbols_need_a_coding_and_room():
    for numeric in (te.Quantizer(2), te.NeuralClassifier()):
        with pytest.raises(ValueError, match="text or categories in the column 'sky'"):
            numeric.fit(panel().groupby("id"), [0, 1, 0])
    with pytest.raises(ValueError, match=r"holds 'b' .* learned by fit"):
        te.TemporalHMM([Categorical([[0.2, 0.8]])]).log_probability(pd.Series(["b", "b"]))
    with pytest.raises(ValueError, match="3 symbols in the column 'sky', but the model has only 2"):
        te.TemporalHMM.discrete(2, 2).fit(panel().groupby("id")["sky"])
