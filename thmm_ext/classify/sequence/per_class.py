"""One generative model per class: training them in parallel, and scoring with all of them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from pomegranate.gmm import GeneralMixtureModel
from sklearn.base import clone

from thmm_ext._progress import Step
from thmm_ext.classify.errors import naming
from thmm_ext.classify.sequence.data import ClassData, in_memory
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import CPU, Batch, Float64Array, IndexArray
from thmm_ext.inference.threads import in_parallel, parallel_map
from thmm_ext.models.base import SequenceModel, quietly
from thmm_ext.models.conversion import from_pomegranate
from thmm_ext.models.markov.model import MarkovModel
from thmm_ext.training.effort import briefly
from thmm_ext.training.sources import Source, largest_values


class Scored(NamedTuple):
    scores: Float64Array  # (sequences, classes): log-likelihoods
    lengths: IndexArray
    numbers: IndexArray  # what errors call each sequence
    ubm: Float64Array  # (sequences, 1): log-likelihoods under the UBM, for verification; otherwise no columns
    ranges: Float64Array  # (sequences, features) likewise


def fresh(model: Any) -> SequenceModel:
    """An untrained copy of one of our models, or our equivalent of a stock one."""
    return clone(model) if isinstance(model, SequenceModel) else as_ours(model)


def as_ours(model: Any) -> SequenceModel:
    """A copy of a model with its parameters. A stock mixture stays one of independent frames."""
    if isinstance(model, SequenceModel):
        return copy.deepcopy(model)  # its Gaussians stay stacked, which makes further copies cheap
    plain = isinstance(model, GeneralMixtureModel)
    return from_pomegranate(model, temporal=False) if plain else from_pomegranate(model)


def fit_per_class(model: Any, batch: Batch, labels: IndexArray, n_classes: int) -> list[SequenceModel]:
    """A copy of `model` fitted to the sequences of each class. Every class must have one."""
    data = in_memory(batch, labels, n_classes)
    return fit_classes(model, data, data.typical_variance(), largest_symbols(model, data))


def fit_classes(
    model: Any, data: ClassData, typical: Float64Array, largest: Float64Array, random_state: Any = None
) -> list[SequenceModel]:
    """`typical` variances and `largest` symbols are those of all classes. `random_state` is a fallback."""
    seeds = class_seeds(model, random_state, len(data))

    def fit(k: int) -> SequenceModel:
        return fit_one(model, data.source(k), largest, seeds[k], typical)

    return each_class(fit, data)


def largest_symbols(model: Any, data: ClassData) -> Float64Array:
    """Each feature's largest value if the model has symbols to count, or else zeros."""
    return largest_values(data.pooled) if holds_symbols(model) else np.zeros(data.n_features)


def holds_symbols(model: Any) -> bool:
    return _record(model).root.has("symbols")


def uses_inputs(model: Any) -> bool:
    return bool(_record(model).input_choices)


def order_of(model: Any) -> int:
    """The most earlier frames that any emission of the model depends on."""
    return getattr(_record(model), "order", 0)


def _record(model: Any) -> Any:
    return (model if isinstance(model, SequenceModel) else as_ours(model))._read().parameters


def fit_one(
    model: Any, source: Source, largest: Float64Array, seed: Any, typical: Any = None
) -> SequenceModel:
    """A fresh model fitted with every symbol up to each feature's `largest`, though the source may lack some."""
    own, source = fresh(model), copy.copy(source)
    own.random_state, source.largest = seed, largest
    if isinstance(own, MarkovModel) and typical is not None:
        own.typical_variance = typical
    with briefly():
        return own.fit(source)


def each_class(train: Callable[[int], SequenceModel], data: ClassData) -> list[SequenceModel]:
    """`train(k)` for each class k, in parallel."""
    # The largest go first, so that no thread is left with a long one at the end.
    order = np.argsort(-data.frames, kind="stable")
    with Step("classes", len(data), hidden=in_parallel()) as bar:

        def one(k: int) -> SequenceModel:
            # A rare class is expected to leave states without frames, so that is not warned of.
            with quietly(), naming(f"class {data.names[k]!r}" if data.names else None):
                model = train(k)
            bar.update()
            return model

        fitted = parallel_map(one, order.tolist())
    return [fitted[place] for place in np.argsort(order)]


def class_seeds(model: Any, fallback: Any, n: int) -> list[Any]:
    """Threads cannot share a generator, so each class gets a seed from it. A plain seed serves them all."""
    if (random_state := _record(model).root.settings["random_state"]) is None:
        random_state = fallback
    if isinstance(random_state, np.random.Generator | np.random.RandomState):
        return arguments.generator(random_state).integers(2**31, size=n).tolist()
    return [random_state] * n


def score_per_class(models: Sequence[Any], batch: Batch, best_path: bool = False) -> Float64Array:
    """(sequences, classes): log-likelihoods or, for chain models if `best_path`, those of the best paths."""
    batch = replace(batch, device=CPU)

    def score(model: Any) -> Float64Array:
        if best_path and isinstance(model, MarkovModel):
            return model.best_path_log_probability(batch).numpy()
        with torch.no_grad():
            return model.log_probability(batch).numpy(force=True)

    # Few classes would leave threads idle, and a small batch is scored before a thread wakes.
    parallel = len(models) >= 8 and batch.frames.size >= 8192
    return np.column_stack(parallel_map(score, models) if parallel else list(map(score, models)))
