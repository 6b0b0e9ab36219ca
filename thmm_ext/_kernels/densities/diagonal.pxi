# Gaussians with diagonal covariance.
#
# Both kernels take x - mean directly, so they lose nothing however far the data lies from zero or the
# components from each other. Parameters are (vectors of components, features, 4, LANES): the mean as a real,
# 1 / (sqrt(2) sigma), the rest of the mean times that, and the log of the normaliser.

from libc.math cimport M_PI, fabs, log, sqrt

import numpy as np

cdef enum:
    FRAME_BLOCK = 64  # frames summed in the working precision before they are added in double

cdef enum:
    NEAR = 0  # every mean is within a few deviations of zero, so "the rest of the mean" is all of it
    FAR = 1
    GAPS = 2


cdef inline void diagonal_tile(
    int form, int rows, int vectors, index d, const real* x, const real* parameters, const real* constants,
    real* out, index stride,
) noexcept nogil:
    cdef vec total[16]
    cdef vec value, u
    cdef const real* p
    cdef int r, c
    cdef index i
    for r in range(rows):
        for c in range(vectors):
            total[r * vectors + c] = splat(0) if form == GAPS else load(constants + c * LANES)
    for i in range(d):
        for r in range(rows):
            value = splat(x[r * d + i])
            for c in range(vectors):
                p = parameters + (c * d + i) * 4 * LANES
                u = (value if form == NEAR else value - load(p)) * load(p + LANES) - load(p + 2 * LANES)
                if form == GAPS:
                    u = if_equal(value, value, load(p + 3 * LANES) - u * u, splat(0))
                    total[r * vectors + c] = total[r * vectors + c] + u
                else:
                    total[r * vectors + c] = total[r * vectors + c] - u * u
    for r in range(rows):
        for c in range(vectors):
            store(out + r * stride + c * LANES, total[r * vectors + c])


cdef inline void diagonal_panel(
    int form, int vectors, index frames, index d, const real* x, const real* parameters,
    const real* constants, real* out, index stride,
) noexcept nogil:
    cdef index t = 0
    while t + 8 <= frames:
        diagonal_tile(form, 8, vectors, d, x + t * d, parameters, constants, out + t * stride, stride)
        t += 8
    while t < frames:
        diagonal_tile(form, 1, vectors, d, x + t * d, parameters, constants, out + t * stride, stride)
        t += 1


cdef inline void diagonal_rows(
    int form, index frames, index d, index columns, const real* x, const real* parameters,
    const real* constants, real* out, index stride,
) noexcept nogil:
    cdef index t, c, n
    for t from 0 <= t < frames by FRAME_BLOCK:
        n, c = min(frames - t, <index>FRAME_BLOCK), 0
        while sizeof(vec) == 64 and c + 2 * LANES <= columns:
            diagonal_panel(form, 2, n, d, x + t * d, parameters + c * d * 4, constants + c, out + c, stride)
            c += 2 * LANES
        while c < columns:
            diagonal_panel(form, 1, n, d, x + t * d, parameters + c * d * 4, constants + c, out + c, stride)
            c += LANES
        out += FRAME_BLOCK * stride


cdef inline void moments_tile(
    bint gaps, int features, index frames, const index* rows, index d, const real* x, const real* parameters,
    const real* weights, index stride, double* sums,
) noexcept nogil:
    cdef vec count[8]
    cdef vec first[8]
    cdef vec second[8]
    cdef vec weight, offset, moved
    cdef int i
    cdef index t
    for i in range(features):
        count[i], first[i], second[i] = splat(0), splat(0), splat(0)
    for t in range(frames):
        weight = load(weights + rows[t] * stride)
        for i in range(features):
            offset = splat(x[rows[t] * d + i]) - load(parameters + i * 4 * LANES)
            if gaps:
                count[i] = count[i] + if_equal(offset, offset, weight, splat(0))
                offset = if_equal(offset, offset, offset, splat(0))
            elif i == 0:
                count[0] = count[0] + weight
            moved = weight * offset
            first[i] = first[i] + moved
            second[i] = second[i] + moved * offset
    for i in range(features):
        tally(sums + 3 * i * LANES, count[i if gaps else 0])
        tally(sums + (3 * i + 1) * LANES, first[i])
        tally(sums + (3 * i + 2) * LANES, second[i])


cdef inline void moments_block(
    bint gaps, index frames, const index* rows, index d, const real* x, const real* parameters,
    const real* weights, index stride, double* sums,
) noexcept nogil:
    cdef index i = 0
    while sizeof(vec) == 64 and not gaps and i + 8 <= d:
        moments_tile(
            gaps, 8, frames, rows, d, x + i, parameters + i * 4 * LANES, weights, stride, sums + i * 3 * LANES
        )
        i += 8
    while i + 4 <= d:
        moments_tile(
            gaps, 4, frames, rows, d, x + i, parameters + i * 4 * LANES, weights, stride, sums + i * 3 * LANES
        )
        i += 4
    x, parameters, sums = x + i, parameters + i * 4 * LANES, sums + i * 3 * LANES
    if d - i == 3:
        moments_tile(gaps, 3, frames, rows, d, x, parameters, weights, stride, sums)
    elif d - i == 2:
        moments_tile(gaps, 2, frames, rows, d, x, parameters, weights, stride, sums)
    elif d - i == 1:
        moments_tile(gaps, 1, frames, rows, d, x, parameters, weights, stride, sums)


cdef inline index weighted_rows(const real* weights, index stride, index frames, index* rows) noexcept nogil:
    """List the frames on which a vector of components has any weight, and return how many they are."""
    cdef index t, found = 0
    for t in range(frames):
        rows[found] = t
        found += lane(across_max(load(weights + t * stride)), 0) > 0
    return found


@cython.final
cdef class DiagonalBank:
    """Gaussians laid out for the two kernels, from (components, features) means and variances.

    Without `normalized` the densities lack their constants, which would round small distances away.
    """

    cdef Arena arena
    cdef real* far
    cdef real* near  # as `far` with all of the mean in its third row, which saves a third of the work; or NULL
    cdef real* constants
    cdef index n, d
    cdef readonly index width
    cdef readonly object centres  # the means as reals, about which the moments are taken

    def __init__(self, const double[:, :] means, const double[:, :] variances, bint normalized=True):
        cdef index n = means.shape[0], d = means.shape[1], k, j, at
        cdef double scale, logs, total, reach = 0
        if variances.shape[0] != n or variances.shape[1] != d:
            raise ValueError("the means and variances do not fit each other")
        self.n, self.d, self.width, self.arena, self.centres = n, d, padded(n), Arena(), np.empty((n, d))
        self.far, self.near = self.arena.reals(4 * d * self.width), self.arena.reals(4 * d * self.width)
        self.constants = self.arena.reals(self.width)
        cdef double[:, ::1] centres = self.centres
        for k in range(n):
            total = 0
            for j in range(d):
                at, scale = (k // LANES * d + j) * 4 * LANES + k % LANES, sqrt(0.5 / variances[k, j])
                logs = -0.5 * log(2 * M_PI * variances[k, j]) if normalized else 0
                centres[k, j] = self.near[at] = self.far[at] = <real>means[k, j]
                self.near[at + LANES] = self.far[at + LANES] = scale
                self.far[at + 2 * LANES] = (means[k, j] - centres[k, j]) * scale
                self.near[at + 2 * LANES] = means[k, j] * scale
                self.near[at + 3 * LANES] = self.far[at + 3 * LANES] = logs
                total, reach = total + logs, max(reach, fabs(means[k, j] * scale))
            self.constants[k] = total
        if not reach < (16 if SINGLE else 1e3):  # a mean so many deviations from zero costs as many roundings
            self.near = NULL

    def densities(self, const real[:, ::1] frames, bint gaps, real[:, ::1] out):
        """Write each frame's log density under each component, leaving NaNs out if there are `gaps`."""
        cdef index n = frames.shape[0], d = self.d
        cdef const real* x = &frames[0, 0]
        cdef unsigned flags
        if frames.shape[1] != d or out.shape[0] < n or out.shape[1] < self.width:
            raise ValueError("the frames, parameters and output do not fit each other")
        with nogil:
            flags = flush_denormals()
            if gaps:
                diagonal_rows(GAPS, n, d, self.width, x, self.far, self.constants, &out[0, 0], out.shape[1])
            elif self.near != NULL:
                diagonal_rows(NEAR, n, d, self.width, x, self.near, self.constants, &out[0, 0], out.shape[1])
            else:
                diagonal_rows(FAR, n, d, self.width, x, self.far, self.constants, &out[0, 0], out.shape[1])
            restore_denormals(flags)

    def add_moments(self, sums, const real[:, ::1] frames, bint gaps, const real[:, ::1] weights):
        """`sums`, or zeros for None, plus the weighted sums of 1, x - centre and its square, by lane."""
        cdef index n = frames.shape[0], d = self.d, stride = weights.shape[1], t, c, found
        cdef index rows[FRAME_BLOCK]
        cdef unsigned flags
        sums = np.zeros(3 * d * self.width) if sums is None else sums
        cdef double[::1] out = sums
        if frames.shape[1] != d or weights.shape[0] < n or stride < self.width or len(out) != 3 * d * self.width:
            raise ValueError("the frames, parameters and weights do not fit each other")
        with nogil:
            flags = flush_denormals()
            for t from 0 <= t < n by FRAME_BLOCK:
                for c from 0 <= c < self.width by LANES:
                    found = weighted_rows(&weights[t, c], stride, min(n - t, <index>FRAME_BLOCK), rows)
                    if found and gaps:
                        moments_block(
                            True, found, rows, d, &frames[t, 0], self.far + 4 * d * c, &weights[t, c], stride,
                            &out[3 * d * c],
                        )
                    elif found:
                        moments_block(
                            False, found, rows, d, &frames[t, 0], self.far + 4 * d * c, &weights[t, c], stride,
                            &out[3 * d * c],
                        )
            restore_denormals(flags)
        return sums

    def moments(self, const double[::1] sums):
        """What `add_moments` returned, as (components, features, 3)."""
        cdef index k, i
        result = np.empty((self.n, self.d, 3))
        cdef double[:, :, ::1] out = result
        for k in range(self.n):
            for i in range(3 * self.d):
                out[k, i // 3, i % 3] = sums[(k // LANES * 3 * self.d + i) * LANES + k % LANES]
        return result
