"""The one small convolutional network behind the neural scorers, and its training."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from thmm_ext._progress import progress
from thmm_ext.classify.neural_inputs import Distortion, Stream
from thmm_ext.emissions.layers import Convolution, Layer, Optimizer, side_by_side
from thmm_ext.inference.threads import in_parallel, stop_if_interrupted

Batches = Callable[[int, np.random.Generator], Iterator[Stream]]  # endless, of so many rows each

PART = 1024  # rows of a batch that one thread takes
SMALLEST_BATCH = 128
FEWEST_STEPS = 60
SMOOTHING, DROPOUT = 0.1, 0.1
DURATION_CODES = 16


@dataclass(frozen=True)
class Design:
    """A network's shape and its training, for ample data."""

    width: int
    dilations: tuple[int, ...]  # of the residual layers after the first; 0 means a single tap
    cells: int  # equal parts of a segment, each a target of its own
    head: str  # what scores a segment in training: nothing but its "frames", their "mean", or "neighbours"
    crop: int  # the most frames of one example
    batch: int  # rows a step
    epochs: float
    most_work: float  # multiplications in all forward passes, which bounds the time whatever the data
    distortion: Distortion
    taps: int = 5  # of the first layer

    @property
    def gap(self) -> int:
        return max(2, *self.dilations)

    def sized(self, n_frames: int) -> Self:
        """Narrower, and with smaller batches, for little data."""
        share = 1 if n_frames >= 20_000 else 2 if n_frames >= 2000 else 4
        batch = self.batch if n_frames >= 50_000 else max(self.batch // (2 * share), SMALLEST_BATCH)
        return replace(self, width=max(self.width // share, 32), batch=batch)


class Network(nn.Module):
    def __init__(self, design: Design, n_features: int, n_classes: int, rng: np.random.Generator) -> None:
        super().__init__()
        width, self.design = design.width, design
        residual = [Layer(rng, width, width, 3 if step else 1, step or 1) for step in design.dilations]
        self.trunk = nn.ModuleList([Layer(rng, n_features, width, design.taps), *residual])
        self.frame_head = Convolution(rng, width, n_classes * design.cells)
        if design.head == "neighbours":
            self.embedding = Layer(rng, design.cells * width + DURATION_CODES, width)
            self.neighbours = nn.ModuleList(Layer(rng, width, width, 3) for _ in range(3))
            self.segment_head = Convolution(rng, width, n_classes)

    def forward(self, stream: Stream, track: bool = True) -> torch.Tensor:
        """(rows, width). It never sees a boundary, so it serves recognition too."""
        x = self.trunk[0](stream.frames, track) * stream.real
        for layer in list(self.trunk)[1:]:
            x = torch.addcmul(x, layer(x, track), stream.real)
        return x

    def segments(
        self, hidden: torch.Tensor, stream: Stream, rng: np.random.Generator | None = None, track: bool = True
    ) -> torch.Tensor:
        """(slots, classes) logits from each segment's parts and length, and three segments on either side."""

        def dropped(x: torch.Tensor) -> torch.Tensor:
            if rng is None:
                return x
            return x * torch.from_numpy(
                (rng.random(x.shape, np.float32) >= DROPOUT) / np.float32(1 - DROPOUT)
            )

        n, cells = len(stream.used), self.design.cells
        parts = _means(hidden, stream.slots * cells + stream.targets % cells, n * cells).view(n, -1)
        lengths = torch.bincount(stream.slots, minlength=n)[:, None].float()
        duration = (4 * lengths.log() - 2 - torch.arange(DURATION_CODES)).clamp(-1, 1)  # a thermometer code
        x = self.embedding(torch.cat([dropped(parts), duration], 1) * stream.used, track) * stream.used
        for layer in self.neighbours:
            x = torch.addcmul(x, layer(dropped(x), track), stream.used)
        return self.segment_head(dropped(x))

    def loss(self, stream: Stream, rng: np.random.Generator, track: bool) -> torch.Tensor:
        hidden, n, cells = self(stream, track), len(stream.used), self.design.cells
        logits = self.frame_head(hidden)
        loss = _cross_entropy(logits, stream.targets)
        if self.design.head == "frames":
            return loss
        if self.design.head == "mean":
            logits = _means(logits.view(len(logits), -1, cells).logsumexp(2), stream.slots, n)
        else:
            logits = self.segments(hidden, stream, rng, track)
        labels = torch.full((n,), -1).index_put_((stream.slots,), stream.targets // cells)
        return loss + _cross_entropy(logits, labels)

    def learn(
        self, batches: Batches, n_frames: int, effort: float, rng: np.random.Generator, pace: float = 1
    ) -> None:
        """Train for `effort` times the design's budget for `n_frames`, at `pace` times the usual rates."""
        design = self.design
        weights = sum(weight.numel() for weight in (*self.trunk.parameters(), *self.frame_head.parameters()))
        most = design.most_work / weights / design.batch
        passes = design.epochs * n_frames / design.batch
        steps = max(round(effort * min(passes, most)), round(FEWEST_STEPS * pace))
        hidden = [layer.weight for layer in self.modules() if isinstance(layer, Layer)]
        optimizer = Optimizer(self.parameters(), hidden, steps, pace)
        generators = rng.spawn(max(design.batch // PART, 1))
        parts = [batches(design.batch // len(generators), own) for own in generators]

        def gradients(part: int) -> tuple[torch.Tensor, ...]:
            with torch.enable_grad():
                loss = self.loss(next(parts[part]), generators[part], part == 0)
                return torch.autograd.grad(loss, optimizer.parameters)

        self.train()
        with side_by_side() as run:
            for _ in progress(range(steps), "network", hidden=in_parallel()):
                stop_if_interrupted()
                optimizer.step(*run(gradients, range(len(generators))), run=run)
        self.eval()


def _means(x: torch.Tensor, groups: torch.Tensor, n: int) -> torch.Tensor:
    totals = x.new_zeros(n, x.shape[1]).index_add_(0, groups, x)
    return totals / torch.bincount(groups, minlength=n).clamp(min=1)[:, None]


def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    total = functional.cross_entropy(
        logits, targets, ignore_index=-1, reduction="sum", label_smoothing=SMOOTHING
    )
    return total / (targets >= 0).sum().clamp(min=1)
