"""The base class of our own conditional emissions, whose four methods their `Family` serves."""

from typing import Any, ClassVar

import numpy as np
import torch

from thmm_ext.emissions.conditional import ConditionalEmission
from thmm_ext.emissions.family import Family
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import widened
from thmm_ext.inference.batch import FLOAT64
from thmm_ext.inference.validation import as_array
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Parameters, Scope
from thmm_ext.parameters.update import Update


class CompiledEmission(ConditionalEmission):
    family: ClassVar[type[Family]]
    _summaries: Any = None
    _within: tuple[Scope, Update] | None = None  # the place in a model, and its M-step, while that calls this

    def _frames(self, X: Any, past: Any) -> Frames:
        values, earlier = (np.ascontiguousarray(as_array(array), np.float64) for array in (X, past))
        if values.ndim != 2 or earlier.shape != (len(values), self.order, self.d or values.shape[1]):
            raise ValueError(
                f"X must be (n, d) and past (n, {self.order}, d), not {values.shape} and {earlier.shape}."
            )
        return Frames(values, bool(np.isnan(values).any()), lambda order: earlier)

    def _read(self, scope: Scope | None = None) -> Reader:
        reader = Reader()
        reader.finish(Parameters, self.family.node(self, reader, scope or Scope()), self.d)
        return reader

    def _group(self, parameters: Parameters | None = None) -> Family:
        parameters = parameters or self._read().parameters
        if parameters.lacks(parameters.root):
            raise ValueError(f"This {self.name} has no parameters yet. Train it, or give them all.")
        return self.family([parameters.root], [self.name], parameters)

    def _fill(self, frames: Frames) -> None:
        """Give placeholders to the parameters that have no value."""
        if (old := (reader := self._read()).parameters).lacks(old.root):
            guesses = self.family.placeholders(old.root, frames, old)
            reader.write(old.filled(guesses).replace(n_features=frames.values.shape[1]))

    def log_probability(self, X: Any, past: Any) -> torch.Tensor:
        scores = self._group().evaluate(self._frames(X, past), FLOAT64, 1)[:, 0]
        return torch.tensor(scores, device=self.device)

    def summarize(self, X: Any, past: Any, sample_weight: Any = None) -> None:
        self._fill(frames := self._frames(X, past))
        group, weights = (
            self._group(),
            np.ones(len(frames)) if sample_weight is None else as_array(sample_weight),
        )
        added = group.statistics(
            group.accumulate(None, frames, widened(weights.reshape(-1, 1), FLOAT64)), FLOAT64
        )
        self._summaries = added if self._summaries is None else self._summaries + added

    def from_summaries(self) -> None:
        if self._summaries is not None:
            scope, outer = self._within or (None, None)
            update = Update((reader := self._read(scope)).parameters)
            if outer is not None:
                update.starting, update.smoothed = outer.starting, outer.smoothed
            self._group(update.old).collect(self._summaries, update)
            reader.write(update.finish())
            self._summaries = None
            if outer is not None:
                outer.log_prior += update.log_prior

    def _reset_cache(self) -> None:
        self._summaries = None

    def sample(self, past: Any, generator: torch.Generator | None = None) -> torch.Tensor:
        seed = torch.randint(2**62, (), generator=generator, device=getattr(generator, "device", None))
        rng = np.random.default_rng(int(seed))
        return torch.tensor(self._group().draw(0, len(past), as_array(past), rng), device=self.device)
