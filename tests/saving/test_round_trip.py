import datetime
import decimal
import enum
import fractions
import json
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st
from pomegranate.distributions import Categorical, Normal
from pomegranate.hmm import DenseHMM
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import thmm_ext as te
from tests.saving.examples import (
    FILES,
    KINDS,
    MODELS,
    QUICK,
    after_training,
    build,
    frames,
    mixed,
    scores,
    symbols,
)
from thmm_ext.io import container, kinds


@pytest.fixture(scope="module")
def again(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model"

    def through_a_file(value, **options):
        te.save(value, path)
        return te.load(path, **options)

    return through_a_file


def unlisted(tree):
    """The attributes of our own classes that were stored as if a user had added them."""
    if (
        isinstance(tree, list)
        and tree[0:1] == ["object"]
        and tree[1] in kinds.KINDS
        and kinds.ADDED in tree[2]
    ):
        yield tree[1], list(tree[2][kinds.ADDED][1])
    for inner in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from unlisted(inner)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [build, lambda kind: te.load(FILES / f"{kind}.thmm")], ids=["new", "old"])
def test_a_loaded_model_scores_the_same_and_saves_the_same_bytes(kind, make, tmp_path):
    model = make(kind)
    expected = scores(kind, model)
    te.save(model, tmp_path / "first")
    te.save(loaded := te.load(tmp_path / "first"), tmp_path / "second")
    assert type(loaded) is type(model)
    np.testing.assert_allclose(scores(kind, loaded), expected, rtol=1e-12)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    tree = container.read(tmp_path / "first")[0]["model"]
    assert "thmm_ext" not in json.dumps(tree)
    assert not dict(unlisted(tree)), "give these attributes to their rows in thmm_ext/io/kinds.py"


@pytest.mark.parametrize("kind", KINDS)
def test_files_of_earlier_releases_still_score_and_clone(kind):
    model = te.load(FILES / f"{kind}.thmm")
    expected = json.loads((FILES / f"{kind}.json").read_text())
    np.testing.assert_allclose(scores(kind, model), expected, rtol=1e-4, atol=1e-6)  # networks are float32
    assert not hasattr(clone(getattr(model, "classifier", model)), "classes_")


# A seed gives other draws than it did, so a clone of these is compared with one of the same model built today.
RANDOM_START = ("gmm", "temporal-gmm", "temporal-hmm", "shared-hmm", "discrete-hmm")


@pytest.mark.parametrize("kind", MODELS)
def test_files_of_earlier_releases_train_to_what_that_release_reached(kind, tmp_path):
    expected = json.loads((FILES / f"{kind}.training.json").read_text())
    found = after_training(kind, FILES / f"{kind}.thmm")
    if kind == "neural-hmm":  # it draws other minibatches than it did, and must do about as well
        for step, values in expected.items():
            assert sum(found[step]) == pytest.approx(sum(values), rel=0.01), step
        return
    if kind in RANDOM_START:
        te.save(build(kind), tmp_path / "today.thmm")
        expected["cloned"] = after_training(kind, tmp_path / "today.thmm")["cloned"]
    for step, values in expected.items():
        rtol = 1e-4 if kind == "pending-families" else 1e-7
        np.testing.assert_allclose(found[step], values, rtol=rtol, err_msg=step)


def test_a_new_process_needs_only_load():
    code = "import sys, thmm_ext; print(len([thmm_ext.load(path) for path in sys.argv[1:]]))"
    paths = [FILES / f"{kind}.thmm" for kind in KINDS if kind != "own-classes"]
    run = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True)
    assert run.stdout.strip() == str(len(paths)), run.stderr


@pytest.mark.filterwarnings("ignore:No frame")
@pytest.mark.parametrize(
    "make", [mixed, lambda: te.TemporalHMM.gaussian(2, 2, **QUICK), lambda: te.LinearDynamicModel(2, **QUICK)]
)
def test_unfitted_models_clones_and_further_training_give_the_same_fit(make, again):
    X = frames()
    fitted = make().fit(X)
    for other in (again(make()), clone(again(fitted))):
        assert other.fit(X).history == fitted.history
    loaded = again(fitted)
    assert loaded.history == fitted.history
    assert loaded.fit(X).history.objective == pytest.approx(fitted.fit(X).history.objective, rel=1e-12)


@pytest.mark.parametrize("kind", ["temporal-hmm", "ldm"])
def test_statistics_that_await_an_update_are_kept(kind, again):
    model = build(kind)
    model.summarize(frames())
    loaded = again(model)
    model.from_summaries()
    loaded.from_summaries()
    np.testing.assert_allclose(scores(kind, loaded), scores(kind, model), rtol=1e-12)


def test_ties_and_frozen_parameters_hold_in_later_training(again):
    tied, still = Normal([2.0, 2.0], [1.0, 1.0], "diag"), Normal([5.0, 5.0], [1.0, 1.0], "diag", frozen=True)
    model = te.TemporalHMM([tied, still, tied], **QUICK)
    tied.means.frozen = True
    first, second, third = again(model).fit(frames()).distributions
    assert first is third
    assert first.means.tolist() == [2, 2] and first.covs.tolist() != [1, 1]
    assert second.means.tolist() == [5, 5] and second.covs.tolist() == [1, 1]


def test_a_stack_of_gaussians_stays_stacked_and_can_be_edited(again):
    model = build("temporal-gmm")
    loaded = again(model)
    assert model.distributions.stacked and loaded.distributions.stacked
    loaded.distributions[0].means += 1
    assert not np.allclose(scores("", loaded), scores("", model))
    np.testing.assert_array_equal(scores("", again(loaded)), scores("", loaded))


def test_stock_models_and_pipelines(again):
    hmm = DenseHMM([Categorical([[0.5, 0.3, 0.2]]), Categorical([[0.1, 0.1, 0.8]])], max_iter=2)
    X = torch.tensor(np.array(symbols()))
    assert torch.equal(again(hmm.fit(X)).log_probability(X), hmm.log_probability(X))
    pipeline = make_pipeline(te.Quantizer(3, random_state=0)).fit(frames())
    np.testing.assert_array_equal(again(pipeline).transform(frames()), pipeline.transform(frames()))


def test_other_tools_can_read_the_arrays(tmp_path):
    te.save(model := build("ldm"), tmp_path / "model")
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        (name,) = (name for name in list(file.keys()) if name.endswith(":model.transition_matrices"))
        np.testing.assert_array_equal(file.get_tensor(name), model.transition_matrices)


class Colour(enum.Enum):
    RED = 1


Point = namedtuple("Point", "x y")
LABELS = [
    *(np.str_("ж"), np.str_(""), np.bytes_(b"a"), np.int8(3), np.uint64(2**63), np.float32(0.1), np.True_),
    *(np.float64(2), np.datetime64("2020-01-02"), np.complex64(1j), "\ud800", 2**80, -0.0, float("inf"), 1j),
    *(Colour.RED, Point(1, "a"), Path("a/b"), datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3)),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), frozenset([1]), ("same", 0), np.dtype("f4")),
]


@pytest.mark.parametrize("label", LABELS, ids=ascii)
def test_a_label_keeps_its_value_and_type(label, again):
    assert repr(again([label])) == repr([label])


@pytest.mark.parametrize(
    "array",
    [
        np.array(["a", "жж"]),
        np.array(["a", "bb"], "T"),
        np.array([None, (1, 2), "a"], object),
        np.arange(6.0).reshape(2, 3).T,
        np.arange(3, dtype=">i4"),
        np.empty((0, 2)),
        np.array(1.5),
        torch.arange(6, dtype=torch.bfloat16)[::2],
    ],
    ids=ascii,
)
def test_an_array_keeps_its_values_shape_and_type(array, again):
    assert repr(again([array])) == repr([array])


plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
nested = st.recursive(
    plain,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(plain, inner),
    max_leaves=8,
)


@given(nested)
def test_plain_data_comes_back_as_it_was(again, value):
    assert repr(again([value])) == repr([value])


def test_generators_go_on_from_where_they_were(again):
    new, old = np.random.default_rng(3), np.random.RandomState(3)
    new.normal(), old.normal()
    assert [rng.normal() for rng in again([new, old])] == [new.normal(), old.normal()]
