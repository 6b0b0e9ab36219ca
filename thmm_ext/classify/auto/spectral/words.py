"""The default's models of words and other sounds with a fixed order, on root cepstra of the spectral envelope."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
from scipy import fft, sparse

from thmm_ext._cepstra import N_BANDS, to_power
from thmm_ext.classify.auto.general import Classifiers, shape_network
from thmm_ext.classify.auto.member import TrainingSet
from thmm_ext.classify.auto.spectral.augmentation import Augmentation
from thmm_ext.decode.segments import split
from thmm_ext.inference.batch import Batch, Float64Array, FloatArray, IndexArray, offsets_of
from thmm_ext.inference.threads import parallel_map
from thmm_ext.neural.augmentation import FeatureAugmentation
from thmm_ext.neural.network import DESIGNS

AUGMENTATION = Augmentation(reverberation=0.45, microphone=0.5, band_limit=0.3, noise=0.7, snr=(3, 24))
HMM_COPIES, NETWORK_COPIES = 3, 14
FRAMES_PER_COPY = 100_000  # a larger corpus gets fewer copies
WIDE_BANDS, LOWEST = 26, 6  # the narrow bands below that hold more hum than speech
CEPSTRA = 20  # all of which the network sees
WARP = 0.1  # vocal tract length perturbation: the most by which formants move
ROOT = 0.25  # root compression: a log would magnify the weak bands that noise fills
FLATTENING = 0.5  # how much of the recording's mean spectrum is taken to be the microphone's
MILD = FeatureAugmentation(0.6, 0.12, 0.12, 0, 0.12, 0.2, 0.16, 0.16, 0.08)
DESIGN = replace(DESIGNS["shape"], epochs=5, augmentation=MILD)


@dataclass
class WordMember:
    """One of the general models, on root cepstra."""

    member: Classifiers
    seed: int

    @classmethod
    def fit(
        cls, build: Callable[[TrainingSet], Classifiers], data: TrainingSet, copies: int = HMM_COPIES
    ) -> Self:
        batch, labels = _copies(data.batch, data.labels, copies, data.seed)
        return cls(build(replace(data, batch=batch, labels=labels)), data.seed)

    @classmethod
    def fit_network(cls, data: TrainingSet) -> Self:
        return cls.fit(lambda copied: shape_network(copied, DESIGN, CEPSTRA), data, NETWORK_COPIES)

    @property
    def generative(self) -> bool:
        return self.member.generative

    def scores(self, batch: Batch) -> Float64Array:
        return self.member.scores(_copies(batch, np.arange(len(batch)), 0, 0)[0])

    def enrolled(self, batch: Batch, labels: IndexArray) -> Self:
        return replace(self, member=self.member.enrolled(*_copies(batch, labels, HMM_COPIES, self.seed)))


def _copies(batch: Batch, labels: IndexArray, copies: int, seed: int) -> tuple[Batch, IndexArray]:
    """The root cepstra of each sequence and then of its augmented copies, and their labels."""
    copies = min(copies, copies * FRAMES_PER_COPY // len(batch.frames))
    sequences = split(batch.frames, batch.offsets)

    def features(numbers: IndexArray) -> list[FloatArray]:
        rng, found = np.random.default_rng([seed, *numbers[:1]]), []
        for number in numbers:
            power = to_power(sequences[number].astype(np.float32))
            found.append(_root_cepstra(power, 0))
            for _ in range(copies):
                found.append(_root_cepstra(AUGMENTATION(power, rng), int(rng.integers(-10, 11))))
        return found

    parts = [x for own in parallel_map(features, np.array_split(np.arange(len(batch)), 8)) for x in own]
    frames, offsets = np.concatenate(parts), offsets_of([len(x) for x in parts])
    return Batch(frames, offsets, largest=float(np.abs(frames).max())), labels.repeat(1 + copies)


def _root_cepstra(power: FloatArray, warp: int) -> FloatArray:
    """The log energy and the first root cepstra. `warp` is in tenths of `WARP`."""
    bands = (_wide_bands(warp) @ power.T).T
    bands /= bands.mean(axis=0) ** FLATTENING
    bands /= bands.mean(axis=1).max()
    cepstra = fft.dct(bands**ROOT, norm="ortho")[:, :CEPSTRA]
    cepstra[:, 0] = np.log(bands.mean(axis=1) + 1e-4)
    return cepstra


@lru_cache
def _wide_bands(warp: int) -> sparse.csr_array:
    """Triangles over the narrow bands, which rise with frequency as pre-emphasis would."""
    centres, width = np.linspace(LOWEST, N_BANDS, WIDE_BANDS + 2, retstep=True)
    centres = centres[1:-1] + WARP * warp / 10 * np.minimum(centres[1:-1], 40)
    triangles = np.maximum(1 - np.abs(np.arange(N_BANDS) - centres.clip(max=N_BANDS - 1)[:, None]) / width, 0)
    return sparse.csr_array((triangles * np.linspace(1, 4, WIDE_BANDS)[:, None] ** 2).astype(np.float32))
