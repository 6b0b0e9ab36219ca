"""Which sequences a classifier holds out of a trial, to learn how far it can be trusted on new ones."""

from dataclasses import replace
from hashlib import blake2b

import numpy as np
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from thmm_ext.classify.neural_inputs import Units, filled
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray, offsets_of, spans

FOLDS, RANDOM_FOLDS = 3, 4
DISTINCT = 0.97  # of the scatter that clusters leave in a Gaussian
ENOUGH = 400  # held-out sequences, after which no further fold is tried
MOST = 3000  # held-out sequences in a fold
MOST_FRAMES = 300_000  # of the training data times the number of folds, if that is above 1
FEWEST_HELD = 4
PIECE = 100  # frames: a second of speech
SHORTEST, LONGEST = 40, 200  # frames of an excerpt


def without_repeats(batch: Batch, labels: IndexArray) -> tuple[Batch, IndexArray]:
    """Each distinct sequence once, with the weight of all its copies, in an order that only its values decide.

    A copy that stayed in training would give away the one that was held out.
    """
    digests = [
        blake2b(x.tobytes(), digest_size=8).digest() for x in np.split(batch.frames, batch.offsets[1:-1])
    ]
    keys = np.column_stack([labels, np.frombuffer(b"".join(digests), np.int64)])
    _, firsts, copy_of = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    weights = np.bincount(copy_of.ravel(), batch.weights).astype(np.float64)
    return replace(batch.take(firsts), weights=None if (weights == 1).all() else weights), labels[firsts]


def divided(batch: Batch, labels: IndexArray) -> tuple[Batch, IndexArray]:
    """With the long sequences of a class that has few in pieces, so that some of the class can be held out."""
    counts = np.bincount(labels)[labels]
    long = np.where(counts == 1, batch.lengths >= 1.5 * PIECE, (counts < 6) & (batch.lengths >= 6 * PIECE))
    if not long.any():
        return batch, labels
    pieces, owners = cut(
        batch, np.where(long, np.clip(batch.lengths // PIECE, 2, 24 // counts.clip(max=6)), 1)
    )
    return pieces, labels[owners]


def cut(batch: Batch, counts: IndexArray) -> tuple[Batch, IndexArray]:
    """Each sequence in so many equal pieces, which share its frames, and the sequence of each piece."""
    owners = np.repeat(np.arange(len(batch)), counts)
    starts = batch.offsets[owners] + batch.lengths[owners] * spans(0 * counts, counts) // counts[owners]
    weights = None if batch.weights is None else batch.weights[owners]
    offsets = np.append(starts, batch.offsets[-1])
    return replace(batch, offsets=offsets, weights=weights, numbers=None, stacked=False), owners


def excerpts(batch: Batch, rng: np.random.Generator) -> tuple[Batch, IndexArray]:
    """Each sequence, then two short stretches of each long one, and the sequence that each came from.

    What is classified is often shorter than what was trained on, and long sequences alone give few errors to
    learn from.
    """
    long = np.flatnonzero(batch.lengths >= PIECE).repeat(2)
    wanted = SHORTEST * (LONGEST / SHORTEST) ** rng.random(len(long))
    lengths = np.minimum(wanted.astype(int), batch.lengths[long] // 2)
    starts = batch.offsets[long] + rng.integers(batch.lengths[long] - lengths + 1)
    owners, lengths = np.append(np.arange(len(batch)), long), np.append(batch.lengths, lengths)
    frames = batch.frames[spans(np.append(batch.offsets[:-1], starts), lengths)]
    weights = None if batch.weights is None else batch.weights[owners]
    return replace(batch, frames=frames, offsets=offsets_of(lengths), weights=weights, numbers=None), owners


def as_if_unseen(scores: Float64Array, labels: IndexArray) -> Float64Array:
    """Where nothing can be held out: the (sequences, classes) scores of the training data, with each class's
    lead on its own sequences cut to a third."""
    rows, scores = np.arange(len(labels)), scores.copy()
    own, scores[rows, labels] = scores[rows, labels], -np.inf
    rivals = scores.max(axis=1)
    scores[rows, labels] = np.where(np.isfinite(rivals), (own + 2 * rivals) / 3, own)
    return scores


def folds(
    batch: Batch, labels: IndexArray, rng: np.random.Generator, severe: bool = True
) -> list[IndexArray]:
    """Sequences to hold out in turn. Every class keeps at least half of its own each time.

    A fold is a cluster of sequences that lie alike within their classes, as those of one speaker, microphone
    or sitting do. A random fold would reward models that have only learned those by heart. Unless `severe`,
    folds are random where there is no sign of such clusters.
    """
    offsets, counts = offsets_in_class(batch, labels), np.bincount(labels)
    clusters, scatter = _clusters(offsets, rng)
    # The gap statistic: k-means finds clusters in a single Gaussian too.
    if not severe and scatter > DISTINCT * _clusters(_like_gaussian(offsets, rng), rng)[1]:
        clusters[np.lexsort((rng.random(len(labels)), labels))] = np.arange(len(labels)) % RANDOM_FOLDS
    found = []
    for cluster in np.unique(clusters):
        inside = rng.permutation(np.flatnonzero(clusters == cluster))
        inside = inside[np.argsort(labels[inside], kind="stable")]
        rank = np.arange(len(inside)) - np.searchsorted(labels[inside], labels[inside])
        if len(held := rng.permutation(inside[rank < counts[labels[inside]] // 2])[:MOST]):
            found.append(np.sort(held))
    found.sort(key=lambda held: abs(np.log(4 * len(held) / len(labels))))  # a quarter is the best size
    wanted = 1 + int(np.searchsorted(np.cumsum([len(held) for held in found]), ENOUGH))
    return found[: min(wanted, max(MOST_FRAMES // len(batch.frames), 1))]


def offsets_in_class(batch: Batch, labels: IndexArray) -> Float64Array:
    """(sequences, features): each sequence's mean frame less its class's, in standard units."""
    frames, counts = filled(Units.of(batch)(batch)).frames, np.bincount(labels)
    means = np.add.reduceat(frames, batch.offsets[:-1], dtype=np.float64) / batch.lengths[:, None]
    return means - np.transpose([np.bincount(labels, column) / counts for column in means.T])[labels]


def _clusters(points: Float64Array, rng: np.random.Generator) -> tuple[IndexArray, float]:
    """Each point's cluster, and the share of the scatter that lies within clusters."""
    n = min(FOLDS, len(np.unique(points, axis=0)))
    with threadpool_limits(1):
        found = KMeans(n, n_init=4, random_state=int(rng.integers(2**31))).fit(points)
    return found.labels_, found.inertia_ / (np.square(points - points.mean(axis=0)).sum() or 1)


def _like_gaussian(points: Float64Array, rng: np.random.Generator) -> Float64Array:
    return rng.standard_normal((len(points), min(points.shape))) * np.linalg.svdvals(points)
