"""The interface of a model's transitions, and those among the components of a mixture."""

import numpy as np
import torch

from thmm_ext.emissions import window
from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.hmm.chain import Chain
from thmm_ext.inference.statistics import Statistics
from thmm_ext.models.markov.stationary import StationaryRows, require_unique, stationary, tracked_stationary
from thmm_ext.parameters.probabilities import log
from thmm_ext.parameters.record import Node, Parameters
from thmm_ext.parameters.update import Rows, Update


class Transitions:
    """They know their slots, and hold no values. These ones are of a single state, and have none."""

    def check(self, parameters: Parameters) -> None:
        """Raise an error that names a table which is invalid."""

    def chain(self, parameters: Parameters) -> Chain:
        """The tables that the recursions take."""
        return Chain.plain(np.zeros(1), np.zeros((1, 1)))

    def collect(self, counts: Statistics, update: Update) -> None:
        """Hand the chain's expected counts to an M-step."""

    def tables(self, tensors: list[torch.Tensor], chain: Chain) -> list[torch.Tensor]:
        """The log probabilities that the chain is made of, in torch, from each slot's tensor."""
        return []

    def gradients(self, counts: Statistics) -> list[Float64Array]:
        """The log-likelihood's gradient by each of `tables`, which is how often each entry is expected."""
        return []


class ComponentTransitions(Transitions):
    """Among a mixture's components: by its `starts` and `edges` or, without `memory`, by its `priors`.

    They are a whole chain, or one block of a coupled one.
    """

    def __init__(self, node: Node, memory: bool = True, block: int = 0) -> None:
        self.node, self.memory, self.block = node, memory and "edges" in node.slots, block
        self.size = sum(part.size for part in node.parts)
        self.stationary = self.memory and node.settings["stationary"]
        self.varies = self.memory and "transition_slopes" in node.slots  # then `edges` is trained with those

    def check(self, parameters: Parameters) -> None:
        k, path = self.size, self.node.scope.path
        parameters.check_rows(self.node.slots["priors"], f"{path}priors", (k,), logs=False)
        if self.memory:
            parameters.check_rows(self.node.slots["edges"], f"{path}edges", (k, k))
        if self.stationary:
            require_unique(parameters.value(self.node, "edges"), f"{path}edges")
        elif self.memory:
            parameters.check_rows(self.node.slots["starts"], f"{path}starts", (k,))

    def logs(self, parameters: Parameters) -> tuple[Float64Array, Float64Array]:
        """Of the first component, (k,), and of each later one, (k, k)."""
        if self.memory:
            edges = parameters.value(self.node, "edges")
            return log(stationary(edges)) if self.stationary else parameters.value(self.node, "starts"), edges
        logs = log(parameters.value(self.node, "priors"))
        return logs, np.broadcast_to(logs[..., None, :], (*logs.shape, self.size))

    def chain(self, parameters: Parameters) -> Chain:
        return Chain.plain(*self.logs(parameters))

    def gradients(self, counts: Statistics) -> list[Float64Array]:
        j, k = self.block, self.size
        entered, moved = (
            counts["starts"][j, ..., :k] + counts["entry"][j, ..., :k],
            counts["within"][j, ..., :k, :k],
        )
        return [entered, moved] if self.memory else [entered + moved.sum(axis=-2)]

    def collect(self, counts: Statistics, update: Update) -> None:
        if self.memory:
            starts, edges = self.gradients(counts)
            priors, smoothing = update.old.value(self.node, "priors"), self.node.scope.smoothing
            if self.varies:
                if not self.stationary:
                    update.count(Rows(self.node.slots["starts"], True, smoothing, self.size * priors), starts)
            elif self.stationary:
                rows = StationaryRows(self.node.slots["edges"], True, smoothing, self.size * priors)
                update.count(rows, np.vstack([edges, starts]))
            else:
                update.count_chain(self.node, starts, edges, smoothing, priors)
        else:
            update.count(Rows(self.node.slots["priors"], logs=False), self.gradients(counts)[0])

    def tables(self, tensors: list[torch.Tensor], chain: Chain) -> list[torch.Tensor]:
        own = {name: tensors[slot] for name, slot in self.node.slots.items()}
        if self.stationary:
            own["starts"] = tracked_stationary(own["edges"])
        return [own["starts"], own["edges"]] if self.memory else [window.log(own["priors"])]
