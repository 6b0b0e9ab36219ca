"""Each label's HMM or GMM in the decoder's form: state transitions, and frame scores for each state."""

from typing import Any

import numpy as np
from pomegranate.hmm import DenseHMM

from thmm_ext.decode.scorer import with_early_exits
from thmm_ext.inference.batch import Batch, FloatArray, IndexArray
from thmm_ext.inference.densities import Pool
from thmm_ext.inference.lattice.first_pass import LabelChains
from thmm_ext.inference.threads import parallel_map
from thmm_ext.inference.validation import as_array
from thmm_ext.models.hmm.model import TemporalHMM
from thmm_ext.models.markov.model import MarkovModel
from thmm_ext.parameters.probabilities import log

CHUNK = 2048  # frames whose densities under one model stay in the cache
MIXING_STEPS = 8


def label_chains(models: list[Any], lengths: IndexArray, labels: IndexArray) -> LabelChains | None:
    """Each HMM's transitions. A GMM is one state, and other models do not score frames."""
    if not isinstance(models[0], MarkovModel):
        return None
    if not isinstance(models[0], TemporalHMM):
        return LabelChains(*(np.zeros((len(models), *shape)) for shape in [(1,), (1, 1), (1,)]))
    chains = [model._record().state_chain() for model in models]
    parts = [(chain.starts, chain.within, chain.ends) for chain in chains]
    entry, within, exits = map(np.concatenate, zip(*parts, strict=True))
    return LabelChains(entry, within, with_early_exits(exits, lengths, labels))


def min_length(model: Any) -> int:
    """The length of the shortest path to an end through the edges that an HMM, ours or stock, was given."""
    starts, edges, ends = (getattr(model, name, None) for name in ("starts", "edges", "ends"))
    if not isinstance(model, DenseHMM) or getattr(model, "topology", None) == "left-right":
        return 1
    if starts is None or edges is None or ends is None:
        return 1
    reached, edges, ends = (as_array(logs) > -np.inf for logs in (starts, edges, ends))
    for length in range(1, len(ends) + 1):
        if (reached & ends).any():
            return length
        reached = reached @ edges
    return 1


def frames_suffice(model: Any) -> bool:
    """Whether a path through `state_scores` is a path of the model itself."""
    return (
        isinstance(model, TemporalHMM)
        and not model.max_duration
        and model._record().network().chain.n_substates == model.k
    )


def state_scores(models: list[Any], batch: Batch, n_states: int) -> FloatArray:
    """(frames, labels, states). A chain of components counts as its stationary mixture."""
    out = np.empty((len(models), len(batch.frames), n_states), batch.frames.dtype)

    def fill(label: int) -> None:
        network = models[label]._record().network()
        chain, densities, pool = network.chain, network.densities(batch), None
        if chain.n_substates > n_states:
            shares, moves = np.exp(chain.entry), np.exp(chain.within)
            for _ in range(MIXING_STEPS):
                shares = 0.1 * np.exp(chain.entry) + 0.9 * np.einsum("jm,jmk->jk", shares, moves)
            pool = Pool(np.append(0, chain.sizes.cumsum()), log(shares[chain.live]), densities.dtype)
        for start in range(0, len(batch.frames), CHUNK):
            stop = min(start + CHUNK, len(batch.frames))
            rows = densities.evaluate(start, stop, 0 if pool is None else pool.stride)[0]
            if pool is not None:
                if chain.n_columns < chain.n_substates:
                    rows[:, : chain.n_substates] = np.tile(rows[:, : chain.n_columns], n_states)
                rows = pool.densities(rows, 0, keep_shares=False)[0]
            out[label, start:stop] = rows[:, :n_states]

    parallel_map(fill, range(len(models)))
    return np.ascontiguousarray(out.transpose(1, 0, 2))
