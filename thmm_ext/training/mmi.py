"""Extended Baum-Welch, the update that raises the posterior of the right class."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from thmm_ext.inference.batch import Float64Array
from thmm_ext.training.adaptation import perplexity


@dataclass(frozen=True)
class ExtendedBaumWelch:
    """The class's own statistics, less those of its rivals, plus D frames from the present parameters.

    D is `damping` times the sum of `smoothing` and the greater of the rivals' count and the least D that
    leaves valid parameters. Any `damping` above 1 keeps them valid, and a large one raises the objective.
    """

    damping: float
    smoothing: float
    drawn: float = 0.0

    def moments(self, own: Float64Array, observed: Sequence[Float64Array], one: int) -> Float64Array:
        ours, rivals = observed
        deviations = np.sqrt(np.einsum("...ii->...i", own))
        scale = 1 / np.where(deviations > 0, deviations, np.inf)[..., None]
        values, vectors = np.linalg.eigh(own * scale * scale.swapaxes(-1, -2))
        whitener = scale * vectors / np.sqrt(np.where(values > 1e-12, values, np.inf))[..., None, :]
        least = np.linalg.eigvalsh(whitener.swapaxes(-1, -2) @ (rivals - ours) @ whitener)[..., -1]
        frames = self.damping * (self.smoothing + np.maximum(least, rivals[..., one, one]))
        return ours - rivals + frames[..., None, None] * own

    def rows(self, own: Float64Array, observed: Sequence[Float64Array]) -> Float64Array:
        ours, rivals = observed
        # The least valid D would let one rare outcome hold the whole row still. Such an outcome is cut by a
        # bounded share instead, which keeps every step on the side of its gradient.
        frames = self.damping * (self.smoothing * perplexity(own) + rivals.sum(axis=-1, keepdims=True))
        return np.maximum((ours - rivals) * (own > 0) + frames * own, (1 - 1 / self.damping) * frames * own)
