"""Stock IndependentComponents: each feature's distributions are evaluated together, by their own family."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from pomegranate.distributions import IndependentComponents
from scipy.linalg import block_diag

from thmm_ext.emissions.emission_set import Composite, emission_set
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group, Linear, base_kind, read_emission, widened
from thmm_ext.emissions.window import Window
from thmm_ext.inference.batch import Float64Array, FloatArray
from thmm_ext.parameters.modules import inertia_of
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Node, Parameters, Scope


def _of_feature(values: tuple[float, ...] | None, i: int) -> tuple[float, ...] | None:
    return values[i : i + 1] if values and len(values) > 1 else values


def _spans(members: list[Any]) -> list[tuple[int, int]]:
    """The first feature of each part, and how many it has: one, or as many as a Multinomial is repeated for."""
    spans: list[tuple[int, int]] = []
    for i, part in enumerate(members):
        if i and part is members[i - 1] and base_kind(type(part)).SPANS_FEATURES:
            spans[-1] = spans[-1][0], spans[-1][1] + 1
        else:
            spans.append((i, 1))
    return spans


def _parts(node: Node) -> Iterator[tuple[Node, slice]]:
    """Each part, and its features."""
    first = 0
    for part in node.parts:
        yield part, slice(first, first := first + part.scope.n_features)


class ByFeature(Composite):
    DISTRIBUTIONS = (IndependentComponents,)

    @classmethod
    def read(cls, module: Any, reader: Reader, scope: Scope) -> Node:
        parts: list[Node] = []
        inertia, members = max(scope.inertia, inertia_of(module)), reader.members(module, scope)
        for i, n in _spans([part for part, _ in members]):
            part, inner = members[i]
            floors: Any = {
                name: _of_feature(getattr(scope, name), i) for name in ("min_variance", "typical_variance")
            }
            feature = i if scope.feature is None else scope.feature
            inner = inner._replace(inertia=inertia, feature=feature, n_features=n, **floors)
            parts.append(read_emission(part, reader, inner))
        reader.settled.append((module, node := Node(cls, scope, {}, {}, tuple(parts))))
        return node

    @classmethod
    def placeholders(cls, node: Node, frames: Frames, parameters: Parameters) -> dict[int, Any]:
        each = (part.kind.placeholders(part, frames.features(own), parameters) for part, own in _parts(node))
        return {slot: value for values in each for slot, value in values.items()}

    @classmethod
    def traits(cls, node: Node, values: FloatArray) -> FloatArray:
        return np.hstack([part.kind.traits(part, values[:, own]) for part, own in _parts(node)])

    @classmethod
    def group_of(cls, node: Node, parameters: Parameters) -> tuple[type[Group], Hashable]:
        return cls, tuple(part.scope.n_features for part in node.parts)

    @classmethod
    def most_symbols(cls, node: Node, feature: int, parameters: Parameters) -> float:
        parts = [part for part, own in _parts(node) if own.start <= feature < own.stop]
        return parts[0].kind.most_symbols(parts[0], 0, parameters) if parts else 0

    def __init__(self, nodes: Sequence[Node], names: list[str], parameters: Parameters) -> None:
        super().__init__(nodes, names, parameters)
        self.features = {str(own.start): own for _, own in _parts(nodes[0])}
        self.groups = {
            i: emission_set(parts, [f"feature {i} of {name}" for name in names], parameters)
            for i, parts in zip(self.features, zip(*(node.parts for node in nodes), strict=True), strict=True)
        }

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        each = (
            group.evaluate(frames.features(self.features[i]), dtype, 0) for i, group in self.groups.items()
        )
        total: Any = sum(rows[:, : self.n_columns] for rows in each)
        return widened(total, dtype, stride)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> dict[str, Any]:
        sums = sums or {}
        for i in self.groups:
            self._add(sums, i, frames.features(self.features[i]), weights)
        return sums

    def tracked(self, tensors: list[torch.Tensor], window: Window) -> torch.Tensor:
        each = [group.tracked(tensors, window.features(self.features[i])) for i, group in self.groups.items()]
        return torch.stack(each).sum(dim=0)

    def tails(self, frames: Frames, joint: bool) -> Float64Array:
        each = [group.tails(frames.features(self.features[i]), joint) for i, group in self.groups.items()]
        return np.concatenate(each, axis=3)

    def draw_with(
        self, column: int, n: int, past: FloatArray | None, inputs: Frames | None, rng: np.random.Generator
    ) -> FloatArray:
        return np.hstack(
            [
                group.draw_with(
                    column, n, None if past is None else past[:, :, self.features[i]], inputs, rng
                )
                for i, group in self.groups.items()
            ]
        )

    def linear_forms(self, known: int) -> list[list[Linear] | None]:
        each = zip(*(group.linear_forms(known) for group in self.groups.values()), strict=True)
        return list(map(_side_by_side, each))


def _side_by_side(forms: Any) -> list[Linear] | None:
    """The moments of all the features, unless one is a mixture or depends on earlier frames."""
    if any(form is None or len(form) > 1 or form[0].slopes.size for form in forms):
        return None
    means = np.concatenate([form[0].bias for form in forms])
    return [Linear(1.0, means, np.empty((len(means), 0)), block_diag(*(form[0].covs for form in forms)))]
