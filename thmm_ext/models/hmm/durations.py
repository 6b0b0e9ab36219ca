"""Explicit durations for the states of a TemporalHMM.

A model stores the logs of `durations`, (states, D), and of `longer`, the chance of lasting over D frames.
The recursions and EM use hazards: the chance of ending at each age, once it is reached. The last one goes on.
"""

import math
from typing import Any

import numpy as np
import torch

from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.chunks import require_memory
from thmm_ext.inference.hmm.chain import Chain
from thmm_ext.inference.hsmm.chain import SemiMarkovChain
from thmm_ext.inference.statistics import Statistics
from thmm_ext.models.hmm.coupled import CoupledTransitions
from thmm_ext.models.hmm.stationary import ByHazards, BySwitch, Stays, tracked_shares
from thmm_ext.models.markov.stationary import StationaryRows, improved, normalized, smoothed, stationary
from thmm_ext.models.markov.transitions import Transitions
from thmm_ext.parameters.probabilities import TOLERANCE, as_probabilities, log
from thmm_ext.parameters.record import Parameters
from thmm_ext.parameters.update import Rows, Update


def as_durations(durations: Any, longest: int | None) -> dict[str, Float64Array]:
    """The logs of `durations` and `longer`, from the constructor's argument."""
    if np.ndim(durations) != 2 or not np.size(durations[0]):
        raise ValueError("durations needs a row for each state: the chances of lasting 1, 2, ... frames.")
    rows = as_probabilities("durations", durations, (len(durations), longest or len(durations[0])))
    rest = 1 - rows.sum(axis=1)
    rest[(np.abs(rest) < TOLERANCE) & ((rest < 1e-14) | (rows[:, -1] == 0))] = 0
    _check(rows, rest * (rows[:, -1] > 0))  # after a last entry of 0, a share that is left over is a slip
    return {"durations": log(rows), "longer": log(rest)}


def absorbing(edges: Float64Array, has_ends: bool) -> np.ndarray:
    """Which states are never left, so that their durations mean nothing."""
    leads_nowhere = ((edges == -np.inf) | np.eye(len(edges), dtype=bool)).all(axis=1)
    return (edges.diagonal() >= 0) | (leads_nowhere & (not has_ends))


def defaults(edges: Float64Array, has_ends: bool, longest: int) -> dict[str, Float64Array]:
    """The geometric durations that `edges` imply."""
    require_memory(256 * len(edges) * longest, f"A max_duration of {longest}")
    leaving = -np.expm1(np.minimum(edges.diagonal(), 0))
    ending = np.where(absorbing(edges, has_ends) | (leaving == 1), _typical_hazard(longest), leaving)
    return _from_hazards(log(np.stack([ending, 1 - ending], axis=1))[:, None].repeat(longest, axis=1))


class DurationTransitions(Transitions):
    """Coupled transitions in which the durations take the place of the diagonal of `edges`."""

    def __init__(self, coupled: CoupledTransitions, parameters: Parameters) -> None:
        self.coupled, root = coupled, parameters.root
        self.longest, self.slots = (
            root.settings["max_duration"],
            (root.slots["durations"], root.slots["longer"]),
        )
        typical = _typical_hazard(self.longest)  # smoothing keeps a duration that was not seen possible
        self.rows = _Hazards(self.slots[0], False, root.scope.smoothing, np.array([typical, 1 - typical]))
        self.state_counts, self.has_ends = coupled.state_counts, coupled.outer.ends is not None
        self.stationary = coupled.outer.stationary
        if self.stationary:
            coupled.outer.edge_rows = _StationarySwitch(
                coupled.outer.edges, True, coupled.outer.edge_rows.smoothing
            )

    def check(self, parameters: Parameters) -> None:
        self.coupled.check(parameters)
        n, (durations, longer) = self.coupled.outer.n, self.slots
        parameters.check_rows(durations, "durations", (n, self.longest), sums=False)
        parameters.check_rows(longer, "longer", (n,), sums=False)
        if not any(parameters.slots[slot].optimized for slot in self.slots):
            _check(*(np.exp(parameters.values[slot]) for slot in self.slots))

    def chain(self, parameters: Parameters) -> SemiMarkovChain:
        chain, hazards = self.coupled.chain(parameters), _hazards_of(parameters)
        (switch, leaving), starts = _switch(chain.switch, self.has_ends), chain.starts
        if self.stationary:
            starts = log(stationary(Stays(switch, hazards).rates))[:, None] + chain.entry
        hazards[absorbing(chain.switch, self.has_ends)] = -np.inf, 0
        tables = chain.sizes, starts, chain.ends - leaving, switch, chain.within, chain.entry
        options = chain.shared, chain.shortest, chain.one_codebook
        return SemiMarkovChain(*tables, *options, hazards=hazards, open_ended=not self.has_ends)

    def collect(self, counts: Statistics, update: Update) -> None:
        self.coupled.collect(counts, update)
        left = ~absorbing(update.old.values[self.coupled.outer.edges], self.has_ends)
        rows = self.rows
        if self.stationary:
            rows = _StationaryHazards(rows.slot, False, rows.smoothing, rows.shares)
            rows.starts = self.state_counts(counts)[0]
        update.count(rows, counts["hazards"] * left[:, None, None])

    def tables(self, tensors: list[torch.Tensor], chain: Chain) -> list[torch.Tensor]:
        """The hazards, and the other tables with where a state leads once it ends in place of its edges."""
        starts, edges, ends, *inner = self.coupled.tables(tensors, chain)
        durations, longer = (tensors[slot] for slot in self.slots)
        hazards, switch, leaving = _tracked(edges, durations, longer, self.has_ends)
        starts = tracked_shares(switch, hazards) if self.stationary else starts
        return [hazards, starts, switch, ends - leaving if self.has_ends else ends, *inner]

    def gradients(self, counts: Statistics) -> list[Float64Array]:
        return [counts["hazards"], *self.coupled.gradients(counts)]


class _Hazards(Rows):
    def read(self, parameters: Parameters) -> Float64Array:
        return np.exp(_hazards_of(parameters))

    def write(self, update: Update, new: Float64Array) -> None:
        for name, logs in _from_hazards(log(new)).items():
            update.assign(update.old.root.slots[name], logs)


class _StationarySwitch(StationaryRows):
    """The diagonal of `edges` has no part in the likelihood, and stays as it is."""

    def estimate(self, counts: Float64Array, update: Update) -> None:
        edges, hazards = update.old.values[self.slot], _hazards_of(update.old)
        (switch, leaving), stays = _switch(edges, False), np.eye(len(edges), dtype=bool)
        final = absorbing(edges, False)[:, None]
        switch[stays & final] = 0  # so that these too are rows of probabilities
        moves, inertia = (
            smoothed(self, switch, counts[:-1] * ~stays, update),
            update.old.slots[self.slot].inertia,
        )
        new = improved(normalized(switch), moves, counts[-1], inertia, lambda logs: BySwitch(logs, hazards))
        update.assign(self.slot, np.where(stays | final, edges, new + leaving))


class _StationaryHazards(_Hazards):
    starts: Float64Array  # the counts of the first state

    def estimate(self, counts: Float64Array, update: Update) -> None:
        old, inertia = _hazards_of(update.old), update.old.slots[self.slot].inertia
        switch = _switch(update.latest(update.old.root.slots["edges"]), False)[0]
        counts = smoothed(self, old, counts, update).reshape(-1, 2)
        new = improved(
            old.reshape(-1, 2),
            counts,
            self.starts,
            inertia,
            lambda logs: ByHazards(switch, logs.reshape(old.shape)),
        )
        self.write(update, np.exp(new).reshape(old.shape))


def tracked_starts(edges: torch.Tensor, durations: torch.Tensor, longer: torch.Tensor) -> torch.Tensor:
    """The logs of each state's long-run share of the frames."""
    hazards, switch, _ = _tracked(edges, durations, longer, False)
    return tracked_shares(switch, hazards)


def _tracked(
    edges: torch.Tensor, durations: torch.Tensor, longer: torch.Tensor, has_ends: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`_hazards` and `_switch` in torch, with 0 where they are not used."""
    final = torch.from_numpy(absorbing(edges.numpy(force=True), has_ends)).to(edges.device)[:, None]
    leaving = (-torch.where(final, -math.inf, edges.diagonal()[:, None]).expm1()).log()
    switch = (edges - leaving).masked_fill(torch.eye(len(edges), dtype=torch.bool, device=edges.device), 0)
    # Sums of a row from each age on. The floor is far below any probability, but keeps gradients finite.
    logs = torch.column_stack([durations, longer]).clamp(min=-1e4)
    reached = logs.flip(1).logcumsumexp(dim=1).flip(1)
    hazards = torch.stack([logs[:, :-1], reached[:, 1:]], dim=2) - reached[:, :-1, None]
    return hazards.masked_fill(final[:, :, None], 0), switch, leaving[:, 0]


def _switch(edges: Float64Array, has_ends: bool) -> tuple[Float64Array, Float64Array]:
    """The logs of where each state leads once it ends, and (n, 1) of what its edges give to leaving."""
    leaving = log(-np.expm1(np.minimum(edges.diagonal(), 0)))[:, None]
    leaving[absorbing(edges, has_ends)] = 0
    return np.where(np.eye(len(edges), dtype=bool), -np.inf, edges) - leaving, leaving


def _hazards_of(parameters: Parameters) -> Float64Array:
    return _hazards(*(parameters.value(parameters.root, name) for name in ("durations", "longer")))


def _typical_hazard(longest: int) -> float:
    """That of a state that lasts about half of `max_duration`."""
    return 2 / (longest + 2)


def _check(rows: Float64Array, rest: Float64Array) -> None:
    sums = rows.sum(axis=1)
    if (wrong := (rest < 0) | ~(np.abs(sums + rest - 1) <= TOLERANCE)).any():
        raise ValueError(
            f"row {wrong.argmax()} of durations sums to {sums[wrong.argmax()]:.6g}, but must sum to 1. "
            "It may leave a share for longer stays, in `longer`, if its last entry is not 0."
        )


def _hazards(logs: Float64Array, longer: Float64Array) -> Float64Array:
    reached = np.logaddexp.accumulate(np.column_stack([logs, longer])[:, ::-1], axis=1)[:, ::-1]
    never = reached[:, :-1] == -np.inf
    hazards = np.stack([logs, reached[:, 1:]], axis=2) - np.where(never, 0, reached[:, :-1])[:, :, None]
    hazards[never] = 0, -np.inf
    return hazards


def _from_hazards(hazards: Float64Array) -> dict[str, Float64Array]:
    reached = np.pad(hazards[:, :, 1].cumsum(axis=1), ((0, 0), (1, 0)))
    return {"durations": reached[:, :-1] + hazards[:, :, 0], "longer": reached[:, -1].copy()}
