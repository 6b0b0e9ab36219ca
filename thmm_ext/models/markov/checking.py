"""Filtered probabilities and pseudo-residuals: what a chain model makes of each frame without looking ahead."""

import numpy as np
from scipy.special import ndtri_exp

from thmm_ext.emissions import tails
from thmm_ext.emissions.frames import Frames
from thmm_ext.inference.batch import FLOAT64, Batch, Float64Array
from thmm_ext.inference.chunks import WORKING_BYTES, require_memory
from thmm_ext.inference.hmm import filtering
from thmm_ext.models.markov.network import Network

EDGE = np.log(2.0**-53)  # stands for the tail of 0 beyond a value on the very edge of the support


def filtered(network: Network, batch: Batch) -> Float64Array:
    """(frames, states): the probabilities given the frames up to each."""
    require_memory(8 * len(batch.frames) * len(network.firsts), "The filtered probabilities")
    out = np.empty((len(batch.frames), len(network.firsts)))

    def store(start: int, stop: int, logs: Float64Array) -> None:
        weights = network.by_state(np.exp(logs - logs.max(axis=1, keepdims=True)))
        out[start:stop] = weights / weights.sum(axis=1, keepdims=True)

    scores = filtering.run(network.chain, network.densities(batch, FLOAT64), batch.offsets, store)
    network.require_possible(scores, batch)
    return out


def residuals(network: Network, batch: Batch, rng: np.random.Generator) -> Float64Array:
    """(frames, features): the normal quantile of each value's place in its distribution given all earlier values."""
    # Where in its step each discrete value lies. The same seed may have drawn the data, so these take another.
    out = np.random.default_rng(rng.integers(2**63)).random(batch.frames.shape)
    size = frames_at_once(network, batch.n_features)

    @np.errstate(all="ignore")
    def store(first: int, last: int, logs: Float64Array) -> None:
        for start in range(first, last, size):
            rows = slice(start, stop := min(start + size, last))
            frames, weights = Frames.of(batch, start, stop), logs[start - first : stop - first]
            below, above, _, at = mixture_tails(network, weights, frames, joint=True)
            below, above = (
                np.logaddexp(below, at + np.log(out[rows])),
                np.logaddexp(above, at + np.log1p(-out[rows])),
            )
            smaller = np.minimum(below, above)
            out[rows] = np.copysign(ndtri_exp(np.where(smaller == -np.inf, EDGE, smaller)), below - above)
            out[rows][np.isnan(frames.values)] = np.nan

    scores = filtering.run(
        network.chain, network.densities(batch, FLOAT64), batch.offsets, store, predicted=True
    )
    network.require_possible(scores, batch)
    return out


def mixture_tails(network: Network, log_weights: Float64Array, frames: Frames, joint: bool) -> Float64Array:
    """(4, frames, features): the stacked tails under (frames, substates) weights."""
    by_column = np.logaddexp.reduce(log_weights.reshape(len(frames), -1, network.chain.n_columns), axis=1)
    return tails.mixed(by_column, network.emissions.tails(frames, joint), joint)


def frames_at_once(network: Network, n_features: int) -> int:
    """How many frames' tails fit in the working memory."""
    return max(WORKING_BYTES // (128 * network.emissions.width * n_features), 1)
