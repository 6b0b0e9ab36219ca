"""The workloads of `covariates.py`, for this library and for each peer. They read the current folder's CSV files.

A case returns its fits, and its runs on FRAMES frames in the form that `ldm_cases.py` describes. A fit returns a
function that gives its log-likelihood, which is not timed. A peer has tiers of fits, the cheapest tier first, and each
tier names its fits by their settings.
"""

import timeit
from functools import partial

import jax
import numpy as np
import pandas as pd
import pykalman
import statsmodels.api as sm
from dynamax import hidden_markov_model as hmm
from dynamax import linear_gaussian_ssm as lgssm
from ldm_cases import PYKALMAN_FRAMES

import thmm_ext as te

jax.config.update("jax_enable_x64", True)

FRAMES = 100_000
HAMILTON = {"order": 4, "centered": True, "switching": ["intercept"], "starts": "stationary"}


def our_fit(make, x, **data):
    model = make(random_state=0).fit(x, **data)
    return lambda: model.score(x, **data)


def our_runs(model, x, u=None):
    return {
        "score": lambda: (model.log_probability(x, inputs=u).item(), FRAMES),
        "e_step": lambda: (model.summarize(x, inputs=u).item(), FRAMES),
        "reference": lambda frames: model.score(x[:frames], inputs=None if u is None else u[:frames]),
    }


def repeated(values):
    return np.resize(values, FRAMES)


def statsmodels_fits(make, *tiers):
    def fit(settings):
        peer = make()
        estimates = peer.fit(return_params=True, disp=False, maxiter=1000, **settings)
        return lambda: peer.loglike(estimates)

    def name(settings):
        return " ".join(f"{key}={value}" for key, value in settings.items() if key != "rng")

    return [{name(settings): partial(fit, settings) for settings in tier} for tier in tiers]


def switching_fits(make):
    plain = [{"method": method, "em_iter": n} for method in ("bfgs", "lbfgs") for n in (0, 5)]
    searches = ([{"search_reps": n, "rng": 0}] for n in (2, 5, 20, 50))
    return statsmodels_fits(make, plain, *searches)


def switching_runs(peer, *parameters):
    vector = np.concatenate([np.ravel(part) for part in parameters])
    return {
        "score": lambda: (peer.loglike(vector), FRAMES),
        "e_step": lambda: (peer.smooth(vector, return_raw=True).llf, FRAMES),
    }


def compiled(function, *arguments):
    """A run of a jax function whose result begins with the log-likelihood."""
    program, arguments = jax.jit(function).lower(*arguments).compile(), jax.device_put(arguments)
    return lambda: (float(jax.block_until_ready(program(*arguments))[0]), FRAMES)


def each(model, name):
    return np.array([getattr(state, name).numpy().ravel() for state in model.distributions])


def into_first_state(model):
    return model.edges.exp().numpy()[:, 0]


def transitions():
    """Two Gaussian states of industrial production, whose moves depend on the leading indicator."""
    table = pd.read_csv("filardo.csv")
    x, u = table.dlip.to_numpy()[1:], table.dmdlleading.to_numpy()[:-1]
    make = partial(te.TemporalHMM.gaussian, 2, transition_inputs=True, starts="stationary")

    def peer(x, u):
        return sm.tsa.MarkovRegression(x, 2, exog_tvtp=sm.add_constant(u), switching_variance=True)

    fits = {
        "thmm_ext": partial(our_fit, make, x, inputs=u),
        "statsmodels": switching_fits(partial(peer, x, u)),
    }
    model, x, u = make(random_state=0).fit(x, inputs=u), repeated(x), repeated(u)
    intercepts, slopes = model.transition_intercepts.numpy(), model.transition_slopes.numpy()[..., 0]
    means, variances = each(model, "means")[:, 0], each(model, "covs")[:, 0]
    starts = model.stationary_distribution(u[:1, None]).numpy()[0]

    def dynamax(recursion, x, u):
        """It has no such model, but its recursions take a matrix for each move."""
        matrices = jax.nn.softmax(intercepts + slopes * u[1:, None, None])
        result = recursion(starts, matrices, jax.scipy.stats.norm.logpdf(x[:, None], means, variances**0.5))
        return result.marginal_loglik, result if recursion is hmm.hmm_smoother else None

    logits = (table[:, 0] - table[:, 1] for table in (intercepts, slopes))
    return fits, {
        "thmm_ext": our_runs(model, x, u),
        "statsmodels": switching_runs(peer(x, u), *logits, means, variances),
        "dynamax": {
            "score": compiled(partial(dynamax, hmm.hmm_filter), x, u),
            "e_step": compiled(partial(dynamax, hmm.hmm_smoother), x, u),
        },
    }


def lagged_returns():
    returns = pd.read_csv("areturns.csv").areturns.to_numpy()
    return returns[1:], returns[:-1]


def regression():
    """Absolute returns on their lag. dynamax cannot learn a stationary start, so it only scores."""
    x, u = lagged_returns()
    make = partial(te.TemporalHMM.regression, 2, inputs=True, starts="stationary")

    def peer(x, u):
        return sm.tsa.MarkovRegression(x, 2, exog=u, switching_variance=True)

    fits = {
        "thmm_ext": partial(our_fit, make, x, inputs=u),
        "statsmodels": switching_fits(partial(peer, x, u)),
    }
    model, x, u = make(random_state=0).fit(x, inputs=u), repeated(x), repeated(u)
    intercepts, slopes, variances = (each(model, name) for name in ("intercept", "coefficients", "covs"))
    dynamax = hmm.LinearRegressionHMM(2, 1, 1)
    given = (
        model.starts.exp().numpy(),
        model.edges.exp().numpy(),
        slopes[:, None],
        intercepts,
        variances[:, None],
    )
    arguments = dynamax.initialize(jax.random.key(0), "prior", *given)[0], x[:, None], u[:, None]
    return fits, {
        "thmm_ext": our_runs(model, x, u),
        "statsmodels": switching_runs(peer(x, u), into_first_state(model), intercepts, slopes, variances),
        "dynamax": {
            "score": compiled(lambda *arguments: [dynamax.marginal_log_prob(*arguments)], *arguments),
            "e_step": compiled(lambda *arguments: dynamax.e_step(*arguments)[::-1], *arguments),
        },
    }


def regression_with_free_start():
    """dynamax's `fit_em` compiles in every call, so its steps also run in a loop that is compiled beforehand."""
    x, u = lagged_returns()
    flat = 1 + 1e-6  # the mode of its priors is undefined at 1
    peer = hmm.LinearRegressionHMM(
        2, 1, 1, initial_probs_concentration=flat, transition_matrix_concentration=flat
    )
    data = jax.numpy.asarray(x[None, :, None]), jax.numpy.asarray(u[None, :, None])
    starts = [peer.initialize(jax.random.key(seed)) for seed in range(3)]

    def step(_, params):
        statistics, _ = jax.vmap(peer.e_step, (None, 0, 0))(params, *data)
        return peer.m_step(params, starts[0][1], statistics, (None, None, None))[0]

    em = jax.jit(lambda params, iterations: jax.lax.fori_loop(0, iterations, step, params))
    score = jax.jit(lambda params: peer.marginal_log_prob(params, data[0][0], data[1][0]))

    def fit(seed, iterations):
        params = jax.block_until_ready(em(starts[seed][0], iterations))
        return lambda: float(score(params))

    def fit_em(seed):
        params, _ = peer.fit_em(*starts[seed], *data, num_iters=100, verbose=False)
        jax.block_until_ready(params)
        return lambda: float(score(params))

    fit(0, 1)
    counts = np.geomspace(5, 1000, 30).astype(int).tolist()
    tiers = [{f"{n} iterations from seed {seed}": partial(fit, seed, n) for seed in range(3)} for n in counts]
    make = partial(te.TemporalHMM.regression, 2, inputs=True)
    return {
        "thmm_ext": partial(our_fit, make, x, inputs=u),
        "dynamax in a compiled loop": tiers,
        "dynamax's fit_em": [{f"seed {seed}": partial(fit_em, seed)} for seed in range(3)],
    }, None


def taylor_rule():
    table = pd.read_csv("fedfunds.csv")
    x, u = table.fedfunds[4:].to_numpy(), np.c_[table.fedfunds.shift(), table.ogap, table.inf][4:]
    options = {"inputs": True, "switching": ["intercept", "inputs"], "starts": "stationary"}
    ours = partial(our_fit, partial(te.TemporalHMM.regression, 2, **options), x, inputs=u)
    return {
        "thmm_ext": ours,
        "statsmodels": switching_fits(partial(sm.tsa.MarkovRegression, x, 2, exog=u)),
    }, None


def hamilton():
    x = pd.read_csv("hamilton_gnp.csv").rgnp.to_numpy()
    make = partial(te.TemporalHMM.regression, 2, **HAMILTON)
    peer = partial(sm.tsa.MarkovAutoregression, k_regimes=2, order=4, switching_ar=False)
    fits = {"thmm_ext": partial(our_fit, make, x), "statsmodels": switching_fits(partial(peer, x))}
    model, x = make(random_state=0).fit(x), repeated(x)
    emissions = each(model, "intercept"), each(model, "covs")[0], each(model, "lags")[0]
    return fits, {
        "thmm_ext": our_runs(model, x),
        "statsmodels": switching_runs(peer(x), into_first_state(model), *emissions),
    }


def filardo():
    table = pd.read_csv("filardo.csv")
    x, u = table.dlip.to_numpy()[1:], table.dmdlleading.to_numpy()[:-1]
    make = partial(te.TemporalHMM.regression, 2, **HAMILTON, transition_inputs=True)
    peer = partial(
        sm.tsa.MarkovAutoregression, x, 2, order=4, switching_ar=False, exog_tvtp=sm.add_constant(u)
    )
    return {"thmm_ext": partial(our_fit, make, x, inputs=u), "statsmodels": switching_fits(peer)}, None


def state_space_fits(make):
    return statsmodels_fits(make, [{"method": method} for method in ("lbfgs", "bfgs", "powell", "nm")])


def state_space_runs(peer, estimates):
    """With the faster of its two filters, and only the smoothed moments that EM needs."""
    peer.update(estimates)
    ssm = peer.ssm
    ssm.set_smoother_output(0, smoother_state=True, smoother_state_cov=True, smoother_state_autocov=True)

    def seconds(univariate):
        ssm.filter_univariate = univariate
        return timeit.timeit(ssm.loglike, number=1)

    ssm.filter_univariate = min([False, True], key=seconds)
    ssm._kalman_filters.clear()  # so that its buffers count as memory of the first call

    def e_step():
        ssm.smooth(update_representation=False, update_filter=False)
        return np.sum(ssm._kalman_filter.loglikelihood), FRAMES

    return {"score": lambda: (ssm.loglike(), FRAMES), "e_step": e_step}


def structural():
    """A level, a slope and 12 months of carbon dioxide. Neither dynamax nor pykalman has a diffuse start."""
    weekly = te.datasets.co2().frames[:, 0]
    dates = pd.date_range("1958-03-29", periods=len(weekly), freq="7D")
    x = pd.Series(weekly, dates).resample("MS").mean().to_numpy()
    make = partial(te.LinearDynamicModel.structural, "slope", seasonal=12)
    peer = partial(sm.tsa.UnobservedComponents, level="lltrend", seasonal=12, use_exact_diffuse=True)
    fits = {"thmm_ext": partial(our_fit, make, x), "statsmodels": state_space_fits(partial(peer, x))}
    model = make(random_state=0).fit(x)
    x = model.sample(1, FRAMES, random_state=0).numpy().ravel()
    variances = np.r_[model.observation_covariance.item(), model.transition_covariance.numpy().diagonal()[:3]]
    return fits, {"thmm_ext": our_runs(model, x), "statsmodels": state_space_runs(peer(x), variances)}


class DriftingRegression(sm.tsa.statespace.MLEModel):
    """Its parameters are the root of R, and the lower triangle of the root of Q."""

    start_params = np.array([1.0, 0.1, 0.0, 0.1])

    def __init__(self, x, H):
        super().__init__(x, k_states=2)
        self["design"], self["transition"], self["selection"] = H.transpose(1, 2, 0), np.eye(2), np.eye(2)
        self.initialize_known(np.array([0.0, 1.0]), np.eye(2))

    def update(self, params, **options):
        noise, a, b, c = super().update(params, **options)
        self["obs_cov", 0, 0], self["state_cov"] = (
            noise**2,
            np.array([[a * a, a * b], [a * b, b * b + c * c]]),
        )


def drifting_beta():
    """The regressors are each month's H, and Q and R are learned. dynamax has no EM for it, so it only scores."""
    table = pd.read_csv("capm.csv")
    x, H = table.rfood.to_numpy(), sm.add_constant(table.rmrf.to_numpy())[:, None]
    known = {
        "transition_matrices": np.eye(2),
        "transition_offsets": np.zeros(2),
        "observation_offsets": np.zeros(1),
        "initial_state_mean": np.array([0.0, 1.0]),
        "initial_state_covariance": np.eye(2),
    }
    make = partial(te.LinearDynamicModel, 2, **known, fixed=list(known))

    def pykalman_fit(x, H):
        peer = pykalman.KalmanFilter(**known, observation_matrices=H, transition_covariance=0.01 * np.eye(2))
        peer.em(x, n_iter=20, em_vars=["transition_covariance", "observation_covariance"])
        return lambda: peer.loglikelihood(x)

    fits = {
        "thmm_ext": partial(our_fit, make, x, varying={"observation_matrices": H}),
        "statsmodels": state_space_fits(partial(DriftingRegression, x, H)),
        "pykalman's first 20 iterations": [{"EM": partial(pykalman_fit, x, H)}],
    }
    x, H, Q, R = repeated(x), np.resize(H, (FRAMES, 1, 2)), 0.001 * np.eye(2), np.array([[8.0]])
    given = known | {"transition_covariance": Q, "observation_covariance": R}
    short = pykalman.KalmanFilter(**given, observation_matrices=H[:PYKALMAN_FRAMES])
    first = x[:PYKALMAN_FRAMES]
    result = short.loglikelihood(first), len(first)

    def dynamax(recursion, x, H):
        params = lgssm.ParamsLGSSM(
            lgssm.ParamsLGSSMInitial(known["initial_state_mean"], np.eye(2)),
            lgssm.ParamsLGSSMDynamics(np.eye(2), np.zeros(2), np.zeros((2, 0)), Q),
            lgssm.ParamsLGSSMEmissions(H, np.zeros(1), np.zeros((1, 0)), R),
        )
        result = recursion(jax.tree.map(jax.numpy.asarray, params), x[:, None])
        return result.marginal_loglik, result if recursion is lgssm.lgssm_smoother else None

    def ours(frames):
        return te.LinearDynamicModel(2, **given, observation_matrices=H[:frames])

    return fits, {
        "thmm_ext": our_runs(ours(FRAMES), x) | {"reference": lambda frames: ours(frames).score(x[:frames])},
        "statsmodels": state_space_runs(DriftingRegression(x, H), np.sqrt([8, 0.001, 0, 0.001])),
        "dynamax": {
            "score": compiled(partial(dynamax, lgssm.lgssm_filter), x, H),
            "e_step": compiled(partial(dynamax, lgssm.lgssm_smoother), x, H),
        },
        "pykalman": {
            "score": lambda: (short.loglikelihood(first), len(first)),
            "e_step": lambda: (short.smooth(first), result)[1],
        },
    }


CASES = {
    "covariate transitions": transitions,
    "regression": regression,
    "regression, free start": regression_with_free_start,
    "regression, Taylor rule": taylor_rule,
    "Hamilton": hamilton,
    "Filardo": filardo,
    "structural": structural,
    "drifting beta": drifting_beta,
}
