# Mixtures with no memory: runs of columns pooled into one density each, and posteriors shared out again.
# A run's last vector reaches into the next run, so rows have a vector of slack and runs go in order.


cdef inline vec within_run(index left, vec inside, vec outside) noexcept nogil:
    cdef real places[16]
    cdef int i
    for i in range(LANES):
        places[i] = i
    return if_less(load(places), splat(left), inside, outside)


cdef inline void pool_run(
    index frames, index size, const real* densities, index row, const real* log_weights,
    real* tops, real* sums, real* shares, index share_row,
) noexcept nogil:
    """Each step has a loop of its own, whose short turns the processor can overlap."""
    cdef index t, c
    cdef vec top, total, x
    for t in range(frames):
        top = splat(-INFINITY)
        for c from 0 <= c < size by LANES:
            top = vmax(top, within_run(size - c, load(densities + t * row + c) + load(log_weights + c), top))
        tops[t] = lane(across_max(top), 0)
    for t in range(frames):
        total = splat(0)
        for c from 0 <= c < size by LANES:
            x = vexp(load(densities + t * row + c) + load(log_weights + c) - splat(tops[t]))
            x = within_run(size - c, x, splat(0))
            total = total + x
            if shares != NULL:
                store(shares + t * share_row + c, x)
        sums[t] = lane(across_sum(total), 0)
    for t in range(frames if shares != NULL else 0):
        x = splat(1 / sums[t] if sums[t] > 0 else 0)
        for c from 0 <= c < size by LANES:
            store(shares + t * share_row + c, load(shares + t * share_row + c) * x)
    for t from 0 <= t < frames by LANES:
        store(tops + t, load(tops + t) + vlog(load(sums + t)))


def pool(
    const real[:, ::1] densities, const int64_t[::1] bounds, const real[::1] log_weights, real[:, ::1] out,
    real[:, ::1] shares=None,
):
    """out[t, j] = log sum of weight x density over the columns from bounds[j] to bounds[j + 1].

    `shares` gets each column's part of its sum.
    """
    cdef index n = densities.shape[0], runs = bounds.shape[0] - 1, block, frames, t, j, share_row = 0
    cdef real tops[FRAME_BLOCK]
    cdef real sums[FRAME_BLOCK]
    cdef real* parts = NULL
    cdef unsigned flags
    if densities.shape[1] < bounds[runs] + LANES - 1 or out.shape[1] < runs or out.shape[0] < n:
        raise ValueError("the densities, bounds and output do not fit each other")
    if shares is not None:
        share_row = shares.shape[1]
    memset(tops, 0, sizeof(tops))
    memset(sums, 0, sizeof(sums))
    with nogil:
        flags = flush_denormals()
        for block from 0 <= block < n by FRAME_BLOCK:
            frames = min(n - block, <index>FRAME_BLOCK)
            for j in range(runs):
                if share_row:
                    parts = &shares[block, bounds[j]]
                pool_run(
                    frames, bounds[j + 1] - bounds[j], &densities[block, bounds[j]], densities.shape[1],
                    &log_weights[bounds[j]], tops, sums, parts, share_row,
                )
                for t in range(frames):
                    out[block + t, j] = tops[t]
        restore_denormals(flags)


def unpool(const real[:, ::1] shares, const int64_t[::1] bounds, const real[:, ::1] occupancy, real[:, ::1] out):
    """out = each column's share of its run's occupancy, and 0 in the padding."""
    cdef index runs = bounds.shape[0] - 1, t, j, c
    cdef unsigned flags
    if min(shares.shape[1], out.shape[1]) < bounds[runs] + LANES - 1 or occupancy.shape[1] < runs:
        raise ValueError("the shares, bounds and output do not fit each other")
    with nogil:
        flags = flush_denormals()
        for t in range(shares.shape[0]):
            for c from bounds[runs] // LANES * LANES <= c < out.shape[1] - LANES + 1 by LANES:
                store(&out[t, c], splat(0))
            for j in range(runs):
                for c from bounds[j] <= c < bounds[j + 1] by LANES:
                    store(
                        &out[t, c],
                        within_run(bounds[j + 1] - c, load(&shares[t, c]) * splat(occupancy[t, j]), splat(0)),
                    )
        restore_denormals(flags)


def column_sums(const real[:, ::1] weights, double[::1] sums):
    """Add the rows of `weights` to `sums`, whose length is whole vectors."""
    cdef index t, c
    if weights.shape[1] < sums.shape[0]:
        raise ValueError("the rows are shorter than their sums")
    with nogil:
        for t in range(weights.shape[0]):
            for c from 0 <= c < sums.shape[0] by LANES:
                tally(&sums[c], load(&weights[t, c]))
