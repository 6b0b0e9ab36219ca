"""Means and covariances of emissions, where they have a closed form."""

from typing import Any, NamedTuple

import numpy as np
from pomegranate import distributions as dist
from pomegranate.gmm import GeneralMixtureModel

from thmm_ext.emissions import gaussians, stock
from thmm_ext.emissions.stack import NormalStack, members
from thmm_ext.emissions.temporal import AutoregressiveNormal
from thmm_ext.inference.batch import Float64Array


class Linear(NamedTuple):
    """With probability `weight`, x = bias + slopes @ past + noise of covariance `covs`."""

    weight: float
    bias: Float64Array  # (d,)
    slopes: Float64Array  # (d, order * d), latest first
    covs: Float64Array  # (d, d)


def _of_symbols(probs: Float64Array) -> tuple[Float64Array, Float64Array]:
    symbols = np.arange(probs.shape[1])
    return probs @ symbols, probs @ symbols**2 - (probs @ symbols) ** 2


_MEAN_AND_VARIANCE: dict[type, Any] = {
    dist.Bernoulli: lambda probs: (probs, probs * (1 - probs)),
    dist.Categorical: _of_symbols,
    dist.Exponential: lambda scales: (scales, scales**2),
    dist.Gamma: lambda shapes, rates: (shapes / rates, shapes / rates**2),
    dist.Poisson: lambda lambdas: (lambdas, lambdas),
    dist.Uniform: lambda mins, maxs: ((mins + maxs) / 2, (maxs - mins) ** 2 / 12),
}


def linear_forms(emissions: list[Any], known: int) -> list[list[Linear] | None]:
    """For each column, its mixture of linear forms after `known` complete frames, or None if it has none."""
    return [form for emission in emissions for form in _forms(emission, known)]


def _forms(emission: Any, known: int) -> list[list[Linear] | None]:
    kind = type(emission)
    if isinstance(emission, GeneralMixtureModel):
        parts = linear_forms(members(emission.distributions), known)
        pairs = zip(stock.values(emission.priors), parts, strict=True)
        pooled = [one._replace(weight=prior * one.weight) for prior, part in pairs for one in part or ()]
        return [None if None in parts else pooled]
    if kind is AutoregressiveNormal:
        if known < emission.order:
            return _forms(emission.initial, known)
        bias, slopes, covs = map(stock.values, (emission.bias, emission.coefficients, emission.covs))
        return [[Linear(1.0, bias, np.hstack(list(slopes)), _square(covs))]]
    if kind in (dist.Normal, NormalStack):
        means, covs = gaussians.read(emission, "a Normal", emission.covariance_type == "full")
    elif kind in _MEAN_AND_VARIANCE:
        own = {name: stock.values(tensor) for name, tensor in stock.own_parameters(emission).items()}
        means, covs = (moment[None] for moment in _MEAN_AND_VARIANCE[kind](**own))
    else:
        return [None]
    none = np.empty((means.shape[1], 0))
    return [[Linear(1.0, mean, none, _square(cov))] for mean, cov in zip(means, covs, strict=True)]


def _square(covs: Float64Array) -> Float64Array:
    return covs if covs.ndim == 2 else np.diag(covs)
