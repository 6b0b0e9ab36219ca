"""Everything else that users call, in the form that `ldm_cases.py` describes.

A run returns None in place of a result where libraries cannot agree: samples, and fits from different starts.
"""

import copy
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from hmm_cases import Workload, build, chain, frames_in, hmmlearn_model, our_runs, pomegranate_model
from pomegranate import distributions as dist
from pomegranate.distributions._distribution import Distribution
from pomegranate.hmm import DenseHMM
from sklearn.mixture import GaussianMixture

import thmm_ext as te
from thmm_ext.inference.validation import as_batch

ITERATIONS = 10


def unchecked(function, frames):
    def run():
        function()
        return None, frames

    return run


def drawn(workload):
    model, flat = build(workload, np.random.default_rng(0))
    return (
        model,
        flat,
        model.sample(workload.count, workload.length, random_state=0).numpy().astype(np.float32),
    )


def whole_fit():
    from hmmlearn.hmm import GaussianHMM

    X = drawn(Workload(200, 200, 8, 8))[2]
    fits = {
        "thmm_ext": lambda: te.TemporalHMM.gaussian(8, max_iter=ITERATIONS, tol=None).fit(X),
        "hmmlearn": lambda: GaussianHMM(8, n_iter=ITERATIONS, tol=-np.inf, implementation="scaling").fit(
            np.concatenate(X), [X.shape[1]] * len(X)
        ),
        "pomegranate": lambda: DenseHMM(
            [dist.Normal(covariance_type="diag") for _ in range(8)],
            max_iter=ITERATIONS,
            tol=0,
            random_state=0,
        ).fit(torch.tensor(X)),
    }
    return {name: {"fit": unchecked(fit, frames_in(X))} for name, fit in fits.items()}


def sampling():
    import jax
    from dynamax.hidden_markov_model import DiagonalGaussianHMM

    workload = Workload(500, 200, 8, 8)
    model, flat, X = drawn(workload)
    stock, peer = pomegranate_model(workload, flat), DiagonalGaussianHMM(8, 8)
    stock.sample_length, stock.ends = 200, None
    params, keys = peer.initialize(jax.random.key(0))[0], jax.random.split(jax.random.key(0), 500)
    batched = jax.jit(jax.vmap(lambda key: peer.sample(params, key, 200)))
    return {
        "thmm_ext": {"sample": unchecked(lambda: model.sample(500, 200), frames_in(X))},
        "hmmlearn": {"sample": unchecked(lambda: hmmlearn_model(workload, flat).sample(1000), 1000)},
        "pomegranate": {"sample": unchecked(lambda: stock.sample(2), 400)},
        "dynamax": {"sample": unchecked(lambda: jax.block_until_ready(batched(keys)), frames_in(X))},
    }


class Laplace(Distribution):
    """An emission as a user would write it."""

    def __init__(self, centres):
        super().__init__(inertia=0.0, frozen=False, check_data=False)
        self.centres, self.d, self._initialized = torch.nn.Parameter(centres, False), len(centres), True
        self.register_buffer("sums", torch.zeros(self.d))

    def _reset_cache(self):
        pass

    def log_probability(self, X):
        return -((X - self.centres).abs() + np.log(2)).sum(dim=1)

    def summarize(self, X, sample_weight):
        self.sums += sample_weight.reshape(-1) @ (X - self.centres).abs()


EMISSIONS = {
    "Poisson": lambda values: dist.Poisson(values, check_data=False),
    "Gamma": lambda values: dist.Gamma(values, values.flip(0), check_data=False),
    "StudentT": lambda values: dist.StudentT(4, values, values.flip(0), check_data=False),
    "a user's emission": Laplace,
}


def without_a_kernel(emission, count, length):
    rng = np.random.default_rng(0)
    states = [EMISSIONS[emission](torch.tensor(rng.uniform(1, 6, 8), dtype=torch.float32)) for _ in range(8)]
    (starts, edges), X = chain(rng, 8), 1 + rng.poisson(3, (count, length, 8)).astype(np.float32)
    stock = DenseHMM(copy.deepcopy(states), edges, starts, np.ones(8), check_data=False).float()
    part, ours = torch.tensor(X[:, :5000]), our_runs(te.TemporalHMM(states, edges, starts), X)
    return {
        "thmm_ext": {task: ours[task] for task in ("score", "e_step", "reference")},
        "pomegranate": {
            "score": lambda: (stock.log_probability(part).sum().item(), frames_in(part)),
            "e_step": lambda: (stock.summarize(part).sum().item(), frames_in(part)),
        },
    }


def autoregressive():
    """dynamax takes the first frames' past to be zero, so the likelihoods differ there."""
    import jax
    from dynamax.hidden_markov_model import LinearAutoregressiveHMM

    X = drawn(Workload(200, 200, 6, 7))[2]
    model = te.TemporalHMM.gaussian(6, order=2, covariance_type="full", max_iter=2, random_state=0).fit(X)
    peer = LinearAutoregressiveHMM(6, 7, num_lags=2)
    params, data = peer.initialize(jax.random.key(0))[0], jax.numpy.asarray(X)
    pasts, ours = jax.vmap(peer.compute_inputs)(data), our_runs(model, X)

    def run(method):
        batched = jax.jit(jax.vmap(method, (None, 0, 0)))
        return unchecked(lambda: jax.block_until_ready(batched(params, data, pasts)), frames_in(X))

    return {
        "thmm_ext": {task: ours[task] for task in ("score", "e_step")},
        "dynamax": {"score": run(peer.marginal_log_prob), "e_step": run(peer.e_step)},
    }


def missing_values():
    workload = Workload(500, 200, 8, 8)
    model, flat, X = drawn(workload)
    seen, stock = np.random.default_rng(0).random(X.shape) > 0.1, pomegranate_model(workload, flat)
    masked, ours = (
        torch.masked.MaskedTensor(torch.tensor(X), torch.tensor(seen)),
        our_runs(model, np.where(seen, X, np.nan)),
    )
    return {
        "thmm_ext": {"score": ours["score"]},
        "pomegranate": {"score": lambda: (stock.log_probability(masked).sum().item(), frames_in(X))},
    }


def streamed_frame():
    workload = Workload(1, 1, 8, 8)
    model, flat, X = drawn(workload)
    stream, peer = model.stream(), hmmlearn_model(workload, flat)
    return {
        "thmm_ext": {"update": unchecked(lambda: stream.update(X[0]), 1)},
        "hmmlearn": {"update": unchecked(lambda: peer.score(X[0]), 1)},  # it cannot go on from a state
    }


def speakers():
    """20 classes of 64 Gaussians: our temporal GMM against scikit-learn's plain one."""
    X, y = drawn(Workload(200, 300, 64, 26))[2], np.arange(200) % 20
    ours = te.SequenceClassifier(te.TemporalGMM.gaussian(64, max_iter=ITERATIONS, tol=None), calibration=None)
    mixtures = [GaussianMixture(64, covariance_type="diag", max_iter=ITERATIONS, tol=0) for _ in range(20)]
    frames, path = X.reshape(-1, 26), Path(tempfile.mkdtemp(), "model")
    ours.fit(X, y)
    stock = [
        te.to_pomegranate(te.TemporalGMM.gaussian(64, temporal=False, max_iter=1).fit(X[:10]))
        for _ in range(20)
    ]
    runs = {
        "thmm_ext": {
            "fit": lambda: ours.fit(X, y),
            "predict": lambda: ours.predict(X),
            "save and load": lambda: (te.save(ours, path), te.load(path)),
        },
        "scikit-learn": {
            "fit": lambda: [mixture.fit(np.concatenate(X[y == k])) for k, mixture in enumerate(mixtures)],
            "predict": lambda: [mixture.score_samples(frames) for mixture in mixtures],
        },
        "pomegranate": {
            "save and load": lambda: (torch.save(stock, path), torch.load(path, weights_only=False))
        },
    }
    return {
        name: {task: unchecked(run, len(frames)) for task, run in own.items()} for name, own in runs.items()
    }


def phones():
    """Ragged segments against 30 labels, each a left-right GMM-HMM of 3 x 20 Gaussians."""
    rng = np.random.default_rng(0)
    frames = drawn(Workload(1, 30_000, 30, 39))[2][0]
    segments = [part for part in np.split(frames, np.cumsum(rng.integers(3, 18, 3000))) if len(part) >= 3]
    utterances, labels = (
        [segments[i::20] for i in range(20)],
        [list(np.arange(len(segments))[i::20] // 20 % 30) for i in range(20)],
    )
    hmm = te.TemporalHMM.gaussian(3, 20, "left-right", temporal=False, max_iter=1)
    ours = te.SegmentClassifier(hmm, recognition=False).fit(utterances, labels)
    stock = te.to_pomegranate(hmm.fit(segments)).float()
    for part in stock.modules():
        part.check_data = torch.tensor(False)
    batch = as_batch(segments)
    equal = [torch.tensor(np.array([s for s in segments if len(s) == n])) for n in np.unique(batch.lengths)]
    return {
        "thmm_ext": {"score all": unchecked(lambda: ours.acoustic_scores(utterances), len(batch.frames))},
        "pomegranate": {
            "score all": unchecked(
                lambda: [stock.log_probability(part) for part in equal * 30], len(batch.frames)
            )
        },
    }


def features():
    import kaldi_native_fbank as knf

    samples, front_end = (
        np.random.default_rng(0).normal(0, 0.1, 16000 * 60).astype(np.float32),
        te.speech.FrontEnd(silence="keep"),  # the peer detects no voice either
    )

    def kaldi():
        options = knf.MfccOptions()
        options.frame_opts.dither = 0
        computer = knf.OnlineMfcc(options)
        computer.accept_waveform(16000, samples)
        return np.array([computer.get_frame(i) for i in range(computer.num_frames_ready)])

    return {
        "thmm_ext": {"MFCC": unchecked(lambda: front_end(samples), 6000)},
        "kaldi-native-fbank": {"MFCC": unchecked(kaldi, 6000)},
    }


CASES = {
    f"8 states, start and {ITERATIONS} iterations": whole_fit,
    "8 states, d 8": sampling,
    "autoregressive, 6 states, order 2, d 7": autoregressive,
    "8 states, 10% missing": missing_values,
    "one streamed frame": streamed_frame,
    **{f"{name}, 1,000 x 200": partial(without_a_kernel, name, 1000, 200) for name in EMISSIONS},
    **{f"{name}, 1 x 100,000": partial(without_a_kernel, name, 1, 100_000) for name in EMISSIONS},
    "SequenceClassifier, 20 x 64 Gaussians": speakers,
    "SegmentClassifier, 30 x 60 Gaussians": phones,
    "a minute of audio": features,
}
