"""The time-delay neural network (TDNN) behind the neural scorers, and its training."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from thmm_ext._progress import progress
from thmm_ext.inference.threads import in_parallel, stop_if_interrupted
from thmm_ext.neural.augmentation import FeatureAugmentation
from thmm_ext.neural.layers import Convolution, TDNNLayer
from thmm_ext.neural.minibatch import Minibatch
from thmm_ext.neural.optimizer import Optimizer
from thmm_ext.neural.threads import plain_modes, two_threads

Batches = Callable[[int, np.random.Generator], Iterator[Minibatch]]  # endless, of so many rows each

PART = 1024  # rows of a batch that one thread takes
MIN_BATCH = 128
MIN_STEPS = 60
LABEL_SMOOTHING, DROPOUT = 0.1, 0.1
DURATION_CODES = 16


@dataclass(frozen=True)
class Design:
    """A network's shape and its training, for ample data."""

    width: int
    dilations: tuple[int, ...]  # of the residual layers after the first; 0 means a single tap
    n_states: int  # left-right states of a label: equal parts of a segment, each a target
    head: str  # what scores a segment in training: nothing but its "frames", their "mean", or "neighbours"
    crop: int  # the most frames of one example
    batch: int  # rows a step
    epochs: float
    max_multiplications: float  # in all forward passes, which bounds the time whatever the data
    augmentation: FeatureAugmentation
    taps: int = 5  # of the first layer

    @property
    def gap(self) -> int:
        return max(2, *self.dilations)

    def sized(self, n_frames: int) -> Self:
        """Narrower, and with smaller batches, for little data."""
        share = 1 if n_frames >= 20_000 else 2 if n_frames >= 2000 else 4
        batch = self.batch if n_frames >= 50_000 else max(self.batch // (2 * share), MIN_BATCH)
        return replace(self, width=max(self.width // share, 32), batch=batch)


_STRONG = FeatureAugmentation(1.5, 0.3, 0.3, 0, 0.3, 0.5, 0.4, 0.4, 0.2)
DESIGNS = {
    "segments": Design(
        128, (1, 2, 4), 3, "neighbours", 200, 2048, 24, 1.2e12, FeatureAugmentation(1, 0.25, 0.25, 0.25)
    ),
    "frames": Design(256, (0, 0), 1, "frames", 8, 2048, 8, 1e12, FeatureAugmentation()),
    "shape": Design(64, (2, 4, 8), 6, "mean", 200, 1024, 20, 1.2e11, _STRONG),
}


class TDNN(nn.Module):
    @plain_modes()
    def __init__(self, design: Design, n_features: int, n_classes: int, rng: np.random.Generator) -> None:
        super().__init__()
        width, self.design = design.width, design
        residual = [TDNNLayer(rng, width, width, 3 if step else 1, step or 1) for step in design.dilations]
        self.trunk = nn.ModuleList([TDNNLayer(rng, n_features, width, design.taps), *residual])
        self.frame_head = Convolution(rng, width, n_classes * design.n_states)
        if design.head == "neighbours":
            self.embedding = TDNNLayer(rng, design.n_states * width + DURATION_CODES, width)
            self.neighbours = nn.ModuleList(TDNNLayer(rng, width, width, 3) for _ in range(3))
            self.segment_head = Convolution(rng, width, n_classes)

    def forward(self, batch: Minibatch, track: bool = True) -> torch.Tensor:
        """(rows, width). It never sees a boundary, so it serves recognition too."""
        x = self.trunk[0](batch.frames, track) * batch.mask
        for layer in list(self.trunk)[1:]:
            x = torch.addcmul(x, layer(x, track), batch.mask)
        return x

    def segments(
        self,
        hidden: torch.Tensor,
        batch: Minibatch,
        rng: np.random.Generator | None = None,
        track: bool = True,
    ) -> torch.Tensor:
        """(segments, classes) logits from each segment's parts and length, and three segments on either side."""

        def dropped(x: torch.Tensor) -> torch.Tensor:
            if rng is None:
                return x
            kept = rng.random(x.shape, np.float32) >= DROPOUT
            return x * torch.from_numpy(kept / np.float32(1 - DROPOUT))

        mask, n, k = batch.segment_mask, len(batch.segment_mask), self.design.n_states
        parts = _means(hidden, batch.segments * k + batch.targets % k, n * k).view(n, -1)
        lengths = torch.bincount(batch.segments, minlength=n)[:, None].float()
        duration = (4 * lengths.log() - 2 - torch.arange(DURATION_CODES)).clamp(-1, 1)  # a thermometer code
        x = self.embedding(torch.cat([dropped(parts), duration], 1) * mask, track) * mask
        for layer in self.neighbours:
            x = torch.addcmul(x, layer(dropped(x), track), mask)
        return self.segment_head(dropped(x))

    def loss(self, batch: Minibatch, rng: np.random.Generator, track: bool) -> torch.Tensor:
        hidden, n, n_states = self(batch, track), len(batch.segment_mask), self.design.n_states
        logits = self.frame_head(hidden)
        loss = _cross_entropy(logits, batch.targets)
        if self.design.head == "frames":
            return loss
        if self.design.head == "mean":
            logits = _means(logits.view(len(logits), -1, n_states).logsumexp(2), batch.segments, n)
        else:
            logits = self.segments(hidden, batch, rng, track)
        labels = torch.full((n,), -1).index_put_((batch.segments,), batch.targets // n_states)
        return loss + _cross_entropy(logits, labels)

    @plain_modes()
    def fit(
        self, batches: Batches, n_frames: int, effort: float, rng: np.random.Generator, rate_scale: float = 1
    ) -> None:
        """Train for `effort` times the design's budget for `n_frames`, with the learning rates times `rate_scale`."""
        design = self.design
        weights = sum(weight.numel() for weight in (*self.trunk.parameters(), *self.frame_head.parameters()))
        most = design.max_multiplications / weights / design.batch
        passes = design.epochs * n_frames / design.batch
        steps = max(round(effort * min(passes, most)), round(MIN_STEPS * rate_scale))
        hidden = [layer.weight for layer in self.modules() if isinstance(layer, TDNNLayer)]
        optimizer = Optimizer(self.parameters(), hidden, steps, rate_scale)
        generators = rng.spawn(max(design.batch // PART, 1))
        parts = [batches(design.batch // len(generators), own) for own in generators]

        def gradients(part: int) -> tuple[torch.Tensor, ...]:
            with torch.enable_grad():
                loss = self.loss(next(parts[part]), generators[part], part == 0)
                return torch.autograd.grad(loss, optimizer.parameters)

        self.train()
        with two_threads() as run:
            for _ in progress(range(steps), "network", hidden=in_parallel()):
                stop_if_interrupted()
                optimizer.step(*run(gradients, range(len(generators))), run=run)
        self.eval()


def _means(x: torch.Tensor, groups: torch.Tensor, n: int) -> torch.Tensor:
    totals = x.new_zeros(n, x.shape[1]).index_add_(0, groups, x)
    return totals / torch.bincount(groups, minlength=n).clamp(min=1)[:, None]


def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    total = functional.cross_entropy(
        logits, targets, ignore_index=-1, reduction="sum", label_smoothing=LABEL_SMOOTHING
    )
    return total / (targets >= 0).sum().clamp(min=1)
