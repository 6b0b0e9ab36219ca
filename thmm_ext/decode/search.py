"""Two-pass decoding of one recording: lattice generation, then rescoring."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from thmm_ext._labels import MAYBE_SILENCE, SILENCE, bare_name
from thmm_ext.decode.durations import LogGaussianDurations
from thmm_ext.decode.ngram import NGram
from thmm_ext.decode.scorer import Scorer
from thmm_ext.decode.segments import Segments, utterance_name
from thmm_ext.inference.batch import Batch, Float64Array, FloatArray, IndexArray, offsets_of
from thmm_ext.inference.lattice.first_pass import FirstPass
from thmm_ext.inference.lattice.lattice import Automaton, Lattice, power

BEAM = 6.0  # in nats of the language model
WINDOW = 4000  # frames searched at once, which bounds the memory
MARGIN = 300  # frames at a window's end whose boundaries are left to the next window
UNLIMITED = np.iinfo(np.int64).max


class DecoderWeights(NamedTuple):
    """An arc scores acoustic @ scores + duration * log P(length) + language * log P(label) - penalty."""

    acoustic: Float64Array  # (models,)
    duration: float
    language: float
    penalty: float  # the insertion penalty
    temperature: float  # divides the scores before posteriors are taken


class Path(NamedTuple):
    labels: IndexArray
    bounds: IndexArray
    confidences: Float64Array
    score: float


class Window(NamedTuple):
    start: int  # its first frame in the recording
    history: list[int]  # the last labels before it
    resumed: int | None  # the label of a segment that the window before it left open
    final: bool

    def automaton(self, language: NGram) -> Automaton:
        automaton = language.automaton
        if self.start:
            automaton = automaton.after(np.array(self.history, np.int64))
            if self.resumed is not None:
                automaton.table[0] = np.where(np.arange(automaton.table.shape[1]) == self.resumed, 0, -np.inf)
        return automaton if self.final else automaton._replace(ends=np.zeros_like(automaton.ends))


@dataclass
class ScoredLattice:
    """A window's lattice, with each model's score of each arc."""

    window: Window
    arcs: Lattice
    automaton: Automaton
    acoustic: Float64Array  # (models, arcs)
    durations: Float64Array  # (arcs,)

    def frame_posteriors(self, weights: DecoderWeights) -> Float64Array:
        """(frames, labels)."""
        arcs, n = self.arcs, self.automaton.table.shape[1]
        shares = arcs.posteriors(*self._weighted(weights))[1]
        begun, ended = (np.bincount(at * n + arcs.labels, shares, (arcs.last + 1) * n) for at in arcs[:2])
        return (begun - ended).reshape(-1, n).cumsum(axis=0)[:-1].clip(1e-10, 1)

    def totals(self, values: Float64Array, which: Any = slice(None)) -> Float64Array:
        """The sum of (frames, labels) values along each arc, or some."""
        sums = np.vstack([np.zeros(values.shape[1]), values.cumsum(axis=0)])
        starts, stops, labels, _ = self.arcs.take(which)
        return sums[stops, labels] - sums[starts, labels]

    def paths(self, weights: DecoderWeights, n: int = 1, confidences: bool = True) -> list[Path]:
        posteriors, found = self.frame_posteriors(weights) if confidences else None, []
        for score, path in self.arcs.best(*self._weighted(weights), n):
            starts, stops, labels, _ = self.arcs.take(path)
            lengths = stops - starts
            means = np.ones(len(path)) if posteriors is None else self.totals(posteriors, path) / lengths
            bounds = np.column_stack([starts, stops]).astype(np.int64) + self.window.start
            found.append(Path(labels.astype(np.int64), bounds, means.clip(0, 1), score))
        return found

    def _weighted(self, weights: DecoderWeights) -> tuple[Float64Array, Automaton]:
        acoustic, duration, language, penalty, temperature = weights
        scores = self.durations * (duration / temperature)
        for model in np.flatnonzero(acoustic):
            scores += power(self.acoustic[model], acoustic[model] / temperature)
        return scores, self.automaton.scaled(language / temperature, penalty / temperature)


@dataclass
class Search:
    """The acoustic, duration and language models of a recogniser."""

    scorers: list[Scorer]
    first: Scorer  # one of them, or a model that serves only the first pass
    durations: LogGaussianDurations
    language: NGram
    bigram: NGram
    longest_runs: IndexArray  # (labels,): see `longest_runs`

    def first_passes(
        self, recording: Batch, first: tuple[float, float], frames: FloatArray | None = None
    ) -> Iterator[tuple[Window, Batch, FloatArray, FirstPass, Lattice]]:
        """Each window, its frames, their scores, its first pass, and the settled part of its best path.

        `first` is the language scale and the insertion penalty. `frames` is `score_frames`, if at hand.
        """
        assert self.first.chains is not None
        total, window = len(recording.frames), Window(0, [], None, False)
        while not window.final:
            start = window.start
            stop = total if total - start <= WINDOW + MARGIN else start + WINDOW
            window = window._replace(final=stop == total)
            offsets = offsets_of([stop - start])
            piece = replace(recording, frames=recording.frames[start:stop], offsets=offsets)
            scores = self.first.score_frames(piece) if frames is None else frames[start:stop]
            bigram = window.automaton(self.bigram).scaled(*first).bigram()
            found = FirstPass(self.first.chains, scores, bigram)
            if not found.possible:
                raise ValueError(
                    f"{utterance_name(recording, 0)}: the models rule out every labelling of frames "
                    f"{start} to {stop}. Check the features."
                )
            best, resumed = found.best(), None
            if not window.final:
                settled = best.stops[best.stops <= WINDOW - MARGIN]
                if settled.max(initial=0) > WINDOW // 2:
                    best = best.take(slice(len(settled)))._replace(last=int(settled[-1]))
                else:
                    resumed = int(best.labels[-1])
            yield window, piece, scores, found, best
            history = window.history + best.labels[: None if resumed is None else -1].tolist()
            window = Window(start + best.last, history[-self.language.order - 1 :], resumed, window.final)

    def lattices(
        self, recording: Batch, first: tuple[float, float], beam: float, needed: IndexArray
    ) -> Iterator[ScoredLattice]:
        """Each window's lattice, rescored by the `needed` models."""
        for window, piece, scores, found, best in self.first_passes(recording, first):
            lattice = found.lattice(beam * first[0])
            lattice = lattice.take(lattice.stops <= best.last)._replace(last=best.last)
            starts, stops, labels = (part.astype(np.int64) for part in lattice[:3])
            arcs = Segments(piece, starts, stops, offsets_of([len(starts)]))
            acoustic = np.zeros((len(self.scorers), len(starts)))
            for model in needed:
                scorer = self.scorers[model]
                acoustic[model] = scorer.score_arcs(arcs, labels, scores if scorer is self.first else None)
            # The floor leaves a path even if one model rules out all, as it may for very short segments.
            acoustic = np.maximum(acoustic, -1e9)
            # Silence may last any time. For other labels, length is what tells one from several in a row.
            longest = np.where(self.longest_runs == UNLIMITED, UNLIMITED, self.durations.longest)
            lengths = np.minimum(arcs.lengths, longest[labels])
            durations = self.durations.log_probability(lengths, labels)
            automaton = window.automaton(self.language)
            if np.isinf(automaton.table).any() and not lattice.best(durations, automaton):
                automaton = window.automaton(self.bigram)
            yield ScoredLattice(window, lattice, automaton, acoustic, durations)

    def n_best(self, lattices: Iterable[ScoredLattice], weights: DecoderWeights, n: int) -> list[Path]:
        """The `n` best paths through a recording's windows whose labels differ, best first."""
        windows, options = [], []
        for lattice in lattices:
            windows.append(lattice.window)
            options.append(lattice.paths(weights, n if n == 1 else 2 * n))
        choices: list[tuple[float, Any]] = [(0.0, None)]
        for paths in options:
            extended = ((score + path.score, (path, before)) for score, before in choices for path in paths)
            choices = heapq.nlargest(2 * n, extended, key=lambda choice: choice[0])
        distinct: dict[bytes, Path] = {}  # merging segments can make two paths the same
        for _, link in choices:
            parts = []
            while link is not None:
                path, link = link
                parts.append(path)
            path = self.joined(windows, parts[::-1])
            distinct.setdefault(path.labels.tobytes(), path)
        return list(distinct.values())[:n]

    def joined(self, windows: list[Window], parts: list[Path]) -> Path:
        """One path from the windows'. A run of silences that is longer than any in training is one segment."""
        labels, bounds, confidences = (np.concatenate([part[field] for part in parts]) for field in range(3))
        begins = np.append(True, labels[1:] != labels[:-1])
        cut = np.isin(bounds[:, 0], [window.start for window in windows if window.resumed is not None])
        run = begins.cumsum() - 1
        usual = np.bincount(run, begins | ~cut)[run] <= self.longest_runs[labels]
        firsts = np.flatnonzero(begins | (usual & ~cut))
        merged = np.column_stack([bounds[firsts, 0], np.maximum.reduceat(bounds[:, 1], firsts)])
        means = np.add.reduceat(confidences * np.diff(bounds)[:, 0], firsts) / np.diff(merged)[:, 0]
        return Path(labels[firsts], merged, means, sum(part.score for part in parts))


def longest_runs(transcripts: list[IndexArray], classes: list[Any]) -> IndexArray:
    """The most times in a row that each label may be recognised. Only silence has a limit: that of training.

    A long pause passes through the states of silence again and again, and would come out as many segments.
    Frames cannot tell that from a label said several times, so silence is known by its name. A name that may
    also be a word or a sound counts if it begins and ends most utterances, and is usually followed by another.
    """
    n_labels = len(classes)
    names = [bare_name(label) for label in classes]
    longest, runs = np.ones(n_labels, np.int64), np.zeros(n_labels)
    for labels in transcripts:
        for label, run in groupby(labels.tolist()):
            longest[label] = max(longest[label], len(list(run)))
            runs[label] += 1
    several = [labels for labels in transcripts if len(labels) > 2]
    framing = np.bincount([labels[0] for labels in several if labels[0] == labels[-1]], minlength=n_labels)
    counts = np.bincount(np.concatenate(transcripts), minlength=n_labels)
    frames_speech = (2 * framing > len(several)) & (2 * runs > counts)
    silent = [name in SILENCE or (name in MAYBE_SILENCE and frames_speech[k]) for k, name in enumerate(names)]
    return np.where(silent, longest, UNLIMITED)
