"""A linear-Gaussian system's parameters, their checks, and the form that the Kalman kernel takes them in."""

import zlib
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dsyev

from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.dispatch import kernel
from thmm_ext.inference.kalman.stationary import Stationary
from thmm_ext.inference.validation import as_array

ROUNDING = 1e-6  # the asymmetry or negative eigenvalue that a correlation matrix may owe to float32
TABLE_STEPS = 4096
TABLE_BYTES = 1 << 27
# A direction of a diffuse state that no frame determines gets a deviation of this, or of its inverse to show
# where the variance is infinite. Nothing else depends on it.
UNSEEN = 2.0**-100


class Matrices(NamedTuple):
    """z_1 ~ N(m, P), z_t = F z_t-1 + b + N(0, Q), x_t = H z_t + d + N(0, R), under pykalman's names."""

    transition_matrices: Float64Array  # F
    observation_matrices: Float64Array  # H
    transition_covariance: Float64Array  # Q
    observation_covariance: Float64Array  # R
    transition_offsets: Float64Array  # b
    observation_offsets: Float64Array  # d
    initial_state_mean: Float64Array  # m
    initial_state_covariance: Float64Array  # P


NAMES = Matrices._fields
AXES = dict(zip(NAMES, ["nn", "dn", "nn", "dd", "n", "d", "n", "nn"], strict=True))
COVARIANCES = tuple(name for name in NAMES if name.endswith("covariance"))
FIRST_STATE = NAMES[-2:]


def as_parameter(name: str, value: Any) -> Float64Array:
    """A float64 copy. As in pykalman, a number may stand for a matrix, and a row for a matrix of one row."""
    try:
        array = as_array(value).astype(np.float64, order="C", casting="same_kind")
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a regular array of real numbers.") from None
    if array.size == 0:
        raise ValueError(f"{name} is empty. Pass None to have it taken from the data.")
    if array.ndim > len(AXES[name]):
        raise ValueError(
            f"{name} has shape {array.shape}, as if it varied with time, but must be the same at every frame."
        )
    return np.array(array, ndmin=len(AXES[name]))


@cache
def _shapes(n_states: int, n_features: int | None) -> list[tuple[int | None, ...]]:
    return [tuple(n_states if axis == "n" else n_features for axis in AXES[name]) for name in NAMES]


def check_entries(name: str, value: Float64Array, n_states: int, n_features: int | None) -> None:
    if value.shape != (shape := _shapes(n_states, n_features)[NAMES.index(name)]):
        sizes = f"{n_states} states" + (f" and {n_features} features" if "d" in AXES[name] else "")
        raise ValueError(f"{name} has shape {value.shape}, but with {sizes} it must have shape {shape}.")
    if not np.isfinite(value).all():
        raise ValueError(f"{name} holds {value[~np.isfinite(value)][0]}, but must be finite.")


def eigh(matrix: Float64Array) -> tuple[Float64Array, Float64Array]:
    """As numpy's, whose algorithm wakes BLAS threads from 26 rows up and then takes many times as long."""
    return dsyev(matrix)[:2] if len(matrix) <= 128 else np.linalg.eigh(matrix)


@cache
def identity(size: int) -> Float64Array:
    (matrix := np.eye(size)).setflags(write=False)
    return matrix


def factor(name: str, covariance: Float64Array) -> Float64Array:
    """L with L L' = `covariance`. Only the observation noise must be definite, and gets a triangular one."""
    if not (covariance == covariance.T).all():
        deviations = np.sqrt(np.abs(covariance.diagonal()))
        if (np.abs(covariance - covariance.T) > ROUNDING * np.outer(deviations, deviations)).any():
            raise ValueError(f"{name} is not symmetric, as a covariance matrix must be.")
        covariance = (covariance + covariance.T) / 2
    root, singular = dpotrf(covariance, lower=True)
    if not singular:
        return root
    # Scaled to correlations, so that a small variance is not lost beside a large one.
    deviations = np.sqrt(np.abs(covariance.diagonal()))
    scale = np.where(deviations > 0, deviations, deviations.max() or 1)
    values, vectors = eigh(covariance / np.outer(scale, scale))
    if values[0] < -ROUNDING:
        raise ValueError(
            f"{name} has a negative variance in some direction, so it is not a covariance matrix."
        )
    if name == "observation_covariance":
        raise ValueError(
            f"{name} is singular, but must be positive definite. Add a small variance to its diagonal."
        )
    return deviations[:, None] * vectors * np.sqrt(np.where(values > 1e-15 * len(values), values, 0))


class System:
    """Checked parameters, ready for inference. Threads may share one.

    The kernel works on z - m, so that a state far from zero costs no digits. With `initial="stationary"`, m and P
    are replaced; with "diffuse", P is not used, and m is only that origin.
    """

    def __init__(
        self, parameters: Matrices, n_states: int, n_features: int, initial: str | None = None
    ) -> None:
        sound = [value.shape for value in parameters] == _shapes(n_states, n_features)
        if not (sound and np.isfinite(np.concatenate(parameters, axis=None)).all()):
            for name, value in zip(NAMES, parameters, strict=True):
                check_entries(name, value, n_states, n_features)
        if initial == "stationary":
            self.stationary = Stationary(parameters.transition_matrices)
            parameters = parameters._replace(
                initial_state_mean=self.stationary.summed(parameters.transition_offsets),
                initial_state_covariance=self.stationary.spread(parameters.transition_covariance),
            )
        self.parameters, self.n_states, self.n_features = parameters, n_states, n_features
        self.initial, self.diffuse = initial, initial == "diffuse"
        self.kernel = kernel("kalman", np.float64, max(2 * n_states, n_features))
        self.process, self.noise = (factor(name, getattr(parameters, name)) for name in COVARIANCES[:2])
        self.start = UNSEEN * identity(n_states) if self.diffuse else factor(NAMES[-1], parameters[-1])

        self.origin = parameters.initial_state_mean
        origin = self.origin.astype(np.longdouble)
        drift = (parameters.transition_matrices - identity(n_states)) @ origin + parameters.transition_offsets
        centre = parameters.observation_matrices @ origin + parameters.observation_offsets
        self.drift = drift.astype(np.float64)
        self.centre = np.array([centre, centre - centre.astype(np.float64)], np.float64)
        self._most_steps = max(min(TABLE_STEPS, TABLE_BYTES // (128 * (n_states + 2) ** 2)), 1)
        self._filter: Any = None

    @cached_property
    def widened(self) -> "System":
        """The same diffuse system, in which what stays undetermined has a huge variance in place of none."""
        twin = System(self.parameters, self.n_states, self.n_features, self.initial)
        twin.start = identity(self.n_states) / UNSEEN
        return twin

    def checksum(self) -> int:
        return zlib.crc32(b"".join(value.tobytes() for value in self.parameters), self.diffuse)

    def filter_for(self, length: int) -> Any:
        """The kernel's filter, its gains tabulated for `length` frames, or until steady, or to the limit."""
        found, steps = self._filter, min(length, self._most_steps)
        if found is None or (not found.steady and found.steps < steps):
            steps = steps if found is None else min(max(steps, 2 * found.steps), self._most_steps)
            F, H = self.parameters[:2]
            found = self.kernel.Filter(
                F,
                self.drift,
                self.process,
                self.start,
                H,
                self.centre,
                self.noise,
                steps,
                self.diffuse * len(F),
            )
            self._filter = found
        return found
