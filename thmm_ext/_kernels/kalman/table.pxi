# Everything about complete sequences that does not depend on their values, once for all of them.

cdef struct Gains:
    real* B  # (2n, wb), as `step` leaves it
    real* from_frame  # (p, w2): the projected frame's share of [e | next a], e being the whitened innovation
    real* from_state  # (n, w2): a's share
    real* from_error  # (p, w3): e's share of the filtered [w | z | 1 | x]
    real* Sf  # (n, wn)
    index flat, unseen  # as `step` leaves them in its `Work`
    real log_det  # as `step` returns it
    real total  # of log_det up to here

cdef struct Table:
    Gains* gains
    index last  # later frames use this entry


cdef inline const Gains* gains_at(const Table* table, index t) noexcept nogil:
    return table.gains + min(t, table.last)


cdef index gains_size(const System* s) noexcept nogil:
    return 2 * s.n * s.wb + (s.p + s.n) * s.w2 + s.p * s.w3 + s.n * s.wn


cdef void fill_gains(const System* s, Work* work, const real* S, Gains* g, real* memory) noexcept nogil:
    cdef index n = s.n, p = s.p, w2 = s.w2, wn = s.wn, i, j, wa
    cdef real* gain = work.scratch
    cdef real* moved = work.scratch + p * wn
    cdef const real* below
    memset(memory, 0, gains_size(s) * sizeof(real))
    g.B = memory
    g.from_frame = g.B + 2 * n * s.wb
    g.from_state = g.from_frame + p * w2
    g.from_error = g.from_state + n * w2
    g.Sf = g.from_error + p * s.w3

    lay_out(s, work, S, p, 0, p)
    wa = work.wa
    for i in range(p):
        work.A[i * wa + 2 * n + i] = 1
    g.log_det = step(s, work, S, p, 0, g.B, True)
    g.flat, g.unseen = work.flat, work.unseen
    memcpy(g.Sf, work.Sf, n * wn * sizeof(real))
    below = work.A + n * wa

    multiply(p, wn, n, work.A + 2 * n, 1, wa, work.Sf, wn, gain, wn)
    multiply(p, wn, n, gain, wn, 1, s.moves, s.wb, moved, wn)
    copy_block(g.from_frame + p, w2, moved, wn, p, n)
    for i in range(p):
        for j in range(p):
            g.from_frame[i * w2 + j] = below[j * wa + 2 * n + i]
    copy_block(g.from_state + p, w2, s.moves, s.wb, n, n)
    multiply(n, w2, p, s.C, s.wd, 1, g.from_frame, w2, work.scratch, w2)
    add_block(g.from_state, w2, work.scratch, w2, n, w2, -1)

    multiply(p, wn, n, below + n, wa, 1, S, s.wb, work.scratch, wn)
    for i in range(p):
        for j in range(n):
            g.from_error[i * s.w3 + n + j] = -work.scratch[i * wn + j]
            g.from_error[i * s.w3 + 2 * n + 1 + j] = -below[i * wa + n + j]


cdef bint same_factor(const System* s, const real* old, const real* new, real tolerance) noexcept nogil:
    """Whether no entry moved by more than this share of its own state's deviation."""
    cdef index i, j
    cdef real size, change
    for j in range(s.n):
        size = change = 0
        for i in range(s.n):
            size += fabs(new[i * s.wb + j])
            change += fabs(new[i * s.wb + j] - old[i * s.wb + j])
        if not change <= tolerance * size < INFINITY:
            return False
    return True


cdef bint fill_table(const System* s, Work* work, Table* table, index steps, real* memory) noexcept nogil:
    """Fill at most `steps` entries, and return whether the last is the steady state."""
    cdef const real* S = s.start
    cdef Gains* g
    cdef real total = 0
    cdef index t
    for t in range(steps):
        g = table.gains + t
        fill_gains(s, work, S, g, memory + t * gains_size(s))
        total += g.log_det
        g.total = total
        table.last = t
        if t and not table.gains[t - 1].flat and fabs(g.log_det - table.gains[t - 1].log_det) < 1e-12:
            if same_factor(s, S, g.B, 3e-14):
                return True
        S = g.B
    return False


cdef bint settled(const System* s, const real* old, const real* new) noexcept nogil:
    cdef index i, j, row = s.w3
    for i in range(s.n):
        for j in range(s.n):
            if not fabs(new[i * row + j] - old[i * row + j]) <= 1e-14 * (
                sqrt(fabs(new[i * row + i])) * sqrt(fabs(new[j * row + j]))
            ):
                return False
    return True


cdef void smooth_covariances(
    const System* s, Work* work, const Table* table, const int64_t* lengths, const real* weights, index count,
    real* joint, real* sums, real* out,
) noexcept nogil:
    """One backward pass for sequences of the given distinct lengths, longest first.

    The recursion is linear, so it can carry the weighted sum over all the sequences that reach a frame.
    `joint` has room for two covariances. `out` takes each frame's covariance of z.
    """
    cdef index n = s.n, size = (3 * s.n + 1) * s.w3, t = lengths[0], begun = 0, repeats, i
    cdef real* other = joint + size
    cdef real weight = 0
    cdef const real* B
    while t > 0:
        B = gains_at(table, t - 1).B
        if begun < count and lengths[begun] == t:
            end_here(s, joint, weights[begun])
            weight += weights[begun]
            if sums != NULL:
                memset(other, 0, size * sizeof(real))
                end_here(s, other, 1)
                step_back(s, work, B, other, 1)
                add_joint(s, sums, LAST, other, weights[begun])
            begun += 1
        copy_block(other, s.w3, x_block(s, joint), s.w3, n, n)
        step_back(s, work, B, joint, weight)
        repeats = t - max(table.last, lengths[begun] if begun < count else 0)
        if repeats < 2 or not settled(s, other, x_block(s, joint)):
            repeats = 1
        t -= repeats
        if sums != NULL:
            add_joint(s, sums, ALL, joint, repeats)
        if out != NULL:
            for i in range(t, t + repeats):
                copy_block(out + i * n * n, n, joint + n * s.w3 + n, s.w3, n, n)
    if sums != NULL:
        add_joint(s, sums, FIRST, joint, 1)
