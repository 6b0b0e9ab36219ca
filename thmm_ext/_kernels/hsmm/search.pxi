# Best-path searches through labels that are each a small chain of states: entry, within and exits.

ctypedef struct Arc:
    int32_t start
    int32_t stop
    int32_t label


cdef inline void advance(
    const double* before, const double* within, const double* f, index K, double* after
) noexcept nogil:
    cdef index k, m
    cdef double top
    for k in range(K):
        top = -INFINITY
        for m in range(K):
            top = max(top, before[m] + within[m * K + k])
        after[k] = top + f[k]


def find_arcs(
    const double[:, :, ::1] f, const double[:, ::1] entry, const double[:, :, ::1] within,
    const double[:, ::1] exits, const double[:, ::1] arrive, const double[:, ::1] leave,
    const double[:, :, ::1] beta, double beam, index short, const int64_t[::1] reach, index most,
):
    """Each (start, stop, label) whose best path is within `beam` of the best; None if they pass `most`.

    An arc of more than `short` frames stops by `reach[start]`, and at a node whose own reach is not 0.
    """
    cdef index T = f.shape[0], N = f.shape[1], K = f.shape[2], s, t, j, k
    cdef vector[double] scratch = vector[double](2 * K)
    cdef double* states = scratch.data()
    cdef double* spare = states + K
    cdef double alive, ending
    cdef vector[Arc] arcs
    with nogil:
        for s in range(T):
            for j in range(N):
                for k in range(K):
                    states[k] = arrive[s, j] + entry[j, k] + f[s, j, k]
                for t in range(s, min(max(s + short, reach[s]), T)):
                    if t > s:
                        advance(states, &within[j, 0, 0], &f[t, j, 0], K, spare)
                        states, spare = spare, states
                    alive = ending = -INFINITY
                    for k in range(K):
                        alive = max(alive, states[k] + beta[t, j, k])
                        ending = max(ending, states[k] + exits[j, k])
                    if not alive >= -beam:
                        break
                    if ending + leave[t + 1, j] >= -beam and (t - s < short or reach[t + 1]):
                        arcs.push_back(Arc(s, t + 1, j))
            if <index>arcs.size() > most:
                break
    if <index>arcs.size() > most:
        return None
    found = np.empty((3, arcs.size()), np.int32)
    cdef int32_t[:, ::1] out = found
    for s in range(<index>arcs.size()):
        out[0, s], out[1, s], out[2, s] = arcs[s].start, arcs[s].stop, arcs[s].label
    return found


def score_arcs(
    const cython.floating[:, :, ::1] f, const double[:, ::1] entry, const double[:, :, ::1] within,
    const double[:, ::1] exits, const int64_t[::1] starts, const int64_t[::1] stops,
    const int64_t[::1] labels,
):
    """Each arc's best path through its label's states. One that extends the arc before it resumes there."""
    cdef index K = f.shape[2], a, j, k, t = 0
    cdef vector[double] scratch = vector[double](3 * K)
    cdef double* states = scratch.data()
    cdef double* spare = states + K
    cdef double* row = spare + K
    scores = np.full(starts.shape[0], -np.inf)
    cdef double[::1] out = scores
    with nogil:
        for a in range(starts.shape[0]):
            j = labels[a]
            if a == 0 or starts[a] != starts[a - 1] or j != labels[a - 1] or stops[a] < t:
                t = starts[a] + 1
                for k in range(K):
                    states[k] = entry[j, k] + f[t - 1, j, k]
            while t < stops[a]:
                for k in range(K):
                    row[k] = f[t, j, k]
                advance(states, &within[j, 0, 0], row, K, spare)
                states, spare = spare, states
                t += 1
            for k in range(K):
                out[a] = max(out[a], states[k] + exits[j, k])
    return scores


def align(
    const cython.floating[:, :, ::1] f, const double[:, ::1] entry, const double[:, :, ::1] within,
    const double[:, ::1] exits, const int64_t[::1] labels, index width,
):
    """The score of the best path through `labels`, and the frame at which each begins.

    Each frame keeps `width` positions of the transcript, around the best, from which the end can be reached.
    """
    cdef index T = f.shape[0], K = f.shape[2], P = labels.shape[0], t, p, j, k, m, low, high, peak = 0
    cdef index was_low = 0, was_high = 0, source, exit_state
    cdef double top, x, entering, leader
    cdef int16_t[:, :, ::1] back = np.empty((T, width, K), np.int16)  # a state, or ~state of the label before
    cdef double[:, :, ::1] states = np.empty((2, width, K))
    cdef int64_t[::1] lows = np.empty(T, np.int64)
    begins = np.zeros(P, np.int64)
    cdef int64_t[::1] begin = begins
    with nogil:
        for t in range(T):
            low = max(was_low, P - (T - t), min(peak - width // 2, P - width))
            high = min(was_high + 1, low + width, P)
            lows[t], leader = low, -INFINITY
            for p in range(low, high):
                j, exit_state, entering = labels[p], 0, 0 if t == 0 else -INFINITY
                if p > was_low:
                    for m in range(K):
                        x = states[1 - t % 2, p - 1 - was_low, m] + exits[labels[p - 1], m]
                        if x > entering:
                            entering, exit_state = x, m
                for k in range(K):
                    top, source = entering + entry[j, k], ~exit_state
                    for m in range(K if p < was_high else 0):
                        x = states[1 - t % 2, p - was_low, m] + within[j, m, k]
                        if x > top:
                            top, source = x, m
                    top += f[t, j, k]
                    states[t % 2, p - low, k], back[t, p - low, k] = top, source
                    if top > leader:
                        leader, peak = top, p
            was_low, was_high = low, high
        p, k, top = P - 1, 0, -INFINITY
        for m in range(K if was_low <= p < was_high else 0):
            x = states[(T - 1) % 2, p - was_low, m] + exits[labels[p], m]
            if x > top:
                top, k = x, m
        for t in range(T - 1 if top > -INFINITY else 0, 0, -1):
            k = back[t, p - lows[t], k]
            if k < 0:
                begin[p], k = t, ~k
                p -= 1
    return top, begins
