"""The E-step of a chain model under each way of training it."""

from functools import partial
from typing import Any

import numpy as np

from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import widened
from thmm_ext.inference.batch import FLOAT32, FLOAT64, Batch, Float64Array, FloatArray
from thmm_ext.inference.chunks import CACHE_BYTES
from thmm_ext.inference.hmm import recursions
from thmm_ext.inference.statistics import Statistics
from thmm_ext.models.markov.network import BatchDensities, Network
from thmm_ext.training.fuzzy import FUZZY_RULES, fuzzy_weights

ESTIMATORS = ("baum-welch", "viterbi", *FUZZY_RULES)
LONGEST_IN_FLOAT32 = 2000
FEWEST_IN_FLOAT32 = (
    20_000  # products of a value and a density; for fewer, float32's checks cost more than it saves
)


def best_paths(network: Network, batch: Batch, given: FloatArray | None = None) -> recursions.Paths:
    paths = recursions.viterbi(network.chain, path_densities(network, batch, given), batch.offsets)
    network.require_possible(paths.scores, batch, given)
    return paths


def path_densities(network: Network, batch: Batch, given: FloatArray | None = None) -> BatchDensities:
    # Without a floor on the transitions, a path that wins in the end may trail by more than float32 resolves.
    long = len(batch.frames) > LONGEST_IN_FLOAT32 and batch.lengths.max() > LONGEST_IN_FLOAT32
    return network.densities(
        batch, FLOAT64 if long and not network.chain.is_floored(FLOAT32) else None, given
    )


def expect(
    network: Network,
    batch: Batch,
    estimator: str = "baum-welch",
    fuzziness: float | None = None,
    given: FloatArray | None = None,
    dtype: np.dtype | None = None,
) -> tuple[Float64Array, Statistics]:
    """Each sequence's score, and the statistics: the chain's counts, and "emissions"."""
    scale = 1.0 if batch.weights is None else float(batch.weights.max()) or 1.0
    weights = None if batch.weights is None else batch.weights / scale
    small = batch.frames.size * network.emissions.width < FEWEST_IN_FLOAT32
    densities = network.densities(batch, FLOAT64 if small else dtype, given)
    if estimator in FUZZY_RULES:
        densities.reweigh = partial(
            fuzzy_weights, rule=estimator, fuzziness=fuzziness or FUZZY_RULES[estimator]
        )
    if estimator == "viterbi":
        scores, statistics, sums = _along_best_paths(network, densities, weights)
    else:
        scores, statistics, sums = recursions.expect(network.chain, densities, batch.offsets, weights)
        network.require_possible(scores, batch, given)
    parts = [network.emissions.statistics(part, densities.dtype) for part in sums]
    if parts:
        statistics["emissions"] = sum(parts[1:], parts[0])
        if densities.dtype == FLOAT32 and network.emissions.needs_float64(statistics["emissions"]):
            return expect(network, batch, estimator, fuzziness, given, FLOAT64)
    return scores, statistics if scale == 1 else statistics * scale


def _along_best_paths(
    network: Network, densities: BatchDensities, weights: Float64Array | None
) -> recursions.Expectation:
    batch, chain = densities.batch, network.chain.over(densities.batch)
    scores, substates = best_paths(network, batch, densities.given)
    columns = chain.split(substates)[1] if chain.one_codebook else substates
    each = np.ones(len(substates)) if weights is None else np.repeat(weights, batch.lengths)
    sums: Any = None
    for start in range(0, len(substates), step := max(CACHE_BYTES // (8 * densities.n_columns), 16)):
        stop = min(start + step, len(substates))
        occupancy = widened(np.zeros((stop - start, chain.n_columns)), densities.dtype)
        occupancy[np.arange(stop - start), columns[start:stop]] = each[start:stop]
        sums = densities.accumulate(sums, start, stop, Frames.of(batch, start, stop), occupancy)
    return recursions.Expectation(scores, chain.count_paths(substates, batch.offsets, weights), [sums])
