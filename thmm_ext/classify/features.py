"""Transformations of packed sequences: standardising, interpolating, resampling and cutting."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from thmm_ext.emissions.frames import placeholder_moments
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray, offsets_of, spans

SAMPLE = 50_000  # frames from which moments are estimated
CLIP = 1e4  # standard deviations; an outlier must not overflow float32


@dataclass
class Standardizer:
    """Global mean and variance normalisation, to float32."""

    mean: Float64Array
    deviation: Float64Array

    @classmethod
    def fit(cls, batch: Batch) -> Self:
        stride = 1 if batch.gaps else 1 + len(batch.frames) // SAMPLE
        mean, variance = placeholder_moments(batch.frames[::stride])
        return cls(mean, np.sqrt(variance))

    def __call__(self, batch: Batch) -> Batch:
        frames = np.empty(batch.frames.shape, np.float32)
        for start in range(0, len(frames), SAMPLE):
            rows = slice(start, start + SAMPLE)
            frames[rows] = ((batch.frames[rows] - self.mean) / self.deviation).clip(-CLIP, CLIP)
        return replace(batch, frames=frames, largest=CLIP, columns=None)


def interpolated(batch: Batch) -> Batch:
    """With missing values interpolated linearly, and 0 for a feature that a sequence lacks throughout."""
    if not batch.gaps:
        return batch
    frames, rows = batch.frames.copy(), np.arange(len(batch.frames))
    first, stop = (np.repeat(edge, batch.lengths) for edge in (batch.offsets[:-1], batch.offsets[1:]))
    for column in frames.T:
        lost = np.isnan(column)
        before = np.maximum.accumulate(np.where(lost, -1, rows))[lost]
        after = np.minimum.accumulate(np.where(lost, len(rows), rows)[::-1])[::-1][lost]
        left = (before >= first[lost]) / (rows[lost] - before)
        right = (after < stop[lost]) / (after - rows[lost])
        column[lost] = 0
        total = left * column.take(before, mode="clip") + right * column.take(after, mode="clip")
        column[lost] = total / np.maximum(left + right, 1e-300)
    return replace(batch, frames=frames, gaps=False)


def resampled(batch: Batch, min_length: int, step: int = 1) -> Batch:
    """With every `step` frames averaged into one, and frames repeated in a sequence under `min_length`."""
    old, new = batch.lengths, np.maximum(-(-batch.lengths // step), min_length)
    if (old == new).all():
        return batch
    firsts = batch.offsets[:-1].repeat(new) + spans(0 * new, new) * old.repeat(new) // new.repeat(new)
    counts = np.maximum(np.diff(firsts, append=len(batch.frames)), 1).astype(np.float32)
    frames = batch.frames[firsts] if step == 1 else np.add.reduceat(batch.frames, firsts) / counts[:, None]
    return replace(batch, frames=frames, offsets=offsets_of(new))


def cut(batch: Batch, counts: IndexArray) -> tuple[Batch, IndexArray]:
    """Each sequence in so many equal pieces, and the sequence of each piece."""
    owners = np.repeat(np.arange(len(batch)), counts)
    starts = batch.offsets[owners] + batch.lengths[owners] * spans(0 * counts, counts) // counts[owners]
    weights = None if batch.weights is None else batch.weights[owners]
    offsets = np.append(starts, batch.offsets[-1])
    return replace(batch, offsets=offsets, weights=weights, numbers=None, stacked=False), owners
