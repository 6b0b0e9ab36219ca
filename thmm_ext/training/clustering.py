"""First guesses of the state or component that each frame belongs to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.ndimage import uniform_filter1d

from thmm_ext.inference.batch import Batch, FloatArray, IndexArray
from thmm_ext.inference.densities import kmeans
from thmm_ext.parameters.record import Node

WILD = 30  # times the range of the middle nine tenths of the values
WINDOW = 9  # frames
PAIRED = 8  # features, and inputs, whose products are clustered
SKETCH = 24  # columns that stand for all symbols and pairs of symbols


def tamed(values: FloatArray) -> tuple[FloatArray, Any]:
    """The values less a typical one, with those that lie wildly far out drawn in by a log; and which rows held one.

    Otherwise a single value could set the scale, and leave all the others looking equal.
    """
    few = np.sort(np.nan_to_num(values[:: len(values) // 128 + 1]), axis=0)
    offsets, reach = values - few[len(few) // 2], WILD * (few[-1 - len(few) // 20] - few[len(few) // 20])
    if not (wild := (np.abs(offsets) > reach) & (reach > 0)).any():
        return offsets, False
    reach = np.broadcast_to(reach, offsets.shape)[wild]
    offsets[wild] = np.sign(offsets[wild]) * reach * (1 + np.log(np.abs(offsets[wild]) / reach))
    return offsets, wild.any(axis=1)


def traits_of(nodes: Sequence[Node], batch: Batch) -> Batch:
    """The batch as these emissions compare its frames: angles as points on a circle, and shares without totals."""
    if (owner := next((node for node in nodes if node.has("traits")), None)) is None:
        return batch
    traits = np.ascontiguousarray(owner.kind.traits(owner, batch.frames))
    return replace(batch, frames=traits, gaps=bool(np.isnan(traits).any()), columns=None)


def points_of(batch: Batch) -> FloatArray:
    """Frames centred, and scaled by how far each feature moves from one frame to the next.

    That is near its spread within a state, so neither units nor distant states hide the other features.
    """
    values = batch.frames
    if batch.gaps:
        seen = ~np.isnan(values)
        means = np.where(seen, values, 0).sum(axis=0, dtype=np.float64) / np.maximum(seen.sum(axis=0), 1)
        values = np.where(seen, values, means)
    points = tamed(values)[0]
    points -= points.mean(axis=0)
    steps = np.abs(np.diff(points, axis=0, append=points[:1])).mean(axis=0)
    scale = np.maximum(steps, 1e-4 * np.abs(points).max(axis=0))
    return (points / np.where(scale > 0, scale, 1)).astype(np.float32, copy=False)


def windows_of(batch: Batch, symbols: bool, rng: np.random.Generator) -> FloatArray:
    """What each frame's neighbourhood is like, for states that differ in their dynamics or their spread."""
    if symbols:
        codes = np.nan_to_num(batch.frames, nan=-1).astype(np.int64)
        table = rng.standard_normal((4093, SKETCH), np.float32)
        pairs = codes * 61 + np.roll(codes, 1, axis=0) + 2048
        traits = (table[codes % len(table)] + table[pairs % len(table)]).sum(axis=1)
        return uniform_filter1d(traits, WINDOW, axis=0)
    points = points_of(batch)
    steps = points - np.roll(points, 1, axis=0)
    turns = np.sign(steps * np.roll(steps, 1, axis=0))
    traits = np.hstack([points, np.log(np.abs(points) + 0.1), np.log(np.abs(steps) + 0.1), turns])
    traits -= traits.mean(axis=0)
    return uniform_filter1d(traits / (traits.std(axis=0) + 1e-6), WINDOW, axis=0)


def slopes_of(batch: Batch, inputs: FloatArray) -> FloatArray:
    """How the frames follow the inputs in each one's neighbourhood, beyond how they do throughout."""
    x, u = points_of(batch)[:, :PAIRED], points_of(replace(batch, frames=inputs, gaps=False))[:, :PAIRED]
    errors = x - u @ np.linalg.lstsq(u, x, rcond=1e-5)[0]
    products = (errors[:, :, None] * u[:, None]).reshape(len(x), -1)
    return uniform_filter1d(products / (products.std(axis=0) + 1e-6), WINDOW, axis=0)


def cluster(points: FloatArray, k: int, rng: np.random.Generator) -> IndexArray:
    if k == 1 or not len(points):
        return np.zeros(len(points), np.int64)
    return kmeans(points, k, rng, restarts=3 if k <= 16 else 1, iterations=10)


def flat_start(batch: Batch, n_states: int) -> IndexArray:
    """Each sequence cut into equal parts; a shorter one gives a frame to each state that it reaches."""
    lengths = np.repeat(batch.lengths, batch.lengths)
    return batch.positions() * n_states // np.maximum(lengths, n_states)


def transitions(labels: IndexArray, batch: Batch, n: int) -> FloatArray:
    """How the labels follow each other, blended with even odds so that EM can still change its mind."""
    moves = np.flatnonzero((batch.positions()[1:] > 0) & (labels[1:] >= 0) & (labels[:-1] >= 0))
    counts = np.bincount(labels[moves] * n + labels[moves + 1], minlength=n * n).reshape(n, n) + 1 / n
    return 0.8 * counts / counts.sum(axis=1, keepdims=True) + 0.2 / n
