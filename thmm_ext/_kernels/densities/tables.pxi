# Symbols: each frame names rows of a table that has one column an emission. A negative row is missing.


cdef bint inside(const int64_t[:, ::1] rows, index size) noexcept nogil:
    cdef index t, i
    cdef int64_t largest = -1
    for t in range(rows.shape[0]):
        for i in range(rows.shape[1]):
            largest = max(largest, rows[t, i])
    return largest < size


def table_densities(const int64_t[:, ::1] rows, const real[:, ::1] table, real[:, ::1] out):
    """Write the sum of each frame's rows."""
    cdef index t, i, c
    cdef vec total
    if not inside(rows, table.shape[0]) or out.shape[0] < rows.shape[0] or out.shape[1] < table.shape[1]:
        raise ValueError("the rows, table and output do not fit each other")
    with nogil:
        for t in range(rows.shape[0]):
            for c from 0 <= c < table.shape[1] by LANES:
                total = splat(0)
                for i in range(rows.shape[1]):
                    if rows[t, i] >= 0:
                        total = total + load(&table[rows[t, i], c])
                store(&out[t, c], total)


def table_counts(const int64_t[:, ::1] rows, const real[:, ::1] weights, double[:, ::1] counts):
    """Add each frame's weights to its rows."""
    cdef index t, i, c
    if not inside(rows, counts.shape[0]) or weights.shape[0] < rows.shape[0] or weights.shape[1] < counts.shape[1]:
        raise ValueError("the rows, weights and counts do not fit each other")
    with nogil:
        for t in range(rows.shape[0]):
            for i in range(rows.shape[1]):
                if rows[t, i] >= 0:
                    for c from 0 <= c < counts.shape[1] by LANES:
                        tally(&counts[rows[t, i], c], load(&weights[t, c]))
