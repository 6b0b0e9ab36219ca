"""MAP adaptation: the data's statistics, plus those of some frames that the background would produce."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import entr

from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Float64Array

RELEVANCE = 8.0

# The parameters that each word stands for, in every kind of emission and model.
PARTS = {
    "means": "means bias intercept coefficients probs lambdas scales shapes rates mins maxs "
    "observation_offsets transition_offsets initial_state_mean",
    "variances": "covs observation_covariance transition_covariance initial_state_covariance",
    "weights": "priors",
    "chain": "edges starts ends durations transition_slopes transition_matrices observation_matrices",
}


def held_parameters(name: str, parts: Any) -> frozenset[str]:
    """The names of the parameters that stay when `parts` change: True for all, or some of `PARTS`."""
    if isinstance(parts, bool | np.bool_):
        parts = list(PARTS) if parts else []
    chosen = [parts] if isinstance(parts, str) or not hasattr(parts, "__iter__") else list(parts)
    if not chosen:
        raise ValueError(f"{name} names nothing to change. Choose from {', '.join(PARTS)}.")
    changing = {arguments.choice(f"Each name in {name}", part, tuple(PARTS)) for part in chosen}
    return frozenset(word for part in PARTS.keys() - changing for word in PARTS[part].split())


def perplexity(rows: Float64Array) -> Float64Array:
    """How many outcomes each row of probabilities has in effect, as (..., 1)."""
    return np.exp(entr(rows).sum(axis=-1, keepdims=True))


@dataclass(frozen=True)
class MaximumAPosteriori:
    """The background counts as `relevance` frames for each Gaussian and each effective outcome of a row."""

    relevance: float
    drawn: float

    def moments(self, own: Float64Array, observed: Sequence[Float64Array], one: int) -> Float64Array:
        return observed[0] + self.relevance * own

    def rows(self, own: Float64Array, observed: Sequence[Float64Array]) -> Float64Array:
        return observed[0] + self.relevance * perplexity(own) * own
