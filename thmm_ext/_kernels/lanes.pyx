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
    # Where the rows are multinomial logits of z = (1, the inputs), `edges` has a matrix for each frame.
    index size, n_products  # the numbers in z, and their products in pairs, of which z itself comes first
    const real* products  # (frames, n_products)
    const int64_t* references  # (n,): the move of each row whose log odds are 0
    real* coefficients  # (n, n, size, LANES)
    real* gradient  # as those
    real* curvature  # (n, n, n, n_products, LANES), as in `hmm/logits.pxi`


cdef inline void fill_edges(const Chains* c, index n, index t) noexcept nogil:
    cdef real* row = c.edges + t * n * n * LANES
    cdef index i, j, k
    cdef vec odds, total
    for i in range(n):
        total = splat(0)
        for j in range(n):
            odds = splat(1)
            if j != c.references[i]:
                odds = splat(0)
                for k in range(c.size):
                    odds = odds + splat(c.products[t * c.n_products + k]) * load(
                        c.coefficients + ((i * n + j) * c.size + k) * LANES
                    )
                odds = vexp(if_less(splat(600), odds, splat(600), odds))
            store(row + j * LANES, odds)
            total = total + odds
        total = splat(1) / total
        for j in range(n):
            store(row + j * LANES, load(row + j * LANES) * total)
        row += n * LANES


cdef inline void add_times(real* sums, vec factor, const real* products, index count) noexcept nogil:
    cdef index k
    for k in range(count):
        store(sums + k * LANES, load(sums + k * LANES) + factor * splat(products[k]))


cdef inline void sum_row(
    const Chains* c, index n, index t, index i, const real* ahead, vec before, vec beta
) noexcept nogil:
    """Add the gradient and curvature of row i at frame t, from the alpha and beta of the frame before."""
    cdef const real* row = c.edges + (t * n + i) * n * LANES
    cdef const real* z = c.products + t * c.n_products
    cdef index j, k
    cdef vec reach
    for j in range(n):
        reach = before * load(row + j * LANES)
        add_times(c.gradient + (i * n + j) * c.size * LANES, reach * (load(ahead + j * LANES) - beta), z, c.size)
        for k in range(j + 1, n):
            add_times(
                c.curvature + ((i * n + j) * n + k) * c.n_products * LANES,
                reach * beta * load(row + k * LANES), z, c.n_products,
            )


cdef inline vec forward(const Chains* c, bint varies, index n, const real* rows, index length) noexcept nogil:
    cdef index t, i, j
    cdef vec top, total, reach, logs = splat(0), product = splat(1)
    cdef real* alpha = c.alpha
    cdef real* ratio = c.ratio
    cdef const real* edges = c.edges
    for t in range(length):
        if varies:
            fill_edges(c, n, t)
            edges = c.edges + t * n * n * LANES
        top = splat(-INFINITY)
        for j in range(n):
            top = vmax(top, load(rows + j * c.apart))
        total = splat(1e-300)
        for j in range(n):
            reach = load(c.starts + j * LANES) if t == 0 else splat(0)
            for i in range(n if t else 0):
                reach = reach + load(alpha + (i - n) * LANES) * load(edges + (i * n + j) * LANES)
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


cdef inline void backward(const Chains* c, bint varies, index n, real* rows, index length) noexcept nogil:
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
                total = total + load(c.edges + ((t * n * varies + i) * n + j) * LANES) * load(ahead + j * LANES)
                if not varies:
                    store(moves, load(moves) + before * load(ahead + j * LANES))
            if varies:
                sum_row(c, n, t, i, ahead, before, total)
            # A state that cannot be reached has no bound on its beta.
            store(c.beta + i * LANES, if_less(splat(0), before, total, splat(0)))
    for j in range(n):
        store(c.firsts + j * LANES, load(c.firsts + j * LANES) + load(rows + j * c.apart))


cdef inline vec both_ways(const Chains* c, bint varies, index n, real* rows, index length) noexcept nogil:
    cdef vec score = forward(c, varies, n, rows, length)
    backward(c, varies, n, rows, length)
    return score


cdef inline vec by_size(const Chains* c, bint varies, real* rows, index length) noexcept nogil:
    """A constant size unrolls the loops."""
    if c.n == 2:
        return both_ways(c, varies, 2, rows, length)
    if c.n == 3:
        return both_ways(c, varies, 3, rows, length)
    return both_ways(c, varies, c.n, rows, length)


cdef Chains chains_for(real[:, ::1] rows, const int64_t[::1] offsets, index chains, index n, Arena arena) except *:
    cdef index longest = np.diff(offsets).max()
    cdef Chains c
    if chains % LANES or rows.shape[1] < n * chains or rows.shape[0] != offsets[offsets.shape[0] - 1]:
        raise ValueError("the densities do not fit the chains")
    memset(&c, 0, sizeof(c))
    c.n, c.apart, c.stride = n, chains, rows.shape[1]
    c.starts, c.firsts, c.beta = arena.reals(n * LANES), arena.reals(n * LANES), arena.reals(2 * n * LANES)
    c.alpha, c.ratio = arena.reals(longest * n * LANES, False), arena.reals(longest * n * LANES, False)
    return c


def expect(real[:, ::1] rows, const int64_t[::1] offsets, const double[:, :] starts, const double[:, :, :] edges):
    """Each chain's log-likelihood, and its expected counts of first states and of moves.

    `starts` (chains, n) and `edges` (chains, n, n) are probabilities, for a multiple of `lanes` chains. Column
    state * chains + chain of `rows` holds log densities, which become the posteriors.
    """
    cdef index chains = starts.shape[0], n = starts.shape[1], first, s, i, j, k
    if edges.shape[0] != chains or edges.shape[1] != n or edges.shape[2] != n:
        raise ValueError("the edges do not fit the starts")
    results = np.empty(chains), np.empty((chains, n)), np.empty((chains, n, n))
    cdef double[::1] scores = results[0]
    cdef double[:, ::1] firsts = results[1]
    cdef double[:, :, ::1] moves = results[2]
    cdef Arena arena = Arena()
    cdef Chains c = chains_for(rows, offsets, chains, n, arena)
    c.edges, c.moves = arena.reals(n * n * LANES), arena.reals(n * n * LANES)
    cdef vec score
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
                score = score + by_size(&c, False, &rows[offsets[k], first], offsets[k + 1] - offsets[k])
            for s in range(LANES):
                scores[first + s] = lane(score, s)
                for i in range(n):
                    firsts[first + s, i] = c.firsts[i * LANES + s]
                    for j in range(n):
                        moves[first + s, i, j] = c.moves[(i * n + j) * LANES + s] * edges[first + s, i, j]
        restore_denormals(control)
    return results


def expect_varying(
    real[:, ::1] rows, const int64_t[::1] offsets, const double[:, :, :] starts, const double[:, :] coefficients,
    const int64_t[::1] references, const real[:, ::1] products,
):
    """As `expect` where the rows are logits, but with their gradient and curvature in place of the counts of moves.

    `starts` is (sequences, chains, n). The coefficients and the two sums have a flat row for each chain.
    """
    cdef index chains = starts.shape[1], n = starts.shape[2], first, s, i, k
    cdef Arena arena = Arena()
    cdef Chains c = chains_for(rows, offsets, chains, n, arena)
    c.size, c.n_products, c.references = coefficients.shape[1] // (n * n), products.shape[1], &references[0]
    if (
        starts.shape[0] != offsets.shape[0] - 1 or coefficients.shape[0] != chains or references.shape[0] != n
        or products.shape[0] != rows.shape[0] or 2 * c.n_products != c.size * (c.size + 1)
    ):
        raise ValueError("the starts, coefficients and inputs do not fit each other")
    cdef index n_slopes = n * n * c.size, n_curvatures = n * n * n * c.n_products
    results = np.empty(chains), np.empty((chains, n)), np.empty((chains, n_slopes)), np.empty((chains, n_curvatures))
    cdef double[::1] scores = results[0]
    cdef double[:, ::1] firsts = results[1], gradient = results[2], curvature = results[3]
    c.edges, c.moves = arena.reals(np.diff(offsets).max() * n * n * LANES, False), arena.reals(n * n * LANES)
    c.coefficients, c.gradient = arena.reals(n_slopes * LANES), arena.reals(n_slopes * LANES)
    c.curvature = arena.reals(n_curvatures * LANES)
    cdef vec score
    cdef unsigned control
    with nogil:
        control = flush_denormals()
        for first from 0 <= first < chains by LANES:
            memset(c.firsts, 0, n * sizeof(vec))
            memset(c.gradient, 0, n_slopes * sizeof(vec))
            memset(c.curvature, 0, n_curvatures * sizeof(vec))
            for s in range(LANES):
                for i in range(n_slopes):
                    c.coefficients[i * LANES + s] = coefficients[first + s, i]
            score = splat(0)
            for k in range(offsets.shape[0] - 1):
                for s in range(LANES):
                    for i in range(n):
                        c.starts[i * LANES + s] = starts[k, first + s, i]
                c.products = &products[offsets[k], 0]
                score = score + by_size(&c, True, &rows[offsets[k], first], offsets[k + 1] - offsets[k])
            for s in range(LANES):
                scores[first + s] = lane(score, s)
                for i in range(n):
                    firsts[first + s, i] = c.firsts[i * LANES + s]
                for i in range(n_slopes):
                    gradient[first + s, i] = c.gradient[i * LANES + s]
                for i in range(n_curvatures):
                    curvature[first + s, i] = c.curvature[i * LANES + s]
        restore_denormals(control)
    return results
