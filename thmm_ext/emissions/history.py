"""Markov chains of symbols of any order, one for each feature."""

from typing import Any

import numpy as np

from thmm_ext.emissions import stock
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Settings
from thmm_ext.emissions.probabilities import as_logs, log, reestimate
from thmm_ext.emissions.tables import _count_symbols, _Tables, symbols_of
from thmm_ext.emissions.temporal import TemporalCategorical
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Float64Array, FloatArray, IndexArray
from thmm_ext.inference.chunks import require_memory


def count_histories(n_symbols: int, order: int) -> int:
    return sum(n_symbols**length for length in range(order + 1))


def history_rows(past: FloatArray, n_symbols: int) -> IndexArray:
    """(frames, features): the row for each past, which is latest first and counts up to its first gap."""
    known = np.logical_and.accumulate(~np.isnan(past), axis=1)
    digits = np.where(known, past + 1, 0).astype(np.int64)
    return (digits * n_symbols ** np.arange(past.shape[1])[:, None]).sum(axis=1)


class SymbolHistories(_Tables):
    def __init__(self, leaves: list[Any], names: list[str]) -> None:
        logs = np.stack([stock.values(leaf.edges) for leaf in leaves])
        super().__init__(leaves, names, np.exp(logs).reshape(len(leaves), -1, logs.shape[3]))
        self.order, self.firsts = leaves[0].order, logs.shape[2] * np.arange(logs.shape[1])

    @classmethod
    def allocate(cls, leaf: Any, frames: Frames) -> None:
        n, d = _count_symbols(frames, leaf.n_symbols), frames.values.shape[1]
        rows = count_histories(n, leaf.order)
        require_memory(256 * d * rows * n, f"A table of order {leaf.order} over {n} symbols")
        leaf.n_symbols = n
        stock.assign(leaf, "edges", np.full((d, rows, n), -np.log(n)))
        stock.mark_initialized(leaf, d)

    def _rows(self, frames: Frames) -> IndexArray:
        symbols, past = symbols_of(frames, self.n_symbols), frames.past(self.order)
        for lag in range(self.order):
            symbols_of(Frames(past[:, lag], True, place=frames.place), self.n_symbols)
        rows = self.firsts + history_rows(past, self.n_symbols)
        return np.where(symbols < 0, -1, rows * self.n_symbols + symbols)

    def update(self, statistics: Float64Array, settings: Settings) -> float:
        log_prior = 0.0
        for leaf, old, counts in zip(self.leaves, self.probabilities, statistics, strict=True):
            if counts.any() and (kept := settings.keeps(leaf, "edges")) < 1:
                pseudo = settings.smoothing if leaf.smoothing is None else leaf.smoothing
                new, prior = reestimate(old, counts, 0.0 if settings.has_prior else pseudo, kept)
                stock.assign(leaf, "edges", log(new).reshape(leaf.edges.shape))
                log_prior += prior
        return log_prior

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        assert past is not None
        rows = self.firsts + history_rows(past[:, : self.order], self.n_symbols)
        return self._draw(self.probabilities[column, rows], rng, n)


class CategoricalHistory(TemporalCategorical):
    """Each feature is a symbol that depends on its own last `order` values, or on as many as there are.

    `edges` is (features, histories, symbols), given as probabilities and stored as logs. The histories run
    from the empty one to the longest, and those of one length are sorted by their earliest symbol first.
    """

    group = SymbolHistories  # type: ignore[assignment]

    def __init__(
        self,
        order: int = 1,
        edges: Any = None,
        n_symbols: int | None = None,
        smoothing: float | None = None,
        inertia: float = 0.0,
        frozen: bool = False,
    ) -> None:
        n = n_symbols if edges is None else np.shape(edges)[-1]
        super().__init__(None, None, n, smoothing, inertia, frozen)
        self.order, self.d = arguments.count("order", order), None
        if edges is not None and n is not None:
            logs = as_logs("edges", np.reshape(edges, (-1, n)), (len(edges) * count_histories(n, order), n))
            stock.assign(self, "edges", logs.reshape(len(edges), -1, n))
            stock.mark_initialized(self, len(edges))

    def __repr__(self) -> str:
        return f"CategoricalHistory(order={self.order}, n_symbols={self.n_symbols})"
