"""Update rules other than maximum likelihood, as changes to the statistics in front of the one M-step.

Each part of a model is a Gaussian regression, whose statistics are a matrix of moments, or a row of
probabilities, whose statistics are counts. A rule sees a part's observed statistics beside its `own`: those
that one frame drawn from its parameters would give on average, from which the M-step returns the parameters.
"""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any, Protocol

import numpy as np

from thmm_ext.emissions.affine import FullNormals, Scatter
from thmm_ext.emissions.custom import Custom
from thmm_ext.emissions.diagonal import DiagonalNormals, Moments
from thmm_ext.emissions.emission_set import Mixtures
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group, widened
from thmm_ext.emissions.nested import Composite, OnLogs
from thmm_ext.emissions.tables import _Tables
from thmm_ext.inference.batch import FLOAT64, Float64Array
from thmm_ext.inference.chain import Chain
from thmm_ext.inference.kalman_system import Parameters
from thmm_ext.inference.statistics import Statistics

DRAWS = 1024  # frames that stand for an emission whose statistics have no closed form


class Rule(Protocol):
    @property
    def drawn(self) -> float:
        """The weight of each emission's drawn frames. With 0, such emissions stay as they are."""

    def moments(self, own: Float64Array, observed: Sequence[Float64Array], one: int) -> Float64Array:
        """(..., m, m) each, with the count at [one, one]."""

    def rows(self, own: Float64Array, observed: Sequence[Float64Array]) -> Float64Array:
        """(..., outcomes) each."""


@singledispatch
def of_emissions(group: Group, observed: Sequence[Any], rule: Rule) -> Any:
    """The statistics for `group.update`, from one or more observed sets of them."""
    first = observed[0]
    if isinstance(group, Custom) and not (rule.drawn and first.parts):
        return first * 0.0
    rng, sums, past = np.random.default_rng(0), None, None
    if isinstance(group, Custom) and group.order:
        past = np.concatenate([inputs[1] for inputs, _ in first.parts])
        past = past[rng.integers(len(past), size=DRAWS)]
    for column, weights in enumerate(np.eye(group.n_columns) * rule.drawn / DRAWS):
        try:
            values = np.asarray(group.draw(column, DRAWS, past, rng), np.float64)
        except (NotImplementedError, AttributeError) as error:
            raise ValueError(
                f"{group.names[column]} needs a `sample` method to be adapted: {error}"
            ) from error
        frames = Frames(values, False, lambda order: np.asarray(past))
        sums = group.accumulate(sums, frames, widened(np.tile(weights, (DRAWS, 1)), FLOAT64))
    drawn = group.statistics(sums, FLOAT64)
    return first + drawn if rule.drawn else drawn


@of_emissions.register
def _(group: Composite, observed: Sequence[Any], rule: Rule) -> Statistics:
    present = {name: part for statistics in observed for name, part in statistics.items()}
    return Statistics(
        {
            name: of_emissions(group.groups[name], [each.get(name, part * 0.0) for each in observed], rule)
            for name, part in present.items()
        }
    )


@of_emissions.register
def _(group: OnLogs, observed: Sequence[Any], rule: Rule) -> Any:
    return of_emissions(group.inner, observed, rule)


@of_emissions.register
def _(group: Mixtures, observed: Sequence[Any], rule: Rule) -> Statistics:
    sizes = np.diff(group.bounds)
    live = np.arange(sizes.max()) < sizes[:, None]
    rows = np.zeros((1 + len(observed), *live.shape))
    rows[:, live] = [group.weights, *(each["counts"] for each in observed)]
    leaves = of_emissions(group.inner, [each["leaves"] for each in observed], rule)
    return Statistics(leaves=leaves, counts=rule.rows(rows[0], list(rows[1:]))[live])


@of_emissions.register
def _(group: _Tables, observed: Sequence[Any], rule: Rule) -> Float64Array:
    return rule.rows(group.probabilities, observed)


@of_emissions.register
def _(group: DiagonalNormals, observed: Sequence[Any], rule: Rule) -> Moments:
    def matrices(*entries: Any) -> Float64Array:
        return np.stack(np.broadcast_arrays(*entries), axis=-1).reshape(*group.means.shape, 2, 2)

    centred = [each.about(group.means) for each in observed]
    given = [matrices(each.count, each.first, each.first, each.second) for each in centred]
    new = rule.moments(matrices(1.0, 0.0, 0.0, group.variances), given, 0)
    return Moments(group.means, new[..., 0, 0], new[..., 0, 1], new[..., 1, 1])


@of_emissions.register
def _(group: FullNormals, observed: Sequence[Any], rule: Rule) -> Scatter:
    # The parameters say nothing of how the past is spread, so that comes from the data.
    p, seen = group.slopes.shape[2], sum(observed[1:], observed[0])
    counts = seen.sums[:, -1:, -1]
    past = seen.centre[:, :p] + seen.sums[:, -1, :p] / np.maximum(counts, 1e-6)
    centre = np.hstack([past, group.intercepts + np.einsum("kij,kj->ki", group.slopes, past)])
    scatter = seen.about(centre).sums[:, :p, :p]
    least = np.tile(np.einsum("kii->ki", group.covs), group.order)
    usual = np.einsum("kii->i", scatter) / max(counts.sum(), 1e-6) + least
    energy = (scatter + p * usual[:, :, None] * np.eye(p)) / (counts[:, :, None] + max(p, 1))
    own = np.pad(_regression(energy, group.slopes, group.covs), ((0, 0), (0, 1), (0, 1)))
    own[:, -1, -1] = 1
    return Scatter(centre, rule.moments(own, [each.about(centre).sums for each in observed], -1))


def _regression(energy: Float64Array, slopes: Float64Array, noise: Float64Array) -> Float64Array:
    """The second moments of [v | slopes @ v + noise], given those of v."""
    cross = slopes @ energy
    return np.block([[energy, cross.swapaxes(-1, -2)], [cross, cross @ slopes.swapaxes(-1, -2) + noise]])


def of_chain(chain: Chain, n_states: int, observed: Sequence[Statistics], rule: Rule) -> Statistics:
    """The counts for the update of a chain."""

    def revised(logs: Float64Array, counts: Any) -> Float64Array:
        return rule.rows(np.exp(logs), [counts(each) for each in observed])

    live = np.where(chain.live, 0, -np.inf)
    plain = len(chain.sizes) != n_states  # the states are the cells of one block
    moves, ends = (chain.within[0], chain.ends[0]) if plain else (chain.switch, chain.ends[:, 0])
    ending = bool(ends.any())  # logs that are all 0 let a sequence stop anywhere
    onward = revised(
        np.column_stack([moves, ends if ending else ends - np.inf]),
        lambda each: np.column_stack(
            [each["within"][0], each["ends"][0] * ending]
            if plain
            else [each["switch"], each["ends"].sum(axis=1) * ending]
        ),
    )
    starts = revised((chain.starts + live).ravel(), lambda each: each["starts"].ravel())
    new = Statistics(observed[0], starts=starts.reshape(live.shape))
    if plain:
        new.update(within=onward[None, :, :-1], ends=onward[None, :, -1])
        return new
    new.update(
        switch=onward[:, :-1],
        ends=onward[:, -1:],
        within=revised(chain.within + live[:, None] + live[:, :, None], lambda each: each["within"]),
        entry=revised(chain.entry + live, lambda each: each["entry"]),
    )
    if (hazards := getattr(chain, "hazards", None)) is not None:
        new["hazards"] = revised(hazards, lambda each: each["hazards"])
    return new


def of_system(
    anchor: Parameters, present: Parameters, observed: Sequence[Statistics], rule: Rule
) -> Statistics:
    """The moments for the update of a linear dynamic model, which are of the noises under `present`."""
    origin, new = present.initial_state_mean, Statistics()
    n, gap = len(origin), Parameters(*(a - b for a, b in zip(anchor, present, strict=True)))
    for part in ("transition", "observation"):
        given = [each[part] for each in observed]
        seen = np.sum(given, axis=0)[: n + 1, : n + 1]
        usual = seen.diagonal()[:n] / max(seen[n, n], 1e-6) + anchor.transition_covariance.diagonal()
        energy = (seen + n * np.diag([*usual, 1])) / (seen[n, n] + n)
        matrix, offsets = getattr(gap, f"{part}_matrices"), getattr(gap, f"{part}_offsets")
        slopes = np.column_stack([matrix, offsets + matrix @ origin])
        new[part] = rule.moments(_regression(energy, slopes, getattr(anchor, f"{part}_covariance")), given, n)
    own = _regression(np.ones((1, 1)), gap.initial_state_mean[:, None], anchor.initial_state_covariance)
    new["start"] = rule.moments(own, [each["start"] for each in observed], 0)
    return new
