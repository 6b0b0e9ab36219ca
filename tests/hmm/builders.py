"""Random models of every kind, with data that they can score."""

import numpy as np
from pomegranate import distributions as dist
from pomegranate.gmm import GeneralMixtureModel

import thmm_ext as te

D = 2


def rows(rng, *shape, zeros=False):
    p = rng.dirichlet(np.ones(shape[-1]), shape[:-1])
    if zeros:
        p = np.where((rng.random(shape) < 0.4) & (p < p.max(axis=-1, keepdims=True)), 0, p)
    return p / p.sum(axis=-1, keepdims=True)


def covariance(rng, kind):
    root = rng.normal(size=(D, D))
    return root @ root.T + 0.3 * np.eye(D) if kind == "full" else rng.uniform(0.3, 2, D)


def normal(rng, kind="diag"):
    return dist.Normal(rng.normal(1, 1, D), covariance(rng, kind), covariance_type=kind)


def autoregressive(rng, order=1, kind="diag"):
    coefficients = rng.normal(0, 0.3, (order, D, D))
    return te.AutoregressiveNormal(
        order, coefficients, rng.normal(size=D), covariance(rng, kind), initial=normal(rng, kind)
    )


def chain_of(rng, parts, zeros=False, **options):
    k = len(parts)
    return te.TemporalGMM(parts, rows(rng, k, k, zeros=zeros), rows(rng, k, zeros=zeros), **options)


def mixture(rng, k=2):
    return GeneralMixtureModel([normal(rng) for _ in range(k)], priors=rows(rng, k))


def side_by_side(rng):
    return dist.IndependentComponents(
        [dist.Poisson(rng.uniform(1, 3, 1)), dist.Normal(rng.normal(size=1), np.eye(1))]
    )


def shared(rng, zeros):
    codebook = [normal(rng), normal(rng)]
    return [chain_of(rng, codebook, zeros) for _ in range(2)]


STATES = {
    "diag": lambda rng, zeros: [normal(rng) for _ in range(3)],
    "full": lambda rng, zeros: [normal(rng, "full") for _ in range(3)],
    "gmm-hmm": lambda rng, zeros: [mixture(rng, 2), mixture(rng, 3), normal(rng)],
    "per-state": lambda rng, zeros: [chain_of(rng, [normal(rng) for _ in range(k)], zeros) for k in (2, 3)],
    "one-state": lambda rng, zeros: [chain_of(rng, [normal(rng) for _ in range(3)], zeros)],
    "shared": shared,
    "autoregressive": lambda rng, zeros: [
        autoregressive(rng, 1),
        autoregressive(rng, 2, "full"),
        autoregressive(rng),
    ],
    "mixed": lambda rng, zeros: [
        mixture(rng),
        autoregressive(rng, 2),
        chain_of(rng, [normal(rng, "full"), autoregressive(rng), mixture(rng)], zeros),
    ],
    "counts": lambda rng, zeros: [
        dist.Poisson(rng.uniform(1, 3, D)),
        dist.Exponential(rng.uniform(1, 3, D)),
        dist.Gamma(rng.uniform(1, 3, D), rng.uniform(1, 3, D)),
        dist.StudentT(4, rng.normal(size=D), rng.uniform(1, 3, D)),
        side_by_side(rng),
    ],
    "categorical": lambda rng, zeros: [dist.Categorical(rows(rng, D, 3)) for _ in range(3)],
    "discrete": lambda rng, zeros: [te.TemporalCategorical(rows(rng, 3, 3), rows(rng, 3)) for _ in range(3)],
}
KINDS = [*STATES, "temporal-gmm"]


def random_model(kind, rng, zeros=False, ends=False, **options):
    if kind == "temporal-gmm":
        return chain_of(rng, [normal(rng), normal(rng, "full"), normal(rng)], zeros, **options)
    states = STATES[kind](rng, zeros)
    n = len(states)
    edges, stops = rows(rng, n, n, zeros=zeros), rng.uniform(0.05, 0.5, n) if ends else None
    edges = edges * (1 - stops[:, None]) if ends else edges
    return te.TemporalHMM(states, edges, rows(rng, n, zeros=zeros), stops, shared=kind == "shared", **options)


def random_data(kind, rng, lengths, gaps=False):
    sequences = []
    for length in lengths:
        if kind in ("categorical", "discrete"):
            x = rng.integers(0, 3, (length, 1 if kind == "discrete" else D)).astype(float)
        else:
            x = (
                rng.integers(1, 6, (length, D)).astype(float)
                if kind == "counts"
                else rng.normal(1, 1.5, (length, D))
            )
        sequences.append(np.where(gaps & (rng.random(x.shape) < 0.25), np.nan, x))
    return sequences
