"""The interface that every sequence model shares. Each method reads the model's record, and works on that."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.exceptions import ConvergenceWarning
from torch.nn.utils.parametrize import type_before_parametrizations

from thmm_ext.emissions.own_parameters import own_parameters
from thmm_ext.emissions.stock import Distribution
from thmm_ext.inference import arguments
from thmm_ext.inference.autograd import requires_grad, with_tracked_inputs
from thmm_ext.inference.batch import Batch, Float64Array
from thmm_ext.inference.columns import UNNAMED, Columns, InputNames, symbol_columns
from thmm_ext.inference.inputs import conformed, extended, frames_to_come, with_inputs
from thmm_ext.inference.statistics import Statistics, total
from thmm_ext.inference.threads import stop_if_interrupted
from thmm_ext.inference.validation import as_batch
from thmm_ext.models import cloning
from thmm_ext.models.counting import count_free
from thmm_ext.models.likelihood import Likelihood
from thmm_ext.models.summary.table import summary
from thmm_ext.parameters import modules, origins
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.update import Rule
from thmm_ext.training import fitting
from thmm_ext.training.adaptation import RELEVANCE, MaximumAPosteriori, held_parameters
from thmm_ext.training.convergence import History
from thmm_ext.training.effort import AUTO
from thmm_ext.training.sources import InMemory, Source, as_source, sequences_or_source
from thmm_ext.training.trainable import Trainable


def _or_auto(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: value if isinstance(value, str) and value == AUTO else check(name, value)


class SequenceModel(Distribution):
    """A distribution over sequences.

    `X` is an (n, T, d) array or tensor, a list of (T_i, d) ones or of tables, a groupby, or one Series, DataFrame
    or 1-D array. Results for each frame come back in the same form. NaN or a mask marks a missing value.
    `fit` and `log_probability` also take a re-iterable of such batches. `inputs` holds the covariates of a model
    that uses any, in the form of `X`.

    Parameters
    ----------
    max_iter : the most EM iterations from a start. "auto" allows what a problem of this size can afford.
    tol : "auto" stops when next to nothing is left to gain. With a number, EM stops once an iteration gains less
        than that for each frame. None runs all `max_iter`.
    n_init : "auto" searches among as many starts as the problem can afford. With a number, so many starts are each
        run to the end, and the best is kept.
    inertia : the share of the old parameters that an update keeps.
    frozen : whether training leaves this model's own parameters alone.
    random_state : the seed of initialisation and of sampling.
    verbose : print each iteration.
    check_data : accepted as in pomegranate. Data is always checked, which costs one pass over it.
    """

    # Each setting, and the check that gives its value from its name and what the user set.
    SETTINGS: ClassVar[dict[str, Callable[[str, Any], Any]]] = {
        "max_iter": _or_auto(arguments.count),
        "tol": _or_auto(lambda name, tol: None if tol in (None, -math.inf) else arguments.amount(name, tol)),
        "n_init": _or_auto(arguments.count),
        "random_state": arguments.anything,
        "verbose": arguments.anything,
    }
    # The arguments that are parameters, and what turns each stored value into an argument.
    GIVEN: ClassVar[dict[str, Callable[..., Any]]] = {}

    history: History | None
    columns: Columns | None
    input_names: InputNames | None = None
    _origins: origins.Origins
    _factory: (
        tuple[str, dict[str, Any]] | None
    )  # its name, and those of its arguments that no attribute holds

    def __init__(
        self,
        *,
        max_iter: int | str = "auto",
        tol: float | str | None = "auto",
        n_init: int | str = "auto",
        inertia: float = 0.0,
        frozen: bool = False,
        random_state: Any = None,
        verbose: bool = False,
        check_data: bool = True,
    ) -> None:
        # A float32 buffer would round inertia, and parameters are exact to float64.
        inertia_ = torch.tensor(arguments.amount("inertia", inertia), dtype=torch.float64)
        Distribution.__init__(self, inertia=inertia_, frozen=frozen, check_data=check_data)
        self._set(max_iter=max_iter, tol=tol, n_init=n_init, random_state=random_state, verbose=verbose)
        self.__dict__.update(name=type(self).__name__, history=None, columns=None, _origins={}, _factory=None)
        self._reset_cache()

    # Reading and writing

    def _describe(self, reader: Reader, settings: dict[str, Any]) -> None:
        """Read the parameters, and end with `reader.finish`."""
        raise NotImplementedError

    def _set(self, **settings: Any) -> None:
        self.__dict__.update({name: self.SETTINGS[name](name, value) for name, value in settings.items()})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("inertia", "frozen") and isinstance(
            value, int | float
        ):  # pomegranate holds them as tensors
            kind = torch.bool if name == "frozen" else torch.float64
            value = torch.tensor(arguments.amount(name, float(value)), dtype=kind, device=self.device)
        super().__setattr__(name, value)

    def _read(self) -> Reader:
        """The model as it is now, whether or not it has all its parameters."""
        reader = Reader()
        reader.input_names = reader.get(self, "input_names")
        self._describe(
            reader, {name: check(name, reader.get(self, name)) for name, check in self.SETTINGS.items()}
        )
        return reader

    def _write(self, reader: Reader, parameters: Trainable) -> None:
        self.__dict__.update(
            _origins=origins.write(self._origins, reader, parameters),
            columns=parameters.columns,
            input_names=parameters.input_names,
        )
        self.d = parameters.n_features

    def _completed(self, reader: Reader | None = None) -> Reader:
        """Give the model its defaults, and read it."""
        reader = reader or self._read()
        if (complete := reader.parameters.completed()) is reader.parameters:
            return reader
        self._write(reader, complete)
        return self._read()

    def _show_defaults(self) -> None:
        """Fill in the defaults that a user may want to edit or freeze before training."""

    def _current(self) -> Reader:
        """As `_read` with the defaults, but reusing the last record, and all that it has compiled, while it holds."""
        reader = self.__dict__.get("_cache")
        if reader is None or not reader.is_current():
            self.__dict__.pop("_cache", None)
            if (reader := self._read()).parameters.ready:
                reader = self.__dict__["_cache"] = self._completed(reader)
        return reader

    def _record(self) -> Any:
        """The record of a model that has all its parameters."""
        return self._require(self._current())

    def _require(self, reader: Reader) -> Any:
        if reader is not self.__dict__.get("_cache") and not reader.parameters.ready:
            record = reader.parameters
            needed = [
                (slot.path, value)
                for slot, value in zip(record.slots, record.values, strict=True)
                if not slot.optional
            ]
            lacking = [path for path, value in needed if value is None]
            which = f" for {', '.join(lacking[:4])}" if 0 < len(lacking) < len(needed) else ""
            raise ValueError(f"This {self.name} has no parameters yet{which}. Call fit, or give them all.")
        return reader.parameters

    def _checked(
        self, X: Any, priors: Any = None, inputs: Any = None, reader: Reader | None = None
    ) -> tuple[Any, Batch]:
        """The record, and `X` checked against it. A model in the wrong container is told so first."""
        reader = reader or self._current()
        batch = as_batch(X, reader.parameters.n_features, priors=priors, columns=self.columns or UNNAMED)
        parameters = self._require(reader)
        if parameters.input_choices or inputs is not None or batch.inputs is not None:
            batch = parameters.checked(with_inputs(batch, inputs))
        return parameters, batch

    def _ahead(self, X: Any, steps: int, inputs: Any) -> tuple[Any, Batch, Batch]:
        """The record, `X`, and `X` with `steps` missing frames after each sequence and with the inputs of all."""
        reader = self._current()
        batch = as_batch(X, reader.parameters.n_features, columns=self.columns or UNNAMED)
        parameters = self._require(reader)
        return parameters, batch, parameters.checked(extended(batch, steps, inputs))

    def _to_come(self, n: int, length: int | None, inputs: Any) -> Batch | None:
        """The checked inputs of n sequences to sample, or None for a model that uses none."""
        if not (parameters := self._current().parameters).input_choices and inputs is None:
            return None
        n, length = arguments.count("n", n), arguments.optional(arguments.count)("length", length)
        batch = (
            Batch(np.empty((0, 0)), np.zeros(2, np.int64))
            if inputs is None
            else frames_to_come(inputs, n, length)
        )
        return conformed(batch, parameters.input_choices, parameters.input_names)

    def _source(
        self,
        parameters: Trainable,
        X: Any,
        sample_weight: Any,
        priors: Any,
        inputs: Any,
        learns: bool = False,
    ) -> Source:
        """`X` as a source for this record. Unless it `learns` them, symbols must be known."""
        columns = self.columns if learns else self.columns or UNNAMED
        source = as_source(X, parameters.n_features, sample_weight, priors, columns, inputs)
        if type(source) is InMemory and (batch := parameters.checked(source.batch)) is not source.batch:
            source = copy.copy(source)
            source.batch = batch
        return source

    def _generator(self, random_state: Any = None) -> np.random.Generator:
        return arguments.generator(self.random_state if random_state is None else random_state)

    # Scoring

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64

    @property
    def symbols(self) -> dict[str, tuple[Any, ...]]:
        """The symbols of each text or categorical column that `fit` saw, in the order of their codes."""
        return dict(symbol_columns(self.columns).values())

    @property
    def n_parameters(self) -> int:
        """The number of free parameters: one that is tied counts once, and one that is frozen not at all.

        Nor does a probability that was given as 0. An emission that learns plain numbers, not torch Parameters,
        must say how many in an attribute `n_parameters`.
        """
        self._record()
        return count_free(self._read(), self._origins)

    def log_probability(self, X: Any, priors: Any = None, *, inputs: Any = None) -> torch.Tensor:
        """The log-likelihood of each sequence, (sequences,) in float64. It is differentiable unless `X` is a source."""
        if isinstance(X := sequences_or_source(X, None, priors, self.columns or UNNAMED, inputs), Source):
            return torch.from_numpy(np.concatenate(list(X.map(partial(_checked_score, self._record())))))
        parameters, batch = self._checked(X, priors, inputs, reader := self._current())
        scores = parameters.score(batch)  # this also checks the parameters, and the frames against them
        if inputs is not None and torch.is_grad_enabled() and requires_grad(inputs):
            if parameters.root.has("transition_inputs") or parameters.root.has("observation_inputs"):
                raise ValueError("Only emissions give a gradient by their inputs. Pass inputs.detach().")
            return parameters.tracked(reader.tensors(), X, with_tracked_inputs(batch, inputs))
        if torch.is_grad_enabled() and (reader.wants_gradient() or requires_grad(X)):
            return parameters.tracked(reader.tensors(), X, batch)
        return batch.tensor(scores)

    def probability(self, X: Any, priors: Any = None, *, inputs: Any = None) -> torch.Tensor:
        return self.log_probability(X, priors=priors, **passed_on(inputs)).exp()

    @torch.no_grad()
    def score(self, X: Any, y: Any = None, *, inputs: Any = None) -> float:
        """The log-likelihood of all of `X`, which scikit-learn's searches maximise. `y` is ignored."""
        return float(self.log_probability(X, **passed_on(inputs)).sum())

    def aic(self, X: Any, *, inputs: Any = None) -> float:
        """Akaike's criterion on `X`; lower is better."""
        return 2 * self.n_parameters - 2 * self.score(X, **passed_on(inputs))

    def bic(self, X: Any, *, inputs: Any = None) -> float:
        """The Bayesian information criterion on `X`; lower is better. Each frame is an observation, unless the
        likelihood is conditional on it."""
        source = as_source(X, self.d, None, None, self.columns or UNNAMED, inputs)
        frames = sum(source.map(self._record().n_observations))
        return self.n_parameters * math.log(max(frames, 1)) - 2 * self.score(source)

    def summary(
        self,
        X: Any,
        sample_weight: Any = None,
        priors: Any = None,
        *,
        inputs: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The parameters, with standard errors from the observed information and confidence intervals.

        Parameters
        ----------
        X, sample_weight, priors, inputs : as given to `fit`. A weight counts as that many copies of a sequence.
        level : the intervals' coverage. They are symmetric in the logit of a probability, and in the log of a
            variance or a rate.

        Returns
        -------
        A pandas DataFrame with a row for each entry, such as "edges[0, 1]" or "distributions[0].means[0]", and the
        columns `estimate`, `std_error`, `lower`, `upper` and `note`. Probabilities are not logs. Where there is no
        error, it and the interval are missing, and `note` says why: "frozen", "fixed by the model",
        "on a boundary", "not identified" or "not at a maximum". With inputs, a column `input` names each slope's.
        """
        if not 0 < arguments.amount("level", level) < 1:
            raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level}.")
        self._record()
        parameters = self._read().parameters
        if parameters.root.settings.get("scoring") == "chain":
            raise ValueError(
                'Standard errors need the likelihood, which scoring="chain" is not. Leave that out.'
            )
        own = [each for _, found in own_parameters(parameters, self._origins) for each in found]
        source = self._source(parameters, X, sample_weight, priors, inputs)
        return summary(parameters, own, source, self.history, level)

    def likelihood(
        self, X: Any, sample_weight: Any = None, priors: Any = None, *, inputs: Any = None
    ) -> Likelihood:
        """The log-likelihood of `X` as a function of tensors, for a sampler such as Pyro's or an optimiser.

        Returns
        -------
        A function that takes parameters by name, and gives a scalar with their gradients. Those that are left out
        keep the model's present values. Probabilities are not logs. A name such as `means` or `covs` takes those of
        all the distributions, stacked along the first axis, and axes of length 1 may be left out. Values that
        overflow, an emission's singular covariance and impossible data give -inf.

        Examples
        --------
        >>> likelihood = hmm.likelihood(X)
        >>> pyro.factor("X", likelihood(edges=edges, means=means, covs=variances))
        """
        record = self._record()
        return Likelihood(record, self._source(record, X, sample_weight, priors, inputs))

    # Training

    @cloning.without_labels
    def fit(self, X: Any, sample_weight: Any = None, priors: Any = None, *, inputs: Any = None) -> Self:
        """Train by EM from the present parameters, or from the data where there are none.

        `sample_weight` has one value a sequence. If training fails or is interrupted, the model stays as it was.
        """
        return self._fit(X, sample_weight, priors, inputs)

    def _fit(self, X: Any, sample_weight: Any, priors: Any, inputs: Any) -> Self:
        given = (reader := self._read()).parameters
        source, rng = self._source(given, X, sample_weight, priors, inputs, learns=True), self._generator()
        best = fitting.fit(given, source, rng, self.verbose)
        trained = best.parameters
        _warn(best.notes, depth=5)
        _warn(best.shortfall, depth=5, category=ConvergenceWarning)
        self._write(reader, trained)
        self._reset_cache()
        self.history = best.history
        return self

    def summarize(
        self, X: Any, sample_weight: Any = None, priors: Any = None, *, inputs: Any = None
    ) -> torch.Tensor:
        """Add the E-step's statistics of `X` to those held, and return each sequence's log-likelihood."""
        return self._summarize(X, sample_weight, priors, inputs)

    def _summarize(self, X: Any, sample_weight: Any, priors: Any, inputs: Any, *options: Any) -> torch.Tensor:
        parameters = (reader := self._current()).parameters
        fresh = reader is not self.__dict__.get("_cache")
        columns = self.columns or (None if fresh else UNNAMED)
        batch = with_inputs(as_batch(X, parameters.n_features, sample_weight, priors, columns), inputs)
        if fresh:
            parameters = parameters.started(InMemory(batch), self._generator())
        held = self._held(parameters)
        scores, statistics = parameters.scored(batch, *options)
        statistics = parameters.absorb(held + statistics)
        if fresh:
            self._write(reader, parameters)
            parameters = self._record()
        self.__dict__.update(_summaries=statistics, _summarized_under=parameters.checksum())
        return batch.tensor(scores)

    def from_summaries(self) -> None:
        """Update the parameters from the statistics held, and forget those."""
        if self._summaries.get("frames", 0) > 0:
            reader, known = self._read(), self.__dict__.get("_cache")
            if known is not None and known.is_current() and known.parameters.trains_as(reader.parameters):
                reader = known  # it has its network built
            held = self._held(parameters := self._require(reader))
            trained = parameters.maximize(held)[0]
            _warn(parameters.notes(held))
            self._write(reader, trained)
            self._reset_cache()

    def _held(self, parameters: Trainable) -> Statistics:
        """The statistics of `summarize`, in a form that a failure cannot spoil."""
        held = self._summaries
        if held and self._summarized_under not in (None, parameters.checksum()):
            self._reset_cache()
            raise ValueError(
                "The parameters were edited after summarize, so the statistics held no longer apply and "
                "were dropped. Call summarize again."
            )
        return Statistics(held, modules=modules.copied(held["modules"])) if "modules" in held else held

    def _reset_cache(self) -> None:
        self.__dict__.update(_summaries=Statistics(), _summarized_under=None)

    def adapt(
        self,
        X: Any,
        sample_weight: Any = None,
        *,
        inputs: Any = None,
        relevance: float = RELEVANCE,
        parts: Any = True,
        iterations: int = 1,
    ) -> Self:
        """A copy of this trained model, adapted to `X` by MAP. This one counts as `relevance` frames a Gaussian.

        `parts` limits the change to some of "means", "variances", "weights" and "chain".
        """
        held, relevance = held_parameters("adapt", parts), arguments.amount("relevance", relevance)
        if not relevance:
            raise ValueError("relevance must be above 0. To leave the background behind, fit a copy of it.")
        rule = MaximumAPosteriori(relevance, 0.0 if "means" in held else relevance)
        model, reader, anchor = self._working_copy(held)
        source = self._source(anchor, X, sample_weight, None, inputs)
        parameters = anchor
        for _ in range(arguments.count("iterations", iterations)):
            stop_if_interrupted()
            statistics = total(source.map(partial(parameters.statistics, exact=True)))
            if not statistics["frames"] > 0:
                raise ValueError("Every sequence has the weight 0, so there is nothing to adapt to.")
            parameters = parameters.revise(anchor, [statistics], rule)
        model._write(reader, parameters)
        model.history = None
        return model

    def _revised(self, observed: Sequence[Statistics], rule: Rule, held: frozenset[str]) -> Self:
        """A copy after one step of a rule, from exact statistics. Parameters named in `held` stay."""
        model, reader, parameters = self._working_copy(held)
        model._write(reader, parameters.revise(parameters, observed, rule))
        return model

    def _working_copy(self, held: frozenset[str]) -> tuple[Self, Reader, Any]:
        model = copy.deepcopy(self)  # first, since other threads may be copying this model too
        model._reset_cache()
        parameters = model._require(reader := model._read()).completed()
        return (
            model,
            reader,
            parameters.with_inertia(lambda _, slot: 1.0 if slot.name in held else slot.inertia),
        )

    # Copying

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments that build this model as it is now set, untrained. Edits to its attributes show here."""
        return cloning.arguments_of(self)

    def set_params(self, **params: Any) -> Self:
        """Change arguments. Unless they only steer training, the model becomes unfitted."""
        cloning.change(self, params)
        return self

    def __sklearn_clone__(self) -> Self:
        return cloning.untrained(self)

    def __sklearn_is_fitted__(self) -> bool:
        return bool(self._initialized)

    def __sklearn_tags__(self) -> Any:
        return cloning.tags()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_cache"}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        modules.prepare_copy(self, memo)
        kind: Any = type_before_parametrizations(self)
        twin.__setstate__(copy.deepcopy(kind.__getstate__(self), memo))
        return twin


def passed_on(inputs: Any) -> dict[str, Any]:
    """`inputs` as a keyword, if there are any: a user's subclass or estimator need not take it."""
    return {} if inputs is None else {"inputs": inputs}


def _checked_score(parameters: Trainable, batch: Batch) -> Float64Array:
    return parameters.score(parameters.checked(as_batch(batch, columns=parameters.columns or UNNAMED)))


_quiet: ContextVar[bool] = ContextVar("quiet", default=False)


@contextmanager
def quietly() -> Iterator[None]:
    """No warnings from training on this thread. `warnings.catch_warnings` would act on every thread."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def _warn(notes: list[str], depth: int = 3, category: type[Warning] = UserWarning) -> None:
    if notes and not _quiet.get():
        warnings.warn(" ".join(notes), category, stacklevel=depth)
