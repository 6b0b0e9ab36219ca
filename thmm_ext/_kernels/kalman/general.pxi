# Sequences that need a covariance recursion of their own: those with gaps or with matrices for each frame, and
# those that outlast the table.
#
# A missing value is an unknown with a flat prior, which the same triangularisation eliminates. Smoothing
# keeps the filter's state once a block, and filters each block again on its way back. Far enough
# from a gap the filter is back in its steady state, and a block goes the way of complete sequences.

cdef enum:
    BLOCK = 128

cdef struct Tape:
    real* a  # (wn,)
    real* filtered  # (wn,)
    real* residual  # (wd,)
    real* projected  # (wd,)
    real* checkpoints  # (blocks, wn + n wb): a and S at the start of each block
    index* flats  # (blocks,): and how many rows of that S are flat
    real* B  # (block + 1, 2n, wb): frame i has its S in entry i, and leaves its B in entry i + 1
    real* V  # (block, w3): the means of [w | z | 1 | x]
    real* noise  # (block, wd): the frame's noise r, which is this + x loadings
    real* loadings  # (block, n, wd)
    real* joint  # (3n + 1, w3)
    real* following  # (w3,): the row of V after this one
    Table steady  # the steady state's gains as its only entry, or none
    Group group  # of one block
    real* state  # (2 + n, n): as `write_state` leaves it after a steady block
    real* before  # (n, w3): the smoothed covariance of x, one frame later
    System* varying  # the system of the pass, if it is rewritten for each frame
    double work_done  # multiplications since Python last had a turn


cdef void own_arrays(System* s, const Job* job, Arena arena) except *:
    """Give a copy of the system its own memory for what `vary` writes."""
    s.moves = <real*>memcpy(arena.reals(2 * s.n * s.wb), s.moves, 2 * s.n * s.wb * sizeof(real))
    if job.H != NULL or job.Lr != NULL:
        s.H = <real*>memcpy(arena.reals(s.n * s.wd), s.H, s.n * s.wd * sizeof(real))
        s.C, s.W, s.p = arena.reals(s.n * s.wd), arena.reals(s.d * s.wd), s.d


cdef void vary(System* s, Work* work, const Job* job, index frame) noexcept nogil:
    cdef index n = s.n, d = s.d
    if job.F != NULL:
        transpose(s.moves, s.wb, job.F + frame * n * n, n, n)
    if job.Lq != NULL:
        transpose(s.moves + n * s.wb, s.wb, job.Lq + frame * n * n, n, n)
    if job.H != NULL:
        transpose(s.H, s.wd, job.H + frame * d * n, d, n)
    if job.Lr != NULL:
        s.L = <real*>job.Lr + frame * d * d
    if job.H != NULL or job.Lr != NULL:
        project(s, work, False)


cdef real filter_frame(
    const System* s, Work* work, const Job* job, Tape* tape, index frame, index slot, bint keep
) noexcept nogil:
    """Move a and S on by one frame, and return its log-likelihood. `keep` records what smoothing needs."""
    cdef index n = s.n, d = s.d, wd = s.wd, k = 0, i, j, wa, side
    cdef real* S = tape.B + slot * 2 * n * s.wb
    cdef real* V = tape.V + slot * s.w3
    cdef real* A = work.A
    cdef real squares = 0, log_det
    if tape.varying != NULL:
        vary(tape.varying, work, job, frame)
    read_frame(s, job, frame, tape.projected)
    multiply(1, wd, n, tape.a, 0, 1, s.H, wd, tape.residual, wd)
    for j in range(d):
        work.missing[k] = j
        k += tape.projected[j] != tape.projected[j]
        tape.residual[j] = tape.projected[j] - tape.residual[j]
    for j in range(k):
        tape.residual[work.missing[j]] = 0
    multiply(1, wd, d, tape.residual, 0, 1, s.W, wd, tape.projected, wd)

    lay_out(s, work, S, d, k, 1)
    wa, side = work.wa, k + 2 * n
    for i in range(d):
        A[i * wa + side] = tape.projected[i]
    for j in range(k):
        for i in range(d):
            A[i * wa + j] = s.W[work.missing[j] * wd + i]
    if d - s.p > 2 * k + 4:  # then all but k of the rows that do not see the state stay out of the rest
        triangularise(work, A + s.p * wa, wa, d - s.p, wa, k)
    log_det = step(s, work, S, d, k, S + 2 * n * s.wb if keep else S, keep)
    for i in range(k + n, d + n):
        squares += A[i * wa + side] * A[i * wa + side]

    multiply(1, s.wn, n, A + k * wa + side, 0, wa, work.Sf, s.wn, tape.filtered, s.wn)
    add_block(tape.filtered, 0, tape.a, 0, 1, s.wn, 1)
    multiply(1, s.wn, n, tape.filtered, 0, 1, s.moves, s.wb, tape.a, s.wn)
    add_block(tape.a, 0, s.drift, 0, 1, s.wn, 1)
    if job.pushes != NULL:
        push(s, job, frame, tape.a)
    if keep:
        memset(V, 0, s.w3 * sizeof(real))
        memcpy(V + n, tape.filtered, n * sizeof(real))
        V[2 * n] = 1
        multiply(1, s.wn, n, A + k * wa + side, 0, wa, A + k * wa + k + n, wa, work.scratch, s.wn)
        memcpy(V + 2 * n + 1, work.scratch, n * sizeof(real))
    work.missing[d] = k
    for i in range(n):
        if not fabs(tape.filtered[i]) + fabs(work.Sf[i * s.wn + i]) < INFINITY:
            return NAN  # a wholly missing frame would hide the overflow
    return 0 if k == d else -(0.5 * squares + log_det + s.log_det + (d - k) * HALF_LOG_2PI)


cdef void record_noise(
    const System* s, Work* work, Tape* tape, index slot, real* sums, real weight
) noexcept nogil:
    """Write the frame's noise as a function of x, and add the variance that its missing values have left.

    The first k rows of A are [T | G | . | g], and the missing residuals are inv(T) (G x - g + white noise).
    """
    cdef index n = s.n, wd = s.wd, wa = work.wa, k = work.missing[s.d], i, j, c
    cdef real* noise = tape.noise + slot * wd
    cdef real* loadings = tape.loadings + slot * n * wd
    cdef real* squares = block_of(s, sums, NOISE)
    cdef real* row
    cdef real pivot, total
    multiply(n, wd, n, tape.B + slot * 2 * n * s.wb, s.wb, 1, s.H, wd, work.scratch, wd)
    memset(loadings, 0, n * wd * sizeof(real))
    add_block(loadings, 0, work.scratch, 0, 1, n * wd, -1)
    memcpy(noise, tape.residual, wd * sizeof(real))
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
        noise[work.missing[i]] = -row[k + 2 * n]
        for c in range(n):
            loadings[c * wd + work.missing[i]] += row[k + c]
        for j in range(i, k):
            total = 0
            for c in range(j, k):
                total += row[c] * work.A[j * wa + c]
            squares[work.missing[i] * sums_row(s) + work.missing[j]] += weight * total


cdef void add_noise(
    const System* s, Work* work, const Job* job, Tape* tape, index frame, index slot, real weight
) noexcept nogil:
    """Finish the noise's mean now that x is smoothed, and add its covariances with z and itself."""
    cdef index n = s.n, wd = s.wd, row = 2 * s.n + s.d
    cdef real* sums = job.sums
    cdef real* loadings = tape.loadings + slot * n * wd
    cdef real* with_x = work.scratch
    cdef real* product = work.scratch + n * wd
    multiply(1, wd, n, tape.V + slot * s.w3 + 2 * n + 1, 0, 1, loadings, wd, product, wd)
    add_block(tape.noise + slot * wd, 0, product, 0, 1, wd, 1)
    multiply(n, wd, n, tape.joint + n * s.w3 + 2 * n + 1, s.w3, 1, loadings, wd, product, wd)
    add_block(block_of(s, sums, MIXED), sums_row(s), product, wd, n, wd, weight)
    if job.details != NULL:
        write_details(s, job, frame, tape.V + slot * s.w3, tape.noise + slot * wd)
    if job.spreads != NULL:
        copy_block(job.spreads + frame * n * row, row, tape.joint + n * s.w3, s.w3, n, 2 * n)
        copy_block(job.spreads + frame * n * row + 2 * n, row, product, wd, n, s.d)
    multiply(n, wd, n, x_block(s, tape.joint), s.w3, 1, loadings, wd, with_x, wd)
    multiply(s.d, wd, n, loadings, 1, wd, with_x, wd, product, wd)
    add_block(block_of(s, sums, NOISE), sums_row(s), product, wd, s.d, wd, weight)


cdef void smooth_block(
    const System* s, Work* work, const Job* job, Tape* tape, index sequence, index start, index count
) noexcept nogil:
    """Go back over the `count` recorded frames from `start`."""
    cdef index n = s.n, w3 = s.w3, i, frame
    cdef index first = job.offsets[sequence], last = job.offsets[sequence + 1] - 1
    cdef real weight = 1 if job.weights == NULL else job.weights[sequence]
    cdef const real* B
    cdef real* V
    for i in range(count - 1, -1, -1):
        frame, B, V = start + i, tape.B + (i + 1) * 2 * n * s.wb, tape.V + i * w3
        if frame == last:
            memset(tape.following, 0, w3 * sizeof(real))
            memset(tape.joint, 0, (3 * n + 1) * w3 * sizeof(real))
            end_here(s, tape.joint, 1)
        if job.noise != NULL:
            if frame == last:
                memcpy(tape.following + 2 * n + 1, job.noise + (2 * frame + 1) * n, n * sizeof(real))
            multiply(1, w3, n, job.noise + 2 * frame * n, 0, 1, B + n * s.wb + n, s.wb, work.scratch, w3)
            add_block(V, 0, work.scratch, 0, 1, w3, 1)
        multiply(1, w3, n, tape.following + 2 * n + 1, 0, 1, B + n, s.wb, work.scratch, w3)
        add_block(V, 0, work.scratch, 0, 1, w3, 1)
        memcpy(tape.following, V, w3 * sizeof(real))
        if job.means != NULL:
            memcpy(job.means + frame * n, V + n, n * sizeof(real))
        if job.covariances != NULL or job.sums != NULL:
            step_back(s, work, B, tape.joint, 1)
        if job.covariances != NULL:
            copy_block(job.covariances + frame * n * n, n, tape.joint + n * w3 + n, w3, n, n)
        if job.sums != NULL:
            add_noise(s, work, job, tape, frame, i, weight)
            add_joint(s, job.sums, ALL, tape.joint, weight)
            if weight != 1:
                weigh(s, V, tape.noise + i * s.wd, sqrt(weight))
            if frame == first:
                add_joint(s, job.sums, FIRST, tape.joint, weight)
                add_states(s, work, job.sums, FIRST, V, 1)
            if frame == last:
                add_joint(s, job.sums, LAST, tape.joint, weight)
                add_states(s, work, job.sums, LAST, V, 1)
    if job.sums != NULL:
        add_frames(s, work, job.sums, tape.V, tape.noise, count)


cdef real steady_block(
    const System* s, Work* work, const Job* job, Tape* tape, index sequence, index start, bint outputs
) noexcept nogil:
    """Move a on by a block and return its score; or change nothing and return NaN, unless the filter is steady
    and the block is complete. With `outputs`, also do what the job asks for these frames."""
    cdef index n = s.n, i = BLOCK, repeats
    cdef int64_t first = 0
    cdef real weight = 1 if job.weights == NULL else job.weights[sequence], score
    cdef real* end
    cdef Group* g = &tape.group
    cdef Job stretch = job[0]
    if tape.steady.gains == NULL or start == job.offsets[sequence] or start + BLOCK >= job.offsets[sequence + 1]:
        return NAN
    if work.flat or not same_factor(s, tape.steady.gains.B, tape.B, 1e-11):
        return NAN
    stretch.scores, stretch.states, stretch.weights = &score, tape.state, &weight
    g.size, g.sequences, g.starts[0], g.lengths[0], g.lengths[1] = 1, &first, start, BLOCK, 0
    memcpy(g.forward + s.p, tape.a, n * sizeof(real))
    memcpy(g.forward + (GROUP - 1) * s.w2 + s.p, tape.a, n * sizeof(real))
    end = filter_group(s, &tape.steady, &stretch, g, True)
    if not fabs(score) < INFINITY:
        return NAN
    memcpy(tape.a, tape.state, n * sizeof(real))
    if outputs and (job.means != NULL or job.sums != NULL):
        memcpy(g.carry, tape.following, s.w3 * sizeof(real))
        smooth_group(s, work, &tape.steady, &stretch, g, end, False)
        memcpy(tape.following, g.carry, s.w3 * sizeof(real))
    while outputs and i and (job.covariances != NULL or job.sums != NULL):
        repeats = i
        if job.smooth:
            copy_block(tape.before, s.w3, x_block(s, tape.joint), s.w3, n, n)
            step_back(s, work, tape.steady.gains.B, tape.joint, 1)
            repeats = i if settled(s, tape.before, x_block(s, tape.joint)) else 1
        if job.sums != NULL:
            add_joint(s, job.shared, ALL, tape.joint, weight * repeats)
        for first in range(start + i - repeats, start + i if job.covariances != NULL else 0):
            if job.smooth:
                copy_block(job.covariances + first * n * n, n, tape.joint + n * s.w3 + n, s.w3, n, n)
            else:
                square(s, work, tape.steady.gains.Sf, 0, job.covariances + first * n * n)
        i -= repeats
    return score


cdef real run_block(
    const System* s, Work* work, const Job* job, Tape* tape, index sequence, index start, bint outputs
) except? -1 nogil:
    """Move a and S on by a block, and return its score. With `outputs`, also do what the job asks for."""
    cdef index n = s.n, count = min(job.offsets[sequence + 1] - start, BLOCK), i
    cdef real weight = 1 if job.weights == NULL else job.weights[sequence]
    cdef real score = steady_block(s, work, job, tape, sequence, start, outputs)
    cdef bint keep = outputs and job.smooth
    if score == score:
        return score
    score = 0
    for i in range(count):
        tape.work_done += (s.d + 2 * n + 8.0) ** 2 * (n + 2)
        if tape.work_done > 2e7:
            tape.work_done = 0
            with gil:
                (<object>job.poll)()
        score += filter_frame(s, work, job, tape, start + i, i if keep else 0, keep)
        if keep and job.sums != NULL:
            record_noise(s, work, tape, i, job.sums, weight)
        if not job.smooth and job.means != NULL:
            memcpy(job.means + (start + i) * n, tape.filtered, n * sizeof(real))
        if not job.smooth and job.covariances != NULL:
            square(s, work, work.Sf, work.unseen, job.covariances + (start + i) * n * n)
    if keep:
        smooth_block(s, work, job, tape, sequence, start, count)
    return score


cdef int run_sequence(const System* s, Work* work, const Job* job, Tape* tape, index sequence) except -1 nogil:
    cdef index n = s.n, first = job.offsets[sequence], factor = n * s.wb, block
    cdef index blocks = (job.offsets[sequence + 1] - first + BLOCK - 1) // BLOCK
    cdef real score = 0
    cdef real* checkpoint
    memset(tape.a, 0, s.wn * sizeof(real))
    memcpy(tape.B, s.start, factor * sizeof(real))
    work.flat = s.flat
    if job.resume:
        checkpoint = job.states + sequence * (n + 2) * n
        work.flat = <index>checkpoint[(n + 1) * n]
        memcpy(tape.a, checkpoint, n * sizeof(real))
        copy_block(tape.B, s.wb, checkpoint + n, n, n, n)

    if not job.smooth:
        for block in range(blocks):
            score += run_block(s, work, job, tape, sequence, first + block * BLOCK, True)
        if job.states != NULL:
            write_state(s, job, sequence, tape.a, tape.B, work.flat)
    else:
        for block in range(blocks):
            checkpoint = tape.checkpoints + block * (s.wn + factor)
            memcpy(checkpoint, tape.a, s.wn * sizeof(real))
            memcpy(checkpoint + s.wn, tape.B, factor * sizeof(real))
            tape.flats[block] = work.flat
            if block < blocks - 1:
                run_block(s, work, job, tape, sequence, first + block * BLOCK, False)
        for block in range(blocks - 1, -1, -1):
            checkpoint = tape.checkpoints + block * (s.wn + factor)
            memcpy(tape.a, checkpoint, s.wn * sizeof(real))
            memcpy(tape.B, checkpoint + s.wn, factor * sizeof(real))
            work.flat = tape.flats[block]
            score += run_block(s, work, job, tape, sequence, first + block * BLOCK, True)
    job.scores[sequence] = score
    return 0


cdef int run_general(const System* s, const Gains* steady, const Job* job, const int64_t[::1] sequences) except -1:
    cdef Arena arena = Arena()
    cdef System varying = s[0]
    cdef Tape tape
    tape.varying = NULL
    if varies(job):
        own_arrays(&varying, job, arena)
        s = tape.varying = &varying
        steady = NULL
    cdef Work work = new_work(s, arena)
    cdef Gains gains
    cdef index i, longest = job.offsets[sequences[0] + 1] - job.offsets[sequences[0]]
    cdef index block = min(longest, BLOCK) if job.smooth else 0
    tape.a, tape.filtered = arena.reals(s.wn), arena.reals(s.wn)
    tape.residual, tape.projected = arena.reals(s.wd), arena.reals(s.wd)
    tape.B = arena.reals((block + 1) * 2 * s.n * s.wb)
    tape.V, tape.following = arena.reals(block * s.w3), arena.reals(s.w3)
    tape.steady.gains = NULL
    tape.steady.last, tape.work_done = 0, 0
    if steady != NULL and job.noise == NULL and longest > 2 * BLOCK:
        gains = steady[0]
        gains.total, tape.steady.gains = gains.log_det, &gains
        tape.group = new_group(s, arena, BLOCK)
        tape.state, tape.before = arena.reals((2 + s.n) * s.n), arena.reals(s.n * s.w3)
    if job.smooth:
        tape.checkpoints = arena.reals((longest // BLOCK + 1) * (s.wn + s.n * s.wb), False)
        tape.flats = <index*>arena.take((longest // BLOCK + 1) * sizeof(index), False)
        tape.joint = arena.reals((3 * s.n + 1) * s.w3)
    if job.sums != NULL:
        tape.noise, tape.loadings = arena.reals(block * s.wd), arena.reals(block * s.n * s.wd)
    with nogil:
        for i in range(sequences.shape[0]):
            run_sequence(s, &work, job, &tape, sequences[i])
    return 0
