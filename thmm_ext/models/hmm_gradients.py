"""A TemporalHMM's log-likelihood as a function of its torch parameters and of the frames."""

import math
from typing import Any

import torch

from thmm_ext.emissions.stack import members
from thmm_ext.inference import autograd
from thmm_ext.inference.batch import Batch, Float64Array
from thmm_ext.inference.semimarkov_chain import TimedChain
from thmm_ext.inference.statistics import Statistics
from thmm_ext.models.coupling import has_memory, state_counts
from thmm_ext.models.gradients import densities, labelled
from thmm_ext.models.network import Network


def of_hmm(model: Any, network: Network, X: Any, batch: Batch, given: bool = False) -> torch.Tensor:
    """The scores of a TemporalHMM. If `given`, `X` holds log densities in place of frames."""
    states = [] if given else members(model.distributions)
    inner = {j: state for j, state in enumerate(states) if has_memory(state)}
    cells = [members(state.distributions) if j in inner else [state] for j, state in enumerate(states)]
    if given:
        logs = autograd.tracked_frames(X, batch)
    else:
        used = cells[:1] if network.chain.one_codebook else cells
        logs = densities(model, [cell for own in used for cell in own], X, batch)
    timed = isinstance(network.chain, TimedChain)
    ends = torch.zeros_like(model.starts) if model.ends is None else model.ends
    tables = _timed_tables(model, network.chain, ends) if timed else [model.starts, model.edges, ends]
    tables += [table for state in inner.values() for table in (state.starts, state.edges)]

    def count(counts: Any) -> list[Float64Array]:
        found = list(state_counts(network, Statistics(counts._asdict())))
        if timed:
            found.append(counts.hazards)
        for j, state in inner.items():
            found += [(counts.starts + counts.entry)[j, : state.k], counts.within[j, : state.k, : state.k]]
        return found

    return autograd.chain_scores(network.chain, batch, labelled(network, batch, logs), tables, count)


def _timed_tables(model: Any, chain: Any, ends: torch.Tensor) -> list[torch.Tensor]:
    """Starts, where a state leads once it ends, and its hazards."""
    edges = model.edges
    final = torch.from_numpy((chain.hazards[:, :, 0] == -math.inf).all(axis=1)).to(edges.device)[:, None]
    leaving = (-torch.where(final, -math.inf, edges.diagonal()[:, None]).expm1()).log()
    switch = (edges - leaving).masked_fill(torch.eye(len(edges), dtype=torch.bool, device=edges.device), 0)
    # Sums of a row from each age on. The floor is far below any probability, but keeps gradients finite.
    logs = torch.column_stack([model.durations, model.longer]).clamp(min=-1e4)
    reached = logs.flip(1).logcumsumexp(dim=1).flip(1)
    hazards = torch.stack([logs[:, :-1], reached[:, 1:]], dim=2) - reached[:, :-1, None]
    ends = ends if model.ends is None else ends - leaving[:, 0]
    return [model.starts, switch, ends, hazards.masked_fill(final[:, :, None], 0)]
