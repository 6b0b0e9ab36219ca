"""Stock IndependentComponents: each feature's distributions are evaluated together, by their own family."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pomegranate.distributions import IndependentComponents

from thmm_ext.emissions.emission_set import Composite, emission_set
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import read_emission, widened
from thmm_ext.emissions.window import Window
from thmm_ext.inference.batch import Float64Array, FloatArray
from thmm_ext.parameters.modules import inertia_of
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Node, Parameters, Scope


def _of_feature(values: tuple[float, ...] | None, i: int) -> tuple[float, ...] | None:
    return values[i : i + 1] if values and len(values) > 1 else values


class ByFeature(Composite):
    DISTRIBUTIONS = (IndependentComponents,)

    @classmethod
    def read(cls, module: Any, reader: Reader, scope: Scope) -> Node:
        parts, inertia = [], max(scope.inertia, inertia_of(module))
        for i, (part, inner) in enumerate(reader.members(module, scope)):
            floors: Any = {
                name: _of_feature(getattr(scope, name), i) for name in ("min_variance", "typical_variance")
            }
            parts.append(
                read_emission(
                    part,
                    reader,
                    inner._replace(
                        inertia=inertia, feature=i if scope.feature is None else scope.feature, **floors
                    ),
                )
            )
        reader.settled.append((module, node := Node(cls, scope, {}, {}, tuple(parts))))
        return node

    @classmethod
    def placeholders(cls, node: Node, frames: Frames, parameters: Parameters) -> dict[int, Any]:
        each = (
            part.kind.placeholders(part, frames.feature(i), parameters) for i, part in enumerate(node.parts)
        )
        return {slot: value for values in each for slot, value in values.items()}

    @classmethod
    def most_symbols(cls, node: Node, feature: int, parameters: Parameters) -> float:
        parts = node.parts[feature : feature + 1]
        return parts[0].kind.most_symbols(parts[0], 0, parameters) if parts else 0

    def __init__(self, nodes: Sequence[Node], names: list[str], parameters: Parameters) -> None:
        super().__init__(nodes, names, parameters)
        self.groups = {
            str(i): emission_set(parts, [f"feature {i} of {name}" for name in names], parameters)
            for i, parts in enumerate(zip(*(node.parts for node in nodes), strict=True))
        }

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        each = (group.evaluate(frames.feature(int(i)), dtype, 0) for i, group in self.groups.items())
        total: Any = sum(rows[:, : self.n_columns] for rows in each)
        return widened(total, dtype, stride)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> dict[str, Any]:
        sums = sums or {}
        for i in self.groups:
            self._add(sums, i, frames.feature(int(i)), weights)
        return sums

    def tracked(self, tensors: list[torch.Tensor], window: Window) -> torch.Tensor:
        each = [group.tracked(tensors, window.feature(int(i))) for i, group in self.groups.items()]
        return torch.stack(each).sum(dim=0)

    def tails(self, frames: Frames, joint: bool) -> Float64Array:
        each = [group.tails(frames.feature(int(i)), joint) for i, group in self.groups.items()]
        return np.concatenate(each, axis=3)

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return np.hstack(
            [
                group.draw(column, n, None if past is None else past[:, :, i : i + 1], rng)
                for i, group in enumerate(self.groups.values())
            ]
        )
