"""What the default's models are trained on, and what it asks of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from thmm_ext.inference.batch import Batch, Float64Array, IndexArray

Part = TypeVar("Part")


@dataclass
class Task:
    batch: Batch
    labels: IndexArray
    cepstra: bool
    seed: int
    trial: bool = False  # whether the model only has to show its worth on held-out data
    parts: dict[Any, Any] = field(default_factory=dict)
    lasting_parts: dict[Any, Any] = field(
        default_factory=dict
    )  # which a trial shares with the final training

    def shared(self, build: Callable[["Task"], Part]) -> Part:
        """What several models need, built once for these sequences."""
        return self._once(self.parts, build)

    def lasting(self, build: Callable[["Task"], Part]) -> Part:
        """What several models need and no label goes into, built once from the first sequences that ask."""
        return self._once(self.lasting_parts, build)

    def _once(self, parts: dict[Any, Any], build: Callable[["Task"], Part]) -> Part:
        if build not in parts:
            parts[build] = build(self)
        return parts[build]

    @property
    def frames_a_class(self) -> float:
        return float(np.median(np.bincount(self.labels, self.batch.lengths)))

    def states(self, most: int, frames_each: int) -> int:
        """As many as a typical sequence can pass through, and a typical class can fill."""
        return int(
            np.clip(min(np.median(self.batch.lengths) / 3, self.frames_a_class / frames_each), 1, most)
        )

    def components(self, most: int, states: int = 1) -> int:
        return int(np.clip(self.frames_a_class / states / 40, 1, most))


class Scoring(Protocol):
    """A trained model of all classes."""

    @property
    def generative(self) -> bool:
        """Whether it is a `Generative` one."""

    def scores(self, batch: Batch) -> Float64Array:
        """(sequences, classes): log-likelihoods a frame, up to a constant for each sequence."""


class Generative(Scoring, Protocol):
    """One with a model for each class and a background. Its scores are ratios to the background."""

    def enrolled(self, batch: Batch, labels: IndexArray) -> Self:
        """A copy in which the classes 0, 1, ... of these sequences follow the others."""
