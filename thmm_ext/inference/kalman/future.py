"""Frames that have not been seen: forecasts and samples of a linear-Gaussian system."""

from dataclasses import replace

import numpy as np

from thmm_ext.inference.batch import Batch, Float64Array, spans
from thmm_ext.inference.kalman.changes import NONE, changes_of, times
from thmm_ext.inference.kalman.passes import Pass, mark_infinite
from thmm_ext.inference.kalman.system import System


def forecast(system: System, batch: Batch, longer: Batch, steps: int) -> tuple[Float64Array, Float64Array]:
    """The means (sequences, steps, features) and covariances of the frames after each sequence.

    `longer` has the inputs and the varying parameters of the batch's frames, and then of those.
    """
    n, changes = system.n_states, changes_of(system, longer)
    states = np.empty((len(batch), 2 + n, n))
    past = changes if changes is NONE else changes.at(spans(longer.offsets[:-1], batch.lengths))
    Pass(system, batch, changes=past).run(states=states)
    mean, roots, is_flat = states[:, 0], states[:, 1:-1], np.arange(n)[:, None] < states[:, -1:, :1]
    flat, roots = roots * is_flat if is_flat.any() else None, roots * ~is_flat
    covariance = roots.mT @ roots
    means = np.empty((len(batch), steps, system.n_features))
    covariances = np.empty((*means.shape, system.n_features))
    for step in range(steps):
        if not step or changes is not NONE:
            centre, drift, F, process, H, noise = changes.at(longer.offsets[1:] - steps + step).filled(system)
            Q, R = process @ process.mT, noise @ noise.mT
        means[:, step] = (H @ mean[..., None])[..., 0] + centre
        covariances[:, step] = H @ covariance @ H.mT + R
        if flat is not None:
            seen, terms, flat = flat @ H.mT, np.abs(flat) @ np.abs(H.mT), flat @ F.mT
            mark_infinite(covariances[:, step], seen.mT @ seen, 1e-20 * (terms**2).sum(axis=1))
        mean, covariance = (F @ mean[..., None])[..., 0] + drift, F @ covariance @ F.mT + Q
    return means, covariances


def sample(system: System, coming: Batch, rng: np.random.Generator) -> Float64Array:
    """(frames, features): sequences drawn for a batch that has no features. A diffuse first state is at its origin."""
    if (coming.lengths != coming.lengths[0]).any():
        each = (replace(coming.take(np.array([i])), numbers=None) for i in range(len(coming)))
        return np.concatenate([sample(system, one, rng) for one in each])
    n, count, length = system.n_states, len(coming), int(coming.lengths[0])
    centre, drift, F, process, H, noise = changes_of(system, coming).filled(system)
    shocks = rng.standard_normal((count, length, n))
    moves = times(process, np.roll(shocks, -1, axis=1).reshape(-1, n)) + drift
    states = np.roll(moves.reshape(shocks.shape), 1, axis=1)
    states[:, 0] = times(system.start * (np.arange(n) >= system.n_flat), shocks[:, 0])
    with np.errstate(all="ignore"):
        if F.ndim == 2:
            system.kernel.propagate(np.ascontiguousarray(F), states)
        for t in range(length - 1 if F.ndim == 3 else 0):
            states[:, t + 1] += times(F[t::length], states[:, t])
        frames = times(noise, rng.standard_normal((count * length, system.n_features))) + centre
        frames += times(H, states.reshape(-1, n))
    if not np.isfinite(frames).all():
        raise ValueError(
            f"The state overflows within {length} frames, as transition_matrices is unstable. "
            "Ask for fewer frames, or fit with stable=True."
        )
    return frames
