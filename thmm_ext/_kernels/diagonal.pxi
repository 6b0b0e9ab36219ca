# Gaussians with diagonal covariance.
#
# Both kernels take x - mean directly, so they lose nothing however far the data lies from zero or the
# components from each other. Parameters are (vectors of components, features, 4, LANES): the mean as a real,
# 1 / (sqrt(2) sigma), the rest of the mean times that, and the log of the normaliser.

cdef enum:
    FRAME_BLOCK = 64  # frames summed in the working precision before they are added in double

cdef enum:
    NEAR = 0  # every mean is within a few deviations of zero, so "the rest of the mean" is all of it
    FAR = 1
    GAPS = 2

FORMS = {"near": NEAR, "far": FAR, "gaps": GAPS}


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


def diagonal_densities(
    const real[:, ::1] frames, const real[:, :, :, ::1] parameters, const real[::1] constants, str form,
    real[:, ::1] out,
):
    """Write each frame's log density under each component. The form "gaps" leaves NaNs out."""
    cdef index n = frames.shape[0], d = frames.shape[1], columns = parameters.shape[0] * LANES
    cdef const real* x = &frames[0, 0]
    cdef const real* p = &parameters[0, 0, 0, 0]
    cdef int chosen = FORMS[form]
    cdef unsigned flags
    if parameters.shape[1] != d or out.shape[0] < n or out.shape[1] < columns:
        raise ValueError("the frames, parameters and output do not fit each other")
    with nogil:
        flags = flush_denormals()
        if chosen == NEAR:
            diagonal_rows(NEAR, n, d, columns, x, p, &constants[0], &out[0, 0], out.shape[1])
        elif chosen == FAR:
            diagonal_rows(FAR, n, d, columns, x, p, &constants[0], &out[0, 0], out.shape[1])
        else:
            diagonal_rows(GAPS, n, d, columns, x, p, &constants[0], &out[0, 0], out.shape[1])
        restore_denormals(flags)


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


def diagonal_moments(
    const real[:, ::1] frames, const real[:, :, :, ::1] parameters, const real[:, ::1] weights, bint gaps,
    double[:, :, :, ::1] sums,
):
    """Add the weighted sums of 1, x - mean and (x - mean)**2 to (vectors, features, 3, LANES)."""
    cdef index n = frames.shape[0], d = frames.shape[1], stride = weights.shape[1], t, v, found
    cdef index rows[FRAME_BLOCK]
    cdef unsigned flags
    if parameters.shape[1] != d or weights.shape[0] < n or stride < parameters.shape[0] * LANES:
        raise ValueError("the frames, parameters and weights do not fit each other")
    with nogil:
        flags = flush_denormals()
        for t from 0 <= t < n by FRAME_BLOCK:
            for v in range(parameters.shape[0]):
                found = weighted_rows(&weights[t, v * LANES], stride, min(n - t, <index>FRAME_BLOCK), rows)
                if found and gaps:
                    moments_block(
                        True, found, rows, d, &frames[t, 0], &parameters[v, 0, 0, 0], &weights[t, v * LANES],
                        stride, &sums[v, 0, 0, 0],
                    )
                elif found:
                    moments_block(
                        False, found, rows, d, &frames[t, 0], &parameters[v, 0, 0, 0], &weights[t, v * LANES],
                        stride, &sums[v, 0, 0, 0],
                    )
        restore_denormals(flags)
