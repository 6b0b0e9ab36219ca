# Gaussians with full covariance, and autoregressive ones.
#
# A frame z holds its regressors and then its features. Each lane has a centre and a matrix W whose row r
# whitens feature r from the entries of z up to it: log density = constant - |W (z - centre)|**2.
# Rows of W and entries of z are padded with zeros to multiples of TILE.

cdef enum:
    TILE = 4


cdef inline void lanewise_tile(
    index depth, const real* a, index a_row, index a_step, const real* b, index b_row, index b_step, vec* total
) noexcept nogil:
    """total[r, c] = sum over k of a[r, k] * b[c, k], each lane by itself. Strides count vectors."""
    cdef int r, c
    cdef index k
    for r in range(TILE * TILE):
        total[r] = splat(0)
    for k in range(depth):
        for r in range(TILE):
            for c in range(TILE):
                total[r * TILE + c] = total[r * TILE + c] + (
                    load(a + (r * a_row + k * a_step) * LANES) * load(b + (c * b_row + k * b_step) * LANES)
                )


cdef inline void centred(const real* z, index size, const real* centre, real* out) noexcept nogil:
    cdef index i
    for i in range(size):
        store(out + i * LANES, splat(z[i]) - load(centre + i * LANES))


def affine_densities(
    const real[:, ::1] frames, index regressors, const real[:, :, ::1] centres,
    const real[:, :, :, ::1] whiteners, const real[::1] constants, real[:, ::1] out,
):
    """Centres are (vectors, entries, LANES) and whiteners (vectors, features, entries, LANES)."""
    cdef index n = frames.shape[0], size = frames.shape[1], entries = whiteners.shape[2], v, t, r, row, rows
    cdef int c
    cdef Arena arena = Arena()
    cdef real* offsets = arena.reals(TILE * entries * LANES)
    cdef vec white[TILE * TILE]
    cdef vec total[TILE]
    if size > entries or out.shape[0] < n or out.shape[1] < whiteners.shape[0] * LANES:
        raise ValueError("the frames, parameters and output do not fit each other")
    with nogil:
        for v in range(whiteners.shape[0]):
            for t from 0 <= t < n by TILE:
                rows = min(n - t, <index>TILE)
                for r in range(rows):
                    centred(&frames[t + r, 0], size, &centres[v, 0, 0], offsets + r * entries * LANES)
                for r in range(TILE):
                    total[r] = load(&constants[v * LANES])
                for row from 0 <= row < whiteners.shape[1] by TILE:
                    lanewise_tile(
                        min(size, regressors + row + TILE), offsets, entries, 1, &whiteners[v, row, 0, 0],
                        entries, 1, white,
                    )
                    for r in range(TILE):
                        for c in range(TILE):
                            total[r] = total[r] - white[r * TILE + c] * white[r * TILE + c]
                for r in range(rows):
                    store(&out[t + r, v * LANES], total[r])


def affine_moments(
    const real[:, ::1] frames, const real[:, :, ::1] centres, const real[:, ::1] weights,
    double[:, :, :, ::1] sums,
):
    """Add the weighted outer products of (z - centre, 1) to the lower triangle of (vectors, ., ., LANES)."""
    cdef index n = frames.shape[0], size = frames.shape[1], entries = sums.shape[1], v, t, k, i, j, found
    cdef index block = 16 if entries > 24 else FRAME_BLOCK  # both operands stay in the first-level cache
    cdef int r, c
    cdef Arena arena = Arena()
    cdef real* offsets = arena.reals(block * entries * LANES)
    cdef real* moved = arena.reals(block * entries * LANES)
    cdef index rows[FRAME_BLOCK]
    cdef vec total[TILE * TILE]
    cdef unsigned flags
    if size >= entries or weights.shape[0] < n or weights.shape[1] < sums.shape[0] * LANES:
        raise ValueError("the frames, parameters and weights do not fit each other")
    with nogil:
        flags = flush_denormals()
        for v in range(sums.shape[0]):
            t = 0
            while t < n:
                found = weighted_rows(&weights[t, v * LANES], weights.shape[1], min(n - t, block), rows)
                for k in range(found):
                    centred(&frames[t + rows[k], 0], size, &centres[v, 0, 0], offsets + k * entries * LANES)
                    store(offsets + (k * entries + size) * LANES, splat(1))
                    for i in range(k * entries, k * entries + size + 1):
                        store(moved + i * LANES, load(offsets + i * LANES) * load(&weights[t + rows[k], v * LANES]))
                for i from 0 <= i < (entries if found else 0) by TILE:
                    for j from 0 <= j < i + 1 by TILE:
                        lanewise_tile(found, moved + i * LANES, 1, entries, offsets + j * LANES, 1, entries, total)
                        for r in range(TILE):
                            for c in range(TILE):
                                tally(&sums[v, i + r, j + c, 0], total[r * TILE + c])
                t += block
        restore_denormals(flags)
