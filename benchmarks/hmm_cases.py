"""HMM workloads, for this library and for each peer, in the form that `ldm_cases.py` describes.

A "viterbi" or "posteriors" run returns each frame's state, or state probabilities, in place of the likelihood.
Peers have no coupled recursion, so they get the same model flattened to one state a component. A peer whose
time for each frame does not depend on the batch runs on its first PEER_FRAMES frames.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from pomegranate import distributions as dist
from pomegranate.gmm import GeneralMixtureModel
from pomegranate.hmm import DenseHMM

import thmm_ext as te

PEER_FRAMES = 20_000


@dataclass
class Workload:
    count: int
    length: int
    states: int
    features: int
    components: int = 1
    kind: str = "plain"  # or "temporal-gmm", "gmm-hmm", "coupled", "shared", "discrete"
    covariance: str = "diag"
    edges: str = "dense"  # or "left-right", "sparse"
    dtype: type = np.float32
    ragged: bool = False

    def __call__(self):
        rng = np.random.default_rng(0)
        model, flat = build(self, rng)
        X = model.sample(self.count, self.length, random_state=0).numpy()
        X = X if self.kind == "discrete" else X.astype(self.dtype)
        if self.ragged:
            X = [x[: rng.integers(self.length // 4, self.length + 1)] for x in X]
        runs = {"thmm_ext": our_runs(model, X), "pomegranate": pomegranate_runs(self, flat, X)}
        return runs | {"hmmlearn": hmmlearn_runs(self, flat, X), "dynamax": dynamax_runs(self, flat, X)}


@dataclass
class Flat:
    starts: np.ndarray
    edges: np.ndarray
    means: np.ndarray  # (states, components of a plain mixture, features); for symbols, their probabilities
    covs: np.ndarray
    weights: np.ndarray
    per_state: int  # flat states in each of ours


def rows(rng, *shape):
    return rng.dirichlet(np.full(shape[-1], 2.0), shape[:-1])


def chain(rng, n, edges="dense"):
    if edges == "left-right":
        table = 0.9 * np.eye(n) + 0.1 * np.eye(n, k=1)
        return np.eye(n)[0], table / table.sum(axis=1, keepdims=True)
    table = rows(rng, n, n) * (rng.random((n, n)) < 4 / n if edges == "sparse" else 1)
    table = table + np.eye(n) * (table.sum(axis=1) + 1e-3)
    return rows(rng, n), table / table.sum(axis=1, keepdims=True)


def build(w, rng):
    n, k, d = w.states, w.components, w.features
    starts, edges = chain(rng, n, w.edges)
    if w.kind == "discrete":
        tables = rows(rng, n, 1, k)
        return te.TemporalHMM([dist.Categorical(t) for t in tables], edges, starts), Flat(
            starts, edges, tables, *[None] * 2, 1
        )
    means, covs, weights = rng.normal(0, 1, (n, k, d)), rng.uniform(0.7, 1.5, (n, k, d)), rows(rng, n, k)
    if w.covariance == "full":
        roots = rng.normal(size=(n, k, d, d)) / np.sqrt(d)
        covs = roots @ roots.swapaxes(2, 3) + np.eye(d)
    if w.kind == "shared":
        means[:], covs[:] = means[0], covs[0]
    parts = [
        [dist.Normal(m, c, w.covariance) for m, c in zip(*pair, strict=True)]
        for pair in zip(means, covs, strict=True)
    ]
    if w.kind in ("plain", "temporal-gmm", "gmm-hmm"):
        states = [GeneralMixtureModel(p, q) if k > 1 else p[0] for p, q in zip(parts, weights, strict=True)]
        model = (te.TemporalGMM if w.kind == "temporal-gmm" else te.TemporalHMM)(states, edges, starts)
        return model, Flat(starts, edges, means, covs, weights, 1)
    shared, within = w.kind == "shared", np.array([chain(rng, k)[1] for _ in range(n)])
    states = [te.TemporalGMM(parts[0 if shared else j], within[j], weights[j]) for j in range(n)]
    carried = np.eye(n, dtype=bool)[:, None, :, None] | shared
    flat_edges = edges[:, None, :, None] * np.where(carried, within.transpose(1, 0, 2)[None], weights)
    flat = Flat(
        (starts[:, None] * weights).ravel(), flat_edges.reshape(n * k, -1), means.reshape(n * k, 1, d),
        covs.reshape(n * k, 1, *covs.shape[2:]), np.ones((n * k, 1)), k,
    )  # fmt: skip
    return te.TemporalHMM(states, edges, starts, shared=shared), flat


def frames_in(X):
    return sum(map(len, X)) if isinstance(X, list) else X.shape[0] * X.shape[1]


def first_frames(X, frames):
    if len(X) == 1:
        return X[:, :frames]
    return X[: max(np.searchsorted(np.cumsum([len(x) for x in X]), frames, side="right"), 1)]


def our_runs(model, X):
    frames = frames_in(X)
    return {
        "score": lambda: (model.log_probability(X).numpy().sum(), frames),
        "e_step": lambda: (model.summarize(X).numpy().sum(), frames),
        "viterbi": lambda: (model.viterbi(X), frames),
        "posteriors": lambda: (model.predict_proba(X), frames),
        "reference": lambda frames: model.log_probability(first_frames(X, frames)).numpy().sum(),
    }


def by_state(flat, posteriors):
    return (
        posteriors
        if flat.per_state == 1
        else posteriors.reshape(*posteriors.shape[:-1], -1, flat.per_state).sum(-1)
    )


def pomegranate_model(w, flat):
    def tensor(values):
        return torch.tensor(values.astype(w.dtype))

    def state(j):
        if w.kind == "discrete":
            return dist.Categorical(tensor(flat.means[j]), check_data=False)
        parts = [
            dist.Normal(tensor(m), tensor(c), w.covariance, check_data=False)
            for m, c in zip(flat.means[j], flat.covs[j], strict=True)
        ]
        return (
            GeneralMixtureModel(parts, tensor(flat.weights[j]), check_data=False)
            if len(parts) > 1
            else parts[0]
        )

    n = len(flat.starts)
    peer = DenseHMM([state(j) for j in range(n)], flat.edges, flat.starts, np.ones(n), check_data=False)
    return peer.to(tensor(flat.starts).dtype)


def pomegranate_runs(w, flat, X):
    """Ragged sequences go in batches of equal length, as its `fit` does. Ends of 1 add nothing to a score."""
    peer, X = pomegranate_model(w, flat), first_frames(X, PEER_FRAMES // 4) if len(X) == 1 else X
    order = np.argsort([len(x) for x in X], kind="stable")
    batches = [
        torch.tensor(np.array([X[i] for i in same]))
        for _, same in itertools.groupby(order, lambda i: len(X[i]))
    ]
    frames = frames_in(X)

    def per_frame(method):
        found = [method(batch) for batch in batches]
        if len(found) == 1:
            return found[0], frames
        sequences = [sequence for batch in found for sequence in batch]
        return [sequences[place] for place in np.argsort(order)], frames

    return {
        "score": lambda: (sum(peer.log_probability(batch).sum().item() for batch in batches), frames),
        "e_step": lambda: (sum(peer.summarize(batch).sum().item() for batch in batches), frames),
        "viterbi": lambda: per_frame(lambda batch: peer.viterbi(batch) // flat.per_state),
        "posteriors": lambda: per_frame(lambda batch: by_state(flat, peer.predict_proba(batch))),
    }


def hmmlearn_model(w, flat):
    from hmmlearn import hmm

    n, k, d = flat.means.shape
    options = {"implementation": "scaling", "init_params": ""}
    if w.kind == "discrete":
        peer = hmm.CategoricalHMM(n, n_features=d, **options)
        peer.emissionprob_ = flat.means[:, 0]
    elif k > 1:
        peer = hmm.GMMHMM(n, k, covariance_type=w.covariance, **options)
        peer.means_, peer.covars_, peer.weights_ = flat.means, flat.covs, flat.weights
    else:
        peer = hmm.GaussianHMM(n, w.covariance, **options)
        peer.means_, peer.covars_ = flat.means[:, 0], flat.covs[:, 0]
    peer.startprob_, peer.transmat_, peer.n_features = flat.starts, flat.edges, d
    return peer


def hmmlearn_runs(w, flat, X):
    peer = hmmlearn_model(w, flat)
    X = (
        X
        if len(X) == 1
        else first_frames(X, PEER_FRAMES // (200 if len(flat.starts) > 200 else 20 if w.length < 20 else 1))
    )
    frames, lengths = np.concatenate(X), [len(x) for x in X]
    peer.score(frames, lengths)
    return {
        "score": lambda: (peer.score(frames, lengths), len(frames)),
        "e_step": lambda: (peer._do_estep(frames, lengths)[1], len(frames)),  # it has no public E-step
        "viterbi": lambda: ([peer.predict(frames, lengths) // flat.per_state], len(frames)),
        "posteriors": lambda: ([by_state(flat, peer.predict_proba(frames, lengths))], len(frames)),
    }


def dynamax_runs(w, flat, X):
    """With jit and vmap. It takes only equal lengths, and here only float32."""
    if w.ragged or w.dtype == np.float64:
        return {}
    import jax
    from dynamax import hidden_markov_model as hmm

    n, k, d = flat.means.shape
    if w.kind == "discrete":
        peer, given = hmm.CategoricalHMM(n, 1, d), {"emission_probs": flat.means}
    elif k > 1:
        peer = hmm.DiagonalGaussianMixtureHMM(n, k, d)
        given = {
            "emission_weights": flat.weights,
            "emission_means": flat.means,
            "emission_scale_diags": flat.covs**0.5,
        }
    elif w.covariance == "full":
        peer, given = (
            hmm.GaussianHMM(n, d),
            {"emission_means": flat.means[:, 0], "emission_covariances": flat.covs[:, 0]},
        )
    else:
        peer = hmm.DiagonalGaussianHMM(n, d)
        given = {"emission_means": flat.means[:, 0], "emission_scale_diags": flat.covs[:, 0] ** 0.5}
    given |= {"initial_probs": flat.starts, "transition_matrix": flat.edges}
    params, _ = peer.initialize(
        jax.random.key(0), **{name: jax.numpy.asarray(v, "float32") for name, v in given.items()}
    )
    data, frames = jax.numpy.asarray(X), frames_in(X)

    def compiled(method, then):
        batched = jax.jit(lambda params, data: then(jax.vmap(method, (None, 0))(params, data)))
        return lambda: jax.block_until_ready(batched(params, data))

    def summed(tree):
        return jax.tree.map(lambda part: part.sum(0), tree)

    score, e_step = compiled(peer.marginal_log_prob, summed), compiled(peer.e_step, summed)
    viterbi = compiled(peer.most_likely_states, lambda states: states // flat.per_state)
    posteriors = compiled(peer.smoother, lambda posterior: by_state(flat, posterior.smoothed_probs))
    return {
        "score": lambda: (float(score()), frames),
        "e_step": lambda: (float(e_step()[1]), frames),
        "viterbi": lambda: (viterbi(), frames),
        "posteriors": lambda: (posteriors(), frames),
    }


MAIN = {
    "coupled": Workload(100, 200, 8, 26, 16, "coupled"),
    "speaker": Workload(96, 400, 64, 26, kind="temporal-gmm"),
    "phone": Workload(3000, 10, 3, 39, 20, "gmm-hmm"),
    "batch": Workload(1000, 200, 8, 8),
    "long": Workload(1, 100_000, 4, 3),
}
WIDE = {
    "speaker, float64": Workload(96, 400, 64, 26, kind="temporal-gmm", dtype=np.float64),
    "batch, float64": Workload(1000, 200, 8, 8, dtype=np.float64),
    "ragged, 11 states": Workload(500, 120, 11, 13, ragged=True),
    "left-right, 10 states": Workload(500, 100, 10, 13, edges="left-right"),
    "left-right, 5 x 4 coupled": Workload(500, 50, 5, 26, 4, "coupled", edges="left-right"),
    "sparse, 300 states": Workload(32, 40, 300, 5, edges="sparse"),
    "discrete, 6 states, 50 symbols": Workload(500, 200, 6, 1, 50, "discrete"),
    "shared codebook, 5 x 33": Workload(50, 200, 5, 13, 33, "shared"),
    "full covariance, 7 states, d 21": Workload(200, 200, 7, 21, covariance="full"),
    "2 states, d 1": Workload(1000, 200, 2, 1),
    "3 states, d 200": Workload(200, 100, 3, 200),
    "1,000 states": Workload(16, 10, 1000, 10),
    "one sequence of 50 frames": Workload(1, 50, 8, 8),
}
