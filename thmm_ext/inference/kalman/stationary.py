"""The stationary distribution of z_t = F z_t-1 + b + N(0, Q)."""

import math

import numpy as np
from scipy.linalg.lapack import dgeev, dgesv

from thmm_ext.inference.batch import Float64Array


def radius(matrix: Float64Array) -> float:
    """The size of the largest eigenvalue."""
    return float(np.hypot(*dgeev(matrix, compute_vl=False, compute_vr=False)[:2]).max())


class Stationary:
    """The sums over all powers of a stable F. The mean is `summed(b)`, and the covariance `spread(Q)`."""

    def __init__(self, F: Float64Array) -> None:
        if not (size := radius(F)) < 1:
            raise ValueError(
                f"transition_matrices has an eigenvalue of size {size:.6g}, so the state has no stationary "
                'distribution. Keep all below 1, or use initial="diffuse".'
            )
        terms = len(F) + math.log(1e-12) / math.log(max(size, 0.01))
        self._powers = [F]  # F, F², F⁴, ...: each doubles the terms, and none subtracts a covariance
        for _ in range(int(math.log2(terms))):
            self._powers.append(self._powers[-1].dot(self._powers[-1]))

    def summed(self, vector: Float64Array, transposed: bool = False) -> Float64Array:
        """The sum of F^k v."""
        gap = np.eye(len(vector)) - self._powers[0]
        return dgesv(gap.T if transposed else gap, vector)[2]

    def spread(self, matrix: Float64Array, transposed: bool = False) -> Float64Array:
        """The sum of F^k M F'^k, for a symmetric M."""
        for power in self._powers:
            power = power.T if transposed else power
            matrix = matrix + power.dot(matrix).dot(power.T)
        return (matrix + matrix.T) / 2
