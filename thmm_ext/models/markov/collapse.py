"""Telling a state that has shrunk onto a few values, where the likelihood has no bound, from one that is narrow."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from thmm_ext.emissions.frames import Frames
from thmm_ext.inference.batch import FLOAT64, Batch, Float64Array, FloatArray
from thmm_ext.parameters.record import Node, Parameters

NARROW = 2.0  # nats of entropy below the typical state's: a deviation of about a seventh
FEW = 10  # frames, which is five each for a mean and a variance. Each lag's coefficient needs five more
REPEATED = 2.0  # fewer distinct values than this, in effect, are one repeated
MARGIN = 5.0  # nats by which a collapsed fit must still lead, once it has lost what the collapse gave it
LASTING = 5.0  # frames. A state that stays on one value so long is real, as a machine that is off is
REGIME = 0.1  # the share of all frames with which such a state is no collapse at all
RAISED = 0.05  # of the other states' variance: the floor for one that scattered repeats have drawn in


class Collapse(NamedTuple):
    state: int
    member: int
    unearned: float  # nats that its frames would lose under a state of typical width
    lasting: bool


def _distinct(values: np.ndarray, weights: Float64Array) -> float:
    """How many equally heavy values would be as varied."""
    totals = np.bincount(np.unique(values, return_inverse=True)[1], weights)
    return float(totals.sum() ** 2 / (totals @ totals))


def _features_with(setting: str, node: Node, n_features: int) -> Iterator[int]:
    for part in node.walk():
        if part.settings.get(setting):
            yield from range(n_features) if part.scope.feature is None else [part.scope.feature]


def _repeats(record: Parameters, values: FloatArray, weights: Float64Array) -> list[int]:
    """The features in which these weights lie mostly on one value."""
    features = sorted(set(_features_with("narrows", record.root, values.shape[1])))
    seen = {i: ~np.isnan(values[:, i]) for i in features}
    return [
        i for i, rows in seen.items() if rows.any() and _distinct(values[rows, i], weights[rows]) < REPEATED
    ]


def _collapses(
    record: Any, values: FloatArray, logs: Float64Array, posteriors: Float64Array
) -> Iterator[Collapse]:
    """`logs` and `posteriors` are (frames, columns, members). A column has collapsed if it is far narrower than is
    typical, and either repeats one value of a feature or rests on as few frames as it has parameters."""
    if inflated := sorted(set(_features_with("inflated", record.root, values.shape[1]))):
        # A ZeroInflated gives its zeros a probability, which cannot grow without bound.
        posteriors = posteriors * (values[:, inflated] != 0).all(axis=1)[:, None, None]
    counts = posteriors.sum(axis=0)
    with np.errstate(invalid="ignore"):
        peaks = np.einsum("tjm,tjm->jm", posteriors, np.maximum(logs, -1e300)) / counts
    # The typical state is the heaviest of those far wider than this one. A nearer one may have collapsed too.
    wider = np.where(peaks[:, None] > peaks[None] + NARROW, counts[None], 0.0)
    lead = peaks - np.take_along_axis(peaks, wider.argmax(axis=1), axis=0)
    for state, member in np.argwhere((wider.max(axis=1) > FEW / 2) & (counts > 0.5)):
        own, count = posteriors[:, state, member], counts[state, member]
        lasting, rows = count > LASTING * (count - own[1:] @ own[:-1]), np.flatnonzero(own > 1e-3)
        if not len(rows) or (lasting and count > REGIME * len(own)):
            continue
        few = count**2 < FEW * (1 + record.order * values.shape[1] / 2) * (own @ own)
        exact = (
            _distinct(logs[rows, state, member].round(6), own[rows]) < REPEATED
        )  # as an autoregression can be
        if few or exact or _repeats(record, values[rows], own[rows]):
            yield Collapse(state, member, count * lead[state, member], lasting)


def handicaps(record: Any, values: FloatArray, logs: Float64Array, posteriors: Float64Array) -> Float64Array:
    """(members,): what to take from each one's log-likelihood before it is compared with a sound one."""
    taken = np.zeros(logs.shape[2])
    for collapse in _collapses(record, values, logs, posteriors):
        taken[collapse.member] += collapse.unearned + MARGIN
    return taken


def _columns(record: Any, sample: Batch) -> tuple[Any, Float64Array, Float64Array]:
    """The emissions of every component, with their log densities and posteriors, (frames, columns, 1)."""
    network = record.decoding(components=True)
    posteriors = network.posteriors(sample, by_state=False)
    logs = network.emissions.evaluate(Frames.of(sample), FLOAT64, 0)[:, : posteriors.shape[1]]
    n = posteriors.shape[1] if network.has_components else record.n_states
    return network.emissions, *by_state(n, logs[..., None], posteriors[..., None])


def by_state(n: int, logs: Float64Array, posteriors: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Where each of n states has a column for each of its histories: its mean log density, and its posterior."""
    if logs.shape[1] == n:
        return logs, posteriors
    logs, posteriors = (own.reshape(len(own), n, -1, own.shape[2]) for own in (logs, posteriors))
    totals = posteriors.sum(axis=2)
    return (posteriors * np.maximum(logs, -1e300)).sum(axis=2) / np.maximum(totals, 1e-300), totals


def handicap(record: Any, sample: Batch) -> float:
    if not record.root.has("narrows"):
        return 0.0
    return float(handicaps(record, sample.frames, *_columns(record, sample)[1:])[0])


def raised_floors(record: Any, sample: Batch) -> Float64Array | None:
    """Least variances that widen the states which scattered values have drawn in, if any have."""
    if not record.root.has("narrows") or record.root.scope.min_variance is not None:
        return None
    emissions, logs, posteriors = _columns(record, sample)
    collapses = list(_collapses(record, sample.frames, logs, posteriors))
    scattered, counts = (
        [collapse.state for collapse in collapses if not collapse.lasting],
        posteriors.sum(axis=(0, 2)),
    )
    sound = np.setdiff1d(np.flatnonzero(counts > FEW / 2), [collapse.state for collapse in collapses])
    if not scattered or not len(sound):
        return None
    forms = emissions.given(Frames.of(sample, len(sample.frames) - 1)).linear_forms(record.order)
    variances = _variances(forms[:: len(forms) // len(counts)], sample.frames, posteriors[..., 0])
    pooled = counts[sound] @ variances[sound] / counts[sound].sum()
    floors = np.minimum(RAISED * pooled, variances[sound].min(axis=0))
    floors *= (variances[scattered] < 0.5 * floors).any(axis=0)
    return floors if floors.any() else None


def _variances(forms: list[Any], frames: FloatArray, weights: Float64Array) -> Float64Array:
    """(columns, features): each one's own, or else that of its frames."""
    if None not in forms:
        return np.array([form[0].covs.diagonal() for form in forms])
    seen, values = ~np.isnan(frames), np.nan_to_num(frames)
    counts = np.maximum(weights.T @ seen, 1e-300)
    means = weights.T @ values / counts
    return (
        np.array([own @ (seen * (values - mean) ** 2) for own, mean in zip(weights.T, means, strict=True)])
        / counts
    )
