"""The frames that follow a sequence under a chain model, given that it lasts that long."""

from dataclasses import replace
from typing import Any

import numpy as np

from thmm_ext.emissions.emission_set import draw_each
from thmm_ext.emissions.group import Linear
from thmm_ext.inference.batch import FLOAT64, Batch, Float64Array, offsets_of, spans
from thmm_ext.inference.chunks import require_memory
from thmm_ext.inference.hmm import recursions
from thmm_ext.inference.hmm.chain import Chain
from thmm_ext.inference.kalman.passes import Moments
from thmm_ext.models.markov import sampling
from thmm_ext.models.markov.network import Network
from thmm_ext.models.markov.parameters import MarkovParameters


class Forecast(Moments):
    """Means (sequences, steps, d) and covariances, and as `states` each step's state probabilities."""

    states: Any


def forecast(
    parameters: MarkovParameters, batch: Batch, steps: int, draws: int, rng: np.random.Generator
) -> Forecast:
    network, order, (n, d) = parameters.decoding(), parameters.order, (len(batch), batch.n_features)
    require_memory(8 * n * steps * (d * d + network.chain.n_substates), "The forecast")
    # Missing frames say nothing, so the posterior over them is the forecast. No sequence has to end there.
    lengths, offsets = batch.lengths, offsets_of(batch.lengths + steps)
    frames = np.full((offsets[-1], d), np.nan)
    frames[spans(offsets[:-1], lengths)] = batch.frames
    longer = replace(batch, frames=frames, offsets=offsets, gaps=True)
    network = network.through(replace(network.chain, shortest=int(lengths.max()) + steps + 1))
    scores, occupancy, _ = recursions.smooth(network.chain, network.densities(longer, FLOAT64), offsets)
    network.require_possible(scores, longer)
    ahead = occupancy[spans(offsets[1:] - steps, np.full(n, steps))]
    states, ahead = network.by_state(ahead).reshape(n, steps, -1), ahead.reshape(n, steps, -1)

    if order == 0:
        means, covariances = _mixed(ahead, *_still_moments(network, d, draws, rng))
    else:
        forms = [_forms(network, known) for known in range(order + 1)]
        exact = type(network.chain) is Chain and not any(None in columns for columns in forms)
        moves = _moves(network.chain) if exact else None
        means, covariances = np.empty((n, steps, d)), np.empty((n, steps, d, d))
        for i in range(n):
            one, past = longer.take(np.array([i])), np.full((order, d), np.nan)
            past[: lengths[i]] = one.frames[: lengths[i]][::-1][:order]
            if moves is None:
                densities = network.densities(one, FLOAT64)
                paths = recursions.sample_onward(network.chain, densities, int(lengths[i]), steps, draws, rng)
                drawn = sampling.draw_frames(network, paths, np.tile(past, (draws, 1, 1)), rng).swapaxes(0, 1)
                means[i], covariances[i] = _sample_moments(drawn)
            else:
                each = _switching_moments(moves, _filtered(network, one, steps), past, forms, steps)
                means[i], covariances[i] = _mixed(ahead[i], *each)
    result = Forecast(batch.tensor(means), batch.tensor(covariances))
    result.states = batch.tensor(states)
    return result


def _forms(network: Network, known: int) -> list[Any]:
    """Each substate's linear forms after `known` complete frames."""
    return network.emissions.linear_forms(known) * (network.chain.n_substates // network.chain.n_columns)


def _mixed(
    weights: Float64Array, means: Float64Array, covs: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """The moments of mixtures: weights (..., k), and means (k, d) or (..., k, d) with their covariances."""
    mean = np.einsum("...k,...kd->...d", weights, means)
    errors = means - mean[..., None, :]
    return mean, np.einsum("...k,...kde->...de", weights, covs) + (weights[..., None] * errors).mT @ errors


def _sample_moments(drawn: Float64Array) -> tuple[Float64Array, Float64Array]:
    errors = drawn - (mean := drawn.mean(axis=-2, keepdims=True))
    return mean[..., 0, :], errors.mT @ errors / (drawn.shape[-2] - 1)


def _still_moments(
    network: Network, d: int, draws: int, rng: np.random.Generator
) -> tuple[Float64Array, Float64Array]:
    """Each substate's mean and covariance, where no emission depends on earlier frames."""
    moments = []
    for substate, form in enumerate(_forms(network, 0)):
        if form is None:
            columns = np.full(draws, substate % network.chain.n_columns)
            moments.append(
                _sample_moments(draw_each(network.emissions, columns, None, rng).reshape(draws, d))
            )
        else:
            weights, means, _, covs = map(np.array, zip(*form, strict=True))
            moments.append(_mixed(weights / weights.sum(), means, covs))
    return np.array([mean for mean, _ in moments]), np.array([cov for _, cov in moments])


def _filtered(network: Network, one: Batch, steps: int) -> Float64Array:
    """The logs of the substates' probabilities at the last real frame, given the frames up to it."""
    offsets = np.array([0, len(one.frames) - steps], np.int64)
    logs = recursions.log_alpha(network.chain, network.densities(one, FLOAT64), offsets)[-1]
    return logs - np.logaddexp.reduce(logs)


def _moves(chain: Chain) -> Float64Array:
    """(substates, substates): the probability of each move."""
    require_memory(32 * chain.n_substates**2, "The moves between all components")
    blocks, places = np.nonzero(chain.live)
    carried = chain.shared | (blocks[:, None] == blocks)
    inner = np.where(carried, chain.within[blocks, places[:, None], places], chain.entry[blocks, places])
    return np.exp(chain.switch[blocks[:, None], blocks] + inner)


def _switching_moments(
    moves: Float64Array, filtered: Float64Array, past: Float64Array, forms: list[Any], steps: int
) -> tuple[Float64Array, Float64Array]:
    """The mean (steps, substates, d) and covariance of each coming frame, given its substate.

    For u = [1, the latest frames less a centre], E[u u' 1(substate)] is linear in that of the step before.
    """
    (order, d), substates = past.shape, len(moves)
    known = int(np.logical_and.accumulate(~np.isnan(past).any(axis=1)).sum())
    centre = np.nan_to_num(past[0])
    u = np.append(1, np.nan_to_num(past - centre))
    joint = np.exp(filtered)[:, None, None] * np.outer(u, u)
    shift = np.eye(len(u), k=-d)
    shift[: 1 + d], shift[0, 0] = 0, 1
    means, covs = np.empty((steps, substates, d)), np.empty((steps, substates, d, d))
    for step in range(steps):
        arriving, joint = np.tensordot(moves, joint / joint[:, 0, 0].sum(), (0, 0)), np.zeros_like(joint)
        for substate, form in enumerate(forms[min(known + step, order)]):
            for one in form:
                joint[substate] += one.weight * _advanced(arriving[substate], one, shift, centre)
        given = joint / np.maximum(joint[:, :1, :1], 1e-300)
        offsets = given[:, 0, 1 : 1 + d]
        means[step] = centre + offsets
        covs[step] = given[:, 1 : 1 + d, 1 : 1 + d] - offsets[:, :, None] * offsets[:, None]
    return means, covs


def _advanced(moments: Float64Array, form: Linear, shift: Float64Array, centre: Float64Array) -> Float64Array:
    (d, width), step = form.slopes.shape, shift.copy()
    step[1 : 1 + d, 0] = form.bias + form.slopes @ np.tile(centre, width // d) - centre
    step[1 : 1 + d, 1 : 1 + width] = form.slopes
    after = step @ moments @ step.T
    after[1 : 1 + d, 1 : 1 + d] += moments[0, 0] * form.covs
    return after
