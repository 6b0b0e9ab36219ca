"""Explicit durations for the states of a TemporalHMM.

A model stores the logs of `durations`, (states, D), and of `longer`, the chance of lasting over D frames.
The recursions and EM use hazards: the chance of ending at each age, once it is reached. The last one goes on.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from thmm_ext.emissions import stock
from thmm_ext.emissions.group import Settings
from thmm_ext.emissions.probabilities import TOLERANCE, as_probabilities, count_free, log, reestimate
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.chain import Chain
from thmm_ext.inference.chunks import require_memory
from thmm_ext.inference.semimarkov_chain import TimedChain
from thmm_ext.inference.statistics import Statistics
from thmm_ext.models.network import Network


def declare(model: Any, durations: Any, max_duration: Any) -> None:
    """Check and store the constructor's two arguments."""
    model._parameters.update(durations=None, longer=None)
    longest = None if max_duration is None else arguments.count("max_duration", max_duration)
    if durations is not None:
        if np.ndim(durations) != 2 or not np.size(durations[0]):
            raise ValueError("durations needs a row for each state: the chances of lasting 1, 2, ... frames.")
        longest = longest or len(durations[0])
        rows = as_probabilities("durations", durations, (len(durations), longest))
        rest = 1 - rows.sum(axis=1)
        rest[(np.abs(rest) < TOLERANCE) & ((rest < 1e-14) | (rows[:, -1] == 0))] = 0
        _check(rows, rest)
        stock.assign(model, "durations", log(rows))
        stock.assign(model, "longer", log(rest))
    model.__dict__["max_duration"] = longest


def timed(model: Any, network: Network) -> Network:
    """The network with the model's durations, if it has any, in place of those that `edges` imply."""
    if model.max_duration is None:
        return network
    chain, n = network.chain, model.k
    if chain.n_cells == n:  # a plain chain of states is one block, but each needs to be its own
        chain, free = model._state_chain(), np.zeros((n, 1))
        chain = Chain(
            np.ones(n, np.int64),
            chain.starts.T,
            chain.ends.T,
            chain.within[0],
            free[:, None],
            free,
            False,
            chain.shortest,
        )
    leaving = log(-np.expm1(np.minimum(np.diag(chain.switch), 0)))
    switch = np.where(np.eye(n, dtype=bool), -np.inf, chain.switch)
    final = (leaving == -np.inf) | ((switch == -np.inf).all(axis=1) & (model.ends is None))
    if model.durations is None:
        require_memory(
            256 * chain.starts.size * model.max_duration, f"A max_duration of {model.max_duration}"
        )
        ending = np.where(final | (leaving == 0), _typical_hazard(model), np.exp(leaving))
        _store(model, log(np.stack([ending, 1 - ending], axis=1))[:, None].repeat(model.max_duration, axis=1))
    hazards = _hazards(model)
    hazards[final], leaving[final] = (-np.inf, 0), 0
    tables = (
        chain.sizes,
        chain.starts,
        chain.ends - leaving[:, None],
        switch - leaving[:, None],
        chain.within,
        chain.entry,
    )
    options = chain.shared, chain.shortest, chain.one_codebook
    return replace(
        network, chain=TimedChain(*tables, *options, hazards=hazards, open_ended=model.ends is None)
    )


def update(model: Any, statistics: Statistics, settings: Settings) -> float:
    """One M-step, smoothed so that an unseen duration stays possible. Return the old log prior."""
    if model.max_duration is None or (kept := settings.keeps(model, "durations")) == 1:
        return 0.0
    pseudo = settings.smoothing * np.array([_typical_hazard(model), 1 - _typical_hazard(model)])
    hazards, log_prior = reestimate(np.exp(_hazards(model)), statistics["hazards"], pseudo, kept)
    _store(model, log(hazards))
    return log_prior


def extra_parameters(model: Any) -> int:
    """The free parameters of the durations, less those of the diagonal of `edges` that they replace."""
    if model.max_duration is None:
        return 0
    hazards, stays = np.exp(model.network().chain.hazards), np.diag(stock.values(model.edges))
    return count_free(hazards) - int(((stays > -np.inf) & (stays < 0)).sum())


def walk(model: Any) -> tuple[Float64Array, Float64Array]:
    """A plain chain over states and ages: its starts, and its edges with ends as a last column."""
    chain = model.network().chain
    (n, ages, _), (stop, go) = chain.hazards.shape, np.exp(chain.hazards).reshape(-1, 2).T
    require_memory(16 * (n * ages) ** 2, "Sampling without a length")
    starts, rows, places = np.zeros(n * ages), np.zeros((n * ages, n * ages + 1)), np.arange(n * ages)
    starts[::ages] = np.exp(stock.values(model.starts))
    rows[:, ::ages] = stop[:, None] * np.exp(np.column_stack([chain.switch, chain.ends[:, 0]])).repeat(
        ages, axis=0
    )
    rows[places, places + (places % ages < ages - 1)] += go
    return starts, rows


def _typical_hazard(model: Any) -> float:
    """That of a state that lasts about half of `max_duration`."""
    return 2 / (model.max_duration + 2)


def _check(rows: Float64Array, rest: Float64Array) -> None:
    sums = rows.sum(axis=1)
    if (
        wrong := (rest < 0) | ~(np.abs(sums + rest - 1) <= TOLERANCE) | ((rest > 0) & (rows[:, -1] == 0))
    ).any():
        raise ValueError(
            f"row {wrong.argmax()} of durations sums to {sums[wrong.argmax()]:.6g}, but must sum to 1. "
            "It may leave a share for longer stays, in `longer`, if its last entry is not 0."
        )


def _hazards(model: Any) -> Float64Array:
    logs, longer = stock.values(model.durations), stock.values(model.longer)
    if logs.shape != (model.k, model.max_duration) or longer.shape != (model.k,):
        raise ValueError(
            f"durations has shape {logs.shape}, but must have shape {model.k, model.max_duration}."
        )
    if not stock.is_optimized(model):
        _check(np.exp(logs), np.exp(longer))
    reached = np.logaddexp.accumulate(np.column_stack([logs, longer])[:, ::-1], axis=1)[:, ::-1]
    never = reached[:, :-1] == -np.inf
    hazards = np.stack([logs, reached[:, 1:]], axis=2) - np.where(never, 0, reached[:, :-1])[:, :, None]
    hazards[never] = 0, -np.inf
    return hazards


def _store(model: Any, hazards: Float64Array) -> None:
    reached = np.pad(hazards[:, :, 1].cumsum(axis=1), ((0, 0), (1, 0)))
    stock.assign(model, "durations", reached[:, :-1] + hazards[:, :, 0])
    stock.assign(model, "longer", reached[:, -1].copy())
