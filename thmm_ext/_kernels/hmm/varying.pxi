# One frame's moves in a chain whose transitions vary: forward, backward, and along a path.
#
# The moves are a graph. Each node is the sum, over its edges, of a weight times an alpha of the last frame or an
# earlier node. The last nodes are the substates' pred, and any others are inner sums. So the one loop serves plain,
# coupled and sparse chains, at a cost of one product an edge. A node is named by its place in the frame's record.

ctypedef struct Edge:
    int64_t source
    int64_t place, mask  # its weight at frame t is table[place + (t & mask)]

ctypedef struct Graph:
    index inner, nodes  # node i lies at 2 * substates + i if i < inner, and is a pred otherwise
    const int64_t* first_edge  # (nodes + 1,)
    const Edge* edges
    Logits logits
    index origin  # the first frame of the sequence, or of its piece, among the inputs


cdef inline index place_of(const Graph* graph, index width, index node) noexcept nogil:
    return node + (2 * width if node < graph.inner else width - graph.inner)


cdef inline void load_frame(int mode, Graph* graph, index t, index length) noexcept nogil:
    t -= t & (BLOCK - 1)
    load_block(mode, &graph.logits, graph.origin + t, min(<index>BLOCK, length - t))


cdef inline Wide term(
    int mode, const Graph* graph, const Edge* edge, index t, const real* last, const real* now, index width,
    index plane,
) noexcept nogil:
    cdef Wide weight = get_one(mode, graph.logits.table + edge.place + (t & edge.mask), graph.logits.plane)
    return times(mode, get_one(mode, (last if edge.source < width else now) + edge.source, plane), weight)


cdef inline void predict_varying(
    int mode, const Graph* graph, index t, const real* last, real* now, index width, index plane
) noexcept nogil:
    cdef index node, e
    cdef Wide total
    put(mode, now + 2 * width - LANES, plane, zero(mode))
    for node in range(graph.nodes):
        e = graph.first_edge[node]
        total = zero(mode)
        if e < graph.first_edge[node + 1]:
            total = term(mode, graph, graph.edges + e, t, last, now, width, plane)
        for e in range(e + 1, graph.first_edge[node + 1]):
            total = plus(mode, total, term(mode, graph, graph.edges + e, t, last, now, width, plane))
        put_one(mode, now + place_of(graph, width, node), plane, total)


cdef inline void unpredict_varying(
    int mode, const Graph* graph, index t, const real* last, const real* now, index width, index plane,
    real* after, real* before, double* counts,
) noexcept nogil:
    """Share out each node's mass among its edges, last node first. `counts` has one number an edge."""
    cdef index node, e, place
    cdef const Edge* edge
    cdef Wide whole, part
    cdef vec ratio
    cdef real moved
    for e from 0 <= e < width by LANES:
        store(before + e, splat(0))
    for e from width <= e < plane - width by LANES:
        store(after + e, splat(0))
    for node in range(graph.nodes - 1, -1, -1):
        place = place_of(graph, width, node)
        whole = get_one(mode, now + place, plane)
        if not lane(whole.m, 0) > SMALLEST_NORMAL:
            continue
        ratio = splat(after[place - width]) * splat(1 / lane(whole.m, 0))
        for e in range(graph.first_edge[node], graph.first_edge[node + 1]):
            edge = graph.edges + e
            part = term(mode, graph, edge, t, last, now, width, plane)
            moved = lane(scaled(part.m * ratio, part.e - whole.e) if mode == WIDE else part.m * ratio, 0)
            counts[e] += moved
            graph.logits.flows[edge.place + (t & edge.mask)] += moved
            (before if edge.source < width else after - width)[edge.source] += moved


cdef inline bint is_drawn(double chance, double* uniform) noexcept nogil:
    """Whether the uniform number falls on this outcome. If so, it becomes a fresh one; if not, it moves on."""
    if uniform[0] < chance:
        uniform[0] /= chance
        return True
    uniform[0] -= chance
    return False


cdef inline index predecessor(
    int mode, const Graph* graph, index t, const real* last, const real* now, index width, index plane,
    index substate, double uniform,
) noexcept nogil:
    """The substate before this one: the best, or else one drawn. Among equals the path stays where it is."""
    cdef index node = graph.inner + substate, source = 0, e
    cdef Wide part, whole
    cdef double best, chance
    while True:
        whole, best = get_one(mode, now + place_of(graph, width, node), plane), -INFINITY
        for e in range(graph.first_edge[node], graph.first_edge[node + 1]):
            part = term(mode, graph, graph.edges + e, t, last, now, width, plane)
            if mode == BEST:
                if lane(part.m, 0) > best or (lane(part.m, 0) == best and graph.edges[e].source == substate):
                    best, source = lane(part.m, 0), graph.edges[e].source
                continue
            chance = lane(share(mode, part, whole), 0)
            if chance > 0:
                source = graph.edges[e].source
                if is_drawn(chance, &uniform):
                    break
        if source < width:
            return source
        node, source = source - 2 * width, 0
