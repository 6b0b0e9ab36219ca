"""The fast path for symbols: stock Categorical and TemporalCategorical."""

from typing import Any

import numpy as np

from thmm_ext.emissions import stock
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group, Settings
from thmm_ext.emissions.probabilities import TRACE, check_sums, count_free, log, reestimate
from thmm_ext.inference.batch import Float64Array, FloatArray, IndexArray
from thmm_ext.inference.chunks import require_memory
from thmm_ext.inference.densities import TableBank

MOST_SYMBOLS = 1 << 24


def symbols_of(frames: Frames, n_symbols: int) -> IndexArray:
    """The frames as whole numbers below `n_symbols`, with -1 for a missing one."""
    missing = np.isnan(frames.values) if frames.gaps else None
    values = frames.values if missing is None else np.where(missing, 0, frames.values)
    symbols = np.clip(values, 0, n_symbols - 1).astype(np.int64)
    if (wrong := symbols != values).any():
        row, feature = np.argwhere(wrong)[0]
        raise ValueError(
            f"{frames.place(row)} holds the symbol {values[row, feature]:g}, but symbols are whole numbers "
            f"from 0 to {n_symbols - 1}. Quantizer turns frames of real numbers into symbols."
        )
    if missing is not None:
        symbols[missing] = -1
    return symbols


class _Tables(Group):
    """Emissions that are rows of probabilities over symbols: (columns, rows, symbols)."""

    def __init__(self, leaves: list[Any], names: list[str], probabilities: Float64Array) -> None:
        super().__init__(leaves, names)
        self.probabilities, self.n_symbols = probabilities, probabilities.shape[2]
        for leaf, name, rows in zip(leaves, names, probabilities, strict=True):
            if not (stock.is_optimized(leaf) and (rows >= 0).all()):
                check_sums(f"the probabilities of {name}", np.where(rows >= 0, rows, np.nan))
        self._banks: dict[np.dtype, TableBank] = {}

    def holds_in_float32(self, largest: float) -> bool:
        return True

    def _rows(self, frames: Frames) -> IndexArray:
        """The entries of a flattened table that each frame uses."""
        raise NotImplementedError

    def _bank(self, frames: Frames, dtype: np.dtype) -> tuple[TableBank, IndexArray]:
        if (bank := self._banks.get(dtype)) is None:
            bank = self._banks[dtype] = TableBank(log(self.probabilities).reshape(self.n_columns, -1), dtype)
        if self not in frames.memo:
            frames.memo[self] = self._rows(frames)
        return bank, frames.memo[self]

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        bank, rows = self._bank(frames, dtype)
        return bank.densities(rows, stride)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Any:
        bank, rows = self._bank(frames, weights.dtype)
        return bank.add_counts(sums, rows, weights)

    def statistics(self, sums: Any, dtype: np.dtype) -> Float64Array:
        return sums.T[: self.n_columns].reshape(self.probabilities.shape)

    def _draw(self, rows: Float64Array, rng: np.random.Generator, n: int) -> FloatArray:
        bounds = np.cumsum(rows, axis=-1)
        drawn = rng.random((n, rows.shape[-2], 1)) * bounds[..., -1:]
        return (bounds <= drawn).sum(axis=-1).astype(np.float64)

    def count_parameters(self) -> int:
        return count_free(self.probabilities)


def _count_symbols(frames: Frames, given: int | None) -> int:
    return given or int(symbols_of(frames, MOST_SYMBOLS).max(initial=0)) + 1


class Categoricals(_Tables):
    def __init__(self, leaves: list[Any], names: list[str]) -> None:
        super().__init__(leaves, names, np.stack([stock.values(leaf.probs) for leaf in leaves]))

    @classmethod
    def allocate(cls, leaf: Any, frames: Frames) -> None:
        n = _count_symbols(frames, leaf.n_keys)
        stock.assign_categorical(leaf, np.full((frames.values.shape[1], n), 1 / n))

    def _rows(self, frames: Frames) -> IndexArray:
        symbols = symbols_of(frames, self.n_symbols)
        rows = symbols + self.n_symbols * np.arange(symbols.shape[1])
        return np.where(symbols < 0, -1, rows) if frames.gaps else rows

    def update(self, statistics: Float64Array, settings: Settings) -> float:
        log_prior = 0.0
        for leaf, old, counts in zip(self.leaves, self.probabilities, statistics, strict=True):
            if counts.any() and (kept := settings.keeps(leaf, "probs")) < 1:
                pseudo = 0.0 if settings.has_prior else float(leaf.pseudocount) or TRACE * settings.smoothing
                new, prior = reestimate(old, counts, pseudo, kept)
                stock.assign_categorical(leaf, new)
                log_prior += prior
        return log_prior

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return self._draw(self.probabilities[column], rng, n)


class SymbolChains(_Tables):
    """TemporalCategoricals. A table's last row, `starts`, serves the frames that have no symbol before them."""

    def __init__(self, leaves: list[Any], names: list[str]) -> None:
        logs = [np.vstack([stock.values(leaf.edges), stock.values(leaf.starts)]) for leaf in leaves]
        super().__init__(leaves, names, np.exp(np.stack(logs)))

    @classmethod
    def allocate(cls, leaf: Any, frames: Frames) -> None:
        n = leaf.n_symbols = _count_symbols(frames, leaf.n_symbols)
        require_memory(64 * n * n, f"A table of pairs of {n} symbols")
        for name, shape in (("edges", (n, n)), ("starts", (n,))):
            stock.assign(leaf, name, np.full(shape, -np.log(n)))
        stock.mark_initialized(leaf, 1)

    def _rows(self, frames: Frames) -> IndexArray:
        symbols = symbols_of(frames, self.n_symbols)
        before = symbols_of(Frames(frames.past(1)[:, 0], True, place=frames.place), self.n_symbols)
        rows = np.where(before < 0, self.n_symbols, before) * self.n_symbols + symbols
        return np.where(symbols < 0, -1, rows) if frames.gaps else rows

    def update(self, statistics: Float64Array, settings: Settings) -> float:
        log_prior = 0.0
        for leaf, old, counts in zip(self.leaves, self.probabilities, statistics, strict=True):
            if settings.starting:
                seen = counts.sum(axis=0) + 1
                stock.assign(leaf, "priors", seen / seen.sum())
            if counts.any():
                log_prior += update_chain(leaf, old, counts, settings)
        return log_prior

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        assert past is not None
        return self._draw(self.probabilities[column, np.nan_to_num(past[:, 0], nan=-1).astype(int)], rng, n)


def update_chain(owner: Any, old: Float64Array, counts: Float64Array, settings: Settings) -> float:
    """Re-estimate `edges` and, from the last row, `starts`, both smoothed toward the owner's `priors`."""
    smoothing = settings.smoothing if owner.smoothing is None or settings.has_prior else owner.smoothing
    pseudo = smoothing if owner.priors is None else smoothing * old.shape[1] * stock.values(owner.priors)
    kept = {name: settings.keeps(owner, name) for name in ("edges", "starts")}
    new, log_prior = reestimate(old, counts, pseudo, min(kept.values()))
    logs = log(new)
    for name, rows in (("edges", logs[:-1]), ("starts", logs[-1])):
        if kept[name] < 1:
            stock.assign(owner, name, rows)
    return log_prior
