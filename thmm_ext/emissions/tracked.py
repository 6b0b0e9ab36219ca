"""The emissions' log densities in plain torch, for gradients. The fast paths check the frames first."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from pomegranate import distributions as dist
from pomegranate.gmm import GeneralMixtureModel
from torch.nn.utils.parametrize import type_before_parametrizations

from thmm_ext.emissions import stock
from thmm_ext.emissions.conditional import ConditionalEmission
from thmm_ext.emissions.custom import log_density
from thmm_ext.emissions.families import SAMPLERS
from thmm_ext.emissions.history import CategoricalHistory, history_rows
from thmm_ext.emissions.stack import NormalStack, members
from thmm_ext.emissions.temporal import AutoregressiveNormal, TemporalCategorical
from thmm_ext.inference.autograd import patterns

NOTHING = -1e300  # stands for log 0 inside a sum, where -inf would make gradients NaN


class Window(NamedTuple):
    """Frames (n, d) and their pasts (n, order, d) on the CPU, with NaN for what is missing."""

    values: torch.Tensor
    past: torch.Tensor

    @classmethod
    def of(cls, frames: torch.Tensor, positions: np.ndarray, order: int) -> "Window":
        lags = np.arange(1, order + 1)
        rows = np.where(positions[:, None] >= lags, np.arange(len(frames))[:, None] - lags, -1)
        return cls(frames, torch.nn.functional.pad(frames, (0, 0, 0, 1), value=math.nan)[rows])

    def take(self, rows: torch.Tensor) -> "Window":
        return Window(self.values[rows], self.past[rows])

    def feature(self, i: int) -> "Window":
        return Window(self.values[:, i : i + 1], self.past[:, :, i : i + 1])


def log(probabilities: torch.Tensor) -> torch.Tensor:
    positive = probabilities > 0
    return torch.where(positive, torch.where(positive, probabilities, 1.0).log(), -math.inf)


def columns(emissions: list[Any], window: Window) -> torch.Tensor:
    """(frames, columns): a column for each emission, or for each Gaussian of a stack."""
    found: dict[int, list[torch.Tensor]] = {}
    for emission in emissions:
        if id(emission) in found:
            continue
        if isinstance(emission, NormalStack):
            pairs = zip(torch.tensor(emission.means), torch.tensor(emission.covs), strict=True)
            found[id(emission)] = [_gaussian(window.values, *pair) for pair in pairs]
        else:
            found[id(emission)] = [_density(emission, window)]
    return torch.stack([column for emission in emissions for column in found[id(emission)]], dim=1)


def _density(emission: Any, window: Window) -> torch.Tensor:
    kind, X = type_before_parametrizations(emission), window.values
    if isinstance(emission, GeneralMixtureModel):
        joint = columns(members(emission.distributions), window) + log(emission.priors.cpu())
        total = joint.clamp(min=NOTHING).logsumexp(dim=1)
        return torch.where(total > NOTHING / 2, total, -math.inf)
    if kind in (dist.Normal, dist.LogNormal):
        if kind is dist.LogNormal:
            X = torch.where(X.isnan(), math.nan, X.nan_to_num(1.0).log())
        return _gaussian(X, emission.means.cpu(), emission.covs.cpu())
    if kind is dist.HalfNormal:
        doubled = math.log(2) * (~X.isnan().all(dim=1)).double()
        return _gaussian(X, emission.means.cpu(), emission.covs.cpu()) + doubled
    if kind is dist.IndependentComponents:
        each = [_density(part, window.feature(i)) for i, part in enumerate(emission.distributions)]
        return torch.stack(each).sum(dim=0)
    if kind in (dist.Categorical, TemporalCategorical, CategoricalHistory):
        return _symbols(emission, kind, window)
    if isinstance(emission, ConditionalEmission):
        return _conditional(emission, kind is AutoregressiveNormal, window)
    if kind in SAMPLERS and X.isnan().any():
        each = [_own(stock.tracked_copy(emission, i), window.feature(i)) for i in range(X.shape[1])]
        return torch.stack(each).sum(dim=0)
    return _own(stock.tracked_copy(emission) if stock.is_stock(emission) else emission, window)


def _gaussian(X: torch.Tensor, means: torch.Tensor, covs: torch.Tensor) -> torch.Tensor:
    missing = X.isnan()
    errors = X.nan_to_num() - means
    if covs.ndim < 2:
        return -0.5 * torch.where(missing, 0.0, errors**2 / covs + (2 * math.pi * covs).log()).sum(dim=1)
    places, parts = [], []
    for rows, seen in patterns(missing.numpy()):
        root = torch.linalg.cholesky(((covs + covs.T) / 2)[seen][:, seen])
        white = torch.linalg.solve_triangular(root, errors[rows][:, seen].T, upper=False)
        parts.append(-0.5 * (white**2).sum(dim=0) - (math.sqrt(2 * math.pi) * root.diagonal()).log().sum())
        places.append(rows)
    return torch.cat(parts)[np.argsort(np.concatenate(places))]


def _symbols(emission: Any, kind: type, window: Window) -> torch.Tensor:
    if kind is dist.Categorical:
        tables, order = log(emission.probs)[:, None], 0
    elif kind is TemporalCategorical:
        tables, order = torch.vstack([emission.starts, emission.edges])[None], 1
    else:
        tables, order = emission.edges, emission.order
    rows = torch.from_numpy(history_rows(stock.values(window.past[:, :order]), tables.shape[2]))
    X = window.values.detach()
    logs = tables.cpu()[torch.arange(len(tables)), rows, X.nan_to_num().long()]
    return torch.where(X.isnan(), 0.0, logs).sum(dim=1)


def _conditional(emission: Any, gaussian: bool, window: Window) -> torch.Tensor:
    window = Window(window.values, window.past[:, : emission.order])
    lost = window.past.isnan().flatten(1).any(dim=1)
    if not gaussian:
        lost |= window.values.isnan().any(dim=1)
    out = torch.zeros(len(lost), dtype=torch.float64)
    for rows, density in (
        (lost, partial(_density, emission.initial)),
        (~lost, partial(_autoregression if gaussian else _own, emission)),
    ):
        if rows.any():
            out[rows] = density(window.take(rows))
    return out


def _autoregression(emission: Any, window: Window) -> torch.Tensor:
    means = torch.einsum("lij,nlj->ni", emission.coefficients.cpu(), window.past) + emission.bias.cpu()
    return _gaussian(window.values, means, emission.covs.cpu())


def _own(emission: Any, window: Window) -> torch.Tensor:
    """The emission's own code, on its own device, for the frames that are not missing."""
    rows = ~window.values.isnan().any(dim=1)
    out = torch.zeros(len(rows), dtype=torch.float64)
    if rows.any():
        inputs = window.take(rows)[: 1 + isinstance(emission, ConditionalEmission)]
        logs = log_density(emission, *(tensor.to(*stock.place_of(emission)) for tensor in inputs))
        out[rows] = torch.as_tensor(logs).to(out)
    return out
