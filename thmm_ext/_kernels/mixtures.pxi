# Mixtures with no memory: runs of columns pooled into one density each, and posteriors shared out again.
# A run's last vector reaches into the next run, so rows have a vector of slack and stores keep other lanes.


cdef inline vec within_run(index left, vec inside, vec outside) noexcept nogil:
    cdef real places[16]
    cdef int i
    for i in range(LANES):
        places[i] = i
    return if_less(load(places), splat(left), inside, outside)


def pool(
    const real[:, ::1] densities, const int64_t[::1] bounds, const real[::1] log_weights, real[:, ::1] out,
    real[:, ::1] shares=None,
):
    """out[t, j] = log sum of weight x density over the columns from bounds[j] to bounds[j + 1].

    `shares` gets each column's part of its sum.
    """
    cdef index n = densities.shape[0], runs = bounds.shape[0] - 1, stride = out.shape[1], block, t, j, c, stop
    cdef Arena arena = Arena()
    cdef real* sums = arena.reals(FRAME_BLOCK * stride)
    cdef real* parts = arena.reals(densities.shape[1])
    cdef const real* row
    cdef vec top, total, x
    cdef unsigned flags
    if densities.shape[1] < bounds[runs] + LANES - 1 or stride < runs or out.shape[0] < n:
        raise ValueError("the densities, bounds and output do not fit each other")
    with nogil:
        flags = flush_denormals()
        for block from 0 <= block < n by FRAME_BLOCK:
            for t in range(block, min(block + FRAME_BLOCK, n)):
                row = &densities[t, 0]
                for j in range(runs):
                    stop = bounds[j + 1]
                    top = splat(-INFINITY)
                    for c from bounds[j] <= c < stop by LANES:
                        top = vmax(top, within_run(stop - c, load(row + c) + load(&log_weights[c]), top))
                    top = across_max(top)
                    total = splat(0)
                    for c from bounds[j] <= c < stop by LANES:
                        x = within_run(stop - c, vexp(load(row + c) + load(&log_weights[c]) - top), splat(0))
                        store(parts + c, x)
                        total = total + x
                    total = across_sum(total)
                    out[t, j], sums[(t - block) * stride + j] = lane(top, 0), lane(total, 0)
                    if shares is not None:
                        total = if_less(splat(0), total, splat(1) / total, total)
                        for c from bounds[j] <= c < stop by LANES:
                            store(&shares[t, c], load(parts + c) * total)
            stop = min(n - block, <index>FRAME_BLOCK) * stride
            for c from 0 <= c < stop by LANES:
                store(sums + c, vlog(load(sums + c)))
            for c in range(stop):
                (&out[block, 0])[c] += sums[c]
                sums[c] = 0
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
