"""What a network is fed: standard units, gaps filled in, and streams of whole or distorted sequences."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from thmm_ext.classify.segment_data import Segments
from thmm_ext.emissions.floors import placeholder_moments
from thmm_ext.emissions.layers import one_thread
from thmm_ext.inference.batch import Batch, Float64Array, FloatArray, IndexArray, offsets_of, spans

SAMPLE = 50_000  # frames from which moments are taken
FURTHEST = 1e4  # deviations; a wild value must not overflow float32
WIDEST_MIXED = 128  # features, past which a random matrix for each crop would cost more than the network


@dataclass
class Units:
    """Each feature's mean and deviation."""

    mean: Float64Array
    deviation: Float64Array

    @classmethod
    def of(cls, batch: Batch) -> Self:
        mean, variance = placeholder_moments(
            batch.frames[:: 1 if batch.gaps else 1 + len(batch.frames) // SAMPLE]
        )
        return cls(mean, np.sqrt(variance))

    def __call__(self, batch: Batch) -> Batch:
        frames = np.empty(batch.frames.shape, np.float32)
        for start in range(0, len(frames), SAMPLE):
            rows = slice(start, start + SAMPLE)
            frames[rows] = ((batch.frames[rows] - self.mean) / self.deviation).clip(-FURTHEST, FURTHEST)
        return replace(batch, frames=frames, largest=FURTHEST, columns=None)


def filled(batch: Batch) -> Batch:
    """With straight lines across gaps, and 0 for a feature that a sequence lacks throughout."""
    if not batch.gaps:
        return batch
    frames, rows = batch.frames.copy(), np.arange(len(batch.frames))
    first, stop = (np.repeat(edge, batch.lengths) for edge in (batch.offsets[:-1], batch.offsets[1:]))
    for column in frames.T:
        lost = np.isnan(column)
        before = np.maximum.accumulate(np.where(lost, -1, rows))[lost]
        after = np.minimum.accumulate(np.where(lost, len(rows), rows)[::-1])[::-1][lost]
        left, right = (
            (before >= first[lost]) / (rows[lost] - before),
            (after < stop[lost]) / (after - rows[lost]),
        )
        column[lost] = 0
        total = left * column.take(before, mode="clip") + right * column.take(after, mode="clip")
        column[lost] = total / np.maximum(left + right, 1e-300)
    return replace(batch, frames=frames, gaps=False)


class Stream(NamedTuple):
    """Stretches of frames laid end to end with silent rows between them, and their segments likewise."""

    frames: torch.Tensor  # (rows, features)
    real: torch.Tensor  # (rows, 1): 0 between stretches
    rows: torch.Tensor  # (frames,): where each frame went
    slots: torch.Tensor  # (rows,): each row's segment, or the last slot, which is always empty
    targets: torch.Tensor  # (rows,): label * cells + cell, or -1
    used: torch.Tensor  # (slots, 1): 0 between stretches


def stream(
    frames: FloatArray, lengths: IndexArray, owners: IndexArray, targets: IndexArray, gap: int
) -> Stream:
    """`owners` tells each frame's segment from its neighbours, and is -1 outside all."""
    stretch = np.repeat(np.arange(len(lengths)), lengths)
    rows, inside = np.arange(len(frames)) + gap * stretch, owners >= 0
    begins = inside & ((np.diff(owners, prepend=-1) != 0) | (np.diff(stretch, prepend=-1) != 0))
    slots = (begins.cumsum() - 1 + stretch)[inside]
    # Kernels are compiled for each shape, so there are few shapes.
    size, n_slots = (rows[-1] // 64 + 1) * 64, ((slots.max(initial=0) + 1) // 16 + 1) * 16
    laid, real, used = (
        np.zeros(shape, np.float32) for shape in [(size, frames.shape[1]), (size, 1), (n_slots, 1)]
    )
    slot_of, target_of = np.full(size, n_slots - 1), np.full(size, -1)
    laid[rows], real[rows], used[slots], slot_of[rows[inside]], target_of[rows] = frames, 1, 1, slots, targets
    return Stream(*map(torch.from_numpy, (laid, real, rows, slot_of, target_of, used)))


def owners_of(segments: Segments) -> IndexArray:
    owners = np.full(len(segments.utterances.frames), -1)
    owners[spans(segments.starts, segments.lengths)] = np.repeat(np.arange(len(segments)), segments.lengths)
    return owners


@dataclass(frozen=True)
class Distortion:
    """How training examples are varied, with one draw for each. Sizes are in deviations within a class."""

    shift: float = 0  # an offset like those between sequences of one class, times this
    offset: float = 0  # a white offset
    linear: float = 0  # the size of a random mixing of the features
    noise: float = 0  # white noise, drawn for each frame
    stretch: float = 0  # the log of the largest change of tempo
    pad: float = 0  # half the time, each end grows by up to this share, from its three outermost frames
    blend: float = 0  # the furthest move toward another sequence, whatever its class
    contrast: float = 0  # the log of the largest scaling about the example's mean
    mask: float = 0  # the largest share of the frames that one blank run covers
    level: float = 0  # half the time, the first feature moves by up to this much, in its own units


class Examples:
    """Random crops of labelled utterances, which are in standard units."""

    def __init__(self, segments: Segments, targets: IndexArray, chances: Float64Array, cells: int) -> None:
        self.batch, self.owners, self.targets = segments.utterances, owners_of(segments), targets
        self.chances = np.cumsum(chances / chances.sum())
        self.within, self.between = _variation(self.batch, targets // cells)

    def draw(
        self, size: int, longest: int, gap: int, how: Distortion, unit: float, rng: np.random.Generator
    ) -> Stream:
        """Crops of at most `longest` frames that fill `size` rows. `unit` is feature 0's deviation."""
        batch = self.batch
        chosen = np.searchsorted(self.chances[:-1], rng.random(size // (1 + gap)), side="right")
        whole = batch.offsets[chosen + 1] - batch.offsets[chosen]
        tempo = np.exp(rng.uniform(-how.stretch, how.stretch, len(whole)))
        body = np.ceil(whole / tempo).astype(int)
        head, tail = (rng.uniform(0, how.pad, (2, len(body))) * body * (rng.random(len(body)) < 0.5)).astype(
            int
        )
        total = head + body + tail
        lengths = np.minimum(total, longest)
        # Crops pile up at both ends, or the frames there would hardly be seen.
        starts = (rng.integers(total) - longest // 2).clip(0, total - lengths) - head
        lengths = np.minimum(lengths, size - offsets_of(lengths + gap)[:-1])
        lengths = lengths[lengths > 0]
        crop = np.repeat(np.arange(len(lengths)), lengths)
        place, last, edge = (
            spans(starts[: len(lengths)], lengths),
            whole[crop] - 1,
            rng.integers(3, size=len(crop)),
        )
        times = np.select(
            [place < 0, place >= body[crop]], [edge, last - edge], (place * tempo[crop]).astype(int)
        )
        rows = batch.offsets[chosen[crop]] + times.clip(0, last)
        frames = self._distorted(batch.frames[rows], lengths, how, unit, rng)
        return stream(frames, lengths, self.owners[rows], self.targets[rows], gap)

    def _distorted(
        self, x: FloatArray, lengths: IndexArray, how: Distortion, unit: float, rng: np.random.Generator
    ) -> FloatArray:
        n, width, offsets = len(lengths), x.shape[1], offsets_of(lengths)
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
        if how.linear and width <= WIDEST_MIXED:
            for start, stop, mixing in zip(offsets, offsets[1:], normal(n, width, width), strict=False):
                x[start:stop] += product(x[start:stop], mixing) * (how.linear / width**0.5 * self.within)
        if how.shift or how.offset:
            shifts = how.shift * product(normal(n, len(self.between)), self.between)
            x += (shifts + how.offset * self.within * normal(n, width))[crop]
        if how.noise:
            x += how.noise * self.within * normal(*x.shape)
        if how.level:
            x[:, 0] += (rng.uniform(-how.level, how.level, n) / unit * (rng.random(n) < 0.5))[crop]
        if how.mask:
            share = rng.uniform(0, how.mask, n) * (lengths * how.mask >= 1)
            into = progress - rng.uniform(0, 1 - share)[crop]
            x[(into >= 0) & (into < share[crop])] = 0
        return x


def product(left: FloatArray, right: FloatArray) -> FloatArray:
    """A matrix product that wakes none of numpy's own threads."""
    with one_thread():
        return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()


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
