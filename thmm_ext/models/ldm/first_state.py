"""The first state in training: what a stationary or a diffuse one adds to the M-step, and one from few sequences."""

from typing import Protocol

import numpy as np
from numpy.linalg import matrix_power

from thmm_ext.inference.batch import Batch, Float64Array
from thmm_ext.inference.kalman import gradient
from thmm_ext.inference.kalman.stationary import Stationary
from thmm_ext.inference.kalman.system import Matrices, System
from thmm_ext.inference.statistics import Statistics
from thmm_ext.models.ldm import update

RANK = 1e-12  # a singular value below this share of the largest is 0


class Term(Protocol):
    def __call__(self, parameters: Matrices) -> float: ...

    def tilted(self, statistics: Statistics) -> Statistics:
        """Moments whose regressions have the gradient of the whole objective, at the present parameters."""


def maximize(old: Matrices, statistics: Statistics, constraints: update.Constraints, term: Term) -> Matrices:
    """The term leaves the M-step no closed form. This takes its slope into the regressions, and then goes as
    far toward their result as raises the expected log-likelihood plus the term."""
    target = update.update(old, term.tilted(statistics), constraints)
    parts = [update.Equation(old, statistics, part) for part in ("transition", "observation")]
    least = sum(part(old) for part in parts) + term(old)
    for share in 0.5 ** np.arange(12):
        new = Matrices(*(a + share * (b - a) for a, b in zip(old, target, strict=True)))
        if constraints.allow(new) and sum(part(new) for part in parts) + term(new) >= least:
            return new
    return old


def widened(parameters: Matrices, statistics: Statistics, constraints: update.Constraints) -> Matrices:
    """With m and P from the first states and one more, which is spread as the states of all frames are."""
    n, first, origin = len(parameters[0]), statistics["start"], parameters.initial_state_mean
    order = np.arange(-1, n) % (n + 1)
    every = statistics["observation"][np.ix_(order, order)]
    change = first[1:, :1] / first[0, 0] * ("initial_state_mean" not in constraints.fixed)
    P = update.residual(first + every / every[0, 0], change) + parameters.transition_covariance / (
        first[0, 0] + 1
    )
    P += np.diag(constraints.floors.get("initial_state_covariance", np.zeros(n)))
    return parameters._replace(initial_state_mean=origin + change[:, 0], initial_state_covariance=P)


def _tilt(moments: Float64Array, change: Float64Array) -> Float64Array:
    """The moments, with this added to those of the noise and its regressors."""
    moments, k = moments.copy(), change.shape[1]
    moments[k:, :k] += change
    moments[:k, k:] += change.T
    return moments


class StationaryStart:
    """The expected log density of the first states, which depends on F, b and Q."""

    def __init__(self, system: System, statistics: Statistics) -> None:
        self._system, self._moments = system, statistics["start"]
        self._whitener = update.whitener(system.parameters.initial_state_covariance)

    def __call__(self, parameters: Matrices) -> float:
        try:
            sums = Stationary(parameters.transition_matrices)
        except ValueError:
            return -np.inf
        change = sums.summed(parameters.transition_offsets) - self._system.origin
        covariance = sums.spread(parameters.transition_covariance)
        return update.expected_log_density(self._moments, change[:, None], covariance, self._whitener)

    def tilted(self, statistics: Statistics) -> Statistics:
        """Each first state counts as one more move, from a state that is stationary too."""
        own, n, count = self._system.parameters, self._system.n_states, self._moments[0, 0]
        by_F, by_b, by_Q = gradient.through_stationary_start(self._system, statistics)
        Q, slopes = (
            own.transition_covariance,
            np.column_stack([by_F - by_b[:, None] * self._system.origin, by_b]),
        )
        moments = _tilt(statistics["transition"], Q @ slopes)
        moments[:n, :n] += count * own.initial_state_covariance
        moments[n, n] += count
        moments[n + 1 :, n + 1 :] += count * Q + 2 * Q @ by_Q @ Q
        return Statistics(statistics, transition=moments)


def first_values(batch: Batch, n_states: int) -> tuple[Statistics, np.ndarray]:
    """The frames at which each channel has its first `n_states` values, as the weight of each such pattern;
    and which sequences have too few values to determine the state. Those are left out."""
    n, d, weights = (
        n_states,
        batch.n_features,
        np.ones(len(batch)) if batch.weights is None else batch.weights,
    )
    if not batch.gaps and batch.lengths.min() >= n:
        usual = np.arange(n, dtype=np.int32).repeat(d).tobytes().hex()
        return Statistics({usual: total} if (total := float(weights.sum())) else {}), np.zeros(
            len(batch), bool
        )
    if batch.gaps:
        seen = ~np.isnan(batch.frames)
        rank = seen.cumsum(axis=0) - seen
        rank -= np.repeat(rank[batch.offsets[:-1]], batch.lengths, axis=0)
        frames, channels = np.nonzero(seen & (rank < n))
        sequences = np.searchsorted(batch.offsets, frames, side="right") - 1
        times = np.full((len(batch), n, d), -1, np.int32)
        times[sequences, rank[frames, channels], channels] = frames - batch.offsets[sequences]
        patterns, kind = np.unique(times, axis=0, return_inverse=True) if len(batch) > 1 else (times, [0])
    else:
        lengths, kind, steps = np.arange(n + 1), np.minimum(batch.lengths, n), np.arange(n, dtype=np.int32)
        patterns = np.where(steps < lengths[:, None], steps, -1)[:, :, None].repeat(d, axis=2)
    short = ((patterns >= 0).sum(axis=(1, 2)) < n)[kind]
    totals = np.bincount(kind, weights * ~short).tolist()
    return Statistics({patterns[k].tobytes().hex(): total for k, total in enumerate(totals) if total}), short


class Marginal:
    """Half the log-determinant of X'X, where X has the row H_j F^t for each of a sequence's `first_values`.

    The diffuse likelihood grows without bound as H shrinks and the state grows. With this added, it does not
    depend on the state's basis: it is the marginal likelihood of Francke, Koopman and de Vos, with an X that
    stops early. For one channel, that is the likelihood of the later values given the first n.
    """

    def __init__(self, system: System, patterns: Statistics, noise: Float64Array, moving: bool) -> None:
        """Channels are weighted by their `noise`, so that their units do not matter. F is learned if `moving`."""
        n, d, self._own = system.n_states, system.n_features, system.parameters
        times = np.frombuffer(bytes.fromhex("".join(patterns)), np.int32).reshape(-1, n, d)
        self._weights, seen = np.array(list(patterns.values())), times >= 0
        # Frames before the first value only multiply the determinant by that of F.
        first = np.where(seen, times, times.max()).min(axis=(1, 2), keepdims=True)
        self._skipped = float(self._weights @ first[:, 0, 0]) * moving
        times = np.where(seen, times - first, 0)
        distinct = np.flatnonzero(np.bincount(times.ravel()))
        self._steps = (distinct[1:] - distinct[:-1]).tolist()
        self._rows = np.searchsorted(distinct, times), np.arange(d)
        logs = np.log(noise)
        self._scale = (seen * np.exp((logs.sum() / d - logs) / 2))[..., None]

    def __call__(self, parameters: Matrices) -> float:
        return self._decomposed(parameters)[0]

    def vanishing_scale(self, parameters: Matrices) -> float:
        """The factor on the state that makes this term 0."""
        return float(np.exp(self(parameters) / (self._weights.sum() * len(parameters[0]))))

    def _decomposed(self, parameters: Matrices) -> tuple[float, list[Float64Array], Float64Array]:
        """The value, H F^t at each distinct time, and the derivatives by X."""
        F, loadings = parameters.transition_matrices, [parameters.observation_matrices]
        for step in self._steps:
            loadings.append(loadings[-1].dot(F if step == 1 else matrix_power(F, step)))
        X = np.array(loadings)[self._rows] * self._scale
        left, values, right = np.linalg.svd(X.reshape(len(X), -1, len(F)), full_matrices=False)
        live = values > RANK * values[:, :1]
        values = np.where(live, values, 1)
        value = self._weights @ np.log(values).sum(axis=1)
        value += self._skipped and self._skipped * np.linalg.slogdet(F)[1]
        by_X = left * (live * self._weights[:, None] / values)[:, None] @ right
        return float(value), loadings, by_X.reshape(X.shape)

    def with_derivatives(self, parameters: Matrices) -> tuple[float, Float64Array, Float64Array]:
        """The value, and its derivatives by F and by H."""
        (value, loadings, by_X), F = self._decomposed(parameters), parameters.transition_matrices
        n, by_loadings = len(F), np.zeros((len(loadings), *loadings[0].shape))
        np.add.at(by_loadings, self._rows, by_X * self._scale)
        by_F = self._skipped * np.linalg.pinv(F).T if self._skipped else np.zeros((n, n))
        for k, step in reversed(list(enumerate(self._steps))):
            power, by_power = F.T, loadings[k].T.dot(by_loadings[k + 1])
            if step > 1:  # the corner of this block's power is the derivative through F^step
                block = matrix_power(np.block([[power, by_power], [0 * F, power]]), step)
                power, by_power = block[:n, :n], block[:n, n:]
            by_F += by_power
            by_loadings[k] += by_loadings[k + 1].dot(power)
        return value, by_F, by_loadings[0]

    def tilted(self, statistics: Statistics) -> Statistics:
        (_, *slopes), new = self.with_derivatives(self._own), Statistics(statistics)
        for part, by_matrix in zip(("transition", "observation"), slopes, strict=True):
            change = getattr(self._own, f"{part}_covariance") @ by_matrix
            new[part] = _tilt(new[part], np.column_stack([change, np.zeros(len(change))]))
        return new
