"""A Markov chain of symbols."""

from typing import Any

import numpy as np
from pomegranate.distributions import Categorical

from thmm_ext.emissions import stock
from thmm_ext.emissions.compiled import CompiledEmission
from thmm_ext.emissions.families.symbols.overridden import OverriddenChains
from thmm_ext.emissions.families.symbols.tables import Tables
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Float64Array
from thmm_ext.parameters.domains import LOG_PROBABILITIES
from thmm_ext.parameters.modules import as_parameter
from thmm_ext.parameters.probabilities import as_logs
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Node, Parameters, Scope
from thmm_ext.parameters.update import Update


class TemporalCategorical(CompiledEmission):
    """A Markov chain of symbols: `starts` is the first symbol's distribution, and `edges` each later one's.

    Both go in as probabilities and are stored as logs. Training adds `smoothing` pseudo-counts an entry, shared
    out by the symbols' overall frequencies; None takes the value of the model that holds the emission.
    """

    def __init__(
        self,
        edges: Any = None,
        starts: Any = None,
        n_symbols: int | None = None,
        smoothing: float | None = None,
        inertia: float = 0.0,
        frozen: bool = False,
        check_data: bool = True,
    ) -> None:
        super().__init__(1, None, inertia, frozen, check_data)
        n = (
            n_symbols
            if n_symbols is not None
            else next((len(x) for x in (edges, starts) if x is not None), None)
        )
        self.n_symbols = None if n is None else arguments.count("n_symbols", n)
        self.smoothing = None if smoothing is None else arguments.amount("smoothing", smoothing)
        self.edges: Any = None
        self.starts: Any = None
        self.priors = None
        if n is not None and edges is not None:
            self.edges = as_parameter(as_logs("edges", edges, (n, n)))
            starts = np.full(n, 1 / n) if starts is None else starts
        if n is not None and starts is not None:
            self.starts = as_parameter(as_logs("starts", starts, (n,)))
        self._initialized = edges is not None
        stock.promote(self)

    def _set_initial(self, initial: Any) -> None:
        self.d = 1

    @property
    def initial(self) -> Categorical:
        """A copy of `starts` as a distribution."""
        return Categorical(None if self.starts is None else self.starts.exp()[None])

    def __repr__(self) -> str:
        return f"TemporalCategorical(n_symbols={self.n_symbols})"


class SymbolChains(Tables):
    DISTRIBUTIONS = (TemporalCategorical,)
    OVERRIDDEN = OverriddenChains
    PARAMETERS = {"starts": LOG_PROBABILITIES, "edges": LOG_PROBABILITIES}
    SETTINGS = ("order", "smoothing")

    @classmethod
    def node(cls, module: Any, reader: Reader, scope: Scope) -> Node:
        node = super().node(module, reader, scope)
        node.slots["priors"] = reader.slot(module, "priors", scope, None, optional=True)
        return node

    @classmethod
    def settle(cls, module: Any, node: Node, parameters: Parameters) -> None:
        module.has_parameters = not parameters.lacks(node)

    @classmethod
    def even(cls, node: Node, n: int, d: int) -> dict[str, Any]:
        return {"starts": np.full(n, -np.log(n)), "edges": np.full((n, n), -np.log(n))}

    def logs(self, log: Any, join: Any, **parameters: Any) -> Any:
        return join([parameters["starts"][:, None], parameters["edges"]], 1)[:, None]

    def collect(self, statistics: Float64Array, update: Update) -> None:
        for node, counts in self.by_node(statistics[:, 0]):
            priors = update.old.value(node, "priors")
            if update.starting and priors is None:
                seen = counts.sum(axis=0) + 1
                update.default(node.slots["priors"], priors := seen / seen.sum())
            if counts.any():
                smoothing = (
                    node.scope.smoothing if node.settings["smoothing"] is None else node.settings["smoothing"]
                )
                update.count_chain(node, counts[..., 0, :], counts[..., 1:, :], smoothing, priors)


TemporalCategorical.family = SymbolChains
