"""The log-Gaussian model of how many frames a segment lasts."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from thmm_ext.inference.batch import Float64Array, IndexArray

MIN_VARIANCE = 0.01  # of the log length: a tenth either way, even if every example was equally long


@dataclass
class LogGaussianDurations:
    """For each label, a Gaussian over the log of a segment's length."""

    means: Float64Array  # (labels,)
    variances: Float64Array
    longest: IndexArray  # the longest example of each label

    @classmethod
    def estimate(cls, lengths: IndexArray, labels: IndexArray, n_labels: int) -> Self:
        """Each variance has one pseudo-example of the variance over all labels, so one example is enough."""
        logs = np.log(lengths)
        counts = np.bincount(labels, minlength=n_labels)
        means = np.bincount(labels, logs, n_labels) / np.maximum(counts, 1)
        means[counts == 0] = logs.mean()
        squares = np.bincount(labels, (logs - means[labels]) ** 2, n_labels)
        longest = np.ones(n_labels, np.int64)
        np.maximum.at(longest, labels, lengths)
        return cls(means, np.maximum((squares + logs.var()) / np.maximum(counts, 1), MIN_VARIANCE), longest)

    def log_probability(self, lengths: IndexArray, labels: IndexArray | None = None) -> Float64Array:
        """The log density of each length: (segments, labels), or (segments,) under its own label."""
        logs = np.log(lengths)[:, None] if labels is None else np.log(lengths)
        which = slice(None) if labels is None else labels
        constants = 0.5 * np.log(2 * np.pi * self.variances)
        return -0.5 * (logs - self.means[which]) ** 2 / self.variances[which] - constants[which] - logs
