# What a Recursion holds in place of its matrices, where the transitions vary.

@cython.final
cdef class Moves:
    """The moves of a chain over one batch.

    Node i has the edges from `first_edge[i]` on; the first `inner` nodes are inner sums, and the others substates.
    An edge is a row of `edges`: its source, which is a substate or the number of substates plus an inner node; and its
    weight, which is an entry of a logit or the number of entries plus an index into the log `constants`.

    Row r of the logits has the `coefficients` from `first_entry[r]` on. `inputs` is (inputs, frames + 16).
    The sequence that begins at `offsets[i]` has the log probabilities `starts[i]`, unless that is None, and smoothing
    then writes its first frame's posterior to `firsts[i]`.
    """

    cdef Graph graph
    cdef Arena arena
    cdef object held
    cdef const double[::1] constants
    cdef const int64_t[::1] offsets
    cdef const double[:, ::1] starts
    cdef double[:, ::1] firsts
    cdef bint own_starts
    cdef index n_edges, n_entries, n_sums

    def __init__(
        self, index inner, const int64_t[::1] first_edge, const int64_t[:, ::1] edges, const double[::1] constants,
        const int64_t[::1] first_entry, const double[:, ::1] coefficients, const real[:, ::1] inputs,
        offsets, starts, firsts,
    ):
        cdef Logits* logits = &self.graph.logits
        cdef index size = inputs.shape[0] + 1, substates = first_edge.shape[0] - 1 - inner, e, n
        self.arena, self.held = Arena(), (first_edge, first_entry, coefficients, inputs)
        self.constants, self.offsets, self.starts, self.firsts = constants, offsets, starts, firsts
        self.own_starts, self.n_edges, self.n_entries = starts is not None, edges.shape[0], coefficients.shape[0]
        if SINGLE or coefficients.shape[1] != size or inputs.shape[1] < self.offsets[len(offsets) - 1] + LANES:
            raise ValueError("the inputs do not fit the coefficients or the offsets, or are not float64")
        cdef Edge* laid = <Edge*>self.arena.take(self.n_edges * sizeof(Edge))
        for e in range(self.n_edges):
            laid[e].source = edges[e, 0] + (0 if edges[e, 0] < substates else 2 * padded(substates) - substates)
            laid[e].mask = BLOCK - 1 if edges[e, 1] < self.n_entries else 0
            laid[e].place = edges[e, 1] + min(edges[e, 1], self.n_entries) * (BLOCK - 1)
        self.graph.inner, self.graph.nodes = inner, inner + substates
        self.graph.first_edge, self.graph.edges = &first_edge[0], laid
        logits.rows, logits.first_entry = first_entry.shape[0] - 1, &first_entry[0]
        logits.n_inputs, logits.coefficients = size - 1, &coefficients[0, 0]
        logits.inputs, logits.frames = &inputs[0, 0], inputs.shape[1]
        logits.plane, logits.loaded = padded(self.n_entries * BLOCK + constants.shape[0]), -1
        self.n_sums = self.n_entries * size
        for e in range(logits.rows):
            n = first_entry[e + 1] - first_entry[e]
            self.n_sums += n * (n - 1) // 2 * (size * (size + 1) // 2)

    cdef int begin(self, int mode, Graph* graph, bint counting, Arena arena) except -1:
        """Give one call a graph with working memory of its own."""
        cdef Logits* logits = &graph.logits
        cdef index size = self.graph.logits.n_inputs + 1, i
        graph[0] = self.graph
        logits.table = arena.reals(2 * logits.plane, False)
        for i in range(self.constants.shape[0]):
            put_log(mode, logits.table + self.n_entries * BLOCK + i, logits.plane, self.constants[i])
        if counting:
            logits.flows = arena.reals(logits.plane)
            logits.products = arena.reals(size * (size + 1) // 2 * BLOCK, False)
        return 0

    cdef index sequence_at(self, index frame) noexcept nogil:
        cdef index low = 0, high = self.offsets.shape[0] - 1, middle
        while high - low > 1:
            middle = (low + high) // 2
            if self.offsets[middle] <= frame:
                low = middle
            else:
                high = middle
        return low
