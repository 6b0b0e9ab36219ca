"""Switching regressions with random parameters, and their likelihood summed over every path."""

from itertools import product

import numpy as np
import torch
from scipy.special import logsumexp, softmax

import thmm_ext as te

TERMS = ("intercept", "lags", "inputs", "variance")
REGRESSORS = [0, 1]  # of three columns of inputs; the last is for the transitions


def random_model(n, order, d, centered, inputs=False, varying=False, switching=TERMS, seed=0, **options):
    rng = np.random.default_rng(seed)
    options = {
        "starts": rng.dirichlet(np.full(n, 3.0)),
        "covariance_type": "full" if d > 1 else "diag",
    } | options
    if varying:
        options |= {
            "transition_inputs": [2],
            "transition_slopes": rng.normal(size=(n, n, 1)) * (1 - np.eye(n))[..., None],
        }
    edges = rng.dirichlet(np.full(n, 3.0), n)
    model = te.TemporalHMM.regression(
        n, order, REGRESSORS if inputs else None, switching, centered, edges=edges, **options
    )
    for state in model.distributions:
        root = rng.normal(size=(d, d))
        values = {
            "intercept": 2 * rng.normal(size=d),
            "lags": rng.uniform(-0.8, 0.8, (d, order * d)) / (order * d),
            "covs": root @ root.T + np.eye(d) / 2 if d > 1 else rng.uniform(0.5, 2, 1),
        } | ({"coefficients": rng.normal(size=(d, 2))} if inputs else {})
        for name, value in values.items():
            if getattr(state, name) is None:
                setattr(state, name, torch.nn.Parameter(torch.tensor(value), requires_grad=False))
            else:  # it is tied
                getattr(state, name).data = torch.tensor(value)
    return model


def matrix(model, u):
    logs = model.edges.numpy(force=True)
    if model.transition_inputs:
        logs = logs + model.transition_slopes.numpy(force=True)[..., 0] * u[2]
    return softmax(logs, axis=1)


def mean_of(state, u):
    own = state.intercept.numpy(force=True)
    return own + state.coefficients.numpy(force=True) @ u[REGRESSORS] if state.inputs else own


def moments(model, x, u, path, t):
    """Of frame t along a path, given the frames before it."""
    states = [model.distributions[j] for j in path]
    past = [
        x[s] - mean_of(states[s], u[s]) * states[t].centered
        for s in range(t - 1, t - 1 - states[t].order, -1)
    ]
    covs = states[t].covs.numpy(force=True)
    mean = mean_of(states[t], u[t]) + states[t].lags.numpy(force=True) @ np.concatenate(past)
    return mean, covs if covs.ndim == 2 else np.diag(covs)


def log_normal(errors, covs):
    return -(errors @ np.linalg.solve(covs, errors) + np.linalg.slogdet(2 * np.pi * covs)[1]) / 2


def enumerated(model, x, u, stationary=False):
    """Every path, (paths, frames), and the log of its probability with the frames."""
    order, matrices = model.distributions[0].order, [matrix(model, row) for row in u]
    starts = (
        np.linalg.matrix_power(matrices[0], 500)[0] if stationary else model.starts.exp().numpy(force=True)
    )
    paths, densities = np.array(list(product(range(model.k), repeat=len(x)))), {}
    logs = np.log(starts[paths[:, 0]])
    for t in range(1, len(x)):
        logs += np.log(matrices[t][paths[:, t - 1], paths[:, t]])
        if t < order or np.isnan(x[t - order : t]).any() or not (seen := ~np.isnan(x[t])).any():
            continue
        for i, path in enumerate(paths):
            if (key := (t, *path[t - order : t + 1])) not in densities:
                mean, covs = moments(model, x, u, path, t)
                densities[key] = log_normal(x[t, seen] - mean[seen], covs[np.ix_(seen, seen)])
            logs[i] += densities[key]
    return paths, logs


def marginals(paths, logs):
    """(frames, states)."""
    return np.einsum("p,ptj->tj", np.exp(logs - logsumexp(logs)), np.eye(paths.max() + 1)[paths])
