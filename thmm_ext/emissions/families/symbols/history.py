"""Markov chains of symbols of any order, one for each feature."""

from typing import Any

import numpy as np

from thmm_ext.emissions.families.symbols.chain import TemporalCategorical
from thmm_ext.emissions.families.symbols.overridden import OverriddenChains
from thmm_ext.emissions.families.symbols.tables import Tables, count_histories
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Float64Array
from thmm_ext.parameters.domains import LOG_PROBABILITIES
from thmm_ext.parameters.modules import as_parameter
from thmm_ext.parameters.probabilities import as_logs
from thmm_ext.parameters.record import Node
from thmm_ext.parameters.update import Rows, Update


class CategoricalHistory(TemporalCategorical):
    """Each feature is a symbol that depends on its own last `order` values, or on as many as there are.

    `edges` is (features, histories, symbols), given as probabilities and stored as logs. The histories run
    from the empty one to the longest, and those of one length are sorted by their earliest symbol first.
    """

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
            self.edges = as_parameter(logs.reshape(len(edges), -1, n))
            self.d, self.has_parameters = len(edges), True

    def __repr__(self) -> str:
        return f"CategoricalHistory(order={self.order}, n_symbols={self.n_symbols})"


class SymbolHistories(Tables):
    DISTRIBUTIONS = (CategoricalHistory,)
    OVERRIDDEN = OverriddenChains
    PARAMETERS = {"edges": LOG_PROBABILITIES}
    SETTINGS = ("order", "smoothing")

    @classmethod
    def even(cls, node: Node, n: int, d: int) -> dict[str, Any]:
        rows = count_histories(n, node.settings["order"])
        return {"edges": np.full((d, rows, n), -np.log(n))}

    def logs(self, log: Any, join: Any, **parameters: Any) -> Any:
        return parameters["edges"]

    def collect(self, statistics: Float64Array, update: Update) -> None:
        for node, counts in self.by_node(statistics):
            if counts.any():
                smoothing = (
                    node.scope.smoothing if node.settings["smoothing"] is None else node.settings["smoothing"]
                )
                update.count(Rows(node.slots["edges"], True, smoothing), counts)


CategoricalHistory.family = SymbolHistories
