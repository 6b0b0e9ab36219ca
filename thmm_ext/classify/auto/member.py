"""What the default's models are trained on, and the interface that they have."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from thmm_ext.inference.batch import Batch, Float64Array, IndexArray

Part = TypeVar("Part")


@dataclass
class TrainingSet:
    batch: Batch
    labels: IndexArray
    cepstra: bool
    seed: int
    in_fold: bool = False  # in cross-validation a model may be trained for less long
    cache: dict[Any, Any] = field(default_factory=dict)
    unsupervised_cache: dict[Any, Any] = field(default_factory=dict)  # shared by the folds and the whole

    def cached(self, build: Callable[["TrainingSet"], Part], unsupervised: bool = False) -> Part:
        """What several models need, built once for these sequences or, if it uses no labels, once for all."""
        cache = self.unsupervised_cache if unsupervised else self.cache
        if build not in cache:
            cache[build] = build(self)
        return cache[build]

    @property
    def frames_per_class(self) -> float:
        return float(np.median(np.bincount(self.labels, self.batch.lengths)))

    def n_states(self, most: int, frames_each: int) -> int:
        """As many as a typical sequence can pass through, and a typical class can train."""
        possible = min(np.median(self.batch.lengths) / 3, self.frames_per_class / frames_each)
        return int(np.clip(possible, 1, most))


class Member(Protocol):
    """A trained model of all classes."""

    @property
    def generative(self) -> bool:
        """Whether its scores are ratios to a UBM, and it can enrol.

        Then `enrolled(batch, labels)` gives a copy in which the classes 0, 1, ... of `batch` follow the others.
        """

    def scores(self, batch: Batch) -> Float64Array:
        """(sequences, classes): per-frame log-likelihoods, up to a constant for each sequence."""
