"""Guesses of every frame's state, from which a search makes its starts."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from thmm_ext.inference.batch import Batch, Float64Array, FloatArray, IndexArray
from thmm_ext.training.clustering import points_of

KINDS = (
    0.4,
    0.3,
    0.1,
    0.1,
    0.1,
)  # how often a trait is the level, a spread, the step's size, the step, or noise
WIDTHS = 1, 1, 1, 3, 9, 27  # frames over which a trait is averaged
SMALL = 0.3  # how often a split takes only a few frames
STICKY = 0.4  # how often a guess starts from long stays
WORST = 10.0  # nats of misfit beyond which a frame counts no more, so that a stretch outweighs one wild value
SKETCH = 8  # random numbers that stand for a symbol, or for a pair of them


class Guesses(NamedTuple):
    labels: IndexArray  # (guesses, frames)
    sticky: np.ndarray  # (guesses,): whether to start from long stays, whatever the labels do


class Proposer:
    """Labels from cuts along random traits of the frames: their level, spread, dynamics or time."""

    def __init__(self, batch: Batch, n_states: int, symbols: bool, rng: np.random.Generator) -> None:
        self.batch, self.n, self.symbols, self.rng = batch, n_states, symbols, rng
        self.length = len(batch.frames)

    @cached_property
    def values(self) -> FloatArray:
        """(frames, numbers): the frames or, for symbols, random numbers in their place."""
        if not self.symbols:
            return points_of(self.batch)
        ranks = [np.unique(feature, return_inverse=True)[1] for feature in self.batch.frames.T]
        table = self.rng.standard_normal((4093, SKETCH), np.float32)
        sketch = np.sum([table[(rank + 61 * i) % len(table)] for i, rank in enumerate(ranks)], axis=0)
        points = points_of(self.batch)
        return np.hstack([sketch, points / (points.std(axis=0) + 1e-6)])

    def traits(self, count: int) -> FloatArray:
        """(count, frames): each one number a frame, along which states may differ."""
        rng, values = self.rng, self.values
        directions = rng.standard_normal((count, values.shape[1]), np.float32)
        shares = rng.uniform(0.2, 1.5, (count, 1))  # some traits see only a few of the features
        directions *= rng.random(directions.shape) < shares
        directions[np.arange(count), rng.integers(values.shape[1], size=count)] += 0.1
        traits = directions @ values.T
        traits -= traits.mean(axis=1, keepdims=True)
        kinds = rng.choice(5, count, p=KINDS)
        steps = traits - np.roll(traits, 1, axis=1)
        # A spread is about the mean or about some frame, near which a narrow state may lie.
        centres = traits[np.arange(count), rng.integers(self.length, size=count)] * (rng.random(count) < 0.6)
        for kind, changed in enumerate([np.abs(traits - centres[:, None]), np.abs(steps), steps], 1):
            traits[kinds == kind] = changed[kinds == kind]
        timed = kinds == 4
        traits[timed] = rng.standard_normal((timed.sum(), self.length))
        widths = np.where(
            timed, rng.choice([self.length // 30, self.length // 5], count), rng.choice(WIDTHS, count)
        )
        for width in np.unique(widths[widths > 1]):
            traits[widths == width] = uniform_filter1d(traits[widths == width], width, axis=1)
        return traits

    def _split(self, labels: IndexArray, old: IndexArray, new: IndexArray) -> None:
        """In each row, give a random share of state `old`'s frames, the lowest by some trait, to state `new`."""
        count, rng = len(labels), self.rng
        own = labels == old[:, None]
        traits = np.where(own, self.traits(count) * rng.choice([-1, 1], (count, 1)), np.inf)
        shares = np.where(
            rng.random(count) < SMALL, rng.uniform(0.03, 0.2, count), rng.uniform(0.2, 0.6, count)
        )
        places = np.minimum(shares * own.sum(axis=1) + 2, np.maximum(own.sum(axis=1) - 2, 0)).astype(int)
        cuts = np.sort(traits, axis=1)[np.arange(count), places]
        np.copyto(labels, new[:, None], where=own & (traits <= cuts[:, None]))

    def _some_state(self, labels: IndexArray) -> IndexArray:
        """For each row, the state of a random frame."""
        return labels[np.arange(len(labels)), self.rng.integers(self.length, size=len(labels))]

    def _guesses(self, labels: IndexArray) -> Guesses:
        return Guesses(labels, self.rng.random(len(labels)) < STICKY)

    def fresh(self, count: int) -> Guesses:
        """From one state, split again and again."""
        labels = np.zeros((count, self.length), np.int64)
        for new in range(1, self.n):
            self._split(labels, self._some_state(labels), np.full(count, new))
        return self._guesses(labels)

    def in_turn(self, count: int) -> Guesses:
        """Each sequence cut into its states in order, at random places."""
        cuts = self.rng.dirichlet(np.full(self.n, 2.0), count).cumsum(axis=1)[:, :-1]
        progress = self.batch.positions() / np.repeat(self.batch.lengths, self.batch.lengths)
        return Guesses((progress[None, :, None] >= cuts[:, None]).sum(axis=2), np.zeros(count, bool))

    def reborn(self, posteriors: Float64Array, misfit: Float64Array) -> IndexArray:
        """(guesses, frames): one of the lightest states, or of the most often confused, is given the worst-fitted
        stretches. Its own frames go to the likeliest of the rest."""
        misfit = uniform_filter1d(np.minimum(misfit - np.median(misfit), WORST), 9)
        worst, counts = misfit > 0.7 * misfit.max(), posteriors.sum(axis=0)
        certainty = np.einsum("tj,tj->j", posteriors, posteriors) / np.maximum(counts, 1e-300)
        freed = np.unique([counts.argmin(), certainty.argmin()])
        return np.array(
            [
                np.where(worst, j, np.where(np.arange(self.n) == j, -1, posteriors).argmax(axis=1))
                for j in freed
            ]
        )

    def varied(self, posteriors: Float64Array, count: int) -> Guesses:
        """From a maximum's (frames, states) posteriors: one state is merged into others, and another is split."""
        rng, n = self.rng, self.n
        drawn = (posteriors.cumsum(axis=1)[:, :-1] < rng.random((self.length, 1))).sum(axis=1)
        labels, freed = np.tile(drawn, (count, 1)), np.arange(count) % n
        # Its frames go all to one state, or each to the likeliest of the rest.
        heirs = (freed + rng.integers(1, n, count)) % n
        ranked = np.argsort(-posteriors, axis=1)[:, :2]
        likeliest = np.where(ranked[:, 0] == freed[:, None], ranked[:, 1], ranked[:, 0])
        together = rng.random((count, 1)) < 0.5
        np.copyto(labels, np.where(together, heirs[:, None], likeliest), where=labels == freed[:, None])
        self._split(labels, self._some_state(labels), freed)
        return self._guesses(labels)
