# One step of the square-root covariance recursion, forward and backward.
#
# Vectors are rows, and a factor S stands for the covariance S'S. The predicted state is z = a + x S, with x
# standard normal. A step rotates x, the frame's noise and the whitened process noise w into the next
# step's x and a rest that no later frame sees. Smoothing undoes the rotations, so it inverts no
# covariance, and singular ones need no care of their own.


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
    `backward`, only the next S. Returns half the log-determinant of the whitened innovation's covariance,
    or NaN if a value without noise has no variance at all.
    """
    cdef index n = s.n, wa = work.wa, i, width = s.wb if backward else s.wn, used = 0
    cdef const real* inverse = work.A + k * wa + k + n
    cdef real product = 1, total = 0
    work.unseen = 0
    if s.n_exact:
        for i in range(rows + n):
            work.exact[i] = i < rows and s.L[i * (s.d + 1)] == 0
        used = eliminate(work, rows, 0, k, True)
    if work.flat:
        work.unseen = split_flat(s, work, S, work.flat, k)
        total = -drop_priors(s, work, work.flat, work.unseen, rows, k)
    if not s.n_exact:
        triangularise(work, work.A, wa, rows + n, wa, k + n)
    else:
        eliminate(work, rows + n, k, k + work.unseen, True)  # what stays flat must keep its place
        if used + eliminate(work, rows + n, k + work.unseen, k + n, False) < s.n_exact:
            total = NAN
    for i in range(k + n):
        product *= work.A[i * wa + i]
        if not 1e-100 < product < 1e100:
            total += log(product)
            product = 1
    multiply(n, s.wn, n, inverse, wa, 1, S, s.wb, work.Sf, s.wn)
    copy_block(work.Sf, s.wn, work.turned, 2 * n, work.unseen, n)
    multiply(n, width, n, work.Sf, s.wn, 1, s.moves, s.wb, B, s.wb)
    memcpy(B + n * s.wb, s.moves + n * s.wb, n * s.wb * sizeof(real))
    if backward:
        copy_block(B + 3 * n + 1, s.wb, inverse, wa, n, n)
    work.flat = move_flat(s, work, B, work.unseen, width) if work.unseen else 0
    triangularise(work, B + work.flat * s.wb, s.wb, 2 * n - work.flat, width, n)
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


cdef void square(const System* s, Work* work, const real* factor, index flat, real* covariance) noexcept nogil:
    multiply(s.n, s.wn, s.n, factor, 1, s.wn, factor, s.wn, work.scratch, s.wn)
    copy_block(covariance, s.n, work.scratch, s.wn, s.n, s.n)
    mark_flat(s, factor, flat, covariance)
