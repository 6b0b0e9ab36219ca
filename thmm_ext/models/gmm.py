"""A mixture whose component follows a Markov chain."""

from functools import partial
from typing import Any, Self

import numpy as np
import torch
from pomegranate.distributions import Normal
from pomegranate.gmm import GeneralMixtureModel

from thmm_ext.emissions.emission_set import Mixtures, emission_set
from thmm_ext.emissions.families.normal.autoregressive import AutoregressiveNormal
from thmm_ext.emissions.families.normal.stack import NormalStack
from thmm_ext.emissions.group import read_emission
from thmm_ext.inference import arguments, autograd
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.columns import input_choice
from thmm_ext.inference.hmm import recursions
from thmm_ext.inference.statistics import Statistics, total
from thmm_ext.models.markov import estimators
from thmm_ext.models.markov.covariates import slots as logits
from thmm_ext.models.markov.covariates.transitions import VaryingTransitions
from thmm_ext.models.markov.model import MarkovModel
from thmm_ext.models.markov.network import Network
from thmm_ext.models.markov.parameters import MarkovParameters
from thmm_ext.models.markov.starting import best_start, guesses
from thmm_ext.models.markov.streaming import Stream
from thmm_ext.models.markov.transitions import ComponentTransitions, Transitions
from thmm_ext.parameters.domains import LOG_PROBABILITIES, PROBABILITIES
from thmm_ext.parameters.modules import as_parameter, inertia_of
from thmm_ext.parameters.probabilities import as_logs
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Node, Scope
from thmm_ext.parameters.update import Update
from thmm_ext.training.initialization import Starter
from thmm_ext.training.sources import Source

NO_CHAIN = 'With temporal=False there is no chain: give priors, not edges, starts or "chain".'


def gaussians(n: int, covariance_type: str, order: int) -> Any:
    """The n untrained Gaussians of a factory. "tied" ones share one full covariance."""
    forms = {"diag": "diag", "full": "full", "spherical": "sphere", "tied": "full"}
    form = forms[arguments.choice("covariance_type", covariance_type, tuple(forms))]
    if not arguments.count("order", order, least=0) and covariance_type in ("diag", "full"):
        return NormalStack(n, form)
    make = partial(AutoregressiveNormal, order) if order else Normal
    parts = [make(covariance_type=form) for _ in range(n)]
    if covariance_type == "tied" and n > 1:
        covs = as_parameter([])
        for part in parts:
            part.covs = covs
    return parts


class TemporalGMM(MarkovModel, GeneralMixtureModel):
    """A mixture whose first component is drawn from `starts`, and each later one from a row of `edges`.

    Parameters
    ----------
    distributions : the components, any pomegranate distributions or conditional emissions.
    edges, starts : probabilities, stored as logs. By default every row starts as `priors`.
        `starts="stationary"` is the stationary distribution of `edges`, whatever they become.
    priors : the weights of the plain mixture, toward which the chain is smoothed. By default those of the
        clusters that training starts from, or equal.
    temporal : False gives the plain mixture of `priors`, with the same interface.
    scoring : "chain" scores by the chain alone, along each frame's most probable component (Tran's eq. 15).
    estimator : also "posterior-product": the plain mixture, and a chain from its posteriors (Tran's eq. 9).

    The other options are those of `MarkovModel` and `SequenceModel`.
    """

    SETTINGS = MarkovModel.SETTINGS | {
        "estimator": arguments.one_of(*estimators.ESTIMATORS, "posterior-product"),
        "temporal": arguments.anything,
        "scoring": arguments.one_of("likelihood", "chain"),
    }
    GIVEN = MarkovModel.GIVEN | {"edges": np.exp, "starts": np.exp, "priors": np.array}
    PART = "component"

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
        self._set(temporal=temporal, scoring=scoring)
        if not temporal and (edges is not None or starts is not None or scoring == "chain"):
            raise ValueError(NO_CHAIN)
        starts = self._take_starts(starts)
        self._set_distributions(distributions)
        self._parameters.update(
            edges=None if edges is None else as_parameter(as_logs("edges", edges, (self.k, self.k))),
            starts=None if starts is None else as_parameter(as_logs("starts", starts, (self.k,))),
            priors=None if priors is None else as_parameter(np.exp(as_logs("priors", priors, (self.k,)))),
        )
        self._check_transition_inputs()
        self._show_defaults()

    @classmethod
    def gaussian(
        cls, n_components: int, covariance_type: str = "diag", order: int = 0, **options: Any
    ) -> Self:
        """A temporal mixture of Gaussians with "diag", "full" or "spherical" covariances, or one "tied" full one.

        With an `order`, each is an AutoregressiveNormal, whose mean follows that many earlier frames.
        """
        model = cls(
            gaussians(arguments.count("n_components", n_components), covariance_type, order), **options
        )
        model._factory = (
            "gaussian",
            {"n_components": n_components, "covariance_type": covariance_type, "order": order},
        )
        return model

    @property
    def k(self) -> int:
        return len(self.distributions)

    def __repr__(self) -> str:
        kind = "" if self.temporal else ", temporal=False"
        return f"TemporalGMM({self._listed(self.distributions, 'component')}{kind}, {self._status()})"

    def _allow_stationary(self) -> None:
        if not self.temporal:
            raise ValueError(NO_CHAIN)

    def _show_defaults(self) -> None:
        if self._initialized:
            self._completed()

    def _describe(self, reader: Reader, settings: dict[str, Any]) -> None:
        root = TemporalMixtures.read(self, reader, Scope(), settings["estimator"] == "posterior-product")
        root.settings.update(settings)
        if root.has("centered"):
            raise ValueError(
                "A centered regression uses the means of the other states of its TemporalHMM, so it cannot be a "
                "component of a mixture."
            )
        reader.finish(MixtureParameters, root, self.d, reader.get(self, "columns"))

    def stream(self) -> Stream:
        if self.scoring == "chain":
            raise ValueError('A stream gives the likelihood, which scoring="chain" does not. Leave that out.')
        return super().stream()

    def codewords(self, batch: Batch) -> IndexArray:
        """Each frame's most probable component under the plain mixture."""
        return (record := self._record()).codewords(record.checked(batch))

    def score_codewords(self, codewords: IndexArray, offsets: IndexArray) -> Float64Array:
        """Eq. 15: the chain's log probability of each sequence of components."""
        return self._record().score_codewords(codewords, offsets)


class TemporalMixtures(Mixtures):
    """How a TemporalGMM is read, as a model or as a state: a mixture, with `starts` and `edges` if it is temporal."""

    DISTRIBUTIONS = (TemporalGMM,)
    METHODS = ()

    @classmethod
    def read(cls, module: Any, reader: Reader, scope: Scope, trains_priors: bool = False) -> Node:
        scope, inertia = module._scope(reader, scope), inertia_of(module)
        temporal = bool(reader.get(module, "temporal"))
        parts = tuple(read_emission(part, reader, inner) for part, inner in reader.members(module, scope))
        domains: dict[str, Any] = {"priors": PROBABILITIES if trains_priors or not temporal else None}
        domains |= dict.fromkeys(["starts", "edges"] * temporal, LOG_PROBABILITIES)
        slots = {
            name: reader.slot(module, name, scope, domain, inertia=inertia, optional=True)
            for name, domain in domains.items()
        }
        settings = {"temporal": temporal, "stationary": module._is_stationary(reader)}
        if choice := input_choice(logits.INPUTS, reader.get(module, logits.INPUTS)):
            if not temporal or trains_priors or reader.get(module, "scoring") == "chain":
                raise ValueError(
                    'transition_inputs cannot go with temporal=False, scoring="chain" or '
                    'estimator="posterior-product", which rest on the plain mixture.'
                )
            slots |= logits.read(module, reader, scope, choice, reader.values[slots["edges"]])
            settings[logits.INPUTS] = choice
        reader.settled.append((module, node := Node(cls, scope, slots, settings, parts)))
        return node


class MixtureParameters(MarkovParameters):
    PART = "component"

    @property
    def temporal(self) -> bool:
        return "edges" in self.root.slots

    @property
    def by_products(self) -> bool:
        """Whether the chain comes from the products of the plain mixture's posteriors (Tran's eq. 9)."""
        return self.temporal and self.root.settings["estimator"] == "posterior-product"

    def _network(self, variant: str) -> Network:
        if variant == "states" and not self.temporal:
            return Network(
                Transitions(), emission_set([self.root], ["the mixture"], self), np.zeros(1, np.int64), self
            )
        emissions = emission_set(self.root.parts, [f"component {k}" for k in range(self.n_states)], self)
        own = ComponentTransitions(self.root, variant != "mixture")
        chosen = VaryingTransitions(own, {0: self.root}) if own.varies else own
        return Network(chosen, emissions, np.arange(self.n_states), self)

    def _variant(self, labelled: bool, estimator: str | None = None) -> str:
        if estimator == "posterior-product":
            return "mixture"
        return "states" if self.temporal or not (labelled or estimator == "viterbi") else "mixture"

    def decoding(self, labelled: bool = False, components: bool = False) -> Network:
        return self.network(self._variant(labelled=True))

    def _start(self, starter: Starter) -> Self:
        candidates = list(guesses(self, starter, by_window=self.order > 0))
        return best_start(starter.batch, candidates, partial(self.from_labels, starter))

    def from_labels(self, starter: Starter, labels: IndexArray) -> Self:
        counts = np.bincount(labels[labels >= 0], minlength=self.n_states) + 1
        weighed = self.filled({self.root.slots["priors"]: counts / counts.sum()})
        return starter.start(weighed, self.root.parts, labels).completed()

    def maximize(self, statistics: Statistics) -> tuple[Self, float]:
        new, log_prior = super().maximize(statistics)
        return new._chain_from(statistics["mixture"]) if self.by_products else new, log_prior

    def finished(self, source: Source) -> Self:
        return self._chain_from(total(source.map(self._products))) if self.by_products else self

    def _products(self, batch: Batch) -> Statistics:
        """With no memory in the chain, its expected counts are the products of the frames' posteriors."""
        counts = estimators.expect(self.network("mixture"), self.checked(batch))[1]
        return Statistics({name: counts[name] for name in ("starts", "entry", "within")})

    def _chain_from(self, products: Statistics) -> Self:
        ComponentTransitions(self.root).collect(products, update := Update(self))
        return update.finish()

    def score(self, batch: Batch) -> Float64Array:
        if self.root.settings["scoring"] != "chain":
            return super().score(batch)
        return self.score_codewords(self.codewords(batch), batch.offsets)

    def tracked(self, tensors: list[torch.Tensor], X: Any, batch: Batch) -> torch.Tensor:
        if self.root.settings["scoring"] != "chain":
            return super().tracked(tensors, X, batch)
        network = self.decoding()
        rows = torch.vstack(network.transitions.tables(tensors, network.chain)[::-1])
        logs = rows[_before(codewords := self.codewords(batch), batch.offsets), codewords]
        owners = torch.from_numpy(np.repeat(np.arange(len(batch)), batch.lengths))
        return autograd.as_scores(logs.new_zeros(len(batch)).index_add(0, owners, logs), batch)

    def codewords(self, batch: Batch) -> IndexArray:
        network = self.network("mixture")
        return recursions.most_probable(network.densities(batch), len(batch.frames), network.chain.starts[0])

    def score_codewords(self, codewords: IndexArray, offsets: IndexArray) -> Float64Array:
        chain = self.decoding().chain
        rows = np.vstack([chain.within[0], chain.starts])
        return np.add.reduceat(rows[_before(codewords, offsets), codewords], offsets[:-1])


def _before(codewords: IndexArray, offsets: IndexArray) -> IndexArray:
    """The codeword before each, or -1 at the start of a sequence."""
    before = np.roll(codewords, 1)
    before[offsets[:-1]] = -1
    return before
