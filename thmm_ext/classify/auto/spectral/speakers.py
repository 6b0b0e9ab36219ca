"""The default's models of speakers and other textures: a GMM-UBM, and a network of single frames."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Self

import numpy as np
import torch

from thmm_ext._progress import progress
from thmm_ext.classify.auto.member import TrainingSet
from thmm_ext.classify.auto.spectral.augmentation import Augmentation
from thmm_ext.classify.auto.spectral.features import N_FEATURES, STEP, Pieces, SpeakerFeatures, smoothed
from thmm_ext.classify.auto.spectral.passband import Passband, PassbandDetector
from thmm_ext.classify.auto.spectral.ubm import AdaptedUBM
from thmm_ext.classify.features import cut
from thmm_ext.decode.segments import blocks
from thmm_ext.inference.batch import Batch, Float64Array, FloatArray, IndexArray, offsets_of
from thmm_ext.inference.threads import parallel_map
from thmm_ext.neural.augmentation import FeatureAugmentation
from thmm_ext.neural.minibatch import Minibatch, pack
from thmm_ext.neural.network import TDNN, Design
from thmm_ext.neural.threads import one_thread

FOR_MIXTURE = Augmentation(reverberation=0.25, microphone=0.2, noise=0.75)
FOR_NETWORK = Augmentation(reverberation=0.2, microphone=0.2, noise=0.65)
COPIES = 6  # the first of which is clean
MAX_ROWS = 1_100_000  # of all copies together, which bounds the mixture's memory
MAX_GAUSSIANS = 40_000  # of all classes together
LIMITED = 0.3  # the share of the network's examples that have a narrower passband
DESIGN = Design(256, (0, 0), 1, "frames", 1, 2048, 12, 1.0e12, FeatureAugmentation(), taps=1)
GAIN = 7.0  # in nats of power: 30 dB
FOLD_EFFORT = 0.15
POOL_ROWS = 150_000  # from which batches are drawn: frames of a few pieces in a row would be overfitted
REUSE = 3  # times that an augmented frame is drawn, on average
BLOCK = 32_768  # frames scored at once


@dataclass
class SpeakerFrontEnd:
    """A recording's speaker features, and the passband in which they can be trusted."""

    features: SpeakerFeatures
    passband: PassbandDetector

    @classmethod
    def fit(cls, data: TrainingSet) -> Self:
        pieces, rng = data.cached(_pieces), np.random.default_rng(data.seed)
        features = SpeakerFeatures.fit(pieces)
        return cls(features, PassbandDetector.fit(pieces, features, FOR_NETWORK, rng))

    def map(
        self, score: Callable[[FloatArray, IndexArray, Passband], Float64Array], batch: Batch
    ) -> Float64Array:
        """`score(frames, lengths, passband)` of the sequences that share a passband, put back in order."""
        batch, owners = cut(whole := batch, -(-batch.lengths // BLOCK))

        def one(sequences: IndexArray) -> Float64Array:
            # Every frame is scored, which makes the result all but independent of where a voice begins.
            cepstra = (batch.frames[batch.offsets[i] : batch.offsets[i + 1]] for i in sequences)
            seen = [self.features(smoothed(own), STEP) for own in cepstra]
            groups: dict[Passband, list[int]] = {}
            for number, frames in enumerate(seen):
                groups.setdefault(self.passband(frames), []).append(number)
            scores = [
                score(np.concatenate([seen[i] for i in own]), np.array([len(seen[i]) for i in own]), band)
                for band, own in groups.items()
            ]
            return np.concatenate(scores)[np.argsort(np.concatenate(list(groups.values())))]

        scores = np.concatenate(parallel_map(one, blocks(batch, BLOCK)))
        shares = (batch.lengths / whole.lengths[owners])[:, None]
        return np.add.reduceat(shares * scores, np.flatnonzero(np.diff(owners, prepend=-1)))


@dataclass
class SpeakerUBM:
    front_end: SpeakerFrontEnd
    mixture: AdaptedUBM
    seed: int
    generative = True

    @classmethod
    def fit(cls, data: TrainingSet) -> Self:
        front_end = data.cached(SpeakerFrontEnd.fit, unsupervised=True)
        frames, labels, copies = _copies(data.cached(_pieces), front_end.features, data.seed)
        size = int(np.clip(min(len(data.batch.frames) / 600, MAX_GAUSSIANS / (labels.max() + 1)), 4, 256))
        rng = np.random.default_rng(data.seed)
        return cls(front_end, AdaptedUBM.fit(frames, labels, copies, size, rng), data.seed)

    def scores(self, batch: Batch) -> Float64Array:
        return self.front_end.map(lambda frames, *rest: self.mixture.ratios(frames[:, :-1], *rest), batch)

    def enrolled(self, batch: Batch, labels: IndexArray) -> Self:
        copies = _copies(Pieces.of(batch, labels), self.front_end.features, self.seed)
        return replace(self, mixture=self.mixture.with_classes(*copies))


def _pieces(data: TrainingSet) -> Pieces:
    return Pieces.of(data.batch, data.labels)


def _copies(pieces: Pieces, features: SpeakerFeatures, seed: int) -> tuple[FloatArray, IndexArray, int]:
    """The features of clean and augmented copies, their labels, and how many copies there are."""
    lengths = np.array([len(power) for power in pieces.spectra])
    copies = int(np.clip(MAX_ROWS // lengths.sum(), 2, COPIES))
    frames, labels = np.empty((copies * lengths.sum(), N_FEATURES - 1), np.float32), []
    rng, made = np.random.default_rng(seed), 0
    for power, label in zip(progress(pieces.spectra, "copies"), pieces.labels, strict=True):
        for copy in range(copies):
            own = features(FOR_MIXTURE(power, rng, STEP) if copy else power)
            frames[made : made + len(own)], made = own[:, :-1], made + len(own)
            labels.append(np.full(len(own), label))
    return frames[:made], np.concatenate(labels), copies


@dataclass
class SpeakerNetwork:
    front_end: SpeakerFrontEnd
    network: TDNN
    log_priors: FloatArray
    generative = False

    @classmethod
    def fit(cls, data: TrainingSet) -> Self:
        front_end = data.cached(SpeakerFrontEnd.fit, unsupervised=True)
        n_frames, rng = len(data.batch.frames), np.random.default_rng(data.seed)
        network = TDNN(DESIGN.sized(n_frames), N_FEATURES, int(data.labels.max()) + 1, rng)
        # Rare classes are oversampled.
        shares = np.sqrt(sizes := np.bincount(data.labels, data.batch.lengths))
        batches = partial(_batches, data.cached(_pieces), front_end.features, shares / sizes)
        network.fit(batches, n_frames, FOLD_EFFORT if data.in_fold else 1, rng)
        return cls(front_end, network, np.log(shares / shares.sum()))

    def scores(self, batch: Batch) -> Float64Array:
        def score(frames: FloatArray, lengths: IndexArray, band: Passband) -> Float64Array:
            with one_thread(), torch.no_grad():
                packed = _packed(frames * band.mask(), np.zeros(len(frames), np.int64))
                means = np.add.reduceat(self.network(packed)[packed.rows].numpy(), offsets_of(lengths)[:-1])
                means /= lengths[:, None]
                return self.network.frame_head(torch.from_numpy(means)).numpy() - self.log_priors

        return self.front_end.map(score, batch)


def _batches(
    pieces: Pieces,
    features: SpeakerFeatures,
    class_weights: Float64Array,
    size: int,
    rng: np.random.Generator,
) -> Iterator[Minibatch]:
    """Random rows of a pool of augmented frames, whose oldest are replaced all the time."""
    cumulative = np.cumsum(class_weights[pieces.labels])
    n_rows = min(POOL_ROWS, COPIES * sum(map(len, pieces.spectra)) + size)
    frames, targets, made = np.empty((n_rows, N_FEATURES), np.float32), np.empty(n_rows, np.int64), 0
    for wanted in count(n_rows, size // REUSE):
        while made < wanted:
            piece = np.searchsorted(cumulative, rng.random() * cumulative[-1])
            new = _augmented(pieces.spectra[piece], features, rng)
            rows, made = np.arange(made, made + len(new)) % n_rows, made + len(new)
            frames[rows], targets[rows] = new, pieces.labels[piece]
        rows = rng.integers(n_rows, size=size - 1)
        yield _packed(frames[rows], targets[rows])


def _augmented(power: FloatArray, features: SpeakerFeatures, rng: np.random.Generator) -> FloatArray:
    band = Passband.random(rng) if rng.random() < LIMITED else Passband()
    if band == Passband() or rng.random() < 0.4:
        power = FOR_NETWORK(power, rng, STEP)
    if band != Passband():
        power = band.imposed(power, rng)
    if rng.random() < 0.5:  # a voice's level tells much, but the same voice may come louder or softer
        power = power * np.float32(np.exp(rng.uniform(-GAIN, GAIN)))
    return features(power) * band.mask()


def _packed(frames: FloatArray, targets: IndexArray) -> Minibatch:
    """As one sequence: no layer of this network looks at a neighbour."""
    return pack(frames, np.array([len(frames)]), np.zeros_like(targets), targets, 0)
