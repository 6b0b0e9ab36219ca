"""Layers whose starting weights come from a NumPy generator."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def uniform_weights(rng: np.random.Generator, n_out: int, n_in: int) -> nn.Parameter:
    """Starting weights. torch's own layers would draw them from its global generator."""
    return nn.Parameter(torch.from_numpy(rng.uniform(-1, 1, (n_out, n_in)) / math.sqrt(n_in)).float())


class Convolution(nn.Module):
    """A dilated convolution down the rows of (rows, channels), with zeros beyond both ends."""

    def __init__(
        self, rng: np.random.Generator, n_in: int, n_out: int, taps: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        self.taps, self.dilation = taps, dilation
        self.weight = uniform_weights(rng, n_out, taps * n_in)
        self.bias = nn.Parameter(torch.zeros(n_out, dtype=torch.float32))

    def convolve(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        # Seen as an image with its channels last, the rows reach the fastest kernels without a copy.
        image = x[None, None].permute(0, 3, 1, 2)
        weight = self.weight.view(len(self.weight), 1, self.taps, -1).permute(0, 3, 1, 2)
        reach = self.dilation * (self.taps // 2)
        out = functional.conv2d(image, weight, bias, padding=(0, reach), dilation=(1, self.dilation))
        return out.permute(0, 2, 3, 1).reshape(len(x), -1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.convolve(x, self.bias)


class TDNNLayer(Convolution):
    """A time-delay layer: a dilated convolution, batch normalisation and a ReLU."""

    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(
        self, rng: np.random.Generator, n_in: int, n_out: int, taps: int = 1, dilation: int = 1
    ) -> None:
        super().__init__(rng, n_in, n_out, taps, dilation)
        self.gain = nn.Parameter(torch.ones_like(self.bias))
        self.register_buffer("mean", torch.zeros_like(self.bias))
        self.register_buffer("variance", torch.ones_like(self.bias))

    def forward(self, x: torch.Tensor, track: bool = True) -> torch.Tensor:
        """Of the threads that share a training step, only one may `track` the running statistics."""
        mean, variance = (self.mean, self.variance) if track else (None, None)
        x = self.convolve(x, None)
        return functional.batch_norm(x, mean, variance, self.gain, self.bias, self.training, 0.05).relu_()
