# Sequences that need a covariance recursion of their own: those with gaps, and those that outlast the table.
#
# A missing value is an unknown with a flat prior, which the same triangularisation eliminates. Smoothing
# keeps the filter's state once a block, and filters each block again on its way back.

cdef enum:
    BLOCK = 128

cdef struct Trail:
    index* missing  # (d + 1,): the features that the frame lacks, and in the last place how many
    real* a  # (wn,)
    real* filtered  # (wn,)
    real* residual  # (wd,)
    real* projected  # (wd,)
    real* marks  # (blocks, wn + n wb): a and S at the start of each block
    real* B  # (block + 1, 2n, wb): frame i has its S in entry i, and leaves its B in entry i + 1
    real* V  # (block, w3): the means of [w | z | 1 | x]
    real* noise  # (block, wd): the frame's noise r, which is this + x loadings
    real* loadings  # (block, n, wd)
    real* joint  # (3n + 1, w3)
    real* following  # (w3,): the row of V after this one


cdef real filter_frame(
    const System* s, Work* work, const Job* job, Trail* trail, index frame, index slot, bint keep
) noexcept nogil:
    """Move a and S on by one frame, and return its log-likelihood. `keep` records what smoothing needs."""
    cdef index n = s.n, d = s.d, wd = s.wd, k = 0, i, j, wa, side
    cdef real* S = trail.B + slot * 2 * n * s.wb
    cdef real* V = trail.V + slot * s.w3
    cdef real* A = work.A
    cdef real squares = 0, log_det
    read_frame(s, job, frame, trail.projected)
    multiply(1, wd, n, trail.a, 0, 1, s.H, wd, trail.residual, wd)
    for j in range(d):
        trail.missing[k] = j
        k += trail.projected[j] != trail.projected[j]
        trail.residual[j] = trail.projected[j] - trail.residual[j]
    for j in range(k):
        trail.residual[trail.missing[j]] = 0
    multiply(1, wd, d, trail.residual, 0, 1, s.W, wd, trail.projected, wd)

    lay_out(s, work, S, d, k, 1)
    wa, side = work.wa, k + 2 * n
    for i in range(d):
        A[i * wa + side] = trail.projected[i]
    for j in range(k):
        for i in range(d):
            A[i * wa + j] = s.W[trail.missing[j] * wd + i]
    if d - s.p > 2 * k + 4:  # then all but k of the rows that do not see the state stay out of the rest
        triangularise(work, A + s.p * wa, wa, d - s.p, wa, k)
    log_det = step(s, work, S, d, k, S + 2 * n * s.wb if keep else S, keep)
    for i in range(k + n, d + n):
        squares += A[i * wa + side] * A[i * wa + side]

    multiply(1, s.wn, n, A + k * wa + side, 0, wa, work.Sf, s.wn, trail.filtered, s.wn)
    add_block(trail.filtered, 0, trail.a, 0, 1, s.wn, 1)
    multiply(1, s.wn, n, trail.filtered, 0, 1, s.moves, s.wb, trail.a, s.wn)
    add_block(trail.a, 0, s.drift, 0, 1, s.wn, 1)
    if keep:
        memset(V, 0, s.w3 * sizeof(real))
        memcpy(V + n, trail.filtered, n * sizeof(real))
        V[2 * n] = 1
        multiply(1, s.wn, n, A + k * wa + side, 0, wa, A + k * wa + k + n, wa, work.scratch, s.wn)
        memcpy(V + 2 * n + 1, work.scratch, n * sizeof(real))
    trail.missing[d] = k
    for i in range(n):
        if not fabs(trail.filtered[i]) + fabs(work.Sf[i * s.wn + i]) < INFINITY:
            return NAN  # a wholly missing frame would hide the overflow
    return 0 if k == d else -(0.5 * squares + log_det + s.log_det + (d - k) * HALF_LOG_2PI)


cdef void record_noise(
    const System* s, Work* work, Trail* trail, index slot, real* sums, real weight
) noexcept nogil:
    """Write the frame's noise as a function of x, and add the variance that its missing values have left.

    The first k rows of A are [T | G | . | g], and the missing residuals are inv(T) (G x - g + white noise).
    """
    cdef index n = s.n, wd = s.wd, wa = work.wa, k = trail.missing[s.d], i, j, c
    cdef real* noise = trail.noise + slot * wd
    cdef real* loadings = trail.loadings + slot * n * wd
    cdef real* squares = block_of(s, sums, NOISE)
    cdef real* row
    cdef real pivot, total
    multiply(n, wd, n, trail.B + slot * 2 * n * s.wb, s.wb, 1, s.H, wd, work.scratch, wd)
    memset(loadings, 0, n * wd * sizeof(real))
    add_block(loadings, 0, work.scratch, 0, 1, n * wd, -1)
    memcpy(noise, trail.residual, wd * sizeof(real))
    for i in range(k - 1, -1, -1):  # back-substitution, which also leaves inv(T) in the place of T
        row = work.A + i * wa
        pivot = 1 / row[i]
        memcpy(work.pivots, row, k * sizeof(real))
        memset(row, 0, k * sizeof(real))
        row[i] = 1
        for j in range(i + 1, k):
            add_block(row, 0, work.A + j * wa, 0, 1, wa, -work.pivots[j])
        for c in range(wa):
            row[c] *= pivot
        noise[trail.missing[i]] = -row[k + 2 * n]
        for c in range(n):
            loadings[c * wd + trail.missing[i]] += row[k + c]
        for j in range(i, k):
            total = 0
            for c in range(j, k):
                total += row[c] * work.A[j * wa + c]
            squares[trail.missing[i] * sums_row(s) + trail.missing[j]] += weight * total


cdef void add_noise(
    const System* s, Work* work, Trail* trail, index slot, real* sums, real weight
) noexcept nogil:
    """Finish the noise's mean now that x is smoothed, and add its covariances with z and itself."""
    cdef index n = s.n, wd = s.wd
    cdef real* loadings = trail.loadings + slot * n * wd
    cdef real* with_x = work.scratch
    cdef real* product = work.scratch + n * wd
    multiply(1, wd, n, trail.V + slot * s.w3 + 2 * n + 1, 0, 1, loadings, wd, product, wd)
    add_block(trail.noise + slot * wd, 0, product, 0, 1, wd, 1)
    multiply(n, wd, n, trail.joint + n * s.w3 + 2 * n + 1, s.w3, 1, loadings, wd, product, wd)
    add_block(block_of(s, sums, MIXED), sums_row(s), product, wd, n, wd, weight)
    multiply(n, wd, n, x_block(s, trail.joint), s.w3, 1, loadings, wd, with_x, wd)
    multiply(s.d, wd, n, loadings, 1, wd, with_x, wd, product, wd)
    add_block(block_of(s, sums, NOISE), sums_row(s), product, wd, s.d, wd, weight)


cdef void smooth_block(
    const System* s, Work* work, const Job* job, Trail* trail, index sequence, index start, index count
) noexcept nogil:
    """Go back over the `count` recorded frames from `start`."""
    cdef index n = s.n, w3 = s.w3, i, frame
    cdef index first = job.offsets[sequence], last = job.offsets[sequence + 1] - 1
    cdef real weight = 1 if job.weights == NULL else job.weights[sequence]
    cdef const real* B
    cdef real* V
    for i in range(count - 1, -1, -1):
        frame, B, V = start + i, trail.B + (i + 1) * 2 * n * s.wb, trail.V + i * w3
        if frame == last:
            memset(trail.following, 0, w3 * sizeof(real))
            memset(trail.joint, 0, (3 * n + 1) * w3 * sizeof(real))
            end_here(s, trail.joint, 1)
        if job.noise != NULL:
            if frame == last:
                memcpy(trail.following + 2 * n + 1, job.noise + (2 * frame + 1) * n, n * sizeof(real))
            multiply(1, w3, n, job.noise + 2 * frame * n, 0, 1, B + n * s.wb + n, s.wb, work.scratch, w3)
            add_block(V, 0, work.scratch, 0, 1, w3, 1)
        multiply(1, w3, n, trail.following + 2 * n + 1, 0, 1, B + n, s.wb, work.scratch, w3)
        add_block(V, 0, work.scratch, 0, 1, w3, 1)
        memcpy(trail.following, V, w3 * sizeof(real))
        if job.means != NULL:
            memcpy(job.means + frame * n, V + n, n * sizeof(real))
        if job.covariances != NULL or job.sums != NULL:
            step_back(s, work, B, trail.joint, 1)
        if job.covariances != NULL:
            copy_block(job.covariances + frame * n * n, n, trail.joint + n * w3 + n, w3, n, n)
        if job.sums != NULL:
            add_noise(s, work, trail, i, job.sums, weight)
            add_joint(s, job.sums, ALL, trail.joint, weight)
            if weight != 1:
                weigh(s, V, trail.noise + i * s.wd, sqrt(weight))
            if frame == first:
                add_joint(s, job.sums, FIRST, trail.joint, weight)
                add_states(s, work, job.sums, FIRST, V, 1)
            if frame == last:
                add_joint(s, job.sums, LAST, trail.joint, weight)
                add_states(s, work, job.sums, LAST, V, 1)
    if job.sums != NULL:
        add_frames(s, work, job.sums, trail.V, trail.noise, count)


cdef void run_sequence(
    const System* s, Work* work, const Job* job, Trail* trail, index sequence
) noexcept nogil:
    cdef index n = s.n, first = job.offsets[sequence], stop = job.offsets[sequence + 1], frame, i, count
    cdef index factor = n * s.wb, blocks = (stop - first + BLOCK - 1) // BLOCK, block
    cdef real weight = 1 if job.weights == NULL else job.weights[sequence]
    cdef real score = 0, part
    cdef real* mark
    memset(trail.a, 0, s.wn * sizeof(real))
    memcpy(trail.B, s.start, factor * sizeof(real))
    if job.resume:
        mark = job.states + sequence * (n + 1) * n
        memcpy(trail.a, mark, n * sizeof(real))
        copy_block(trail.B, s.wb, mark + n, n, n, n)

    if not job.smooth:
        for frame in range(first, stop):
            score += filter_frame(s, work, job, trail, frame, 0, False)
            if job.means != NULL:
                memcpy(job.means + frame * n, trail.filtered, n * sizeof(real))
            if job.covariances != NULL:
                square(s, work, work.Sf, job.covariances + frame * n * n)
        if job.states != NULL:
            write_state(s, job, sequence, trail.a, trail.B)
    else:
        for block in range(blocks):
            mark = trail.marks + block * (s.wn + factor)
            memcpy(mark, trail.a, s.wn * sizeof(real))
            memcpy(mark + s.wn, trail.B, factor * sizeof(real))
            if block < blocks - 1:
                for i in range(BLOCK):
                    filter_frame(s, work, job, trail, first + block * BLOCK + i, 0, False)
        for block in range(blocks - 1, -1, -1):
            mark, frame = trail.marks + block * (s.wn + factor), first + block * BLOCK
            count = min(stop - frame, BLOCK)
            memcpy(trail.a, mark, s.wn * sizeof(real))
            memcpy(trail.B, mark + s.wn, factor * sizeof(real))
            part = 0
            for i in range(count):
                part += filter_frame(s, work, job, trail, frame + i, i, True)
                if job.sums != NULL:
                    record_noise(s, work, trail, i, job.sums, weight)
            score += part
            smooth_block(s, work, job, trail, sequence, frame, count)
    job.scores[sequence] = score


cdef int run_general(const System* s, const Job* job, const int64_t[::1] sequences) except -1:
    cdef Arena arena = Arena()
    cdef Work work = new_work(s, arena)
    cdef Trail trail
    cdef index i, longest = job.offsets[sequences[0] + 1] - job.offsets[sequences[0]]
    cdef index block = min(longest, BLOCK) if job.smooth else 0
    trail.missing = <index*>arena.take((s.d + 1) * sizeof(index))
    trail.a, trail.filtered = arena.reals(s.wn), arena.reals(s.wn)
    trail.residual, trail.projected = arena.reals(s.wd), arena.reals(s.wd)
    trail.B = arena.reals((block + 1) * 2 * s.n * s.wb)
    trail.V = arena.reals(block * s.w3)
    if job.smooth:
        trail.marks = arena.reals((longest // BLOCK + 1) * (s.wn + s.n * s.wb), False)
        trail.joint, trail.following = arena.reals((3 * s.n + 1) * s.w3), arena.reals(s.w3)
    if job.sums != NULL:
        trail.noise, trail.loadings = arena.reals(block * s.wd), arena.reals(block * s.n * s.wd)
    with nogil:
        for i in range(sequences.shape[0]):
            run_sequence(s, &work, job, &trail, sequences[i])
    return 0
