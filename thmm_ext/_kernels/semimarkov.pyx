"""Semi-Markov recursions, all in logs: over a graph of scored segments, and over frames."""

cimport cython
from libc.math cimport INFINITY, exp, log, log1p
from libc.stdint cimport int16_t, int32_t, int64_t, uint64_t
from libcpp.vector cimport vector

import numpy as np

ctypedef Py_ssize_t index


cdef inline double log_add(double a, double b) noexcept nogil:
    if a < b:
        a, b = b, a
    return a + log1p(exp(b - a)) if b - a > -40 else a  # the test also fails where both are -inf


include "hsmm/lattice.pxi"
include "hsmm/frames.pxi"
include "hsmm/search.pxi"
