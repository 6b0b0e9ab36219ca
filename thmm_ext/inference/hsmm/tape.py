"""The exact semi-Markov recursion over frames: segments with explicit durations, joined by a bigram."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from thmm_ext.inference.batch import Float64Array, FloatArray, IndexArray
from thmm_ext.inference.dispatch import kernel
from thmm_ext.inference.threads import stop_if_interrupted


def compiled() -> Any:
    return kernel("semimarkov", np.float64, width=1)


@dataclass
class SemiMarkov:
    """Log weights for N labels, each a chain of K substates, whose segments are told apart up to the age D.

    A segment of age d (it has d + 1 frames) ends with weight `stop[j, d]` or goes on with `go[j, d]`.
    Those of the last age also hold for all later ones.
    """

    starts: Float64Array  # (N, K)
    switch: Float64Array  # (N, N)
    entry: Float64Array  # (N, 1, K), or (N, K, K) if a segment's first substate depends on the substate before it
    within: Float64Array  # (N, K, K)
    exits: Float64Array  # (N, K)
    stop: Float64Array  # (N, D)
    go: Float64Array  # (N, D)
    finish: Float64Array  # (N, D, K): the weight of the last frame

    @cached_property
    def recursion(self) -> Any:
        tables = self.starts, self.switch, self.entry, self.within, self.exits, self.stop, self.go
        return compiled().Recursion(*tables)


class Counts(NamedTuple):
    """Expected counts, shaped as the chain's tables."""

    switch: Float64Array
    entry: Float64Array
    within: Float64Array
    stop: Float64Array
    go: Float64Array
    starts: Float64Array
    finish: Float64Array

    @classmethod
    def zeros(cls, chain: SemiMarkov) -> "Counts":
        return cls(*(np.zeros(getattr(chain, name).shape) for name in cls._fields))


class Tape:
    """The forward pass over (frames, N, K) log densities, from the start or from the alphas before."""

    def __init__(
        self, chain: SemiMarkov, frames: FloatArray, resume: Float64Array | None, best: bool
    ) -> None:
        if frames.shape[1:] != chain.starts.shape or not len(frames):
            raise ValueError(f"The densities are {frames.shape}, but each frame needs {chain.starts.shape}.")
        stop_if_interrupted()
        self.chain, self.fresh, self.best = chain, resume is None, best
        self.frames = np.ascontiguousarray(frames, np.float64)
        self.alpha = np.empty((len(frames) + 1, *chain.stop.shape, frames.shape[2]))
        self.alpha[0] = 0 if resume is None else resume
        self.arrive = np.zeros((len(frames), *chain.entry.shape[1::-1]))
        self.scales = np.empty(len(frames))
        chain.recursion.forward(self.frames, self.alpha, self.arrive, self.scales, self.fresh, best)

    def finished(self) -> float:
        """What stopping at the last frame adds to the sum of `scales`."""
        last = (self.alpha[-1] + self.chain.finish).ravel()
        return float(last.max() if self.best else np.logaddexp.reduce(last))

    def backward(self, link: Float64Array | None, counts: Counts | None) -> tuple[Float64Array, Float64Array]:
        """The betas, and those of ending a segment. `link` is the next piece's first row, if there is one."""
        beta, leave = np.zeros_like(self.alpha), np.zeros_like(self.arrive)
        beta[-1] = self.chain.finish - self.finished() if link is None else link
        tapes = self.frames, self.alpha, self.arrive, self.scales
        self.chain.recursion.backward(*tapes, self.fresh, beta, leave, counts)
        return beta, leave

    def trace(self, link: IndexArray | None, rng: np.random.Generator | None = None) -> IndexArray:
        """For the frame before and then each frame: label, age, substate, and whether a segment begins.

        The path is the best or, with a generator, a random one. `link` is the next piece's first row.
        """
        path = np.zeros((len(self.alpha), 4), np.int64)
        if link is None:
            last = (
                self.alpha[-1]
                + self.chain.finish
                + (0 if rng is None else rng.gumbel(size=self.alpha.shape[1:]))
            )
            link = np.array(np.unravel_index(last.argmax(), last.shape))
        path[-1, :3] = link[:3]
        self.chain.recursion.trace(
            self.alpha, self.fresh, path, None if rng is None else rng.random(len(path))
        )
        return path
