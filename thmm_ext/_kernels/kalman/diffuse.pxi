# The first frames under a diffuse start: the first `flat` values of x have a flat prior, not a standard normal one.
#
# A flat direction absorbs all other variance along it, so x still has n values, and a step leaves the same
# arrays as any other: the means and the smoother need not know. Flat rows are only ever rotated among
# themselves, so the log-likelihood is the limit of that under P = kI, plus half log k for each direction seen.

from libc.math cimport hypot

cdef double CANCELLED = 1e-10  # a sum that keeps less than this share of its terms is an exact zero
cdef double WEIGHTLESS = 1e50  # beside a frame that weighs this many times as much, a prior is lost in rounding


cdef inline real clean_dot(const real* a, index a_step, const real* b, index b_step, index count) noexcept nogil:
    cdef real total = 0, size = 0
    cdef index i
    for i in range(count):
        total += a[i * a_step] * b[i * b_step]
        size += fabs(a[i * a_step] * b[i * b_step])
    return 0 if fabs(total) < CANCELLED * size else total


cdef void rotate(real* kept, real* cleared, index width, real a, real b) noexcept nogil:
    """Rotate two rows, so that a quantity that is a in `kept` and b in `cleared` becomes 0 in `cleared`."""
    cdef real turn[3]
    cdef real pair[2]
    cdef index j
    turn[0] = b / hypot(a, b)
    turn[1] = a / hypot(a, b)
    turn[2] = -turn[0]
    for j in range(width):
        pair[0], pair[1] = cleared[j], kept[j]
        kept[j] = clean_dot(turn, 1, pair, 1, 2)
        cleared[j] = clean_dot(turn + 1, 1, pair, 1, 2)


cdef index split_flat(const System* s, Work* work, const real* S, index flat, index k) noexcept nogil:
    """Rotate the flat rows of [S | I] into `work.turned`. Those that this frame misses come first: count them."""
    cdef index n = s.n, row = 2 * s.n, i, j, skipped = 0
    cdef real* last
    cdef real seen
    memset(work.turned, 0, flat * row * sizeof(real))
    copy_block(work.turned, row, S, s.wb, flat, n)
    for i in range(flat):
        work.turned[i * row + n + i] = 1
    for j in range(s.d):
        if skipped < k and work.missing[skipped] == j:
            skipped += 1
        elif flat:
            last = work.turned + (flat - 1) * row
            for i in range(flat - 1):
                seen = clean_dot(work.turned + i * row, 1, s.H + j, s.wd, n)
                if seen != 0:
                    rotate(last, work.turned + i * row, row, clean_dot(last, 1, s.H + j, s.wd, n), seen)
            flat -= clean_dot(last, 1, s.H + j, s.wd, n) != 0
    return flat


cdef real drop_priors(const System* s, Work* work, index flat, index unseen, index rows, index k) noexcept nogil:
    """Put A in terms of the rotated x, with no weight on the prior of the flat values that the frame sees.

    Its block for inv(U)' takes the way back to the x of S. Returns what this adds to the log-determinant.
    """
    cdef index n = s.n, wa = work.wa, i, j
    cdef real* column = work.scratch
    cdef const real* turn
    cdef real scale, added = 0
    triangularise(work, work.A, wa, rows, wa, k)
    for j in range(flat):
        turn, scale = work.turned + j * 2 * n + n, 0
        for i in range(k, rows):
            column[i * n + j] = 0 if j < unseen else clean_dot(work.A + i * wa + k, 1, turn, 1, flat)
            scale = hypot(scale, column[i * n + j])
        scale = 1 if scale == 0 else WEIGHTLESS / scale
        added += 0 if j < unseen else log(scale * s.unit)
        for i in range(k, rows):
            column[i * n + j] *= scale
        for i in range(flat):
            work.A[(rows + j) * wa + k + n + i] = scale * turn[i]
    copy_block(work.A + k * wa + k, wa, column + k * n, n, rows - k, flat)
    return added


cdef index move_flat(const System* s, Work* work, real* B, index flat, index width) noexcept nogil:
    """Clear the other rows of B of the next state's flat directions, and count those: F may have lost some."""
    cdef index n = s.n, wb = s.wb, top, i, j, best, column
    cdef real* pivot
    cdef real size, largest, by
    for i in range(flat):
        for j in range(n):
            B[i * wb + j] = clean_dot(work.Sf + i * s.wn, 1, s.moves + j, wb, n)
    for top in range(flat):
        pivot, best, column, largest = B + top * wb, -1, 0, -1
        for j in range(n):  # the pivot is the largest beside what it must clear, whatever the states' units
            size = 1e-200
            for i in range(flat, 2 * n):
                size += fabs(B[i * wb + j])
            for i in range(top, flat):
                if B[i * wb + j] != 0 and fabs(B[i * wb + j]) / size > largest:
                    best, column, largest = i, j, fabs(B[i * wb + j]) / size
        if best < 0:
            return top
        for i in range(top + 1, flat):
            if B[i * wb + column] != 0:
                rotate(pivot, B + i * wb, width, pivot[column], B[i * wb + column])
        for i in range(flat, 2 * n):
            by = -B[i * wb + column] / pivot[column]
            add_block(B + i * wb, 0, pivot, 0, 1, width, by)
            B[i * wb + column] = 0
    return flat


cdef void mark_flat(const System* s, const real* factor, index flat, real* covariance) noexcept nogil:
    """Make infinite each covariance that the flat rows of a factor contribute to."""
    cdef index i, j
    cdef real part
    for i in range(s.n if flat else 0):
        for j in range(s.n):
            part = clean_dot(factor + i, s.wn, factor + j, s.wn, flat)
            if part != 0:
                covariance[i * s.n + j] = copysign(INFINITY, part)
