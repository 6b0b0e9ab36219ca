"""What the EM loop runs over: one batch in memory, or many that are read as they are needed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from thmm_ext.inference.batch import Batch, Float64Array, IndexArray, join
from thmm_ext.inference.statistics import Statistics
from thmm_ext.inference.validation import as_batch

Result = TypeVar("Result")

SAMPLE_FRAMES = 100_000


class Source(ABC):
    """Sequences in batches. Each batch's `numbers` counts its sequences across the whole source."""

    largest: Float64Array | None = (
        None  # each feature's largest symbol, if the alphabet goes beyond this data
    )

    @abstractmethod
    def map(self, function: Callable[[Batch], Result]) -> Iterable[Result]:
        """`function` of each batch, in order. It may be pickled and run on another machine."""

    def sample(self, frames: int = SAMPLE_FRAMES) -> Batch:
        """Sequences of about `frames` frames in all to start from: the same however the source is split."""
        return join(list(self.map(self._picker(frames))))

    def on_sample(self, function: Callable[[Batch], Result], frames: int = SAMPLE_FRAMES) -> Result:
        """`function` of the sample, run where the data is."""
        return function(self.sample(frames))

    def expectation(self, parameters: Any) -> Statistics:
        """The E-step of a `Trainable` record over all batches."""
        total = None
        for part in self.map(parameters.statistics):
            total = parameters.absorb(part if total is None else total + part)
        assert total is not None
        return total

    def _picker(self, frames: int) -> Callable[[Batch], Batch]:
        lengths = np.concatenate(list(self.map(_usable_lengths)))
        order = np.random.default_rng(0).permutation(np.flatnonzero(lengths))
        if not len(order):
            raise ValueError("Every sequence has the weight 0, so there is nothing to fit.")
        longest = max(frames // min(len(order), 10), 1)
        enough = int(np.searchsorted(np.cumsum(np.minimum(lengths[order], longest)), frames)) + 1
        if lengths.sum() <= frames:
            enough, longest = len(order), frames
        return partial(_pick, np.sort(order[:enough]), longest)


def largest_values(source: Source) -> Float64Array:
    """Each feature's largest value, or 0."""
    return np.max(list(source.map(_largest)), axis=0) if source.largest is None else source.largest


def _largest(batch: Batch) -> Float64Array:
    return np.fmax.reduce(batch.frames, axis=0, initial=0).astype(np.float64)


def _usable_lengths(batch: Batch) -> IndexArray:
    return batch.lengths if batch.weights is None else batch.lengths * (batch.weights > 0)


def _pick(chosen: IndexArray, longest: int, batch: Batch) -> Batch:
    numbers = np.arange(len(batch)) if batch.numbers is None else batch.numbers
    return batch.take(np.flatnonzero(np.isin(numbers, chosen)), longest)


class InMemory(Source):
    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def map(self, function: Callable[[Batch], Result]) -> Iterable[Result]:
        return [function(self.batch)]

    def sample(self, frames: int = SAMPLE_FRAMES) -> Batch:
        batch = self.batch
        if len(batch.frames) <= frames and (batch.weights is None or batch.weights.all()):
            return batch
        picked = Source.sample(InMemory(replace(batch, numbers=None)), frames)
        return picked if batch.numbers is None else replace(picked, numbers=batch.numbers[picked.numbers])


class Batches(Source):
    """A corpus that is read one batch at a time, in memory that does not grow with it.

    `batches` can be iterated again and again. Each item is what `fit` takes as `X`, such as a memory-mapped
    array, or a pair of that and its `sample_weight`.
    """

    def __init__(self, batches: Iterable[Any], columns: tuple[str, ...] | None = None) -> None:
        if isinstance(batches, Iterator):
            raise ValueError(
                "Training reads the batches many times, but an iterator gives them only once. "
                "Pass a list, or an object whose __iter__ starts again."
            )
        self.batches, self.columns = batches, columns

    def map(self, function: Callable[[Batch], Result]) -> Iterator[Result]:
        first, n_features, columns = 0, None, self.columns
        for item in self.batches:
            X, weights = item if _is_weighted(item) else (item, None)
            batch = as_batch(X, n_features, weights, columns=columns, first=first)
            batch = replace(batch, numbers=np.arange(first, first + len(batch)))
            first, n_features, columns = first + len(batch), batch.n_features, batch.columns
            yield function(batch)
        if first == 0:
            raise ValueError("X holds no sequences.")


def _is_weighted(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and np.ndim(item[1]) == 1


def is_source(X: Any) -> bool:
    """Whether `X` holds batches rather than sequences."""
    if isinstance(X, Source):
        return True
    if isinstance(X, list | tuple):
        return len(X) > 0 and (getattr(X[0], "ndim", None) == 3 or _is_list_of_sequences(X[0]))
    if _is_dask(X):
        return True
    if (
        isinstance(X, Batch | Iterator | str | bytes | dict)
        or hasattr(X, "ndim")
        or not hasattr(X, "__iter__")
    ):
        return False
    return is_source([next(iter(X), None)])


def _is_dask(X: Any) -> bool:
    return type(X).__module__.startswith("dask.")


def _is_list_of_sequences(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) > 0 and getattr(item[0], "ndim", None) in (2, 3)


def as_source(
    X: Any,
    n_features: int | None = None,
    sample_weight: Any = None,
    priors: Any = None,
    columns: tuple[str, ...] | None = None,
) -> Source:
    """Sequences, or a re-iterable of batches of them, as a source."""
    if not is_source(X):
        return InMemory(as_batch(X, n_features, sample_weight, priors, columns))
    if _is_dask(X) and priors is None:  # by name, since Dask is an extra and a higher layer
        return import_module("thmm_ext.interop.dask").OnWorkers(X, sample_weight, columns)
    if sample_weight is not None or priors is not None:
        raise ValueError(
            "sample_weight and priors go with sequences in memory. To weight a source of batches, "
            "give each batch as a pair (X, sample_weight)."
        )
    return X if isinstance(X, Source) else Batches(X, columns)
