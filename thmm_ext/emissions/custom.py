"""Emissions that we know nothing about: their own methods give the densities and keep the statistics."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pomegranate.distributions import JointCategorical, Normal

from thmm_ext.emissions import stock
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group, Settings, widened
from thmm_ext.emissions.probabilities import STARVED
from thmm_ext.emissions.tables import MOST_SYMBOLS, symbols_of
from thmm_ext.inference.batch import FLOAT64, Float64Array, FloatArray
from thmm_ext.inference.chunks import require_memory
from thmm_ext.inference.validation import as_array

_drawing = threading.RLock()  # an emission may draw from torch's global generator


def call_checked(
    function: Callable[..., Any], inputs: tuple[Any, ...], name: str, frames: Frames
) -> Float64Array:
    """An emission's log densities, or an error that names the emission and the frame."""
    try:
        with torch.no_grad():
            result = as_array(function(*inputs))
    except ValueError as error:
        low, high = 0, len(frames)
        while high - low > 1:  # find the first frame that it refuses
            middle = (low + high) // 2
            try:
                function(*(tensor[low:middle] for tensor in inputs))
                low = middle
            except ValueError:
                high = middle
        raise ValueError(f"{name} cannot score {frames.place(low)}, {frames.values[low]}: {error}") from error
    if result.shape != (len(frames),):
        raise ValueError(f"{name} returned log densities of shape {result.shape}, not ({len(frames)},).")
    if not (valid := result < np.inf).all():
        row = int(np.argmin(valid))
        raise ValueError(f"{name} returned the log density {result[row]} for {frames.place(row)}.")
    return result


@dataclass
class Unsummarized:
    """Weighted frames on their way to the emissions' own `summarize`, which changes them."""

    parts: list[tuple[tuple[FloatArray, ...], Float64Array]]  # inputs, and weights (frames, columns)
    counts: Float64Array

    def __add__(self, other: "Unsummarized") -> "Unsummarized":
        return Unsummarized(self.parts + other.parts, self.counts + other.counts)

    def __mul__(self, factor: Any) -> "Unsummarized":
        return Unsummarized(
            [(inputs, weights * factor) for inputs, weights in self.parts], self.counts * factor
        )


def log_density(leaf: Any, *inputs: torch.Tensor) -> torch.Tensor:
    """A distribution's `log_probability`, or any other module's output, with one value a frame."""
    if hasattr(leaf, "log_probability"):
        return leaf.log_probability(*inputs)
    return leaf(*inputs).squeeze(-1)


def as_tensors(leaf: Any, *arrays: FloatArray) -> tuple[torch.Tensor, ...]:
    """Copies, in the type and on the device that the leaf works in."""
    device, dtype = stock.place_of(leaf)
    return tuple(torch.tensor(array, dtype=dtype, device=device) for array in arrays)


class _Copies:
    """The same frames for one leaf after another, copied again only if a leaf has written to them."""

    def __init__(self, arrays: tuple[FloatArray, ...]) -> None:
        self.arrays = arrays
        self.made: dict[Any, tuple[torch.Tensor, ...]] = {}

    def of(self, leaf: Any) -> tuple[torch.Tensor, ...]:
        place = stock.place_of(leaf)
        if place not in self.made or any(t.is_inference() or t._version for t in self.made[place]):
            self.made[place] = as_tensors(leaf, *self.arrays)
        return self.made[place]


def updating(leaf: Any) -> torch.set_grad_enabled:
    """Closed-form updates write to parameters in place, which needs gradients off. A leaf that holds layers
    or an optimiser may take gradient steps instead."""
    layers = any(not isinstance(part, stock.Distribution) for part in stock.parts(leaf))
    return torch.set_grad_enabled(
        layers or any(isinstance(value, torch.optim.Optimizer) for value in vars(leaf).values())
    )


class Custom(Group):
    """Leaves of one order, which is 0 unless they depend on earlier frames."""

    thread_safe = False

    def __init__(self, leaves: list[Any], names: list[str], order: int = 0) -> None:
        kinds = [type(leaf).__name__ for leaf in leaves]
        named = zip(names, kinds, strict=True)
        super().__init__(leaves, [name if name == kind else f"{name} ({kind})" for name, kind in named])
        self.order = order

    @classmethod
    def allocate(cls, leaf: Any, frames: Frames) -> None:
        if isinstance(leaf, JointCategorical):  # left to itself, it would take a shape that it cannot sample
            sizes = symbols_of(frames, MOST_SYMBOLS).max(axis=0).clip(0) + 1
            require_memory(64 * math.prod(sizes.tolist()), "The table of a JointCategorical")
            leaf.n_categories = tuple(sizes.tolist())
            stock.assign(leaf, "probs", np.full(sizes, 1 / sizes.prod()))
            stock.mark_initialized(leaf, len(sizes))
            stock.refresh(leaf)

    def _inputs(self, frames: Frames) -> tuple[Any, Frames, tuple[FloatArray, ...]]:
        """The rows that are not wholly missing, as frames, and as the arguments of the emissions' methods."""
        rows: Any = slice(None)
        if frames.gaps:
            missing = np.isnan(frames.values)
            if len(partial := np.flatnonzero(missing.any(axis=1) & ~missing.all(axis=1))):
                raise ValueError(
                    f"{frames.place(partial[0])} lacks some features, and {self.names[0]} has no way to leave "
                    "them out. Mark the whole frame missing, or use IndependentComponents."
                )
            frames = frames.take(rows := np.flatnonzero(~missing[:, 0]))
        for leaf in self.leaves:
            if isinstance(leaf, JointCategorical) and leaf.probs is not None:
                for i, size in enumerate(leaf.probs.shape):  # it takes integers, so 0.5 would pass as 0
                    symbols_of(frames.feature(i), size)
        return rows, frames, (frames.values, frames.past(self.order)) if self.order else (frames.values,)

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        out = np.zeros((self.n_columns, len(frames)))
        rows, seen, inputs = self._inputs(frames)
        copies = _Copies(inputs)
        for k, leaf in enumerate(self.leaves if len(seen) else ()):
            stock.refresh_derived(leaf)
            tensors = copies.of(leaf)
            out[k, rows] = call_checked(
                lambda *t, leaf=leaf: log_density(leaf, *t), tensors, self.names[k], seen
            )
        return widened(out.T, dtype, stride)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Unsummarized:
        rows, seen, inputs = self._inputs(frames)
        weights = weights[rows, : self.n_columns].astype(FLOAT64)
        wanted = len(seen) and self._trained()
        added = Unsummarized([(inputs, weights)] if wanted else [], weights.sum(axis=0))
        return added if sums is None else sums + added

    def _trained(self) -> list[tuple[int, Any]]:
        return [
            (k, leaf)
            for k, leaf in enumerate(self.leaves)
            if hasattr(leaf, "summarize") and not (stock.is_frozen(leaf) and stock.is_initialized(leaf))
        ]

    def absorb(self, statistics: Unsummarized) -> Unsummarized:
        fed = [(k, leaf) for k, leaf in self._trained() if statistics.counts[k] > 0]
        for inputs, weights in statistics.parts:
            copies = _Copies(inputs)
            for k, leaf in fed:
                tensors = copies.of(leaf)
                own = torch.tensor(weights[:, k], device=tensors[0].device)
                with updating(leaf):
                    leaf.summarize(*tensors, sample_weight=own)
        return Unsummarized([], statistics.counts)

    def update(self, statistics: Unsummarized, settings: Settings) -> float:
        self.absorb(statistics)
        for k, leaf in self._trained():
            if statistics.counts[k] > STARVED * statistics.counts.sum():
                with updating(leaf):
                    leaf.from_summaries()
                if not stock.is_initialized(leaf):  # it has parameters now, whether or not it says so
                    stock.mark_initialized(leaf, getattr(leaf, "d", None))
        return 0.0

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        leaf, seed = self.leaves[column], int(rng.integers(2**63))
        if getattr(type(leaf), "sample", None) is Normal.sample and leaf.covariance_type != "full":
            # The method that this subclass inherits takes the variance for the standard deviation.
            return rng.normal(stock.values(leaf.means), np.sqrt(stock.values(leaf.covs)), (n, leaf.d))
        device = stock.place_of(leaf)[0]
        gpus = [device.index] if device is not None and device.type == "cuda" else []
        with _drawing, torch.random.fork_rng(devices=gpus), torch.no_grad():
            for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
                generator.manual_seed(seed)
            if past is None or not self.order:
                return as_array(leaf.sample(n))
            (earlier,) = as_tensors(leaf, past[:, : self.order])
            return as_array(leaf.sample(earlier, torch.Generator(earlier.device).manual_seed(seed // 2)))

    def count_parameters(self) -> int:
        inner = sum(stock.count_parameters(leaf.initial) for leaf in self.leaves) if self.order else 0
        return sum(map(stock.count_parameters, self.leaves)) - inner
