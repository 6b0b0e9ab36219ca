"""A chain model unrolled over time as a pgmpy Bayesian network."""

import itertools
from typing import Any

import numpy as np

from thmm_ext.emissions.emission_set import Mixtures
from thmm_ext.emissions.frames import Frames
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import FLOAT64, Batch, Float64Array
from thmm_ext.inference.chunks import require_memory
from thmm_ext.inference.validation import as_batch
from thmm_ext.models.gmm import TemporalGMM
from thmm_ext.models.markov.model import MarkovModel
from thmm_ext.parameters.record import Node


def to_pgmpy(model: Any, length: int, frames: Any = None) -> Any:
    """The DiscreteBayesianNetwork of a TemporalHMM or TemporalGMM over `length` frames.

    Its nodes, for t from 0, are "state_t", "component_t" where states have components, and "x_t". A discrete
    model's "x_t" is the symbol, or "x_t_i" that of feature i. For any other model pass one sequence as
    `frames`: "x_t" is then true with a probability in proportion to that frame's density.

    Pass `network.evidence` to queries. It holds the frames and, for a model with `ends`, that the sequence
    "continues_t" and then "ends". The log-likelihood is that of the evidence plus `network.log_scale`.
    """
    if not isinstance(model, MarkovModel):
        raise ValueError(
            f"A {type(model).__name__} has no discrete states. Give a TemporalHMM or TemporalGMM."
        )
    if getattr(model, "max_duration", None) is not None:
        raise ValueError("This model has explicit durations, which a chain of states cannot hold.")
    if model._record().input_choices:
        raise ValueError("This model depends on inputs, for which the network has no nodes.")
    batch = None if frames is None else model._checked([frames])[1]
    if batch is not None and len(batch.frames) != arguments.count("length", length):
        raise ValueError(f"length is {length}, but there are {len(batch.frames)} frames.")
    graph = _Unrolled(model, arguments.count("length", length))
    graph.add_hidden()
    n_symbols = _count_symbols(graph.parameters)
    # A gap restarts an emission's history, where a network of symbols would sum over it.
    if n_symbols and (batch is None or not (batch.gaps and graph.parameters.order)):
        graph.add_symbols(n_symbols, batch)
    elif batch is not None:
        graph.add_frames(batch)
    return graph.finished()


def _count_symbols(parameters: Any) -> int | None:
    """The size of the alphabet, if every substate emits symbols, each feature's on its own."""

    def leaves(node: Node, depth: int) -> list[Node]:
        """Mixtures below those whose components are nodes of the network would join the features."""
        if issubclass(node.kind, Mixtures) and (depth or parameters.n_features == 1):
            return [leaf for part in node.parts for leaf in leaves(part, 0)]
        return [node]

    depth = int(parameters.PART == "state")
    found = [leaf for part in parameters.root.parts for leaf in leaves(part, depth)]
    if not all("alphabet" in leaf.slots for leaf in found):
        return None
    sizes = {int(parameters.value(leaf, "alphabet")) for leaf in found}
    return sizes.pop() if len(sizes) == 1 else None


class _Unrolled:
    def __init__(self, model: Any, length: int) -> None:
        self.model, self.parameters, self.length = model, model._record(), length
        self.tables: dict[str, tuple[list[str], Float64Array]] = {}  # parents, and (*parents, node)
        self.evidence: dict[str, int] = {}
        self.log_scale = 0.0
        self.mixture = isinstance(model, TemporalGMM)
        self.network = self.parameters.decoding(components=True)
        self.nested = not self.mixture and self.network.chain.n_substates > model.k

    def substate(self, t: int) -> list[str]:
        if self.mixture:
            return [f"component_{t}"]
        return [f"state_{t}", f"component_{t}"][: 1 + self.nested]

    def by_substate(self, values: Float64Array, fill: float) -> Float64Array:
        """(substates, ...) with an axis for each node of a substate."""
        if not self.nested:
            return values
        live = self.network.chain.live
        out = np.full((*live.shape, *values.shape[1:]), fill)
        out[live] = values
        return out

    def observe(self, node: str, parents: list[str], logs: Float64Array) -> None:
        """A node that is known to be true, which weighs its parents by exp(logs)."""
        top = float(logs.max()) if logs.max() > -np.inf else 0.0
        likelihood = np.exp(logs - top)
        self.tables[node] = parents, np.stack([1 - likelihood, likelihood], axis=-1)
        self.evidence[node], self.log_scale = 1, self.log_scale + top

    def add(self, node: str, parents: list[str], weights: Float64Array) -> None:
        """A node and its table. Rows that nothing can reach are made even."""
        sums = weights.sum(axis=-1, keepdims=True)
        self.tables[node] = (
            parents,
            np.where(sums > 0, weights / np.where(sums > 0, sums, 1), 1 / weights.shape[-1]),
        )

    def add_hidden(self) -> None:
        chain = self.network.chain if self.mixture else self.parameters.state_chain()
        starts, edges = np.exp(chain.starts[0]), np.exp(chain.within[0])
        self.add(self.substate(0)[0], [], starts)
        self.log_scale += float(np.log(starts.sum()))
        staying = np.logaddexp.reduce(chain.within[0], axis=1)
        for t in range(1, self.length):
            if self.mixture and not self.model.temporal:
                self.add(self.substate(t)[0], [], starts)
                continue
            self.add(self.substate(t)[0], self.substate(t - 1)[:1], edges)
            if np.abs(staying).max() > 1e-12:
                self.observe(f"continues_{t - 1}", self.substate(t - 1)[:1], staying)
        if getattr(self.model, "ends", None) is not None and self.length >= chain.shortest:
            self.observe("ends", self.substate(self.length - 1)[:1], chain.ends[0])
        if self.nested:
            self._add_components()

    def _add_components(self) -> None:
        chain = self.network.chain
        entry, within = np.exp(chain.entry), np.exp(chain.within)
        memory = any(getattr(state, "temporal", False) for state in self.model.distributions)
        require_memory(32 * len(entry) * within.size * self.length * memory, "The tables of components")
        stays = np.eye(len(entry), dtype=bool)[:, :, None, None]
        for t in range(self.length):
            (state, component), before = self.substate(t), self.substate(t - 1)
            if t == 0 or not memory:
                self.add(component, [state], entry)
            elif chain.shared:
                self.add(component, [state, before[1]], within)
            else:
                self.add(component, [before[0], state, before[1]], np.where(stays, within, entry[:, None]))

    def add_frames(self, batch: Batch) -> None:
        logs = self.network.emissions.evaluate(Frames.of(batch), FLOAT64, 0)[
            :, : self.network.chain.n_substates
        ]
        for t, row in enumerate(logs):
            self.observe(f"x_{t}", self.substate(t), self.by_substate(row, -np.inf))

    def add_symbols(self, n: int, batch: Batch | None) -> None:
        d, order = self.model.d, self.parameters.order
        if batch is not None:
            self.model.log_probability(batch)  # this names a symbol that is not in the alphabet
        for i in range(d):
            names = [f"x_{t}" if d == 1 else f"x_{t}_{i}" for t in range(self.length)]
            tables = [self._symbol_table(n, i, depth) for depth in range(min(order + 1, self.length))]
            for t, name in enumerate(names):
                self.add(name, self.substate(t) + names[max(t - order, 0) : t], tables[min(t, order)])
                if batch is not None and not np.isnan(symbol := batch.frames[t, i]):
                    self.evidence[name] = int(symbol)

    def _symbol_table(self, n: int, feature: int, depth: int) -> Float64Array:
        """(*substate, *earlier symbols, symbol), read off the emissions by scoring every such run."""
        substates, runs = self.network.chain.n_substates, n ** (depth + 1)
        require_memory(8 * runs * (depth + 1) * (substates + 16 + self.model.d), "The table of symbols")
        values = np.full((runs, depth + 1, self.model.d), np.nan)
        values[:, :, feature] = list(itertools.product(range(n), repeat=depth + 1))
        logs = self.network.emissions.evaluate(Frames.of(as_batch(values)), FLOAT64, 0)
        return self.by_substate(
            np.exp(logs[depth :: depth + 1, :substates].T).reshape(substates, *[n] * (depth + 1)), 1.0
        )

    def finished(self) -> Any:
        from pgmpy.factors.discrete import TabularCPD
        from pgmpy.models import DiscreteBayesianNetwork

        graph = DiscreteBayesianNetwork()
        graph.add_nodes_from(self.tables)
        for node, (parents, table) in self.tables.items():
            graph.add_edges_from((parent, node) for parent in parents)
            size = table.shape[-1]
            graph.add_cpds(TabularCPD(node, size, table.reshape(-1, size).T, parents, list(table.shape[:-1])))
        graph.evidence, graph.log_scale = self.evidence, self.log_scale
        return graph
