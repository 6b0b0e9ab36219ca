"""The linear dynamic model's workloads, for this library and for each peer.

A case maps a library's name to {"score": run, "e_step": run}. A run does the whole workload through public
methods, and returns the total log-likelihood and the number of frames that it covered: always the first
ones, so `reference(frames)` of the "thmm_ext" entry gives the number to check it against. Call a run once
before timing it, since dynamax compiles on its first call.
"""

import itertools
import timeit
from functools import partial

import numpy as np

from thmm_ext.inference.kalman.system import Matrices
from thmm_ext.models.ldm.model import LinearDynamicModel

STATSMODELS_SEQUENCES = 100  # each holds megabytes of working memory
PYKALMAN_FRAMES = 500  # it would take minutes over all of them


def segments(missing=0.0):
    """3,000 sequences of 10 frames, with a state of 12 and 39 features."""
    return case(3000, 10, 12, 39, missing)


def long(missing=0.0):
    """One sequence of 100,000 frames, with a state of 4 and 8 features."""
    return case(1, 100_000, 4, 8, missing)


def segments_with_gaps():
    return segments(missing=0.1)


def long_with_gaps():
    return long(missing=0.1)


def case(count, length, n_states, n_features, missing):
    rng = np.random.default_rng(0)
    parameters = random_parameters(rng, n_states, n_features)
    model = LinearDynamicModel(n_states, *parameters)
    X = model.sample(count, length, random_state=rng).numpy().astype(np.float32)
    X[rng.random(X.shape) < missing] = np.nan
    runs = {"thmm_ext": our_runs(model, X), "statsmodels": statsmodels_runs(parameters, X)}
    if not missing:  # dynamax takes no gaps, and pykalman drops a partly missing frame whole
        runs |= {"dynamax": dynamax_runs(parameters, X), "pykalman": pykalman_runs(model, X)}
    return runs


def random_parameters(rng, n, d):
    def covariance(size):
        root = rng.standard_normal((size, size))
        return 0.5 * (root @ root.T / size + np.eye(size))

    F = 0.9 * np.linalg.qr(rng.standard_normal((n, n)))[0]
    H, b, offsets, m = (rng.standard_normal(shape) for shape in [(d, n), n, d, n])
    return Matrices(F, H / np.sqrt(n), covariance(n), covariance(d), b, offsets, m, covariance(n))


def first_frames(X, frames):
    return X[: max(frames // X.shape[1], 1), :frames]


def frames_in(X):
    return X.shape[0] * X.shape[1]


def our_runs(model, X):
    """The gains stay cached between runs, as they do between a user's calls."""
    return {
        "score": lambda: (model.log_probability(X).numpy().sum(), frames_in(X)),
        "e_step": lambda: (model.summarize(X).numpy().sum(), frames_in(X)),
        "reference": lambda frames: model.log_probability(first_frames(X, frames)).numpy().sum(),
    }


def statsmodels_runs(parameters, X):
    """On the first STATSMODELS_SEQUENCES sequences, each bound to a smoother of its own beforehand.

    Each task takes whichever filter is fastest in a short trial. The E-step is the smoother alone, with
    the likelihood found beforehand: it forms no sums for EM.
    """
    from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

    F, H, Q, R, b, d, m, P = parameters
    X = X[:STATSMODELS_SEQUENCES] - d

    def smoother(x, collapsed, univariate):
        peer = KalmanSmoother(len(d), len(m))
        peer.bind(x)
        peer.transition, peer.state_intercept, peer.state_cov, peer.selection = F, b, Q, np.eye(len(m))
        peer.design, peer.obs_cov = H, R
        peer.initialize_known(m, P)
        peer.filter_collapsed, peer.filter_univariate = collapsed, univariate
        peer.set_smoother_output(0, smoother_state=True, smoother_state_cov=True, smoother_state_autocov=True)
        return peer

    def fastest(task):
        def seconds(method):
            return min(timeit.repeat(partial(task, smoother(X[0, :2000], *method)), number=1, repeat=5))

        method = min(itertools.product([False, True], repeat=2), key=seconds)
        return [smoother(x, *method) for x in X]

    def smooth(peer):
        peer.smooth(update_representation=False, update_filter=False)

    filters, smoothers = fastest(KalmanSmoother.loglike), fastest(smooth)

    def score():
        return sum(peer.loglike() for peer in filters), frames_in(X)

    result = score()

    def e_step():
        for peer in smoothers:
            smooth(peer)
        return result

    return {"score": score, "e_step": e_step}


def dynamax_runs(parameters, X):
    import jax
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    F, H, Q, R, b, d, m, P = (jax.numpy.asarray(value, "float32") for value in parameters)
    peer = LinearGaussianSSM(len(m), len(d))
    params, _ = peer.initialize(
        initial_mean=m,
        initial_covariance=P,
        dynamics_weights=F,
        dynamics_bias=b,
        dynamics_covariance=Q,
        emission_weights=H,
        emission_bias=d,
        emission_covariance=R,
    )
    data = jax.numpy.asarray(X)
    score = jax.jit(jax.vmap(peer.marginal_log_prob, (None, 0)))
    e_step = jax.jit(
        lambda params, data: jax.tree.map(
            lambda part: part.sum(0), jax.vmap(peer.e_step, (None, 0))(params, data)
        )
    )
    return {
        "score": lambda: (float(score(params, data).sum()), frames_in(X)),
        "e_step": lambda: (float(jax.block_until_ready(e_step(params, data))[1]), frames_in(X)),
    }


def pykalman_runs(model, X):
    """On the first PYKALMAN_FRAMES frames. The E-step is the smoother alone, as for statsmodels."""
    peer, X = model.to_pykalman(), first_frames(X, PYKALMAN_FRAMES).astype(np.float64)

    def score():
        return sum(peer.loglikelihood(x) for x in X), frames_in(X)

    result = score()

    def e_step():
        for x in X:
            peer.smooth(x)
        return result

    return {"score": score, "e_step": e_step}
