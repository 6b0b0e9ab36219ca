"""One small model of each kind, and the files that later releases must still open.

`python -m tests.saving.examples` saves the kinds that have no file yet, with their scores before and
after more training. A file stands for those that users hold, so replace one, by deleting it first, only if no
release has written its like.
"""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pomegranate.distributions import Exponential, Gamma, IndependentComponents, Normal, Uniform
from pomegranate.gmm import GeneralMixtureModel
from sklearn.base import clone

import thmm_ext as te
from tests.parameters.kinds import Level
from thmm_ext.neural.network import DESIGNS
from thmm_ext.speech import AudioClassifier, FrontEnd

FILES = Path(__file__).parent / "files"
LABELS = ["a", "b", "c"] * 4
QUICK = {"max_iter": 3, "random_state": 0}


def frames():
    """Twelve sequences of two features, from no generator whose stream could change."""
    t = np.arange(16)[:, None]
    return [2.5 + np.sin(t * t * [0.37, 0.91] + i) + np.cos(t * (0.3 + i % 3)) + i % 3 for i in range(12)]


def symbols():
    return [(x[:, :1] * 7).astype(int) % 3 for x in frames()]


def utterances():
    return [np.split(np.vstack(frames()[i : i + 3]), 6) for i in range(10)]


def small_gmm():
    return te.TemporalGMM.gaussian(2, **QUICK)


def small_design(name):
    return replace(DESIGNS[name], width=4, batch=64)


def mixed():
    pair = IndependentComponents([Exponential(), Normal(covariance_type="diag")])
    return te.TemporalHMM([Normal(), te.AutoregressiveNormal(2), te.TemporalGMM([Normal(), pair])], **QUICK)


def segment_classifier():
    hmm = te.TemporalHMM.gaussian(2, 2, topology="left-right", **QUICK)
    y = [["abc"[(i + k // 2) % 3] for k in range(6)] for i in range(10)]
    network = te.NeuralScorer(small_design("segments"), 0.05)
    models = {"hmm": hmm, "ldm": te.LinearDynamicModel(1, **QUICK), "network": network}
    return te.SegmentClassifier(models, weights="equal").fit(utterances(), y)


class Drift(Level):
    rho = 0.5


class OwnHMM(te.TemporalHMM):
    pass


def own_classes():
    model = OwnHMM([Drift(), normal(3.0)], **QUICK)
    model.note = "mine"
    model.register_buffer("extra", torch.ones(2))
    return model.fit(frames())


def normal(mean, **options):
    return Normal([mean, mean + 0.5], [1.0, 2.0], "diag", **options)


def edge_by_edge():
    model, a, b = te.TemporalHMM(**QUICK), normal(2.0), normal(4.0, frozen=True)
    model.add_distributions([a, b])
    a.means.frozen = True
    for edge in [
        (model.start, a, 1),
        (a, a, 0.6),
        (a, b, 0.4),
        (b, a, 0.2),
        (b, b, 0.7),
        (b, model.end, 0.1),
    ]:
        model.add_edge(*edge)
    return model.fit(frames())


def edited_stack():
    model = small_gmm().fit(frames())
    model.distributions[0].means += 0.25
    return model


def pending(model):
    model.fit(frames()).summarize(frames()[:6])
    return model


def families():
    tied, mixture = Normal(), GeneralMixtureModel([normal(3.0), Exponential()])
    return te.TemporalHMM([tied, Gamma(), mixture, Uniform(), tied], **QUICK)


def in_context():
    y = [["abc"[(i + k // 2) % 3] for k in range(6)] for i in range(10)]
    scorer = te.InContext(te.TemporalHMM.gaussian(1, **QUICK), fewest=10)
    return te.SegmentClassifier({"context": scorer}).fit(utterances(), y)


def verifier():
    classifier = te.SequenceClassifier(small_gmm(), adapt=True).fit(frames(), LABELS)
    return classifier.calibrate(frames(), LABELS).fit_threshold(frames(), [*LABELS[:-2], "z", "z"])


KINDS = {
    "gmm": lambda: te.TemporalGMM.gaussian(3, temporal=False, **QUICK).fit(frames()),
    "temporal-gmm": lambda: te.TemporalGMM.gaussian(3, "full", **QUICK).fit(frames()),
    "temporal-hmm": lambda: te.TemporalHMM.gaussian(2, 2, "left-right", **QUICK).fit(frames()),
    "shared-hmm": lambda: te.TemporalHMM.gaussian(2, 3, shared=True, **QUICK).fit(frames()),
    "timed-hmm": lambda: te.TemporalHMM.gaussian(2, max_duration=4, **QUICK).fit(frames()),
    "discrete-hmm": lambda: te.TemporalHMM.discrete(2, 3, **QUICK).fit(symbols()),
    "mixed-hmm": lambda: mixed().fit(frames()),
    "ldm": lambda: te.LinearDynamicModel(2, **QUICK).fit(frames()),
    "quantizer": lambda: te.Quantizer(4, random_state=0).fit(frames()),
    "sequence-classifier": lambda: te.SequenceClassifier(small_gmm()).fit(frames(), LABELS),
    "adapted-classifier": lambda: te.SequenceClassifier(small_gmm(), adapt=True).fit(frames(), LABELS),
    "combined-classifier": lambda: te.CombinedClassifier([small_gmm(), small_gmm()]).fit(frames(), LABELS),
    "auto-classifier": lambda: te.auto().fit(frames()[:3], LABELS[:3]),
    "neural-classifier": lambda: te.NeuralClassifier(small_design("frames"), 0.05).fit(frames(), LABELS),
    "audio-classifier": lambda: AudioClassifier(
        FrontEnd(n_cepstra=1, delta_order=1), build("sequence-classifier")
    ),
    "segment-classifier": segment_classifier,
    "own-classes": own_classes,
    "edge-by-edge-hmm": edge_by_edge,
    "edited-stack": edited_stack,
    "neural-hmm": lambda: te.TemporalHMM([te.NeuralNormal(width=2, steps=2)], **QUICK).fit(frames()),
    "pending-hmm": lambda: pending(te.TemporalHMM.gaussian(2, 2, **QUICK)),
    "pending-families": lambda: pending(families()),
    "pending-ldm": lambda: pending(te.LinearDynamicModel(1, fixed=["transition_offsets"], **QUICK)),
    "context-segment-classifier": in_context,
    "threshold-classifier": verifier,
}
# A clone of these trains to another result than in the release: its random start differs, or it keeps an edit.
UNSTABLE_START = (
    "mixed-hmm",
    "neural-hmm",
    "pending-families",
    "own-classes",
    "pending-hmm",
    "edge-by-edge-hmm",
)


def scores(kind, model):
    if kind == "quantizer":
        return np.ravel(model.transform(frames()[:2]))
    if kind.endswith("segment-classifier"):
        decoded = te.Decoder(model).decode(frames()[:2])
        return np.append(model.predict_proba(utterances()[:1]), [one.score for one in decoded])
    if kind == "audio-classifier":
        return np.append(scores("sequence-classifier", model.classifier), model.front_end.to_seconds(100))
    if kind.endswith("classifier"):
        return np.ravel(model.predict_log_proba(frames()[:4]))
    return model.log_probability((symbols() if kind == "discrete-hmm" else frames())[:4]).numpy()


def build(kind):
    with warnings.catch_warnings(action="ignore"):
        return KINDS[kind]()


def after_training(kind, path):
    """A saved model's scores after an update from its pending statistics, after `fit`, and after a new fit."""
    X, (updated, model) = symbols() if kind == "discrete-hmm" else frames(), (te.load(path), te.load(path))
    updated.from_summaries()
    with warnings.catch_warnings(action="ignore"):
        models = {"updated": updated, "continued": model.fit(X)}
        models |= {} if kind in UNSTABLE_START else {"cloned": clone(model).fit(X)}
    return {name: scores(kind, model).tolist() for name, model in models.items()}


MODELS = [kind for kind in KINDS if not kind.endswith(("classifier", "quantizer"))]


def write_missing():
    for kind in KINDS:
        if not (path := FILES / f"{kind}.thmm").exists():
            te.save(model := build(kind), path)
            path.with_suffix(".json").write_text(json.dumps(scores(kind, model).tolist()) + "\n")
        if kind in MODELS and not (record := path.with_suffix(".training.json")).exists():
            record.write_text(json.dumps(after_training(kind, path)) + "\n")


if __name__ == "__main__":
    from tests.saving import examples  # so that files name its classes by this module, not by __main__

    examples.write_missing()
