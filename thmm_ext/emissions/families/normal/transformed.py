"""Stock LogNormals and HalfNormals, which are Gaussians of the frames after a change."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from pomegranate.distributions import HalfNormal, LogNormal

from thmm_ext.emissions.emission_set import emission_set
from thmm_ext.emissions.families.normal.full import Normals
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group
from thmm_ext.emissions.window import Window
from thmm_ext.inference.batch import FLOAT64, FloatArray
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Node, Parameters, Scope
from thmm_ext.parameters.update import Update


class Transformed(Group):
    """A node's one part is the Gaussian."""

    @staticmethod
    def changed(frames: Frames) -> Frames:
        return frames

    def __init__(self, nodes: Sequence[Node], names: list[str], parameters: Parameters) -> None:
        super().__init__(nodes, names, parameters)
        self.inner = emission_set([node.parts[0] for node in nodes], names, parameters)

    @classmethod
    def group_of(cls, node: Node, parameters: Parameters) -> tuple[type[Group], Hashable]:
        return cls, node.parts[0].kind.group_of(node.parts[0], parameters)

    def load(self, parameters: Parameters) -> None:
        self.inner = self.inner.at(parameters)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Any:
        return self.inner.accumulate(sums, self.changed(frames), weights)

    def statistics(self, sums: Any, dtype: np.dtype) -> Any:
        return self.inner.statistics(sums, dtype)

    def collect(self, statistics: Any, update: Update) -> None:
        self.inner.collect(statistics, update)


class LogNormals(Transformed):
    """Gaussians of log x. As in pomegranate, the density is that of log x."""

    DISTRIBUTIONS = (LogNormal,)

    @classmethod
    def read(cls, module: Any, reader: Reader, scope: Scope) -> Node:
        return Node(
            cls, scope, {}, {}, (Normals.node(module, reader, scope._replace(typical_variance=None)),)
        )

    @staticmethod
    def changed(frames: Frames) -> Frames:
        if (wrong := frames.values <= 0).any():
            row, feature = np.argwhere(wrong)[0]
            raise ValueError(
                f"{frames.place(row)} holds {frames.values[row, feature]}; a LogNormal needs x > 0."
            )
        return Frames(np.log(frames.as_type(FLOAT64)), frames.gaps, place=frames.place)

    @classmethod
    def placeholders(cls, node: Node, frames: Frames, parameters: Parameters) -> dict[int, Any]:
        return super().placeholders(node, cls.changed(frames), parameters)

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        return self.inner.evaluate(self.changed(frames), dtype, stride)

    def tracked(self, tensors: list[torch.Tensor], window: Window) -> torch.Tensor:
        logs = torch.where(window.values.isnan(), math.nan, window.values.nan_to_num(1.0).log())
        return self.inner.tracked(tensors, window._replace(values=logs))

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return np.exp(self.inner.draw(column, n, past, rng))


class HalfNormals(Transformed):
    """Gaussians about 0. As in pomegranate, a frame's density is doubled once."""

    DISTRIBUTIONS = (HalfNormal,)

    @classmethod
    def read(cls, module: Any, reader: Reader, scope: Scope) -> Node:
        reader.slot(module, "means", scope, None, inertia=1.0)
        return Node(cls, scope, {}, {}, (Normals.node(module, reader, scope),))

    @classmethod
    def placeholders(cls, node: Node, frames: Frames, parameters: Parameters) -> dict[int, Any]:
        mirrored = Frames(np.vstack([frames.values, -frames.values]), frames.gaps)
        zeros = {node.parts[0].slots["means"]: np.zeros(frames.values.shape[1])}
        return super().placeholders(node, mirrored, parameters) | zeros

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        rows = self.inner.evaluate(frames, dtype, stride)
        rows[~np.isnan(frames.values).all(axis=1), : self.n_columns] += np.log(2)
        return rows

    def tracked(self, tensors: list[torch.Tensor], window: Window) -> torch.Tensor:
        seen = ~window.values.isnan().all(dim=1, keepdim=True)
        return self.inner.tracked(tensors, window) + math.log(2) * seen.double()

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return np.abs(self.inner.draw(column, n, past, rng))
