"""A chain that starts from its own stationary distribution: its check, its gradient in torch and the M-step.

The functions of arrays take any leading axes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components

from thmm_ext.inference import updates
from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.hmm.elimination import Elimination, stationary
from thmm_ext.parameters.probabilities import log
from thmm_ext.parameters.record import Parameters
from thmm_ext.parameters.update import Rows, Update

HALVINGS = 30  # of a step that lowers the objective, before it is given up


def require_unique(log_edges: Float64Array, name: str, asked_by: str = 'starts="stationary"') -> None:
    """Raise an error unless the chain has just one set of states that it never leaves."""
    if (allowed := log_edges > -np.inf).all():
        return
    labels = connected_components(allowed, connection="strong")[1]
    left = labels[(allowed & (labels[:, None] != labels)).any(axis=1)]
    closed = np.flatnonzero(~np.isin(labels, left))
    if len(others := closed[labels[closed] != labels[closed[0]]]):
        raise ValueError(
            f"{asked_by} needs one stationary distribution, but {name} has several: no path leads from "
            f"{closed[0]} to {others[0]} or back. Where it ends up depends on its start, unless you allow one."
        )


class _LogStationary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_edges: torch.Tensor) -> torch.Tensor:
        ctx.logs = log_edges.numpy(force=True).astype(np.float64)
        return torch.from_numpy(log(stationary(ctx.logs))).to(log_edges)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(Elimination(ctx.logs).gradient(gradient.numpy(force=True))).to(gradient)


def tracked_stationary(log_edges: torch.Tensor) -> torch.Tensor:
    """The logs of `stationary`, in torch."""
    return _LogStationary.apply(log_edges)


def improved(
    logs: Float64Array,
    counts: Float64Array,
    starts: Float64Array,
    inertia: float = 0.0,
    solve: Callable[[Float64Array], Any] = Elimination,
) -> Float64Array:
    """Log rows (..., rows, outcomes) that do not lower `sum(counts * logs) + starts @ log(solve(logs).shares)`.

    The maximum has no closed form. Each probability is multiplied by the ratio of what pulls it up to what pulls
    it down, which is 1 just where the gradient is 0, and which gives the usual estimate if `starts` is 0.
    """
    before, old = solve(logs), np.exp(logs)
    pull = before.gradient(starts)
    down = np.maximum(-pull, 0)
    up = counts + pull + down + 2 * np.add.reduce(down, -1, keepdims=True) * old
    total = np.add.reduce(up - down, -1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        best = old * np.where(old * total > 0, up / (down + total * old), 1)
        best /= np.add.reduce(best, -1, keepdims=True)
        kept, least = np.asarray(inertia), -1e-14 * np.add.reduce(total, (-2, -1))
        for _ in range(HALVINGS):
            new = np.log(best + kept * (old - best) if kept.any() else best)
            gain = np.add.reduce(counts * (new - logs), (-2, -1), where=counts > 0)
            gain += np.add.reduce(starts * np.log(solve(new).shares / before.shares), -1)
            if (good := gain >= least).all():
                return new
            kept = np.where(good[..., None, None], kept, (1 + kept) / 2)
    return np.where(good[..., None, None], new, logs)


class StationaryRows(Rows):
    """The log `edges` of such a chain. Its counts have one more row, which is of the first state."""

    def read(self, parameters: Parameters) -> Float64Array:
        return np.vstack([logs := parameters.values[self.slot], log(stationary(logs))])

    def estimate(self, counts: Float64Array, update: Update) -> None:
        logs, inertia = update.old.values[self.slot], update.old.slots[self.slot].inertia
        moves = smoothed(self, logs, counts[:-1], update)
        update.assign(self.slot, improved(normalized(logs), moves, counts[-1], inertia))


def smoothed(rows: Rows, logs: Float64Array, counts: Float64Array, update: Update) -> Float64Array:
    """The counts of log rows with their pseudo-counts, whose log prior joins the update's."""
    smoothing = rows.smoothing * update.smoothed
    update.log_prior += updates.reestimate(logs, counts, smoothing, rows.shares, 0.0, True, False)[1]
    return counts + (logs > -np.inf) * (smoothing if rows.shares is None else smoothing * rows.shares)


def normalized(logs: Float64Array) -> Float64Array:
    """Rows that were rounded, or left by an optimiser, need not sum to 1."""
    return logs - np.logaddexp.reduce(logs, -1, keepdims=True)
