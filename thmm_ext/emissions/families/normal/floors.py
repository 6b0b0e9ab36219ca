"""Bringing given variances within their absolute floors, so that the first update cannot lower the objective."""

import numpy as np

from thmm_ext.emissions.families.normal.diagonal import Gaussians
from thmm_ext.emissions.families.normal.scatter import floored
from thmm_ext.inference.batch import Float64Array
from thmm_ext.parameters.reader import Record


def within_floors(parameters: Record) -> Record:
    """The record with every variance that is not frozen at least `min_variance` and `min_cov`."""
    raised: dict[int, Float64Array] = {}
    for node in parameters.root.walk():
        least, absolute = node.settings.get("min_cov"), node.scope.min_variance
        if (least is absolute is None) or not issubclass(node.kind, Gaussians):
            continue
        floor, slot = np.maximum(absolute or (0.0,), float(least or 0.0)), node.slots["covs"]
        old = raised.get(slot, parameters.values[slot])
        if floor.any() and parameters.slots[slot].inertia < 1:
            form = node.settings["covariance_type"]
            new = _raised(old, floor.max(keepdims=True) if form == "sphere" else floor, form == "full")
            raised |= {} if np.array_equal(new, old) else {slot: new}
    return parameters.replace(raised) if raised else parameters


def _raised(covs: Float64Array, floor: Float64Array, full: bool) -> Float64Array:
    """Invalid ones stay as they are, for their family to refuse."""
    if not full or covs.size == 1:
        return np.where(
            covs > 0, np.maximum(covs, floor if covs.shape[-1:] == floor.shape else floor.max()), covs
        )
    stacked = covs.reshape(-1, *covs.shape[-2:])
    if not (np.isfinite(covs).all() and np.linalg.eigvalsh(stacked).min() > 0):
        return covs
    floors = np.broadcast_to(np.maximum(floor, 1e-13 * np.einsum("kii->ki", stacked)), stacked.shape[:2])
    return floored(stacked, floors, stacked, np.zeros(len(stacked), bool)).reshape(covs.shape)
