"""The linear dynamic model."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from thmm_ext.inference import arguments
from thmm_ext.inference.batch import PerFrame
from thmm_ext.inference.inputs import with_inputs
from thmm_ext.inference.kalman import innovations, passes
from thmm_ext.inference.kalman.passes import Moments
from thmm_ext.inference.kalman.system import (
    AXES,
    COVARIANCES,
    FIRST_STATE,
    NAMES,
    as_parameter,
    check_entries,
    factor,
)
from thmm_ext.inference.layout import FEATURE
from thmm_ext.inference.validation import as_batch
from thmm_ext.models.base import SequenceModel
from thmm_ext.models.forecast import Forecast, normal_quantiles
from thmm_ext.models.ldm import pykalman
from thmm_ext.models.ldm.parameters import LinearParameters
from thmm_ext.models.ldm.stream import KalmanStream
from thmm_ext.parameters import modules
from thmm_ext.parameters.reader import Reader
from thmm_ext.training.sources import InMemory

MAX_STATES = 512


def _size(name: str, n_states: Any) -> int:
    if arguments.count(name, n_states) > MAX_STATES:
        raise ValueError(f"n_states is {n_states}, but may be at most {MAX_STATES}: the cost is its cube.")
    return int(n_states)


def _names(name: str, fixed: Iterable[str]) -> tuple[str, ...]:
    names = [fixed] if isinstance(fixed, str) else fixed
    return tuple(arguments.choice(f"Each name in {name}", one, NAMES) for one in names)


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
    initial : in place of m and P: "stationary", the distribution that F, b and Q keep unchanged; or "diffuse",
        exactly no knowledge of the first state, under which the score is Durbin and Koopman's diffuse one.
    options : those of `SequenceModel`.
    """

    SETTINGS = SequenceModel.SETTINGS | {
        "n_states": _size,
        "covariance_type": arguments.one_of("full", "diag"),
        "fixed": _names,
        "stable": lambda name, value: bool(value),
        "min_variance": arguments.optional(arguments.amount),
        "initial": arguments.optional(arguments.one_of("diffuse", "stationary")),
    }
    GIVEN = dict.fromkeys(NAMES, np.array)
    initial: str | None = None
    variance_floors: Any = None  # the relative ones of Q, R and P, from the data last trained on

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
        initial: str | None = None,
        **options: Any,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in NAMES}
        super().__init__(**options)
        self._set(
            n_states=n_states,
            covariance_type=covariance_type,
            fixed=fixed,
            stable=stable,
            min_variance=min_variance,
            initial=initial,
        )
        for name in NAMES:
            setattr(self, name, given[name])
        for name in COVARIANCES[:2] if covariance_type == "diag" else ():
            value = getattr(self, name)
            if value is not None and name not in self.fixed and (value != value.diag().diag()).any():
                raise ValueError(f'{name} is not diagonal. Use covariance_type="full", or name it in fixed.')

    @classmethod
    def from_pykalman(cls, kf: Any, **options: Any) -> Self:
        """The model of a pykalman `KalmanFilter`. If it sets `em_vars`, the other parameters are fixed."""
        unused: dict[str, Any] = dict.fromkeys(FIRST_STATE if options.get("initial") else ())
        return cls(**pykalman.arguments_of(kf) | unused | options)

    def to_pykalman(self) -> Any:
        """A pykalman `KalmanFilter` with a copy of the parameters, whose `em_vars` are those learned here."""
        parameters = self._require(self._read())
        if parameters.system.diffuse:
            raise ValueError(
                "pykalman has no diffuse start. Set initial to None, and give initial_state_mean and "
                "initial_state_covariance."
            )
        return pykalman.kalman_filter(parameters.system.parameters, parameters.fixed, self.random_state)

    def filter(self, X: Any, covariances: bool = True) -> Moments:
        """The means (T, n_states) and covariances of the state, given the frames up to each.

        With `covariances=False` those are None, and take no memory. A state that the frames so far leave
        diffuse has an infinite variance, and an arbitrary mean.
        """
        return self._estimate(X, False, covariances)

    def smooth(self, X: Any, covariances: bool = True) -> Moments:
        """As `filter`, but given the whole of each sequence."""
        return self._estimate(X, True, covariances)

    def forecast(self, X: Any, steps: int = 1) -> Forecast:
        """The `steps` frames that follow each sequence.

        Returns
        -------
        A `Forecast`, with `means` (sequences, steps, d), `covariances` and `quantiles(levels)`.
        """
        parameters, batch = self._checked(X)
        means, covariances = passes.forecast(parameters.system, batch, arguments.count("steps", steps))
        deviations = np.sqrt(np.einsum("...ii->...i", covariances))
        return Forecast.after(batch, means, covariances, partial(normal_quantiles, means.copy(), deviations))

    def residuals(self, X: Any, random_state: Any = None) -> PerFrame:
        """The standardised innovations, which under the model are independent and standard normal.

        Each is a value's error over its deviation, given the earlier frames and the earlier features of its own.

        Parameters
        ----------
        X : the sequences.
        random_state : accepted as by the other models. Nothing here is random.

        Returns
        -------
        The shape of `X`, in float64, with NaN where a value is missing or goes to determine a diffuse state.
        """
        parameters, batch = self._checked(X)
        return batch.unpack(innovations.standardized(parameters.system, batch), FEATURE)

    def stream(self) -> KalmanStream:
        """A filter for one sequence whose frames arrive in pieces."""
        return KalmanStream(self._record().system, self.columns)

    def sample(self, n: int, length: int, random_state: Any = None) -> torch.Tensor:
        """`n` sequences of `length` frames, as an (n, length, d) tensor. A diffuse first state is taken as 0."""
        n, length = arguments.count("n", n), arguments.count("length", length)
        frames = passes.sample(self._record().system, n, length, self._generator(random_state))
        return torch.from_numpy(frames).to(self.device)

    def sample_paths(self, X: Any, n: int = 1, random_state: Any = None) -> PerFrame:
        """For each sequence, `n` draws of its states from their posterior, as (n, T, n_states)."""
        (parameters, batch), n = self._checked(X), arguments.count("n", n)
        return batch.unpack_draws(
            passes.sample_paths(parameters.system, batch, n, self._generator(random_state))
        )

    def summarize(
        self, X: Any, sample_weight: Any = None, priors: Any = None, *, inputs: Any = None
    ) -> torch.Tensor:
        batch = with_inputs(as_batch(X, self.d, sample_weight, priors, self.columns), inputs)
        scores = super().summarize(batch)
        if self.variance_floors is None and batch.weighted_frames > 0:
            self._write(reader := self._read(), reader.parameters.floored(InMemory(batch)))
        return scores

    @property
    def n_parameters(self) -> int:
        """The number of learned parameters, less the directions that no data shows, such as the state's basis."""
        self._record()
        return self._read().parameters.n_identified

    @property
    def d(self) -> int | None:
        """The number of features."""
        given = (self._parameters.get(name) for name in NAMES if AXES[name][0] == "d")
        return next((len(tensor) for tensor in given if tensor is not None), None)

    @d.setter
    def d(self, value: int | None) -> None:
        """It follows from the parameters."""

    @property
    def _initialized(self) -> bool:
        needed = (name for name in NAMES if self.initial is None or name not in FIRST_STATE)
        return all(self._parameters.get(name) is not None for name in needed)

    @_initialized.setter
    def _initialized(self, value: bool) -> None:
        """It follows from the parameters."""

    def extra_repr(self) -> str:
        shown = ("n_states", "d", "covariance_type", "fixed", "stable", "initial")
        parts = [f"{name}={value!r}" for name in shown if (value := getattr(self, name))]
        return ", ".join(parts if self._initialized else [*parts, "not fitted"])

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in NAMES:
            return super().__setattr__(name, value)
        if value is not None:
            if self.initial is not None and name in FIRST_STATE:
                raise ValueError(
                    f"initial={self.initial!r} takes the place of {name}. Give only one of them."
                )
            array = as_parameter(name, value)
            d = self.d or (len(array) if AXES[name][0] == "d" else None)
            check_entries(name, array, self.n_states, d)
            if name in COVARIANCES:
                factor(name, array)
            value, flags = modules.as_parameter(array, self.device), value
            if getattr(flags, "frozen", False):
                value.frozen = True
        self._parameters[name] = value

    def _describe(self, reader: Reader, settings: dict[str, Any]) -> None:
        LinearParameters.read(self, reader, settings)

    def _estimate(self, X: Any, smooth: bool, with_covariances: bool) -> Moments:
        parameters, batch = self._checked(X)
        _, means, covariances = passes.estimate(parameters.system, batch, smooth, with_covariances)
        return Moments(
            batch.unpack(means), None if covariances is None else batch.unpack(covariances, "state", "state")
        )
