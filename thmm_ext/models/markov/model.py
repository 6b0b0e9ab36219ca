"""The methods that TemporalGMM and TemporalHMM share."""

from typing import Any, Self

import numpy as np
import torch
from pomegranate.gmm import GeneralMixtureModel
from pomegranate.hmm import DenseHMM, SparseHMM
from pomegranate.markov_chain import MarkovChain

from thmm_ext.emissions import stock
from thmm_ext.emissions.families.regression.emission import Regression
from thmm_ext.emissions.frames import Frames
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import FLOAT64, Batch, PerFrame
from thmm_ext.inference.columns import input_choice
from thmm_ext.inference.hmm import recursions
from thmm_ext.inference.layout import FEATURE
from thmm_ext.inference.validation import as_array
from thmm_ext.models.base import SequenceModel
from thmm_ext.models.forecast import Forecast
from thmm_ext.models.markov import checking, estimators, long_run, sampling
from thmm_ext.models.markov.covariates import slots as logits
from thmm_ext.models.markov.forecasting import forecast
from thmm_ext.models.markov.network import Network
from thmm_ext.models.markov.stationary import tracked_stationary
from thmm_ext.models.markov.streaming import Stream
from thmm_ext.parameters.modules import as_parameter, members, walk
from thmm_ext.parameters.probabilities import log
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Scope


def _floors(name: str, value: Any) -> Any:
    for floor in np.ravel(value).tolist():
        arguments.amount(name, floor)
    return value if np.ndim(value) == 0 else np.asarray(value, np.float64)


class MarkovModel(SequenceModel):
    """A hidden Markov chain over emissions.

    Parameters
    ----------
    smoothing : pseudo-counts for each entry of a chain of components or symbols, shared out by their overall
        frequencies. None is 1, or the value of the model that holds this one.
    min_variance : an absolute floor on variances, one number or one a feature, in place of the relative one.
    estimator : "baum-welch", "viterbi", "fuzzy-c-means" or "fuzzy-entropy".
    fuzziness : m > 1 for fuzzy c-means, n > 0 for fuzzy entropy; 1.2 by default.
    init : accepted as in pomegranate. Training chooses its own start.
    transition_inputs : the columns of `inputs`, by name or number or True for all, on which the transitions depend.
        Each row of the matrix is then a multinomial logit of the inputs at the frame that it leads into.
    transition_slopes : (N, N, columns): the slopes of each move's log odds against staying; by default 0. The
        attribute `transition_intercepts`, (N, N), gives those log odds where all inputs are 0.
    input_means : (columns,): the inputs at which the matrix is `edges`. They are 0 until `fit` sets the data's means.
    """

    SETTINGS = SequenceModel.SETTINGS | {
        "smoothing": arguments.optional(arguments.amount),
        "min_variance": arguments.optional(_floors),
        "estimator": arguments.one_of(*estimators.ESTIMATORS),
        "fuzziness": arguments.optional(arguments.amount),
        "init": arguments.anything,
        "transition_inputs": input_choice,
    }
    GIVEN = dict.fromkeys([logits.SLOPES, logits.MEANS], np.array)
    transition_inputs: Any = None
    PART = "state"  # what one of `distributions` is called
    distributions: Any
    _stationary = False  # whether `starts` follows from `edges`, and so is no parameter
    typical_variance: Any = None  # set by a classifier, so that a class with scant data is not too sharp

    def __init__(
        self,
        *,
        smoothing: float | None = None,
        min_variance: Any = None,
        estimator: str = "baum-welch",
        fuzziness: float | None = None,
        init: str = "random",
        transition_inputs: Any = None,
        transition_slopes: Any = None,
        input_means: Any = None,
        **options: Any,
    ) -> None:
        SequenceModel.__init__(self, **options)
        self._set(
            smoothing=smoothing,
            min_variance=min_variance,
            estimator=estimator,
            fuzziness=fuzziness,
            init=init,
            transition_inputs=transition_inputs,
        )
        self._parameters.update(dict.fromkeys(logits.NAMES))
        for name, given in ((logits.SLOPES, transition_slopes), (logits.MEANS, input_means)):
            if given is not None:
                if not self.transition_inputs:
                    raise ValueError(f"{name} needs transition_inputs, to say which columns it is for.")
                self._parameters[name] = as_parameter(as_array(given).astype(np.float64))
        self._check_fuzziness()
        self.d = None

    def _check_fuzziness(self) -> None:
        if self.fuzziness is not None and self.fuzziness <= (self.estimator == "fuzzy-c-means"):
            raise ValueError(
                f"fuzziness must be above 1 for fuzzy c-means and above 0 otherwise, not {self.fuzziness}."
            )

    def _check_transition_inputs(self) -> None:
        if self.transition_inputs:
            self._read()  # which raises an error for what they cannot go with

    # A stationary start

    def _take_starts(self, starts: Any) -> Any:
        """Note whether `starts` is "stationary", and return what is left of it to store."""
        if named := isinstance(starts, str):
            arguments.choice("starts, unless it holds probabilities,", starts, ("stationary",))
            self._allow_stationary()
        self.__dict__["_stationary"] = named
        return None if named else starts

    def _allow_stationary(self) -> None:
        """Raise an error if this model cannot have a stationary start."""

    def _stationary_starts(self) -> torch.Tensor:
        return tracked_stationary(self.edges)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if found is None and name == "starts" and self._stationary and self.edges is not None:
            return self._stationary_starts()
        if found is None and name == logits.INTERCEPTS and self.transition_inputs:
            record = self._current().parameters
            return (
                torch.from_numpy(logits.intercepts(record, record.root)).to(self.device)
                if record.ready
                else None
            )
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "starts" and (value is None or isinstance(value, str)):
            value = self._take_starts(value)
        if name == logits.INTERCEPTS and value is not None:
            raise ValueError(
                f"{name} follows from edges, {logits.SLOPES} and {logits.MEANS}. Set those instead."
            )
        super().__setattr__(name, value)

    def _is_stationary(self, reader: Reader) -> bool:
        """Probabilities that are assigned to `starts` take the place of the stationary ones."""
        return reader.get(self, "_stationary") and reader.get(self, "starts") is None

    # Structure

    def _scope(self, reader: Reader, outer: Scope) -> Scope:
        """The settings that this model's distributions inherit: its own, or else those of what holds it."""
        own: dict[str, Any] = {}
        if (smoothing := reader.get(self, "smoothing")) is not None:
            own["smoothing"] = arguments.amount("smoothing", smoothing)
        for name in ("min_variance", "typical_variance"):
            if (value := reader.get(self, name)) is not None:
                if np.shape(value) not in ((), (self.d,)) and self.d is not None:
                    raise ValueError(
                        f"{name} has shape {np.shape(value)}, but the data has {self.d} features."
                    )
                own[name] = tuple(np.ravel(_floors(name, value)).tolist())
        return outer._replace(**own)

    def _read(self) -> Reader:
        self._check_fuzziness()
        self._check_parts(self.distributions or ())
        return super()._read()

    def _set_distributions(self, distributions: Any) -> None:
        if not isinstance(distributions, list | tuple | torch.nn.ModuleList) or not len(distributions):
            raise ValueError("distributions must be a list of at least one distribution.")
        for k, part in enumerate(own := members(distributions)):
            if not isinstance(part, torch.nn.Module):
                raise ValueError(f"{self.PART} {k} is a {type(part).__name__}, not a distribution or module.")
        self._check_parts(distributions)
        self.distributions = distributions if own[0] is distributions else torch.nn.ModuleList(own)
        stock.promote(self)

    def _check_parts(self, distributions: Any) -> None:
        first = None
        for k, part in enumerate(members(distributions)):
            first = first or getattr(part, "d", None)
            if (d := getattr(part, "d", None)) not in (None, first):
                raise ValueError(f"{self.PART} {k} has {d} features, but an earlier one has {first}.")
            for inner in walk(part):
                if reason := stock.why_unusable(inner):
                    raise ValueError(f"{self.PART} {k} holds a {type(inner).__name__}, which {reason}.")
                if is_sequence_model(inner) and not (inner is part and self._may_hold(inner)):
                    raise ValueError(
                        f"{self.PART} {k} holds a {type(inner).__name__}, which models whole sequences, not one "
                        "frame. To mix such models, wrap each in AsRows inside a stock GeneralMixtureModel."
                    )

    def _may_hold(self, model: Any) -> bool:
        """Whether this sequence model can be one of `distributions`."""
        return False

    @property
    def d(self) -> int | None:
        """The number of features."""
        sizes = (
            getattr(part, "d", None) or getattr(vars(part).get("_modules", {}).get("initial"), "d", None)
            for part in members(self._modules.get("distributions") or ())
        )
        return next(filter(None, sizes), vars(self)["d"])

    @d.setter
    def d(self, value: int | None) -> None:
        self.__dict__["d"] = value

    @property
    def _initialized(self) -> bool:
        parts = self._modules.get("distributions")
        return parts is not None and all(map(stock.is_initialized, members(parts)))

    @_initialized.setter
    def _initialized(self, value: bool) -> None:
        """It follows from the distributions."""

    @staticmethod
    def _listed(parts: Any, word: str) -> str:
        if parts is None:
            return f"no {word}s"
        kinds = {_kind(part): None for part in members(parts)}
        return f"{len(parts)} {word}{'s' * (len(parts) != 1)}: {' / '.join(list(kinds)[:4])}"

    def _status(self) -> str:
        if not self._initialized:
            return "not fitted"
        trained = "" if self.history is None else f", {len(self.history.objective)} iterations"
        return f"{self.d} feature{'s' * (self.d != 1)}{trained}"

    def freeze(self) -> Self:
        """Keep the chain and every emission as they are."""
        stock.set_frozen(self, True)
        return self

    def unfreeze(self) -> Self:
        stock.set_frozen(self, False)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._current()  # which fills in a chain that was not given
        for part in walk(self):
            for tensor in part.parameters():
                tensor.requires_grad_(requires_grad and tensor.is_floating_point())
        return self

    # Inference

    def _decoding(self, X: Any, priors: Any, inputs: Any, components: bool = False) -> tuple[Network, Batch]:
        parameters, batch = self._checked(X, priors, inputs)
        return parameters.decoding(batch.priors is not None, components), batch

    def best_path_log_probability(self, X: Any, priors: Any = None, *, inputs: Any = None) -> torch.Tensor:
        """The log-likelihood of each sequence along its best path alone."""
        network, batch = self._decoding(X, priors, inputs)
        densities = estimators.path_densities(network, batch)
        return batch.tensor(recursions.score(network.chain, densities, batch.offsets, best=True))

    def predict_proba(
        self, X: Any, priors: Any = None, *, inputs: Any = None, components: bool = False
    ) -> PerFrame:
        """Each frame's posterior over the states, (T, N), or with `components` over their components too,
        (T, N, K), where a state with fewer than K has zeros."""
        network, batch = self._decoding(X, priors, inputs, components)
        if not components:
            return batch.unpack(_posterior(network, batch, network.by_state))
        if not network.has_components:
            return batch.unpack(
                _posterior(network, batch, network.by_state)[:, :, None], "state", "component"
            )
        occupancy = _posterior(network, batch, np.asarray)
        places = np.arange(len(network.states)) - network.firsts[network.states]
        joint = np.zeros((len(occupancy), len(network.firsts), places.max() + 1), occupancy.dtype)
        joint[:, network.states, places] = occupancy
        return batch.unpack(joint, "state", "component")

    def predict_log_proba(self, X: Any, priors: Any = None, *, inputs: Any = None) -> PerFrame:
        """The logs of `predict_proba`, in float64."""
        network, batch = self._decoding(X, priors, inputs)
        return batch.unpack(_posterior(network, batch, lambda rows: log(network.by_state(rows)), FLOAT64))

    def predict(self, X: Any, priors: Any = None, *, inputs: Any = None) -> PerFrame:
        """Each frame's most probable state. These need not form a possible path: see `viterbi`."""
        network, batch = self._decoding(X, priors, inputs)
        return batch.unpack(_posterior(network, batch, lambda rows: network.by_state(rows).argmax(axis=1)))

    def filter(self, X: Any, priors: Any = None, *, inputs: Any = None) -> PerFrame:
        """Each frame's state probabilities given the frames up to it. Later frames and `ends` have no part in them.

        Parameters
        ----------
        X, inputs : the sequences, and their covariates.
        priors : in the form of `X`, each frame's prior over the states.

        Returns
        -------
        (T, N) for each sequence, in float64.
        """
        network, batch = self._decoding(X, priors, inputs)
        return batch.unpack(checking.filtered(network, batch))

    def residuals(self, X: Any, random_state: Any = None, *, inputs: Any = None) -> PerFrame:
        """One-step forecast pseudo-residuals, which under the model are independent and standard normal.

        Each is the normal quantile of a value's place in its distribution, given the earlier frames and the
        earlier features of its own frame.

        Parameters
        ----------
        X, inputs : the sequences, and their covariates.
        random_state : the seed that places a discrete value within its step; by default the model's.

        Returns
        -------
        The shape of `X`, in float64, with NaN where a value is missing.
        """
        network, batch = self._decoding(X, None, inputs)
        return batch.unpack(checking.residuals(network, batch, self._generator(random_state)), FEATURE)

    def transition_probabilities(self, inputs: Any) -> torch.Tensor:
        """The transition matrix at each row of some inputs, for a model with `transition_inputs`.

        Parameters
        ----------
        inputs : a (T, columns) array or a table, or T values of a single column.

        Returns
        -------
        (T, N, N) probabilities. Entry [t, i, j] is that of the move from i into j at a frame with `inputs[t]`.
        """
        return torch.from_numpy(np.exp(logits.matrices(self._record(), inputs))).to(self.device)

    def stationary_distribution(self, inputs: Any = None) -> torch.Tensor:
        """Each state's share of the frames in the long run, (N,).

        A chain that has `ends`, or whose shares depend on where it starts, has none, and raises a ValueError.
        One with `transition_inputs` needs T rows of `inputs`, and gives (T, N): the shares if each row held for ever.
        """
        if getattr(self, "ends", None) is not None:
            raise ValueError(
                "This chain has ends, so it finishes and has no stationary distribution. For the states' shares of "
                "some sequences, average predict_proba."
            )
        return torch.from_numpy(long_run.shares(self._steady_chain(inputs))).to(self.device)

    def expected_durations(self, inputs: Any = None) -> torch.Tensor:
        """The mean number of frames in one stay in each state, (N,); inf for a state that is never left.

        A model with `transition_inputs` needs T rows of `inputs`, and gives (T, N): the means if each row held.
        """
        return torch.from_numpy(long_run.expected_durations(self._steady_chain(inputs))).to(self.device)

    def _steady_chain(self, inputs: Any) -> Any:
        """The chain of states or, if that depends on the inputs, its log matrix at each of their rows."""
        chain = (parameters := self._record()).network("given").chain
        return logits.matrices(parameters, inputs) if chain.varies or inputs is not None else chain

    def viterbi(
        self, X: Any, priors: Any = None, *, inputs: Any = None, components: bool = False
    ) -> PerFrame:
        """The states on the best joint path over states and components with memory, (T,). With `components`,
        the best path over all components, as (T, 2) pairs of a state and its component."""
        network, batch = self._decoding(X, priors, inputs, components)
        path = _named(network, estimators.best_paths(network, batch).substates, components)
        return batch.unpack(path, (None, ["state", "component"]))

    def sample_paths(
        self, X: Any, n: int = 1, random_state: Any = None, priors: Any = None, *, inputs: Any = None
    ) -> PerFrame:
        """State paths drawn from each sequence's posterior: (n, T) for each sequence."""
        network, batch = self._decoding(X, priors, inputs)
        densities = network.densities(batch, FLOAT64)
        draws, rng = arguments.count("n", n), self._generator(random_state)
        scores, substates = recursions.sample_paths(network.chain, densities, batch.offsets, draws, rng)
        network.require_possible(scores, batch)
        return batch.unpack_draws(np.ascontiguousarray(network.states[substates].T))

    def forecast(
        self, X: Any, steps: int = 1, *, inputs: Any = None, draws: int = 10_000, random_state: Any = None
    ) -> Forecast:
        """The frames that follow each sequence, given that it lasts that long.

        Parameters
        ----------
        X : the sequences so far.
        steps : how many frames to look ahead.
        inputs : in the form of `X`, but longer: the inputs of its frames, and then those of the `steps` to come.
        draws, random_state : the simulations behind any moments or quantiles that have no closed form.

        Returns
        -------
        A `Forecast`, with `means` (sequences, steps, d), `covariances`, `states` and `quantiles(levels)`.
        """
        steps, draws = arguments.count("steps", steps), arguments.count("draws", draws, 2)
        return forecast(*self._ahead(X, steps, inputs), steps, draws, self._generator(random_state))

    def stream(self) -> Stream:
        """An object that scores and filters one sequence as its frames arrive."""
        return Stream(self._record())

    def sample(
        self, n: int, length: int | None = None, random_state: Any = None, *, inputs: Any = None
    ) -> Any:
        """n sequences of exactly `length` frames, (n, length, d).

        `inputs` holds those of each sequence, or one array or table for all. It gives the lengths, and where
        these differ the result is a list.
        """
        return self._sample(n, length, self._generator(random_state), inputs)[0]

    def _sample(
        self, n: int, length: int | None, rng: np.random.Generator, inputs: Any = None
    ) -> tuple[Any, Any]:
        """The frames, and their states."""
        if (coming := self._to_come(n, length, inputs)) is None:
            return self._draw(n, length, None, rng)
        if (coming.lengths == coming.lengths[0]).all():
            return self._draw(n, int(coming.lengths[0]), coming, rng)
        each = [
            self._draw(1, int(own), coming.take(np.array([i])), rng) for i, own in enumerate(coming.lengths)
        ]
        return [frames[0] for frames, _ in each], [states[0] for _, states in each]

    def _draw(
        self, n: int, length: Any, coming: Batch | None, rng: np.random.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        network = (parameters := self._record()).decoding()
        substates = sampling.draw_substates(
            network, arguments.count("n", n), arguments.count("length", length), coming, rng
        )
        frames = sampling.draw_frames(
            network,
            substates,
            np.full((n, parameters.order, self.d or 1), np.nan),
            Frames.of(coming) if coming else None,
            rng,
        )
        if parameters.root.has("symbols") and np.array_equal(frames, frames.round()):
            frames = frames.astype(np.int64)
        states = network.states[substates]
        return torch.from_numpy(frames).to(self.device), torch.from_numpy(states).to(self.device)


def is_sequence_model(module: Any) -> bool:
    """Whether this has no density of a single frame. A TemporalGMM that is not temporal has one."""
    if isinstance(module, GeneralMixtureModel):
        return isinstance(module, SequenceModel) and module.temporal
    return isinstance(module, SequenceModel | DenseHMM | SparseHMM | MarkovChain)


def _posterior(network: Network, batch: Batch, keep: Any, dtype: np.dtype | None = None) -> np.ndarray:
    scores, occupancy, _ = recursions.smooth(
        network.chain, network.densities(batch, dtype), batch.offsets, None, keep
    )
    network.require_possible(scores, batch)
    return occupancy


def _kind(part: Any) -> str:
    if isinstance(part, GeneralMixtureModel):
        return f"{'chain' if getattr(part, 'temporal', False) else 'mixture'} of {part.k}"
    if isinstance(part, Regression):
        return f"{part.family} Regression"
    name = "Normal" if isinstance(part, torch.nn.ModuleList) else type(part).__name__
    return f"{part.covariance_type} {name}" if hasattr(part, "covariance_type") else name


def _named(network: Network, substates: np.ndarray, components: bool) -> np.ndarray:
    states = substates if len(network.firsts) == len(network.states) else network.states[substates]
    if not components:
        return states
    return np.column_stack([states, (substates - network.firsts[states]) * network.has_components])
