"""A mixture whose component follows a Markov chain."""

from typing import Any, Self

import numpy as np
import torch
from pomegranate.gmm import GeneralMixtureModel

from thmm_ext.emissions import stock
from thmm_ext.emissions.emission_set import emission_set
from thmm_ext.emissions.group import Settings
from thmm_ext.emissions.nested import order_of
from thmm_ext.emissions.probabilities import as_logs, check_sums, count_free, log, reestimate
from thmm_ext.emissions.stack import NormalStack, members
from thmm_ext.emissions.tables import update_chain
from thmm_ext.emissions.temporal import AutoregressiveNormal
from thmm_ext.inference import arguments, recursions
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.chain import Chain
from thmm_ext.inference.statistics import Statistics, total
from thmm_ext.models import estimators, gradients
from thmm_ext.models.base import ModelSteps
from thmm_ext.models.markov import MarkovModel
from thmm_ext.models.network import Network
from thmm_ext.models.recipe import remembered
from thmm_ext.models.starting import guesses, start_from_best
from thmm_ext.models.streaming import Stream
from thmm_ext.training.em import History
from thmm_ext.training.initialization import Starter
from thmm_ext.training.sources import Source


def gaussians(n: int, covariance_type: str, order: int) -> Any:
    """The n untrained Gaussians of a factory."""
    arguments.choice("covariance_type", covariance_type, ("diag", "full"))
    if arguments.count("order", order, least=0):
        return [AutoregressiveNormal(order, covariance_type=covariance_type) for _ in range(n)]
    return NormalStack(n, covariance_type)


class TemporalGMM(MarkovModel, GeneralMixtureModel):
    """A mixture whose first component is drawn from `starts`, and each later one from a row of `edges`.

    Parameters
    ----------
    distributions : the components, any pomegranate distributions or conditional emissions.
    edges, starts : probabilities, stored as logs. By default every row starts as `priors`.
    priors : the weights of the plain mixture, toward which the chain is smoothed. By default those of the
        clusters that training starts from, or equal.
    temporal : False gives the plain mixture of `priors`, with the same interface.
    scoring : "chain" scores by the chain alone, along each frame's most probable component (Tran's eq. 15).
    estimator : also "posterior-product": the plain mixture, and a chain from its posteriors (Tran's eq. 9).

    The other options are those of `MarkovModel` and `SequenceModel`.
    """

    ESTIMATORS = (*MarkovModel.ESTIMATORS, "posterior-product")
    PART = "component"

    @remembered
    def __init__(
        self,
        distributions: Any,
        edges: Any = None,
        starts: Any = None,
        priors: Any = None,
        *,
        temporal: bool = True,
        scoring: str = "likelihood",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.__dict__.update(
            temporal=temporal, scoring=arguments.choice("scoring", scoring, ("likelihood", "chain"))
        )
        if not temporal and (edges is not None or starts is not None or scoring == "chain"):
            raise ValueError(
                'With temporal=False there is no chain: give priors, not edges, starts or "chain".'
            )
        self._set_distributions(distributions)
        for name in ("edges", "starts", "priors"):
            self.register_parameter(name, None)
        if edges is not None:
            stock.assign(self, "edges", as_logs("edges", edges, (self.k, self.k)))
        if starts is not None:
            stock.assign(self, "starts", as_logs("starts", starts, (self.k,)))
        if priors is not None:
            stock.assign(self, "priors", np.exp(as_logs("priors", priors, (self.k,))))
        if self._initialized:
            self._complete()

    @classmethod
    @remembered
    def gaussian(
        cls, n_components: int, covariance_type: str = "diag", order: int = 0, **options: Any
    ) -> Self:
        """A temporal mixture of Gaussians with "diag" or "full" covariances.

        With an `order`, each is an AutoregressiveNormal, whose mean follows that many earlier frames.
        """
        return cls(
            gaussians(arguments.count("n_components", n_components), covariance_type, order), **options
        )

    @property
    def k(self) -> int:
        return len(self.distributions)

    def __repr__(self) -> str:
        kind = "" if self.temporal else ", temporal=False"
        return f"TemporalGMM({self._describe(self.distributions, 'component')}{kind}, {self._status()})"

    def _complete(self) -> None:
        """Fill in the weights and the chain where they were not given."""
        if self.priors is None:
            stock.assign(self, "priors", np.full(self.k, 1 / self.k))
        for name, shape in (("edges", (self.k, self.k)), ("starts", (self.k,))):
            if self.temporal and getattr(self, name) is None:
                stock.assign(self, name, np.broadcast_to(log(stock.values(self.priors)), shape))

    def _rows(self, memory: bool = True) -> Float64Array:
        """(k + 1, k): the logs of `edges` and then `starts` or, without memory, of `priors` in every row."""
        self._complete()
        if not (memory and self.temporal):
            rows = np.tile(log(stock.values(self.priors)), (self.k + 1, 1))
        else:
            rows = np.vstack([stock.values(self.edges), stock.values(self.starts)])
        if rows.shape != (self.k + 1, self.k):
            raise ValueError(f"There are {self.k} components, but the chain is over {rows.shape[1]}.")
        if stock.is_optimized(self) and (rows < np.inf).all():
            return rows
        check_sums("edges" if self.temporal else "priors", np.exp(rows[:-1] if self.temporal else rows[0]))
        check_sums("starts", np.exp(rows[-1]))
        return rows

    def _build_network(self, variant: str) -> Network:
        rows = self._rows(memory=variant != "mixture")
        if variant == "states" and not self.temporal:
            chain = Chain.plain(np.zeros(1), np.zeros((1, 1)))
            return Network(chain, emission_set([self], ["the mixture"]), np.zeros(1, np.int64))
        emissions = emission_set(members(self.distributions), [f"component {k}" for k in range(self.k)])
        return Network(Chain.plain(rows[-1], rows[:-1]), emissions, np.arange(self.k))

    def _decoding_network(self, batch: Batch, components: bool = False) -> Network:
        return self.network("states" if self.temporal else "mixture")

    def _network_for(self, batch: Batch) -> Network:
        return self.network("states" if self.temporal or batch.priors is None else "mixture")

    def _training_variant(self, labelled: bool) -> str:
        if self.estimator == "posterior-product":
            return "mixture"
        return "states" if self.temporal or not (labelled or self.estimator == "viterbi") else "mixture"

    def _start(self, sample: Batch, rng: np.random.Generator) -> None:
        starter = Starter(sample, self._settings(), rng)

        def start(labels: IndexArray) -> None:
            if self.priors is None:
                counts = np.bincount(labels[labels >= 0], minlength=self.k) + 1
                stock.assign(self, "priors", counts / counts.sum())
            starter.start(members(self.distributions), labels)
            self.d = sample.n_features
            self._complete()

        start_from_best(self, sample, list(guesses(self, starter, by_window=order_of(self) > 0)), start)

    def _update_chain(self, network: Network, statistics: Statistics, settings: Settings) -> float:
        if network.emissions.leaves[0] is self:
            return 0.0  # the emissions hold the whole mixture, and have updated its weights
        counts = np.vstack([statistics["within"][0], statistics["starts"]])
        if self.temporal and self.estimator != "posterior-product":
            return update_chain(self, np.exp(self._rows()), counts, settings)
        if (kept := settings.keeps(self, "priors")) < 1:
            stock.assign(
                self, "priors", reestimate(stock.values(self.priors), counts.sum(axis=0), 0.0, kept)[0]
            )
        if self.temporal:
            self._chain_from_products(statistics, settings)
        return 0.0

    def _chain_from_products(self, statistics: Statistics, settings: Settings) -> None:
        """Eq. 9. With no memory in the chain, its expected counts are the products of the frames' posteriors."""
        counts = np.vstack([statistics["within"][0], statistics["starts"]])
        update_chain(self, np.exp(self._rows()), counts, settings)

    def _train(self, steps: ModelSteps, source: Source) -> History:
        history = super()._train(steps, source)
        if self.estimator == "posterior-product" and self.temporal:
            self._chain_from_products(total(source.map(self._products)), self._settings())
        return history

    def _products(self, batch: Batch) -> Statistics:
        network = self.network("mixture")
        statistics = estimators.expect(network, batch)[1]
        return Statistics(within=statistics["within"], starts=statistics["starts"])

    def _count_chain_parameters(self) -> int:
        return count_free(np.exp(self._rows())) if self.temporal else 0

    def _score(self, batch: Batch) -> Float64Array:
        if self.scoring != "chain":
            return super()._score(batch)
        return self.score_codewords(self.codewords(batch), batch.offsets)

    def _tracked_scores(self, X: Any, batch: Batch) -> torch.Tensor:
        return gradients.of_mixture(self, X, batch)

    def stream(self) -> Stream:
        if self.scoring == "chain":
            raise ValueError('A stream gives the likelihood, which scoring="chain" does not. Leave that out.')
        return super().stream()

    def codewords(self, batch: Batch) -> IndexArray:
        """Each frame's most probable component under the plain mixture."""
        network = self.network("mixture")
        return recursions.most_probable(network.densities(batch), len(batch.frames), network.chain.starts[0])

    def score_codewords(self, codewords: IndexArray, offsets: IndexArray) -> Float64Array:
        """Eq. 15: the chain's log probability of each sequence of components."""
        before = np.roll(codewords, 1)
        before[offsets[:-1]] = -1
        return np.add.reduceat(self._rows()[before, codewords], offsets[:-1])
