"""The EM loop that trains every model."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch

from thmm_ext._progress import QUIET_SECONDS, Step
from thmm_ext.emissions import stock
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch, Float64Array
from thmm_ext.inference.columns import SymbolColumn, refuse_symbols, symbol_columns
from thmm_ext.inference.statistics import Statistics, total
from thmm_ext.inference.threads import in_parallel, stop_if_interrupted
from thmm_ext.inference.validation import as_batch
from thmm_ext.parameters.modules import copied
from thmm_ext.parameters.record import Parameters
from thmm_ext.parameters.update import Rule
from thmm_ext.training.sources import SAMPLE_FRAMES, Source, unweighted


@dataclass
class History:
    """How a fit went.

    `objective` holds what EM maximises, as it stood before each update: the weighted log-likelihood plus
    the log prior of any smoothing. `stop_reason` is "converged" or "max_iter".
    """

    objective: list[float] = field(default_factory=list)
    frames: float = 0.0
    stop_reason: str = "max_iter"

    @property
    def converged(self) -> bool:
        return self.stop_reason == "converged"


class Trainable(Parameters):
    """The record of a whole model, with that model's mathematics. No method changes it."""

    def score(self, batch: Batch) -> Float64Array:
        """Each sequence's log-likelihood."""
        raise NotImplementedError

    def tracked(self, tensors: list[torch.Tensor], X: Any, batch: Batch) -> torch.Tensor:
        """`score` with a graph that reaches each slot's tensor, and the `X` that `batch` was made from."""
        raise NotImplementedError

    def start(self, sample: Batch, rng: np.random.Generator) -> Self:
        """The record with values from a sample of the data wherever it lacks them."""
        raise NotImplementedError

    def expect(self, batch: Batch, exact: bool = False) -> tuple[Float64Array, Statistics]:
        """The scores and the weighted sums of one E-step: if `exact` of the likelihood, whatever the estimator."""
        raise NotImplementedError

    def maximize(self, statistics: Statistics) -> tuple[Self, float]:
        """One M-step, and the log prior of the old values."""
        raise NotImplementedError

    def revise(self, anchor: Self, observed: Sequence[Statistics], rule: Rule) -> Self:
        """One M-step by a rule that leans on `anchor`, from exact statistics."""
        raise NotImplementedError

    def checksum(self) -> int:
        """Of all that statistics depend on, so that an edit cannot come between them and their M-step."""
        raise NotImplementedError

    @property
    def ready(self) -> bool:
        """Whether it lacks nothing that only data can supply."""
        return not self.lacks(self.root)

    def completed(self) -> Self:
        """The record with defaults wherever it lacks a value that has one."""
        return self

    def absorb(self, statistics: Statistics) -> Statistics:
        """Pass frames on to copies of `modules`, which then travel with the statistics."""
        return statistics

    def finished(self, source: Source) -> Self:
        """What follows the last iteration."""
        return self

    def notes(self, statistics: Statistics) -> list[str]:
        """What deserves a warning in the statistics of the last iteration."""
        return []

    def started(self, source: Source, rng: np.random.Generator, frames: int = SAMPLE_FRAMES) -> Self:
        """The record that EM begins with."""
        columns = self.columns or source.learn_columns()
        for feature, column in symbol_columns(columns).items():
            self.check_symbols(feature, column)
        if not self.ready:
            new, rng.bit_generator.state = source.on_sample(partial(self._start_from, rng), frames)
            return new
        return (self if columns == self.columns else self.replace(columns=columns)).completed()

    def check_symbols(self, feature: int, column: SymbolColumn) -> None:
        """Raise an error unless this feature can be such symbols."""
        refuse_symbols((column,))

    def _start_from(self, rng: np.random.Generator, sample: Batch) -> tuple[Self, Any]:
        """With the generator's state, since this may run in another process."""
        sample = unweighted(as_batch(sample, self.n_features), keep_all=self.root.has("bounded"))
        new = self.replace(n_features=sample.n_features, columns=sample.columns).start(sample, rng)
        return new, rng.bit_generator.state

    def scored(self, batch: Batch, *options: Any) -> tuple[Float64Array, Statistics]:
        """`expect`, with "log_likelihood" and "frames" among the sums."""
        scores, statistics = self.expect(as_batch(batch, self.n_features), *options)
        statistics["log_likelihood"] = _weighted_sum(scores, batch)
        statistics["frames"] = batch.weighted_frames
        return scores, statistics

    def weighted_score(self, batch: Batch) -> float:
        return _weighted_sum(self.score(batch), batch)

    def differentiated(self, source: Source, slots: list[int]) -> tuple[float, dict[int, Float64Array]]:
        """The log-likelihood of all the data, and its exact gradient by the value of each of these slots."""
        sums = total(source.map(partial(self._differentiated, slots)))
        return sums["log_likelihood"], {slot: sums[str(slot)] for slot in slots}

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _differentiated(self, slots: list[int], batch: Batch) -> Statistics:
        tensors: list[Any] = [None if value is None else torch.tensor(value) for value in self.values]
        wanted = [tensors[slot].requires_grad_() for slot in slots]
        scores = self.tracked(tensors, batch, batch).cpu()
        sums = Statistics(log_likelihood=_weighted_sum(scores.numpy(force=True), batch))
        if wanted:
            weights = torch.ones_like(scores) if batch.weights is None else torch.tensor(batch.weights)
            gradients = torch.autograd.grad(scores, wanted, weights, materialize_grads=True)
            sums.update({str(slot): part.numpy() for slot, part in zip(slots, gradients, strict=True)})
        return sums

    def log_prior(self, statistics: Statistics) -> float:
        """What smoothing adds to the log-likelihood in the objective of training."""
        return 0.0

    def implied(self) -> dict[int, Float64Array]:
        """By slot, the parameters that are not stored because they follow from others."""
        return {}

    def statistics(self, batch: Batch, exact: bool = False) -> Statistics:
        return self.scored(batch, exact)[1]

    def copies(self) -> tuple[Any, ...]:
        """Of `modules`, with no sums left in them from before."""
        modules = copied(self.modules)
        for module in modules:
            stock.forget_sums(module)
        return modules


def _weighted_sum(scores: Float64Array, batch: Batch) -> float:
    terms = scores if batch.weights is None else scores[batch.weights > 0] * batch.weights[batch.weights > 0]
    return terms.item() if len(terms) == 1 else float(terms.sum())


Record = TypeVar("Record", bound=Trainable)


class Fit(NamedTuple, Generic[Record]):
    parameters: Record
    history: History
    statistics: Statistics  # of the last iteration


def run_em(
    parameters: Record, source: Source, max_iter: int, tol: float | None, verbose: bool = False
) -> Fit[Record]:
    """Iterate until the objective gains less than `tol` a frame; with `tol=None`, `max_iter` times."""
    history = History()
    started, bar = time.perf_counter(), None
    try:
        for iteration in range(arguments.count("max_iter", max_iter)):
            began = time.perf_counter()
            stop_if_interrupted()
            statistics = source.expectation(parameters)
            if not statistics["frames"] > 0:
                raise ValueError("Every sequence has the weight 0, so there is nothing to fit.")
            parameters, log_prior = parameters.maximize(statistics)
            history.frames = statistics["frames"]
            history.objective.append(statistics["log_likelihood"] + log_prior)
            if iteration == 0:
                continue
            gain, now = history.objective[-1] - history.objective[-2], time.perf_counter()
            if verbose:
                print(f"[{iteration}] Improvement: {gain:.6g}, Time: {now - began:.4f}s")
            elif bar is not None:
                bar.update()
            elif now - started > QUIET_SECONDS and not in_parallel():
                bar = Step("EM", max_iter, iteration + 1, delay=0)
            if tol is not None and abs(gain) < tol * history.frames:
                history.stop_reason = "converged"
                break
    finally:
        if bar is not None:
            bar.close()
    return Fit(parameters, history, statistics)
