"""The forms in which the default's models see whole sequences."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from thmm_ext.classify.neural_inputs import SAMPLE, Units, filled, product
from thmm_ext.inference.batch import Batch, FloatArray, offsets_of, spans

ENVELOPE = 13  # cepstra that describe what is said; later ones tell more of who says it
WIDEST = 32  # features, past which a full covariance is estimated on principal components
TYPICAL_LENGTH = 100  # frames, past which a sequence's course is followed in coarser steps


@dataclass
class View:
    """Features in standard units, after the steps that are switched on, in this order."""

    relative: bool = False  # measure the first feature, a log energy, from the sequence's greatest
    units: Units | None = None
    projection: FloatArray | None = None  # (features, fewer); gaps are filled in first
    step: int = 1  # average so many frames into one
    shortest: int = 1  # slow a sequence down to this many frames
    deltas: bool = False
    final: Units | None = None

    @classmethod
    def plain(cls, batch: Batch, relative: bool = False) -> Self:
        """Every feature of every frame."""
        return cls(relative, Units.of(cls(relative)(batch)))

    @classmethod
    def outline(cls, batch: Batch, cepstra: bool, envelope: int = ENVELOPE) -> Self:
        """Few features, and no gaps."""
        view, width = cls.plain(batch, cepstra), batch.n_features
        if cepstra or width <= WIDEST:
            return replace(
                view, projection=np.eye(width, dtype=np.float32)[:, : envelope if cepstra else None]
            )
        frames = filled(view(batch)).frames[:: 1 + len(batch.frames) // SAMPLE]
        return replace(view, projection=np.linalg.eigh(frames.T @ frames)[1][:, -WIDEST:].copy())

    def course(self, batch: Batch, shortest: int = 1) -> Self:
        """This view with deltas, at a pace that makes a typical sequence short."""
        step = int(np.ceil(np.median(batch.lengths) / TYPICAL_LENGTH))
        view = replace(self, step=step, shortest=shortest, deltas=True)
        final = Units.of(view(batch))
        # A direction in which little data happens not to vary must not be magnified.
        halves = final.deviation.reshape(2, -1)
        final.deviation = np.maximum(
            halves, 0.5 * np.sqrt(np.square(halves).mean(axis=1, keepdims=True))
        ).ravel()
        return replace(view, final=final)

    def __call__(self, batch: Batch) -> Batch:
        if self.relative:
            batch = replace(batch, frames=batch.frames.copy())
            batch.frames[:, 0] -= np.fmax.reduceat(batch.frames[:, 0], batch.offsets[:-1]).repeat(
                batch.lengths
            )
        if self.units is not None:
            batch = self.units(batch)
        if self.projection is not None:
            batch = filled(batch)
            batch = replace(batch, frames=product(batch.frames, self.projection))
        if self.step > 1 or self.shortest > 1:
            batch = _paced(batch, self.step, self.shortest)
        if self.deltas:
            batch = replace(batch, frames=np.hstack([batch.frames, _slopes(batch)]))
        return batch if self.final is None else self.final(batch)


def _paced(batch: Batch, step: int, shortest: int) -> Batch:
    lengths = np.maximum(-(-batch.lengths // step), shortest)
    firsts = spans(0 * lengths, lengths) * batch.lengths.repeat(lengths) // lengths.repeat(lengths)
    firsts += batch.offsets[:-1].repeat(lengths)
    counts = np.maximum(np.diff(firsts, append=len(batch.frames)), 1).astype(np.float32)
    return replace(
        batch, frames=np.add.reduceat(batch.frames, firsts) / counts[:, None], offsets=offsets_of(lengths)
    )


def _slopes(batch: Batch) -> FloatArray:
    """The slope of a line through the five frames around each."""
    first, stop = (edge.repeat(batch.lengths) for edge in (batch.offsets[:-1], batch.offsets[1:]))
    rows, slopes = np.arange(len(batch.frames)), np.zeros_like(batch.frames)
    for lag in (1, 2):
        slopes += (
            lag
            / 10
            * (batch.frames[np.minimum(rows + lag, stop - 1)] - batch.frames[np.maximum(rows - lag, first)])
        )
    return slopes
