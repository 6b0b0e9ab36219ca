"""Logistic regressions, whose linear predictors are the log odds of each outcome against outcome 0."""

from typing import Any

import numpy as np
import torch
from scipy.special import expit, log_softmax

from thmm_ext.emissions.families.bernoulli import Bernoullis
from thmm_ext.emissions.families.regression.generalized import Expansion, GeneralizedRegressions, share_for
from thmm_ext.emissions.families.symbols.tables import symbols_of
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.tails import Tails, from_masses
from thmm_ext.emissions.window import Window
from thmm_ext.inference.batch import Float64Array, FloatArray
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Node, Parameters, Scope

MOST_SYMBOLS = 256  # the curvature has an entry for each pair of them, at every frame


def _log_odds(frames: Frames, n_symbols: int) -> Float64Array:
    counts = (frames.values[..., None] == np.arange(n_symbols)).sum(axis=0) + 0.5
    return np.log(counts[:, 1:] / counts[:, :1])


def _log_masses(predictors: Float64Array) -> Float64Array:
    return log_softmax(np.insert(predictors, 0, 0.0, axis=-1), axis=-1)


class Logits(GeneralizedRegressions):
    DISCRETE = True

    def safe_share(self, sums: Expansion, change: Float64Array) -> Float64Array:
        above, below = (sums.largest(side).max(axis=2, initial=0) for side in (change, -change))
        local = share_for(np.maximum(above, below) if change.shape[2] == 1 else above + below)
        # The curvature also has a bound that holds everywhere (Böhning's), which suits inputs with long tails.
        products = np.einsum("kdpi,kdij,kdqj->kdpq", change, sums.gram, change)
        bound = (np.einsum("kdqq->kd", products) - products.sum(axis=(2, 3)) / (change.shape[2] + 1)) / 2
        own = np.einsum("kdpi,kdpiqj,kdqj->kd", change, sums.curvature, change)
        return np.maximum(local, np.minimum(own / np.maximum(bound, 1e-300), 1))

    def distribution(self, x: Float64Array, predictors: Float64Array) -> Tails:
        return from_masses(
            x, _log_masses(predictors), lambda table, k: np.take_along_axis(table, k[..., None], -1)[..., 0]
        )

    def moments(self, predictors: Float64Array) -> tuple[Float64Array, Float64Array]:
        masses, symbols = np.exp(_log_masses(predictors)), np.arange(predictors.shape[-1] + 1)
        means = masses @ symbols
        return means, (masses * (symbols - means[..., None]) ** 2).sum(axis=-1)

    def random(self, column: int, predictors: Float64Array, rng: np.random.Generator) -> FloatArray:
        bounds = np.exp(_log_masses(predictors)).cumsum(axis=-1)[..., :-1]
        return (bounds <= rng.random((*predictors.shape[:2], 1))).sum(axis=-1)


class BernoulliRegressions(Logits):
    SUPPORT, outside = Bernoullis.SUPPORT, staticmethod(Bernoullis.outside)

    @classmethod
    def link(cls, node: Node, frames: Frames, parameters: Parameters) -> Float64Array:
        return _log_odds(frames, 2)[:, 0]

    @classmethod
    def most_symbols(cls, node: Node, feature: int, parameters: Parameters) -> float:
        return 2

    def log_mass(self, x: torch.Tensor, predictors: torch.Tensor, **parameters: Any) -> torch.Tensor:
        return torch.nn.functional.logsigmoid((2 * x - 1) * predictors[..., 0])

    def expanded(self, x: Float64Array, predictors: Float64Array) -> tuple[Any, Any, Any]:
        misses = expit((signs := 1 - 2 * x[..., None]) * predictors)
        return -signs * misses, (misses * (1 - misses))[..., None], 0.0


class CategoricalRegressions(Logits):
    CONSTANTS = {"symbols": True}
    OUTPUT_AXIS = True

    @classmethod
    def node(cls, module: Any, reader: Reader, scope: Scope) -> Node:
        node = super().node(module, reader, scope)
        node.slots["alphabet"] = reader.slot(module, "n_symbols", scope, None, optional=True, plain=True)
        return node

    @classmethod
    def most_symbols(cls, node: Node, feature: int, parameters: Parameters) -> float:
        for name, axis in (("intercept", -1), ("coefficients", -2)):
            if (value := parameters.value(node, name)) is not None:
                return value.shape[axis] + 1
        return np.inf if (n := parameters.value(node, "alphabet")) is None else float(n)

    @classmethod
    def link(cls, node: Node, frames: Frames, parameters: Parameters) -> Float64Array:
        if (n := cls.most_symbols(node, 0, parameters)) == np.inf:
            largest = np.fmax.reduce(frames.values, initial=0) if frames.largest is None else frames.largest
            n = max(largest.max() // 1 + 1, 2)
        symbols_of(frames, int(n))
        if n > MOST_SYMBOLS:
            raise ValueError(f"A categorical Regression takes at most {MOST_SYMBOLS} symbols, not {n:g}.")
        return _log_odds(frames, int(n))

    @classmethod
    def placeholders(cls, node: Node, frames: Frames, parameters: Parameters) -> dict[int, Any]:
        found = super().placeholders(node, frames, parameters)
        return found | {node.slots["alphabet"]: np.array(found[node.slots["intercept"]].shape[1] + 1.0)}

    def window(self, frames: Frames) -> Window:
        symbols_of(frames, self.intercept.shape[2] + 1)
        return super().window(frames)

    def log_mass(self, x: torch.Tensor, predictors: torch.Tensor, **parameters: Any) -> torch.Tensor:
        logs = torch.nn.functional.pad(predictors, (1, 0)).log_softmax(dim=3)
        return logs.take_along_dim(x.long()[..., None], dim=3)[..., 0]

    def expanded(self, x: Float64Array, predictors: Float64Array) -> tuple[Any, Any, Any]:
        masses, q = np.exp(_log_masses(predictors))[..., 1:], predictors.shape[3]
        curvature = masses[..., None] * (np.eye(q) - masses[..., None, :])
        return (x[..., None] == np.arange(1, q + 1)) - masses, curvature, 0.0
