"""One generative model a class: training them side by side, and scoring with all of them."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone
from tqdm import tqdm

from thmm_ext.emissions.floors import placeholder_moments
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import CPU, Batch, Float64Array, IndexArray
from thmm_ext.inference.threads import in_parallel, parallel_map
from thmm_ext.models.base import SequenceModel, quietly
from thmm_ext.models.markov import MarkovModel
from thmm_ext.training.em import QUIET_SECONDS

TYPICAL_FRAMES = 2000  # of each class, to estimate the variance within classes


def fresh(model: Any) -> SequenceModel:
    """An untrained copy of one of our models, or our equivalent of a stock one."""
    if isinstance(model, SequenceModel):
        return clone(model)
    from thmm_ext.models.conversion import from_pomegranate

    return from_pomegranate(copy.deepcopy(model))


def fit_per_class(model: Any, batch: Batch, labels: IndexArray, n_classes: int) -> list[SequenceModel]:
    """A copy of `model` fitted to the sequences of each class. Every class must have one."""
    members = np.split(
        np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels, minlength=n_classes))[:-1]
    )
    template = fresh(model)
    typical = typical_variance(batch, members) if isinstance(template, MarkovModel) else None
    seeds = _seeds(template.random_state, n_classes)
    # The largest go first, so that no thread is left with a long one at the end.
    order = np.argsort([-batch.lengths[rows].sum() for rows in members], kind="stable")

    with tqdm(
        desc="classes", total=n_classes, leave=False, delay=QUIET_SECONDS, disable=in_parallel() or None
    ) as bar:

        def fit(k: int) -> SequenceModel:
            own = fresh(model)
            own.random_state = seeds[k]
            if typical is not None:
                own.typical_variance = typical
            with quietly():  # a rare class leaves states without frames, and that is no news
                own.fit(replace(batch.take(members[k]), stacked=False))
            bar.update()
            return own

        fitted = parallel_map(fit, order.tolist())
    return [fitted[place] for place in np.argsort(order)]


def _seeds(random_state: Any, n: int) -> list[Any]:
    """Threads cannot share a generator, so each class gets a seed from it. A plain seed serves them all."""
    if isinstance(random_state, np.random.Generator | np.random.RandomState):
        return arguments.generator(random_state).integers(2**31, size=n).tolist()
    return [random_state] * n


def typical_variance(batch: Batch, members: Sequence[IndexArray]) -> Float64Array:
    """Each feature's variance within a class, as the median over classes."""
    lengths, variances = batch.lengths, []
    for rows in members:
        few = rows[:: max(int(lengths[rows].sum()) // TYPICAL_FRAMES, 1)]
        variances.append(placeholder_moments(batch.take(few, TYPICAL_FRAMES).frames)[1])
    return np.median(variances, axis=0)


def score_per_class(models: Sequence[Any], batch: Batch, best_path: bool = False) -> Float64Array:
    """(sequences, classes): log-likelihoods or, for chain models if `best_path`, those of the best paths."""
    batch = replace(batch, device=CPU)

    def score(model: Any) -> Float64Array:
        if best_path and isinstance(model, MarkovModel):
            return model.best_path_log_probability(batch).numpy()
        return model.log_probability(batch).numpy(force=True)

    # Few classes would leave threads idle, and a small batch is scored before a thread wakes.
    side_by_side = len(models) >= 8 and batch.frames.size >= 8192
    return np.column_stack(parallel_map(score, models) if side_by_side else list(map(score, models)))
