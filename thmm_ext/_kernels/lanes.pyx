"""Forward-backward for many small chains over the same frames, one chain to a vector lane.

A chain of two or three states leaves most of a vector idle, and each frame waits for the last. Here every lane
is busy. Each frame is merely rescaled, which can lose a path that trails by 1e300: good enough to rank starts.
"""

import numpy as np

include "simd/vector.pxi"
include "simd/elementary.pxi"
include "simd/denormals.pxi"

cdef struct Chains:  # one vector of them
    index n  # states
    index apart  # from one state's column to the next's
    index stride  # from one frame's row to the next's
    real* starts  # (n, LANES)
    real* edges  # (n, n, LANES)
    real* moves  # (n, n, LANES): the expected counts, not yet multiplied by the edges
    real* firsts  # (n, LANES)
    real* alpha  # (frames, n, LANES): P(state | frames so far)
    real* ratio  # (frames, n, LANES): each density over that of the frame given those before
    real* beta  # (2, n, LANES)


cdef inline vec forward(const Chains* c, index n, const real* rows, index length) noexcept nogil:
    cdef index t, i, j
    cdef vec top, total, reach, logs = splat(0), product = splat(1)
    cdef real* alpha = c.alpha
    cdef real* ratio = c.ratio
    for t in range(length):
        top = splat(-INFINITY)
        for j in range(n):
            top = vmax(top, load(rows + j * c.apart))
        total = splat(1e-300)
        for j in range(n):
            reach = load(c.starts + j * LANES) if t == 0 else splat(0)
            for i in range(n if t else 0):
                reach = reach + load(alpha + (i - n) * LANES) * load(c.edges + (i * n + j) * LANES)
            store(ratio + j * LANES, vexp(load(rows + j * c.apart) - top))
            store(alpha + j * LANES, reach * load(ratio + j * LANES))
            total = total + load(alpha + j * LANES)
        product = product * total  # its exponent moves to `logs`, so that one log serves the sequence
        logs, product = logs + top + exponent_of(product) * splat(LN2), mantissa_of(product)
        total = splat(1) / total
        for j in range(n):
            store(alpha + j * LANES, load(alpha + j * LANES) * total)
            store(ratio + j * LANES, load(ratio + j * LANES) * total)
        rows, alpha, ratio = rows + c.stride, alpha + n * LANES, ratio + n * LANES
    return logs + vlog(product)


cdef inline void backward(const Chains* c, index n, real* rows, index length) noexcept nogil:
    cdef index t, i, j
    cdef vec total, before
    cdef real* ahead = c.beta + n * LANES
    cdef real* moves
    for j in range(n):
        store(c.beta + j * LANES, splat(1))
    for t in range(length - 1, -1, -1):
        for j in range(n):
            store(rows + t * c.stride + j * c.apart, load(c.alpha + (t * n + j) * LANES) * load(c.beta + j * LANES))
            store(ahead + j * LANES, load(c.ratio + (t * n + j) * LANES) * load(c.beta + j * LANES))
        for i in range(n if t else 0):
            total, before = splat(0), load(c.alpha + ((t - 1) * n + i) * LANES)
            for j in range(n):
                moves = c.moves + (i * n + j) * LANES
                total = total + load(c.edges + (i * n + j) * LANES) * load(ahead + j * LANES)
                store(moves, load(moves) + before * load(ahead + j * LANES))
            # A state that cannot be reached has no bound on its beta.
            store(c.beta + i * LANES, if_less(splat(0), before, total, splat(0)))
    for j in range(n):
        store(c.firsts + j * LANES, load(c.firsts + j * LANES) + load(rows + j * c.apart))


cdef inline vec both_ways(const Chains* c, index n, real* rows, index length) noexcept nogil:
    cdef vec score = forward(c, n, rows, length)
    backward(c, n, rows, length)
    return score


def expect(real[:, ::1] rows, const int64_t[::1] offsets, const double[:, :] starts, const double[:, :, :] edges):
    """Each chain's log-likelihood, and its expected counts of first states and of moves.

    `starts` (chains, n) and `edges` (chains, n, n) are probabilities, for a multiple of `lanes` chains. Column
    state * chains + chain of `rows` holds log densities, which become the posteriors.
    """
    cdef index chains = starts.shape[0], n = starts.shape[1], longest = np.diff(offsets).max(), first, s, i, j, k
    if chains % LANES or rows.shape[1] < n * chains or rows.shape[0] != offsets[offsets.shape[0] - 1]:
        raise ValueError("the densities do not fit the chains")
    if edges.shape[0] != chains or edges.shape[1] != n or edges.shape[2] != n:
        raise ValueError("the edges do not fit the starts")
    results = np.empty(chains), np.empty((chains, n)), np.empty((chains, n, n))
    cdef double[::1] scores = results[0]
    cdef double[:, ::1] firsts = results[1]
    cdef double[:, :, ::1] moves = results[2]
    cdef Arena arena = Arena()
    cdef Chains c = Chains(
        n, chains, rows.shape[1], arena.reals(n * LANES), arena.reals(n * n * LANES), arena.reals(n * n * LANES),
        arena.reals(n * LANES), arena.reals(longest * n * LANES, False), arena.reals(longest * n * LANES, False),
        arena.reals(2 * n * LANES),
    )
    cdef vec score
    cdef real* own
    cdef unsigned control
    with nogil:
        control = flush_denormals()
        for first from 0 <= first < chains by LANES:
            for s in range(LANES):
                for i in range(n):
                    c.starts[i * LANES + s], c.firsts[i * LANES + s] = starts[first + s, i], 0
                    for j in range(n):
                        c.edges[(i * n + j) * LANES + s], c.moves[(i * n + j) * LANES + s] = edges[first + s, i, j], 0
            score = splat(0)
            for k in range(offsets.shape[0] - 1):
                own, i = &rows[offsets[k], first], offsets[k + 1] - offsets[k]
                if n == 2:  # a constant size unrolls the loops
                    score = score + both_ways(&c, 2, own, i)
                elif n == 3:
                    score = score + both_ways(&c, 3, own, i)
                else:
                    score = score + both_ways(&c, n, own, i)
            for s in range(LANES):
                scores[first + s] = lane(score, s)
                for i in range(n):
                    firsts[first + s, i] = c.firsts[i * LANES + s]
                    for j in range(n):
                        moves[first + s, i, j] = c.moves[(i * n + j) * LANES + s] * edges[first + s, i, j]
        restore_denormals(control)
    return results
