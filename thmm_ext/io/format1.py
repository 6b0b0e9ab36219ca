"""Files of format 1, which named our classes by their modules and stored all of their attributes.

Its tree is that of format 2 otherwise, so the reader needs only `rename` and `convert`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from thmm_ext.io.kinds import ADDED, KINDS, TORCH_GROUPS

State = dict[str, Any]

# The classes as they were released, under "thmm_ext.". These names never change.
_TAGS = {
    "classify.auto:AutoClassifier": "auto-classifier",
    "classify.auto:AutoSegmentClassifier": "auto-segment-classifier",
    "classify.auto_members:Member": "auto-member",
    "classify.auto_views:View": "feature-transform",
    "classify.calibration:Calibration": "calibration",
    "classify.decoder:Alignment": "alignment",
    "classify.decoder:Decoder": "decoder",
    "classify.decoder:Hypothesis": "hypothesis",
    "classify.decoder_search:DecoderScales": "decoder-scales",
    "classify.decoder_search:Mix": "decoder-weights",
    "classify.neural:NeuralClassifier": "neural-classifier",
    "classify.neural:NeuralScorer": "neural-scorer",
    "classify.neural_inputs:Distortion": "feature-augmentation",
    "classify.neural_inputs:Units": "standardizer",
    "classify.neural_network:Design": "network-design",
    "classify.neural_network:Network": "tdnn",
    "classify.segment:SegmentClassifier": "segment-classifier",
    "classify.segment_context:InContext": "in-context",
    "classify.segment_graph:Combination": "segment-combination",
    "classify.segment_graph:Scales": "segment-scales",
    "classify.segment_scorers:PerLabel": "per-label",
    "classify.sequence:SequenceClassifier": "sequence-classifier",
    "classify.sequence_combined:CombinedClassifier": "combined-classifier",
    "classify.verification:Threshold": "threshold",
    "emissions.affine:Scatter": "scatter",
    "emissions.conditional:ConditionalEmission": "conditional-emission",
    "emissions.custom:Unsummarized": "unsummarized",
    "emissions.diagonal:Moments": "diagonal-moments",
    "emissions.families:Extent": "extent",
    "emissions.history:CategoricalHistory": "categorical-history",
    "emissions.layers:Convolution": "convolution",
    "emissions.layers:Layer": "tdnn-layer",
    "emissions.neural:NeuralNormal": "neural-normal",
    "emissions.stack:NormalStack": "normal-stack",
    "emissions.temporal:AutoregressiveNormal": "autoregressive-normal",
    "emissions.temporal:TemporalCategorical": "temporal-categorical",
    "inference.semimarkov_graph:Automaton": "automaton",
    "inference.semimarkov_search:LabelChains": "label-chains",
    "inference.statistics:Statistics": "statistics",
    "interop.rows:AsRows": "as-rows",
    "models.durations:LogGaussianDurations": "log-gaussian-durations",
    "models.ldm:LinearDynamicModel": "ldm",
    "models.mgram:MGram": "n-gram",
    "models.quantizer:Quantizer": "quantizer",
    "models.recipe:Recipe": "recipe",
    "models.selection:Choice": "size-choice",
    "models.temporal_gmm:TemporalGMM": "temporal-gmm",
    "models.temporal_hmm:TemporalHMM": "temporal-hmm",
    "speech.features:FrontEnd": "front-end",
    "speech.trained:AudioClassifier": "audio-classifier",
    "training.em:History": "history",
}
# These attributes are fields without their underscore.
_PRIVATE = ("_floors", "_held", "_initialized", "_recipe", "_summaries", "_summarized_under", "_waiting")
_FRONT_END = {"silence": "keep", "listens_for": "steady", "invertible": False}
_DESIGN = {"cells": "n_states", "most_work": "max_multiplications", "distortion": "augmentation"}


def _renamed(state: State, **new: str) -> State:
    return {new.get(name, name): value for name, value in state.items()}


def _verifier(state: State) -> State:
    return {"threshold_": None, "out_of_set_": None} | state if "classes_" in state else state


def _auto(state: State) -> State:
    if "classes_" not in state:
        return state
    return _verifier(state) | {"generative_weights_": {}, "order_": np.arange(len(state["classes_"]))}


# From an object's released attributes to its fields, where they differ.
_CONVERTERS: dict[str, Callable[[State], State]] = {
    "auto-classifier": _auto,
    "auto-member": lambda state: _renamed(state, view="transform") | {"ridge": 0.0},
    "combined-classifier": _verifier,
    "decoder-scales": lambda state: _renamed(state, first="first_pass", mix="weights"),
    "decoder-weights": lambda state: _renamed(state, weights="acoustic"),
    "feature-transform": lambda state: _renamed(state, units="standardizer", shortest="min_length"),
    "front-end": lambda state: _FRONT_END | state,
    "network-design": lambda state: _renamed(state, **_DESIGN) | {"taps": 5},
    "neural-scorer": lambda state: _renamed(state, units_="standardizer_"),
    "sequence-classifier": lambda state: {"calibration": None} | _verifier(state),
    "threshold": lambda state: _renamed(state, ratio="score", floor="likelihood") | {"ranges": 0.0},
}


def convert_header(header: State) -> None:
    if "audio" in header:
        header["audio"]["front_end"] = _FRONT_END | header["audio"]["front_end"]


def rename(name: str) -> str:
    """The tag of a released class of ours. Any other class keeps its name."""
    return _TAGS.get(name.removeprefix("thmm_ext."), name)


def convert(tag: str, attributes: State) -> State:
    """The state of an object of this tag, or of a user's subclass, from the attributes that were stored."""
    fields = KINDS[tag].attributes
    groups = {name: group for group in TORCH_GROUPS for name in attributes.get(group, ())}
    flat = {name: value for name, value in attributes.items() if name not in TORCH_GROUPS}
    flat |= {name: attributes[group][name] for name, group in groups.items() if name != "_device"}
    state: State = {ADDED: {}}
    for name, value in _CONVERTERS.get(tag, dict)(flat).items():
        if (field := name[1:] if name in _PRIVATE else name) in fields or name.isdigit():
            state[field] = value
        elif name in groups:
            state[ADDED].setdefault(groups[name], {})[name] = value
        else:
            state[ADDED][name] = value
    return state
