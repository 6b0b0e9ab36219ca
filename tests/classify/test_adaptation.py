import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pomegranate.distributions import Categorical, Normal, Poisson
from pytest import approx
from scipy.special import softmax
from scipy.stats import entropy, norm
from sklearn.base import clone

import thmm_ext as te
from tests.classify.examples import MODELS, G, H, corpus


def normals(means, variances):
    return [Normal(m, v, covariance_type="diag") for m, v in zip(means, variances, strict=True)]


def prior_counts(rows, relevance):
    return relevance * np.exp(entropy(rows, axis=-1))[..., None] * rows


@settings(max_examples=15)
@given(st.integers(0, 99), st.floats(0.5, 50))
def test_a_mixture_follows_the_relevance_formulas(seed, relevance):
    rng = np.random.default_rng(seed)
    means, variances, weights = rng.normal(size=(3, 2)), rng.uniform(0.5, 2, (3, 2)), rng.dirichlet([3] * 3)
    x = rng.normal(1, 1, (25, 2))
    shares = softmax(norm(means, variances**0.5).logpdf(x[:, None]).sum(axis=2) + np.log(weights), axis=1)
    total = shares.sum(axis=0)[:, None] + relevance
    new_means = (shares.T @ x + relevance * means) / total
    new_variances = (shares.T @ x**2 + relevance * (variances + means**2)) / total - new_means**2
    counts = shares.sum(axis=0) + prior_counts(weights, relevance)

    background = G(normals(means, variances), priors=weights, temporal=False)
    model = background.adapt([x], relevance=relevance)
    assert np.stack([part.means for part in model.distributions]) == approx(new_means)
    assert np.stack([part.covs for part in model.distributions]) == approx(new_variances)
    assert model.priors.numpy() == approx(counts / counts.sum())
    only_means = background.adapt([x], relevance=relevance, parts="means")
    assert np.stack([part.means for part in only_means.distributions]) == approx(new_means)
    for kept in (only_means, background):
        assert np.array_equal(np.stack([part.covs for part in kept.distributions]), variances)
        assert kept.priors.numpy() == approx(weights, rel=1e-14)


@pytest.mark.parametrize("kind", [G, H])
def test_a_chain_gains_the_counts_of_its_path(kind):
    edges, starts = np.array([[0.7, 0.3], [0.4, 0.6]]), np.array([0.5, 0.5])
    background = kind(normals([[0.0], [99.0]], np.ones((2, 1))), edges, starts)
    model = background.adapt([99.0 * np.array([[0, 1, 0, 1, 1]]).T], relevance=2, parts="chain")
    counts = np.array([[0, 2], [1, 1]]) + prior_counts(edges, 2)
    assert model.edges.exp().numpy() == approx(counts / counts.sum(axis=1, keepdims=True))
    assert model.starts.exp().numpy() == approx([3 / 5, 2 / 5])


def test_other_emissions_move_by_their_share_of_the_frames():
    x = np.array([[0, 0, 0, 1]]).T
    table = H([Categorical(np.array([[0.5, 0.5]]), pseudocount=9)]).adapt([x], relevance=2)
    assert table.distributions[0].probs.numpy() == approx(np.array([[5, 3]]) / 8)
    counts = H([Poisson(np.array([10.0]))]).adapt([x], relevance=4)
    assert float(counts.distributions[0].lambdas) == approx((1 + 40) / 8, rel=0.03)
    frames, before = np.random.default_rng(0).normal(size=(6, 2)), np.array([[2.0, 1], [1, 2]])
    full = H([Normal(np.ones(2), before)]).adapt([frames], relevance=3).distributions[0]
    mean = (frames.sum(axis=0) + 3) / 9
    assert full.covs.numpy() == approx((frames.T @ frames + 3 * (before + 1)) / 9 - np.outer(mean, mean))


class Drift(te.ConditionalEmission):
    def __init__(self):
        super().__init__(order=1, initial=Normal([0.0], [1.0], covariance_type="diag"))
        self.step, self.sums, self._initialized = 1.0, np.zeros(2), True

    def log_probability(self, X, past):
        return torch.distributions.Normal(past[:, 0] + self.step, 1).log_prob(X).sum(1)

    def summarize(self, X, past, sample_weight):
        self.sums += [float(sample_weight @ (X - past[:, 0])[:, 0]), float(sample_weight.sum())]

    def from_summaries(self):
        self.step, self.sums = self.sums[0] / self.sums[1], np.zeros(2)

    def sample(self, past, generator):
        return past[:, 0] + self.step + torch.randn(past[:, 0].shape, generator=generator)


def test_a_users_emission_adapts_through_its_own_samples():
    model = H([Drift()]).adapt([5.0 * np.arange(9)[:, None]], relevance=8)
    assert model.distributions[0].step == approx(3, abs=0.06)


@pytest.mark.parametrize("name", MODELS)
def test_relevance_runs_from_an_em_step_to_the_background(name):
    X, _ = corpus(24)
    own, background = X[::3], MODELS[name]().fit(X)
    before = background.log_probability(X).numpy()
    still = background.adapt(own, relevance=1e12, iterations=2)
    assert still.log_probability(X).numpy() == approx(before, rel=0.02 if name == "mixed" else 1e-7)
    fits = [float(background.adapt(own, relevance=r).log_probability(own).sum()) for r in (100, 10, 1)]
    assert before[::3].sum() < fits[0] < fits[1] < fits[2]
    assert np.array_equal(background.log_probability(X), before)


def test_a_vanishing_relevance_is_an_em_step_of_the_ldm():
    X, _ = corpus(24)
    background = MODELS["ldm"]().fit(X)
    model = background.adapt(X[::3], relevance=1e-9, iterations=2)
    background.set_params(max_iter=2, tol=None).fit(X[::3])
    assert model.log_probability(X).numpy() == approx(background.log_probability(X).numpy())


def test_one_frame_and_gaps_are_enough_to_adapt_to():
    X, _ = corpus(24)
    for name in ("autoregressive", "ldm", "full", "temporal-hmm"):
        background = MODELS[name]().fit(X)
        for own in (X[0][:1], np.where(np.eye(len(X[0]), 2), np.nan, X[0])):
            gap = background.adapt([own]).log_probability(X) - background.log_probability(X)
            assert 0 < gap.abs().mean() < 12


@pytest.mark.parametrize("options", [{}, {"adapt": True}, {"shared_codebook": True}])
def test_enrolling_gives_what_training_together_would(options):
    X, y = corpus(30, apart=3)
    old = [i for i in range(30) if y[i] != "a"]
    classifier = te.SequenceClassifier(MODELS["temporal-gmm"](), calibration=None, **options)
    together = clone(classifier).fit(X, y, background=X)
    classifier.fit([X[i] for i in old], [y[i] for i in old], background=together.background_)
    kept = list(classifier.models_)
    classifier.enroll(X[::3], y[::3])
    assert list(classifier.classes_) == ["a", "b", "c"] and classifier.models_[1:] == kept
    assert classifier.predict_log_proba(X) == approx(together.predict_log_proba(X), rel=1e-3, abs=1e-9)
    with pytest.raises(ValueError, match="'b' is a class already"):
        classifier.enroll(X[:2], ["d", "b"])


def test_verification_and_none_of_these():
    def split(seed):
        X, y = corpus(40, "abcde", apart=3, seed=seed)
        return X, y, [x for x, label in zip(X, y, strict=True) if label != "c"], [k for k in y if k != "c"]

    everyone, _, members, labels = split(0)
    classifier = te.SequenceClassifier(
        G.gaussian(1, temporal=False), adapt=True, relevance=1, calibration=None
    )
    classifier.fit(members, labels, background=everyone)
    X, y, _, _ = split(1)
    own, background = classifier.models_[1], classifier.background_
    ratios = (own.log_probability(X) - background.log_probability(X)).numpy() / [len(x) for x in X]
    assert classifier.verification_scores(X, ["b"] * 40) == approx(ratios)
    assert classifier.equal_error_rate(X, y) == 0
    with pytest.raises(ValueError, match="fit_threshold"):
        classifier.identify(X)
    new, truth, _, _ = split(2)
    expected = ["?" if label == "c" else label for label in truth]
    for held_out in ((X, y), split(1)[2:]):
        answers = classifier.fit_threshold(*held_out).identify([*new, new[0] + [0, 500]], unknown="?")
        assert np.mean(answers[:-1] == expected) >= 0.95 and answers[-1] == "?"
    with pytest.raises(ValueError, match="needs a background"):
        te.SequenceClassifier(Normal()).fit(X, y).verification_scores(X)


def test_the_threshold_lets_in_the_share_of_outsiders_asked_for():
    X, y = corpus(150, apart=0.5)
    classifier = te.SequenceClassifier(Normal(), adapt=True).fit(X[::3] + X[1::3], y[::3] + y[1::3])
    answers = classifier.fit_threshold(X, y, false_accepts=0.1).identify(X[2::3], unknown="?")
    assert np.mean(answers != "?") == approx(0.1)


def test_a_given_background_is_copied_without_a_module_for_each_gaussian():
    X, y = corpus(6)
    background = MODELS["gmm"]().fit(X)
    fitted = te.SequenceClassifier(background, adapt=True).fit(X, y, background=background)
    assert fitted.background_ is not background
    assert all(model.distributions.stacked for model in fitted.models_)
