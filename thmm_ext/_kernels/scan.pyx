"""The one pass over the data that the input checks need."""

include "simd/vector.pxi"


def scan(const real[::1] values):
    """Return the largest magnitude, NaN aside, and whether any value is NaN."""
    cdef index n = values.shape[0], i = 0
    cdef int k
    cdef vec x
    cdef vec top[4]
    cdef vec gaps[4]
    cdef real largest = 0, missing = 0
    with nogil:
        for k in range(4):
            top[k] = splat(0)
            gaps[k] = splat(0)
        while i + 4 * LANES <= n:
            for k in range(4):
                x = load(&values[i + k * LANES])
                top[k] = vmax(top[k], vmax(x, -x))
                gaps[k] = if_equal(x, x, gaps[k], splat(1))
            i += 4 * LANES
        for k in range(4):
            largest = max(largest, lane(across_max(top[k]), 0))
            missing += lane(across_max(gaps[k]), 0)
        while i < n:
            if values[i] != values[i]:
                missing = 1
            else:
                largest = max(largest, values[i], -values[i])
            i += 1
    return largest, missing > 0
