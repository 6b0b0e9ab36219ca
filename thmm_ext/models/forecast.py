"""What `forecast` returns, for every model."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from thmm_ext.inference.batch import Batch, Float64Array, PerFrame
from thmm_ext.inference.kalman.passes import Moments
from thmm_ext.inference.layout import FEATURE
from thmm_ext.inference.validation import as_array


class Forecast(Moments):
    """The frames that follow each sequence. It unpacks as `means, covariances`.

    Attributes
    ----------
    means, covariances : (sequences, steps, d) and (sequences, steps, d, d).
    states : (sequences, steps, states) probabilities, for a TemporalHMM or a TemporalGMM.

    One bare sequence has no axis of sequences, and a series none of features. pandas gives pandas, indexed by
    the dates that follow.
    """

    states: Any
    _frames: Batch
    _solve: Callable[[Float64Array], np.ndarray]

    @classmethod
    def after(
        cls,
        batch: Batch,
        means: Float64Array,
        covariances: Float64Array,
        solve: Callable[[Float64Array], np.ndarray],
        states: Float64Array | None = None,
    ) -> Self:
        """From arrays of (sequences, steps, ...). `solve` gives the (sequences, steps, d, levels) quantiles."""
        frames = batch.following(means.shape[1])
        new = cls(_unpacked(frames, means, FEATURE), _unpacked(frames, covariances, FEATURE, FEATURE))
        new._frames, new._solve = frames, solve
        if states is not None:
            new.states = _unpacked(frames, states)
        return new

    def quantiles(self, levels: Any) -> PerFrame:
        """For each feature and step, the least value whose predictive distribution function reaches each level.

        Parameters
        ----------
        levels : a probability above 0 and below 1, or a list of them.

        Returns
        -------
        The shape of `means`, with a last axis of levels if they are a list. Counts and symbols are integers.
        """
        given = as_array(levels)
        if (
            given.dtype.kind != "f"
            or given.ndim > 1
            or not given.size
            or not ((given > 0) & (given < 1)).all()
        ):
            raise ValueError(f"levels must be probabilities above 0 and below 1, not {levels!r}.")
        found = self._solve(np.atleast_1d(given).astype(np.float64))
        if given.ndim == 0:
            return _unpacked(self._frames, found[..., 0], FEATURE)
        return _unpacked(self._frames, found, FEATURE, ("quantile", given))


def normal_quantiles(means: Float64Array, deviations: Float64Array, levels: Float64Array) -> Float64Array:
    return means[..., None] + np.where(levels == 0.5, 0, deviations[..., None]) * ndtri(levels)


def _unpacked(frames: Batch, values: np.ndarray, *axes: Any) -> PerFrame:
    return frames.unpack(values.reshape(-1, *values.shape[2:]), *axes)
