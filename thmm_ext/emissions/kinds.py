"""Which group evaluates which emission."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from pomegranate import distributions as dist
from pomegranate.gmm import GeneralMixtureModel
from torch.nn.utils.parametrize import type_before_parametrizations

from thmm_ext.emissions import gaussians, stock
from thmm_ext.emissions.affine import Autoregressions, FullNormals
from thmm_ext.emissions.conditional import ConditionalEmission
from thmm_ext.emissions.custom import Custom
from thmm_ext.emissions.diagonal import DiagonalNormals
from thmm_ext.emissions.families import SAMPLERS, Families
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group
from thmm_ext.emissions.history import CategoricalHistory, SymbolHistories
from thmm_ext.emissions.nested import Builder, ByFeature, Folded, OnLogs, Routed
from thmm_ext.emissions.stack import NormalStack, members
from thmm_ext.emissions.tables import Categoricals, SymbolChains
from thmm_ext.emissions.temporal import AutoregressiveNormal, TemporalCategorical


def is_mixture(module: Any) -> bool:
    """Whether this is a mixture with no memory."""
    return isinstance(module, GeneralMixtureModel) and not getattr(module, "temporal", False)


def kind_of(leaf: Any) -> tuple[type[Group], Hashable]:
    """The leaf's group, and what else leaves must share to be in the same one. Subclasses are their own kind."""
    kind = type_before_parametrizations(leaf)
    if kind in (dist.Normal, NormalStack, dist.LogNormal, dist.HalfNormal):
        group = FullNormals if leaf.covariance_type == "full" and leaf.d != 1 else DiagonalNormals
        outer = {dist.LogNormal: OnLogs, dist.HalfNormal: Folded}.get(kind)
        return (group, None) if outer is None else (outer, group)
    if kind is AutoregressiveNormal:
        return Autoregressions, leaf.order
    if kind is TemporalCategorical:
        return SymbolChains, leaf.n_symbols
    if kind is CategoricalHistory:
        return SymbolHistories, (leaf.order, leaf.n_symbols)
    if kind is dist.Categorical:
        return Categoricals, leaf.n_keys
    if kind is dist.IndependentComponents:
        return ByFeature, None
    if kind in SAMPLERS and getattr(leaf, "covariance_type", "diag") != "full":
        return Families, kind
    return Custom, leaf.order if isinstance(leaf, ConditionalEmission) else 0


def make_group(kind: tuple[type[Group], Any], leaves: list[Any], names: list[str], build: Builder) -> Group:
    """`build` makes one group of any emissions, for those that hold others."""
    group, detail = kind
    if issubclass(group, OnLogs):
        return group(detail(leaves, names))
    if group is ByFeature:
        return ByFeature(leaves, names, build)
    if group is Autoregressions:
        return Routed(group(leaves, names), build, whole_frames=False)
    if group is Custom and detail:
        return Routed(Custom(leaves, names, detail), build, whole_frames=True)
    return group(leaves, names)


def allocate(module: Any, frames: Frames) -> None:
    """Give placeholder parameters to whatever lacks them in an emission."""
    if stock.is_initialized(module):
        return
    n_features, group = frames.values.shape[1], kind_of(module)[0]
    if is_mixture(module):
        for member in members(module.distributions):
            allocate(member, frames)
        if module.priors is None:
            stock.assign_priors(module, np.full(module.k, 1 / module.k))
        stock.mark_initialized(module, n_features)
    elif group is ByFeature:
        for i, part in enumerate(module.distributions):
            allocate(part, frames.feature(i))
        stock.mark_initialized(module, n_features)
    elif group is OnLogs:
        gaussians.allocate(module, OnLogs.logs(frames))
    elif group is Folded:
        gaussians.allocate(module, Frames(np.vstack([frames.values, -frames.values]), frames.gaps))
        stock.assign_normal(module, np.zeros(n_features), stock.values(module.covs))
    else:
        group.allocate(module, frames)
        if isinstance(module, ConditionalEmission) and group not in (SymbolChains, SymbolHistories):
            allocate(module.initial, frames)
            module.d = n_features
