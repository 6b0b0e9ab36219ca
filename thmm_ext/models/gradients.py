"""A chain model's log-likelihood as a function of its torch parameters and of the frames."""

from typing import Any

import numpy as np
import torch

from thmm_ext.emissions import tracked
from thmm_ext.emissions.nested import order_of
from thmm_ext.emissions.probabilities import log
from thmm_ext.emissions.stack import members
from thmm_ext.inference import autograd
from thmm_ext.inference.batch import Batch, Float64Array
from thmm_ext.models.network import Network


def densities(model: Any, emissions: list[Any], X: Any, batch: Batch) -> torch.Tensor:
    window = tracked.Window.of(autograd.tracked_frames(X, batch), batch.positions(), order_of(model))
    return tracked.columns(emissions, window)


def labelled(network: Network, batch: Batch, logs: torch.Tensor) -> torch.Tensor:
    return logs if batch.priors is None else logs + torch.from_numpy(log(batch.priors)[:, network.states])


def of_mixture(model: Any, X: Any, batch: Batch) -> torch.Tensor:
    """The scores of a TemporalGMM."""
    if model.scoring == "chain":
        codewords, owners = model.codewords(batch), np.repeat(np.arange(len(batch)), batch.lengths)
        before = np.where(batch.positions() > 0, np.roll(codewords, 1), -1)
        logs = torch.vstack([model.edges, model.starts]).cpu()[before, codewords]
        return autograd.as_scores(
            logs.new_zeros(len(batch)).index_add(0, torch.from_numpy(owners), logs), batch
        )

    def count(counts: Any) -> list[Float64Array]:
        starts, edges = counts.starts[0], counts.within[0]
        return [starts, edges] if model.temporal else [starts + edges.sum(axis=0)]

    network = model._decoding_network(batch)
    logs = labelled(network, batch, densities(model, members(model.distributions), X, batch))
    tables = [model.starts, model.edges] if model.temporal else [tracked.log(model.priors)]
    return autograd.chain_scores(network.chain, batch, logs, tables, count)
