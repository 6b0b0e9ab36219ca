"""The scales and weights that turn several models' acoustic scores of segments into one decision."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from thmm_ext.classify.calibration import cross_entropy, fit_positive, median_margin
from thmm_ext.classify.ensemble.rules import check_weights
from thmm_ext.classify.ensemble.weights import Candidate, apply_weights, fit_weights, forward_selection
from thmm_ext.decode.segment_lattice import Scales, SegmentLattice
from thmm_ext.inference.batch import Float64Array, IndexArray

LIKELIHOOD = "likelihood"  # Frankel's rule: a weighted average of log-likelihoods, before any posterior
SHORTLIST = 5  # labels a segment while fitting scales for a language model above order 2


class Settings(NamedTuple):
    """What the user has given, and so is not fitted."""

    rule: str
    scales: dict[str, float]
    weights: Float64Array | None


@dataclass
class Combination:
    rule: str
    scales: list[Scales]  # for each model alone
    weights: Float64Array  # (models,); a model of weight 0 is left out
    joint: Scales  # for the likelihood rule
    ranking: list[int]  # the models, best first

    @classmethod
    def default(cls, acoustic: list[Float64Array], given: Settings) -> "Combination":
        """For when there is no development data."""
        weights = check_weights(None, given.rule, len(acoustic)) if given.weights is None else given.weights
        scales = [default_scales(scores, given.scales) for scores in acoustic]
        joint = default_scales(_average(acoustic, weights), given.scales)
        return cls(given.rule, scales, weights, joint, list(range(len(acoustic))))

    def only(self, model: int) -> "Combination":
        return replace(self, weights=np.eye(len(self.scales))[model])

    def posteriors(self, lattice: SegmentLattice, acoustic: list[Float64Array]) -> Float64Array:
        if single := self._single(acoustic):
            return lattice.posteriors(*single)
        return np.exp(apply_weights(self.each(lattice, acoustic), self.rule, self.weights))

    def best(self, lattice: SegmentLattice, acoustic: list[Float64Array]) -> IndexArray:
        single = self._single(acoustic)
        return lattice.best(*single) if single else self.posteriors(lattice, acoustic).argmax(axis=1)

    def each(self, lattice: SegmentLattice, acoustic: list[Float64Array]) -> list[Float64Array]:
        """The log posteriors of each model that has a weight. An underflow is no veto, so none is -inf."""
        return [
            np.log(np.maximum(lattice.posteriors(scores, scales), 1e-300)) if weight else scores
            for scores, scales, weight in zip(acoustic, self.scales, self.weights, strict=True)
        ]

    def _single(self, acoustic: list[Float64Array]) -> tuple[Float64Array, Scales] | None:
        """The one score that goes through the lattice, unless posteriors are to be combined."""
        if len(used := np.flatnonzero(self.weights)) == 1:
            return acoustic[used[0]], self.scales[used[0]]
        return (_average(acoustic, self.weights), self.joint) if self.rule == LIKELIHOOD else None


def default_scales(acoustic: Float64Array, given: dict[str, float]) -> Scales:
    """The paper's scales of 8, or less for a model with small margins."""
    return Scales(*[min(median_margin(acoustic) / 2, 8.0)] * 3)._replace(**given)


def fit_combination(
    lattice: SegmentLattice, acoustic: list[Float64Array], labels: IndexArray, given: Settings
) -> Combination:
    """Fit the scales and weights that are not `given`. A label of -1 is ignored."""
    if not len(known := np.flatnonzero(labels >= 0)):
        raise ValueError("No label of the development data occurs in training. Check their spelling.")
    free = [name for name in Scales._fields if name not in given.scales]
    pruned, units = replace(lattice, shortlist=SHORTLIST), np.eye(len(acoustic))

    def loss(scales: Scales, shares: Float64Array) -> float:
        return cross_entropy(pruned.posteriors(_average(acoustic, shares), scales)[known, labels[known]])

    def fit(shares: Float64Array, movable: list[int], start: Scales | None = None) -> Candidate:
        """Fit one lattice's scales, and the shares of the `movable` models in its acoustic score."""
        start = start or default_scales(_average(acoustic, shares), given.scales)

        # The other scales are fitted as ratios to the posterior scale, which decouples them.
        def unpack(values: Float64Array) -> tuple[Scales, Float64Array]:
            ratios, moved = dict(zip(free, values.tolist(), strict=False)), shares.copy()
            unit, moved[movable] = ratios.get("posterior", 1.0), values[len(free) :]
            scales = {name: unit if name == "posterior" else ratio * unit for name, ratio in ratios.items()}
            return start._replace(**scales), moved

        unit = start.posterior if "posterior" in free else 1.0
        first = [unit if name == "posterior" else getattr(start, name) / unit for name in free]
        found = fit_positive(lambda values: loss(*unpack(values)), [*first, *shares[movable]], len(known))
        scales, moved = unpack(found)
        errors = int((lattice.best(_average(acoustic, moved), scales) != labels)[known].sum())
        return Candidate(errors, loss(scales, moved), (scales, moved / moved.sum()))

    def extend(models: list[int], so_far: Candidate) -> Candidate:
        scales, shares = so_far.parameters
        share = 0.3 * scales.posterior / result.scales[models[-1]].posterior
        start = Scales(*np.divide(scales, 1 + share).tolist())._replace(**given.scales)
        return fit(shares + share * units[models[-1]], models[1:], start)

    alone = [fit(unit, []) for unit in units]
    ranking = sorted(range(len(alone)), key=lambda model: alone[model][:2])
    weights = np.ones(len(alone)) if given.weights is None else given.weights
    result = Combination(given.rule, [own.parameters[0] for own in alone], weights, Scales(), ranking)
    if given.rule == LIKELIHOOD and given.weights is None:
        result.joint, result.weights = forward_selection(alone, extend)
    elif given.rule == LIKELIHOOD:
        result.joint = fit(weights, []).parameters[0]
    elif given.weights is None and len(alone) > 1:
        each = [posteriors[known] for posteriors in result.each(lattice, acoustic)]
        result.weights = fit_weights(each, labels[known], given.rule, [own.errors for own in alone])
    return result


def _average(acoustic: list[Float64Array], weights: Float64Array) -> Float64Array:
    shares = weights / weights.sum()
    return reduce(np.add, (acoustic[model] * shares[model] for model in np.flatnonzero(shares)))
