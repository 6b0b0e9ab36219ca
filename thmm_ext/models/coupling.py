"""Joining a chain of states to the chains of components inside them."""

from typing import Any

import numpy as np

from thmm_ext.emissions import stock
from thmm_ext.emissions.emission_set import emission_set
from thmm_ext.emissions.group import Settings
from thmm_ext.emissions.kinds import is_mixture
from thmm_ext.emissions.probabilities import STARVED, log
from thmm_ext.emissions.stack import members, size_of
from thmm_ext.emissions.tables import update_chain
from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.chain import Chain
from thmm_ext.inference.statistics import Statistics
from thmm_ext.models.network import Network
from thmm_ext.models.temporal_gmm import TemporalGMM


def has_memory(state: Any) -> bool:
    return isinstance(state, TemporalGMM) and state.temporal


def _rows_of(state: Any, variant: str) -> Float64Array | None:
    """The logs of the state's chain of components, entry last; None if the state is one cell."""
    if isinstance(state, TemporalGMM) and (state.temporal or variant == "components"):
        return state._rows()
    if is_mixture(state) and variant == "components":
        return np.tile(log(stock.values(state.priors)), (state.k + 1, 1))
    return None


def couple(states: list[Any], plain: Chain, shared: bool, variant: str) -> Network:
    """The network of an HMM whose chain of states is `plain`."""
    n = plain.n_cells
    inner = [_rows_of(state, variant) for state in states]
    if all(rows is None for rows in inner):
        return Network(plain, emission_set(states, [f"state {j}" for j in range(n)]), np.arange(n))

    sizes = np.array([1 if rows is None else rows.shape[1] for rows in inner], np.int64)
    shared = shared and any(map(has_memory, states))
    if shared and (len(set(sizes)) > 1 or not all(map(has_memory, states))):
        raise ValueError(
            "With shared=True every state must be a TemporalGMM with the same number of components."
        )
    within, entry = np.full((n, sizes.max(), sizes.max()), -np.inf), np.full((n, sizes.max()), -np.inf)
    parts, names = [], []
    for j, (state, rows, size) in enumerate(zip(states, inner, sizes, strict=True)):
        within[j, :size, :size], entry[j, :size] = (0.0, 0.0) if rows is None else (rows[:-1], rows[-1])
        parts.append([state] if rows is None else members(state.distributions))
        names += [f"state {j}"] if rows is None else [f"component {k} of state {j}" for k in range(size)]
    one_codebook = shared and variant == "states" and len({tuple(map(id, part)) for part in parts}) == 1
    cells = parts[0] if one_codebook else [cell for part in parts for cell in part]
    starts, ends = plain.starts.T + entry, np.broadcast_to(plain.ends.T, entry.shape)
    chain = Chain(sizes, starts, ends, plain.within[0], within, entry, shared, plain.shortest, one_codebook)
    return Network(
        chain, emission_set(cells, names[: sum(map(size_of, cells))]), np.repeat(np.arange(n), sizes)
    )


def state_counts(network: Network, statistics: Statistics) -> tuple[Float64Array, Float64Array, Float64Array]:
    """The counts of starts, edges and ends of the chain of states."""
    if len(network.chain.sizes) != len(network.firsts):
        return statistics["starts"][0], statistics["within"][0], statistics["ends"][0]
    edges = statistics["switch"]
    return statistics["starts"].sum(axis=1), edges, statistics["ends"].sum(axis=1)


def update_components(states: list[Any], statistics: Statistics, settings: Settings) -> float:
    """Re-estimate the chain inside each state, once for a TemporalGMM that serves several."""
    counts: dict[Any, Float64Array] = {}
    for j, state in enumerate(states):
        if has_memory(state):
            entered = statistics["starts"][j] + statistics["entry"][j]
            own = np.vstack([statistics["within"][j, : state.k], entered])[:, : state.k]
            counts[state] = counts.get(state, 0.0) + own
    return sum(
        update_chain(state, np.exp(state._rows()), own, settings)
        for state, own in counts.items()
        if own.sum() > STARVED * statistics["switch"].sum()
    )
