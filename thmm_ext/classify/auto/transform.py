"""The feature transforms of the default's general models."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from thmm_ext.classify.features import SAMPLE, Standardizer, interpolated, resampled
from thmm_ext.inference.batch import Batch, FloatArray
from thmm_ext.neural.threads import matmul

N_CEPSTRA = 13  # that describe what is said; later ones tell more of who says it
MAX_FEATURES = 32  # past which a full covariance is estimated on principal components
TYPICAL_LENGTH = 100  # frames, past which sequences are downsampled


@dataclass
class Transform:
    """The steps that are switched on, in this order."""

    relative: bool = False  # measure the first feature, a log energy, from the sequence's greatest
    standardizer: Standardizer | None = None
    projection: FloatArray | None = None  # (features, fewer); missing values are interpolated first
    step: int = 1  # average so many frames into one
    min_length: int = 1  # stretch a sequence to this many frames
    deltas: bool = False
    final: Standardizer | None = None

    @classmethod
    def standardized(cls, batch: Batch, relative: bool = False) -> Self:
        return cls(relative, Standardizer.fit(cls(relative)(batch)))

    @classmethod
    def reduced(cls, batch: Batch, cepstra: bool, n_cepstra: int = N_CEPSTRA) -> Self:
        """Standardised, and cut to the first cepstra or principal components."""
        transform, width = cls.standardized(batch, cepstra), batch.n_features
        if cepstra or width <= MAX_FEATURES:
            transform.projection = np.eye(width, dtype=np.float32)[:, : n_cepstra if cepstra else None]
        else:
            frames = interpolated(transform(batch)).frames[:: 1 + len(batch.frames) // SAMPLE]
            transform.projection = np.linalg.eigh(frames.T @ frames)[1][:, -MAX_FEATURES:].copy()
        return transform

    def with_deltas(self, batch: Batch, min_length: int = 1) -> Self:
        """With deltas, at a frame rate that makes a typical sequence short."""
        step = int(np.ceil(np.median(batch.lengths) / TYPICAL_LENGTH))
        transform = replace(self, step=step, min_length=min_length, deltas=True)
        final = Standardizer.fit(transform(batch))
        # A direction in which little data happens not to vary must not be magnified.
        halves = final.deviation.reshape(2, -1)
        floors = 0.5 * np.sqrt(np.square(halves).mean(axis=1, keepdims=True))
        final.deviation = np.maximum(halves, floors).ravel()
        return replace(transform, final=final)

    def __call__(self, batch: Batch) -> Batch:
        if self.relative:
            loudest = np.fmax.reduceat(batch.frames[:, 0], batch.offsets[:-1])
            batch = replace(batch, frames=batch.frames.copy())
            batch.frames[:, 0] -= loudest.repeat(batch.lengths)
        if self.standardizer is not None:
            batch = self.standardizer(batch)
        if self.projection is not None:
            batch = interpolated(batch)
            batch = replace(batch, frames=matmul(batch.frames, self.projection))
        batch = resampled(batch, self.min_length, self.step)
        if self.deltas:
            batch = replace(batch, frames=np.hstack([batch.frames, _deltas(batch)]))
        return batch if self.final is None else self.final(batch)


def _deltas(batch: Batch) -> FloatArray:
    """The slope of a line through the five frames around each."""
    first, stop = (edge.repeat(batch.lengths) for edge in (batch.offsets[:-1], batch.offsets[1:]))
    x, rows, slopes = batch.frames, np.arange(len(batch.frames)), np.zeros_like(batch.frames)
    for lag in (1, 2):
        slopes += lag / 10 * (x[np.minimum(rows + lag, stop - 1)] - x[np.maximum(rows - lag, first)])
    return slopes
