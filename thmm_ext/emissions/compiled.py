"""The base class of our own conditional emissions, whose four methods their `Family` serves."""

from typing import Any

import numpy as np
import torch

from thmm_ext.emissions.conditional import ConditionalEmission
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.served import Served
from thmm_ext.inference.batch import FLOAT64
from thmm_ext.inference.validation import as_array


class CompiledEmission(Served, ConditionalEmission):
    def _frames(self, X: Any, past: Any) -> Frames:
        values, earlier = (np.ascontiguousarray(as_array(array), np.float64) for array in (X, past))
        if values.ndim != 2 or earlier.shape != (len(values), self.order, self.d or values.shape[1]):
            raise ValueError(
                f"X must be (n, d) and past (n, {self.order}, d), not {values.shape} and {earlier.shape}."
            )
        return Frames(values, bool(np.isnan(values).any()), lambda order: earlier)

    def log_probability(self, X: Any, past: Any) -> torch.Tensor:
        scores = self._group().evaluate(self._frames(X, past), FLOAT64, 1)[:, 0]
        return torch.tensor(scores, device=self.device)

    def summarize(self, X: Any, past: Any, sample_weight: Any = None) -> None:
        frames = self._frames(X, past)
        self._summarize(frames, np.ones(len(frames)) if sample_weight is None else as_array(sample_weight))

    def sample(self, past: Any, generator: torch.Generator | None = None) -> torch.Tensor:
        seed = torch.randint(2**62, (), generator=generator, device=getattr(generator, "device", None))
        rng = np.random.default_rng(int(seed))
        return torch.tensor(self._group().draw(0, len(past), as_array(past), rng), device=self.device)
