"""Fitting the decoder's scales and insertion penalty to the edit errors on development data."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from rapidfuzz.distance import Levenshtein

from thmm_ext.classify.decoder_search import DecoderScales, Lattice, Mix, Path, Search
from thmm_ext.classify.segment_graph import LIKELIHOOD, Combination
from thmm_ext.classify.weights import Trial, loss, select
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.threads import parallel_map

FIRST_PASS_FRAMES = 12_000  # the first pass only has to put the right segments in the graph
MOST_FRAMES = 60_000  # the graphs of this many are held at once


def guess_decoder_scales(combination: Combination, first: int | None) -> DecoderScales:
    """Scales for when there is nothing to fit them to, from those of classification."""
    posteriors = np.array([scales.posterior for scales in combination.scales])
    weights = combination.weights / (1 if combination.rule == LIKELIHOOD else posteriors)
    weights = weights / weights.sum()
    language = max(float(weights @ posteriors), 1.0)
    first_language = 8.0 if first is None else max(float(posteriors[first]), 1.0)
    return DecoderScales((first_language, 0.0), Mix(weights, language / 2, language, 0.0, language))


def fit_decoder_scales(
    search: Search, utterances: Batch, transcripts: list[IndexArray], combination: Combination, beam: float
) -> DecoderScales:
    order = np.random.default_rng(0).permutation(len(utterances))
    before = utterances.lengths[order].cumsum() - utterances.lengths[order]
    recordings = [utterances.take(np.array([number])) for number in order[before < MOST_FRAMES]]
    truths = [transcripts[number].tolist() for number in order[: len(recordings)]]
    first = _fit_first_pass(search, recordings[: int((before < FIRST_PASS_FRAMES).sum())], truths)
    models = np.arange(len(search.scorers))
    lattices = parallel_map(
        lambda recording: list(search.lattices(recording, first, beam, models)), recordings
    )
    language, penalty = first
    development = _Development(search, lattices, truths)
    alone = [
        development.fit(Mix(unit, language / 2, language, penalty, language)) for unit in np.eye(len(models))
    ]

    def attempt(chosen: list[int], so_far: Trial) -> Trial:
        old, new = so_far.system, alone[chosen[-1]].system
        blends = [
            Mix(*((1 - s) * a + s * b for a, b in zip(old, new, strict=True))) for s in (0.1, 0.25, 0.5)
        ]
        return development.fit(min(blends, key=development.errors), coarse=False)

    # The product of the models' posteriors over whole paths is a weighted sum of their scores.
    if combination.rule in (LIKELIHOOD, "product"):
        return DecoderScales(first, development.calibrated(select(alone, attempt).system))
    best = min(alone, key=lambda trial: trial.errors)
    if np.count_nonzero(combination.weights) > 1:
        members = [development.calibrated(trial.system) for trial in alone]
        start = Mix(np.ones(1), 0.5, 1.0, 0.0, 1.0)
        scales = DecoderScales(first, start, combination.rule, members, combination.weights)
        combined = _Development(
            search, [[part.combined(scales) for part in parts] for parts in lattices], truths
        )
        if (trial := combined.fit(start)).errors <= best.errors:
            return replace(scales, mix=combined.calibrated(trial.system))
    return DecoderScales(first, development.calibrated(best.system))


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
    return scales(_descend(errors, start, [0, 1], (1.0,)))


class _Development:
    def __init__(self, search: Search, lattices: list[list[Lattice]], truths: list[list[int]]) -> None:
        self.search, self.lattices, self.truths = search, lattices, truths

    def paths(self, mix: Mix, confident: bool) -> list[Path]:
        def one(parts: list[Lattice]) -> Path:
            paths = [part.paths(mix, 1, confident)[0] for part in parts]
            return self.search.joined([part.window for part in parts], paths)

        return parallel_map(one, self.lattices)

    def errors(self, mix: Mix) -> int:
        pairs = zip(self.truths, self.paths(mix, False), strict=True)
        return sum(Levenshtein.distance(truth, path.labels.tolist()) for truth, path in pairs)

    def fit(self, start: Mix, coarse: bool = True) -> Trial:
        """Only the ratios of the scales matter, so the label model's stays."""

        def moved(point: Float64Array) -> Mix:
            duration, penalty = start.duration * 4 ** point[0], start.penalty + start.language * point[1]
            weights = start.weights * 2 ** point[2:]
            return start._replace(weights=weights, duration=float(duration), penalty=float(penalty))

        axes = [*(np.flatnonzero(start.weights) + 2).tolist(), 1, 0]
        steps = (1.0, 0.5) if coarse else (0.5, 0.25)
        best = moved(
            _descend(lambda point: self.errors(moved(point)), np.zeros(len(start.weights) + 2), axes, steps)
        )
        return Trial(errors := self.errors(best), errors, best)

    def calibrated(self, mix: Mix) -> Mix:
        """With the temperature at which confidences best tell right labels from wrong ones."""

        def moved(point: Float64Array) -> Mix:
            return mix._replace(temperature=mix.language * 2 ** float(point[0]))

        def cost(point: Float64Array) -> float:
            total = 0.0
            for truth, path in zip(self.truths, self.paths(moved(point), True), strict=True):
                right = np.zeros(len(path.labels), bool)
                for block in Levenshtein.editops(truth, path.labels.tolist()).as_matching_blocks():
                    right[block.b : block.b + block.size] = True
                total += loss(np.where(right, path.confidences, 1 - path.confidences))
            return total

        return moved(_descend(cost, np.zeros(1), [0], (0.5,), reach=2))


def _descend(
    cost: Callable[[Float64Array], float],
    start: Float64Array,
    axes: list[int],
    steps: tuple[float, ...],
    reach: int = 8,
) -> Float64Array:
    """Walk along each axis in turn while the cost falls. A count of errors has no gradient to follow."""
    known = cache(lambda point: cost(np.array(point)))
    point = start
    for step in steps:
        settled = False
        while not settled:
            settled = True
            for move in (sign * step * np.eye(len(start))[axis] for axis in axes for sign in (1, -1)):
                while np.abs(point + move - start).max() <= reach and known((*(point + move),)) < known(
                    (*point,)
                ):
                    point, settled = point + move, False
    return point
