"""The semi-Markov recursions against enumeration of every segmentation."""

from itertools import combinations, pairwise, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.special import logsumexp

from thmm_ext.decode.ngram import NGram
from thmm_ext.inference.hsmm.tape import Counts, SemiMarkov, Tape
from thmm_ext.inference.lattice import first_pass
from thmm_ext.inference.lattice.first_pass import FirstPass, LabelChains
from thmm_ext.inference.lattice.lattice import Lattice

seeds = st.integers(0, 2**32 - 1)
quick = settings(max_examples=25, deadline=None, derandomize=True)


def log_probability(language, labels):
    table, following, ends = language.automaton
    state, total = 0, 0.0
    for label in labels:
        state, total = following[state, label], total + table[state, label]
    return total + ends[state]


def weights(rng, *shape, zeros=0.0):
    return np.where(rng.random(shape) < zeros, -np.inf, rng.normal(size=shape))


def segmentations(length, n_labels):
    """Each way to cut and label the frames, as a list of (start, stop, label)."""
    for count in range(length):
        for cuts in combinations(range(1, length), count):
            for labels in product(range(n_labels), repeat=count + 1):
                yield [(*span, j) for span, j in zip(pairwise((0, *cuts, length)), labels, strict=True)]


def enumerate_paths(chain, f):
    """Each path's score, its (label, cell) at each frame, and the table entries that it uses."""
    length, n, k = f.shape
    oldest = chain.stop.shape[1] - 1
    for segments in segmentations(length, n):
        frames = [
            (j, min(t - start, oldest), t == start) for start, stop, j in segments for t in range(start, stop)
        ]
        for cells in product(range(k), repeat=length):
            used = [("starts", frames[0][0], cells[0]), ("finish", *frames[-1][:2], cells[-1])]
            for ((i, age, _), m), ((j, _, begins), c) in pairwise(zip(frames, cells, strict=True)):
                if begins:
                    carried = m if chain.entry.shape[1] > 1 else 0
                    used += [("stop", i, age), ("exits", i, m), ("switch", i, j), ("entry", j, carried, c)]
                else:
                    used += [("go", j, age), ("within", j, m, c)]
            visited = np.arange(length), [j for j, *_ in frames], list(cells)
            yield f[visited].sum() + sum(getattr(chain, name)[*at] for name, *at in used), visited, used


@quick
@given(
    seeds, st.integers(1, 4), st.integers(1, 2), st.integers(1, 3), st.booleans(), st.sampled_from([1, 900])
)
def test_frames_match_enumeration(seed, length, k, ages, carried, spread):
    rng, n = np.random.default_rng(seed), 2
    shapes = (
        (n, k),
        (n, n),
        (n, k if carried else 1, k),
        (n, k, k),
        (n, k),
        (n, ages),
        (n, ages),
        (n, ages, k),
    )
    chain = SemiMarkov(*(weights(rng, *shape, zeros=0.15) for shape in shapes))
    f = spread * weights(rng, length, n, k)
    paths = [path for path in enumerate_paths(chain, f) if path[0] > -np.inf]
    run, best = Tape(chain, f, None, best=False), Tape(chain, f, None, best=True)
    scores = [tape.scales.sum() + tape.finished() for tape in (run, best)]
    if not paths:
        assert scores == [-np.inf, -np.inf]
        return
    total = logsumexp([score for score, *_ in paths])
    occupancy, counts = np.zeros(f.shape), Counts.zeros(chain)
    for score, visited, used in paths:
        occupancy[visited] += np.exp(score - total)
        for name, *at in used:
            if name != "exits":
                getattr(counts, name)[*at] += np.exp(score - total)
    assert scores[0] == approx(total, rel=1e-11)
    posterior = np.exp(run.alpha + run.backward(None, found_counts := Counts.zeros(chain))[0])[1:]
    found_counts.starts[:], found_counts.finish[:] = posterior[0].sum(axis=1), posterior[-1]
    assert posterior.sum(axis=2) == approx(occupancy, abs=1e-10)
    for ours, theirs in zip(found_counts, counts, strict=True):
        assert ours == approx(theirs, abs=1e-10)
    top, visited, _ = max(paths, key=lambda path: path[0])
    assert scores[1] == approx(top, rel=1e-11)
    assert best.trace(None)[1:, ::2].T.tolist() == list(visited[1:])


@quick
@given(seeds, st.integers(1, 5), st.integers(1, 4), st.sampled_from([0.0, 1.0]))
def test_graph_matches_enumeration(seed, length, order, smoothing):
    rng = np.random.default_rng(seed)
    language = NGram.estimate(
        [rng.integers(2, size=rng.integers(1, 5)) for _ in range(4)], 2, order, smoothing
    )
    arcs = [(start, stop, j) for stop in range(length + 1) for start in range(stop) for j in range(2)]
    graph, scores = Lattice(*np.array(arcs, np.int32).T.copy(), length), weights(rng, len(arcs), zeros=0.1)
    shares, tops = np.zeros(len(arcs)), {}
    for segments in segmentations(length, 2):
        used, labels = [arcs.index(arc) for arc in segments], tuple(j for *_, j in segments)
        if (score := scores[used].sum() + log_probability(language, labels)) > -np.inf:
            shares[used] += np.exp(score)
            tops[labels] = max(tops.get(labels, -np.inf), score)
    total, found = graph.posteriors(scores, language.automaton)
    assert np.exp(total) == approx(shares[graph.starts == 0].sum())
    assert found * np.exp(total) == approx(shares)
    best = [(tuple(graph.labels[used]), score) for score, used in graph.best(scores, language.automaton, 4)]
    expected = sorted(tops.items(), key=lambda item: -item[1])[:4]
    assert best == [(labels, approx(score)) for labels, score in expected]


def random_search(seed, length):
    rng = np.random.default_rng(seed)
    chains = LabelChains(weights(rng, 2, 2), weights(rng, 2, 2, 2, zeros=0.2), weights(rng, 2, 2))
    f = weights(rng, length, 2, 2)

    def segment(start, stop, j):
        return max(
            chains.entry[j, cells[0]]
            + f[np.arange(start, stop), j, cells].sum()
            + sum(chains.within[j, m, k] for m, k in pairwise(cells))
            + chains.exits[j, cells[-1]]
            for cells in product(range(2), repeat=stop - start)
        )

    arcs = [(start, stop, j) for stop in range(length + 1) for start in range(stop) for j in range(2)]
    return rng, chains, f, {arc: segment(*arc) for arc in arcs}


@quick
@given(seeds, st.integers(1, 5), st.sampled_from([0.0, 1.5, 4.0]))
def test_the_first_pass_keeps_exactly_the_arcs_within_its_beam(seed, length, beam):
    rng, chains, f, arcs = random_search(seed, length)
    starts, edges, ends = bigram = weights(rng, 2), weights(rng, 2, 2), weights(rng, 2)
    scored = []
    for segments in segmentations(length, 2):
        labels = [j for *_, j in segments]
        language = starts[labels[0]] + sum(edges[pair] for pair in pairwise(labels)) + ends[labels[-1]]
        scored.append((language + sum(arcs[arc] for arc in segments), segments))
    top = max(scored)[0]
    found = FirstPass(chains, f, bigram)
    assert list(zip(*found.best()[:3], strict=True)) in [path for score, path in scored if score > top - 1e-9]
    expected = {arc for score, segments in scored if score >= top - beam - 1e-9 for arc in segments}
    assert set(zip(*found.lattice(beam)[:3], strict=True)) == expected
    assert chains.score(f, *np.array(list(arcs)).T) == approx(list(arcs.values()))


@quick
@given(seeds, st.integers(1, 6), st.lists(st.integers(0, 1), min_size=1, max_size=4))
def test_alignment_matches_enumeration(seed, length, labels):
    _, chains, f, arcs = random_search(seed, length)
    fitting = [segments for segments in segmentations(length, 2) if [j for *_, j in segments] == labels]
    top = max((sum(arcs[arc] for arc in segments) for segments in fitting), default=-np.inf)
    score, bounds = chains.align(f, np.array(labels))
    assert score == approx(top)
    if top > -np.inf:
        assert sum(arcs[*span, j] for span, j in zip(bounds, labels, strict=True)) == approx(top)


def test_a_band_finds_the_whole_alignment():
    rng = np.random.default_rng(0)
    labels = np.cumsum(rng.integers(1, 5, 300)) % 5
    f = rng.normal(size=(len(frames := np.repeat(labels, rng.integers(1, 9, 300))), 5, 1))
    f[np.arange(len(f)), frames] += 4
    chains = LabelChains(np.zeros((5, 1)), np.zeros((5, 1, 1)), np.zeros((5, 1)))
    assert (chains.align(f, labels, width=30)[1] == chains.align(f, labels)[1]).all()


def test_frames_that_say_nothing_give_a_graph_of_bounded_size():
    chains = LabelChains(np.zeros((20, 1)), np.zeros((20, 1, 1)), np.zeros((20, 1)))
    found = FirstPass(chains, np.zeros((200, 20, 1)), (np.zeros(20), np.zeros((20, 20)), np.zeros(20)))
    assert 0 < len(found.lattice(5.0).starts) <= first_pass.MAX_DENSITY * 200


def test_arcs_outside_the_graph_are_refused():
    automaton = NGram.estimate([[0]], 1).automaton
    for arc in ([0, 3, 0], [1, 1, 0], [0, 1, 1], [-1, 1, 0]):
        with pytest.raises(ValueError, match="Arc 0"):
            Lattice(*np.array(arc, np.int32)[:, None], 2).best(np.zeros(1), automaton)
