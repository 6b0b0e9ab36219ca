"""Subclasses of the chains of symbols that bring methods of their own."""

from typing import Any

import numpy as np
import torch

from thmm_ext.emissions.adapter import Adapter, Unsummarized
from thmm_ext.emissions.compiled import CompiledEmission
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.window import Window
from thmm_ext.inference.batch import FloatArray
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Node, Parameters, Scope
from thmm_ext.parameters.update import Update


class OverriddenChains(Adapter):
    """A chain's own table serves in place of an `initial`. Frames with a gap, or with one in their past, go to
    the inherited methods, so that the subclass's never see a boundary."""

    @classmethod
    def read(cls, module: Any, reader: Reader, scope: Scope) -> Node:
        node = cls.node(module, reader, scope, reader.get(module, "order"))
        node.settings["symbols"] = True
        return node

    @classmethod
    def placeholders(cls, node: Node, frames: Frames, parameters: Parameters) -> dict[int, Any]:
        parameters.modules[node.settings["module"]]._fill(frames)
        return {}

    def _inputs(self, frames: Frames) -> tuple[Any, Frames, tuple[FloatArray, ...]]:
        return slice(None), frames, (frames.values, frames.past(self.order))

    def _log_density(self, leaf: Any, *inputs: torch.Tensor) -> torch.Tensor:
        X, past = inputs
        out = X.new_zeros(len(X))
        for cls, rows in _routes(leaf, X, past):
            out[rows] = torch.as_tensor(cls.log_probability(leaf, X[rows], past[rows])).to(out)
        return out

    def _summarize(self, leaf: Any, inputs: tuple[torch.Tensor, ...], weights: torch.Tensor) -> None:
        X, past = inputs
        for cls, rows in _routes(leaf, X, past):
            cls.summarize(leaf, X[rows], past[rows], sample_weight=weights[rows])

    def estimate(self, statistics: Unsummarized, update: Update) -> None:
        for k, number in self.trained.items():
            update.modules[number]._within = self.nodes[k].scope, update
        try:
            super().estimate(statistics, update)
        finally:
            for number in set(self.trained.values()):
                del update.modules[number]._within

    def draw_with(
        self, column: int, n: int, past: FloatArray | None, inputs: Frames | None, rng: np.random.Generator
    ) -> FloatArray:
        assert past is not None
        lost, drawn = np.isnan(past[:, : self.order]).any(axis=(1, 2)), np.empty((n, past.shape[2]))
        inherited = self.leaves[column]._group().draw_with
        for draw, own, rows in ((inherited, 0, lost), (super().draw_with, column, ~lost)):
            if rows.any():
                drawn[rows] = draw(own, int(rows.sum()), past[rows], None, rng)
        return drawn

    def tracked(self, tensors: list[torch.Tensor], window: Window) -> torch.Tensor:
        inputs = window.values, window.past[:, : self.order]
        logs = [self._log_density(leaf, *(part.to(leaf.device) for part in inputs)) for leaf in self.leaves]
        return torch.stack(logs, dim=1).cpu()


def _routes(leaf: Any, X: torch.Tensor, past: torch.Tensor) -> list[tuple[Any, torch.Tensor]]:
    """The classes whose methods take these frames, and the rows of each."""
    lost = X.isnan().any(dim=1) | past.isnan().flatten(1).any(dim=1)
    return [(cls, rows) for cls, rows in ((CompiledEmission, lost), (type(leaf), ~lost)) if rows.any()]
