"""Random systems, and their exact answers from one joint Gaussian."""

import numpy as np
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

from thmm_ext.inference.kalman.system import NAMES, Matrices
from thmm_ext.models.ldm.model import LinearDynamicModel


def covariance(rng, size, rank=None):
    root = rng.standard_normal((size, size if rank is None else rank))
    return root @ root.T / size + (0.2 * np.eye(size) if rank is None else 0)


def random_parameters(rng, n, d, rank=None):
    F = rng.standard_normal((n, n))
    F *= 0.9 / np.abs(np.linalg.eigvals(F)).max()
    H, b, offsets, m = (rng.standard_normal(shape) for shape in [(d, n), n, d, n])
    return Matrices(
        F, H, covariance(rng, n, rank), covariance(rng, d), b, offsets, m, covariance(rng, n, rank)
    )


def build(parameters, **options):
    return LinearDynamicModel(len(parameters[0]), *parameters, **options)


def parameters_of(model):
    return Matrices(*(getattr(model, name).numpy().copy() for name in NAMES))


def with_gaps(rng, x, share=0.3):
    return np.where(rng.random(x.shape) < share, np.nan, x)


def condition(parameters, x):
    """The log-likelihood, and the mean and covariance of all states then all frames, given x where seen.
    Parameters may have a first axis of time."""
    F, H, Q, R, b, d, m, P = parameters
    T, n = len(x), len(m)
    F, H, Q, R = (np.broadcast_to(each, (T, *each.shape[-2:])) for each in (F, H, Q, R))
    b, d = (np.broadcast_to(each, (T, each.shape[-1])) for each in (b, d))
    paths = np.linalg.inv(np.eye(T * n) - block_diag(*F) @ np.eye(T * n, k=-n))
    both = np.vstack([paths, block_diag(*H) @ paths])
    mean = both @ np.concatenate([m, *b[1:]]) + np.concatenate([np.zeros(T * n), *d])
    joint = both @ block_diag(P, *Q[1:]) @ both.T + block_diag(np.zeros((T * n, T * n)), *R)
    seen = np.flatnonzero(~np.isnan(x.ravel()))
    if not len(seen):
        return 0.0, mean, joint
    values, seen = x.ravel()[seen], seen + T * n
    inner = joint[np.ix_(seen, seen)]
    gain = np.linalg.solve(inner, joint[seen]).T
    score = multivariate_normal(mean[seen], inner).logpdf(values)
    return score, mean + gain @ (values - mean[seen]), joint - gain @ joint[seen]


def with_start(parameters, initial, **options):
    return build(parameters[:6], initial=initial, **options)


def stationary(parameters):
    F, _, Q, _, b, *_ = parameters
    n = len(F)
    P = np.linalg.solve(np.eye(n * n) - np.kron(F, F), Q.ravel()).reshape(n, n)
    return Matrices(*parameters[:6], np.linalg.solve(np.eye(n) - F, b), P)


def diffuse(parameters, x):
    """As `condition`, by generalised least squares on the first state; and then the coefficient of the
    infinite part of the covariance."""
    F, H, *_ = parameters
    T, n = len(x), len(F)
    known = Matrices(*parameters[:6], np.zeros(n), np.zeros((n, n)))
    powers = np.vstack([np.linalg.matrix_power(F, t) for t in range(T)])
    effect = np.vstack([powers, np.kron(np.eye(T), H) @ powers])
    _, prior_mean, prior = condition(known, np.full(x.shape, np.nan))
    score, mean, joint = condition(known, x)
    seen = np.flatnonzero(~np.isnan(x.ravel()))
    values, seen = x.ravel()[seen], seen + T * n
    weighted = np.linalg.solve(prior[np.ix_(seen, seen)], effect[seen])
    information, slope = effect[seen].T @ weighted, weighted.T @ (values - prior_mean[seen])
    sizes, vectors = np.linalg.eigh(information)
    live = sizes > 1e-13 * sizes[-1]
    inverse, left = vectors[:, live] / sizes[live] @ vectors[:, live].T, effect - prior[:, seen] @ weighted
    flat = effect @ vectors[:, ~live]
    score += (slope @ inverse @ slope - np.log(sizes[live]).sum()) / 2
    return score, mean + left @ inverse @ slope, joint + left @ inverse @ left.T, flat @ flat.T


def smoothed(parameters, x):
    score, mean, joint = condition(parameters, x)
    T, n = len(x), len(parameters.initial_state_mean)
    blocks = joint[: T * n, : T * n].reshape(T, n, T, n)
    return score, mean[: T * n].reshape(T, n), blocks[np.arange(T), :, np.arange(T)]


def em_step(parameters, X, weights):
    """The textbook update, from the joint posterior's raw moments."""
    d, n = parameters.observation_matrices.shape
    observation, transition, start = 0, 0, 0
    for x, weight in zip(X, weights, strict=True):
        _, mean, joint = condition(parameters, x)
        mean = np.append(mean, 1)
        second = weight * (block_diag(joint, 0) + np.outer(mean, mean))
        z = np.arange(len(x) * n).reshape(-1, n)
        frames = z.size + np.arange(x.size).reshape(-1, d)
        start = start + second[np.ix_(*[[-1, *z[0]]] * 2)]
        for t in range(len(x)):
            observation = observation + second[np.ix_(*[[*z[t], -1, *frames[t]]] * 2)]
            if t:
                transition = transition + second[np.ix_(*[[*z[t - 1], -1, *z[t]]] * 2)]

    def regress(moments, k):
        slope = np.linalg.solve(moments[:k, :k], moments[:k, k:]).T
        return (
            slope[:, :-1],
            slope[:, -1],
            (moments[k:, k:] - slope @ moments[:k, k:]) / moments[k - 1, k - 1],
        )

    (F, b, Q), (H, offsets, R) = regress(transition, n + 1), regress(observation, n + 1)
    return Matrices(F, H, Q, R, b, offsets, *regress(start, 1)[1:])


def statsmodels_smoother(parameters, x, initial=None):
    from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

    F, H, Q, R, b, d, m, P = parameters
    peer = KalmanSmoother(x.shape[1], len(m), tolerance=0)
    peer.bind(np.ascontiguousarray(x))
    peer.transition, peer.state_intercept, peer.state_cov, peer.selection = F, b, Q, np.eye(len(m))
    peer.design, peer.obs_intercept, peer.obs_cov = H, d, R
    peer.initialize(initial) if initial else peer.initialize_known(m, P)
    return peer.smooth()


def assert_never_falls(model):
    objective = np.array(model.history.objective)
    assert np.isfinite(objective).all()
    assert (np.diff(objective) >= -1e-9 * np.maximum(np.abs(objective[1:]), model.history.frames)).all()
