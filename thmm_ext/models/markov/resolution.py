"""The least variances that data can show. They come from the data alone, so that fits of it can be compared."""

import numpy as np

from thmm_ext.inference.batch import Batch, Float64Array, FloatArray

MOST_FRAMES = 10_000  # that are looked at
ON_LEVELS = 0.9  # the share of a feature's values that must be repeats, for an uneven grid to count as one
FLICKERS = (
    0.05  # the share of steps at which two or three levels must change, to be noise rather than regimes
)
RUN = 5  # equal values in a row, which show a stretch with no noise at all
STILL = 1e-4  # of a feature's squared median step: the variance of such a stretch


def least_variances(sample: Batch, coupled: bool) -> Float64Array | None:
    """(features,), or None where the data sets no limit. `coupled` is whether any covariance is a full matrix."""
    frames = sample.frames[:MOST_FRAMES]
    floors, few = np.zeros(frames.shape[1]), np.sort(frames[:: len(frames) // 128 + 1], axis=0)
    repeating = (few[1:] == few[:-1]).any(axis=0) | (frames[RUN - 1 :] == frames[: 1 - RUN]).any(axis=0)
    collinear = coupled and _are_collinear(frames)
    for i in np.flatnonzero(repeating | collinear):
        values = frames[~np.isnan(frames[:, i]), i].astype(np.float64)
        if not len(changes := np.flatnonzero(steps := np.diff(values))):
            continue
        # At step² / 2π a Gaussian's peak is the probability of a whole cell.
        floors[i] = _grid_step(values, len(changes), alone=frames.shape[1] == 1) ** 2 / (2 * np.pi)
        if not floors[i] and (collinear or np.diff(changes, prepend=-1, append=len(steps)).max() >= RUN):
            floors[i] = STILL * np.median(np.abs(steps[changes])) ** 2
    return floors if floors.any() else None


def _grid_step(values: Float64Array, n_changes: int, alone: bool) -> float:
    """The spacing that the values were rounded to, or 0."""
    levels, counts = np.unique(values, return_counts=True)
    gaps = np.sort(np.diff(levels))
    if len(gaps) >= 3 and gaps[2] < 1.01 * gaps[0]:
        return gaps[0]
    if len(gaps) < 3:  # as a flag beside other features is, or a coarse rating
        noisy = n_changes >= max(FLICKERS * len(values), 10) and gaps[-1] < 1.01 * gaps[0]
        return gaps[0] if noisy and (len(gaps) == 2 or not alone) else 0.0
    # A few values lie off the grid, as those filled in do, or it was transformed.
    repeated = counts > 1
    if (
        repeated.sum() >= 4
        and counts[repeated].sum() > ON_LEVELS * len(values)
        and n_changes > FLICKERS * len(values)
    ):
        return float(np.quantile(np.diff(levels[repeated]), 0.4))
    return 0.0


def _are_collinear(frames: FloatArray) -> bool:
    whole = frames[~np.isnan(frames).any(axis=1)][: 10 * frames.shape[1] + 100].astype(np.float64)
    varying = (whole := whole - whole[:1])[:, whole.any(axis=0)]
    if not 1 < varying.shape[1] < len(varying):
        return False
    values = np.linalg.svd(
        varying / np.median(np.abs(varying) + 1e-6 * np.abs(varying).mean(axis=0), axis=0), compute_uv=False
    )
    return bool(values[-1] < 1e-6 * np.sqrt(len(varying)))
