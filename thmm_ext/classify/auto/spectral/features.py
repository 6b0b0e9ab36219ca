"""Frame features for speaker recognition, which also suit other textures of sound."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage, sparse

from thmm_ext._cepstra import N_BANDS, to_power
from thmm_ext.classify.features import cut
from thmm_ext.decode.segments import split
from thmm_ext.inference.batch import Batch, FloatArray, IndexArray

STEP = 3  # frames that are averaged into one: long windows make neighbours nearly alike
GROUP = 8  # narrow bands in a wide one
N_FEATURES = N_BANDS + 2 * (N_BANDS // GROUP) + 1
CORE = slice(32, 88)  # the bands that any line passes
LEVEL_STEPS = 51  # over which the level is measured
ROOT = 0.1  # root compression: a log would magnify the valleys that noise fills
LONGEST_PIECE = 300  # frames that are augmented alike
_CENTRES = np.arange(GROUP / 2, N_BANDS, GROUP)
_WIDE = sparse.csr_array(
    np.maximum(1 - np.abs(np.arange(N_BANDS) - _CENTRES[:, None]) / GROUP, 0) / GROUP, dtype=np.float32
)


def smoothed(cepstra: FloatArray) -> FloatArray:
    """The mel power, averaged over each `STEP` frames in a row."""
    power = to_power(cepstra.astype(np.float32, copy=False))
    if len(power) < STEP:
        return power.mean(axis=0, keepdims=True)
    return np.mean([power[lag : len(power) - STEP + 1 + lag] for lag in range(STEP)], axis=0)


class Pieces(NamedTuple):
    """What is augmented: equal pieces of each sequence, as mel power at every `STEP`th frame."""

    spectra: list[FloatArray]
    labels: IndexArray

    @classmethod
    def of(cls, batch: Batch, labels: IndexArray) -> Self:
        parts, owners = cut(batch, -(-batch.lengths // LONGEST_PIECE))
        cepstra = split(parts.frames, parts.offsets)
        return cls([smoothed(own)[::STEP].copy() for own in cepstra], labels[owners])


def _gain_normalized(power: FloatArray, stride: int = 1) -> tuple[FloatArray, FloatArray]:
    """The power over the level of the core bands nearby, which leaves no trace of the gain, and the log level."""
    level = ndimage.uniform_filter1d(power[:, CORE].mean(axis=1, dtype=np.float64), LEVEL_STEPS * stride)
    level = np.maximum(level, 1e-9).astype(np.float32)[:, None]
    return np.clip(power / level, 1e-9, 1e9), np.log(level)


@dataclass
class SpeakerFeatures:
    """Narrow bands, which show the harmonics; wide bands, which do not, and their deltas; and last the level."""

    typical: FloatArray  # (bands,): the geometric mean in training
    deviation: float  # of the logs
    level: float

    @classmethod
    def fit(cls, pieces: Pieces) -> Self:
        some = map(_gain_normalized, pieces.spectra[:: 1 + len(pieces.spectra) // 300])
        power, levels = map(np.concatenate, zip(*some, strict=True))
        logs = np.log(power)
        return cls(np.exp(logs.mean(axis=0)), max(float(logs.std()), 1.0), float(levels.mean()))

    def __call__(self, power: FloatArray, stride: int = 1) -> FloatArray:
        """`stride` rows of `power` make `STEP` frames."""
        power, level = _gain_normalized(power, stride)
        power /= self.typical
        narrow = (np.exp(ROOT * np.log(power)) - 1) / (ROOT * self.deviation)
        wide = np.log(_WIDE @ power.T).T * (2 / self.deviation) - 1
        edged = np.concatenate([wide[:1]] * stride + [wide] + [wide[-1:]] * stride)
        deltas = (edged[2 * stride :] - edged[: -2 * stride]) / 2
        return np.hstack([narrow, wide, deltas, (level - self.level).clip(-8, 8)])
