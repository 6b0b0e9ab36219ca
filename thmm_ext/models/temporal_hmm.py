"""A hidden Markov model whose states may have a chain of their own, over components or symbols."""

from typing import Any, Self

import numpy as np
from pomegranate.distributions import Categorical
from pomegranate.gmm import GeneralMixtureModel

from thmm_ext.emissions import stock
from thmm_ext.emissions.group import Settings
from thmm_ext.emissions.probabilities import (
    DEFAULT_SMOOTHING,
    TOLERANCE,
    TRACE,
    as_logs,
    as_probabilities,
    check_sums,
    count_free,
    log,
    reestimate,
)
from thmm_ext.emissions.stack import members
from thmm_ext.emissions.temporal import TemporalCategorical
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.chain import Chain
from thmm_ext.inference.statistics import Statistics
from thmm_ext.models import coupling, estimators, sampling, state_durations
from thmm_ext.models.base import ModelSteps
from thmm_ext.models.dense_hmm import DenseMethods
from thmm_ext.models.network import Network
from thmm_ext.models.recipe import remembered
from thmm_ext.models.starting import guesses, start_from_best
from thmm_ext.models.temporal_gmm import TemporalGMM, gaussians
from thmm_ext.training.clustering import flat_start, transitions
from thmm_ext.training.em import run_em
from thmm_ext.training.initialization import Starter, holds_symbols
from thmm_ext.training.sources import InMemory

ALIGNING_ITERATIONS = 5


def _left_right(n: int, edges: Any, starts: Any, ends: Any) -> tuple[Any, Any, Any]:
    """The chain of a left-right model, with whichever parts were given."""
    first, last = np.eye(n)[0], np.eye(n)[-1]
    if edges is None:
        ends = last / 2 if ends is None else as_probabilities("ends", ends, (n,))
        moves = np.eye(n) + np.eye(n, k=1)
        edges = moves * (np.maximum(1 - ends, 0) / moves.sum(axis=1))[:, None]
    elif ends is None:
        left = 1 - as_probabilities("edges", edges, (n, n))[-1].sum()
        ends = last * (left if left > TOLERANCE else 1)
    return edges, first if starts is None else starts, ends


class TemporalHMM(DenseMethods):
    """An HMM whose states are any pomegranate distributions, conditional emissions or TemporalGMMs.

    Parameters
    ----------
    distributions : one a state. One object used twice ties its parameters.
    edges, starts, ends : probabilities, stored as logs. Each row of `edges` sums to 1, alone or with its `ends`.
        With `ends=None` a sequence may stop anywhere, and nothing is added to its score.
    topology : "left-right" makes the chain start in the first state, move by one and finish in the last. A
        sequence with fewer frames than states finishes wherever it gets to.
    shared : whether the chain of components runs on when the state changes, as it does over one codebook.
    durations : (states, D) probabilities of lasting 1 to D frames, in place of the diagonal of `edges`.
    max_duration : D, to learn such durations. Longer stays remain possible, with a geometric tail.
    normalized : False takes `starts` and `edges` as weights whose rows need not sum to 1, as DenseHMM does.
    sample_length, return_sample_paths : as in DenseHMM.

    The other options are those of `MarkovModel` and `SequenceModel`.
    """

    @remembered
    def __init__(
        self,
        distributions: Any = None,
        edges: Any = None,
        starts: Any = None,
        ends: Any = None,
        *,
        topology: str = "ergodic",
        shared: bool = False,
        durations: Any = None,
        max_duration: int | None = None,
        normalized: bool = True,
        sample_length: int | None = None,
        return_sample_paths: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.__dict__.update(
            topology=arguments.choice("topology", topology, ("ergodic", "left-right")),
            shared=shared,
            normalized=normalized,
            sample_length=sample_length,
            return_sample_paths=return_sample_paths,
        )
        self._modules["distributions"] = None
        self._parameters.update(edges=None, starts=None, ends=None)
        if distributions is not None:
            self._set_distributions(distributions)
        self._set_chain(edges, starts, ends)
        state_durations.declare(self, durations, max_duration)

    @classmethod
    @remembered
    def gaussian(
        cls,
        n_states: int,
        n_components: int = 1,
        topology: str = "ergodic",
        temporal: bool = True,
        shared: bool = False,
        covariance_type: str = "diag",
        order: int = 0,
        **options: Any,
    ) -> Self:
        """States with `n_components` Gaussians each or, if `shared`, with one codebook of that many for all.

        `temporal=False` gives the ordinary GMM-HMM, and one component the ordinary Gaussian HMM.
        With an `order`, each Gaussian is an AutoregressiveNormal, which sees that many earlier frames.
        """
        n, k = arguments.count("n_states", n_states), arguments.count("n_components", n_components)
        if k == 1 and not shared:
            return cls._around(gaussians(n, covariance_type, order), topology=topology, **options)
        stacks = (
            [gaussians(k, covariance_type, order)] * n
            if shared
            else [gaussians(k, covariance_type, order) for _ in range(n)]
        )
        own = {name: options[name] for name in ("inertia", "frozen") if name in options}
        states = [TemporalGMM(stack, temporal=temporal, **own) for stack in stacks]
        return cls._around(states, topology=topology, shared=shared, **options)

    @classmethod
    @remembered
    def discrete(
        cls, n_states: int, n_symbols: int, topology: str = "ergodic", temporal: bool = True, **options: Any
    ) -> Self:
        """States that emit symbols from 0 to `n_symbols` - 1, each by a chain of its own if `temporal`."""
        n, size = arguments.count("n_states", n_states), arguments.count("n_symbols", n_symbols)
        if temporal:
            return cls._around(
                [TemporalCategorical(n_symbols=size) for _ in range(n)], topology=topology, **options
            )
        pseudocount = DEFAULT_SMOOTHING if options.get("smoothing") is None else options["smoothing"]
        states = [Categorical(n_categories=size, pseudocount=pseudocount) for _ in range(n)]
        return cls._around(states, topology=topology, **options)

    @classmethod
    def _around(
        cls, states: Any, edges: Any = None, starts: Any = None, ends: Any = None, **options: Any
    ) -> Self:
        """The model, without the copy of its states that the constructor would remember."""
        model = cls(**options)
        model._set_distributions(states)
        model._set_chain(edges, starts, ends)
        return model

    def __repr__(self) -> str:
        topology = "" if self.topology == "ergodic" else f", {self.topology}"
        shared = ", one codebook" if self.shared else ""
        return (
            f"TemporalHMM({self._describe(self.distributions, 'state')}{topology}{shared}, {self._status()})"
        )

    # The chain of states

    def _set_chain(self, edges: Any, starts: Any, ends: Any) -> None:
        n = self.k
        if self.topology == "left-right" and n:
            edges, starts, ends = _left_right(n, edges, starts, ends)
        if starts is not None:
            stock.assign(self, "starts", log(as_probabilities("starts", starts, (n,))))
            if self.normalized:
                as_logs("starts", starts, (n,))
        if ends is not None:
            stock.assign(self, "ends", log(ends := as_probabilities("ends", ends, (n,))))
        if edges is not None:
            edges = as_probabilities("edges", edges, (n, n))
            if self.normalized:
                check_sums("edges", edges, ends)
            stock.assign(self, "edges", log(edges))

    def _complete_topology(self) -> None:
        """A left-right model whose states were added after it was built gets the chain that it still lacks."""
        chain = self.edges, self.starts, self.ends
        if self.topology == "left-right" and any(logs is None for logs in chain[:2]):
            self._set_chain(*(logs if logs is None else np.exp(stock.values(logs)) for logs in chain))

    def _probabilities(self) -> tuple[Float64Array, Float64Array]:
        """`starts`, and `edges` with any `ends` as one more column."""
        chain = self._state_chain()
        return np.exp(chain.starts[0]), np.exp(
            np.hstack([chain.within[0], chain.ends.T][: 1 + (self.ends is not None)])
        )

    def _state_chain(self) -> Chain:
        self._complete_topology()
        n, ends = self.k, None if self.ends is None else stock.values(self.ends).copy()
        if self.starts is None:
            stock.assign(self, "starts", np.full(n, -np.log(n)))
        if self.edges is None:
            stock.assign(
                self, "edges", log(np.outer(np.ones(n) if ends is None else -np.expm1(ends), np.ones(n) / n))
            )
        starts, edges = stock.values(self.starts).copy(), stock.values(self.edges).copy()
        if starts.shape != (n,) or edges.shape != (n, n) or (ends is not None and ends.shape != (n,)):
            raise ValueError(f"There are {n} states, but starts, edges or ends is for another number.")
        if self.normalized and not stock.is_optimized(self):
            check_sums("starts", np.exp(starts))
            check_sums(
                "edges", np.exp(edges), None if ends is None else as_probabilities("ends", np.exp(ends), (n,))
            )
        elif not all((logs < np.inf).all() for logs in (starts, edges, starts if ends is None else ends)):
            raise ValueError("starts, edges or ends holds NaN or +inf, which is the log of no weight.")
        return Chain.plain(starts, edges, ends, n if self.topology == "left-right" else 0)

    def _build_network(self, variant: str) -> Network:
        network = coupling.couple(members(self.distributions), self._state_chain(), self.shared, variant)
        return state_durations.timed(self, network)

    def _training_variant(self, labelled: bool) -> str:
        return "labelled" if labelled and self.shared else "states"

    def _update_chain(self, network: Network, statistics: Statistics, settings: Settings) -> float:
        start_counts, counts, end_counts = coupling.state_counts(network, statistics)
        starts, rows = self._probabilities()
        if self.ends is not None:
            counts = np.column_stack([counts, end_counts])
        kept = {name: settings.keeps(self, name) for name in ("starts", "edges", "ends")}
        trace, log_prior = TRACE * settings.smoothing, 0.0
        if kept["starts"] < 1:
            stock.assign(self, "starts", log(reestimate(starts, start_counts, trace, kept["starts"])[0]))
        if kept["edges"] < 1 and (kept["ends"] == 1 or self.ends is None):
            rows, counts = rows[:, : self.k], counts[:, : self.k]
            mass = rows.sum(axis=1, keepdims=True) if self.ends is not None else 1.0
            pseudo = trace * counts.any(axis=1, keepdims=True)
            stock.assign(
                self,
                "edges",
                log(mass * reestimate(rows / np.maximum(mass, 1e-300), counts, pseudo, kept["edges"])[0]),
            )
        elif kept["edges"] < 1:
            # Rows that sum to 1 without their ends are about to be normalised with them. Their likelihood less
            # that excess is the bound which the update raises.
            excess = np.log(mass := rows.sum(axis=1))
            log_prior -= float(counts.sum(axis=1) @ np.where(excess > 2 * TOLERANCE, excess, 0))
            pseudo = trace * counts.any(axis=1, keepdims=True)
            logs = log(reestimate(rows / mass[:, None], counts, pseudo, kept["edges"])[0])
            stock.assign(self, "edges", logs[:, :-1])
            stock.assign(self, "ends", logs[:, -1])
        log_prior += state_durations.update(self, statistics, settings)
        return log_prior + coupling.update_components(members(self.distributions), statistics, settings)

    def _count_chain_parameters(self) -> int:
        inner = {state for state in members(self.distributions) if coupling.has_memory(state)}
        own = sum(map(count_free, self._probabilities())) + state_durations.extra_parameters(self)
        return own + sum(state._count_chain_parameters() for state in inner)

    # Starting

    def _start(self, sample: Batch, rng: np.random.Generator) -> None:
        if self.distributions is None:
            raise ValueError(
                "This TemporalHMM has no states. Give it distributions, or call add_distributions."
            )
        self._complete_topology()
        starter = Starter(sample, self._settings(), rng)

        def start(labels: IndexArray) -> None:
            starter.start(members(self.distributions), labels)
            self.d = sample.n_features
            if self.edges is None and self.ends is None:
                stock.assign(self, "edges", log(transitions(labels, sample, self.k)))

        one_way = self.edges is not None and not np.tril(np.exp(stock.values(self.edges)), -1).any()
        if one_way and self.k > 1 and sample.priors is None:
            start(self._aligned(sample))
        else:
            start_from_best(self, sample, list(guesses(self, starter, by_window=True)), start)

    def _aligned(self, sample: Batch) -> IndexArray:
        """A flat start. Before mixtures are seeded, one Gaussian a state moves its boundaries."""
        labels = flat_start(sample, self.k)
        if holds_symbols(self) or not isinstance(members(self.distributions)[0], GeneralMixtureModel):
            return labels
        proxy = TemporalHMM.gaussian(self.k, topology="left-right")
        proxy.typical_variance = self.typical_variance
        Starter(sample, proxy._settings(), np.random.default_rng(0)).start(
            members(proxy.distributions), labels
        )
        run_em(ModelSteps(proxy), InMemory(sample), ALIGNING_ITERATIONS, None)
        return estimators.best_paths(proxy.network(), sample).cells

    # Sampling

    def sample(self, n: int, length: int | None = None, random_state: Any = None) -> Any:
        """n sequences of exactly `length` frames that finish legally, (n, length, d). Without a length, a list
        of sequences that run until they reach `ends`."""
        rng, length = self._generator(random_state), self.sample_length if length is None else length
        if length is not None:
            frames, paths = self._sample(n, length, rng)
            return (frames, paths) if self.return_sample_paths else frames
        if self.ends is None:
            raise ValueError("This model has no ends, so sample needs a length.")
        starts, rows = self._probabilities() if self.max_duration is None else state_durations.walk(self)
        lengths = sampling.draw_lengths(starts, rows[:, :-1], rows[:, -1], arguments.count("n", n), rng)
        drawn = {
            int(t): zip(*self._sample(int(k), int(t), rng), strict=True)
            for t, k in zip(*np.unique(lengths, return_counts=True), strict=True)
        }
        sequences, states = map(list, zip(*(next(drawn[t]) for t in lengths), strict=True))
        return (sequences, states) if self.return_sample_paths else sequences
