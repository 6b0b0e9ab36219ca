"""The estimator and the front end that the options of `thmm train` stand for."""

from argparse import Namespace
from typing import Any

import thmm_ext as te
from thmm_ext.speech import FrontEnd


def front_end(options: Namespace, sample_rate: int) -> FrontEnd:
    if options.model == ["auto"]:
        return FrontEnd.auto(sample_rate, options.segments)
    return FrontEnd.phone(sample_rate) if options.segments else FrontEnd.speaker(sample_rate)


def classifier(options: Namespace) -> Any:
    if options.model == ["auto"]:
        found = te.auto(options.segments, cepstra=True, random_state=options.seed)
        return found.set_params(rule=options.rule) if options.segments else found
    models = {name: _model(name, options) for name in options.model}
    if options.segments:
        from thmm_ext.classify.segment import PAPER

        settings = PAPER if options.paper else {}
        return te.SegmentClassifier(models, options.rule, random_state=options.seed, **settings)
    if len(models) > 1:
        return te.CombinedClassifier(models, options.rule, random_state=options.seed)
    return te.SequenceClassifier(*models.values())


def _model(name: str, options: Namespace) -> Any:
    iterations = 10 if name.endswith("gmm") else 20  # more did not help mixtures on held-out recordings
    common = {"max_iter": options.iterations or iterations, "random_state": options.seed}
    if name == "ldm":
        beside_hmm = any(other.endswith("hmm") for other in options.model)
        return te.LinearDynamicModel(12 if beside_hmm else options.states or 12, **common)
    temporal = name.startswith("temporal")
    if name.endswith("gmm"):
        return te.TemporalGMM.gaussian(options.components or 32, temporal=temporal, **common)
    states = options.states or (3 if options.segments else 5)
    return te.TemporalHMM.gaussian(states, options.components or 4, options.topology, temporal, **common)
