"""Base classes for families with no kernel, whose one density in torch serves both scores and gradients."""

from typing import Any, ClassVar

import numpy as np
import torch

from thmm_ext.emissions.family import Family
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Linear, widened
from thmm_ext.emissions.window import LOG_ZERO, Window, log, with_zeros
from thmm_ext.inference.batch import FLOAT64, Float64Array, FloatArray
from thmm_ext.inference.updates import STARVED
from thmm_ext.parameters.domains import Interval

LEAST = 1e-12  # an estimated rate or probability stays this far from 0, so that what was not seen is possible


class InTorch(Family):
    """A subclass writes `guess`, `log_density`, `draw`, `accumulate` and `estimate`."""

    SUPPORT: ClassVar[str] = ""  # in words, if `outside` refuses any values
    thread_safe = False  # torch brings its own threads

    @staticmethod
    def outside(values: FloatArray) -> Any:
        """Where values are not data of this kind at all. Those that are merely impossible score -inf."""
        return False

    def check(self) -> None:
        for name, domain in self.PARAMETERS.items():
            if isinstance(domain, Interval):
                value = getattr(self, name)
                valid = np.isfinite(value) & (value >= domain.low) & (value <= domain.high)
                self.require(valid, f"finite {name} from {domain.low} to {domain.high}")

    def window(self, frames: Frames) -> Window:
        if np.any(wrong := self.outside(frames.values)):
            row = int(np.argwhere(wrong)[0, 0])
            raise ValueError(
                f"{self.names[0]} cannot score {frames.place(row)}, {frames.values[row]}: it takes {self.SUPPORT}."
            )
        X = torch.from_numpy(np.array(frames.values, FLOAT64, order="F"))  # torch is slow along short rows
        return Window(X, X, frames.gaps)

    @staticmethod
    def filled(window: Window) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The frames with 1 in each gap and, if there may be gaps, 1 where a value was seen and 0 elsewhere."""
        X = window.values
        return (X.nan_to_num(1.0), (~X.isnan()).double()) if window.gaps else (X, None)

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        parameters = {name: torch.tensor(getattr(self, name)) for name in self.PARAMETERS}
        return widened(self.log_density(self.window(frames), **parameters).numpy(), dtype, stride)


class ExponentialFamily(InTorch):
    """Independent features with log p(x) = sum over i of natural[i] * sufficient(x)[i], plus base(x).

    All columns are then one matrix product, and so are their statistics, (columns, features, i). The first
    sufficient statistic counts frames. A subclass writes `guess`, `sufficient`, `natural`, `moments`, `draw` and
    `estimate`.
    """

    SUPPORT = "numbers of at least 0"

    @staticmethod
    def outside(values: FloatArray) -> Any:
        return values < 0

    def sufficient(self, X: torch.Tensor) -> list[torch.Tensor]:
        """(frames, features) each."""
        return [torch.ones_like(X), X]

    def natural(self, **parameters: Any) -> list[torch.Tensor]:
        """(columns, features) each, and finite: take logs with `self.log`."""
        raise NotImplementedError

    def base(self, X: torch.Tensor) -> torch.Tensor | None:
        """(frames, features)."""
        return None

    def moments(self) -> tuple[Float64Array, Float64Array]:
        """The means and the variances."""
        raise NotImplementedError

    @staticmethod
    def log(values: torch.Tensor) -> torch.Tensor:
        return (log(values) if values.requires_grad else values.log()).clamp(min=LOG_ZERO)

    def _features(self, window: Window) -> torch.Tensor:
        """(i * features + 1, frames): the sufficient statistics, and then the sum of `base`."""
        X, seen = self.filled(window)
        base = (
            X.new_zeros(len(X), 1)
            if (each := self.base(X)) is None
            else each
            if seen is None
            else each.where(seen > 0, 0)
        )
        parts = [part if seen is None else part * seen for part in self.sufficient(X)]
        return torch.cat([part.T for part in (*parts, base.sum(dim=1, keepdim=True).clamp(min=LOG_ZERO))])

    def _features_of(self, frames: Frames) -> torch.Tensor:
        if (key := type(self)) not in frames.memo:
            frames.memo[key] = self._features(self.window(frames))
        return frames.memo[key]

    def _coefficients(self, parameters: dict[str, Any]) -> torch.Tensor:
        """(columns, i * features + 1)."""
        return torch.nn.functional.pad(torch.cat(self.natural(**parameters), dim=1), (0, 1), value=1.0)

    def log_density(self, window: Window, **parameters: Any) -> torch.Tensor:
        return with_zeros(self._coefficients(parameters) @ self._features(window)).T

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        """The same product, with the padding that the kernels need."""
        own = self._coefficients({name: torch.tensor(getattr(self, name)) for name in self.PARAMETERS})
        coefficients = torch.from_numpy(widened(own.numpy().T, FLOAT64, stride))
        return with_zeros(self._features_of(frames).T @ coefficients).numpy().astype(dtype, copy=False)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Float64Array:
        own = torch.from_numpy(weights.astype(FLOAT64, copy=False))
        added = (
            (self._features_of(frames)[:-1] @ own)
            .numpy()[:, : self.n_columns]
            .reshape(-1, self.d, self.n_columns)
            .T
        )
        return added if sums is None else sums + added

    def averages(self, name: str, sums: Float64Array) -> tuple[Float64Array, np.ndarray]:
        """(i, columns, features): each statistic's mean over the columns that share a parameter; and where
        enough frames stand behind it."""
        pooled = self.pooled(name, sums).transpose(2, 0, 1)
        fed = pooled[0] > STARVED * sums[:, :, 0].sum(axis=0)
        return pooled / np.where(fed, pooled[0], 1.0), fed

    def linear_forms(self, known: int) -> list[list[Linear] | None]:
        return Linear.independent(*self.moments())
