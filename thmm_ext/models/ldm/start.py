"""Starting values and variance floors for a linear dynamic model, in each channel's own units."""

from typing import NamedTuple

import numpy as np

from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.kalman.changes import product
from thmm_ext.inference.kalman.stationary import radius
from thmm_ext.inference.kalman.system import Matrices, eigh
from thmm_ext.models.ldm.update import clipped, sensitivity
from thmm_ext.training.sources import InMemory

RELATIVE_FLOOR = 1e-6
PROCESS_FLOOR = 1e-12  # process noise builds up over the frames, so that much less of it still matters
START_VALUES = 4_000_000  # bounds the memory that guessing the states takes
FLOOR_FRAMES = 10_000  # enough to tell a channel's order of magnitude


class Channels(NamedTuple):
    frames: Float64Array  # (frames, features): gaps interpolated, less the mean
    weights: Float64Array  # (frames,), summing to 1
    moves: Float64Array  # (frames - 1,): the weight of each step, 0 across sequences
    mean: Float64Array
    variance: Float64Array  # 1 for a constant channel
    noise: Float64Array  # the variance or, if less, half the mean square step: a trend does not inflate it


def describe(sample: Batch) -> Channels:
    frames, weights = sample.frames.astype(np.float64), sample.frame_weights()
    weights = weights / weights.sum() if weights.any() else np.full(len(frames), 1 / len(frames))
    if sample.gaps:
        for column in frames.T:
            seen, gaps = np.flatnonzero(~np.isnan(column)), np.flatnonzero(np.isnan(column))
            column[gaps] = np.interp(gaps, seen, column[seen]) if len(seen) else 0
    mean = frames[weights.argmax()].copy()  # first, so that a constant channel becomes exactly 0
    frames -= mean
    rest = _mean(frames, weights)
    frames -= rest
    mean += rest
    moves = weights[1:].copy()
    moves[sample.offsets[1:-1] - 1] = 0
    moves /= moves.sum() or 1
    variance, steps = _mean_square(frames, weights), _mean_square(np.diff(frames, axis=0), moves) / 2
    variance = np.where(variance > 0, variance, 1)
    noise = np.where(steps > 0, np.minimum(variance, steps), variance)
    return Channels(frames, weights, moves, mean, variance, np.maximum(noise, (1e-12 * mean) ** 2))


def relative_floors(parameters: Matrices, channels: Channels) -> Float64Array:
    """For Q, R and P, end to end: a share of each channel's noise, or of what moves the channels by as much."""
    seen = (parameters.observation_matrices**2 / channels.noise[:, None]).sum(0)
    process = parameters.transition_covariance.diagonal()
    precision = np.maximum(seen, 1 / np.where(process > 0, process, np.inf))
    state = 1 / np.where(precision > 0, precision, 1)
    return np.concatenate([PROCESS_FLOOR * state, RELATIVE_FLOOR * channels.noise, RELATIVE_FLOOR * state])


def initial_parameters(
    sample: Batch,
    n_states: int,
    given: dict[str, Float64Array],
    rng: np.random.Generator,
    initial: str | None,
) -> Matrices:
    """Guess the states, and regress on them for each parameter that is not `given`."""
    sample = InMemory(sample).sample(START_VALUES // (n_states + 2 * sample.n_features) + 1)
    return regressions(describe(sample), sample, n_states, given, rng, initial)


def regressions(
    channels: Channels,
    sample: Batch,
    n_states: int,
    given: dict[str, Float64Array],
    rng: np.random.Generator,
    initial: str | None,
    followed: IndexArray | None = None,
) -> Matrices:
    """As `initial_parameters`. The states may be guessed from the `followed` channels alone."""
    frames, weights, moves = channels.frames, channels.weights, channels.moves
    offsets = given.get("observation_offsets", channels.mean)
    if "observation_offsets" in given:
        frames = frames + (channels.mean - offsets)
    deviations = np.sqrt(channels.variance)

    if (H := given.get("observation_matrices")) is not None:
        loadings, units = H / deviations[:, None], np.ones(n_states)
        if "observation_matrices" in (sample.varying or ()):  # regressors, each in units of its own
            units = np.where(loadings.any(axis=0), np.linalg.norm(loadings, axis=0), 1)
        states = product(frames / deviations, np.linalg.pinv(loadings / units).T / units)
    else:
        guides = frames / deviations if followed is None else (frames / deviations)[:, followed]
        states = _components(guides, weights, sample, n_states, rng, ahead=followed is None)
        H = _regress(frames, states, weights)
        # Nothing would ever move a column of zeros, and restarts should differ.
        H += 0.05 * np.sqrt(channels.noise)[:, None] * rng.standard_normal(H.shape)
    R = _second_moment(frames - product(states, H.T), weights) + np.diag(0.1 * channels.noise)

    size = _mean_square(states - _mean(states, weights), weights)
    if "transition_matrices" in given:  # a state that shows only in later frames, as a slope does
        seen = sensitivity(given["transition_matrices"], H / np.sqrt(channels.noise)[:, None])
        size = np.where(size > 0, size, 1 / np.where(seen > 0, seen, np.inf))
    size = np.where(size > 0, size, size.max() or 1)
    steps = _mean_square(np.diff(states, axis=0), moves)
    before, after = states[:-1], states[1:] - given.get("transition_offsets", 0)
    if (F := given.get("transition_matrices")) is None:
        centred = before if "transition_offsets" in given else before - _mean(before, moves)
        # A mode that explodes by chance, in a state that the frames barely see, would soon swamp the rest.
        F = clipped(_regress(after, centred, moves)) if moves.any() else 0.5 * np.eye(n_states)
        if initial == "stationary":
            F *= (most := 1 - 1 / (sample.lengths.max() + 1)) / max(radius(F), most)
    errors = after - product(before, F.T)
    drift = np.zeros(n_states) if "transition_offsets" in given else _mean(errors, moves)
    if initial == "stationary" and "transition_offsets" not in given:
        drift = (np.eye(n_states) - F) @ _mean(states, weights)
    Q = _second_moment(errors - drift, moves) + np.diag(np.where(steps > 0, 0.05 * steps, 0.75 * size))

    first, share = states[sample.offsets[:-1]], weights[sample.offsets[:-1]]
    share = share / share.sum()
    mean = given.get("initial_state_mean", _mean(first, share))
    P = _second_moment(first - mean, share) + np.diag(0.1 * size)
    return Matrices(F, H, Q, R, drift, offsets, mean, P)._replace(**given)


def _components(
    frames: Float64Array,
    weights: Float64Array,
    sample: Batch,
    n_states: int,
    rng: np.random.Generator,
    ahead: bool,
) -> Float64Array:
    """Whitened principal components of each frame with those that follow it; noise where they run out.

    The window lets states outnumber features. One that looks a frame further `ahead` than that needs favours
    what persists over what is merely large.
    """
    last = np.repeat(sample.offsets[1:] - 1, sample.lengths)
    lags = np.arange(-(-n_states // frames.shape[1]) + ahead)
    windows = frames[np.minimum(np.arange(len(frames))[:, None] + lags, last[:, None])].reshape(
        len(frames), -1
    )
    values, vectors = eigh(_second_moment(windows, weights))
    values, vectors = values[::-1][:n_states], vectors[:, ::-1][:, :n_states]
    live = values > 1e-10 * values[0]
    signs = np.where(np.cos(np.arange(len(vectors))) @ vectors < 0, -1, 1)  # rounding must not choose them
    states = product(windows, vectors * signs / np.sqrt(np.where(live, values, 1)))
    states[:, ~live] = rng.standard_normal((len(states), (~live).sum()))
    return states


def _regress(targets: Float64Array, states: Float64Array, weights: Float64Array) -> Float64Array:
    energy = _second_moment(states, weights)
    ridge = np.where(energy.diagonal() > 0, 1e-6 * energy.diagonal(), 1)
    return np.linalg.solve(energy + np.diag(ridge), product((states * weights[:, None]).T, targets)).T.copy()


def _second_moment(rows: Float64Array, weights: Float64Array) -> Float64Array:
    scaled = rows * np.sqrt(weights)[:, None]
    return product(scaled.T, scaled)


def _mean(rows: Float64Array, weights: Float64Array) -> Float64Array:
    return np.einsum("t,tj->j", weights, rows)


def _mean_square(rows: Float64Array, weights: Float64Array) -> Float64Array:
    return np.einsum("t,tj,tj->j", weights, rows, rows)
