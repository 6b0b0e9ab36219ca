"""The linear dynamic model."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch

from thmm_ext.emissions.stock import is_optimized
from thmm_ext.inference import arguments, autograd, kalman
from thmm_ext.inference.batch import Batch, Float64Array, PerFrame
from thmm_ext.inference.kalman_system import (
    AXES,
    COVARIANCES,
    NAMES,
    Parameters,
    System,
    as_parameter,
    check_entries,
    factor,
)
from thmm_ext.inference.statistics import Statistics
from thmm_ext.inference.validation import as_batch
from thmm_ext.models import ldm_pykalman
from thmm_ext.models.base import SequenceModel
from thmm_ext.models.ldm_stream import KalmanStream, Moments
from thmm_ext.models.recipe import remembered
from thmm_ext.training import ldm_start, ldm_update
from thmm_ext.training.sources import InMemory, Source

MAX_STATES = 512


class LinearDynamicModel(SequenceModel):
    """z_1 ~ N(m, P), z_t = F z_t-1 + b + N(0, Q), x_t = H z_t + d + N(0, R).

    The parameters have pykalman's names, as arguments and as attributes that can be read and edited.
    `fit` takes those that are not given from the data, and then learns all that are not `fixed`.

    Parameters
    ----------
    n_states : the dimension of z.
    transition_matrices, transition_offsets, transition_covariance : F, b and Q, which may be singular.
    observation_matrices, observation_offsets, observation_covariance : H, d and R, which may not.
    initial_state_mean, initial_state_covariance : m and P, which may be singular.
    covariance_type : "full", or "diag" to learn diagonal Q and R.
    fixed : the names of the parameters that training leaves as they start.
    stable : keep the eigenvalues of F inside the unit circle.
    min_variance : the least variance of Q, R and P in any direction, in place of floors relative to the
        data. 0 turns floors off.
    options : those of `SequenceModel`.
    """

    @remembered
    def __init__(
        self,
        n_states: int,
        transition_matrices: Any = None,
        observation_matrices: Any = None,
        transition_covariance: Any = None,
        observation_covariance: Any = None,
        transition_offsets: Any = None,
        observation_offsets: Any = None,
        initial_state_mean: Any = None,
        initial_state_covariance: Any = None,
        covariance_type: str = "full",
        fixed: Iterable[str] = (),
        stable: bool = False,
        min_variance: float | None = None,
        **options: Any,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in NAMES}
        super().__init__(**options)
        self.n_states = arguments.count("n_states", n_states)
        if self.n_states > MAX_STATES:
            raise ValueError(
                f"n_states is {n_states}, but may be at most {MAX_STATES}: the cost is its cube."
            )
        self.covariance_type = arguments.choice("covariance_type", covariance_type, ("full", "diag"))
        self.fixed = _names(fixed)
        self.stable = bool(stable)
        self.min_variance = None if min_variance is None else arguments.amount("min_variance", min_variance)
        self._floors: dict[str, Float64Array] = {}  # the relative ones, from the data last trained on
        self._summarized_under: int | None = None
        for name in NAMES:
            setattr(self, name, given[name])
        for name in COVARIANCES[:2] if covariance_type == "diag" else ():
            value = self._values().get(name)
            if value is not None and name not in self.fixed and (value != np.diag(value.diagonal())).any():
                raise ValueError(f'{name} is not diagonal. Use covariance_type="full", or name it in fixed.')

    @classmethod
    def from_pykalman(cls, kf: Any, **options: Any) -> Self:
        """The model of a pykalman `KalmanFilter`. If it sets `em_vars`, the other parameters are fixed."""
        return cls(**ldm_pykalman.arguments_of(kf) | options)

    def to_pykalman(self) -> Any:
        """A pykalman `KalmanFilter` with a copy of the parameters, whose `em_vars` are those learned here."""
        fixed = NAMES if self.frozen else _names(self.fixed)
        return ldm_pykalman.kalman_filter(self._system().parameters, fixed, self.random_state)

    def filter(self, X: Any, covariances: bool = True) -> Moments:
        """The means (T, n_states) and covariances of the state, given the frames up to each.

        With `covariances=False` those are None, and take no memory.
        """
        return self._estimate(X, False, covariances)

    def smooth(self, X: Any, covariances: bool = True) -> Moments:
        """As `filter`, but given the whole of each sequence."""
        return self._estimate(X, True, covariances)

    def forecast(self, X: Any, steps: int = 1) -> Moments:
        """The means (sequences, steps, d) and covariances of the frames that follow each sequence."""
        batch = self._batch(X)
        return Moments(
            *map(batch.tensor, kalman.forecast(self._system(), batch, arguments.count("steps", steps)))
        )

    def stream(self) -> KalmanStream:
        """A filter for one sequence whose frames arrive in pieces."""
        return KalmanStream(self._system(), self.columns)

    def sample(self, n: int, length: int, random_state: Any = None) -> torch.Tensor:
        """`n` sequences of `length` frames, as an (n, length, d) tensor."""
        n, length = arguments.count("n", n), arguments.count("length", length)
        frames = kalman.sample(self._system(), n, length, self._generator(random_state))
        return torch.from_numpy(frames).to(self.device)

    def sample_paths(self, X: Any, n: int = 1, random_state: Any = None) -> PerFrame:
        """For each sequence, `n` draws of its states from their posterior, as (n, T, n_states)."""
        batch, n = self._batch(X), arguments.count("n", n)
        paths = batch.unpack(kalman.sample_paths(self._system(), batch, n, self._generator(random_state)))
        return [path.transpose(0, 1) for path in paths] if isinstance(paths, list) else paths.transpose(1, 2)

    def summarize(self, X: Any, sample_weight: Any = None, priors: Any = None) -> torch.Tensor:
        _no_priors(priors)
        batch = as_batch(X, self.d, sample_weight, columns=self.columns)
        self._check_summaries()
        scores = super().summarize(batch)
        self.__dict__["_summarized_under"] = self._system().checksum()
        if not self._floors and batch.weighted_frames > 0:
            self._set_floors(InMemory(batch))
        return scores

    def from_summaries(self) -> None:
        self._check_summaries()
        super().from_summaries()

    def fit(self, X: Any, sample_weight: Any = None, priors: Any = None) -> Self:
        _no_priors(priors)
        return super().fit(X, sample_weight)

    def log_probability(self, X: Any, priors: Any = None) -> torch.Tensor:
        _no_priors(priors)
        return super().log_probability(X)

    @property
    def n_parameters(self) -> int:
        """The entries that training may change, with no discount for the state's arbitrary coordinates."""
        self._require_parameters()
        total = 0
        for name, value in self._values().items():
            if name in COVARIANCES:
                diagonal = self.covariance_type == "diag" and name != "initial_state_covariance"
                size = len(value) if diagonal else len(value) * (len(value) + 1) // 2
            else:
                size = value.size
            total += 0 if name in self.fixed else size
        return total

    def extra_repr(self) -> str:
        shown = ("n_states", "d", "covariance_type", "fixed", "stable")
        parts = [f"{name}={value!r}" for name in shown if (value := getattr(self, name))]
        return ", ".join(parts if self._ready() else [*parts, "not fitted"])

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in NAMES:
            return super().__setattr__(name, value)
        if value is not None:
            array = as_parameter(name, value)
            d = self.d or (len(array) if AXES[name][0] == "d" else None)
            check_entries(name, array, self.n_states, d)
            if name in COVARIANCES:
                factor(name, array)
            self.d = d
            value = torch.nn.Parameter(torch.from_numpy(array).to(self.device), requires_grad=False)
        self._parameters[name] = value
        self._initialized = all(self._parameters.get(name) is not None for name in NAMES)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_cache_system"}

    def _values(self) -> dict[str, Float64Array]:
        """Views of the parameters that have values."""
        tensors = self._parameters
        return {name: t.double().numpy(force=True) for name in NAMES if (t := tensors[name]) is not None}

    def _system(self) -> System:
        """The parameters as they are now, however they were edited."""
        self._require_parameters()
        values = self._values().values()
        key = [(value.shape, value.tobytes()) for value in values]
        cached = self.__dict__.get("_cache_system")
        if cached is None or cached[0] != key:
            assert self.d is not None
            cached = key, System(Parameters(*(value.copy() for value in values)), self.n_states, self.d)
            self.__dict__["_cache_system"] = cached
        return cached[1]

    def _assign(self, parameters: Parameters) -> None:
        """Change the parameters in place, unless the new ones are invalid."""
        assert self.d is not None
        try:
            system = System(parameters, self.n_states, self.d)
        except ValueError as error:
            raise ValueError(
                f"Training broke down: {error} The data may be too little or too regular for this model: "
                "use fewer states, or a larger min_variance."
            ) from None
        for name, value in zip(NAMES, parameters, strict=True):
            getattr(self, name).data.copy_(torch.from_numpy(value))
        self.__dict__["_cache_system"] = [(value.shape, value.tobytes()) for value in parameters], system

    def _check_summaries(self) -> None:
        """The statistics are of residuals, which mean nothing under other parameters."""
        if self._summaries and self._summarized_under not in (None, self._system().checksum()):
            self._reset_cache()
            raise ValueError(
                "The parameters were edited after summarize, so the statistics held no longer apply and "
                "were dropped. Call summarize again."
            )

    def _reset_cache(self) -> None:
        super()._reset_cache()
        self.__dict__["_summarized_under"] = None

    def _generator(self, random_state: Any) -> np.random.Generator:
        return arguments.generator(self.random_state if random_state is None else random_state)

    def _estimate(self, X: Any, smooth: bool, with_covariances: bool) -> Moments:
        batch = self._batch(X)
        _, means, covariances = kalman.estimate(self._system(), batch, smooth, with_covariances)
        return Moments(batch.unpack(means), None if covariances is None else batch.unpack(covariances))

    def _rules(self) -> ldm_update.Rules:
        floors = self._floors
        if self.min_variance is not None:
            sizes = {name: len(getattr(self, name)) for name in COVARIANCES if self.min_variance}
            floors = {name: np.full(size, self.min_variance) for name, size in sizes.items()}
        diagonal, absolute = self.covariance_type == "diag", self.min_variance is not None
        return ldm_update.Rules(
            _names(self.fixed), diagonal, self.stable, float(self.inertia), floors, absolute
        )

    def _set_floors(self, source: Source) -> None:
        source.on_sample(self, self._take_floors, ldm_start.FLOOR_FRAMES)

    def _take_floors(self, sample: Batch) -> None:
        sample = as_batch(sample, self.d)
        self._floors = ldm_start.relative_floors(self._system().parameters, ldm_start.describe(sample))

    def _start(self, sample: Batch, rng: np.random.Generator) -> None:
        given = self._values()
        parameters = ldm_start.initial_parameters(sample, self.n_states, given, rng)
        rules = ldm_update.Rules(tuple(given), self.covariance_type == "diag", self.stable, 0, {}, False)
        for name, value in ldm_update.constrain(parameters, rules)._asdict().items():
            if name not in given:
                setattr(self, name, value)

    def _prepare(self, source: Source, rng: np.random.Generator) -> None:
        super()._prepare(source, rng)
        self._set_floors(source)
        if not self.frozen:
            self._assign(ldm_update.constrain(self._system().parameters, self._rules()))

    def _score(self, batch: Batch) -> Float64Array:
        _no_priors(batch.priors)
        return kalman.score(self._system(), batch)

    def _wants_gradient(self) -> bool:
        return is_optimized(self)

    def _tracked_scores(self, X: Any, batch: Batch) -> torch.Tensor:
        parameters = [getattr(self, name) for name in NAMES]
        return autograd.kalman_scores(self._system(), batch, autograd.tracked_frames(X, batch), parameters)

    def _expect(self, batch: Batch) -> tuple[Float64Array, Statistics]:
        _no_priors(batch.priors)
        return kalman.expect(self._system(), batch)

    def _maximize(self, statistics: Statistics, notes: set[str]) -> float:
        if not self.frozen:
            self._assign(ldm_update.update(self._system().parameters, statistics, self._rules()))
        return 0.0


def _names(fixed: Iterable[str]) -> tuple[str, ...]:
    names = [fixed] if isinstance(fixed, str) else fixed
    return tuple(arguments.choice("Each name in fixed", name, NAMES) for name in names)


def _no_priors(priors: Any) -> None:
    if priors is not None:
        raise ValueError("priors weigh discrete states, and a LinearDynamicModel has none. Leave them out.")
