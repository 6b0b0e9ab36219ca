"""Stock Categoricals and JointCategoricals."""

import math
from itertools import product
from typing import Any

import numpy as np
from pomegranate.distributions import Categorical, JointCategorical

from thmm_ext.emissions import stock
from thmm_ext.emissions.adapter import Adapter
from thmm_ext.emissions.families.symbols.tables import MOST_SYMBOLS, Tables, symbols_of
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Linear
from thmm_ext.emissions.tails import Tails, from_masses
from thmm_ext.inference.batch import Float64Array, patterns
from thmm_ext.inference.chunks import require_memory
from thmm_ext.parameters.domains import PROBABILITIES
from thmm_ext.parameters.modules import as_parameter
from thmm_ext.parameters.probabilities import TRACE
from thmm_ext.parameters.record import Node, Parameters
from thmm_ext.parameters.update import Rows, Update


class Categoricals(Tables):
    DISTRIBUTIONS = (Categorical,)
    PARAMETERS = {"probs": PROBABILITIES}
    SETTINGS = ("pseudocount",)
    ALPHABET = "n_keys"
    probs: Float64Array  # (columns, features, symbols)

    @classmethod
    def settle(cls, module: Any, node: Node, parameters: Parameters) -> None:
        if (
            module.n_keys is None and module.probs is not None
        ):  # a clone keeps frozen probs, and so their size
            module.n_keys = module.probs.shape[1]
        super().settle(module, node, parameters)

    @classmethod
    def even(cls, node: Node, n: int, d: int) -> dict[str, Any]:
        return {"probs": np.full((d, n), 1 / n)}

    def logs(self, log: Any, join: Any, **parameters: Any) -> Any:
        return log(parameters["probs"])[:, :, None]

    def linear_forms(self, known: int) -> list[list[Linear] | None]:
        symbols = np.arange(self.n_symbols)
        return Linear.independent(means := self.probs @ symbols, self.probs @ symbols**2 - means**2)

    def collect(self, statistics: Float64Array, update: Update) -> None:
        for node, counts in self.by_node(statistics):
            if counts.any():
                smoothing = float(node.settings["pseudocount"]) or TRACE * node.scope.smoothing
                update.count(Rows(node.slots["probs"], False, smoothing), counts[..., 0, :])


class JointCategoricals(Adapter):
    """Their own code does the work, but it takes 0.5 for 0, and would choose a shape that it cannot sample."""

    DISTRIBUTIONS = (JointCategorical,)
    DISCRETE = True

    @classmethod
    def placeholders(cls, node: Node, frames: Frames, parameters: Parameters) -> dict[int, Any]:
        if not stock.is_initialized(module := parameters.modules[node.settings["module"]]):
            sizes = symbols_of(frames, MOST_SYMBOLS).max(axis=0).clip(0) + 1
            sizes = (
                sizes if frames.largest is None else np.minimum(frames.largest + 1, MOST_SYMBOLS).astype(int)
            )
            require_memory(64 * math.prod(sizes.tolist()), "The table of a JointCategorical")
            module.n_categories = tuple(sizes.tolist())
            module.probs = as_parameter(np.full(sizes, 1 / sizes.prod()), module.device)
            stock.settle(module, len(sizes))
        return {}

    def tails(self, frames: Frames, joint: bool) -> Float64Array:
        x = np.nan_to_num(frames.values)
        out, each = np.empty((4, len(x), self.n_columns, self.d)), np.arange(len(x))
        for (k, leaf), i in product(enumerate(self.leaves), range(self.d)):
            probs, earlier = stock.values(leaf.probs), i * joint
            table = probs.sum(axis=tuple(axis for axis in range(earlier, self.d) if axis != i))
            rows = np.empty((len(x), probs.shape[i]))
            for own, seen in patterns(np.isnan(frames.values[:, :earlier])):
                given = table.sum(axis=tuple(set(range(earlier)) - set(seen)))
                rows[own] = given[tuple(x[own][:, seen].astype(np.int64).T)]
            logs = np.log(rows / np.maximum(rows.sum(axis=1, keepdims=True), 1e-300))
            out[:, :, k, i] = from_masses(x[:, i], logs, lambda table, symbol: table[each, symbol])
        return Tails(*out).stacked(frames.values, self.n_columns)

    def _inputs(self, frames: Frames) -> Any:
        for leaf in self.leaves:
            for i, size in enumerate(leaf.probs.shape):
                symbols_of(frames.feature(i), size)
        return super()._inputs(frames)
