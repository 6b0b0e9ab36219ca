"""Scoring and filtering one sequence whose frames arrive in pieces."""

from typing import Any

import numpy as np
import torch

from thmm_ext.inference.batch import FLOAT64, Float64Array
from thmm_ext.inference.recursions import Filter
from thmm_ext.inference.semimarkov_chain import TimedChain, TimedFilter
from thmm_ext.inference.validation import as_batch
from thmm_ext.models.network import Network


class Stream:
    """The forward pass so far, in constant memory, under the parameters that the model had at the start."""

    def __init__(self, network: Network, n_features: int | None, order: int, columns: Any) -> None:
        self._network, self._n_features, self._order, self._columns = network, n_features, order, columns
        self._filter = TimedFilter(chain) if isinstance(chain := network.chain, TimedChain) else Filter(chain)
        self._before: Any = None
        self._last: Float64Array | None = None

    def update(self, frames: Any) -> torch.Tensor:
        """Take the next (T, d) frames, and return each one's state probabilities given those so far."""
        batch = as_batch([frames], self._n_features, columns=self._columns)
        batch.before = self._before
        logs, after = self._filter.advance(self._network.densities(batch, FLOAT64), len(batch.frames))
        if not after.scale > -np.inf or not (top := logs.max(axis=1, keepdims=True)).min() > -np.inf:
            frame = self._filter.frames + int(np.argmin(logs.max(axis=1) > -np.inf))
            raise ValueError(
                f"frame {frame} has probability 0 after those before it. The stream is unchanged."
            )
        if self._order:
            latest = batch.frames[None, : -self._order - 1 : -1].astype(np.float64)
            joined = latest if self._before is None else np.concatenate([latest, self._before], axis=1)
            self._before = joined[:, : self._order]
        self._filter, self._last, self._columns = after, logs[-1].copy(), batch.columns or self._columns
        weights = self._network.by_state(np.exp(logs - top))
        return batch.tensor(weights / weights.sum(axis=1, keepdims=True))

    @property
    def log_probability(self) -> float:
        """What the model's `log_probability` gives for all the frames so far."""
        if self._last is None:
            return 0.0
        if isinstance(self._filter, TimedFilter):
            return self._filter.log_probability
        chain = self._network.chain
        ends = 0.0 if self._filter.frames < chain.shortest else chain.ends[chain.live]
        return float(np.logaddexp.reduce(self._last + ends))
