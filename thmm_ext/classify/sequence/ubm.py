"""The universal background model (UBM), and class models that share its components."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pomegranate.gmm import GeneralMixtureModel

from thmm_ext.classify.errors import naming
from thmm_ext.classify.sequence.data import ClassData, checked_source
from thmm_ext.classify.sequence.per_class import as_ours, class_seeds, fit_one, holds_symbols
from thmm_ext.emissions import stock
from thmm_ext.inference.batch import Float64Array
from thmm_ext.models.base import SequenceModel, quietly
from thmm_ext.models.markov.model import MarkovModel
from thmm_ext.parameters.modules import copied, members
from thmm_ext.training.effort import briefly
from thmm_ext.training.sources import Source, largest_values


def fit_ubm(model: Any, given: Any, data: ClassData, largest: Float64Array, seed: Any) -> SequenceModel:
    """`given` is a trained model, sequences to train one on, None for those of all classes, or True for a sample."""
    with naming("the background"), quietly():
        if given is True:
            given = replace(data.pooled.sample(), numbers=None)
        if not isinstance(given, torch.nn.Module):
            source = data.pooled if given is None else checked_source(given, data.n_features, data.columns)
            if given is not None and holds_symbols(model):
                largest = np.maximum(largest, largest_values(source))
            return fit_one(model, source, largest, class_seeds(model, seed, 1)[0])
        background = as_ours(given)
        background._record()  # for its error, if the model is not trained
        if background.d != data.n_features:
            raise ValueError(f"The model has {background.d} features, but X has {data.n_features}.")
        return background


def check_codebook(model: SequenceModel) -> None:
    if not isinstance(model, MarkovModel) or holds_symbols(model):
        raise ValueError(
            "shared_codebook needs a TemporalGMM or TemporalHMM over frames. A discrete model's codebook is "
            "its Quantizer, and any model can be tied to a background with adapt=True."
        )


def fit_on_codebook(background: SequenceModel, source: Source) -> SequenceModel:
    """A copy of the UBM that keeps its components, with weights and transitions fitted to one class."""
    model = copied(background)
    _freeze_components(model)
    with briefly():
        return model.fit(source)


def _freeze_components(module: Any) -> None:
    if not isinstance(module, MarkovModel | GeneralMixtureModel):
        return stock.set_frozen(module, True)
    if getattr(module, "temporal", False):
        module.priors.frozen = True  # they choose the codewords
    for part in members(module.distributions):
        _freeze_components(part)
