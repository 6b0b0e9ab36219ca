"""Stock LogNormals and HalfNormals, which are Gaussians of the frames after a change."""

import math
from collections.abc import Hashable, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from pomegranate.distributions import HalfNormal, LogNormal
from scipy.special import softmax

from thmm_ext.emissions.emission_set import emission_set
from thmm_ext.emissions.families.normal.full import Normals
from thmm_ext.emissions.families.normal.scatter import Scatter
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group, widened
from thmm_ext.emissions.tails import Tails, mixed
from thmm_ext.emissions.window import Window
from thmm_ext.inference.batch import FLOAT64, Float64Array, FloatArray
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Node, Parameters, Scope
from thmm_ext.parameters.update import Update

MOST_SIGNS = 10


class Transformed(Group):
    """A node's one part is the Gaussian."""

    def __init__(self, nodes: Sequence[Node], names: list[str], parameters: Parameters) -> None:
        super().__init__(nodes, names, parameters)
        self.inner = emission_set([node.parts[0] for node in nodes], names, parameters)

    @classmethod
    def group_of(cls, node: Node, parameters: Parameters) -> tuple[type[Group], Hashable]:
        return cls, node.parts[0].kind.group_of(node.parts[0], parameters)

    def load(self, parameters: Parameters) -> None:
        self.inner = self.inner.at(parameters)

    def statistics(self, sums: Any, dtype: np.dtype) -> Any:
        return self.inner.statistics(sums, dtype)

    def collect(self, statistics: Any, update: Update) -> None:
        self.inner.collect(statistics, update)


class LogNormals(Transformed):
    """Gaussians of log x. The density is that of x, where pomegranate leaves out its factor 1 / x.

    At exactly 0 it is 0, so that a mixture gives zeros to a DiracDelta.
    """

    DISTRIBUTIONS = (LogNormal,)

    @classmethod
    def read(cls, module: Any, reader: Reader, scope: Scope) -> Node:
        return Node(
            cls,
            scope,
            {},
            {},
            (Normals.node(module, reader, scope._replace(typical_variance=None, logarithmic=True)),),
        )

    @staticmethod
    def changed(frames: Frames) -> Frames:
        """The logs, with 0 in place of that of 0."""
        if (wrong := frames.values < 0).any():
            row, feature = np.argwhere(wrong)[0]
            raise ValueError(
                f"{frames.place(row)} holds {frames.values[row, feature]}; a LogNormal needs x > 0."
            )
        values = frames.as_type(FLOAT64)
        return Frames(np.log(values + (values == 0)), frames.gaps, place=frames.place)

    @classmethod
    def placeholders(cls, node: Node, frames: Frames, parameters: Parameters) -> dict[int, Any]:
        logs, zero = cls.changed(frames), _has_zero(frames)
        return super().placeholders(
            node, logs if zero.all() else Frames(logs.values[~zero], logs.gaps), parameters
        )

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        rows = self.inner.evaluate(logs := self.changed(frames), dtype, stride)
        rows[:, : self.n_columns] -= np.nansum(logs.values, axis=1, keepdims=True)
        rows[_has_zero(frames), : self.n_columns] = -np.inf
        return rows

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Any:
        if (zero := _has_zero(frames)).any():
            weights = widened(weights[:, : self.n_columns] * ~zero[:, None], weights.dtype, weights.shape[1])
        return self.inner.accumulate(sums, self.changed(frames), weights)

    def tracked(self, tensors: list[torch.Tensor], window: Window) -> torch.Tensor:
        X = window.values
        logs = torch.where(X.isnan(), math.nan, X.nan_to_num(1.0).masked_fill(X == 0, 1).log())
        found = self.inner.tracked(tensors, window._replace(values=logs)) - logs.nansum(dim=1, keepdim=True)
        return found.masked_fill((X == 0).any(dim=1, keepdim=True), -math.inf)

    def tails(self, frames: Frames, joint: bool) -> Float64Array:
        logs = np.log(np.maximum(frames.as_type(FLOAT64), np.finfo(float).smallest_subnormal))
        found = self.inner.tails(Frames(logs, frames.gaps), joint)
        found[2] -= np.nan_to_num(logs)[:, None]
        np.copyto(found[::2], -np.inf, where=frames.values[:, None] <= 0)
        return found

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return np.exp(self.inner.draw(column, n, past, rng))


class HalfNormals(Transformed):
    """The absolute values of a Gaussian's features: the density sums the Gaussian's over every choice of signs.

    pomegranate doubles a Gaussian's density once, whatever the number of features, and also where x < 0.
    """

    DISTRIBUTIONS = (HalfNormal,)

    @classmethod
    def read(cls, module: Any, reader: Reader, scope: Scope) -> Node:
        reader.slot(module, "means", scope, None, inertia=1.0)
        return Node(cls, scope, {}, {}, (Normals.node(module, reader, scope),))

    @classmethod
    def placeholders(cls, node: Node, frames: Frames, parameters: Parameters) -> dict[int, Any]:
        mirrored = Frames(np.vstack([frames.values, -frames.values]), frames.gaps)
        zeros = {node.parts[0].slots["means"]: np.zeros(frames.values.shape[1])}
        return super().placeholders(node, mirrored, parameters) | zeros

    @property
    def signs(self) -> Float64Array:
        """(choices, features). Where features are independent and centred, one choice stands for all."""
        inner: Any = self.inner
        if not inner.means.any() and (inner.covs.ndim == 2 or not np.triu(inner.covs, 1).any()):
            return np.ones((1, inner.d))
        if inner.d > MOST_SIGNS:
            raise ValueError(
                f"{self.names[0]} is a HalfNormal with correlations or means, which can have at most {MOST_SIGNS} "
                'features. Use covariance_type="diag".'
            )
        return np.array(list(product([1.0, -1.0], repeat=inner.d)))

    def _signed(self, frames: Frames) -> tuple[list[Frames], Float64Array]:
        """The frames under each choice of signs, and (choices, frames, columns) log densities."""
        signed = [Frames(frames.values * signs, frames.gaps, place=frames.place) for signs in self.signs]
        return signed, np.array([self.inner.evaluate(own, FLOAT64, 0)[:, : self.n_columns] for own in signed])

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        logs, seen = self._signed(frames)[1], (~np.isnan(frames.values)).sum(axis=1, keepdims=True)
        mean = np.logaddexp.reduce(logs) - np.log(len(logs))
        negative = (frames.values < 0).any(axis=1, keepdims=True)
        return widened(np.where(negative, -np.inf, mean + seen * np.log(2)), dtype, stride)

    def tracked(self, tensors: list[torch.Tensor], window: Window) -> torch.Tensor:
        X, signs = window.values, torch.from_numpy(self.signs)
        logs = torch.stack([self.inner.tracked(tensors, window._replace(values=X * own)) for own in signs])
        mean = (
            logs.logsumexp(dim=0) - math.log(len(logs)) + math.log(2) * (~X.isnan()).sum(dim=1, keepdim=True)
        )
        return mean.masked_fill((X < 0).any(dim=1, keepdim=True), -math.inf)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Any:
        weights = weights[:, : self.n_columns] * ~(frames.values < 0).any(axis=1, keepdims=True)
        signed, logs = self._signed(frames)
        for own, shares in zip(signed, softmax(logs, axis=0), strict=True):
            sums = self.inner.accumulate(sums, own, widened(weights * shares, FLOAT64))
        return sums

    def collect(self, statistics: Any, update: Update) -> None:
        if (
            isinstance(statistics, Scatter) and len(self.signs) == 1
        ):  # the other choices cancel its correlations
            statistics = statistics.about(np.zeros(statistics.centre.shape))
            statistics = Scatter(statistics.centre, statistics.sums * np.eye(statistics.sums.shape[1]))
        super().collect(statistics, update)

    def tails(self, frames: Frames, joint: bool) -> Float64Array:
        """A mixture over the signs of the earlier features, of the Gaussian's probability between -x and x."""
        x = np.maximum(frames.as_type(FLOAT64), 0)
        out = np.empty((4, len(x), self.n_columns, x.shape[1]))
        for i in range(x.shape[1]):
            each, weights = [], []
            for signs in np.unique(np.where(np.arange(x.shape[1]) < i * joint, self.signs, 1), axis=0):
                right = self.inner.tails(Frames(x * signs, frames.gaps), joint)
                signs[i] = -1
                left = self.inner.tails(Frames(x * signs, frames.gaps), joint)
                each.append(
                    _folded(left[..., i], right[..., i], x[:, i, None], frames.values[:, i, None] < 0)
                )
                weights.append(right[2, :, :, : i * joint].sum(axis=2))
            logs, choices = np.stack(weights, axis=2), np.stack(each, axis=3)
            found = mixed(logs.reshape(-1, len(each)), choices.reshape(4, -1, len(each), 1), False)
            out[..., i] = found.reshape(out.shape[:3])
        return Tails(*out).stacked(frames.values, self.n_columns)

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return np.abs(self.inner.draw(column, n, past, rng))


def _has_zero(frames: Frames) -> np.ndarray:
    return (frames.values == 0).any(axis=1)


def _folded(left: Float64Array, right: Float64Array, x: Float64Array, negative: np.ndarray) -> Float64Array:
    """The stacked tails of |X| at x, from those of X at -x and at x."""
    density = np.where(negative, -np.inf, np.logaddexp(left[2], right[2]))
    larger, smaller = np.where(right[0] < left[1], [right[0], left[0]], [left[1], right[1]])
    # Near 0 the difference cancels, but the density is flat there.
    below = np.where(
        larger - smaller > 1e-6, larger + np.log(-np.expm1(smaller - larger)), density + np.log(x)
    )
    return np.array([below, np.logaddexp(left[0], right[1]), density, right[3]])
