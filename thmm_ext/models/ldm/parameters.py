"""The record of a linear dynamic model: its scores, its start, its E-step and its M-step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from thmm_ext.inference import autograd
from thmm_ext.inference.batch import Batch, Float64Array
from thmm_ext.inference.kalman import gradient, passes
from thmm_ext.inference.kalman.system import COVARIANCES, FIRST_STATE, NAMES, Matrices, System
from thmm_ext.inference.statistics import Statistics
from thmm_ext.inference.validation import as_batch
from thmm_ext.models.ldm import basis, first_state, start, update
from thmm_ext.models.ldm.chart import LinearChart, objective_and_derivatives
from thmm_ext.models.ldm.exploring import LinearExplorer
from thmm_ext.parameters.domains import COVARIANCE, POSITIVE, REAL
from thmm_ext.parameters.modules import inertia_of
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Node, Scope
from thmm_ext.parameters.update import Rule
from thmm_ext.training.effort import AUTO, Effort
from thmm_ext.training.em import Trainable
from thmm_ext.training.sources import SAMPLE_FRAMES, Source

FLOORS = len(NAMES)  # the slot after the eight parameters: the relative floors of Q, R and P, end to end
FEW = 4  # sequences beyond the number of states, up to which they do not tell the first state's covariance


class LinearParameters(Trainable):
    strict: Any = None  # if `relaxed` made this record, the slots that it had before
    unanchored = False  # whether the first state then counts as diffuse

    @classmethod
    def read(cls, model: Any, reader: Reader, settings: dict[str, Any]) -> Self:
        slots, scope = {}, Scope(inertia=inertia_of(model))
        for name in NAMES:
            diagonal = settings["covariance_type"] == "diag" and name in COVARIANCES[:2]
            domain = POSITIVE if diagonal else COVARIANCE if name in COVARIANCES else REAL
            if settings["initial"] is not None and name in FIRST_STATE:
                slots[name] = reader.slot(model, name, scope, None, inertia=1.0, optional=True)
            else:
                slots[name] = reader.slot(
                    model, name, scope, domain, inertia=float(name in settings["fixed"])
                )
        slots["floors"] = reader.slot(model, "variance_floors", scope, None, optional=True, plain=True)
        return reader.finish(cls, Node(cls, scope, slots, settings), model.d, reader.get(model, "columns"))

    @property
    def system(self) -> System:
        if "system" not in self._derived:
            assert self.n_features is not None
            n, values = self.root.settings["n_states"], self.values[:FLOORS]
            if self.initial is not None:
                values = (*values[:-2], values[-2] if self.unanchored else np.zeros(n), np.zeros((n, n)))
            self._derived["system"] = System(Matrices(*values), n, self.n_features, self.initial)
        return self._derived["system"]

    @property
    def initial(self) -> str | None:
        return "diffuse" if self.unanchored else self.root.settings["initial"]

    @property
    def _is_marginal(self) -> bool:
        """Whether training adds `first_state.Marginal`, which is otherwise constant."""
        return self.initial == "diffuse" and min(self.slots[0].inertia, self.slots[1].inertia) < 1

    def _marginal(self, statistics: Statistics) -> first_state.Marginal | None:
        if not statistics.get("first_values"):
            return None
        floors, n = self.values[FLOORS], self.system.n_states
        noise = np.ones(self.system.n_features) if floors is None else floors[n:-n]
        return first_state.Marginal(self.system, statistics["first_values"], noise, self.slots[0].inertia < 1)

    @property
    def _n_used(self) -> int:
        return FLOORS if self.initial is None else FLOORS - len(FIRST_STATE)

    @property
    def fixed(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.slots[:FLOORS] if slot.inertia == 1)

    def _constraints(self) -> update.Constraints:
        settings, floors, n = self.root.settings, self.values[FLOORS], self.root.settings["n_states"]
        if absolute := (least := settings["min_variance"]) is not None:
            floors = np.full(2 * n + self.system.n_features, least) if least else None
        named = {} if floors is None else dict(zip(COVARIANCES, np.split(floors, [n, -n]), strict=True))
        diagonal = settings["covariance_type"] == "diag"
        stable = settings["stable"] or self.initial == "stationary"
        return update.Constraints(self.fixed, diagonal, stable, self.root.scope.inertia, named, absolute)

    def _with(self, matrices: Matrices) -> Self:
        """The record with these values for the parameters that are not fixed, if they are valid."""
        new = self.replace({i: value for i, value in enumerate(matrices) if self.slots[i].inertia < 1})
        try:
            new.system  # noqa: B018
        except ValueError as error:
            raise ValueError(
                f"Training broke down: {error} The data may be too little or too regular for this model: "
                "use fewer states, or a larger min_variance."
            ) from None
        return new

    def start(self, sample: Batch, rng: np.random.Generator) -> Self:
        given, settings = (
            {k: v for k, v in zip(NAMES, self.values, strict=False) if v is not None},
            self.root.settings,
        )
        matrices = start.initial_parameters(
            _unlabelled(sample), settings["n_states"], given, rng, self.initial
        )
        held = update.Constraints(
            tuple(given), settings["covariance_type"] == "diag", settings["stable"], 0, {}, False
        )
        return self.filled(dict(enumerate(update.constrain(matrices, held)[: self._n_used])))

    def started(self, source: Source, rng: np.random.Generator, frames: int = SAMPLE_FRAMES) -> Self:
        new = super().started(source, rng).floored(source)
        return new.restarted(new.system.parameters)

    def restarted(self, matrices: Matrices) -> Self:
        """The record with these values, brought within the constraints."""
        return self._with(update.constrain(matrices, self._constraints()))

    def explorer(self, given: Self, sample: Batch, rng: np.random.Generator) -> LinearExplorer:
        return LinearExplorer(self, given, _unlabelled(sample), rng)

    def relaxed(self, source: Source) -> Self:
        """From a few sequences the likeliest P is singular, and R can follow it to 0 with no bound on the gain."""
        if self.strict or self.initial is not None or self.slots[FLOORS - 1].inertia == 1:
            return self
        n, (count, weight, frames) = self.system.n_states, np.sum(list(source.map(_sizes)), axis=0)
        if max(count, weight) > n + FEW:
            return self
        if frames <= 3 * n * weight:
            return self.replace(strict=self.slots)
        held = self.with_inertia(lambda _, slot: 1.0 if slot.name in FIRST_STATE else slot.inertia)
        return held.replace(strict=self.slots, unanchored=True)

    def hedged(self, statistics: Statistics, nats: float) -> Self:
        if not self.strict:
            return self
        new = self.replace(slots=self.strict, strict=None, unanchored=False)
        return new._with(first_state.widened(self.system.parameters, statistics, new._constraints()))

    def ordered(self, given: Self, sample: Batch) -> tuple[Self, Any]:
        """After a default fit, in the standard basis, unless a parameter or a floor ties the states to theirs."""
        used, effort = range(self._n_used), Effort.of(settings := self.root.settings, self.climbs)
        if effort.tol != AUTO or not effort.unhurried:
            return self, None
        if settings["min_variance"] or any(
            given.values[i] is not None or given.slots[i].inertia for i in used
        ):
            return self, None
        old, statistics, n = self.system.parameters, self.expect(sample)[1], self.system.n_states
        if not (count := statistics["observation"][n, n]) > 0:
            return self, None
        mean = statistics["observation"][:n, n] / count
        spread = statistics["observation"][:n, :n] / count - np.outer(mean, mean)
        noise, diagonal = self.values[FLOORS][n:-n], settings["covariance_type"] == "diag"
        if (A := basis.standard(old, spread, noise, diagonal)) is None:
            return self, None
        centre = old.initial_state_mean + mean
        if (marginal := self._marginal(statistics)) is not None:  # so that the score is the objective
            A = A * marginal.vanishing_scale(basis.changed(old, A, centre))
        new = self._with(basis.changed(old, A, centre))
        return new.replace({FLOORS: new._floors(sample)}), None

    @property
    def n_identified(self) -> int:
        rules = self._constraints()
        return basis.n_identified(self.system.parameters, rules.fixed, rules.diagonal, self.initial)

    def floored(self, source: Source) -> Self:
        """The record with floors that are relative to this data."""
        return self.replace({FLOORS: source.on_sample(self._floors, start.FLOOR_FRAMES)})

    def _floors(self, sample: Batch) -> Float64Array:
        return start.relative_floors(
            self.system.parameters, start.describe(as_batch(sample, self.n_features))
        )

    def score(self, batch: Batch) -> Float64Array:
        return passes.score(self.system, _unlabelled(batch))

    def tracked(self, tensors: list[torch.Tensor], X: Any, batch: Batch) -> torch.Tensor:
        return autograd.kalman_scores(
            self.system, batch, autograd.tracked_frames(X, batch), tensors[: self._n_used]
        )

    def expect(self, batch: Batch, exact: bool = False) -> tuple[Float64Array, Statistics]:
        if not self._is_marginal:
            return passes.expect(self.system, _unlabelled(batch))
        patterns, short = first_state.first_values(batch, self.system.n_states)
        weights = np.ones(len(batch)) if batch.weights is None else batch.weights
        used = replace(batch, weights=weights * ~short) if short.any() else batch
        scores, statistics = passes.expect(self.system, _unlabelled(used))
        statistics.update(first_values=patterns, left_out=float(weights[short] @ scores[short]))
        return scores, statistics

    def gradient(self, statistics: Statistics) -> dict[int, Float64Array]:
        """Of the log-likelihood, by each slot's value, from an E-step's statistics."""
        return dict(enumerate(gradient.derivatives(self.system, statistics)[: self._n_used]))

    def differentiated(self, source: Source, slots: list[int]) -> tuple[float, dict[int, Float64Array]]:
        """With the term that frees a diffuse likelihood of the state's basis."""
        statistics = source.expectation(self)
        value, derivatives = objective_and_derivatives(self.system, statistics, self._marginal(statistics))
        return value, dict(enumerate(derivatives))

    def maximize(self, statistics: Statistics) -> tuple[Self, float]:
        old, constraints, added = self.system.parameters, self._constraints(), 0.0
        term: first_state.Term | None = self._marginal(statistics)
        if term is not None:
            added = term(old)
        elif self.initial == "stationary":
            term = first_state.StationaryStart(self.system, statistics)
        if term is None:
            new = update.update(old, statistics, constraints)
        else:
            new = first_state.maximize(old, statistics, constraints, term)
        return self._with(new), added - statistics.get("left_out", 0.0)

    def roughly_maximized(self, statistics: Statistics) -> Self:
        """A cheaper M-step, which ignores what the first state adds and so may lower the objective."""
        new = update.update(self.system.parameters, statistics, self._constraints()._replace(stable=False))
        return self._with(new) if self._constraints().allow(new) else self

    @property
    def has_chart(self) -> bool:
        return len(self.fixed) < len(NAMES)

    def chart(self, statistics: Statistics) -> LinearChart:
        return LinearChart(self, statistics, self._constraints(), self._marginal(statistics))

    def revise(self, anchor: Self, observed: Sequence[Statistics], rule: Rule) -> Self:
        return self.maximize(
            update.revised(anchor.system.parameters, self.system.parameters, observed, rule)
        )[0]

    def checksum(self) -> int:
        """The statistics are of residuals, which mean nothing under other values."""
        return self.system.checksum()


def _sizes(batch: Batch) -> tuple[float, float, float]:
    """How many sequences count, their weight, and that of their frames."""
    weights = np.ones(len(batch)) if batch.weights is None else batch.weights
    return float(np.count_nonzero(weights)), weights.sum(), batch.weighted_frames


def _unlabelled(batch: Batch) -> Batch:
    if batch.priors is not None:
        raise ValueError("priors weigh discrete states, and a LinearDynamicModel has none. Leave them out.")
    return batch
