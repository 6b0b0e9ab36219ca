import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from pomegranate.distributions import Normal
from pomegranate.hmm import DenseHMM
from pytest import approx
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from thmm_ext.classify.ensemble.rules import RULES, combine
from thmm_ext.classify.segment import PAPER, SegmentClassifier
from thmm_ext.classify.segment.data import as_segments, as_utterances
from thmm_ext.classify.segment.decoder import Decoder
from thmm_ext.classify.segment_scorers import FrameScorer, Scorer
from thmm_ext.models.gmm import TemporalGMM
from thmm_ext.models.hmm.model import TemporalHMM


def quick(models, **options):
    return SegmentClassifier(models, recognition=False, **options)


def test_segments_and_bounds_give_the_same_labels(classifier, corpus):
    test = corpus(5, 1)
    assert classifier.predict(test.X) == test.y
    bounded = [
        SimpleNamespace(
            frames=frames, bounds=np.column_stack([np.append(0, stops[:-1]), stops]), labels=labels
        )
        for frames, stops, labels in zip(test.frames, test.stops, test.y, strict=True)
    ]
    assert classifier.score(bounded) == 1
    assert pickle.loads(pickle.dumps(classifier)).predict(bounded, model="ldm") == test.y


@pytest.mark.parametrize("rule", RULES)
def test_fixed_weights_combine_the_models_own_posteriors(classifier, corpus, rule):
    dev, tuned = corpus(3, 2, noise=3), copy.copy(classifier).set_params(rule=rule, **PAPER)
    scores = tuned.acoustic_scores(dev.X)
    tuned.tune(scores, dev.y)
    each = [np.concatenate(tuned.predict_proba(scores, model=name)) for name in ("hmm", "ldm")]
    assert np.concatenate(tuned.predict_proba(scores)) == approx(combine(each, rule), abs=1e-9)
    assert tuned.scales_["ldm"] == (8, 8, 8)


def test_the_likelihood_rule_averages_scores_before_the_graph(classifier, corpus):
    dev, tuned = corpus(3, 2, noise=3), copy.copy(classifier).set_params(rule="likelihood", **PAPER)
    scores = tuned.acoustic_scores(dev.X)
    found = tuned.set_params(weights={"ldm": 1, "hmm": 3}).tune(scores, dev.y).predict_proba(scores)
    scores.acoustic["hmm"] = 0.75 * scores.acoustic["hmm"] + 0.25 * scores.acoustic["ldm"]
    assert np.concatenate(found) == approx(np.concatenate(tuned.predict_proba(scores, model="hmm")))


class Noise(Scorer):
    def fit(self, segments, labels, n_classes):
        self.n_classes = n_classes
        return self

    def score_segments(self, segments):
        return 50 * np.random.default_rng(len(segments)).normal(size=(len(segments), self.n_classes))


@pytest.mark.parametrize("rule", ["product", "likelihood", "max", "dempster-shafer"])
def test_a_weak_model_does_no_harm(models, corpus, rule):
    train, dev, test = (corpus(n, n, noise=4) for n in (15, 20, 21))
    alone, both = (
        quick(chosen, rule=rule).fit(train.X, train.y, dev=(dev.X, dev.y))
        for chosen in (models["hmm"], {"noise": Noise(), "hmm": models["hmm"]})
    )
    assert 1 > both.score(dev.X, dev.y) >= alone.score(dev.X, dev.y) > 0.6
    assert both.score(test.X, test.y) > alone.score(test.X, test.y) - 0.02


class Nearest(FrameScorer):
    """Each third of each label is its mean frame."""

    def fit(self, segments, labels, n_classes):
        targets, frames = self.fit_cells(segments, labels, n_classes, 3), segments.utterances.frames
        self.means = np.array([frames[targets == cell].mean(axis=0) for cell in range(3 * n_classes)])
        return self

    def score_frames(self, utterances):
        return (
            -((utterances.frames[:, None] - self.means) ** 2)
            .sum(axis=2)
            .reshape(len(utterances.frames), -1, 3)
        )


def test_a_frame_scorer_classifies_and_recognises(corpus):
    train, test = corpus(20, 0), corpus(3, 1)
    fitted = SegmentClassifier({"frames": Nearest(), "noise": Noise()}).fit(train.X, train.y)
    assert fitted.first_pass_ == "frames"
    assert fitted.predict(test.X) == Decoder(fitted).predict(test.frames) == test.y


def test_short_segments_rare_labels_and_unseen_ones(models, corpus):
    train, test = corpus(20, 0), corpus(1, 1)
    train.X[3].append(np.full((1, 2), 9.0))
    train.y[3].append("rare")
    fitted = SegmentClassifier(models).fit(train.X, train.y)
    for name in models:
        assert fitted.predict([[np.full((1, 2), 9.0), test.X[0][0]]], model=name)[0][0] == "rare"
    assert fitted.score(test.X, [["never seen", *test.y[0][1:]]]) == approx(11 / 12)


def test_a_segment_too_short_for_every_path_gets_a_label(corpus):
    edges, train = [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 0.5]], corpus(10, 0)
    strict = TemporalHMM(
        [Normal(covariance_type="diag") for _ in edges], edges, [1, 0, 0], [0, 0, 0.5], max_iter=3
    )
    for segments in train.X:
        segments[0] = segments[0][:2]
    fitted = quick(strict, duration_scale=0).fit(train.X, train.y)
    assert fitted.predict([[np.array([[4.0, -4.0]])]]) == [["pause"]]


def test_stock_and_temporal_models_work_together(corpus):
    train, test = corpus(10, 0), corpus(2, 1)
    stock = DenseHMM([Normal(covariance_type="diag") for _ in range(2)], max_iter=2, random_state=0)
    models = [("stock", stock), ("gmm", TemporalGMM.gaussian(4, max_iter=5))]
    fitted = quick(models, order=3, scoring="viterbi").fit(train.X, train.y)
    assert fitted.predict(test.X, model="gmm") == test.y
    assert np.mean(np.equal(fitted.predict(test.X, model="stock"), test.y)) > 0.7


def test_scikit_learn_reaches_the_inner_models(models, corpus):
    train = corpus(8, 0, length=6)
    estimator = clone(quick(models)).set_params(hmm__n_components=1, models__ldm__n_states=1, rule="sum")
    assert estimator.get_params()["ldm__n_states"] == 1 and models["ldm"].get_params()["n_states"] == 2
    search = GridSearchCV(quick(models["hmm"]), {"models__n_states": [1, 3]}, cv=2).fit(train.X, train.y)
    assert search.best_estimator_.models.get_params()["n_states"] == search.best_params_["models__n_states"]
    assert search.best_score_ > 0.9


def test_one_long_recording_is_divided_to_fit_scales(models, corpus):
    train = corpus(1, 0, noise=3, length=300)
    fitted = quick(models["hmm"]).fit(train.X, train.y)
    assert fitted.scales_["model"].duration != fitted.scales_["model"].language


@pytest.mark.parametrize("labels", [[7], [7, 7], [1, 2]])
def test_the_least_data_trains(models, labels):
    X = [[np.random.default_rng(0).normal(10 * label, 1, (4, 2)) for label in labels]]
    fitted = SegmentClassifier(models).fit(X, [labels])
    assert fitted.predict(X) == [labels]
    assert set(Decoder(fitted).predict(X)[0]) == set(labels)


def test_segments_see_the_frames_before_them_in_their_own_utterance():
    segments = as_segments(*as_utterances([[[[1]], [[2], [3]]], [[[4]], [[5]]]]))
    expected = [[np.nan, np.nan], [1, np.nan], [np.nan, np.nan], [4, np.nan]]
    np.testing.assert_array_equal(segments.batch(2).before[:, :, 0], expected)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([], [], "no utterances"),
        ([[]], [[]], "utterance 0: it holds no segments"),
        ([[np.ones((3, 2)), np.ones((0, 2))]], [["a", "b"]], "utterance 0: segment 1 has no frames"),
        ([[np.ones((3, 2))], [np.ones((3, 5))]], [["a"], ["b"]], "utterance 1: segment 0 has 5 features"),
        ([[np.full((3, 2), np.inf)]], [["a"]], "utterance 0: segment 0, frame 0"),
        ([[np.ones((3, 2))]], [["a", "b"]], "1 segments, but 2 labels"),
        ([[np.ones((3, 2))]], ["a"], "list of labels for each utterance"),
        ([[np.ones((3, 2))]], [[None]], r"y\[0\] holds None"),
        ([[np.ones((3, 2))]], None, "y is missing"),
        ([np.ones((2, 2))], [["a", "b", "c"]], "utterance 0: the transcript is too long"),
        (
            [SimpleNamespace(frames=np.ones((4, 2)), bounds=[[0, 3], [2, 4]])],
            [["a", "b"]],
            "segment 1 has the bounds",
        ),
    ],
)
def test_bad_data_is_named_and_changes_nothing(classifier, corpus, X, y, message):
    fitted, test = copy.copy(classifier), corpus(1, 1)
    with pytest.raises(ValueError, match=message):
        fitted.fit(X, y)
    assert fitted.predict(test.X) == test.y


@pytest.mark.parametrize(
    "option",
    [{"rule": "mean"}, {"weights": [1]}, {"weights": {"x": 1}}, {"order": 0}, {"posterior_scale": 0}],
)
def test_bad_settings_are_named(models, corpus, option):
    train = corpus(1, 0)
    with pytest.raises(ValueError, match=next(iter(option))):
        SegmentClassifier(models, **option).fit(train.X, train.y)
