"""The quantiles of a chain model's forecast.

A step whose distribution is a mixture that can be written out is inverted exactly. The others are simulated.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from scipy.special import ndtr

from thmm_ext.emissions import tails
from thmm_ext.emissions.families.normal.autoregressive import Autoregressions
from thmm_ext.emissions.families.normal.full import Normals
from thmm_ext.emissions.families.regression.normal import NormalRegressions
from thmm_ext.emissions.families.symbols.tables import Tables
from thmm_ext.emissions.frames import Frames
from thmm_ext.inference.batch import FLOAT64, Float64Array
from thmm_ext.inference.hsmm.chain import SemiMarkovChain
from thmm_ext.inference.threads import stop_if_interrupted
from thmm_ext.inference.validation import LARGEST
from thmm_ext.models.markov.checking import frames_at_once, mixture_tails
from thmm_ext.models.markov.future import Future, complete_frames
from thmm_ext.parameters.probabilities import log

MOST_NUMBERS = 1 << 16  # in a mixture over the paths to a step, beyond which that step is simulated
ROUNDING = 1e-14  # a step of a discrete distribution that misses a level by this share still reaches it


@dataclass
class Quantiles:
    future: Future
    draws: int
    seed: int

    @np.errstate(all="ignore")
    def __call__(self, levels: Float64Array) -> np.ndarray:
        """(sequences, steps, d, levels)."""
        future, rng = self.future, np.random.default_rng(self.seed)
        (n, steps, _), d = future.ahead.shape, future.batch.n_features
        leaves = [node.kind for node in future.parameters.root.walk() if not node.parts]
        found, solved = np.empty((n, steps, len(levels), d)), 1 if future.parameters.order else steps
        try:
            if any(map(future.gap, range(n))):
                solved = 0
            else:
                found[:, :solved] = self._given_past(solved, levels)
        except tails.NoCDF:
            solved = 0
        for i in range(n if solved < steps else 0):
            exact = [
                _inverse(function, levels, d)
                for function in islice(self._over_paths(i, leaves), solved, steps)
            ]
            first = solved + len(exact)
            found[i, solved:first] = np.reshape(exact, (-1, len(levels), d))
            if first < steps:
                drawn = future.simulated(i, self.draws, rng)[first:]
                found[i, first:] = np.quantile(drawn, levels, axis=1, method="inverted_cdf").swapaxes(0, 1)
        whole = all(kind.DISCRETE for kind in leaves)
        return np.ascontiguousarray(found.mT, np.int64 if whole else np.float64)

    def _given_past(self, steps: int, levels: Float64Array) -> Float64Array:
        """(sequences, steps, levels, d), for steps whose emissions depend on no frame that is still to come."""
        future, d = self.future, self.future.batch.n_features
        sequences, ahead, level = np.indices((len(future.batch), steps, len(levels))).reshape(3, -1)
        pasts = np.array([future.past(i) for i in range(len(future.batch))])

        def mixture(rows: slice, values: Float64Array) -> Float64Array:
            frames = Frames(values, False, lambda order: pasts[sequences[rows], :order])
            if (coming := future.inputs(sequences[rows], ahead[rows])) is not None:
                frames.inputs, frames.input_names = coming.inputs, coming.input_names
                frames.past_inputs = coming.past_inputs
            return mixture_tails(
                future.network, log(future.ahead[sequences[rows], ahead[rows]]), frames, False
            )

        size = frames_at_once(future.network, d)
        chunks = (slice(start, start + size) for start in range(0, len(level), size))
        found = [_inverse(partial(mixture, rows), levels[level[rows]], d) for rows in chunks]
        return np.concatenate(found).reshape(-1, steps, len(levels), d)

    def _over_paths(self, i: int, leaves: list[Any]) -> Iterator[Callable[[Float64Array], Any]]:
        """For each step in turn, while there are few enough paths to it: the stacked tails of (rows, d) values."""
        future, chain = self.future, self.future.network.chain
        if not (isinstance(chain, SemiMarkovChain) or future.gap(i)) and chain.n_substates**2 <= MOST_NUMBERS:
            linear = not any(None in future.forms(known) for known in (0, future.parameters.order))
            if linear and all(
                issubclass(kind, Normals | Autoregressions | NormalRegressions) for kind in leaves
            ):
                yield from _gaussian_paths(future, i)
            elif all(issubclass(kind, Tables) for kind in leaves) and future.batch.n_features == 1:
                yield from _symbol_paths(future, i)


def _inverse(function: Callable[[Float64Array], Any], levels: Float64Array, d: int) -> Float64Array:
    """(levels, d): the least floats at which a distribution reaches its levels.

    Floats are in the order of their bits, so halving the range of those needs no scale and lands on integers.
    """

    def value(bits: np.ndarray) -> Float64Array:
        return np.copysign(np.abs(bits).view(np.float64), bits)

    high = np.full((len(levels), d), LARGEST).view(np.int64)
    low, levels = -high, levels[:, None]
    for _ in range(64):
        stop_if_interrupted()
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        below, above, _, at = function(value(middle))
        reached = np.where(
            levels <= 0.5,
            np.logaddexp(below, at) >= np.log(levels) - ROUNDING,
            above <= np.log1p(-levels) + ROUNDING,
        )
        low, high = np.where(reached, low, middle), np.where(reached, middle, high)
    return value(high)


def _rescaled(weights: Float64Array, ahead: Float64Array) -> Float64Array:
    """(paths, substates) weights whose columns sum to `ahead`, which allows for the sequence's lasting so long."""
    return weights * np.where(ahead > 0, ahead / weights.sum(axis=0), 0)


def _gaussian_paths(future: Future, i: int) -> Iterator[Callable[[Float64Array], Any]]:
    """Along one path of substates and components, the latest frames are jointly Gaussian."""
    past = future.past(i)
    (order, d), known = past.shape, complete_frames(past)
    means, covs = np.nan_to_num(past).reshape(1, -1), np.zeros((1, past.size, past.size))
    weights = future.filtered(i)[None]
    for step, (ahead, moves) in enumerate(zip(future.ahead[i], future.moves(i), strict=True)):
        forms = [
            (s, one) for s, form in enumerate(future.forms(min(known + step, order), i, step)) for one in form
        ]
        if step and len(means) * len(forms) * past.size > MOST_NUMBERS:
            return
        arriving, parts = weights @ moves / weights.sum(), []
        for substate, form in forms:
            move, live = np.eye(past.size, k=-d), arriving[:, substate] * form.weight > 0
            move[:d, : form.slopes.shape[1]] = form.slopes
            mean, cov = means[live] @ move.T, move @ covs[live] @ move.T
            mean[:, :d] += form.bias
            cov[:, :d, :d] += form.covs
            parts.append((mean, cov, arriving[live] * form.weight * (np.arange(len(moves)) == substate)))
        means, covs, weights = map(np.concatenate, zip(*parts, strict=True))
        variances = np.einsum("kii->ki", covs)[:, :d]
        yield partial(_normal_mixture, _rescaled(weights, ahead).sum(axis=1), means[:, :d], variances)


def _normal_mixture(
    weights: Float64Array, means: Float64Array, variances: Float64Array, x: Float64Array
) -> Any:
    z = (x[:, None] - means) / np.sqrt(variances)
    return tails.Tails(log(weights @ ndtr(z)), log(weights @ ndtr(-z)), None)


def _symbol_paths(future: Future, i: int) -> Iterator[Callable[[Float64Array], Any]]:
    """The latest symbols and the substate make up one larger Markov chain."""
    network, pasts, weights = future.network, future.past(i).T, future.filtered(i)[None]
    n_symbols, repeats = int(future.parameters.most_symbols(0)), weights.size // network.chain.n_columns
    for step, (ahead, moves) in enumerate(zip(future.ahead[i], future.moves(i), strict=True)):
        if step and len(pasts) * n_symbols * len(moves) > 16 * MOST_NUMBERS:
            return
        symbols, earlier = (
            np.tile(np.arange(n_symbols, dtype=float), len(pasts)),
            pasts.repeat(n_symbols, axis=0),
        )
        frames = Frames(symbols[:, None], True, partial(_latest, earlier))
        emitted = np.exp(network.emissions.evaluate(frames, FLOAT64, 0)[:, : network.chain.n_columns])
        joint = (weights @ moves / weights.sum()).repeat(n_symbols, axis=0) * np.tile(emitted, repeats)
        masses = log(_rescaled(joint, ahead).sum(axis=1).reshape(-1, n_symbols).sum(axis=0))
        yield partial(tails.from_masses, logs=masses, pick=np.take)
        latest = np.nan_to_num(np.column_stack([symbols, earlier[:, :-1]]), nan=-1)
        pasts, places = np.unique(latest, axis=0, return_inverse=True)
        pasts[pasts < 0], weights = np.nan, np.zeros((len(pasts), len(moves)))
        np.add.at(weights, places.reshape(-1), joint)


def _latest(pasts: Float64Array, order: int) -> Float64Array:
    return pasts[:, :order, None]
