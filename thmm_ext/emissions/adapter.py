"""The adapter for emissions that keep their own state, as a user's does: their own methods do all the work.

A record holds the modules themselves. Training works on copies, which are written back at the end.
"""

import copy
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from pomegranate.distributions import Categorical, JointCategorical, LogNormal, Normal

from thmm_ext.emissions import stock
from thmm_ext.emissions.family import DRAWS, Family
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group, widened
from thmm_ext.emissions.tails import NoCDF, Tails
from thmm_ext.emissions.window import Window
from thmm_ext.inference.batch import FLOAT64, Float64Array, FloatArray
from thmm_ext.inference.updates import STARVED
from thmm_ext.inference.validation import as_array
from thmm_ext.parameters import modules
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Node, Parameters, Scope
from thmm_ext.parameters.update import Rule, Update

_drawing = threading.RLock()  # an emission may draw from torch's global generator


def _checked(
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


def _place_of(module: Any) -> tuple[torch.device | None, torch.dtype]:
    """The device and the type that a distribution takes its frames in."""
    tensors = (tensor for part in modules.walk(module) for tensor in modules.tensors_of(part).values())
    symbols = isinstance(module, Categorical | JointCategorical)
    return next((tensor.device for tensor in tensors), None), torch.int64 if symbols else torch.float64


def _as_tensors(leaf: Any, *arrays: FloatArray) -> tuple[torch.Tensor, ...]:
    """Copies, in the type and on the device that the leaf works in."""
    device, dtype = _place_of(leaf)
    return tuple(torch.tensor(array, dtype=dtype, device=device) for array in arrays)


class _Copies:
    """The same frames for one leaf after another, copied again only if a leaf has written to them."""

    def __init__(self, arrays: tuple[FloatArray, ...]) -> None:
        self.arrays = arrays
        self.made: dict[Any, tuple[torch.Tensor, ...]] = {}

    def of(self, leaf: Any) -> tuple[torch.Tensor, ...]:
        place = _place_of(leaf)
        if place not in self.made or any(t.is_inference() or t._version for t in self.made[place]):
            self.made[place] = _as_tensors(leaf, *self.arrays)
        return self.made[place]


def _takes_gradient_steps(module: Any) -> bool:
    """Closed-form updates write to parameters in place, which needs gradients off. An emission that holds layers
    or an optimiser may take gradient steps instead."""
    layers = any(not isinstance(part, stock.Distribution) for part in modules.parts(module).values())
    return layers or any(isinstance(value, torch.optim.Optimizer) for value in vars(module).values())


def trained_tensors(module: Any, frozen_too: bool = False) -> dict[str, torch.Tensor]:
    """The Parameters that are not frozen, less the ones of `initial`, which is an emission in its own right."""
    return {
        name: tensor
        for name, tensor in module.named_parameters()
        if not (name.endswith("_device") or name.startswith("initial."))
        and (frozen_too or not getattr(tensor, "frozen", False))
    }


def _refresh(leaf: Any) -> None:
    """A stock distribution, or a subclass of one, scores by what it derived, which an edit leaves behind."""
    for part in modules.walk(leaf):
        if part is not leaf._modules.get("initial"):
            stock.refresh(part, keep_sums=True)


@contextmanager
def _evaluating(leaf: Any) -> Iterator[None]:
    """In training mode, dropout and batch normalisation would make a score depend on chance and on other frames."""
    training = [part for part in modules.walk(leaf) if part.training]
    for part in training:
        vars(part)["training"] = False
    try:
        yield
    finally:
        for part in training:
            vars(part)["training"] = True


def _own_tails(
    leaf: Any, name: str, frames: Frames, inputs: tuple[FloatArray, ...], log_density: Any
) -> Tails:
    """(frames, features) from a user's `cdf`. What that gains at x itself is the probability of x."""
    if not hasattr(leaf, "cdf"):
        signature = f"cdf({', '.join(['X', 'past', 'inputs'][: len(inputs)])})"
        raise NoCDF(
            f"{name} has no distribution function. Give it a method {signature} that returns P(x <= X)."
        )
    x = frames.as_type(FLOAT64)
    if x.shape[1] > 1:
        raise NoCDF(
            f"{name} has {x.shape[1]} features, but a cdf serves only one. Use IndependentComponents."
        )
    device = _place_of(leaf)[0]

    def cdf(values: Float64Array) -> Float64Array:
        found = as_array(
            leaf.cdf(*(torch.tensor(a, dtype=torch.float64, device=device) for a in (values, *inputs[1:])))
        )
        if found.size != len(x) or not ((found >= 0) & (found <= 1 + 1e-9)).all():
            raise ValueError(
                f"The cdf of {name} must return one probability for each frame, for any real value."
            )
        return np.minimum(found.reshape(-1, 1), 1.0)

    upto, below = cdf(x), cdf(np.nextafter(x, -np.inf))
    at = np.log(np.where(upto - below > 1e-12 * upto, upto - below, 0))
    # Only residuals need the density, and quantiles ask about values that it may refuse.
    density = _checked(log_density, _as_tensors(leaf, *inputs), name, frames)[:, None] if log_density else 0.0
    return Tails(np.log(np.where(at > -np.inf, below, upto)), np.log1p(-upto), density, at)


class Adapter(Family):
    """Modules of one order, which is 0 unless they depend on earlier frames."""

    DISTRIBUTIONS: ClassVar[tuple[type, ...]] = (torch.nn.Module,)
    METHODS = ()
    thread_safe = False

    @classmethod
    def node(cls, module: Any, reader: Reader, scope: Scope, order: int = 0) -> Node:
        stock.promote(module)
        frozen = bool(reader.get(module, "frozen", False)) or scope.inertia == 1
        has_parameters = getattr(module, "has_parameters", stock.is_initialized(module))
        trained = hasattr(module, "summarize") and not (frozen and has_parameters)
        own = {} if frozen else trained_tensors(module)
        settings = {
            "module": reader.module(module, scope, own if trained else {}, _takes_gradient_steps(module)),
            "order": order,
            "trained": trained,
            "by_gradient": trained and _takes_gradient_steps(module),
            "symbols": isinstance(module, Categorical),
            "frozen": frozen,
        }
        return Node(cls, scope, {}, settings)

    @classmethod
    def placeholders(cls, node: Node, frames: Frames, parameters: Parameters) -> dict[int, Any]:
        if node.settings["order"] or node.settings.get("inputs"):
            parameters.modules[node.settings["module"]].d = frames.values.shape[1]
        return {}

    @classmethod
    def most_symbols(cls, node: Node, feature: int, parameters: Parameters) -> float:
        return np.inf

    @classmethod
    def group_of(cls, node: Node, parameters: Parameters) -> tuple[type[Group], Hashable]:
        return cls, (node.settings["order"], node.settings.get("inputs"))

    def __init__(self, nodes: Sequence[Node], names: list[str], parameters: Parameters) -> None:
        super().__init__(nodes, names, parameters)
        kinds = [type(leaf).__name__ for leaf in self.leaves]
        self.names = [
            name if name == kind else f"{name} ({kind})" for name, kind in zip(names, kinds, strict=True)
        ]
        self.order, self.choice = nodes[0].settings["order"], nodes[0].settings.get("inputs")
        self.trained = {
            k: node.settings["module"] for k, node in enumerate(nodes) if node.settings["trained"]
        }

    def load(self, parameters: Parameters) -> None:
        self.leaves = [parameters.modules[node.settings["module"]] for node in self.nodes]

    def _log_density(self, leaf: Any, *inputs: torch.Tensor) -> torch.Tensor:
        """A distribution's `log_probability`, or any other module's output, with one value a frame."""
        if (
            getattr(type(leaf), "log_probability", None) is LogNormal.log_probability
        ):  # which leaves out 1 / x
            return leaf.log_probability(*inputs) - inputs[0].log().sum(dim=1)
        if hasattr(leaf, "log_probability"):
            return leaf.log_probability(*inputs)
        return leaf(*inputs).squeeze(-1)

    def _summarize(self, leaf: Any, inputs: tuple[torch.Tensor, ...], weights: torch.Tensor) -> None:
        leaf.summarize(*inputs, sample_weight=weights)

    def _inputs(self, frames: Frames) -> tuple[Any, Frames, tuple[FloatArray, ...]]:
        """The rows that are not wholly missing, as frames, and as the arguments of the emissions' methods."""
        rows: Any = slice(None)
        if frames.gaps:
            missing = np.isnan(frames.values)
            if len(partly := np.flatnonzero(missing.any(axis=1) & ~missing.all(axis=1))):
                raise ValueError(
                    f"{frames.place(partly[0])} lacks some features, and {self.names[0]} has no way to leave "
                    "them out. Mark the whole frame missing, or use IndependentComponents."
                )
            frames = frames.take(rows := np.flatnonzero(~missing[:, 0]))
        past = frames.past(self.order) if self.order else frames.values[:, None][:, :0]
        return rows, frames, (frames.values, *self._conditions(past, frames))

    def _conditions(self, past: Any, frames: Any) -> tuple[Any, ...]:
        """The arguments that follow `X`: none, the past, or the past and the inputs of `Frames` or a `Window`."""
        if self.choice:
            return past[:, : self.order], frames.chosen(self.choice)
        return (past[:, : self.order],) if self.order else ()

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        out = np.zeros((self.n_columns, len(frames)))
        rows, seen, inputs = self._inputs(frames)
        copies = _Copies(inputs)
        for k, leaf in enumerate(self.leaves if len(seen) else ()):
            _refresh(leaf)
            with _evaluating(leaf):
                out[k, rows] = _checked(
                    partial(self._log_density, leaf), copies.of(leaf), self.names[k], seen
                )
        return widened(out.T, dtype, stride)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Unsummarized:
        rows, seen, inputs = self._inputs(frames)
        weights = weights[rows, : self.n_columns].astype(FLOAT64)
        wanted = len(seen) and self.trained
        added = Unsummarized([(inputs, weights)] if wanted else [], weights.sum(axis=0))
        return added if sums is None else sums + added

    @torch.inference_mode(False)
    def absorb(self, statistics: Unsummarized, modules: tuple[Any, ...]) -> Unsummarized:
        for inputs, weights in statistics.parts:
            copies = _Copies(inputs)
            for k, number in self.trained.items():
                if statistics.counts[k] > 0:
                    tensors = copies.of(leaf := modules[number])
                    with torch.set_grad_enabled(_takes_gradient_steps(leaf)):
                        self._summarize(leaf, tensors, torch.tensor(weights[:, k], device=tensors[0].device))
        return Unsummarized([], statistics.counts)

    def collect(self, statistics: Unsummarized, update: Update) -> None:
        if self.trained:
            update.estimate(self, statistics)

    def is_tied_to(self, other: Any) -> bool:
        same = type(other) is type(self) and (other.order, other.choice) == (self.order, self.choice)
        return same and not set(self.trained.values()).isdisjoint(other.trained.values())

    def joined(self, others: list[Any], statistics: list[Any], parameters: Parameters) -> tuple[Any, Any]:
        ends = np.cumsum([0, *(len(each.counts) for each in statistics)])
        parts = [
            (inputs, np.pad(weights, ((0, 0), (first, ends[-1] - last))))
            for each, first, last in zip(statistics, ends, ends[1:], strict=False)
            for inputs, weights in each.parts
        ]
        whole, counts = super().joined(others, [each.counts for each in statistics], parameters)
        return whole, Unsummarized(parts, counts)

    @torch.inference_mode(False)
    def estimate(self, statistics: Unsummarized, update: Update) -> None:
        self.absorb(statistics, update.modules)
        fed = statistics.counts > STARVED * statistics.counts.sum()
        for number in dict.fromkeys(number for k, number in self.trained.items() if fed[k]):
            leaf = update.modules[number]
            held = [(t, t.detach().clone()) for t in leaf.parameters() if getattr(t, "frozen", False)]
            with torch.set_grad_enabled(_takes_gradient_steps(leaf)):
                leaf.from_summaries()
            for tensor, value in held:  # in case its own code does not know the flag
                tensor.data = value
            if not stock.is_initialized(leaf):  # it has parameters now, whether or not it says so
                leaf._initialized = True
        for k, number in self.trained.items():
            if not fed[k]:
                stock.forget_sums(update.modules[number])

    def revised(self, observed: Sequence[Any], rule: Rule, past: Any = None) -> Any:
        if not (rule.drawn and observed[0].parts):
            return observed[0] * 0.0
        if self.choice:
            raise ValueError(
                f"{self.names[0]} has code of its own and takes inputs, so it cannot be adapted. Freeze it."
            )
        if self.order:
            past = np.concatenate([inputs[1] for inputs, _ in observed[0].parts])
            past = past[np.random.default_rng(0).integers(len(past), size=DRAWS)]
        try:
            return super().revised(observed, rule, past)
        except (NotImplementedError, AttributeError) as error:
            raise ValueError(f"{self.names[0]} needs a `sample` method to be adapted: {error}") from error

    def draw_with(
        self, column: int, n: int, past: FloatArray | None, inputs: Frames | None, rng: np.random.Generator
    ) -> FloatArray:
        leaf, seed = self.leaves[column], int(rng.integers(2**63))
        if getattr(type(leaf), "sample", None) is Normal.sample and leaf.covariance_type != "full":
            # The method that this subclass inherits takes the variance for the standard deviation.
            return rng.normal(stock.values(leaf.means), np.sqrt(stock.values(leaf.covs)), (n, leaf.d))
        device = _place_of(leaf)[0]
        gpus = [device.index] if device is not None and device.type == "cuda" else []
        with _drawing, torch.random.fork_rng(devices=gpus), torch.no_grad():
            for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
                generator.manual_seed(seed)
            if not (self.order or self.choice):
                return as_array(leaf.sample(n))
            given = _as_tensors(
                leaf, *self._conditions(np.empty((n, 0, self.d)) if past is None else past, inputs)
            )
            return as_array(leaf.sample(*given, torch.Generator(given[0].device).manual_seed(seed // 2)))

    def tails(self, frames: Frames, joint: bool) -> Float64Array:
        out = np.zeros((4, len(frames), self.n_columns, frames.values.shape[1]))
        rows, seen, inputs = self._inputs(frames)
        for k, leaf in enumerate(self.leaves if len(seen) else ()):
            _refresh(leaf)
            with _evaluating(leaf), torch.no_grad():
                if hasattr(leaf, "_tails"):  # one of ours
                    found = leaf._tails(*_as_tensors(leaf, *inputs))
                else:
                    found = _own_tails(
                        leaf, self.names[k], seen, inputs, partial(self._log_density, leaf) if joint else None
                    )
            out[:, rows, k] = np.broadcast_arrays(*found)
        return out

    def tracked(self, tensors: list[torch.Tensor], window: Window) -> torch.Tensor:
        rows = ~window.values.isnan().any(dim=1)
        out = torch.zeros(len(rows), self.n_columns, dtype=torch.float64)
        seen = window.take(rows)
        inputs = (seen.values, *self._conditions(seen.past, seen))
        for k, leaf in enumerate(self.leaves if rows.any() else ()):
            if stock.has_stock_cache(leaf):  # what it derives must be derived again, with a graph
                leaf = copy.copy(leaf)
                vars(leaf)["_buffers"] = dict(leaf._buffers)
                stock.refresh(leaf, tracked=True)
            logs = self._log_density(leaf, *(tensor.to(*_place_of(leaf)) for tensor in inputs))
            out[rows, k] = torch.as_tensor(logs).to(out)
        return out
