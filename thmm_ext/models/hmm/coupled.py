"""A chain of states joined to the chains of components inside them."""

import numpy as np
import torch

from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.hmm.chain import Chain
from thmm_ext.inference.statistics import Statistics
from thmm_ext.inference.updates import STARVED
from thmm_ext.models.hmm.fixed import FixedTransitions
from thmm_ext.models.markov.transitions import ComponentTransitions, Transitions
from thmm_ext.parameters.record import Parameters
from thmm_ext.parameters.update import Update


class CoupledTransitions(Transitions):
    """Each state is a block of the chain. One that has no `inner` transitions is a single substate."""

    def __init__(
        self, outer: FixedTransitions, inner: list[ComponentTransitions], shared: bool, one_codebook: bool
    ) -> None:
        self.outer, self.inner, self.shared, self.one_codebook = outer, inner, shared, one_codebook
        self.sizes = np.ones(outer.n, np.int64)
        self.sizes[[own.block for own in inner]] = [own.size for own in inner]
        if shared and (len(set(self.sizes)) > 1 or sum(own.memory for own in inner) < outer.n):
            raise ValueError(
                "With shared=True every state must be a TemporalGMM with the same number of components."
            )

    def check(self, parameters: Parameters) -> None:
        for part in (self.outer, *self.inner):
            part.check(parameters)

    def chain(self, parameters: Parameters) -> Chain:
        plain, n, k = self.outer.chain(parameters), self.outer.n, self.sizes.max()
        within, entry = np.full((n, k, k), -np.inf), np.full((n, k), -np.inf)
        within[:, 0, 0] = entry[:, 0] = 0
        for own in self.inner:
            entry[own.block, : own.size], within[own.block, : own.size, : own.size] = own.logs(parameters)
        tables = (
            plain.starts.T + entry,
            np.broadcast_to(plain.ends.T, entry.shape),
            plain.within[0],
            within,
            entry,
        )
        return Chain(self.sizes, *tables, self.shared, plain.shortest, self.one_codebook)

    def state_counts(self, counts: Statistics) -> list[Float64Array]:
        """Those of `starts`, `edges` and `ends`."""
        return [counts["starts"].sum(axis=1), counts["switch"], counts["ends"].sum(axis=1)]

    def collect(self, counts: Statistics, update: Update) -> None:
        self.outer.count(*self.state_counts(counts), update=update)
        visits = counts["starts"].sum(axis=1) + counts["switch"].sum(axis=0)
        for own in self.inner:
            if visits[own.block] > STARVED * visits.sum():
                own.collect(counts, update)

    def tables(self, tensors: list[torch.Tensor], chain: Chain) -> list[torch.Tensor]:
        return [table for part in (self.outer, *self.inner) for table in part.tables(tensors, chain)]

    def gradients(self, counts: Statistics) -> list[Float64Array]:
        return self.state_counts(counts) + [table for own in self.inner for table in own.gradients(counts)]
