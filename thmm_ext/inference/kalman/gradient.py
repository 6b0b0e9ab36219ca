"""The gradient of the log-likelihood, which is the posterior mean of that of the states and frames together."""

import numpy as np
from scipy.linalg.lapack import dgesv

from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.kalman.system import Matrices, System, identity
from thmm_ext.inference.statistics import Statistics


def derivatives(system: System, statistics: Statistics) -> Matrices:
    """By each parameter, from the statistics of `passes.expect`. Those by covariances are symmetric.

    Where a covariance is singular, they hold for changes that keep its equation's noise in its range.
    """
    n, origin = system.n_states, system.origin
    moves, Q = _gaussian(statistics["shocks"], n + 1, system.process, whitened=True)
    frames, R = _gaussian(statistics["observation"], n + 1, system.noise)
    F, H = (slopes[:, :n] + slopes[:, n:] * origin for slopes in (moves, frames))
    b, d = moves[:, n], frames[:, n]
    m, P = _first_state(system, statistics) if system.initial is None else (0 * b, 0 * Q)
    if system.initial == "stationary":
        F, b, Q = map(np.add, (F, b, Q), through_stationary_start(system, statistics))
    return Matrices(F, H, Q, R, b, d, m, P)


def through_stationary_start(system: System, statistics: Statistics) -> tuple[Float64Array, ...]:
    """What the first state adds to the derivatives by F, b and Q."""
    own, (by_mean, by_covariance) = system.parameters, _first_state(system, statistics)
    b, Q = system.stationary.summed(by_mean, True), system.stationary.spread(by_covariance, True)
    return 2 * Q @ own.transition_matrices @ own.initial_state_covariance + b[:, None] * system.origin, b, Q


def _first_state(system: System, statistics: Statistics) -> tuple[Float64Array, Float64Array]:
    slopes, covariance = _gaussian(statistics["start"], 1, system.start)
    return slopes[:, 0], covariance


def _gaussian(
    moments: Float64Array, k: int, root: Float64Array, whitened: bool = False
) -> tuple[Float64Array, Float64Array]:
    """From the moments of k regressors, the last of which is 1, and a noise whose covariance has this root:
    the derivatives by its coefficients and by that covariance."""
    unit = identity(len(root))
    *_, inverse, singular = dgesv(root, unit)
    if singular:
        deviations = np.sqrt((root**2).sum(axis=1))
        scale = 1 / np.where(deviations > 0, deviations, 1)
        inverse = np.linalg.pinv(root * scale[:, None]) * scale
    cross, squares = moments[k:, :k], moments[k:, k:]
    if not whitened:
        cross, squares = inverse.dot(cross), inverse.dot(squares).dot(inverse.T)
    return inverse.T.dot(cross), inverse.T.dot(squares - moments[k - 1, k - 1] * unit).dot(inverse) / 2
