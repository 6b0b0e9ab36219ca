"""Reference answers from a model's public parameters: one flat chain, SciPy's densities, and every path."""

import itertools
from typing import NamedTuple

import numpy as np
from pomegranate import distributions as dist
from pomegranate.gmm import GeneralMixtureModel
from scipy import stats
from scipy.special import logsumexp

import thmm_ext as te


def arr(tensor):
    return np.array(tensor.detach().numpy(), dtype=float)


def gaussian(x, mean, cov):
    seen = ~np.isnan(x)
    cov = cov if cov.ndim == 2 else np.diag(np.broadcast_to(cov, mean.shape))
    return (
        stats.multivariate_normal.logpdf(x[seen], mean[seen], cov[np.ix_(seen, seen)]) if seen.any() else 0.0
    )


def density(emission, x, t):
    """The log density of frame t of the sequence x."""
    seen = ~np.isnan(x[t])
    if isinstance(emission, GeneralMixtureModel):
        return logsumexp([density(part, x, t) for part in emission.distributions], b=arr(emission.priors))
    if isinstance(emission, te.TemporalCategorical):
        if not seen[0]:
            return 0.0
        row = (
            arr(emission.starts) if t == 0 or np.isnan(x[t - 1, 0]) else arr(emission.edges)[int(x[t - 1, 0])]
        )
        return row[int(x[t, 0])]
    if isinstance(emission, te.AutoregressiveNormal):
        if t < emission.order or np.isnan(x[t - emission.order : t]).any():
            return density(emission.initial, x, t)
        mean = arr(emission.bias) + sum(
            a @ x[t - 1 - lag] for lag, a in enumerate(arr(emission.coefficients))
        )
        return gaussian(x[t], mean, arr(emission.covs))
    if isinstance(emission, dist.IndependentComponents):
        return sum(density(part, x[:, i : i + 1], t) for i, part in enumerate(emission.distributions))
    if isinstance(emission, dist.Categorical):
        return sum(np.log(arr(emission.probs)[i, int(x[t, i])]) for i in np.flatnonzero(seen))
    if isinstance(emission, dist.Poisson):
        return stats.poisson.logpmf(x[t], arr(emission.lambdas))[seen].sum()
    if isinstance(emission, dist.Exponential):
        return stats.expon.logpdf(x[t], scale=arr(emission.scales))[seen].sum()
    if isinstance(emission, dist.Gamma):
        return stats.gamma.logpdf(x[t], arr(emission.shapes), scale=1 / arr(emission.rates))[seen].sum()
    if isinstance(emission, dist.StudentT):
        return stats.t.logpdf(x[t], int(emission.dofs), arr(emission.means), arr(emission.covs) ** 0.5)[
            seen
        ].sum()
    return gaussian(x[t], arr(emission.means), arr(emission.covs))


class Flat(NamedTuple):
    starts: np.ndarray
    edges: np.ndarray
    ends: np.ndarray
    cells: list  # (state, component, emission)

    def densities(self, x):
        x = np.asarray(x, float)
        return np.array([[density(cell[2], x, t) for cell in self.cells] for t in range(len(x))])

    @property
    def states(self):
        return np.array([cell[0] for cell in self.cells])


def flatten(model):
    if isinstance(model, te.TemporalGMM):
        cells = [(k, 0, part) for k, part in enumerate(model.distributions)]
        return Flat(arr(model.starts), arr(model.edges), np.zeros(len(cells)), cells)
    cells, q, p = [], [], []
    for j, state in enumerate(model.distributions):
        chained = isinstance(state, te.TemporalGMM) and state.temporal
        cells += [(j, k, part) for k, part in enumerate(state.distributions if chained else [state])]
        q.append(arr(state.starts) if chained else np.zeros(1))
        p.append(arr(state.edges) if chained else np.zeros((1, 1)))
    A, ends = arr(model.edges), np.zeros(len(q)) if model.ends is None else arr(model.ends)
    edges = [
        [A[i, j] + (p[j][m, k] if i == j or model.shared else q[j][k]) for j, k, _ in cells]
        for i, m, _ in cells
    ]
    starts = [arr(model.starts)[j] + q[j][k] for j, k, _ in cells]
    return Flat(np.array(starts), np.array(edges), ends[[j for j, _, _ in cells]], cells)


class Exact(NamedTuple):
    score: float
    occupancy: np.ndarray  # (frames, cells)
    transitions: np.ndarray  # (cells, cells)
    path: np.ndarray
    best: float


def enumerate_paths(flat, x):
    logs, (T, C) = flat.densities(x), (len(x), len(flat.cells))
    paths = np.array(list(itertools.product(range(C), repeat=T)))
    scores = flat.starts[paths[:, 0]] + flat.ends[paths[:, -1]] + logs[np.arange(T), paths].sum(axis=1)
    scores += flat.edges[paths[:, :-1], paths[:, 1:]].sum(axis=1)
    total = logsumexp(scores)
    weights = np.exp(scores - total) if total > -np.inf else np.zeros(len(paths))
    occupancy = np.array([np.bincount(paths[:, t], weights, C) for t in range(T)])
    transitions = np.zeros((C, C))
    for t in range(1, T):
        np.add.at(transitions, (paths[:, t - 1], paths[:, t]), weights)
    return Exact(total, occupancy, transitions, paths[scores.argmax()], scores.max())


def in_logs(starts, edges, ends, logs):
    """The textbook recursions in log space, for chains too large to enumerate."""
    alpha, beta, delta, back = [starts + logs[0]], [ends], starts + logs[0], []
    for t in range(1, len(logs)):
        alpha.append(np.logaddexp.reduce(alpha[-1][:, None] + edges, axis=0) + logs[t])
        beta.append(np.logaddexp.reduce(edges + logs[-t] + beta[-1], axis=1))
        back.append((delta[:, None] + edges).argmax(axis=0))
        delta = (delta[:, None] + edges).max(axis=0) + logs[t]
    alpha, beta = np.array(alpha), np.array(beta[::-1])
    total, path = np.logaddexp.reduce(alpha[-1] + ends), [(delta + ends).argmax()]
    for pointers in back[::-1]:
        path.append(pointers[path[-1]])
    transitions = np.zeros(edges.shape)
    for t in range(1, len(logs)):
        transitions += np.exp(alpha[t - 1, :, None] + edges + logs[t] + beta[t] - total)
    return Exact(total, np.exp(alpha + beta - total), transitions, np.array(path[::-1]), (delta + ends).max())
