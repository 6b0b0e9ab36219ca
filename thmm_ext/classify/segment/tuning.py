"""The decoder's scales and insertion penalty, fitted to the edit errors on development data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from rapidfuzz.distance import Levenshtein

from thmm_ext.classify.calibration import cross_entropy
from thmm_ext.classify.ensemble.weights import Candidate, apply_weights, forward_selection
from thmm_ext.classify.segment.combination import LIKELIHOOD, Combination
from thmm_ext.decode.search import DecoderWeights, Path, ScoredLattice, Search
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.threads import parallel_map

FIRST_PASS_FRAMES = 12_000  # the first pass only has to put the right segments in the lattice
MAX_FRAMES = 60_000  # the lattices of this many are held at once


@dataclass
class DecoderScales:
    """Everything that the decoder fits on development data."""

    first_pass: tuple[float, float]  # its language scale and insertion penalty
    weights: DecoderWeights
    # Under a rule, each model has lattice posteriors by its own weights, and `weights` scores their combination.
    rule: str | None = None
    members: list[DecoderWeights] | None = None
    rule_weights: Float64Array | None = None

    def decode(self, search: Search, recording: Batch, beam: float, n: int) -> list[Path]:
        needed = np.flatnonzero(self.weights.acoustic if self.rule_weights is None else self.rule_weights)
        lattices = search.lattices(recording, self.first_pass, beam, needed)
        return search.n_best(map(self.combined, lattices), self.weights, n)

    def combined(self, lattice: ScoredLattice) -> ScoredLattice:
        """With the models' combined frame posteriors, if there is a rule, as its one acoustic score."""
        if self.rule is None or self.members is None or self.rule_weights is None:
            return lattice
        used = np.flatnonzero(self.rule_weights)
        each = [np.log(lattice.frame_posteriors(self.members[model])) for model in used]
        logs = apply_weights(each, self.rule, self.rule_weights[used])
        return replace(lattice, acoustic=lattice.totals(np.maximum(logs, -50))[None])


def default_decoder_scales(combination: Combination, first: int | None) -> DecoderScales:
    """From the scales of classification, for when there is no development data."""
    posteriors = np.array([scales.posterior for scales in combination.scales])
    weights = combination.weights / (1 if combination.rule == LIKELIHOOD else posteriors)
    weights = weights / weights.sum()
    language = max(float(weights @ posteriors), 1.0)
    first_language = 8.0 if first is None else max(float(posteriors[first]), 1.0)
    second_pass = DecoderWeights(weights, language / 2, language, 0.0, language)
    return DecoderScales((first_language, 0.0), second_pass)


def fit_decoder_scales(
    search: Search, utterances: Batch, transcripts: list[IndexArray], combination: Combination, beam: float
) -> DecoderScales:
    order = np.random.default_rng(0).permutation(len(utterances))
    before = utterances.lengths[order].cumsum() - utterances.lengths[order]
    recordings = [utterances.take(np.array([number])) for number in order[before < MAX_FRAMES]]
    truths = [transcripts[number].tolist() for number in order[: len(recordings)]]
    first = _fit_first_pass(search, recordings[: int((before < FIRST_PASS_FRAMES).sum())], truths)
    (language, penalty), models = first, np.arange(len(search.scorers))
    lattices = parallel_map(lambda one: list(search.lattices(one, first, beam, models)), recordings)
    dev, units = _DevSet(search, lattices, truths), np.eye(len(models))
    alone = [dev.fit(DecoderWeights(unit, language / 2, language, penalty, language)) for unit in units]

    def extend(chosen: list[int], so_far: Candidate) -> Candidate:
        pairs = list(zip(so_far.parameters, alone[chosen[-1]].parameters, strict=True))
        blends = [DecoderWeights(*((1 - s) * old + s * new for old, new in pairs)) for s in (0.1, 0.25, 0.5)]
        return dev.fit(min(blends, key=dev.errors), steps=(0.5, 0.25))

    # The product of the models' posteriors over whole paths is a weighted sum of their scores.
    if combination.rule in (LIKELIHOOD, "product"):
        return DecoderScales(first, dev.calibrated(forward_selection(alone, extend)))
    best = min(alone, key=lambda candidate: candidate.errors)
    if np.count_nonzero(combination.weights) > 1:
        members = [dev.calibrated(candidate.parameters) for candidate in alone]
        start = DecoderWeights(np.ones(1), 0.5, 1.0, 0.0, 1.0)
        scales = DecoderScales(first, start, combination.rule, members, combination.weights)
        combined = replace(dev, lattices=[list(map(scales.combined, windows)) for windows in lattices])
        if (candidate := combined.fit(start)).errors <= best.errors:
            return replace(scales, weights=combined.calibrated(candidate.parameters))
    return DecoderScales(first, dev.calibrated(best.parameters))


def _fit_first_pass(search: Search, recordings: list[Batch], truths: list[list[int]]) -> tuple[float, float]:
    frames = [search.first.score_frames(recording) for recording in recordings]

    def scales(point: Float64Array) -> tuple[float, float]:
        language = 4 * 2 ** float(point[0])
        return language, language * float(point[1])

    def errors(point: Float64Array) -> int:
        def one(number: int) -> int:
            passes = search.first_passes(recordings[number], scales(point), frames[number])
            labels = np.concatenate([best.labels for *_, best in passes])
            return Levenshtein.distance(truths[number], labels.tolist())

        return sum(parallel_map(one, range(len(recordings))))

    start = min((np.array([octaves, 0.0]) for octaves in (0, 2, -2, 4)), key=errors)
    return scales(_coordinate_search(errors, start, [0, 1], (1.0,)))


@dataclass
class _DevSet:
    search: Search
    lattices: list[list[ScoredLattice]]  # for each recording, those of its windows
    truths: list[list[int]]

    def results(self, weights: DecoderWeights, confidences: bool) -> list[tuple[list[int], Path]]:
        def one(lattices: list[ScoredLattice]) -> Path:
            paths = [lattice.paths(weights, 1, confidences)[0] for lattice in lattices]
            return self.search.joined([lattice.window for lattice in lattices], paths)

        return list(zip(self.truths, parallel_map(one, self.lattices), strict=True))

    def errors(self, weights: DecoderWeights) -> int:
        results = self.results(weights, confidences=False)
        return sum(Levenshtein.distance(truth, path.labels.tolist()) for truth, path in results)

    def fit(self, start: DecoderWeights, steps: tuple[float, ...] = (1.0, 0.5)) -> Candidate:
        """Only the ratios of the scales matter, so the language model's stays."""

        def moved(point: Float64Array) -> DecoderWeights:
            duration, penalty = start.duration * 4 ** point[0], start.penalty + start.language * point[1]
            acoustic = start.acoustic * 2 ** point[2:]
            return start._replace(acoustic=acoustic, duration=float(duration), penalty=float(penalty))

        origin, axes = np.zeros(len(start.acoustic) + 2), [*(np.flatnonzero(start.acoustic) + 2), 1, 0]
        best = moved(_coordinate_search(lambda point: self.errors(moved(point)), origin, axes, steps))
        return Candidate(errors := self.errors(best), errors, best)

    def calibrated(self, weights: DecoderWeights) -> DecoderWeights:
        """With the temperature at which confidences best tell right labels from wrong ones."""

        def moved(point: Float64Array) -> DecoderWeights:
            return weights._replace(temperature=weights.language * 2 ** float(point[0]))

        def cost(point: Float64Array) -> float:
            total = 0.0
            for truth, path in self.results(moved(point), confidences=True):
                right = np.zeros(len(path.labels), bool)
                for block in Levenshtein.editops(truth, path.labels.tolist()).as_matching_blocks():
                    right[block.b : block.b + block.size] = True
                total += cross_entropy(np.where(right, path.confidences, 1 - path.confidences))
            return total

        return moved(_coordinate_search(cost, np.zeros(1), [0], (0.5,), reach=2))


def _coordinate_search(
    cost: Callable[..., float], start: Float64Array, axes: list[int], steps: tuple[float, ...], reach: int = 8
) -> Float64Array:
    """Step along each axis in turn while the cost falls. A count of errors has no gradient to follow."""
    known, point = cache(lambda *point: cost(np.array(point))), start
    for step in steps:
        settled = False
        while not settled:
            settled = True
            for move in (sign * step * np.eye(len(start))[axis] for axis in axes for sign in (1, -1)):
                while np.abs(point + move - start).max() <= reach and known(*point + move) < known(*point):
                    point, settled = point + move, False
    return point
