"""The standardised errors of a linear-Gaussian system's one-step forecasts."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from thmm_ext.inference.batch import Batch, Float64Array
from thmm_ext.inference.chunks import WORKING_BYTES
from thmm_ext.inference.kalman import passes
from thmm_ext.inference.kalman.changes import changes_of, times
from thmm_ext.inference.kalman.system import System


def standardized(system: System, batch: Batch) -> Float64Array:
    """(frames, features): each value's error given all earlier values, over its deviation.

    It is NaN where the value is missing, or where it goes to determine a diffuse state.
    """
    out, n = np.empty(batch.frames.shape), system.n_states
    size = max(WORKING_BYTES // (32 * (n + system.n_features) ** 2), 1)
    changes = changes_of(system, batch)
    for i, (start, end) in enumerate(pairwise(batch.offsets.tolist())):
        state, mean, n_flat = None, np.zeros(n), system.n_flat
        roots = np.where(np.arange(n)[:, None] < n_flat, np.eye(n), system.start.T)
        while start < end:
            stop = min(start + (1 if n_flat else size), end)
            frames, offsets = batch.frames[start:stop], np.array([0, stop - start], np.int64)
            piece = replace(batch, frames=frames, offsets=offsets, numbers=np.array([i]), layout=None)
            own = changes.at(slice(start, stop))
            (_, means, covariances), state = passes.resume(system, piece, own, state)
            assert covariances is not None
            _, drift, F, process, *_ = own.at(slice(-1)).filled(system)
            means = np.vstack([mean, (F @ (means[:-1] - system.origin)[..., None])[..., 0] + drift])
            covariances = np.concatenate(
                [[roots[n_flat:].T @ roots[n_flat:]], F @ covariances[:-1] @ F.mT + process @ process.mT]
            )
            centre, *_, H, noise = own.filled(system)
            errors, spreads = frames - centre - times(H, means), H @ covariances @ H.mT + noise @ noise.mT
            if n_flat:
                _eliminate(errors[0], spreads[0], roots[:n_flat], H.reshape(-1, n))
            out[start:stop] = _whitened(errors, spreads)
            start, mean, roots, n_flat = stop, state[0, 0], state[0, 1:-1], int(state[0, -1, 0])
    return out


def _eliminate(errors: Float64Array, spread: Float64Array, flat: Float64Array, H: Float64Array) -> None:
    """Spend one frame's values, in order, on the `flat` directions of the state that they see. In place."""
    loadings, rounding = flat @ H.T, 1e-10 * np.linalg.norm(np.abs(flat) @ np.abs(H.T), axis=0)
    for j in np.flatnonzero(~np.isnan(errors)):
        if (size := np.linalg.norm(loadings[:, j])) > rounding[j]:
            slopes = loadings[:, j] / size @ loadings / size
            loadings -= np.outer(loadings[:, j], slopes)
            spread -= np.outer(slopes, spread[j])
            spread -= np.outer(spread[:, j], slopes)
            errors -= slopes * errors[j]
            errors[j] = np.nan


def _whitened(errors: Float64Array, spreads: Float64Array) -> Float64Array:
    missing, white = np.isnan(errors), np.nan_to_num(errors)
    roots = np.linalg.cholesky(
        np.where(missing[:, None] | missing[:, :, None], np.eye(errors.shape[1]), spreads)
    )
    for j in range(errors.shape[1]):
        white[:, j] = (white[:, j] - np.einsum("tk,tk->t", roots[:, j, :j], white[:, :j])) / roots[:, j, j]
    return np.where(missing, np.nan, white)
