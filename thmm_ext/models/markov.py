"""What TemporalGMM and TemporalHMM share: everything that works on a `Network`."""

from typing import Any, Self

import numpy as np
import torch
from pomegranate.distributions import Uniform
from pomegranate.gmm import GeneralMixtureModel

from thmm_ext.emissions import stock
from thmm_ext.emissions.group import Settings
from thmm_ext.emissions.nested import order_of
from thmm_ext.emissions.probabilities import DEFAULT_SMOOTHING, STARVED, log
from thmm_ext.emissions.stack import NormalStack, members
from thmm_ext.inference import arguments, recursions
from thmm_ext.inference.batch import FLOAT64, Batch, Float64Array, PerFrame
from thmm_ext.inference.statistics import Statistics
from thmm_ext.inference.validation import as_batch
from thmm_ext.models import estimators, sampling
from thmm_ext.models.base import SequenceModel
from thmm_ext.models.fingerprint import Fingerprint
from thmm_ext.models.forecasting import Forecast, forecast
from thmm_ext.models.network import Network
from thmm_ext.models.streaming import Stream
from thmm_ext.training.fuzzy import FUZZY_RULES
from thmm_ext.training.initialization import count_symbols, holds_symbols, lacks_size
from thmm_ext.training.sources import InMemory, Source, largest_values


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
    """

    ESTIMATORS = estimators.ESTIMATORS
    PART = "state"  # what one of `distributions` is called
    distributions: Any
    typical_variance: Any = None  # set by a classifier, so that a class with scant data is not too sharp

    def __init__(
        self,
        *,
        smoothing: float | None = None,
        min_variance: Any = None,
        estimator: str = "baum-welch",
        fuzziness: float | None = None,
        init: str = "random",
        **options: Any,
    ) -> None:
        SequenceModel.__init__(self, **options)
        for floor in () if min_variance is None else np.ravel(min_variance).tolist():
            arguments.amount("min_variance", floor)
        if fuzziness is not None and arguments.amount("fuzziness", fuzziness) <= (
            estimator == "fuzzy-c-means"
        ):
            raise ValueError(
                f"fuzziness must be above 1 for fuzzy c-means and above 0 otherwise, not {fuzziness}."
            )
        self.__dict__.update(
            smoothing=None if smoothing is None else arguments.amount("smoothing", smoothing),
            min_variance=min_variance if np.ndim(min_variance) == 0 else np.asarray(min_variance, np.float64),
            estimator=arguments.choice("estimator", estimator, self.ESTIMATORS),
            fuzziness=fuzziness,
        )

    # Structure

    def _build_network(self, variant: str) -> Network:
        raise NotImplementedError

    def _update_chain(self, network: Network, statistics: Statistics, settings: Settings) -> float:
        raise NotImplementedError

    def _count_chain_parameters(self) -> int:
        raise NotImplementedError

    def network(self, variant: str = "states") -> Network:
        """The present parameters as the recursions take them.

        "states" pools each mixture that has no memory into one cell. "components" gives every component of every
        state a cell, and "labelled" is "states" with densities that priors can be added to.
        """
        cache = self.__dict__.get("_cache")
        if cache is None or not cache[0].holds():
            self.__dict__.pop("_cache", None)
            self._require_parameters()
            stock.promote(self)
            self._check_parts()
            network = self._build_network(variant)
            cache = self.__dict__["_cache"] = Fingerprint(self), {variant: network}
        if variant not in cache[1]:
            cache[1][variant] = self._build_network(variant)
        return cache[1][variant]

    def _network_for(self, batch: Batch) -> Network:
        return self.network("states" if batch.priors is None else "labelled")

    def _set_distributions(self, distributions: Any) -> None:
        if not isinstance(distributions, NormalStack):
            if not isinstance(distributions, list | tuple | torch.nn.ModuleList) or not len(distributions):
                raise ValueError("distributions must be a list of at least one distribution.")
            for k, part in enumerate(distributions):
                if not isinstance(part, torch.nn.Module):
                    raise ValueError(
                        f"{self.PART} {k} is a {type(part).__name__}, not a distribution or module."
                    )
            distributions = torch.nn.ModuleList(distributions)
        self.distributions = distributions
        stock.promote(self)
        self._check_parts()

    def _check_parts(self) -> None:
        for k, part in enumerate(members(self.distributions)):
            if (d := getattr(part, "d", None)) not in (None, self.d):
                raise ValueError(f"{self.PART} {k} has {d} features, but an earlier one has {self.d}.")
            for inner in stock.walk(part):
                if reason := stock.why_unusable(inner):
                    raise ValueError(f"{self.PART} {k} holds a {type(inner).__name__}, which {reason}.")
                state = inner is part and self.PART == "state" and getattr(inner, "PART", None) == "component"
                if stock.is_sequence_model(inner) and not state and getattr(inner, "temporal", True):
                    raise ValueError(
                        f"{self.PART} {k} holds a {type(inner).__name__}, which models whole sequences, not one "
                        "frame. To mix such models, wrap each in AsRows inside a stock GeneralMixtureModel."
                    )

    @property
    def d(self) -> int | None:
        """The number of features."""
        if (parts := self._modules.get("distributions")) is not None:
            for part in (
                (parts,) if isinstance(parts, NormalStack) and parts.stacked else parts._modules.values()
            ):
                if (d := getattr(part, "d", None)) is not None:
                    return d
        return self.__dict__["d"]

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

    def _batch(self, X: Any, priors: Any = None) -> Batch:
        if "_cache" in self.__dict__:  # `network` will notice if the model has changed since
            return as_batch(X, self.d, priors=priors, columns=self.columns)
        return super()._batch(X, priors)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_cache"}

    @staticmethod
    def _describe(parts: Any, word: str) -> str:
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

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if self._ready():
            self.network()  # which fills in a chain that was not given
        for part in stock.walk(self):
            for tensor in part.parameters():
                tensor.requires_grad_(requires_grad and tensor.is_floating_point())
        return self

    def unfreeze(self) -> Self:
        stock.set_frozen(self, False)
        return self

    @property
    def n_parameters(self) -> int:
        return self.network().emissions.count_parameters() + self._count_chain_parameters()

    # Training

    def _settings(self) -> Settings:
        floors = (part.min_variance for part in stock.walk(self) if isinstance(part, MarkovModel))
        floor: Any = next((floor for floor in floors if floor is not None), None)
        if np.shape(floor) not in ((), (self.d,)) and self.d is not None:
            raise ValueError(f"min_variance has shape {np.shape(floor)}, but the data has {self.d} features.")
        return Settings(
            DEFAULT_SMOOTHING if self.smoothing is None else self.smoothing, floor, self.typical_variance
        )

    def _prepare(self, source: Source, rng: np.random.Generator) -> None:
        """Training starts from a sample, but the emissions must allow every frame that follows."""
        if not self._ready():
            if any(map(lacks_size, stock.walk(self))):
                count_symbols(self, largest_values(source))
            if isinstance(source, InMemory) and any(isinstance(part, Uniform) for part in stock.walk(self)):
                self._start_from(rng, source.sample(len(source.batch.frames)))
        super()._prepare(source, rng)

    def _training_variant(self, labelled: bool) -> str:
        return "labelled" if labelled else "states"

    def _expect(self, batch: Batch, given: Any = None) -> tuple[Float64Array, Statistics]:
        labelled = batch.priors is not None or self.estimator in FUZZY_RULES
        variant = self._training_variant(labelled)
        scores, statistics = estimators.expect(
            self.network(variant), batch, self.estimator, self.fuzziness, given
        )
        return scores, Statistics({variant: statistics})

    def _variants(self, statistics: Statistics) -> dict[str, Statistics]:
        return {name: part for name, part in statistics.items() if isinstance(part, Statistics)}

    def _absorb(self, statistics: Statistics) -> Statistics:
        for variant, part in self._variants(statistics).items():
            if "emissions" in part:
                part["emissions"] = self.network(variant).emissions.absorb(part["emissions"])
        return statistics

    def _maximize(self, statistics: Statistics, notes: set[str], settings: Settings | None = None) -> float:
        (variant, sums), *others = self._variants(statistics).items()
        if others:
            raise ValueError(
                "This model cannot pool batches with and without priors. Give uniform priors instead."
            )
        network, settings = self.network(variant), settings or self._settings()
        arrived = sums["starts"] + sums["entry"] + sums["within"].sum(axis=1)
        occupancy = np.bincount(network.states, arrived[network.chain.live])
        if len(starved := np.flatnonzero(occupancy <= STARVED * occupancy.sum())):
            named = ", ".join(f"{self.PART} {k}" for k in starved)
            notes.add(f"No frame belongs to {named}, so the parameters there stay as they were.")
        return network.emissions.update(sums["emissions"], settings) + self._update_chain(
            network, sums, settings
        )

    # Inference

    def _score(self, batch: Batch) -> Float64Array:
        network = self._network_for(batch)
        return recursions.score(network.chain, network.densities(batch), batch.offsets)

    def _wants_gradient(self) -> bool:
        return self.__dict__["_cache"][0].wants_gradient()

    def best_path_log_probability(self, X: Any, priors: Any = None) -> torch.Tensor:
        """The log-likelihood of each sequence along its best path alone."""
        batch = self._batch(X, priors)
        network = self._decoding_network(batch)
        densities = estimators.path_densities(network, batch)
        return batch.tensor(recursions.score(network.chain, densities, batch.offsets, best=True))

    def _decoding_network(self, batch: Batch, components: bool = False) -> Network:
        return self.network("components") if components else self._network_for(batch)

    def _posterior(
        self, batch: Batch, components: bool = False, dtype: np.dtype | None = None
    ) -> tuple[Network, np.ndarray]:
        network = self._decoding_network(batch, components)
        scores, occupancy, _ = recursions.smooth(
            network.chain, network.densities(batch, dtype), batch.offsets
        )
        network.require_possible(scores, batch)
        return network, occupancy

    def predict_proba(self, X: Any, priors: Any = None, *, components: bool = False) -> PerFrame:
        """Each frame's posterior over the states, (T, N), or with `components` over their components too,
        (T, N, K), where a state with fewer than K has zeros."""
        batch = self._batch(X, priors)
        network, occupancy = self._posterior(batch, components)
        if not components:
            return batch.unpack(network.by_state(occupancy))
        places = np.arange(len(network.states)) - network.firsts[network.states]
        joint = np.zeros((len(occupancy), len(network.firsts), places.max() + 1), occupancy.dtype)
        joint[:, network.states, places] = occupancy
        return batch.unpack(joint)

    def predict_log_proba(self, X: Any, priors: Any = None) -> PerFrame:
        batch = self._batch(X, priors)
        network, occupancy = self._posterior(batch, dtype=FLOAT64)
        return batch.unpack(log(network.by_state(occupancy)))

    def predict(self, X: Any, priors: Any = None) -> PerFrame:
        """Each frame's most probable state. These need not form a possible path: see `viterbi`."""
        batch = self._batch(X, priors)
        network, occupancy = self._posterior(batch)
        return batch.unpack(network.by_state(occupancy).argmax(axis=1))

    def viterbi(self, X: Any, priors: Any = None, *, components: bool = False) -> PerFrame:
        """The states on the best joint path over states and components with memory, (T,). With `components`,
        the best path over all components, as (T, 2) pairs of a state and its component."""
        batch = self._batch(X, priors)
        network = self._decoding_network(batch, components)
        return batch.unpack(_named(network, estimators.best_paths(network, batch).cells, components))

    def sample_paths(self, X: Any, n: int = 1, random_state: Any = None, priors: Any = None) -> PerFrame:
        """State paths drawn from each sequence's posterior: (n, T) for each sequence."""
        batch = self._batch(X, priors)
        network = self._decoding_network(batch)
        densities = network.densities(batch, FLOAT64)
        draws, rng = arguments.count("n", n), self._generator(random_state)
        scores, cells = recursions.sample_paths(network.chain, densities, batch.offsets, draws, rng)
        network.require_possible(scores, batch)
        paths = batch.unpack(np.ascontiguousarray(network.states[cells].T))
        return paths.transpose(1, 2) if isinstance(paths, torch.Tensor) else [path.T for path in paths]

    def forecast(self, X: Any, steps: int = 1, *, draws: int = 10_000, random_state: Any = None) -> Forecast:
        """The means (sequences, steps, d) and covariances of the frames that follow each sequence, given that
        it lasts that long; the result's `states` holds their state probabilities. Moments that have no closed
        form come from `draws` simulations."""
        sizes = arguments.count("steps", steps), arguments.count("draws", draws, 2)
        return forecast(self, self._batch(X), *sizes, self._generator(random_state))

    def stream(self) -> Stream:
        """An object that scores and filters one sequence as its frames arrive."""
        return Stream(self._decoding_network(_UNLABELLED), self.d, order_of(self), self.columns)

    def sample(self, n: int, length: int, random_state: Any = None) -> Any:
        """n sequences of exactly `length` frames, (n, length, d)."""
        return self._sample(n, length, self._generator(random_state))[0]

    def _sample(self, n: int, length: int, rng: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        network = self._decoding_network(_UNLABELLED)
        cells = sampling.draw_cells(network, arguments.count("n", n), arguments.count("length", length), rng)
        frames = sampling.draw_frames(network, cells, np.full((n, order_of(self), self.d or 1), np.nan), rng)
        if holds_symbols(self) and np.array_equal(frames, frames.round()):
            frames = frames.astype(np.int64)
        return torch.from_numpy(frames).to(self.device), torch.from_numpy(network.states[cells]).to(
            self.device
        )

    def _generator(self, random_state: Any) -> np.random.Generator:
        return arguments.generator(self.random_state if random_state is None else random_state)


_UNLABELLED = Batch(np.empty((0, 0)), np.zeros(1, np.int64))


def _kind(part: Any) -> str:
    if isinstance(part, GeneralMixtureModel):
        return f"{'chain' if getattr(part, 'temporal', False) else 'mixture'} of {part.k}"
    name = "Normal" if isinstance(part, NormalStack) else type(part).__name__
    return f"{part.covariance_type} {name}" if hasattr(part, "covariance_type") else name


def _named(network: Network, cells: np.ndarray, components: bool) -> np.ndarray:
    states = cells if len(network.firsts) == len(network.states) else network.states[cells]
    return np.column_stack([states, cells - network.firsts[states]]) if components else states
