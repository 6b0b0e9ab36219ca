"""Frames as the emissions' torch code sees them, which gradients run through."""

import math
from typing import NamedTuple

import numpy as np
import torch

from thmm_ext.inference.batch import Batch
from thmm_ext.inference.columns import InputChoice, InputNames, input_indices

LOG_ZERO = -1e300  # stands for log 0 inside a sum or product, where -inf would give NaN


class Window(NamedTuple):
    """Frames (n, d) and their pasts (n, order, d) on the CPU, with NaN for what is missing."""

    values: torch.Tensor
    past: torch.Tensor
    gaps: bool = True  # whether a value may be missing
    inputs: torch.Tensor | None = None  # (n, columns)
    input_names: InputNames = ()

    @classmethod
    def of(cls, frames: torch.Tensor, batch: Batch, order: int) -> "Window":
        """`frames` are those of the batch, with their graph."""
        lags, positions = np.arange(1, order + 1), batch.positions()
        rows = np.where(positions[:, None] >= lags, np.arange(len(frames))[:, None] - lags, -1)
        past = torch.nn.functional.pad(frames, (0, 0, 0, 1), value=math.nan)[rows]
        inputs = batch.tracked_inputs
        if inputs is None and batch.inputs is not None:
            inputs = torch.tensor(batch.inputs)
        return cls(frames, past, True, inputs, batch.input_names)

    def take(self, rows: torch.Tensor) -> "Window":
        inputs = None if self.inputs is None else self.inputs[rows]
        return Window(self.values[rows], self.past[rows], True, inputs, self.input_names)

    def features(self, which: slice) -> "Window":
        return self._replace(values=self.values[:, which], past=self.past[:, :, which])

    def chosen(self, choice: InputChoice) -> torch.Tensor:
        """(n, chosen): the inputs that one emission uses."""
        assert self.inputs is not None
        return self.inputs[:, input_indices(choice, self.input_names)]


def log(probabilities: torch.Tensor) -> torch.Tensor:
    positive = probabilities > 0
    return torch.where(positive, torch.where(positive, probabilities, 1.0).log(), -math.inf)


def with_zeros(logs: torch.Tensor) -> torch.Tensor:
    """-inf wherever LOG_ZERO has reached."""
    return logs if all_above(logs, -1e200) else logs.masked_fill(logs < -1e200, -math.inf)


def all_above(values: torch.Tensor, bound: float) -> bool:
    """Much quicker than a mask, which most data does not need."""
    return not values.numel() or bool(values.amin() > bound)
