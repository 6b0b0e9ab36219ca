"""The methods of pomegranate's DenseHMM that the common interface lacks."""

import copy
import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from pomegranate.hmm import DenseHMM
from scipy.special import logsumexp

from thmm_ext.emissions import stock
from thmm_ext.emissions.group import Group
from thmm_ext.emissions.probabilities import log
from thmm_ext.inference import arguments, recursions
from thmm_ext.inference.batch import FLOAT64, Batch, Float64Array, PerFrame, offsets_of, spans
from thmm_ext.inference.chain import Chain
from thmm_ext.inference.chunks import Given, require_memory
from thmm_ext.inference.statistics import Statistics
from thmm_ext.inference.validation import as_batch, as_log_densities
from thmm_ext.models import estimators, state_durations
from thmm_ext.models.coupling import state_counts
from thmm_ext.models.hmm_gradients import of_hmm
from thmm_ext.models.markov import MarkovModel
from thmm_ext.models.network import BatchDensities, Network
from thmm_ext.models.recipe import Recipe, keyword_defaults
from thmm_ext.training.snapshot import unchanged_on_error


class DenseMethods(MarkovModel, DenseHMM):
    """`emissions` is (n, T, N) log densities, or a list of (T_i, N) ones, to use in place of the model's own."""

    start, end = "start", "end"  # what `add_edge` takes for the two ends of a sequence

    def add_distribution(self, distribution: Any) -> None:
        self.add_distributions([distribution])

    def add_distributions(self, distributions: Any) -> None:
        """Add states. They have no edges until `add_edge` gives them some."""
        old = [] if self.distributions is None else list(self.distributions)
        with unchanged_on_error(self):
            self._set_distributions(old + list(distributions))
        for name in ("edges", "starts", "ends"):
            if (logs := getattr(self, name)) is not None:
                stock.assign(
                    self, name, np.pad(stock.values(logs), (0, self.k - len(old)), constant_values=-np.inf)
                )
        self._recipe = Recipe(
            None, self._own_arguments() | {"distributions": copy.deepcopy(list(self.distributions))}
        )

    def add_edge(self, start: Any, end: Any, prob: float) -> None:
        """Set one transition, between two of the distributions or from `model.start` or to `model.end`."""
        states = [] if self.distributions is None else list(self.distributions)
        name = "starts" if start == self.start else "ends" if end == self.end else "edges"
        ends = {"starts": [end], "ends": [start], "edges": [start, end]}[name]
        if not all(state in states for state in ends):
            raise ValueError(
                "An edge joins distributions that were added, or model.start or model.end to one."
            )
        if arguments.amount("prob", float(prob)) > 1:
            raise ValueError(f"prob must be a probability, not {prob}.")
        if getattr(self, name) is None:
            stock.assign(self, name, np.full((self.k,) * len(ends), -np.inf))
        getattr(self, name).data[tuple(map(states.index, ends))] = math.log(prob) if prob else -math.inf
        if self._recipe.factory is not None:
            self.add_distributions([])
        self._recipe = Recipe(None, self._recipe.arguments | self._own_arguments())

    def _own_arguments(self) -> dict[str, Any]:
        """The constructor's arguments for the model as it has been put together, its distributions aside."""
        chain = {name: getattr(self, name) for name in ("edges", "starts", "ends")}
        options = {
            name: value for name, value in self.get_params().items() if name in keyword_defaults(type(self))
        }
        return options | {
            name: logs if logs is None else np.exp(stock.values(logs)) for name, logs in chain.items()
        }

    def _inputs(self, X: Any, emissions: Any, priors: Any) -> tuple[Network, Batch, Float64Array | None]:
        if emissions is None:
            return self._network_for(batch := self._batch(X, priors)), batch, None
        batch = as_batch(as_log_densities(emissions, self.k), priors=priors)
        network = Network(self._state_chain(), Group([], []), np.arange(self.k))
        return state_durations.timed(self, network), batch, batch.frames

    @staticmethod
    def _densities(network: Network, batch: Batch, given: Float64Array | None) -> BatchDensities:
        densities = network.densities(batch, FLOAT64)
        densities.given = given
        return densities

    def _state_chain(self) -> Chain:
        raise NotImplementedError

    def log_probability(self, X: Any = None, priors: Any = None, *, emissions: Any = None) -> torch.Tensor:
        if emissions is None and X is not None:
            return super().log_probability(X, priors)
        network, batch, _ = self._inputs(X, emissions, priors)
        scores = of_hmm(self, network, emissions, batch, given=True)
        return scores if scores.requires_grad else scores.detach()

    def _tracked_scores(self, X: Any, batch: Batch) -> torch.Tensor:
        return of_hmm(self, self._network_for(batch), X, batch)

    def viterbi(  # type: ignore[override]
        self, X: Any = None, emissions: Any = None, priors: Any = None, *, components: bool = False
    ) -> PerFrame:
        if emissions is None:
            return super().viterbi(X, priors, components=components)
        network, batch, given = self._inputs(X, emissions, priors)
        return batch.unpack(estimators.best_paths(network, batch, given).cells)

    def forward(self, X: Any = None, emissions: Any = None, priors: Any = None) -> PerFrame:
        """log P(the frames up to t, state j at t)."""
        network, batch, given = self._inputs(X, emissions, priors)
        logs = recursions.log_alpha(network.chain, self._densities(network, batch, given), batch.offsets)
        return batch.unpack(network.by_state(logs, np.logaddexp))

    def backward(self, X: Any = None, emissions: Any = None, priors: Any = None) -> PerFrame:
        """log P(the frames after t, and the end | state j at t, the frames up to t)."""
        network, batch, given = self._inputs(X, emissions, priors)
        chain, densities = network.chain, self._densities(network, batch, given)
        if len(chain.sizes) == 1 and chain.n_cells == self.k and self.max_duration is None:
            rows = densities.evaluate(0, len(batch.frames), 0)[0][:, : self.k]
            return batch.unpack(_log_beta(chain, rows, batch))
        scores, occupancy, _ = recursions.smooth(chain, densities, batch.offsets)
        network.require_possible(scores, batch)
        before = network.by_state(recursions.log_alpha(chain, densities, batch.offsets), np.logaddexp)
        joint = log(network.by_state(occupancy)) + np.repeat(scores, batch.lengths)[:, None]
        return batch.unpack(joint - np.where(before > -np.inf, before, 0))

    def forward_backward(self, X: Any = None, emissions: Any = None, priors: Any = None) -> tuple[Any, ...]:
        """For each sequence: expected transitions (N, N), log posteriors (T, N), the posteriors of its first and
        last frames (N,), and its log-likelihood."""
        network, batch, given = self._inputs(X, emissions, priors)
        require_memory(8 * len(batch) * self.k**2, "The transitions of every sequence")
        scores, transitions = np.empty(len(batch)), np.empty((len(batch), self.k, self.k))
        rows = self._densities(network, batch, given).evaluate(0, len(batch.frames), 0)[0]
        posteriors = np.empty((len(rows), self.k))
        for i, (start, stop) in enumerate(pairwise(batch.offsets)):
            own = Given(rows[start:stop, : network.chain.n_columns])
            scores[i : i + 1], occupancy, counts = recursions.smooth(
                network.chain, own, np.array([0, stop - start])
            )
            posteriors[start:stop] = network.by_state(occupancy)
            transitions[i] = state_counts(network, Statistics(counts._asdict()))[1]
        network.require_possible(scores, batch, given)
        firsts, lasts = (
            batch.tensor(posteriors[frames]) for frames in (batch.offsets[:-1], batch.offsets[1:] - 1)
        )
        return batch.tensor(transitions), batch.unpack(log(posteriors)), firsts, lasts, batch.tensor(scores)

    def summarize(  # type: ignore[override]
        self, X: Any, sample_weight: Any = None, emissions: Any = None, priors: Any = None
    ) -> torch.Tensor:
        if emissions is None:
            return super().summarize(X, sample_weight, priors)
        batch, given = (
            as_batch(self._batch(X, priors), None, sample_weight),
            as_log_densities(emissions, self.k),
        )
        if len(self.network().states) != self.k:
            raise ValueError(
                "emissions has a column a state, which cannot train chains of components inside them."
            )
        if not np.array_equal(given.offsets, batch.offsets):
            raise ValueError("emissions must have a row for each frame of X.")
        scores, statistics = self._expect(batch, given.frames)
        self.__dict__["_summaries"] += self._absorb(Statistics(statistics, frames=batch.weighted_frames))
        return batch.tensor(scores)


def _log_beta(chain: Chain, densities: Float64Array, batch: Batch) -> Float64Array:
    """Beta is what the forward pass predicts on the reversed sequences through the transposed edges."""
    edges, beta = chain.within[0], np.empty(densities.shape)
    for short, ends in ((False, chain.ends[0]), (True, np.zeros(chain.n_cells))):
        if len(chosen := np.flatnonzero((batch.lengths < chain.shortest) == short)):
            rows = spans(batch.offsets[chosen], batch.lengths[chosen])[::-1]
            offsets = offsets_of(batch.lengths[chosen][::-1])
            logs = recursions.log_alpha(Chain.plain(ends, edges.T), Given(densities[rows]), offsets)
            for first in range(1, len(rows), step := max(2**20 // edges.size, 1)):
                later = logs[first - 1 : min(first + step, len(rows)) - 1]
                beta[rows[first : first + step]] = logsumexp(edges + later[:, None, :], axis=2)
            beta[rows[offsets[:-1]]] = ends
    return beta
