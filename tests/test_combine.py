from collections import defaultdict
from decimal import Decimal, localcontext
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import entropy

from thmm_ext.classify.ensemble.rules import RULES, combine, log_combine

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def dempster(rows, exponents):
    """Dempster's rule on sets, in decimals: intersect the focal sets and rescale what is not empty."""
    classes = frozenset(range(len(rows[0])))
    support = []
    for k in classes:
        belief = {classes: Decimal(1)}
        for p, w in zip(rows, exponents, strict=True):
            a = (1 + sum(x * x.ln() for x in p) / Decimal(len(p)).ln()) ** Decimal(w)
            evidence = {frozenset([k]): a * p[k], classes - {k}: a * (1 - p[k]), classes: 1 - a}
            joint = defaultdict(Decimal)
            for (A, x), (B, y) in product(belief.items(), evidence.items()):
                joint[A & B] += x * y
            joint.pop(frozenset(), None)
            belief = {A: mass / sum(joint.values()) for A, mass in joint.items()}
        support.append(belief[frozenset([k])])
    return [float((s / sum(support)).ln()) for s in support]


@pytest.mark.parametrize(
    ("models", "classes", "weights"), [(2, 2, None), (2, 5, 0.5), (4, 3, [2, 1, 0, 0.25])]
)
@pytest.mark.parametrize("spread", [1, 25, 500])
def test_dempster_shafer_is_the_rule_on_sets(models, classes, weights, spread):
    scores = np.random.default_rng(spread).uniform(-spread, spread, (models, 2, classes))
    got = log_combine(scores, "dempster-shafer", weights)
    exponents = np.broadcast_to(1 if weights is None else weights, models).tolist()
    with localcontext(prec=40 + spread):
        for item in range(2):
            rows = [[Decimal(x).exp() for x in row] for row in scores[:, item].tolist()]
            expected = dempster([[x / sum(row) for x in row] for row in rows], exponents)
            assert_allclose(got[item], expected, rtol=1e-9, atol=1e-9)


def test_the_other_rules_follow_their_formulas():
    p = np.random.default_rng(0).dirichlet(np.ones(5), (3, 20))
    h, w = entropy(p, axis=2), np.array([0.2, 0.5, 1.3])
    for rule, weights, support in [
        ("max", None, p.max(0)),
        ("min", None, p.min(0)),
        ("min-entropy", None, p[h.argmin(0), np.arange(20)]),
        ("sum", None, p.mean(0)),
        ("sum", w, np.einsum("m,mnk->nk", w, p)),
        ("product", None, np.cbrt(p.prod(0))),
        ("product", w, (p ** w[:, None, None]).prod(0)),
        ("inverse-entropy", None, (p / h[..., None]).sum(0)),
        ("inverse-entropy", w, np.einsum("m,mnk->nk", w, p / h[..., None])),
    ]:
        assert_allclose(combine(list(p), rule, weights), support / support.sum(1, keepdims=True), rtol=1e-12)


@pytest.mark.parametrize("rule", RULES)
def test_degenerate_posteriors(rule):
    third = [1 / 3] * 3
    got = combine([[[1, 0, 0], third, [0, 1, 0]], [[0, 1, 0], third, [0, 1, 0]]], rule)
    assert_allclose(got, [[0.5, 0.5, 0], third, [0, 1, 0]])
    assert combine([[[1.0]], [[1.0]]], rule).tolist() == [[1.0]]
    assert combine(np.empty((2, 0, 3)), rule).shape == (0, 3)


@pytest.mark.parametrize("rule", ["min-entropy", "inverse-entropy", "dempster-shafer", "product", "min"])
def test_certainty_beats_doubt(rule):
    assert_allclose(combine([[[0.7, 0.2, 0.1]], [[0, 1, 0]]], rule), [[0, 1, 0]])


@pytest.mark.parametrize("rule", ["min-entropy", "inverse-entropy", "dempster-shafer", "product", "min"])
def test_logs_keep_what_would_underflow(rule):
    assert log_combine([[[0, -900.0]], [[-2000.0, 0]]], rule)[0, 0] < -100


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "dempster-shafer"])
def test_zero_weight_leaves_a_model_out(rule):
    assert_allclose(combine([[[1, 0]], [[0.3, 0.7]]], rule, [0, 1]), [[0.3, 0.7]])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([0, 0, 1, 1, 3, 1e-17, 1e-310]), min_size=9, max_size=9), st.sampled_from(RULES)
)
def test_any_posteriors_give_a_posterior(values, rule):
    p = np.reshape(values, (3, 1, 3)).astype(float)
    p[p.sum(2) == 0] = 1
    p /= p.sum(2, keepdims=True)
    got = combine(p, rule)
    assert (got >= 0).all()
    assert got.sum() == pytest.approx(1)
    assert_allclose(combine(p[::-1], rule), got, atol=1e-12)


def test_tensors():
    p = torch.tensor([[0.25, 0.75]], requires_grad=True)
    assert_allclose(combine([p, p.flip(1).bfloat16()], "sum", torch.tensor([3.0, 1.0])), [[0.375, 0.625]])


@pytest.mark.parametrize(
    ("second", "rule", "weights", "message"),
    [
        ([[0.9, 0.9]], "sum", None, "Row 0 of model 1"),
        ([[np.nan, 1]], "sum", None, "Row 0 of model 1"),
        ([[-1, 2]], "sum", None, "Row 0 of model 1"),
        ([[1, 0, 0]], "sum", None, "shapes"),
        ([[1, 0]], "mean", None, "no rule 'mean'"),
        ([[1, 0]], "sum", [1], "weights"),
        ([[1, 0]], "product", [0, 0], "weights"),
        ([[1, 0]], "product", [-1, 2], "weights"),
        ([[1, 0]], "max", [1, 2], "cannot weigh"),
    ],
)
def test_bad_input(second, rule, weights, message):
    with pytest.raises(ValueError, match=message):
        combine([[[0.5, 0.5]], second], rule, weights)
