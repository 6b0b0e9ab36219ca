# Paths from node 0 to node `last` through arcs sorted by their stop, under an automaton of labels.
# A node holds a token only for the automaton's states that reach it, so a high order costs what it uses.
# A node that more than `crowd` states reach drops those that are `beam` behind its best.

ctypedef struct Token:
    int32_t state
    double alpha
    double beta
    double terms  # while a sum is open its value is the largest term times this


cdef inline void gather(double* top, double* terms, double x) noexcept nogil:
    if x > top[0]:
        terms[0] = terms[0] * exp(top[0] - x) + 1
        top[0] = x
    elif x - top[0] > -40:
        terms[0] += exp(x - top[0])


ctypedef struct Path:
    int32_t state
    int32_t arc
    index previous
    double score
    uint64_t key  # a hash of its labels, so that only the best timing of each sequence is kept


cdef inline void offer(Path* kept, index n, Path path) noexcept nogil:
    """Put a path that beats the last of `n` in its place among them."""
    cdef index i = 0
    while i < n - 1 and not (kept[i].key == path.key and kept[i].score > -INFINITY):
        i += 1
    if kept[i].score >= path.score:
        return
    while i > 0 and kept[i - 1].score < path.score:
        kept[i] = kept[i - 1]
        i -= 1
    kept[i] = path


@cython.final
cdef class Graph:
    cdef const int32_t[::1] starts, stops, labels
    cdef const double[::1] scores, ends
    cdef const double[::1, :] table  # a label's column is read for many states in turn
    cdef const int32_t[::1, :] following
    cdef index last

    def __init__(self, starts, stops, labels, last, scores, table, following, ends):
        self.starts, self.stops, self.labels, self.last = starts, stops, labels, last
        self.scores, self.table, self.following, self.ends = scores, table, following, ends
        if not len(starts) == len(stops) == len(labels) == len(scores) or last < 0:
            raise ValueError("Each arc needs a start, a stop, a label and a score.")
        cdef index a
        for a in range(self.starts.shape[0]):
            if not (
                0 <= self.starts[a] < self.stops[a] <= self.last
                and 0 <= self.labels[a] < self.table.shape[1]
                and (a == 0 or self.stops[a - 1] <= self.stops[a])
            ):
                raise ValueError(f"Arc {a} lies outside the graph, or out of the order of their stops.")

    def posteriors(self, index crowd, double beam):
        """The log of the sum over all paths, and each arc's share of it."""
        cdef index n = self.starts.shape[0], node, a = 0, i, j, label
        cdef vector[Token] tokens
        cdef vector[index] first = vector[index](self.last + 2, 1)
        cdef vector[index] slot = vector[index](self.table.shape[0], -1)
        cdef double x, top, terms, total = -INFINITY
        cdef int32_t state
        shares = np.zeros(n)
        cdef double[::1] share = shares
        with nogil:
            tokens.push_back(Token(0, 0.0, -INFINITY, 1.0))
            first[0] = 0
            for node in range(1, self.last + 1):
                while a < n and self.stops[a] == node:
                    label = self.labels[a]
                    for i in range(first[self.starts[a]], first[self.starts[a] + 1]):
                        x = tokens[i].alpha + self.table[tokens[i].state, label] + self.scores[a]
                        if x > -INFINITY:
                            state = self.following[tokens[i].state, label]
                            if slot[state] < first[node]:
                                slot[state] = tokens.size()
                                tokens.push_back(Token(state, x, -INFINITY, 1.0))
                            else:
                                gather(&tokens[slot[state]].alpha, &tokens[slot[state]].terms, x)
                    a += 1
                top, j = -INFINITY, first[node]
                for i in range(j, <index>tokens.size()):
                    tokens[i].alpha += log(tokens[i].terms)
                    tokens[i].terms = 1
                    top = max(top, tokens[i].alpha)
                top = top - beam if <index>tokens.size() - j > crowd else -INFINITY
                for i in range(j, <index>tokens.size()):
                    slot[tokens[i].state] = -1
                    if tokens[i].alpha >= top:
                        tokens[j] = tokens[i]
                        j += 1
                tokens.resize(j)
                first[node + 1] = j
            for i in range(first[self.last], first[self.last + 1]):
                tokens[i].beta = self.ends[tokens[i].state]
                total = log_add(total, tokens[i].alpha + tokens[i].beta)
            node = -1
            for a in range(n - 1 if total > -INFINITY else -1, -1, -1):
                if self.stops[a] != node:
                    node = self.stops[a]
                    for j in range(first[node], first[node + 1]):
                        slot[tokens[j].state] = j
                        tokens[j].beta += log(tokens[j].terms)
                label, top, terms = self.labels[a], -INFINITY, 0
                for i in range(first[self.starts[a]], first[self.starts[a] + 1]):
                    j = slot[self.following[tokens[i].state, label]]
                    if first[node] <= j < first[node + 1]:
                        x = self.table[tokens[i].state, label] + self.scores[a] + tokens[j].beta
                        gather(&tokens[i].beta, &tokens[i].terms, x)
                        gather(&top, &terms, x + tokens[i].alpha)
                share[a] = terms * exp(top - total)
        return total, shares

    def best(self, index count, index crowd, double beam):
        """The scores and arcs of up to `count` best paths whose label sequences differ."""
        cdef index n = self.starts.shape[0], node, a = 0, i, j, label
        cdef vector[Path] paths
        cdef vector[Path] winners
        cdef vector[index] first = vector[index](self.last + 2, 1)
        cdef vector[index] slot = vector[index](self.table.shape[0], -1)
        cdef Path path, empty = Path(0, -1, -1, -INFINITY, 0)
        cdef double top
        count = max(count, 1)
        with nogil:
            paths.push_back(Path(0, -1, -1, 0.0, 1))
            first[0] = 0
            for node in range(1, self.last + 1):
                while a < n and self.stops[a] == node:
                    label = self.labels[a]
                    for i in range(first[self.starts[a]], first[self.starts[a] + 1]):
                        path.score = paths[i].score + self.table[paths[i].state, label] + self.scores[a]
                        if path.score > -INFINITY:
                            path.state = self.following[paths[i].state, label]
                            if slot[path.state] < first[node]:
                                slot[path.state] = paths.size()
                                for j in range(count):
                                    paths.push_back(empty)
                            j = slot[path.state]
                            if path.score > paths[j + count - 1].score:
                                path.arc, path.previous = a, i
                                path.key = (paths[i].key + label + 1) * <uint64_t>0x9E3779B97F4A7C15ULL
                                path.key ^= path.key >> 29
                                offer(&paths[j], count, path)
                    a += 1
                top, j = -INFINITY, first[node]
                if <index>paths.size() - j > crowd * count:
                    for i in range(j, <index>paths.size()):
                        top = max(top, paths[i].score - beam)
                for i in range(j, <index>paths.size()):
                    slot[paths[i].state] = -1
                    if paths[i].score > top:
                        paths[j] = paths[i]
                        j += 1
                paths.resize(j)
                first[node + 1] = j
            winners.resize(count, empty)
            for i in range(first[self.last], first[self.last + 1]):
                path = paths[i]
                path.score += self.ends[path.state]
                if path.score > winners[count - 1].score:
                    offer(&winners[0], count, path)
        found = []
        for j in range(count):
            path = winners[j]
            if path.score > -INFINITY:
                arcs = []
                while path.arc >= 0:
                    arcs.append(path.arc)
                    path = paths[path.previous]
                found.append((winners[j].score, np.array(arcs[::-1], np.int64)))
        return found
