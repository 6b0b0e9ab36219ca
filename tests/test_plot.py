import io
import re
import sys

import matplotlib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from pytest import approx

import thmm_ext as te
from thmm_ext import plot

X = np.random.default_rng(0).normal(size=(4, 30, 2))


@pytest.fixture
def ax():
    return Figure().subplots()


def words(texts):
    return [text.get_text() for text in texts]


def spans(ax):
    return {
        shading.get_label(): [(p.vertices[:, 0].min(), p.vertices[:, 0].max()) for p in shading.get_paths()]
        for shading in ax.collections
        if not isinstance(shading, LineCollection)
    }


@settings(max_examples=15)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=12))
def test_each_frame_is_shaded_by_its_state_alone(path):
    ax = plot.states(np.arange(len(path)), torch.tensor(path), ax=Figure().subplots())
    for t, state in enumerate(path):
        assert [k for k, own in spans(ax).items() for a, b in own if a < t + 0.5 < b] == [str(state)]
    assert ax.lines[0].get_ydata().tolist() == list(range(len(path)))


def test_segments_are_named_at_their_times(ax):
    plot.states(np.zeros((6, 2)), ["a", "b", "a"], [[0, 1], [1, 4], [5, 6]], times=np.arange(6) / 2, ax=ax)
    assert spans(ax) == {"a": [(0, 0.5), (2.5, 3)], "b": [(0.5, 2)]}
    assert [(t.get_text(), t.get_position()[0]) for t in ax.texts] == [("a", 0.25), ("b", 1.25), ("a", 2.75)]


def test_posteriors_stack_in_the_colours_of_the_states(ax):
    plot.posteriors(torch.tensor([[0.25, 0.75], [0.5, 0.5]], requires_grad=True), ax=ax)
    first, second = (layer.get_paths()[0] for layer in ax.collections)
    points = [(0.5, 0.2), (0.5, 0.3), (1.5, 0.45), (1.5, 0.55)]
    assert first.contains_points(points).tolist() == [True, False, True, False]
    assert second.contains_points(points).tolist() == [False, True, False, True]
    (shading,) = plot.states([0.0], [1], ax=Figure().subplots()).collections
    assert shading.get_facecolor()[0, :3] == approx(ax.collections[1].get_facecolor()[0, :3])


def test_many_posteriors_are_an_image(ax):
    table = np.random.default_rng(0).dirichlet(np.ones(12), 5)
    assert np.array_equal(plot.posteriors(table, ax=ax).collections[0].get_array(), table.T)


def test_transitions_are_probabilities_with_a_row_for_each_source(ax):
    edges = np.array([[0.9, 0.1], [0.0, 1.0]])
    plot.transitions(te.TemporalHMM.gaussian(2, edges=edges), ["wet", "dry"], ax=ax)
    assert np.allclose(ax.images[0].get_array(), edges)
    assert {t.get_position(): t.get_text() for t in ax.texts} == {
        (0, 0): "0.90",
        (1, 0): "0.10",
        (1, 1): "1.00",
    }
    assert words(ax.get_yticklabels()) == ["wet", "dry"]


def test_history_is_the_log_likelihood_of_a_frame(ax):
    model = te.LinearDynamicModel(1, max_iter=3, tol=None).fit(X)
    before = model.log_probability(X).sum().item() / 120
    drawn = plot.history(model.fit(X), ax=ax).lines[0].get_ydata()
    assert (len(drawn), drawn[0]) == (3, approx(before))


def test_a_band_is_1_96_deviations_wide_on_each_side(ax):
    covariances = np.array([np.diag([1.0, 4.0]), np.diag([1.0, 9.0])])
    plot.bands([[0, 10], [0, 20]], covariances, feature=1, times=[5, 6], ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[5, 10], [6, 20]]
    corners = np.unique(ax.collections[0].get_paths()[0].vertices, axis=0)
    assert corners == approx(np.array([[5, 6.08], [5, 13.92], [6, 14.12], [6, 25.88]]), abs=1e-3)


def test_confusion_writes_counts_and_shades_shares(ax):
    plot.confusion(list("aaab"), list("aacb"), ax=ax)
    assert np.allclose(ax.images[0].get_array(), [[2 / 3, 0, 1 / 3], [0, 1, 0], [0, 0, 0]])
    assert {t.get_position(): t.get_text() for t in ax.texts} == {(0, 0): "2", (2, 0): "1", (1, 1): "1"}


def test_the_det_curve_of_two_gaussians_is_straight(ax):
    rng = np.random.default_rng(0)
    curve, dot = plot.det(rng.normal(2, 1, 20_000), rng.normal(0, 1, 20_000), ax=ax).lines
    assert dot.get_xydata()[0] == approx([15.87, 15.87], abs=0.5)
    deviates = ax.transScale.transform(curve.get_xydata())
    assert deviates[np.abs(deviates).max(axis=1) < 2].sum(axis=1) == approx(-2, abs=0.08)


def test_a_perfect_detector_is_a_dot_in_the_corner(ax):
    dot = plot.det([2, 3], [0, 1], ax=ax).lines[1]
    assert dot.get_xydata()[0] == approx([ax.get_xlim()[0], ax.get_ylim()[0]])


NAMES = [r"$\oops{$", "_$1 or $2", r"a\$b"]


@pytest.mark.parametrize(
    "draw",
    [
        lambda ax: plot.states(np.zeros(3), NAMES, ax=ax),
        lambda ax: plot.states(np.zeros(3), NAMES, [[0, 1], [1, 2], [2, 3]], ax=ax),
        lambda ax: plot.posteriors(np.eye(3), NAMES, ax=ax),
        lambda ax: plot.confusion(NAMES, NAMES, ax=ax),
        lambda ax: [plot.det([1, 3], [0, 2], label=name, ax=ax) for name in NAMES],
    ],
)
def test_labels_stay_text(draw, ax):
    draw(ax)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    assert set(NAMES) <= {text.strip() for text in re.findall(r">([^<]*)</text>", svg.getvalue())}


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.states(X, [0] * 30), "take one"),
        (lambda: plot.states(X[0], torch.zeros(4, 30)), "Take one"),
        (lambda: plot.states(X[0], [0]), "30 frames but 1 labels"),
        (lambda: plot.states(X[0], ["a"], [[0, 31]]), "within the 30 frames"),
        (lambda: plot.posteriors(np.eye(2), times=[1]), "2 frames but 1 times"),
        (lambda: plot.posteriors(np.eye(2), ["a"]), "2 states but 1 labels"),
        (lambda: plot.bands(np.zeros((2, 1)), np.ones((3, 1, 1))), "covariances has shape"),
        (lambda: plot.bands(np.zeros((2, 1)), np.ones((2, 1, 1)), coverage=95), "between 0 and 1"),
        (lambda: plot.transitions(te.LinearDynamicModel(1)), "has no edges"),
        (lambda: plot.history(te.LinearDynamicModel(1)), "no training history"),
    ],
)
def test_bad_input_is_named(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()


def test_without_axes_a_figure_is_made():
    matplotlib.use("Agg")
    from matplotlib import pyplot

    figure = plot.confusion([1], [1]).figure
    assert figure.number in pyplot.get_fignums()
    pyplot.close(figure)


def test_a_missing_matplotlib_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"\.\[plot\]"):
        plot.confusion([1], [1])
