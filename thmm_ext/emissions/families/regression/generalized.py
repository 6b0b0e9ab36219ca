"""Generalised linear models, trained by Newton steps that are short enough never to lower the likelihood.

A frame's curvature in its linear predictor grows by at most a factor of exp(M) when that moves by M. So the share
log(1 + M) / M of Newton's step is safe, where M bounds its effect on any frame. The inputs' extremes and their
squares each give such a bound, and both add across batches, so no second pass over the data is needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch

from thmm_ext.emissions.families.regression.base import OnInputs
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Linear
from thmm_ext.emissions.in_torch import InTorch
from thmm_ext.emissions.tails import Tails
from thmm_ext.emissions.window import Window, with_zeros
from thmm_ext.inference.batch import FLOAT64, Float64Array, FloatArray
from thmm_ext.inference.updates import STARVED
from thmm_ext.parameters.domains import REAL
from thmm_ext.parameters.record import Node, Parameters
from thmm_ext.parameters.update import Rule, Update

FLATTEST = 1e-12  # a frame's least curvature: it keeps a fit finite where an input separates the outcomes
BLOCK = 1 << 20  # numbers in the products of regressors that are held at once


@dataclass
class Expansion:
    """The expected log-likelihood to second order. A row is (1, inputs - centre), with r entries, and each of d
    features has q linear predictors."""

    at: Float64Array  # (columns, d, q, r): the intercepts and coefficients that it is taken at
    centre: Float64Array  # (columns, inputs)
    lowest: Float64Array  # (columns, inputs), over the frames that have any weight
    highest: Float64Array
    squares: Float64Array  # (columns, r, r): the outer products of those frames' rows, without weights
    gram: Float64Array  # (columns, d, r, r): the same with weights
    gradient: Float64Array  # (columns, d, q, r)
    curvature: Float64Array  # (columns, d, q, r, q, r)
    deviance: Float64Array  # (columns, d), for a family with a dispersion

    @property
    def counts(self) -> Float64Array:
        return self.gram[:, :, 0, 0]

    def about(self, centre: Float64Array) -> "Expansion":
        move = np.tile(np.eye(centre.shape[1] + 1), (len(centre), 1, 1))
        move[:, 1:, 0] = self.centre - centre
        return replace(
            self,
            centre=centre,
            squares=move @ self.squares @ move.mT,
            gram=move[:, None] @ self.gram @ move[:, None].mT,
            gradient=self.gradient @ move[:, None].mT,
            curvature=np.einsum("kai,kdpiqb->kdpaqb", move, self.curvature @ move[:, None, None, None].mT),
        )

    def __add__(self, other: "Expansion") -> "Expansion":
        if not np.array_equal(self.at, other.at):
            raise ValueError(
                "A Regression was edited after summarize, so the statistics held no longer apply. Call "
                "from_summaries before an edit."
            )
        heavier = self.counts.sum(axis=1, keepdims=True) >= other.counts.sum(axis=1, keepdims=True)
        one, other = (each.about(np.where(heavier, self.centre, other.centre)) for each in (self, other))
        names = "squares", "gram", "gradient", "curvature", "deviance"
        return replace(
            one,
            lowest=np.minimum(one.lowest, other.lowest),
            highest=np.maximum(one.highest, other.highest),
            **{name: getattr(one, name) + getattr(other, name) for name in names},
        )

    def __mul__(self, factor: Any) -> "Expansion":
        names = "gram", "gradient", "curvature", "deviance"
        return replace(self, **{name: getattr(self, name) * factor for name in names})

    def centred(self, rows: Float64Array) -> Float64Array:
        """Intercepts and coefficients, or changes to them, for the inputs less the centre."""
        shift = np.einsum("kdqm,km->kdq", rows[..., 1:], self.centre)
        return np.concatenate([rows[..., :1] + shift[..., None], rows[..., 1:]], axis=3)

    def largest(self, rows: Float64Array) -> Float64Array:
        """(columns, d, q): a bound on the product of these centred rows with that of any frame."""
        low, high = (
            np.where(np.isinf(side), 0, side - self.centre)[:, None, None]
            for side in (self.lowest, self.highest)
        )
        by_extremes = rows[..., 0] + np.maximum(rows[..., 1:] * low, rows[..., 1:] * high).sum(axis=3)
        by_squares = np.sqrt(np.abs(((rows @ self.squares[:, None]) * rows).sum(axis=3)))
        return np.minimum(by_extremes, by_squares)


class GeneralizedRegressions(OnInputs, InTorch):
    """Independent features. Linear predictors are (frames, columns, d, q), and the values beside them
    (frames, 1, d). A subclass writes the methods that raise NotImplementedError."""

    PARAMETERS = {"intercept": REAL, "coefficients": REAL}
    OUTPUT_AXIS: ClassVar[bool] = False  # whether the parameters have an axis for q

    @classmethod
    def link(cls, node: Node, frames: Frames, parameters: Parameters) -> Float64Array:
        """The intercept that suits these frames if the coefficients are 0."""
        raise NotImplementedError

    def log_mass(self, x: torch.Tensor, predictors: torch.Tensor, **parameters: Any) -> torch.Tensor:
        """(frames, columns, d)."""
        raise NotImplementedError

    def expanded(self, x: Float64Array, predictors: Float64Array) -> tuple[Any, Any, Any]:
        """The log density's gradient (..., q) and its curvature (..., q, q), and the deviance or 0."""
        raise NotImplementedError

    def safe_share(self, sums: Expansion, change: Float64Array) -> Float64Array:
        """(columns, d): how much of a Newton step, in centred rows, cannot lower the likelihood."""
        raise NotImplementedError

    def distribution(self, x: Float64Array, predictors: Float64Array) -> Tails:
        raise NotImplementedError

    def moments(self, predictors: Float64Array) -> tuple[Float64Array, Float64Array]:
        """The means and the variances, from (columns, d, q) predictors."""
        raise NotImplementedError

    def random(self, column: int, predictors: Float64Array, rng: np.random.Generator) -> FloatArray:
        """Frames, from one column's (frames, d, q) predictors."""
        raise NotImplementedError

    @classmethod
    def placeholders(cls, node: Node, frames: Frames, parameters: Parameters) -> dict[int, Any]:
        inputs, intercept = frames.chosen(node.settings["inputs"]), cls.link(node, frames, parameters)
        coefficients = parameters.value(node, "coefficients")
        if coefficients is None or coefficients.shape != (*intercept.shape, inputs.shape[1]):
            coefficients = np.zeros((*intercept.shape, inputs.shape[1]))
        return {
            node.slots["intercept"]: intercept - coefficients @ inputs.mean(axis=0),
            node.slots["coefficients"]: coefficients,
        }

    def shape(self, name: str, parameters: Parameters) -> tuple[int, ...]:
        outputs = parameters.value(self.nodes[0], "intercept").shape[-1:] if self.OUTPUT_AXIS else ()
        return self.d, *outputs, *[self.n_inputs(parameters)] * (name == "coefficients")

    @property
    def rows(self) -> Float64Array:
        """(columns, d, q, 1 + inputs)."""
        rows = np.concatenate([self.intercept[..., None], self.coefficients], axis=-1)
        return rows if self.OUTPUT_AXIS else rows[:, :, None]

    def _predictors(self, inputs: Any, intercept: Any, coefficients: Any) -> Any:
        """In NumPy or in torch. Taking the inputs from one of them leaves far-off ones a common rounding error."""
        slopes, centre = coefficients.reshape(-1, inputs.shape[1]).T, inputs[len(inputs) // 2 :][:1]
        flat = (inputs - centre) @ slopes + (centre @ slopes + intercept.reshape(-1))
        return flat.reshape(len(inputs), len(intercept), self.d, self.intercept[0].size // self.d)

    def predictors(self, frames: Frames) -> Float64Array:
        return self._predictors(self.chosen(frames), self.intercept, self.coefficients)

    def window(self, frames: Frames) -> Window:
        assert frames.inputs is not None
        inputs = torch.from_numpy(np.require(frames.inputs, requirements="W"))
        return super().window(frames)._replace(inputs=inputs, input_names=frames.input_names)

    def log_density(self, window: Window, **parameters: Any) -> torch.Tensor:
        predictors = self._predictors(
            self.chosen(window), parameters.pop("intercept"), parameters.pop("coefficients")
        )
        missing = window.values.isnan()[:, None]
        logs = self.log_mass(window.values.nan_to_num(0.0)[:, None], predictors, **parameters)
        return with_zeros((logs.masked_fill(missing, 0.0) if window.gaps else logs).sum(dim=2))

    def tails(self, frames: Frames, joint: bool) -> Float64Array:
        x = np.nan_to_num(frames.as_type(FLOAT64))[:, None]
        return self.distribution(x, self.predictors(frames)).stacked(frames.values, self.n_columns)

    def draw_with(
        self, column: int, n: int, past: FloatArray | None, inputs: Any, rng: np.random.Generator
    ) -> FloatArray:
        own = slice(column, column + 1)
        predictors = self._predictors(self.chosen(inputs), self.intercept[own], self.coefficients[own])
        return self.random(column, predictors[:, 0], rng)

    def linear_forms(self, known: int) -> list[list[Linear] | None]:
        if self.fixed_inputs is None:
            return [None] * self.n_columns
        return Linear.independent(*self.moments(self.predictors(self.fixed_inputs)[0]))

    # Training

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Expansion:
        self.window(frames)  # for its errors: a start takes statistics before any density
        at, inputs, x = self.rows, self.chosen(frames), frames.as_type(FLOAT64)[:, None]
        each = weights[:, : self.n_columns, None] * ~np.isnan(x)
        if not (used := each.any(axis=(1, 2))).all():
            inputs, x, each = inputs[used], x[used], each[used]
        (n, d, q, r), few = at.shape, np.sort(inputs[:: len(inputs) // 64 + 1], axis=0)
        centre = few[len(few) // 2] if len(few) else np.zeros(r - 1)
        predictors = self._predictors(inputs, self.intercept, self.coefficients)
        first, second, deviance = self.expanded(np.nan_to_num(x), predictors)
        rows = np.column_stack([np.ones(len(x)), inputs - centre])
        gram, curvature = (_outer_sums(own, rows) for own in (each, each[..., None, None] * second))
        added = Expansion(
            at,
            np.tile(centre, (n, 1)),
            np.tile(inputs.min(axis=0, initial=np.inf), (n, 1)),
            np.tile(inputs.max(axis=0, initial=-np.inf), (n, 1)),
            np.tile(rows.T @ rows, (n, 1, 1)),
            gram,
            ((each[..., None] * first).reshape(len(x), n * d * q).T @ rows).reshape(at.shape),
            curvature.swapaxes(3, 4),
            (each * deviance).sum(axis=0),
        )
        return added if sums is None else sums + added

    def derivatives(self, statistics: Expansion) -> dict[str, Float64Array]:
        rows = statistics.gradient
        return self.by_name(rows + rows[..., :1] * np.pad(statistics.centre, ((0, 0), (1, 0)))[:, None, None])

    def estimate(self, statistics: Expansion, update: Update) -> None:
        self.climb(statistics, update, np.ones(statistics.counts.shape))

    def climb(self, sums: Expansion, update: Update, precisions: Float64Array) -> None:
        """Take the step, for log densities that are (columns, d) `precisions` times those of `expanded`."""
        weights = (precisions * (sums.counts > STARVED * sums.counts.sum(axis=0)))[:, :, None, None]
        least = FLATTEST * np.einsum("pq,kdij->kdpiqj", np.eye(sums.at.shape[2]), sums.gram)
        curvature = weights[..., None, None] * (sums.curvature + least)
        change = self.joint_step(curvature, weights * sums.gradient, sums.centre)
        shares, sets = np.ones(precisions.shape), self.joint_step.sets
        np.minimum.at(
            shares, sets, np.where(weights[..., 0, 0], self.safe_share(sums, sums.centred(change)), 1)
        )
        for name, value in self.stepped(sums.at + shares[sets][:, :, None, None] * change).items():
            self.assign(update, name, value)

    def revised(self, observed: Sequence[Expansion], rule: Rule, past: Any = None) -> Expansion:
        """Frames like those seen, but at their best under these parameters, count as a Gaussian prior."""
        seen = observed[0] * float(rule.drawn > 0)
        shares = (rule.drawn / np.maximum(seen.counts, 1e-6))[:, :, None, None]
        pull = np.einsum("kdpiqj,kdqj->kdpi", seen.curvature, seen.centred(self.rows - seen.at))
        return replace(
            seen,
            gram=(1 + shares) * seen.gram,
            gradient=seen.gradient + shares * pull,
            curvature=(1 + shares[..., None, None]) * seen.curvature,
            deviance=seen.deviance + shares[..., 0, 0] * seen.counts * self.expected_deviance(),
        )

    def expected_deviance(self) -> Any:
        return 0.0


def share_for(growth: Float64Array) -> Float64Array:
    """The safe share of a Newton step over which no frame's log curvature grows by more than `growth`."""
    growth = np.maximum(growth, 1e-300)
    return np.log1p(growth) / growth


def _outer_sums(weights: Float64Array, rows: Float64Array) -> Float64Array:
    """(..., r, r): the sums of the rows' outer products under (frames, ...) weights."""
    r = rows.shape[1]
    total, size = np.zeros((np.prod(weights.shape[1:]), r * r)), BLOCK // r**2 + 1
    for start in range(0, len(rows), size):
        own = rows[start : start + size]
        products = (own[:, :, None] * own[:, None]).reshape(len(own), -1)
        total += weights[start : start + size].reshape(len(own), -1).T @ products
    return total.reshape(*weights.shape[1:], r, r)
