"""The conformance suite for emissions."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from thmm_ext.emissions.emission_set import emission_set
from thmm_ext.emissions.families.von_mises import angles_in, wrapped
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group, widened
from thmm_ext.emissions.integration import integrals
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import FLOAT64, Float64Array, IndexArray
from thmm_ext.inference.inputs import with_inputs
from thmm_ext.inference.validation import as_batch
from thmm_ext.models.hmm.model import TemporalHMM
from thmm_ext.models.markov.model import is_sequence_model
from thmm_ext.parameters.modules import copied
from thmm_ext.parameters.update import Update
from thmm_ext.training.initialization import Starter

MOST_FRAMES = 4000
ROUNDING = 1e-3  # nats a frame, which sums in float32 stay within
MANY = 1e4  # a weight that outweighs any prior
ENOUGH = 300  # effective draws, with fewer of which an integral says nothing


def check_emission(emission: Any, X: Any = None, random_state: Any = 0, *, inputs: Any = None) -> None:
    """Raise an AssertionError that lists what is wrong with an emission, as our models would use it.

    `X` is some typical sequences, or one; by default they are drawn from the emission. It is left unchanged.
    `inputs` goes with `X` if the emission uses any; without `X`, it is those of one sequence to draw.
    The density must integrate to 1 and agree with `sample`. The statistics must honour weights, add across
    batches and be forgotten by an update. An update must not lower the likelihood.
    """
    suite = _Suite(emission, X, inputs, arguments.generator(random_state))
    checks = [suite.density]
    if hasattr(emission, "summarize") and not getattr(emission, "frozen", False):
        checks += [suite.weights, suite.batches, suite.forgetting, suite.likelihood]
    faults = []
    for check in checks:
        try:
            faults.append(check())
        except ValueError as error:
            faults.append(str(error))
    if found := list(dict.fromkeys(filter(None, faults))):
        raise AssertionError(f"{suite.name} fails as an emission:\n- " + "\n- ".join(found))


class _Suite:
    def __init__(self, emission: Any, X: Any, inputs: Any, rng: np.random.Generator) -> None:
        if is_sequence_model(emission):
            raise ValueError(f"A {type(emission).__name__} models whole sequences. Check its emissions.")
        self.name, self.rng, model = type(emission).__name__, rng, TemporalHMM([copied(emission)])
        # Below, an emission is the record of a model that has it as its one state.
        self.emission = model._current().parameters
        self.can_sample = hasattr(emission, "sample") or not self.emission.modules
        self.order, self.trains = self.emission.order, hasattr(emission, "summarize")
        if X is None and not (self.emission.ready and (model.d or not self.order)):
            raise ValueError(
                f"This {self.name} lacks parameters to draw frames from. Pass some sequences as X."
            )
        if X is None:
            n, length = (MOST_FRAMES // 10, 10 + self.order) if inputs is None else (1, None)
            X = model.sample(n, length, rng, inputs=inputs)
        batch = as_batch([X] if getattr(X, "ndim", None) == 2 else X, model.d)
        batch = self.emission.checked(with_inputs(batch, inputs))
        if not self.emission.ready:
            sized, labels = (
                self.emission.replace(n_features=batch.n_features),
                np.zeros(len(batch.frames), np.int64),
            )
            self.emission = Starter(batch, rng).start(sized, sized.root.parts, labels).completed()
        frames = Frames.of(batch)
        joined = np.concatenate([frames.values[:, None], frames.past(self.order)], axis=1, dtype=np.float64)
        if len(rows := np.flatnonzero(~np.isnan(joined).any(axis=(1, 2)))) < 50:
            raise ValueError(f"X has {len(rows)} complete frames with a complete past, but needs 50.")
        joined = joined[rows := rows[rng.permutation(len(rows))[:MOST_FRAMES]]]
        for _, angles in angles_in(self.emission.root, joined):  # onto the turn that it samples
            angles[...] = wrapped(angles)
        chosen = replace(frames.take(rows), past=lambda order: joined[:, 1 : 1 + order])
        self.frames = _frames(joined[:, 0], chosen)
        # Shares of the data that differ, so that mishandling them shows: by value, and by size of step.
        steps = np.abs(joined[:, 0] - joined[:, -1]).sum(axis=1)
        ranks = np.argsort(np.argsort(joined[:, 0, 0], kind="stable")) + np.argsort(np.argsort(steps)) * bool(
            self.order
        )
        self.high = (ranks > np.median(ranks)) ^ (rng.random(len(ranks)) < 0.2)
        self.ones = np.ones(len(joined))
        slots = (node.slots.get("n_trials") for node in self.emission.root.walk())
        if any(slot is not None and self.emission.values[slot] is None for slot in slots):
            self.emission = self.updated((self.frames, self.ones))  # which finds the total to sample

    def group(self, emission: Any) -> Group:
        return emission_set(emission.root.parts, [self.name], emission)

    def scores(self, emission: Any, frames: Frames | None = None) -> Float64Array:
        return self.group(emission).evaluate(_fresh(frames or self.frames), FLOAT64, 0)[:, 0]

    def updated(self, *batches: tuple[Frames, Float64Array], start: Any = None) -> Any:
        """The emission after one update from these weighted batches."""
        emission = self.emission if start is None else start
        group, update, parts = self.group(emission), Update(emission, smoothed=False), []
        for frames, weights in batches:
            sums = group.accumulate(None, _fresh(frames), widened(weights[:, None], FLOAT64))
            parts.append(group.absorb(group.statistics(sums, FLOAT64), update.modules))
        group.collect(sum(parts[1:], parts[0]), update)
        return update.finish()

    def rows(self, rows: IndexArray, weight: float = 1.0) -> tuple[Frames, Float64Array]:
        return self.frames.take(rows), np.full(len(rows), weight)

    def distance(self, one: Any, other: Any) -> float:
        first, second = (np.maximum(self.scores(emission), -1e6) for emission in (one, other))
        return float(np.abs(first - second).mean())

    @cached_property
    def noise(self) -> float:
        """How far the order of the frames alone moves an update, as it does one by stochastic gradients."""
        rows = np.arange(len(self.ones))
        return self.distance(*(self.updated(self.rows(self.rng.permutation(rows))) for _ in range(2)))

    def differ(self, one: Any, other: Any) -> bool:
        first, second = self.scores(one), self.scores(other)
        if self.distance(one, other) <= 4 * self.noise:
            return False
        apart = ~np.isclose(first, second, rtol=ROUNDING, atol=ROUNDING)
        return bool(apart.mean() > 0.01)

    def drawn(self, emission: Any, given: Frames) -> Float64Array | None:
        """A frame for the past and the inputs of each of these, if the emission can sample."""
        if not self.can_sample:
            return None
        try:
            drawn = self.group(emission).draw_with(0, len(given), given.past(self.order), given, self.rng)
            values = np.asarray(drawn, np.float64)
        except NotImplementedError:
            return None
        if (
            values.shape != (shape := (len(given), self.frames.values.shape[1]))
            or not np.isfinite(values).all()
        ):
            raise ValueError(
                f"sample must return finite frames of shape {shape}; it returned {values.shape}."
            )
        return values

    def density(self) -> str | None:
        self.scores(self.emission)
        # A missing normaliser can be 1 at the first parameters, as with a variance of 1.
        for emission in [self.emission, *([self.updated((self.frames, self.ones))] if self.trains else [])]:
            for row in range(2 if self.order or emission.input_choices else 1):
                if fault := self._density_after(emission, self.frames.take(np.array([row]))):
                    return fault
        return None

    def _density_after(self, emission: Any, given: Frames) -> str | None:
        drawn = self.drawn(emission, given.take(np.zeros(MOST_FRAMES, np.int64)))
        logs = partial(_given_totals, emission, partial(_after, partial(self.scores, emission), given))
        found: list[float | None] = []
        for integral in integrals(logs, self.frames.values, drawn, self.rng):
            if integral.effective < ENOUGH:
                found.append(None)
            elif abs(integral.total - 1) > 0.01 + 5 * integral.error:
                found.append(integral.total)
            elif drawn is not None and integral.distance(drawn) > 0.04 + 3 / integral.effective**0.5:
                return "sample draws from another distribution than the one that log_probability scores."
            else:
                return None
        if totals := [total for total in found if total is not None]:
            return f"The density does not normalise: it integrates to about {totals[0]:.3g}, not 1."
        warnings.warn(
            f"The density of {self.name} could not be integrated, so it is unchecked.", stacklevel=4
        )
        return None

    def weights(self) -> str | None:
        counts = np.where(self.high, 3, self.rng.integers(0, 2, len(self.high)))
        repeated = self.updated(self.rows(np.repeat(np.arange(len(counts)), counts)))
        # Halves, since posteriors are not whole numbers.
        if self.differ(self.updated((self.frames, counts.astype(float))), repeated) or self.differ(
            self.updated((_twice(self.frames), np.tile(counts / 2, 2))), repeated
        ):
            return "The statistics mishandle sample_weight: a frame of weight 3 must count as 3 of weight 1."
        return None

    def batches(self) -> str | None:
        split = self.updated(self.rows(np.flatnonzero(self.high)), self.rows(np.flatnonzero(~self.high)[::2]))
        both = np.concatenate([np.flatnonzero(self.high), np.flatnonzero(~self.high)[::2]])
        if self.differ(split, self.updated(self.rows(both))):
            return "The statistics do not add across batches: two calls of summarize must equal one on both."
        return None

    def forgetting(self) -> str | None:
        high, low = np.flatnonzero(self.high), np.flatnonzero(~self.high)

        def scale_matters(start: Any) -> bool:
            return self.differ(*(self.updated(self.rows(low, w * MANY), start=start) for w in (1, 10)))

        if scale_matters(self.updated(self.rows(high, MANY))) and not scale_matters(None):
            return "from_summaries does not forget the statistics: they reach the next update."
        return None

    def likelihood(self) -> str | None:
        emission, given = (
            self.emission,
            self.frames.take(self.rng.integers(len(self.frames), size=MOST_FRAMES)),
        )
        for _ in range(3):
            # On its own draws an emission is nearly at its best already, so a biased update shows.
            drawn = self.drawn(emission, given)
            for frames in [self.frames, *([] if drawn is None else [_frames(drawn, given)])]:
                before = self.scores(emission, frames).mean()
                after = max(
                    self.scores(
                        self.updated((frames, np.full(len(frames), w)), start=emission), frames
                    ).mean()
                    for w in (1.0, MANY)
                )
                if after < before - ROUNDING:
                    return f"An update lowers the likelihood, from {before:.5g} to {after:.5g} a frame."
            emission = self.updated((self.frames, self.ones), start=emission)
        return None


def _frames(values: Float64Array, given: Frames) -> Frames:
    """These values, with the pasts and the inputs of `given`."""
    return Frames(
        np.ascontiguousarray(values), False, given.past, inputs=given.inputs, input_names=given.input_names
    )


def _fresh(frames: Frames) -> Frames:
    """The frames without what earlier parameters left in their memo."""
    return frames.take(np.arange(len(frames)))


def _twice(frames: Frames) -> Frames:
    return frames.take(np.tile(np.arange(len(frames)), 2))


def _given_totals(
    emission: Any, logs: Callable[[Float64Array], Float64Array], values: Float64Array
) -> Float64Array:
    """A Multinomial sums to 1 over the frames of any one total, such as the one that it samples."""
    found = logs(values)
    for node in emission.root.walk():
        if "n_trials" in node.slots:
            own = values[:, node.scope.feature or 0 :][:, : emission.features_of(node)]
            found = np.where(own.sum(axis=1) == emission.value(node, "n_trials"), found, -np.inf)
    return found


def _after(scores: Callable[[Frames], Float64Array], given: Frames, values: Float64Array) -> Float64Array:
    return scores(_frames(values, given.take(np.zeros(len(values), np.int64))))
