"""Maximum mutual information training of one model a class, whether of sequences or of segments."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from thmm_ext.classify.per_class import score_per_class
from thmm_ext.classify.weights import typical_margin
from thmm_ext.emissions import stock
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.threads import parallel_map, stop_if_interrupted
from thmm_ext.models.base import SequenceModel
from thmm_ext.models.revision import exact_statistics, revise
from thmm_ext.training.adaptation import held_parameters
from thmm_ext.training.mmi import ExtendedBaumWelch

ITERATIONS = 4
PARTS = ("means", "weights", "chain")  # variances fit the training speakers, and then fail on new ones
LEAD = 4.0  # nats by which the best class typically leads, once the scores are scaled
DAMPING, BALLAST = 2.0, 10.0
RETREATS = 4  # times that a step which lowers the objective is tried again, at a quarter of its size
NEGLIGIBLE = 1e-3  # of a class's largest error: sequences with less are left out of its statistics


class Discriminated(NamedTuple):
    models: list[SequenceModel]
    objective: list[float]  # the mean log posterior of the right class: at the start and after each step
    scale: float


def train_mmi(
    models: Sequence[SequenceModel],
    batch: Batch,
    labels: IndexArray,
    log_priors: Any = 0.0,
    iterations: int = ITERATIONS,
    scale: float | None = None,
    parts: Any = PARTS,
) -> Discriminated:
    """Copies of `models` under which softmax(scale * log-likelihoods + log_priors) favours `labels` more.

    `log_priors` is (classes,), or (sequences, classes) where context such as a duration also speaks.
    Training ends early when no step raises the objective.
    """
    held, rounds = held_parameters("parts", parts), arguments.count("iterations", iterations)
    if any(getattr(model, "scoring", None) == "chain" for model in models):
        raise ValueError('MMI training raises likelihoods, so it does not apply with scoring="chain".')
    if scale is not None and not arguments.amount("scale", scale):
        raise ValueError("scale must be above 0.")
    rows, models = np.arange(len(batch)), list(models)
    weights = np.ones(len(batch)) if batch.weights is None else batch.weights
    scores = score_per_class(models, batch)
    if not (possible := np.isfinite((scores + log_priors)[rows, labels])).all():
        raise ValueError(
            f"{batch.name(int(possible.argmin()))} has probability 0 under its own class. Leave it out."
        )
    factor = scale or LEAD / (typical_margin(scores) if len(models) > 1 else 1.0)

    def judged(scores: Float64Array) -> tuple[float, Float64Array]:
        logs = log_softmax(factor * scores + log_priors, axis=1)
        errors = -np.exp(logs)
        errors[rows, labels] = -np.expm1(logs[rows, labels])
        return float(np.average(logs[rows, labels], weights=weights)), errors * weights[:, None]

    value, errors = judged(scores)
    objective, damping = [value], DAMPING
    for _ in range(rounds):
        observed = parallel_map(partial(_both_sides, batch), list(zip(models, errors.T, strict=True)))
        for _ in range(RETREATS + 1):
            step = partial(_stepped, ExtendedBaumWelch(damping, BALLAST), held)
            tried = parallel_map(step, list(zip(models, observed, strict=True)))
            value, new_errors = judged(score_per_class(tried, batch))
            if value >= objective[-1]:
                break
            damping *= 4
        if not value > objective[-1]:
            break
        models, errors = tried, new_errors
        objective.append(value)
    return Discriminated(models, objective, factor)


def _both_sides(batch: Batch, job: tuple[SequenceModel, Float64Array]) -> list[Any]:
    """Statistics of the sequences that a class should claim more, and of those it should claim less."""
    stop_if_interrupted()
    model, errors = job
    sides = []
    for weights in (errors, -errors):
        chosen = np.flatnonzero(weights > NEGLIGIBLE * np.abs(errors).max())
        part = replace(batch.take(chosen), weights=weights[chosen], stacked=False)
        sides.append(exact_statistics(model, part) if len(chosen) else None)
    seen = sides[0] or sides[1]
    return [] if seen is None else [side or seen * 0.0 for side in sides]


def _stepped(rule: ExtendedBaumWelch, held: frozenset[str], job: tuple[SequenceModel, Any]) -> SequenceModel:
    model, observed = job
    stepped = stock.copied(model)
    if observed:
        revise(stepped, model, observed, rule, held)
    return stepped
