"""Our own distributions, whose methods outside a model are served by the `Family` that evaluates them inside one."""

from typing import Any, ClassVar

import numpy as np
import torch

from thmm_ext.emissions import stock
from thmm_ext.emissions.family import Family
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import widened
from thmm_ext.emissions.window import Window
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import FLOAT64
from thmm_ext.inference.validation import as_array
from thmm_ext.parameters.modules import as_parameter
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Parameters, Scope
from thmm_ext.parameters.update import Update


class Served(stock.Distribution):
    family: ClassVar[type[Family]]
    _summaries: Any = None
    _within: tuple[Scope, Update] | None = None  # the place in a model, and its M-step, while that calls this

    def _read(self, scope: Scope | None = None) -> Reader:
        reader = Reader()
        reader.finish(Parameters, self.family.node(self, reader, scope or Scope()), self.d)
        return reader

    def _group(self, parameters: Parameters | None = None) -> Family:
        parameters = parameters or self._read().parameters
        if parameters.lacks(parameters.root):
            raise ValueError(f"This {self.name} has no parameters yet. Train it, or give them all.")
        return self.family([parameters.root], [self.name], parameters)

    def _filled(self, old: Parameters, frames: Frames) -> Parameters:
        """The record with placeholders for the parameters that have no value."""
        if not old.lacks(old.root):
            return old
        guesses = self.family.placeholders(old.root, frames, old)
        return old.filled(guesses).replace(n_features=frames.values.shape[1])

    def _fill(self, frames: Frames) -> None:
        (reader := self._read()).write(self._filled(reader.parameters, frames))

    def _summarize(self, frames: Frames, weights: np.ndarray) -> None:
        group = self._group(filled := self._filled((reader := self._read()).parameters, frames))
        sums = group.accumulate(None, frames, widened(weights.reshape(-1, 1), FLOAT64))
        added = group.statistics(sums, FLOAT64)
        reader.write(filled)
        self._summaries = added if self._summaries is None else self._summaries + added

    def from_summaries(self) -> None:
        """Update the parameters from the statistics that `summarize` has added, and forget those."""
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


class FrameDistribution(Served):
    """A pomegranate distribution of one frame. Parameters that are not given are learned; NaN is a missing value.

    `inertia` and `frozen` are as in pomegranate. `check_data` is accepted, and the data is always checked.
    """

    def __init__(self, given: dict[str, Any], inertia: float, frozen: bool, check_data: bool) -> None:
        super().__init__(torch.tensor(inertia, dtype=torch.float64), frozen, check_data)
        self.name, self.d = type(self).__name__, None
        self._parameters.update(dict.fromkeys(given))
        for name, value in given.items():
            if value is not None:
                value = np.atleast_1d(as_array(value))
                self.d = self.d or len(value)
                if value.shape != (self.d,) or not self.d:
                    raise ValueError(
                        f"{name} has shape {value.shape}, but needs one number for each feature."
                    )
                setattr(self, name, as_parameter(value))
        stock.promote(self)
        if self._initialized:
            self._group()

    @property
    def _initialized(self) -> bool:
        return all(getattr(self, name) is not None for name in self.family.PARAMETERS)

    @_initialized.setter
    def _initialized(self, value: bool) -> None:
        """It follows from the parameters."""

    def _initialize(self, d: int) -> None:
        """The first `summarize` does this, since it needs the frames."""

    def _frames(self, X: Any) -> Frames:
        values = np.ascontiguousarray(as_array(X), np.float64)
        if values.ndim != 2 or values.shape[1] != (self.d or values.shape[1]):
            raise ValueError(f"X must have shape (n, {self.d or 'd'}), not {values.shape}.")
        if np.isinf(values).any():
            raise ValueError(f"frame {np.argwhere(np.isinf(values))[0, 0]} holds an infinite value.")
        return Frames(values, bool(np.isnan(values).any()))

    def log_probability(self, X: Any) -> torch.Tensor:
        """The log density of each frame.

        Parameters
        ----------
        X : (n, d) frames.

        Returns
        -------
        An (n,) float64 tensor, with a graph if `X` or a parameter requires a gradient.
        """
        group = self._group((reader := self._read()).parameters)
        scores = group.evaluate(frames := self._frames(X), FLOAT64, 1)[:, 0]
        if not ((tracked := getattr(X, "requires_grad", False)) or reader.wants_gradient()):
            return torch.tensor(scores, device=self.device)
        values = X.cpu().double() if tracked else torch.tensor(frames.values)
        return group.tracked(reader.tensors(), Window(values, values))[:, 0].to(self.device)

    def summarize(self, X: Any, sample_weight: Any = None) -> None:
        """Add the statistics of some frames to those held.

        Parameters
        ----------
        X : (n, d) frames.
        sample_weight : (n,) weights of at least 0; ones by default.
        """
        n = len(frames := self._frames(X))
        weights = np.ones(n) if sample_weight is None else as_array(sample_weight)
        if weights.ndim == 2 and (weights == weights[:, :1]).all():  # as stock containers give them
            weights = weights[:, 0]
        if weights.shape != (n,) or not ((weights >= 0) & (weights < np.inf)).all():
            raise ValueError(f"sample_weight must hold a finite number of at least 0 for each of {n} frames.")
        if n:
            self._summarize(frames, weights)

    def sample(self, n: int, random_state: Any = None) -> torch.Tensor:
        """Draw frames.

        Parameters
        ----------
        n : how many.
        random_state : a seed or a generator. By default torch's global generator gives the seed.

        Returns
        -------
        An (n, d) float64 tensor.
        """
        rng = arguments.generator(int(torch.randint(2**62, ())) if random_state is None else random_state)
        drawn = self._group().draw(0, arguments.count("n", n, least=0), None, rng)
        return torch.tensor(drawn, dtype=torch.float64, device=self.device)
