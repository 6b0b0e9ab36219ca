# Rows of transition probabilities that are multinomial logits of each frame's inputs, for a block of frames.
#
# With z = (1, the inputs), entry e of a row has p_e = exp(c_e z) / sum_k exp(c_k z). Given each entry's expected
# count n_e at each frame, and the row's total n, the log-likelihood of the row has
#   the gradient   sum_t (n_e - n p_e) z                by c_e
#   the curvature  sum_t n p_e p_k z z'                 along c_e - c_k, for each pair of entries.
# Vectors run along the frames here.

cdef enum:
    BLOCK = 64  # frames whose probabilities are held at once

ctypedef struct Logits:
    index rows, n_inputs
    const int64_t* first_entry  # (rows + 1,)
    const double* coefficients  # (entries, 1 + n_inputs)
    const real* inputs  # (n_inputs, frames); a vector may be read from any frame
    index frames
    index plane  # from a mantissa in `table` to its exponent
    real* table  # (entries, BLOCK), and then the weights that are constant
    real* flows  # the expected counts, laid out as `table`
    real* products  # (pairs of numbers in z, BLOCK); the first 1 + n_inputs are z
    index loaded  # the first frame in `table`


cdef inline void load_block(int mode, Logits* logits, index first, index count) noexcept nogil:
    """Fill the table for `count` frames."""
    cdef index m = logits.n_inputs, plane = logits.plane, row, e, k, f
    cdef const double* c
    cdef real* table
    cdef vec top, total, x
    cdef Wide p
    if logits.loaded == first:
        return
    logits.loaded = first
    for row in range(logits.rows):
        for f from 0 <= f < count by LANES:
            table, top, total = logits.table + f, splat(-INFINITY), splat(0)
            for e in range(logits.first_entry[row], logits.first_entry[row + 1]):
                c = logits.coefficients + e * (m + 1)
                x = splat(c[0])
                for k in range(m):
                    x = x + splat(c[k + 1]) * load(logits.inputs + k * logits.frames + first + f)
                store(table + e * BLOCK, x)
                top = vmax(top, x)
            for e in range(logits.first_entry[row], logits.first_entry[row + 1]):
                x = load(table + e * BLOCK) - top
                p = wide_exp(x) if mode == WIDE else number(vexp(x), x)
                total = total + (scaled(p.m, p.e) if mode == WIDE else p.m)
                put(mode, table + e * BLOCK, plane, number(x, x) if mode == BEST else p)
            total = vlog(total) if mode == BEST else splat(1) / total
            for e in range(logits.first_entry[row], logits.first_entry[row + 1]):
                x = load(table + e * BLOCK)
                store(table + e * BLOCK, x - total if mode == BEST else x * total)


cdef inline vec probability(int mode, const Logits* logits, index place) noexcept nogil:
    cdef Wide p = get(mode, logits.table + place, logits.plane)
    return scaled(p.m, p.e) if mode == WIDE else p.m


cdef inline double* add_products(
    const real* series, const real* products, index n, index count, double* sums
) noexcept nogil:
    """Add a series times each of n products to the next n sums, and return those that follow."""
    cdef index q, f
    cdef vec total
    for q in range(n):
        total = splat(0)
        for f from 0 <= f < count by LANES:
            total = total + load(series + f) * load(products + q * BLOCK + f)
        sums[q] += lane(across_sum(total), 0)
    return sums + n


cdef void sum_block(int mode, Logits* logits, index count, double* sums) noexcept nogil:
    """Add each entry's gradient, and then each pair's curvature, to `sums`, and clear the flows."""
    cdef index size = logits.n_inputs + 1, n_products = size * (size + 1) // 2, row, e, k, f, q
    cdef double* curvatures = sums + logits.first_entry[logits.rows] * size
    cdef real* z = logits.products
    cdef real totals[BLOCK]
    cdef real expected[BLOCK]
    cdef real series[BLOCK]
    cdef vec total
    for f from 0 <= f < count by LANES:
        store(z + f, splat(1))
        for k in range(1, size):
            store(z + k * BLOCK + f, load(logits.inputs + (k - 1) * logits.frames + logits.loaded + f))
        q = size
        for e in range(1, size):
            for k in range(e, size):
                store(z + q * BLOCK + f, load(z + e * BLOCK + f) * load(z + k * BLOCK + f))
                q += 1
    for row in range(logits.rows):
        for f from 0 <= f < count by LANES:
            total = splat(0)
            for e in range(logits.first_entry[row], logits.first_entry[row + 1]):
                total = total + load(logits.flows + e * BLOCK + f)
            store(totals + f, total)
        for e in range(logits.first_entry[row], logits.first_entry[row + 1]):
            for f from 0 <= f < count by LANES:
                store(expected + f, load(totals + f) * probability(mode, logits, e * BLOCK + f))
                store(series + f, load(logits.flows + e * BLOCK + f) - load(expected + f))
                store(logits.flows + e * BLOCK + f, splat(0))
            sums = add_products(series, z, size, count, sums)
            for k in range(e + 1, logits.first_entry[row + 1]):
                for f from 0 <= f < count by LANES:
                    store(series + f, load(expected + f) * probability(mode, logits, k * BLOCK + f))
                curvatures = add_products(series, z, n_products, count, curvatures)
