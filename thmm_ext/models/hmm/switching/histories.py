"""The chain over histories, each the last order + 1 states, on which a centered regression is an ordinary HMM.

A history's number has its states as digits, the newest first. A sequence begins in one that repeats its first state.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from thmm_ext.emissions.families.regression.centered import CenteredRegressions, Histories
from thmm_ext.inference.batch import Float64Array, IndexArray
from thmm_ext.inference.chunks import require_memory
from thmm_ext.inference.hmm.chain import Chain
from thmm_ext.inference.statistics import Statistics
from thmm_ext.models.markov.network import Network
from thmm_ext.models.markov.transitions import Transitions
from thmm_ext.parameters.record import Node, Parameters
from thmm_ext.parameters.update import Update

BYTES_A_MOVE = 128  # in the tables and the counts of an E-step, for each pair of histories


class HistoryTables:
    """Turns tables over n states into those over histories of 1 + depth, and counts back. Leading axes stay."""

    def __init__(self, n: int, depth: int) -> None:
        self.n, self.size = n, n ** (depth + 1)
        own = np.arange(self.size)
        self.newest: IndexArray = own // n**depth
        self.steady = np.arange(n) * sum(n**k for k in range(depth + 1))  # the history of each state alone
        self.following = np.arange(n) * n**depth + own[:, None] // n  # (histories, the next state)
        self._rows = own[:, None]

    def starts(self, table: Float64Array, never: float) -> Float64Array:
        wide = np.full((*table.shape[:-1], self.size), never)
        wide[..., self.steady] = table
        return wide

    def moves(self, table: Float64Array, never: float) -> Float64Array:
        wide = np.full((*table.shape[:-2], self.size, self.size), never)
        wide[..., self._rows, self.following] = table[..., self.newest, :]
        return wide

    def by_state(self, counts: Float64Array) -> Float64Array:
        return counts.reshape(*counts.shape[:-1], self.n, -1).sum(axis=-1)

    def by_move(self, counts: Float64Array) -> Float64Array:
        return self.by_state(counts[..., self._rows, self.following].mT).mT


class HistoryTransitions(Transitions):
    """The transitions of the `states`, as moves between histories."""

    def __init__(self, states: Any, histories: HistoryTables) -> None:
        self.states, self.histories = states, histories

    def check(self, parameters: Parameters) -> None:
        self.states.check(parameters)

    def chain(self, parameters: Parameters) -> Chain:
        chain, histories = self.states.chain(parameters), self.histories
        starts = histories.starts(chain.starts, -np.inf)
        if chain.varies:
            logits = {key: logit._replace(states=histories.newest) for key, logit in chain.logits.items()}
            chain = replace(chain, logits=logits)
        return replace(
            chain,
            sizes=np.array([histories.size]),
            starts=starts,
            entry=starts,
            ends=chain.ends[:, histories.newest],
            within=histories.moves(chain.within, -np.inf),
        )

    def _folded(self, counts: Statistics) -> Statistics:
        by_state = {name: self.histories.by_state(counts[name]) for name in ("starts", "entry", "ends")}
        return Statistics(counts, within=self.histories.by_move(counts["within"]), **by_state)

    def state_counts(self, counts: Statistics) -> list[Float64Array]:
        return self.states.state_counts(self._folded(counts))

    def collect(self, counts: Statistics, update: Update) -> None:
        self.states.collect(self._folded(counts), update)

    def tables(self, tensors: list[torch.Tensor], chain: Chain) -> list[torch.Tensor]:
        return self.states.tables(tensors, chain)

    def gradients(self, counts: Statistics) -> list[Float64Array]:
        return self.states.gradients(self._folded(counts))


def require_supported(root: Node) -> None:
    """Raise an error unless the states, of which one is centered, have a chain of histories that fits in memory."""
    first = root.parts[0]
    if any(part.kind is not CenteredRegressions or part.settings != first.settings for part in root.parts):
        raise ValueError(
            "A centered regression uses the means of the other states, so all must be centered regressions with "
            "the same order, inputs and covariance_type."
        )
    if "durations" in root.slots:
        raise ValueError("centered=True cannot go with explicit durations. Leave out one or the other.")
    n, length = len(root.parts), first.settings["order"] + 1
    require_memory(
        BYTES_A_MOVE * min(n ** (2 * length), 10**24),
        f"With centered=True, the chain over the {n}^{length} histories of the last {length} states",
    )


def network(record: Any, transitions: Transitions) -> Network:
    """The record's network, where these are the transitions of its states. The root's setting "depth", which only
    a search sets, cuts the histories short."""
    n, depth = record.n_states, record.root.settings.get("depth", record.order)
    states = CenteredRegressions(record.root.parts, [f"state {j}" for j in range(n)], record)
    histories = HistoryTables(n, depth)
    whole = Network(
        HistoryTransitions(transitions, histories), Histories(states, depth), histories.newest, record
    )
    whole.has_components = False
    return whole
