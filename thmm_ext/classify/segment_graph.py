"""Decisions over segments with known boundaries: acoustic scores, durations and the label model together."""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from thmm_ext.classify.weights import (
    Trial,
    apply_weights,
    fit_positive,
    fit_weights,
    loss,
    select,
    typical_margin,
)
from thmm_ext.inference import recursions
from thmm_ext.inference.batch import Float64Array, IndexArray
from thmm_ext.inference.chain import Chain
from thmm_ext.inference.chunks import Given
from thmm_ext.inference.semimarkov_graph import Graph
from thmm_ext.inference.threads import parallel_map
from thmm_ext.models.mgram import MGram

LIKELIHOOD = "likelihood"  # Frankel's rule: a weighted average of log-likelihoods, before any posterior
SHORTLIST = 5  # labels a segment while fitting scales for a label model above order 2


class Scales(NamedTuple):
    """A sequence scores (acoustic + duration * log P(lengths) + language * log P(labels)) / posterior."""

    duration: float = 8.0
    language: float = 8.0
    posterior: float = 8.0


@dataclass
class LabelGraph:
    """Every labelling of some utterances' segments."""

    durations: Float64Array  # (segments, labels)
    offsets: IndexArray  # (utterances + 1,)
    language: MGram
    shortlist: int | None = None

    def posteriors(self, acoustic: Float64Array, scales: Scales) -> Float64Array:
        """(segments, labels): the share of all labellings that give each segment each label."""
        return self._run(acoustic, scales, best=False)

    def best(self, acoustic: Float64Array, scales: Scales) -> IndexArray:
        """(segments,): each utterance's best labelling."""
        return self._run(acoustic, scales, best=True)

    def _run(self, acoustic: Float64Array, scales: Scales, best: bool) -> np.ndarray:
        scores = (acoustic + scales.duration * self.durations) / scales.posterior
        automaton = self.language.automaton.scaled(scales.language / scales.posterior)
        n_labels = scores.shape[1]

        # A chain over histories would hold a square matrix of them, with only `n_labels` entries a row.
        def through_histories(span: tuple[int, int]) -> tuple[float, np.ndarray]:
            own = scores[span[0] : span[1]]
            floor = np.sort(own, axis=1)[:, -min(self.shortlist or n_labels, n_labels), None]
            starts, labels = np.array(np.nonzero(own >= floor), np.int32, order="C")
            graph = Graph(starts, starts + 1, labels, len(own))
            if best:
                found = graph.best(own[starts, labels], automaton)
                return (found[0][0], labels[found[0][1]]) if found else (-np.inf, np.zeros(len(own), int))
            shares = np.zeros(own.shape)
            total, shares[starts, labels] = graph.posteriors(own[starts, labels], automaton)
            return total, shares

        if self.language.order <= 2:
            run = recursions.viterbi if best else recursions.smooth
            totals, result, *_ = run(Chain.plain(*automaton.bigram()), Given(scores), self.offsets)
        else:
            done = parallel_map(through_histories, list(pairwise(self.offsets.tolist())))
            totals, result = (
                np.array([total for total, _ in done]),
                np.concatenate([part for _, part in done]),
            )
        if self.shortlist is None and not np.isfinite(totals).all():
            raise ValueError(
                f"utterance {np.isfinite(totals).argmin()}: every labelling has the probability 0, since the "
                "label model never saw one that fits. Train with smoothing above 0."
            )
        return np.nan_to_num(result)


@dataclass
class Combination:
    """The fitted numbers that turn the models' acoustic scores into one decision."""

    rule: str
    scales: list[Scales]  # for each model alone
    weights: Float64Array  # (models,); a model of weight 0 is left out
    joint: Scales  # for the likelihood rule
    ranking: list[int]  # the models, best first

    def only(self, model: int) -> "Combination":
        return replace(self, weights=np.eye(len(self.scales))[model])

    def posteriors(self, graph: LabelGraph, acoustic: list[Float64Array]) -> Float64Array:
        if single := self._single(acoustic):
            return graph.posteriors(*single)
        return np.exp(apply_weights(self.each(graph, acoustic), self.rule, self.weights))

    def best(self, graph: LabelGraph, acoustic: list[Float64Array]) -> IndexArray:
        single = self._single(acoustic)
        return graph.best(*single) if single else self.posteriors(graph, acoustic).argmax(axis=1)

    def each(self, graph: LabelGraph, acoustic: list[Float64Array]) -> list[Float64Array]:
        """The log posteriors of each model that has a weight. An underflow is no veto, so none is -inf."""
        return [
            np.log(np.maximum(graph.posteriors(scores, scales), 1e-300)) if weight else scores
            for scores, scales, weight in zip(acoustic, self.scales, self.weights, strict=True)
        ]

    def _single(self, acoustic: list[Float64Array]) -> tuple[Float64Array, Scales] | None:
        used = np.flatnonzero(self.weights)
        if len(used) == 1:
            return acoustic[used[0]], self.scales[used[0]]
        return (_average(acoustic, self.weights), self.joint) if self.rule == LIKELIHOOD else None


def equal_weights(n_models: int, rule: str) -> Float64Array:
    return np.full(n_models, 1.0 if rule == "dempster-shafer" else 1 / n_models)


def guess_scales(acoustic: Float64Array, fixed: dict[str, float]) -> Scales:
    """Scales for when there is nothing to fit them to: the paper's, less for a model that says less."""
    return Scales(*[min(typical_margin(acoustic) / 2, 8.0)] * 3)._replace(**fixed)


def guess_combination(
    acoustic: list[Float64Array], rule: str, fixed: dict[str, float], weights: Float64Array | None
) -> Combination:
    if weights is None:
        weights = equal_weights(len(acoustic), rule)
    scales, joint = (
        [guess_scales(scores, fixed) for scores in acoustic],
        guess_scales(_average(acoustic, weights), fixed),
    )
    return Combination(rule, scales, weights, joint, list(range(len(acoustic))))


def fit_combination(
    graph: LabelGraph,
    acoustic: list[Float64Array],
    labels: IndexArray,
    rule: str,
    fixed: dict[str, float],
    weights: Float64Array | None,
) -> Combination:
    """Fit the scales that are not `fixed`, and the weights if there are none. A label of -1 is ignored."""
    known = np.flatnonzero(labels >= 0)
    if not len(known):
        raise ValueError(
            "No label of the development data occurs in training. Check that they are spelt alike."
        )
    free = [name for name in Scales._fields if name not in fixed]
    quick, units = replace(graph, shortlist=SHORTLIST), np.eye(len(acoustic))

    def cost(scores: Float64Array, scales: Scales) -> float:
        return loss(quick.posteriors(scores, scales)[known, labels[known]])

    def fit(start: Scales, shares: Float64Array, movable: list[int]) -> Trial:
        """Fit one graph's scales, and the shares of the `movable` models in its acoustic score."""
        n = len(free)

        def unpack(values: Float64Array) -> tuple[Scales, Float64Array]:
            scales = dict(zip(free, values[:n].tolist(), strict=True))
            factor = scales.get(
                "posterior", 1.0
            )  # the others are fitted as ratios to it, which decouples them
            scales = {name: value * (factor if name != "posterior" else 1) for name, value in scales.items()}
            moved = shares.copy()
            moved[movable] = values[n:]
            return start._replace(**scales), moved

        def objective(values: Float64Array) -> float:
            scales, moved = unpack(values)
            return cost(_average(acoustic, moved), scales)

        unit = start.posterior if "posterior" in free else 1.0
        first = [getattr(start, name) / (1 if name == "posterior" else unit) for name in free]
        scales, moved = unpack(fit_positive(objective, [*first, *shares[movable]], len(known)))
        scores = _average(acoustic, moved)
        errors = int((graph.best(scores, scales) != labels)[known].sum())
        return Trial(errors, cost(scores, scales), (scales, moved / moved.sum()))

    def attempt(models: list[int], so_far: Trial) -> Trial:
        scales, shares = so_far.system
        share = 0.3 * scales.posterior / alone[models[-1]].system[0].posterior
        start = Scales(*np.divide(scales, 1 + share).tolist())._replace(**fixed)
        return fit(start, shares + share * units[models[-1]], models[1:])

    alone = [fit(guess_scales(scores, fixed), unit, []) for scores, unit in zip(acoustic, units, strict=True)]
    ranking = sorted(range(len(alone)), key=lambda model: alone[model][:2])
    result = Combination(
        rule, [trial.system[0] for trial in alone], np.ones(len(acoustic)), Scales(), ranking
    )
    if weights is not None:
        result.weights = weights
        if rule == LIKELIHOOD:
            result.joint = fit(guess_scales(_average(acoustic, weights), fixed), weights, []).system[0]
    elif rule == LIKELIHOOD:
        result.joint, result.weights = select(alone, attempt).system
    elif len(acoustic) > 1:
        each = [posteriors[known] for posteriors in result.each(graph, acoustic)]
        result.weights = fit_weights(each, labels[known], rule, [trial.errors for trial in alone])
    return result


def _average(acoustic: list[Float64Array], weights: Float64Array) -> Float64Array:
    shares = weights / weights.sum()
    return reduce(np.add, (acoustic[model] * shares[model] for model in np.flatnonzero(shares)))
