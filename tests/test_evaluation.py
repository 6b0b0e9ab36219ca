from functools import cache
from math import comb, sqrt

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from sklearn import metrics

from thmm_ext.classify import evaluation as ev

TIMIT = """aa ae ah ao aw ax ax-h axr ay b bcl ch d dcl dh dx eh el em en eng epi er ey f g gcl h# hh hv ih
ix iy jh k kcl l m n ng nx ow oy p pau pcl q r s sh t tcl th uh uw ux v w y z zh"""


def test_error_rate_has_wilsons_interval():
    result = ev.error_rate(["a"] * 50, np.array(["a"] * 40 + ["b"] * 10))
    z = 1.959963984540054
    centre, half = (10 + z * z / 2) / (50 + z * z), z * sqrt(10 * 40 / 50 + z * z / 4) / (50 + z * z)
    assert result == approx((0.2, centre - half, centre + half, 10, 50))


def test_confusions_match_scikit_learn():
    truth, guess = np.random.default_rng(0).integers(5, size=(2, 200))
    result = ev.confusion_matrix(torch.tensor(truth), list(torch.tensor(guess)))
    assert result.labels == [0, 1, 2, 3, 4]
    assert np.array_equal(result.counts, metrics.confusion_matrix(truth, guess))


def test_unseen_labels_are_reported_and_counted():
    result = ev.confusion_matrix(["a", "z", "z"], ["a", "a", "b"], classes=["a", "b"])
    assert result.unseen == {"z": 2}
    assert result.counts.tolist() == [[1, 0, 0], [0, 0, 0], [1, 1, 0]]
    assert ev.confusion_matrix([1, "1"], ["1", "1"]).counts.trace() == 1


def test_mcnemar_is_the_binomial_tail():
    first, second = [1] * 2 + [0] * 9 + [1] * 5, [0] * 2 + [1] * 9 + [2] * 5
    assert ev.mcnemar([0] * 16, first, second) == approx(
        (2, 9, 2 * sum(comb(11, k) for k in range(3)) / 2**11)
    )
    assert ev.mcnemar([0, 1], [0, 0], [0, 0]) == (0, 0, 1)


def test_timit_folds_from_61_to_39():
    assert len(set(TIMIT.split())) == 61
    assert len(set(ev.fold(TIMIT.split(), ev.TIMIT_39))) == 39
    folded = ev.fold_pairs(["ao", "q", "t", "h#"], ["aa", "t", "q", "pcl"], ev.TIMIT_39)
    assert folded == (["aa", "t", "sil"], ["aa", "q", "sil"])


LABELS = st.sampled_from(["a", 97, -1, -2, "ab"])  # pairs that rapidfuzz alone would confuse


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(LABELS, min_size=1, max_size=7), st.lists(LABELS, max_size=7))
def test_edit_errors_are_the_fewest_edits(a, b):
    @cache
    def distance(i, j):
        if not i or not j:
            return i + j
        return min(
            distance(i - 1, j) + 1, distance(i, j - 1) + 1, distance(i - 1, j - 1) + (a[i - 1] != b[j - 1])
        )

    result = ev.edit_errors([a], [b])
    assert result.rate == approx(distance(len(a), len(b)) / len(a))
    assert result.insertions - result.deletions == len(b) - len(a)


def test_edit_errors_by_kind():
    result = ev.edit_errors([list("abc"), list("de"), []], [list("axc"), [], list("fgh")])
    assert result == (6 / 5, 1, 2, 3, 5)


def test_det_points_match_scikit_learn():
    targets, impostors = np.random.default_rng(0).normal([[1], [0]], size=(2, 300)).round(1)
    fpr, tpr, thresholds = metrics.roc_curve(
        [1] * 300 + [0] * 300, [*targets, *impostors], drop_intermediate=False
    )
    np.testing.assert_allclose(
        np.flip(ev.det_curve(targets, impostors), 1), [fpr, 1 - tpr, thresholds], atol=1e-12
    )


def test_equal_error_rate():
    targets, impostors = np.random.default_rng(0).normal([[2], [0]], size=(2, 50_000))
    assert ev.equal_error_rate(targets, impostors) == approx(0.158655, abs=0.004)  # Phi(-1)
    assert ev.equal_error_rate([1, 2], [-np.inf, 0]) == 0
    assert ev.equal_error_rate([3, 3], [3]) == 0.5
    assert ev.equal_error_rate([0], [1]) == 1


@pytest.mark.parametrize(
    ("function", "first", "second", "message"),
    [
        (ev.error_rate, [1, 2], [1], "2 references and 1"),
        (ev.error_rate, [], [], "0 references"),
        (ev.edit_errors, ["ab"], ["ac"], "list of labels"),
        (ev.edit_errors, [[]], [["a"]], "no labels"),
        (ev.equal_error_rate, [1, np.nan], [0], "target"),
        (ev.equal_error_rate, [1], [], "impostor"),
    ],
)
def test_bad_input(function, first, second, message):
    with pytest.raises(ValueError, match=message):
        function(first, second)
