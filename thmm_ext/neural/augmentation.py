"""Training examples for a network: random crops, augmented in feature space."""

from dataclasses import dataclass

import numpy as np

from thmm_ext.inference.batch import Batch, Float64Array, FloatArray, IndexArray, offsets_of, spans
from thmm_ext.neural.minibatch import Minibatch, pack
from thmm_ext.neural.threads import matmul

MAX_MIXED_FEATURES = 128  # past which a random matrix for each crop would cost more than the network


@dataclass(frozen=True)
class FeatureAugmentation:
    """Random changes to each training example. Sizes are in within-class standard deviations."""

    shift: float = 0  # an offset like those between sequences of one class, times this
    offset: float = 0  # a white offset
    linear: float = 0  # the size of a random mixing of the features
    noise: float = 0  # white noise, drawn for each frame
    stretch: float = 0  # the log of the largest change of tempo
    pad: float = 0  # half the time, each end grows by up to this share, from its three outermost frames
    blend: float = 0  # mixup: the largest weight of another sequence, whatever its class
    contrast: float = 0  # the log of the largest scaling about the example's mean
    mask: float = 0  # time masking: the largest share of the frames that is set to 0
    level: float = 0  # half the time, the first feature moves by up to this much, in its own units


@dataclass
class CropSampler:
    """Draws augmented crops of standardised utterances."""

    batch: Batch
    owners: IndexArray  # (frames,): each frame's segment, or -1
    targets: IndexArray  # (frames,): label * n_states + state, or -1
    n_states: int
    weights: Float64Array  # (utterances,): how often each is drawn
    augmentation: FeatureAugmentation
    level_scale: float  # the deviation of feature 0 before it was standardised

    def __post_init__(self) -> None:
        self.cumulative = np.cumsum(self.weights / self.weights.sum())
        self.within, self.between = _variation(self.batch, self.targets // self.n_states)

    def draw(self, size: int, longest: int, gap: int, rng: np.random.Generator) -> Minibatch:
        """Crops of at most `longest` frames that fill `size` rows."""
        batch, how = self.batch, self.augmentation
        chosen = np.searchsorted(self.cumulative[:-1], rng.random(size // (1 + gap)), side="right")
        whole = batch.offsets[chosen + 1] - batch.offsets[chosen]
        tempo = np.exp(rng.uniform(-how.stretch, how.stretch, len(whole)))
        body = np.ceil(whole / tempo).astype(int)
        padding = rng.uniform(0, how.pad, (2, len(body))) * body * (rng.random(len(body)) < 0.5)
        head, tail = padding.astype(int)
        total = head + body + tail
        lengths = np.minimum(total, longest)
        # Crops pile up at both ends, or the frames there would hardly be seen.
        starts = (rng.integers(total) - longest // 2).clip(0, total - lengths) - head
        lengths = np.minimum(lengths, size - offsets_of(lengths + gap)[:-1])
        lengths = lengths[lengths > 0]
        crop, place = np.repeat(np.arange(len(lengths)), lengths), spans(starts[: len(lengths)], lengths)
        last, edge = whole[crop] - 1, rng.integers(3, size=len(crop))
        stretched = (place * tempo[crop]).astype(int)
        times = np.select([place < 0, place >= body[crop]], [edge, last - edge], stretched)
        rows = batch.offsets[chosen[crop]] + times.clip(0, last)
        frames = self._augmented(batch.frames[rows], lengths, rng)
        return pack(frames, lengths, self.owners[rows], self.targets[rows], gap)

    def _augmented(self, x: FloatArray, lengths: IndexArray, rng: np.random.Generator) -> FloatArray:
        how, n, width, offsets = self.augmentation, len(lengths), x.shape[1], offsets_of(lengths)
        crop = np.repeat(np.arange(n), lengths)
        progress = spans(0 * lengths, lengths) / lengths[crop]

        def normal(*shape: int) -> FloatArray:
            return rng.standard_normal(shape, np.float32)

        if how.blend:
            other = rng.integers(len(self.batch), size=n)[crop]
            first, stop = self.batch.offsets[other], self.batch.offsets[other + 1]
            toward = self.batch.frames[first + (progress * (stop - first)).astype(int)]
            x += rng.uniform(0, how.blend, (n, 1))[crop] * (toward - x)
        if how.contrast:
            means = np.add.reduceat(x, offsets[:-1]) / lengths[:, None]
            x += np.expm1(rng.uniform(-how.contrast, how.contrast, (n, 1)))[crop] * (x - means[crop])
        if how.linear and width <= MAX_MIXED_FEATURES:
            for start, stop, mixing in zip(offsets, offsets[1:], normal(n, width, width), strict=False):
                x[start:stop] += matmul(x[start:stop], mixing) * (how.linear / width**0.5 * self.within)
        if how.shift or how.offset:
            shifts = how.shift * matmul(normal(n, len(self.between)), self.between)
            x += (shifts + how.offset * self.within * normal(n, width))[crop]
        if how.noise:
            x += how.noise * self.within * normal(*x.shape)
        if how.level:
            gains = rng.uniform(-how.level, how.level, n) / self.level_scale * (rng.random(n) < 0.5)
            x[:, 0] += gains[crop]
        if how.mask:
            share = rng.uniform(0, how.mask, n) * (lengths * how.mask >= 1)
            into = progress - rng.uniform(0, 1 - share)[crop]
            x[(into >= 0) & (into < share[crop])] = 0
        return x


def _variation(batch: Batch, labels: IndexArray) -> tuple[FloatArray, FloatArray]:
    """Each feature's deviation within a class, and a square root of the covariance of sequences' offsets."""
    classes = np.unique(labels, return_inverse=True)[1]
    counts, within, offsets = np.bincount(classes), [], []
    for column in batch.frames.T:
        residuals = column - (np.bincount(classes, column) / counts)[classes]
        within.append(residuals.std())
        offsets.append(np.add.reduceat(residuals, batch.offsets[:-1]) / batch.lengths)
    between = np.linalg.qr(np.transpose(offsets) / np.sqrt(len(batch)), mode="r")
    return np.array(within, np.float32), np.array(between, np.float32)
