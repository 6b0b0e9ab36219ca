"""Starting parameters for emissions, from a guess of the frames that belong to each."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from pomegranate.distributions import Categorical, IndependentComponents, Uniform
from pomegranate.gmm import GeneralMixtureModel

from thmm_ext.emissions import stock
from thmm_ext.emissions.conditional import ConditionalEmission
from thmm_ext.emissions.emission_set import emission_set
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Settings, widened
from thmm_ext.emissions.kinds import allocate
from thmm_ext.emissions.stack import members, size_of
from thmm_ext.emissions.tables import MOST_SYMBOLS
from thmm_ext.emissions.temporal import AutoregressiveNormal, TemporalCategorical
from thmm_ext.inference.batch import FLOAT64, Batch, Float64Array, FloatArray, IndexArray
from thmm_ext.training.clustering import cluster, points_of, transitions, windows_of

CHUNK = 4096


def holds_symbols(module: Any) -> bool:
    return any(isinstance(part, Categorical | TemporalCategorical) for part in stock.walk(module))


def lacks_size(module: Any) -> bool:
    """Whether this is a table of symbols that has not been told how many there are."""
    if isinstance(module, Categorical):
        return module.n_keys is None
    return isinstance(module, TemporalCategorical) and module.n_symbols is None


def count_symbols(module: Any, largest: Float64Array) -> None:
    """Give each table that lacks a size every symbol up to its features' `largest`."""
    if lacks_size(module) and (top := int(largest.max(initial=0))) < MOST_SYMBOLS:
        setattr(module, "n_keys" if isinstance(module, Categorical) else "n_symbols", top + 1)
    for i, part in enumerate(stock.parts(module)):
        count_symbols(part, largest[i : i + 1] if isinstance(module, IndependentComponents) else largest)


class Starter:
    """Gives parameters to whatever lacks them. Those that were given stay."""

    def __init__(self, batch: Batch, settings: Settings, rng: np.random.Generator) -> None:
        self.batch, self.rng, self.settings = batch, rng, replace(settings, starting=True)
        self.frames = Frames.of(batch)

    @cached_property
    def points(self) -> FloatArray:
        return points_of(self.batch)

    def start(self, emissions: list[Any], labels: IndexArray) -> None:
        """`labels` gives each frame's column among `emissions`, or -1."""
        leaves: list[Any] = []
        columns = np.full(len(labels), -1)
        self._assign(emissions, labels, leaves, columns)
        if not leaves:
            return
        firsts = np.cumsum([0, *map(size_of, leaves)])
        given = self._given(leaves)
        self._start_initials(leaves, firsts, columns)
        for leaf in leaves:
            allocate(leaf, self.frames)
        self._estimate(leaves, columns)
        for module, name, value in given:
            stock.assign(module, name, value)
            stock.refresh(module)

    def _assign(
        self, emissions: list[Any], labels: IndexArray, leaves: list[Any], columns: IndexArray
    ) -> None:
        """Split the frames of mixtures among their components, down to leaves that lack parameters."""
        first = 0
        mixtures: dict[Any, list[tuple[Any, int]]] = {}
        for emission in emissions:
            if isinstance(emission, GeneralMixtureModel):
                codebook = tuple(map(id, members(emission.distributions)))
                mixtures.setdefault(codebook, []).append((emission, first))
            elif not stock.is_initialized(emission):
                own = (labels >= first) & (labels < first + size_of(emission))
                columns[own] = labels[own] - first + sum(map(size_of, leaves))
                leaves.append(emission)
            first += size_of(emission)
        for users in mixtures.values():
            rows = np.flatnonzero(np.isin(labels, [column for _, column in users]))
            components, k = members(users[0][0].distributions), len(users[0][0].distributions)
            inner = np.full(len(labels), -1)
            if fresh := not all(map(stock.is_initialized, components)):
                symbols = holds_symbols(users[0][0])
                points = windows_of(self.batch, True, self.rng) if symbols else self.points
                inner[rows] = cluster(points[rows], k, self.rng)
                self._assign(components, inner, leaves, columns)
            for mixture, column in users:
                if mixture.priors is None:
                    counts = np.bincount(inner[labels == column], minlength=k) + 1 if fresh else np.ones(k)
                    stock.assign_priors(mixture, counts / counts.sum())
                if fresh and len(users) > 1 and getattr(mixture, "temporal", False) and mixture.edges is None:
                    # States on one codebook may differ in nothing but their chains.
                    own = transitions(np.where(labels == column, inner, -1), self.batch, k)
                    stock.assign(mixture, "edges", np.log(own))
                stock.mark_initialized(mixture, self.batch.n_features)

    @staticmethod
    def _given(leaves: list[Any]) -> list[tuple[Any, str, np.ndarray]]:
        ours = (AutoregressiveNormal, TemporalCategorical)
        return [
            (module, name, stock.values(tensor).copy())
            for leaf in leaves
            for module in stock.walk(leaf)
            if stock.is_stock(module) or type(module) in ours
            for name, tensor in stock.own_parameters(module).items()
        ]

    def _start_initials(self, leaves: list[Any], firsts: IndexArray, columns: IndexArray) -> None:
        owners = [
            (leaf, first)
            for leaf, first in zip(leaves, firsts, strict=False)
            if isinstance(leaf, ConditionalEmission) and not isinstance(leaf, TemporalCategorical)
        ]
        labels = np.full(len(columns), -1)
        for k, (leaf, first) in enumerate(owners):
            labels[rows := np.flatnonzero(columns == first)] = k
            if not stock.is_initialized(leaf.initial):
                chosen = self.rng.choice(
                    rows if len(rows) > 4 else len(columns), 4 * self.batch.n_features + 16
                )
                leaf.typical_frames = self.batch.frames[chosen].astype(np.float64)
        self.start([leaf.initial for leaf, _ in owners], labels)

    def _estimate(self, leaves: list[Any], columns: IndexArray) -> None:
        n, size = len(columns), sum(map(size_of, leaves))
        group = emission_set(leaves, ["an emission"] * size)
        dtype = self.batch.frames.dtype if group.holds_in_float32(self.batch.largest) else FLOAT64
        # Each leaf also gets a frame's worth of all the data, so that none is empty or rules a symbol out.
        shares = [
            0.0 if isinstance(leaf, Uniform) else max(1 / n, 0.05 / size * holds_symbols(leaf))
            for leaf in leaves
        ]
        rows = widened(
            np.vstack([np.eye(size), np.zeros(size)]) + np.repeat(shares, [*map(size_of, leaves)]), dtype
        )
        weights = self.batch.frame_weights()
        weights = (weights / weights.mean()).astype(dtype)
        sums = None
        for start in range(0, n, CHUNK):
            stop = min(start + CHUNK, n)
            own = rows.take(columns[start:stop], axis=0)
            if self.batch.weights is not None:
                own *= weights[start:stop, None]
            sums = group.accumulate(sums, Frames.of(self.batch, start, stop), own)
        group.update(group.statistics(sums, dtype), self.settings)
