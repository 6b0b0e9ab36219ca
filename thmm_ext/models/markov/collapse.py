"""Telling a state that has shrunk onto a few values, where the likelihood has no bound, from one that is narrow."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from thmm_ext.emissions.frames import Frames
from thmm_ext.inference.batch import FLOAT64, Batch, Float64Array, FloatArray
from thmm_ext.inference.hmm import recursions
from thmm_ext.parameters.record import Node, Parameters

NARROW = 2.0  # nats of entropy below the typical state's: a deviation of about a seventh
FEW = 5.0  # distinct values for each feature's mean and variance
REPEATED = 2.0  # a feature with fewer distinct values than this, in effect, repeats one
MARGIN = 5.0  # nats by which a collapsed fit must still lead, once it has lost what the collapse gave it
LASTING = 5.0  # frames. A state that stays on one value so long is a regime, such as a machine that is off
RAISED = 0.05  # of the other states' variance: the floor for one that scattered repeats have drawn in
STILL = 1e-4  # of the median squared step between frames: the floor for such a regime


class Collapse(NamedTuple):
    state: int
    member: int
    unearned: float  # nats that its frames would lose under a state of typical width


def rounding_variances(sample: Batch) -> Float64Array | None:
    """For features that are rounded to a grid, step² / 2π, at which a Gaussian's peak is the whole cell's
    probability. None if no feature is."""
    frames = sample.frames
    few = np.sort(frames[:: len(frames) // 128 + 1], axis=0)
    floors = np.zeros(frames.shape[1])
    for i in np.flatnonzero((few[1:] == few[:-1]).any(axis=0)):
        steps = np.sort(np.diff(np.unique(frames[~np.isnan(frames[:, i]), i]).astype(np.float64)))
        if len(steps) >= 3 and steps[2] < 1.01 * steps[0]:  # two or three levels are no sign of a grid
            floors[i] = steps[0] ** 2 / (2 * np.pi)
    return floors if floors.any() else None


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
    # The typical state is the heaviest of those that are wider than this one.
    wider = np.where(peaks[:, None] > peaks[None], counts[None], -1.0)
    typical = np.take_along_axis(peaks, wider.argmax(axis=1), axis=0)
    lead = np.where(wider.max(axis=1) > 0, peaks - typical, 0.0)
    few = FEW + record.order * values.shape[1]
    for state, member in np.argwhere((lead > NARROW) & (counts > 0.5)):
        rows = np.flatnonzero(posteriors[:, state, member] > 1e-3)
        weights, densities = posteriors[rows, state, member], logs[rows, state, member].round(6)
        if len(rows) and (_distinct(densities, weights) < few or _repeats(record, values[rows], weights)):
            yield Collapse(state, member, counts[state, member] * lead[state, member])


def handicaps(record: Any, values: FloatArray, logs: Float64Array, posteriors: Float64Array) -> Float64Array:
    """(members,): what to take from each one's log-likelihood before it is compared with a sound one."""
    taken = np.zeros(logs.shape[2])
    for collapse in _collapses(record, values, logs, posteriors):
        taken[collapse.member] += collapse.unearned + MARGIN
    return taken


def _columns(record: Any, sample: Batch) -> tuple[Any, Float64Array, Float64Array]:
    """The emissions of every component, with their log densities and posteriors, (frames, columns, 1)."""
    network = record.decoding(components=True)
    posteriors = recursions.smooth(
        network.chain, network.densities(sample, FLOAT64), sample.offsets
    ).occupancy
    logs = network.emissions.evaluate(Frames.of(sample), FLOAT64, 0)[:, : posteriors.shape[1]]
    n = posteriors.shape[1] if network.has_components else record.n_states
    return network.emissions, *by_state(n, logs[..., None], np.nan_to_num(posteriors)[..., None])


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
    """Least variances that widen the collapsed states, or None if there are none to widen."""
    if not record.root.has("narrows") or record.root.scope.min_variance is not None:
        return None
    emissions, logs, posteriors = _columns(record, sample)
    collapsed = [collapse.state for collapse in _collapses(record, sample.frames, logs, posteriors)]
    last = Frames.of(sample, len(sample.frames) - 1)
    if not collapsed or None in (forms := emissions.given(last).linear_forms(record.order)):
        return None
    weights = posteriors[..., 0]
    variances = np.array([form[0].covs.diagonal() for form in forms[:: len(forms) // weights.shape[1]]])
    counts, stays = weights.sum(axis=0), np.einsum("tj,tj->j", weights[1:], weights[:-1])
    sound = np.setdiff1d(np.flatnonzero(counts > 0.5), collapsed)
    if not len(sound):
        return None
    pooled, narrowest = counts[sound] @ variances[sound] / counts[sound].sum(), variances[sound].min(axis=0)
    # A regime's floor comes from the data alone, so that models of different sizes can be compared.
    still = np.minimum(STILL * _median_steps(sample.frames) ** 2, 0.01 * narrowest)
    lasting = counts[collapsed] > LASTING * (counts - stays)[collapsed]
    floors = np.where(lasting[:, None], still, np.minimum(RAISED * pooled, narrowest))
    floors = (floors * (variances[collapsed] < 0.5 * floors)).max(axis=0)
    return floors if floors.any() else None


def _median_steps(frames: FloatArray) -> Float64Array:
    """For each feature, among the steps from one frame to the next that change it."""
    steps = np.abs(np.diff(frames, axis=0))
    return np.array([np.median(own[own > 0]) if (own > 0).any() else 0.0 for own in steps.T])
