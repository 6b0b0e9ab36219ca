"""Reading and writing the parameters of stock Normals and stacks of them, for the two Gaussian groups."""

from typing import Any, NamedTuple

import numpy as np

from thmm_ext.emissions import stock
from thmm_ext.emissions.floors import placeholder_moments
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Settings
from thmm_ext.emissions.stack import NormalStack, size_of
from thmm_ext.inference.batch import Float64Array


class Holds(NamedTuple):
    """What each column keeps of its old parameters, as (columns, 1)."""

    means: Float64Array  # 1 if frozen, else its inertia
    covs: Float64Array
    min_cov: Float64Array


def read(leaf: Any, name: str, full: bool) -> tuple[Float64Array, Float64Array]:
    """Means (size, d), and variances (size, d) or, if `full`, covariances (size, d, d)."""
    if isinstance(leaf, NormalStack):
        assert leaf.means is not None and leaf.covs is not None
        return leaf.means, leaf.covs if full else leaf.covs.reshape(leaf.means.shape)
    means, covs = stock.values(leaf.means), stock.values(leaf.covs)
    d, kind = len(means), leaf.covariance_type
    shapes: dict[str, list[Any]] = {"full": [(d, d)], "diag": [(d,)], "sphere": [(), (1,), (d,)]}
    if covs.shape not in shapes.get(kind, []):
        raise ValueError(
            f"{name} has covariance_type={kind!r} and {d} means, but covs of shape {covs.shape}."
        )
    return means[None], covs[None] if full else np.broadcast_to(covs.reshape(-1), (1, d))


def write(leaves: list[Any], means: Float64Array, covs: Float64Array) -> None:
    first = 0
    for leaf in leaves:
        own_means, own_covs = means[first : first + size_of(leaf)], covs[first : first + size_of(leaf)]
        first += len(own_means)
        if leaf.covariance_type == "full" and covs.ndim == 2:
            own_covs = own_covs[:, :, None] * np.eye(covs.shape[1])
        if isinstance(leaf, NormalStack):
            leaf.__dict__.update(means=own_means.copy(), covs=own_covs.copy())
        elif leaf.covariance_type == "sphere":
            shape = () if leaf.covs is None else leaf.covs.shape
            stock.assign_normal(leaf, own_means[0], np.full(shape, own_covs.mean()))
        else:
            stock.assign_normal(leaf, own_means[0], own_covs[0])


def allocate(leaf: Any, frames: Frames) -> None:
    if "moments" not in frames.memo:
        frames.memo["moments"] = placeholder_moments(frames.values)
    mean, variance = frames.memo["moments"]
    write([leaf], np.tile(mean, (size_of(leaf), 1)), np.tile(variance, (size_of(leaf), 1)))


def holds(leaves: list[Any], settings: Settings, mean: str = "means") -> Holds:
    rows = [
        [
            settings.keeps(leaf, mean),
            settings.keeps(leaf, "covs"),
            float(getattr(leaf, "min_cov", None) or 0.0),
        ]
        for leaf in leaves
    ]
    return Holds(*np.repeat(rows, [size_of(leaf) for leaf in leaves], axis=0).T[:, :, None])


def blend(old: Float64Array, new: Float64Array, kept: Float64Array) -> Float64Array:
    """`kept` of the old and the rest of the new; exactly the old where all is kept."""
    return np.where(kept == 1, old, new + kept * (old - new))
