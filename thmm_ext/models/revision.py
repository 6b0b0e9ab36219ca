"""Updating any trained model by a rule of `training.rules`, and MAP adaptation with it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from thmm_ext.emissions import stock
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch
from thmm_ext.inference.statistics import Statistics, total
from thmm_ext.inference.threads import stop_if_interrupted
from thmm_ext.models import estimators
from thmm_ext.models.base import SequenceModel
from thmm_ext.models.ldm import LinearDynamicModel
from thmm_ext.models.markov import MarkovModel
from thmm_ext.training import ldm_update, rules
from thmm_ext.training.adaptation import MaximumAPosteriori, held_parameters
from thmm_ext.training.sources import Source

Model = TypeVar("Model", bound=SequenceModel)


def exact_statistics(model: SequenceModel, batch: Batch) -> Statistics:
    """The E-step of the likelihood itself, whichever estimator first trained the model."""
    batch = model._batch(batch)
    if isinstance(model, MarkovModel):
        statistics = estimators.expect(model.network(), batch)[1]
    else:
        statistics = model._expect(batch)[1]
    return Statistics(statistics, frames=batch.weighted_frames)


def revise(
    model: SequenceModel, anchor: Any, observed: Sequence[Statistics], rule: rules.Rule, held: frozenset[str]
) -> None:
    """One M-step of `model` from statistics observed under it. The rule leans on `anchor`."""
    if isinstance(model, MarkovModel):
        network = anchor.network()
        new = rules.of_chain(network.chain, len(network.firsts), observed, rule)
        new["emissions"] = rules.of_emissions(
            network.emissions, [each["emissions"] for each in observed], rule
        )
        settings = replace(model._settings(), smoothing=0.0, held=held, has_prior=True)
        model._maximize(Statistics(states=new), set(), settings)
    elif not isinstance(model, LinearDynamicModel):
        raise ValueError(f"A {type(model).__name__} can only be trained by its own fit.")
    elif not model.frozen:
        present, limits = model._system().parameters, model._rules()
        new = rules.of_system(anchor._system().parameters, present, observed, rule)
        model._assign(ldm_update.update(present, new, limits._replace(fixed=(*limits.fixed, *held))))


def adapted(background: Model, source: Source, relevance: float, parts: Any, iterations: int) -> Model:
    """A copy of `background`, moved toward the data as far as the data warrants."""
    held, relevance = held_parameters("adapt", parts), arguments.amount("relevance", relevance)
    if not relevance:
        raise ValueError("relevance must be above 0. To leave the background behind, fit a copy of it.")
    rule = MaximumAPosteriori(relevance, 0.0 if "means" in held else relevance)
    # Other threads adapt the same background, so it is only ever copied.
    model = stock.copied(background)
    anchor = model if arguments.count("iterations", iterations) == 1 else stock.copied(background)
    model._reset_cache()
    model.history = None
    for _ in range(iterations):
        stop_if_interrupted()
        statistics = total(source.map(partial(exact_statistics, model)))
        if not statistics["frames"] > 0:
            raise ValueError("Every sequence has the weight 0, so there is nothing to adapt to.")
        revise(model, anchor, [statistics], rule, held)
    return model
