"""How small a variance may become."""

from typing import Any

import numpy as np

from thmm_ext.emissions.group import Settings
from thmm_ext.inference.batch import Float64Array, FloatArray

# The floor follows the variance within components, so that states far apart do not raise it. When every
# component has collapsed, it follows the variance of all the data.
OF_WITHIN, OF_TOTAL = 1e-6, 1e-14
OF_TYPICAL = 0.1  # over a component's frames: scant data cannot make it much sharper than what is typical
ROUNDING = 1e-28  # of the squared mean: a variance below this is rounding error


def placeholder_moments(values: FloatArray) -> tuple[Float64Array, Float64Array]:
    """Each feature's mean and variance. A constant gets a small variance that depends on its value alone."""
    seen = ~np.isnan(values)
    count = np.maximum(seen.sum(axis=0), 1)
    origin = np.nan_to_num(values[seen.argmax(axis=0), np.arange(values.shape[1])]).astype(np.float64)
    offsets = np.where(seen, values - origin, 0)
    mean = offsets.sum(axis=0) / count
    variance = np.maximum(np.einsum("ij,ij->j", offsets, offsets) / count - mean**2, 0)
    mean += origin
    return mean, np.where(variance > ROUNDING * mean**2, variance, OF_WITHIN * np.where(mean, mean**2, 1))


def variance_floor(
    counts: Float64Array, means: Float64Array, variances: Float64Array, old: Float64Array, settings: Settings
) -> Float64Array:
    """(components, features), from the statistics of the same shape."""
    if settings.min_variance is not None:
        return np.maximum(np.broadcast_to(settings.min_variance, old.shape), ROUNDING * means**2 + 1e-300)
    share = counts / np.maximum(counts.sum(axis=0), 1e-300)
    within, centre = (share * variances).sum(axis=0), (share * means).sum(axis=0)
    total = within + (share * (means - centre) ** 2).sum(axis=0)
    floor: Any = np.maximum(OF_WITHIN * within, OF_TOTAL * total)
    # A constant feature says nothing of its scale, so its variance stays.
    floor = np.where(total > ROUNDING * centre**2 + OF_TOTAL * old.min(axis=0) * 1e-10, floor, old)
    if settings.typical_variance is not None:
        floor = np.maximum(floor, OF_TYPICAL * settings.typical_variance / np.maximum(counts, 1))
    return floor


def is_movable(settings: Settings) -> bool:
    """Whether the floor must yield to an old variance below it, without which the objective could fall."""
    return settings.min_variance is None and not settings.starting


def floored_covariances(covs: Float64Array, floor: Float64Array, old: Float64Array | None) -> Float64Array:
    """The most likely covariances that are at least diag(floor), or as much of it as `old` is."""
    scale = np.sqrt(floor[:, :, None]) * np.sqrt(floor[:, None, :])
    try:
        np.linalg.cholesky(covs - scale * np.eye(covs.shape[1]))
        return covs
    except np.linalg.LinAlgError:
        pass
    eigenvalues, vectors = np.linalg.eigh(covs / scale)
    least = 1.0 if old is None else np.minimum(np.linalg.eigvalsh(old / scale)[:, :1], 1.0)
    least = np.maximum(least, 1e-13 * eigenvalues[:, -1:])  # beyond this a Cholesky factor does not exist
    raised = (vectors * np.maximum(least - eigenvalues, 0)[:, None, :]) @ vectors.transpose(0, 2, 1)
    return covs + scale * (raised + raised.transpose(0, 2, 1)) / 2
