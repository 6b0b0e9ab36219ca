"""Stock pomegranate models as ours, and back. The model that is given is never changed or shared."""

from typing import Any

import numpy as np
from pomegranate.bayes_classifier import BayesClassifier
from pomegranate.bayesian_network import BayesianNetwork
from pomegranate.distributions import Categorical, ConditionalCategorical, HalfNormal, LogNormal, ZeroInflated
from pomegranate.factor_graph import FactorGraph
from pomegranate.gmm import GeneralMixtureModel
from pomegranate.hmm import DenseHMM, SparseHMM
from pomegranate.markov_chain import MarkovChain

from thmm_ext.emissions import stock
from thmm_ext.emissions.conditional import ConditionalEmission
from thmm_ext.emissions.families.symbols.chain import TemporalCategorical
from thmm_ext.emissions.families.symbols.history import CategoricalHistory
from thmm_ext.inference.batch import Float64Array
from thmm_ext.models.base import SequenceModel
from thmm_ext.models.gmm import TemporalGMM
from thmm_ext.models.hmm.model import TemporalHMM
from thmm_ext.parameters.modules import as_parameter, copied, walk
from thmm_ext.parameters.probabilities import TOLERANCE
from thmm_ext.training.effort import AUTO

NOT_OVER_FRAMES = (BayesClassifier, BayesianNetwork, FactorGraph, ConditionalCategorical)
SCORED_OTHERWISE = {
    LogNormal: "scores the density of log x, not of x. Convert a model of Normals on the logs instead",
    HalfNormal: "doubles a Gaussian's density once, however many features there are, and also where x < 0",
    ZeroInflated: "gives it no log_probability",
}


def from_pomegranate(model: Any, **options: Any) -> SequenceModel:
    """A copy of a stock model, fitted or not, as one of ours with the same likelihood.

    A DenseHMM, SparseHMM or MarkovChain becomes a TemporalHMM. A GeneralMixtureModel becomes a TemporalGMM
    whose rows all equal its weights, and any other distribution one of independent frames. `options` go to
    our constructor, in place of those carried over. `tol` is not carried over, since ours is for each frame.
    """
    if not isinstance(model, stock.Distribution) or isinstance(model, NOT_OVER_FRAMES):
        raise ValueError(
            f"A {type(model).__name__} is not a model of sequences or of frames. Give a DenseHMM, SparseHMM, "
            "GeneralMixtureModel, MarkovChain or distribution."
        )
    return _converted(copied(model), options).to(model.device)


def _converted(model: Any, options: dict[str, Any]) -> SequenceModel:
    if isinstance(model, SequenceModel):
        return model.set_params(**options) if options else model
    if isinstance(model, DenseHMM | SparseHMM):
        return _from_hmm(model, options)
    if isinstance(model, GeneralMixtureModel):
        priors = None if model.priors is None else stock.values(model.priors).astype(np.float64)
        return TemporalGMM(list(model.distributions), priors=priors, **_carried(model) | options)
    if isinstance(model, MarkovChain):
        return TemporalHMM([_from_chain(model)], **options)
    options.setdefault("temporal", False)
    return TemporalGMM([model], **options)


def _carried(model: Any) -> dict[str, Any]:
    seed = model.random_state
    if isinstance(seed, np.random.RandomState):
        seed = int(seed.randint(2**31))
    return _holding(model) | {"max_iter": int(model.max_iter), "verbose": model.verbose, "random_state": seed}


def _holding(model: Any) -> dict[str, Any]:
    return {"inertia": float(model.inertia), "frozen": bool(model.frozen)}


def _from_hmm(model: Any, options: dict[str, Any]) -> TemporalHMM:
    if not model.distributions:
        raise ValueError(f"This {model.name} has no states. Add its distributions first.")
    starts, edges, ends = stock.chain_of(model)
    # Stock models never check their rows, and their inertia leaves rows that do not sum to 1.
    sums = edges.sum(axis=1)
    misses = np.minimum(np.abs(sums - 1), np.abs(sums + (0 if ends is None else ends) - 1))
    normalized = bool(max(misses.max(), abs(starts.sum() - 1)) <= TOLERANCE)
    own = {name: getattr(model, name) for name in ("sample_length", "return_sample_paths")}
    chain: dict[str, Any] = {"edges": edges, "starts": starts, "ends": ends, "normalized": normalized}
    return TemporalHMM(list(model.distributions), **_carried(model) | own | chain | options)


def _from_chain(model: Any) -> Any:
    order, parts, holding = int(model.k), model.distributions, _holding(model)
    if order == 0:
        return parts[0] if parts else Categorical(**holding)
    if not parts or not all(map(stock.is_initialized, parts)):
        sizes = model.n_categories
        return CategoricalHistory(order, n_symbols=None if sizes is None else int(max(sizes)), **holding)
    first = stock.values(parts[0].probs).astype(np.float64)
    n = max(first.shape[1], *(max(table.shape) for part in parts[1:] for table in part.probs))
    features = [
        np.vstack(
            [_widened(table, n) for table in [own, *(stock.values(part.probs[i]) for part in parts[1:])]]
        )
        for i, own in enumerate(first)
    ]
    if order == 1 and len(features) == 1:
        return TemporalCategorical(features[0][1:], features[0][0], **holding)
    return CategoricalHistory(order, np.stack(features), **holding)


def _widened(table: Float64Array, n: int) -> Float64Array:
    """A table's rows over n symbols. A history that it lacks cannot occur, so any row will do there."""
    rows = np.pad(table.astype(np.float64), [(0, n - size) for size in table.shape]).reshape(-1, n)
    return np.where(rows.any(axis=1, keepdims=True), rows, 1 / n)


def to_pomegranate(model: Any) -> DenseHMM | GeneralMixtureModel:
    """A float64 stock copy of a fitted TemporalHMM or TemporalGMM that has no temporal part.

    A DenseHMM must have `ends`, so `ends=None` becomes 1 for every state. That keeps the likelihood, but the
    stock `sample` needs proper ones. A stock mixture scores frames, and ours their sum over a sequence.
    """
    if not isinstance(model, TemporalHMM | TemporalGMM):
        raise ValueError(f"pomegranate has no model like a {type(model).__name__}.")
    if model._record().input_choices:
        raise ValueError("Parts of this model depend on inputs, which no stock model takes.")
    model._record().network()
    model, done = copied(model), dict[int, Any]()
    if isinstance(model, TemporalGMM):
        return _settled(_plain(model, "this model", done), model.device)
    if model.max_duration is not None:
        raise ValueError("This model has explicit durations, which a DenseHMM cannot hold.")
    states = [_plain(state, f"state {j}", done) for j, state in enumerate(model.distributions)]
    n, names = model.k, ("max_iter", "sample_length", "return_sample_paths")
    options = _holding(model) | {name: getattr(model, name) for name in names}
    if options["max_iter"] == AUTO:
        del options["max_iter"]
    dense = DenseHMM(states, np.eye(n), np.eye(n)[0], np.ones(n), **options)
    for name in ("starts", "edges", "ends"):
        if (logs := getattr(model, name)) is not None:
            setattr(dense, name, as_parameter(stock.values(logs)))
    return _settled(dense, model.device)


def _plain(part: Any, name: str, done: dict[int, Any]) -> Any:
    """The stock form of one emission. `done` keeps ties."""
    if id(part) in done:
        return done[id(part)]
    if not isinstance(part, GeneralMixtureModel):
        for inner in walk(part):
            if isinstance(inner, ConditionalEmission):
                raise ValueError(
                    f"{name} holds a {type(inner).__name__}, which depends on earlier frames. "
                    "No stock model can hold it."
                )
            for kind, how in SCORED_OTHERWISE.items():
                if isinstance(inner, kind):
                    raise ValueError(
                        f"{name} holds a {type(inner).__name__}, so a stock model would give other scores: "
                        f"pomegranate {how}."
                    )
        return part
    priors = stock.values(part.priors)
    if isinstance(part, TemporalGMM) and part.temporal:
        rows = np.exp(np.vstack([stock.values(part.edges), stock.values(part.starts)]))
        if np.ptp(rows, axis=0).max() > 1e-12 or part.scoring == "chain":
            raise ValueError(
                f"{name} is a TemporalGMM, whose component depends on the one before. No stock model can "
                "hold it; train with temporal=False for one that converts."
            )
        priors = rows[-1]
    components = [_plain(one, f"component {k} of {name}", done) for k, one in enumerate(part.distributions)]
    done[id(part)] = GeneralMixtureModel(components, priors / priors.sum(), **_holding(part))
    return done[id(part)]


def _settled(model: Any, device: Any) -> Any:
    model.double().to(device)
    for part in walk(model):
        stock.refresh(part)
    return model
