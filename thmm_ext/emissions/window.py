"""Frames as the emissions' torch code sees them, which gradients run through."""

import math
from typing import NamedTuple

import numpy as np
import torch

LOG_ZERO = -1e300  # stands for log 0 inside a sum or product, where -inf would give NaN


class Window(NamedTuple):
    """Frames (n, d) and their pasts (n, order, d) on the CPU, with NaN for what is missing."""

    values: torch.Tensor
    past: torch.Tensor
    gaps: bool = True  # whether a value may be missing

    @classmethod
    def of(cls, frames: torch.Tensor, positions: np.ndarray, order: int) -> "Window":
        lags = np.arange(1, order + 1)
        rows = np.where(positions[:, None] >= lags, np.arange(len(frames))[:, None] - lags, -1)
        return cls(frames, torch.nn.functional.pad(frames, (0, 0, 0, 1), value=math.nan)[rows])

    def take(self, rows: torch.Tensor) -> "Window":
        return Window(self.values[rows], self.past[rows])

    def feature(self, i: int) -> "Window":
        return Window(self.values[:, i : i + 1], self.past[:, :, i : i + 1])


def log(probabilities: torch.Tensor) -> torch.Tensor:
    positive = probabilities > 0
    return torch.where(positive, torch.where(positive, probabilities, 1.0).log(), -math.inf)


def with_zeros(logs: torch.Tensor) -> torch.Tensor:
    """-inf wherever LOG_ZERO has reached."""
    return logs if all_above(logs, -1e200) else logs.masked_fill(logs < -1e200, -math.inf)


def all_above(values: torch.Tensor, bound: float) -> bool:
    """Much quicker than a mask, which most data does not need."""
    return not values.numel() or bool(values.amin() > bound)
