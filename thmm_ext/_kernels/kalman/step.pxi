# One step of the square-root covariance recursion, forward and backward.
#
# Vectors are rows, and a factor S stands for the covariance S'S. The predicted state is z = a + x S, with x
# standard normal. A step rotates x, the frame's noise and the process noise w into the next step's x and
# a rest that no later frame sees. Smoothing undoes the rotations, so it inverts no covariance, and
# singular ones need no care of their own.

from libc.math cimport NAN, copysign, fabs, log, sqrt

cdef struct System:
    index n, d, p  # states, features, and the smaller of the two
    index wn, wd, w2, w3, wb  # padded widths: a state, a frame, [e | a], [w | z | 1 | x], a row of B
    real* moves  # (2n, wb): [F' | 0 | I | 0 | 0] above [Lq | Lq | 0 | 0 | 0], where Q = Lq'Lq
    real* drift  # (wn,)
    real* start  # (n, wb): the first state's factor
    real* H  # (n, wd): H'
    real* W  # (d, wd): whitens a frame, and rotates it so that only the first p values see the state
    real* C  # (n, wd): H'W
    real* centre  # (2, wd): subtracted from a frame in turn, so that a large offset loses no digits
    real log_det  # half the log-determinant of R

cdef struct Work:
    index* live
    real* pivots
    real* ramp  # 0, 1, 2, ...
    real* A  # the array of the measurement update
    index wa  # the width of its rows
    real* Sf  # (n, wn): the filtered factor
    real* scratch


cdef Work new_work(const System* s, Arena arena) except *:
    cdef Work work
    cdef index i, widest = padded(s.d + 3 * s.n + s.p + 1)
    work.live = <index*>arena.take((s.d + 2 * s.n) * sizeof(index), False)
    work.pivots = arena.reals(s.d + 2 * s.n, False)
    work.ramp = arena.reals(LANES)
    work.A = arena.reals((s.d + s.n) * widest, False)
    work.Sf = arena.reals(s.n * s.wn)
    work.scratch = arena.reals((s.d + 3 * s.n) * max(s.wd, s.w3), False)
    for i in range(LANES):
        work.ramp[i] = i
    return work


cdef inline void copy_block(
    real* target, index target_row, const real* source, index source_row, index rows, index columns
) noexcept nogil:
    cdef index r
    for r in range(rows):
        memcpy(target + r * target_row, source + r * source_row, columns * sizeof(real))


cdef inline void add_block(
    real* target, index target_row, const real* source, index source_row, index rows, index columns, real by
) noexcept nogil:
    """target += by * source. `columns` is whole vectors."""
    cdef index r, c
    cdef real* at
    for r in range(rows):
        for c in range(columns // LANES):
            at = target + r * target_row + c * LANES
            store(at, load(at) + splat(by) * load(source + r * source_row + c * LANES))


cdef void triangularise(
    Work* work, real* a, index row, index rows, index width, index columns
) noexcept nogil:
    """Reflect the rows until the first `columns` are in echelon form, with positive pivots.

    The largest entry of a column is its pivot, which keeps small rows accurate beside large ones. Rows
    that are zero in a column are left alone.
    """
    cdef index top = 0, i, j, c, count, best
    cdef index* live = work.live
    cdef real* x = work.pivots
    cdef real value, norm, largest, unit, scale, lead
    cdef vec g, w, keep
    for j in range(columns):
        count = best = 0
        norm = largest = 0
        for i in range(top, rows):
            value = a[i * row + j]
            live[count] = i * row
            x[count] = value
            count += value != 0
            norm += value * value
            best = i * row if fabs(value) > largest else best
            largest = max(largest, fabs(value))
        if norm < 1e-290:
            for i in range(count):
                a[live[i] + j] = 0
            continue
        norm = sqrt(norm)
        unit = 1 / norm
        scale = 1 / (norm * (norm + largest))
        lead = copysign(norm, a[best + j])
        c = j // LANES * LANES
        while c < width:
            keep = if_less(splat(j - c), load(work.ramp), splat(1), splat(0))
            g = splat(0)
            for i in range(count):
                g = g + splat(x[i]) * load(a + live[i] + c)
            w = (g + splat(lead) * load(a + best + c)) * splat(scale)
            for i in range(count):
                store(a + live[i] + c, (load(a + live[i] + c) - splat(x[i]) * w) * keep)
            store(a + best + c, load(a + top * row + c))
            store(a + top * row + c, g * splat(unit))
            c += LANES
        top += 1


cdef void lay_out(
    const System* s, Work* work, const real* S, index rows, index k, index sides
) noexcept nogil:
    """A = [. | (S C)' | 0 | .] above [0 | I | I | 0], with k columns before and `sides` after to fill in."""
    cdef index n = s.n, i, j, wa = padded(k + 2 * s.n + sides), wp = padded(s.p)
    work.wa = wa
    multiply(n, wp, n, S, s.wb, 1, s.C, s.wd, work.scratch, wp)
    memset(work.A, 0, (rows + n) * wa * sizeof(real))
    for j in range(n):
        for i in range(s.p):
            work.A[i * wa + k + j] = work.scratch[j * wp + i]
        work.A[(rows + j) * wa + k + j] = 1
        work.A[(rows + j) * wa + k + n + j] = 1


cdef real step(
    const System* s, Work* work, const real* S, index rows, index k, real* B, bint backward
) noexcept nogil:
    """Take in the frame laid out in A, then move on by one frame.

    Row k of A then starts [0 | U | inv(U)' | r], where the filtered x is (r' + noise) inv(U)'. B becomes
    [next S | D] above [0 | N], where [w | z | 1 | x] = its filtered mean + (next x) D + rest N; without
    `backward`, only the next S. Returns half the log-determinant of the whitened innovation's covariance.
    """
    cdef index n = s.n, wa = work.wa, i, width = s.wb if backward else s.wn
    cdef const real* inverse = work.A + k * wa + k + n
    cdef real product = 1, total = 0
    triangularise(work, work.A, wa, rows + n, wa, k + n)
    for i in range(k + n):
        product *= work.A[i * wa + i]
        if not 1e-100 < product < 1e100:
            total += log(product)
            product = 1
    multiply(n, s.wn, n, inverse, wa, 1, S, s.wb, work.Sf, s.wn)
    multiply(n, width, n, work.Sf, s.wn, 1, s.moves, s.wb, B, s.wb)
    memcpy(B + n * s.wb, s.moves + n * s.wb, n * s.wb * sizeof(real))
    if backward:
        copy_block(B + 3 * n + 1, s.wb, inverse, wa, n, n)
    triangularise(work, B, s.wb, 2 * n, width, n)
    return total + log(product)


cdef inline real* x_block(const System* s, real* joint) noexcept nogil:
    return joint + (2 * s.n + 1) * (s.w3 + 1)


cdef void end_here(const System* s, real* joint, real weight) noexcept nogil:
    """Add sequences that end at this frame: their next x is standard normal."""
    cdef index i
    for i in range(s.n):
        x_block(s, joint)[i * (s.w3 + 1)] += weight


cdef void step_back(const System* s, Work* work, const real* B, real* joint, real weight) noexcept nogil:
    """Turn the next frame's smoothed covariance of [w | z | 1 | x], times `weight`, into this frame's."""
    cdef index n = s.n
    multiply(n, s.w3, n, x_block(s, joint), s.w3, 1, B + n, s.wb, work.scratch, s.w3)
    memset(work.scratch + n * s.w3, 0, n * s.w3 * sizeof(real))
    add_block(work.scratch + n * s.w3, s.w3, B + n * s.wb + n, s.wb, n, s.w3, weight)
    multiply(3 * n + 1, s.w3, 2 * n, B + n, 1, s.wb, work.scratch, s.w3, joint, s.w3)


cdef void square(const System* s, Work* work, const real* factor, real* covariance) noexcept nogil:
    multiply(s.n, s.wn, s.n, factor, 1, s.wn, factor, s.wn, work.scratch, s.wn)
    copy_block(covariance, s.n, work.scratch, s.wn, s.n, s.n)
