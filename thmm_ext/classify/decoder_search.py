"""The decoder's two passes over one recording: frames to graphs of hypotheses, and graphs to segments."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from thmm_ext.classify.segment_data import Segments
from thmm_ext.classify.segment_scorers import Scorer
from thmm_ext.classify.weights import apply_weights
from thmm_ext.inference.batch import Batch, Float64Array, FloatArray, IndexArray, offsets_of
from thmm_ext.inference.semimarkov_graph import Automaton, Graph, power
from thmm_ext.inference.semimarkov_search import FirstPass
from thmm_ext.models.durations import LogGaussianDurations
from thmm_ext.models.mgram import MGram

BEAM = 6.0  # in nats of the label model
WINDOW = 4000  # frames searched at once, which bounds the memory
MARGIN = 300  # frames at a window's end whose boundaries are left to the next window


class Mix(NamedTuple):
    """A segment scores weights @ acoustic + duration * log P(length) + language * log P(label) - penalty."""

    weights: Float64Array
    duration: float
    language: float
    penalty: float
    temperature: float  # divides the scores before posteriors are taken


@dataclass
class DecoderScales:
    """Everything that the decoder fits on development data."""

    first: tuple[float, float]  # the first pass's language scale and penalty
    mix: Mix
    # Under a rule, each model has graph posteriors by its own mix, and `mix` weighs their combination.
    rule: str | None = None
    members: list[Mix] | None = None
    rule_weights: Float64Array | None = None

    @property
    def needed(self) -> IndexArray:
        return np.flatnonzero(self.mix.weights if self.rule_weights is None else self.rule_weights)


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

    def automaton(self, language: MGram) -> Automaton:
        automaton = language.automaton
        if self.start:
            automaton = automaton.after(np.array(self.history, np.int64))
            if self.resumed is not None:
                automaton.table[0] = np.where(np.arange(automaton.table.shape[1]) == self.resumed, 0, -np.inf)
        return automaton if self.final else automaton._replace(ends=np.zeros_like(automaton.ends))


@dataclass
class Lattice:
    """A window's graph of hypotheses, with each model's score of each arc."""

    window: Window
    graph: Graph
    automaton: Automaton
    acoustic: Float64Array  # (models, arcs)
    durations: Float64Array  # (arcs,)

    def best(self, mix: Mix, n: int = 1) -> list[tuple[float, IndexArray]]:
        return self.graph.best(*self._weighed(mix), n)

    def frame_posteriors(self, mix: Mix) -> Float64Array:
        """(frames, labels): the share of all paths that give each frame each label."""
        graph, n = self.graph, self.automaton.table.shape[1]
        shares = graph.posteriors(*self._weighed(mix))[1]
        begun, ended = (np.bincount(at * n + graph.labels, shares, (graph.last + 1) * n) for at in graph[:2])
        return (begun - ended).reshape(-1, n).cumsum(axis=0)[:-1].clip(1e-10, 1)

    def totals(self, values: Float64Array, arcs: Any = slice(None)) -> Float64Array:
        """The sum of (frames, labels) values along each arc."""
        sums = np.vstack([np.zeros(values.shape[1]), values.cumsum(axis=0)])
        starts, stops, labels, _ = self.graph.take(arcs)
        return sums[stops, labels] - sums[starts, labels]

    def combined(self, scales: DecoderScales) -> "Lattice":
        """With the models' combined graph posteriors, if there is a rule, as its one acoustic score."""
        if scales.rule is None or scales.members is None or scales.rule_weights is None:
            return self
        each = [np.log(self.frame_posteriors(scales.members[model])) for model in scales.needed]
        logs = apply_weights(each, scales.rule, scales.rule_weights[scales.needed])
        return replace(self, acoustic=self.totals(np.maximum(logs, -50))[None])

    def paths(self, mix: Mix, n: int = 1, confident: bool = True) -> list[Path]:
        posteriors, found = self.frame_posteriors(mix) if confident else None, []
        for score, arcs in self.best(mix, n):
            starts, stops, labels, _ = self.graph.take(arcs)
            sure = (
                np.ones(len(arcs)) if posteriors is None else self.totals(posteriors, arcs) / (stops - starts)
            )
            bounds = np.column_stack([starts, stops]).astype(np.int64) + self.window.start
            found.append(Path(labels.astype(np.int64), bounds, sure.clip(0, 1), score))
        return found

    def _weighed(self, mix: Mix) -> tuple[Float64Array, Automaton]:
        scores = self.durations * (mix.duration / mix.temperature)
        for model in np.flatnonzero(mix.weights):
            scores += power(self.acoustic[model], mix.weights[model] / mix.temperature)
        return scores, self.automaton.scaled(mix.language / mix.temperature, mix.penalty / mix.temperature)


@dataclass
class Search:
    """The parts of a fitted classifier that recognition needs."""

    scorers: list[Scorer]
    first: Scorer  # one of them, or a model that serves only the first pass
    durations: LogGaussianDurations
    language: MGram
    bigram: MGram
    longest_runs: IndexArray  # (labels,): the most times in a row that training saw each

    def first_passes(
        self, recording: Batch, first: tuple[float, float], frames: FloatArray | None = None
    ) -> Iterator[tuple[Window, Batch, FloatArray, FirstPass, Graph]]:
        """Each window, its frames, their scores, its first pass, and what stands of its best path."""
        assert self.first.chains is not None
        total, window = len(recording.frames), Window(0, [], None, False)
        while not window.final:
            rows = slice(
                window.start, total if total - window.start <= WINDOW + MARGIN else window.start + WINDOW
            )
            window = window._replace(final=rows.stop == total)
            piece = replace(
                recording, frames=recording.frames[rows], offsets=offsets_of([rows.stop - rows.start])
            )
            scores = self.first.score_frames(piece) if frames is None else frames[rows]
            found = FirstPass(
                self.first.chains, scores, window.automaton(self.bigram).scaled(*first).bigram()
            )
            if not found.possible:
                raise ValueError(
                    f"{recording.name(0).replace('sequence', 'utterance')}: the models rule out every "
                    f"labelling of frames {rows.start} to {rows.stop}. Check the features."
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
            window = Window(
                window.start + best.last, history[-self.language.order - 1 :], resumed, window.final
            )

    def lattices(
        self, recording: Batch, first: tuple[float, float], beam: float, needed: IndexArray
    ) -> Iterator[Lattice]:
        for window, piece, scores, found, best in self.first_passes(recording, first):
            graph = found.graph(beam * first[0])
            graph = graph.take(graph.stops <= best.last)._replace(last=best.last)
            starts, stops, labels = (part.astype(np.int64) for part in graph[:3])
            arcs = Segments(piece, starts, stops, offsets_of([len(starts)]))
            acoustic = np.zeros((len(self.scorers), len(starts)))
            for model in needed:
                scorer = self.scorers[model]
                acoustic[model] = scorer.score_arcs(arcs, labels, scores if scorer is self.first else None)
            # A model that rules out every path, as one may for segments shorter than itself, only objects.
            acoustic = np.maximum(acoustic, -1e9)
            # Past the longest example, being longer costs nothing: a pause may last any time.
            durations = self.durations.log_probability(
                np.minimum(arcs.lengths, self.durations.longest[labels]), labels
            )
            automaton = window.automaton(self.language)
            if np.isinf(automaton.table).any() and not graph.best(durations, automaton):
                automaton = window.automaton(self.bigram)
            yield Lattice(window, graph, automaton, acoustic, durations)

    def decode(self, recording: Batch, scales: DecoderScales, beam: float, n: int = 1) -> list[Path]:
        """The `n` best paths whose labels differ, best first."""
        windows, options = [], []
        for lattice in self.lattices(recording, scales.first, beam, scales.needed):
            windows.append(lattice.window)
            options.append(lattice.combined(scales).paths(scales.mix, n if n == 1 else 2 * n))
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
        """One path from the windows'. A run of a label that is longer than any in training is one segment."""
        labels, bounds, confidences = (np.concatenate([part[field] for part in parts]) for field in range(3))
        begins = np.append(True, labels[1:] != labels[:-1])
        cut = np.isin(bounds[:, 0], [window.start for window in windows if window.resumed is not None])
        run = begins.cumsum() - 1
        usual = np.bincount(run, begins | ~cut)[run] <= self.longest_runs[labels]
        firsts = np.flatnonzero(begins | (usual & ~cut))
        merged = np.column_stack([bounds[firsts, 0], np.maximum.reduceat(bounds[:, 1], firsts)])
        sure = np.add.reduceat(confidences * np.diff(bounds)[:, 0], firsts) / np.diff(merged)[:, 0]
        return Path(labels[firsts], merged, sure, sum(part.score for part in parts))


def longest_runs(transcripts: list[IndexArray], n_labels: int) -> IndexArray:
    longest = np.ones(n_labels, np.int64)
    for labels in transcripts:
        for label, run in groupby(labels.tolist()):
            longest[label] = max(longest[label], len(list(run)))
    return longest
