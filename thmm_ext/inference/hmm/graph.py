"""One frame's moves in a chain, as the graph of sums and products that the kernel runs where they vary."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from thmm_ext.inference.batch import IndexArray, offsets_of


class Graph(NamedTuple):
    """See `Moves` in the kernel. A place is an index into `switch`, `within`, `entry` and a 0, flattened and joined."""

    inner: int
    first_edge: IndexArray  # (nodes + 1,)
    edges: IndexArray  # (edges, 2): the source and the weight
    places: IndexArray  # (edges,)
    constants: IndexArray  # the place of each weight that does not vary


@lru_cache(maxsize=16)
def graph_of(sizes: tuple[int, ...], form: str, allowed: bytes, entries: bytes, n_entries: int) -> Graph:
    """For each place, `allowed` says whether it is possible, and `entries` which logit's entry it is, or -1."""
    inner, parts = _edges(np.array(sizes), form)
    targets, sources, places = np.hstack([np.array(np.broadcast_arrays(*part)) for part in parts])
    kept = np.flatnonzero(np.frombuffer(allowed, bool)[places])
    kept = kept[np.argsort(targets[kept], kind="stable")]
    weights = np.frombuffer(entries, np.int64)[places := places[kept]]
    constants, numbers = np.unique(places[weights < 0], return_inverse=True)
    weights[weights < 0] = n_entries + numbers
    first_edge = offsets_of(np.bincount(targets[kept], minlength=inner + sum(sizes)))
    return Graph(inner, first_edge, np.column_stack([sources[kept], weights]), places, constants)


def _edges(sizes: IndexArray, form: str) -> tuple[int, list[tuple[IndexArray | int, ...]]]:
    """The number of inner nodes, and groups of edges as their target nodes, sources and places."""
    n, k, total = len(sizes), int(sizes.max()), int(sizes.sum())
    block, place = np.nonzero(np.arange(k) < sizes[:, None])
    own, firsts = np.arange(total), offsets_of(sizes)
    last, now = np.nonzero(block[:, None] == block)
    within = n * n + (block[now] * k + place[last]) * k + place[now]
    if form == "plain":
        return 0, [(now, last, within)]
    if form == "shared":
        target, source = np.indices((total, n)).reshape(2, -1)
        switched = target, firsts[source] + place[target], source * n + block[target]
        return total, [switched, (total + now, total + last, within)]
    # The inner nodes: each state's total, what enters each state, and what stays in each substate.
    inner, entry = 2 * n + total, n * n + n * k * k
    source, target = np.nonzero(~np.eye(n, dtype=bool))
    return inner, [
        (block, own, entry + n * k),
        (n + target, total + source, source * n + target),
        (2 * n + own, own, block * (n + 1)),
        (inner + now, total + 2 * n + last, within),
        (inner + own, total + n + block, entry + block * k + place),
    ]
