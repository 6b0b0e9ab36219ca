"""Small labelled corpora, and one model of each kind."""

import numpy as np
from pomegranate.distributions import Normal, StudentT

import thmm_ext as te

G, H, QUICK = te.TemporalGMM, te.TemporalHMM, {"max_iter": 4, "random_state": 0}

MODELS = {
    "gmm": lambda: G.gaussian(2, temporal=False, **QUICK),
    "temporal-gmm": lambda: G.gaussian(3, **QUICK),
    "full": lambda: G.gaussian(2, "full", **QUICK),
    "gmm-hmm": lambda: H.gaussian(2, 2, "left-right", temporal=False, **QUICK),
    "temporal-hmm": lambda: H.gaussian(2, 2, "left-right", **QUICK),
    "shared": lambda: H.gaussian(2, 3, shared=True, **QUICK),
    "durations": lambda: H.gaussian(2, max_duration=4, **QUICK),
    "autoregressive": lambda: G([te.AutoregressiveNormal(), te.AutoregressiveNormal(2)], **QUICK),
    "autoregressive-hmm": lambda: H.gaussian(2, 2, shared=True, order=1, **QUICK),
    "mixed": lambda: H([StudentT(5), Normal()], **QUICK),
    "ldm": lambda: te.LinearDynamicModel(2, **QUICK),
}


def corpus(n=30, labels="abc", apart=2.0, seed=0):
    """Sequences of 8 to 19 frames around one mean a class."""
    rng, k = np.random.default_rng(seed), len(labels)
    X = [rng.normal([apart * (i % k), 0], 1, (rng.integers(8, 20), 2)) for i in range(n)]
    return X, [labels[i % k] for i in range(n)]


def sticky(n, memory=0.9, apart=0.8, seed=0):
    """Two classes of autoregressive noise of unit variance, whose frames repeat their evidence."""
    rng, X = np.random.default_rng(seed), []
    for i in range(n):
        x = rng.standard_normal((rng.integers(5, 80), 1))
        for t in range(1, len(x)):
            x[t] = memory * x[t - 1] + np.sqrt(1 - memory**2) * x[t]
        X.append(x + apart * (i % 2))
    return X, np.arange(n) % 2
