"""Filtering a sequence whose frames arrive in pieces."""

from typing import Any

from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.columns import Columns
from thmm_ext.inference.kalman import passes
from thmm_ext.inference.kalman.passes import Moments
from thmm_ext.inference.kalman.system import System
from thmm_ext.inference.validation import as_piece


class KalmanStream:
    """One sequence, filtered in constant memory under the parameters that the model had at the start."""

    def __init__(self, system: System, columns: Columns | None) -> None:
        self.log_probability = 0.0  # of the frames so far
        self._system, self._columns = system, columns
        self._state: Float64Array | None = None

    def update(self, frames: Any) -> Moments:
        """Take in the next (T, d) frames, and return their filtered states. An error changes nothing."""
        batch = as_piece(frames, self._system.n_features, self._columns)
        (scores, means, covariances), self._state = passes.resume(self._system, batch, self._state)
        assert covariances is not None
        self.log_probability += float(scores[0])
        return Moments(batch.unpack(means), batch.unpack(covariances, "state", "state"))
