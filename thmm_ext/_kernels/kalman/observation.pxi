# The observation equation as the recursion takes it: whitened, and with any values that have no noise.
#
# Such a value is an equality constraint on x. Its row gets a weight beside which all others are lost in rounding,
# and rotations with complete pivoting then eliminate it as direct substitution would.

cdef double DETERMINED = 1e10  # a constraint whose pivot is below this was already implied by earlier values


cdef void project(System* s, Work* work, bint compress) noexcept nogil:
    """Whiten [H | I] by R = L L'. With `compress`, rotate the result until H is triangular."""
    cdef index n = s.n, d = s.d, row = padded(s.n + s.d), i, j
    cdef real* A = work.A
    cdef real pivot
    memset(A, 0, d * row * sizeof(real))
    s.log_det, s.n_exact = 0, 0
    for i in range(d):
        for j in range(n):
            A[i * row + j] = s.H[j * s.wd + i]
        A[i * row + n + i] = 1
        for j in range(i):
            add_block(A + i * row, 0, A + j * row, 0, 1, row, -s.L[i * d + j])
        s.n_exact += s.L[i * d + i] == 0
        pivot = s.negligible[i] if s.L[i * d + i] == 0 else s.L[i * d + i]
        for j in range(row):
            A[i * row + j] /= pivot
        s.log_det += log(pivot)
    if compress:
        triangularise(work, A, row, d, row, n)
    for i in range(d):
        for j in range(n):
            s.C[j * s.wd + i] = A[i * row + j]
        for j in range(d):
            s.W[j * s.wd + i] = A[i * row + n + j]


cdef index eliminate(Work* work, index rows, index first, index stop, bint in_order) noexcept nogil:
    """As `triangularise` on A from row and column `first`, for rows of which some are constraints. Returns how
    many of those were used. Columns are reordered, unless they must stay `in_order`."""
    cdef index wa = work.wa, used = 0, top, i, j, best, column
    cdef real* A = work.A
    cdef real sign
    for top in range(first, stop):
        best = column = top
        for i in range(top, rows):
            for j in range(top, top + 1 if in_order else stop):
                if fabs(A[i * wa + j]) > fabs(A[best * wa + column]):
                    best, column = i, j
        for i in range(first, rows):
            A[i * wa + top], A[i * wa + column] = A[i * wa + column], A[i * wa + top]
        sign = copysign(1, A[best * wa + top])
        for j in range(wa):
            A[best * wa + j], A[top * wa + j] = A[top * wa + j], sign * A[best * wa + j]
        work.exact[top], work.exact[best] = work.exact[best], work.exact[top]
        for i in range(top + 1, rows):
            if A[i * wa + top] != 0:
                rotate(A + top * wa, A + i * wa, wa, A[top * wa + top], A[i * wa + top])
                A[i * wa + top] = 0
        if in_order or A[top * wa + top] > DETERMINED:
            used += work.exact[top]
    return used
