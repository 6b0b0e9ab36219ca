"""The interface that every sequence model shares."""

import copy
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch.nn.utils.parametrize import type_before_parametrizations

from thmm_ext.emissions.stock import Distribution, walk
from thmm_ext.inference import arguments
from thmm_ext.inference.autograd import requires_grad
from thmm_ext.inference.batch import Batch, Float64Array
from thmm_ext.inference.statistics import Statistics
from thmm_ext.inference.validation import as_batch
from thmm_ext.models.recipe import Remembers
from thmm_ext.training.adaptation import RELEVANCE
from thmm_ext.training.em import History, run_em
from thmm_ext.training.snapshot import Snapshot, unchanged_on_error
from thmm_ext.training.sources import InMemory, Source, as_source, is_source


class SequenceModel(Remembers, Distribution):
    """A distribution over sequences.

    `X` is an (n, T, d) array or tensor, or a list of (T_i, d) ones; NaN or a mask marks a missing value.
    `fit` and `log_probability` also take a re-iterable of such batches.

    Parameters
    ----------
    max_iter : the most EM iterations.
    tol : EM stops once an iteration gains less than this for each frame. None runs all `max_iter`.
    n_init : how many starts to try; the one with the best objective is kept.
    inertia : the share of the old parameters that an update keeps.
    frozen : whether training leaves this model's own parameters alone.
    random_state : the seed of initialisation and of sampling.
    verbose : print each iteration.
    check_data : accepted as in pomegranate. Data is always checked, which costs one pass over it.
    """

    d: int | None
    history: History | None
    columns: tuple[str, ...] | None

    def __init__(
        self,
        *,
        max_iter: int = 100,
        tol: float | None = 1e-4,
        n_init: int = 1,
        inertia: float = 0.0,
        frozen: bool = False,
        random_state: Any = None,
        verbose: bool = False,
        check_data: bool = True,
    ) -> None:
        # A float32 buffer would round inertia, and parameters are exact to float64.
        inertia_ = torch.tensor(arguments.amount("inertia", inertia), dtype=torch.float64)
        Distribution.__init__(self, inertia=inertia_, frozen=frozen, check_data=check_data)
        self.__dict__.update(
            max_iter=arguments.count("max_iter", max_iter),
            tol=None if tol in (None, -math.inf) else arguments.amount("tol", tol),
            n_init=arguments.count("n_init", n_init),
            random_state=random_state,
            verbose=verbose,
            name=type(self).__name__,
            d=None,
            history=None,
            columns=None,
            _summaries=Statistics(),
        )

    # What a model provides.

    def _start(self, sample: Batch, rng: np.random.Generator) -> None:
        """Set whichever parameters are still missing from a sample of the data, and `d` and `_initialized`."""
        raise NotImplementedError

    def _score(self, batch: Batch) -> Float64Array:
        """Each sequence's log-likelihood."""
        raise NotImplementedError

    def _wants_gradient(self) -> bool:
        """Whether any parameter of the model that has just scored requires one."""
        raise NotImplementedError

    def _tracked_scores(self, X: Any, batch: Batch) -> torch.Tensor:
        """`_score` with a graph that reaches the parameters, and the `X` that `batch` was made from."""
        raise NotImplementedError

    def _expect(self, batch: Batch) -> tuple[Float64Array, Statistics]:
        """The log-likelihoods and the weighted sums of one E-step. Changes nothing."""
        raise NotImplementedError

    def _absorb(self, statistics: Statistics) -> Statistics:
        """Hand sums to parts that keep their own, and return the rest."""
        return statistics

    def _maximize(self, statistics: Statistics, notes: set[str]) -> float:
        """One M-step. Return the log prior of the old parameters; add to `notes` what deserves a warning."""
        raise NotImplementedError

    @property
    def n_parameters(self) -> int:
        """The number of free parameters."""
        raise NotImplementedError

    # What every model then has.

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64

    def log_probability(self, X: Any, priors: Any = None) -> torch.Tensor:
        """The log-likelihood of each sequence, in float64. It is differentiable unless `X` is a source."""
        if is_source(X):
            source = as_source(X, priors=priors, columns=self.columns)
            return torch.from_numpy(np.concatenate(list(source.map(self._checked_score))))
        batch = self._batch(X, priors=priors)
        scores = self._score(batch)  # this also checks the parameters, and the frames against them
        if torch.is_grad_enabled() and (self._wants_gradient() or requires_grad(X)):
            return self._tracked_scores(X, batch)
        return batch.tensor(scores)

    def probability(self, X: Any, priors: Any = None) -> torch.Tensor:
        return self.log_probability(X, priors=priors).exp()

    def fit(self, X: Any, sample_weight: Any = None, priors: Any = None) -> Self:
        """Train by EM from the present parameters, or from the data where there are none.

        `sample_weight` has one value a sequence. If training fails or is interrupted, the model stays as it was.
        """
        source = as_source(X, self.d, sample_weight, priors, self.columns)
        rng = arguments.generator(self.random_state)
        with unchanged_on_error(self) as untrained:
            best = None
            starts = 1 if self._ready() else self.n_init
            for _ in range(starts):
                if best is not None:
                    untrained.restore()
                self._summaries = Statistics()
                self._prepare(source, rng)
                steps = ModelSteps(self)
                self.history = self._train(steps, source)
                if best is None or self.history.objective[-1] > best[0]:
                    best = self.history.objective[-1], steps.notes, Snapshot(self) if starts > 1 else None
            assert best is not None
            if best[2] is not None:
                best[2].restore()
            _warn(best[1])
        return self

    def adapt(
        self,
        X: Any,
        sample_weight: Any = None,
        *,
        relevance: float = RELEVANCE,
        parts: Any = True,
        iterations: int = 1,
    ) -> Self:
        """A copy of this trained model, adapted to `X` by MAP. This one counts as `relevance` frames a Gaussian.

        `parts` limits the change to some of "means", "variances", "weights" and "chain".
        """
        from thmm_ext.models.revision import adapted  # it knows every kind of model

        self._require_parameters()
        return adapted(
            self, as_source(X, self.d, sample_weight, None, self.columns), relevance, parts, iterations
        )

    def summarize(self, X: Any, sample_weight: Any = None, priors: Any = None) -> torch.Tensor:
        """Add the E-step's statistics of `X` to those held, and return each sequence's log-likelihood."""
        batch = as_batch(X, self.d, sample_weight, priors, self.columns)
        if not self._ready():
            with unchanged_on_error(self):
                self._prepare(InMemory(batch), arguments.generator(self.random_state))
                return self.summarize(batch)
        scores, statistics = ModelSteps(self).scored(batch)
        self.__dict__["_summaries"] = self._summaries + self._absorb(statistics)
        return batch.tensor(scores)

    def from_summaries(self) -> None:
        """Update the parameters from the statistics held, and forget those."""
        if self._summaries.get("frames", 0) > 0:
            notes: set[str] = set()
            self._maximize(self._summaries, notes)
            self._reset_cache()
            _warn(notes)

    @torch.no_grad()
    def aic(self, X: Any) -> float:
        """Akaike's criterion on `X`; lower is better."""
        return 2 * self.n_parameters - 2 * float(self.log_probability(X).sum())

    def bic(self, X: Any) -> float:
        """The Bayesian information criterion on `X`, counting each frame as an observation; lower is better."""
        source = as_source(X, self.d, columns=self.columns)
        frames = sum(source.map(_count_frames))
        return self.n_parameters * math.log(frames) - 2 * float(self.log_probability(source).sum())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Keep `parameter.frozen`, which torch's own copy drops."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        kind: Any = type_before_parametrizations(self)
        twin.__setstate__(copy.deepcopy(kind.__getstate__(self), memo))
        for module in walk(self):
            for tensor in module._parameters.values():
                if tensor is not None and id(tensor) in memo:
                    vars(memo[id(tensor)]).update(vars(tensor))
        return twin

    def _reset_cache(self) -> None:
        self.__dict__["_summaries"] = Statistics()

    def _ready(self) -> bool:
        """Whether every parameter has a value."""
        return bool(self._initialized)

    def _require_parameters(self) -> None:
        if not self._ready():
            raise ValueError(f"This {self.name} has no parameters yet. Call fit, or give them all.")

    def _batch(self, X: Any, priors: Any = None) -> Batch:
        """`X` checked against a model that has its parameters."""
        if not self._ready():
            as_batch(X)  # a model in the wrong container is told so first
            self._require_parameters()
        return as_batch(X, self.d, priors=priors, columns=self.columns)

    def _checked_score(self, batch: Batch) -> Float64Array:
        if None not in (batch.columns, self.columns) and batch.columns != self.columns:
            raise ValueError(f"{batch.name(0)} has the columns {batch.columns}, not {self.columns}.")
        return self._score(self._batch(batch))

    def _prepare(self, source: Source, rng: np.random.Generator) -> None:
        if not self._ready():
            rng.bit_generator.state = source.on_sample(self, partial(self._start_from, rng))
        elif self.columns is None and isinstance(source, InMemory):
            self.columns = source.batch.columns

    def _start_from(self, rng: np.random.Generator, sample: Batch) -> Any:
        """Start, and return the generator's state, since this may run on a copy in another process."""
        self._start(sample := as_batch(sample, self.d), rng)
        self.columns = sample.columns
        return rng.bit_generator.state

    def _train(self, steps: "ModelSteps", source: Source) -> History:
        return run_em(steps, source, self.max_iter, self.tol, self.verbose)


class ModelSteps:
    """A model's own E-step and M-step, as the EM loop takes them."""

    def __init__(self, model: SequenceModel) -> None:
        self.model = model
        self.notes: set[str] = set()

    def scored(self, batch: Batch) -> tuple[Float64Array, Statistics]:
        scores, statistics = self.model._expect(as_batch(batch, self.model.d))
        weights = batch.weights
        total = scores.sum() if weights is None else (scores[weights > 0] * weights[weights > 0]).sum()
        statistics.update(log_likelihood=float(total), frames=batch.weighted_frames)
        return scores, statistics

    def expect(self, batch: Batch) -> Statistics:
        return self.scored(batch)[1]

    def absorb(self, statistics: Statistics) -> Statistics:
        return self.model._absorb(statistics)

    def maximize(self, statistics: Statistics) -> float:
        self.notes.clear()  # only what still holds at the end is worth a warning
        return statistics["log_likelihood"] + self.model._maximize(statistics, self.notes)


def _count_frames(batch: Batch) -> int:
    return len(batch.frames)


_quiet: ContextVar[bool] = ContextVar("quiet", default=False)


@contextmanager
def quietly() -> Iterator[None]:
    """No warnings from training on this thread. `warnings.catch_warnings` would act on every thread."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def _warn(notes: Iterable[str]) -> None:
    if notes and not _quiet.get():
        warnings.warn(" ".join(sorted(notes)), stacklevel=3)
