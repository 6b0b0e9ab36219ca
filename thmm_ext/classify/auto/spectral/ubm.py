"""A universal background model (UBM) of full Gaussians, whose means and weights are adapted to each class by MAP.

A frame is shared equally among its nearest components whatever its class. Training is then one pass, and a
class's log-likelihood ratio to the background is linear in the frame.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from thmm_ext.classify.auto.spectral.passband import Passband
from thmm_ext.inference.batch import Float64Array, FloatArray, IndexArray
from thmm_ext.inference.threads import parallel_map
from thmm_ext.neural.threads import one_thread
from thmm_ext.training.clustering import cluster

NEAREST = 4
RELEVANCE = 4.0  # MAP's relevance factor
DIRECTIONS = 48  # principal components, in which nearness is measured
RIDGE = 0.002
SAMPLE, BLOCK = 60_000, 16_384


@dataclass
class AdaptedUBM:
    spread: Tensor  # (features, features): the covariance of all frames
    projection: Tensor  # (features, directions)
    centres: Tensor  # (components, directions)
    means: Tensor  # (components, features)
    covariances: Tensor  # (components, features, features), within a class
    shares: Tensor  # (components,)
    offsets: Tensor  # (components, classes, features): each class's mean less the component's; half precision
    log_shares: Tensor  # (components, classes): each class's weight over the component's

    @classmethod
    def fit(
        cls, frames: FloatArray, labels: IndexArray, copies: int, size: int, rng: np.random.Generator
    ) -> Self:
        """Train `size` components on frames that hold each recording `copies` times."""
        x, width = torch.from_numpy(frames), frames.shape[1]
        with one_thread():
            some = x[rng.permutation(len(x))[:SAMPLE]]
            spread = some.T.cov(correction=0) + RIDGE * torch.eye(width, dtype=x.dtype)
            variances, axes = torch.linalg.eigh(spread)
            # Half whitened: the few loud directions would otherwise decide alone.
            projection = axes[:, -DIRECTIONS:] / variances[-DIRECTIONS:] ** 0.25
            points = (some @ projection).numpy()
        clusters = cluster(points, min(size, len(points)), rng)
        centroids = [points[clusters == k].mean(axis=0) for k in np.unique(clusters)]
        centres = torch.from_numpy(np.array(centroids))
        members = _members(x, projection, centres)
        n_classes, weight = int(labels.max()) + 1, 1 / (copies * min(NEAREST, len(centres)))

        def component(rows: Tensor) -> tuple[Tensor, ...]:
            with one_thread():
                own, classes = x[rows], torch.from_numpy(labels)[rows]
                own -= (mean := own.sum(0) / max(len(own), 1))
                counts, offsets = _adapted(own, classes, n_classes, weight)
                own -= offsets[classes]
                return mean, own.T @ own, counts, offsets.half()

        found = parallel_map(component, members)
        with one_thread():
            means, scatters, counts, offsets = map(torch.stack, zip(*found, strict=True))
            sizes = counts.sum(1)[:, None, None] / weight
            # A component with few frames is shrunk toward the pooled covariance.
            covariances = (scatters + width * scatters.sum(0) / sizes.sum()) / (sizes + width)
            covariances += RIDGE * torch.eye(width, dtype=x.dtype)
            shares = (counts.sum(1) + 1e-3) / counts.sum()
            log_shares = _log_shares(counts, shares)
        return cls(spread, projection, centres, means, covariances, shares, offsets, log_shares)

    def with_classes(self, frames: FloatArray, labels: IndexArray, copies: int) -> Self:
        """A copy in which these classes follow the others."""
        x, classes, n_classes = torch.from_numpy(frames), torch.from_numpy(labels), int(labels.max()) + 1
        weight = 1 / (copies * min(NEAREST, len(self.centres)))
        members = _members(x, self.projection, self.centres)
        with one_thread():
            found = [
                _adapted(x[rows] - mean, classes[rows], n_classes, weight)
                for rows, mean in zip(members, self.means, strict=True)
            ]
            counts, offsets = map(torch.stack, zip(*found, strict=True))
            log_shares = torch.cat([self.log_shares, _log_shares(counts, self.shares)], 1)
            return replace(self, offsets=torch.cat([self.offsets, offsets.half()], 1), log_shares=log_shares)

    def ratios(self, frames: FloatArray, lengths: IndexArray, band: Passband) -> Float64Array:
        """(sequences, classes): the mean log-likelihood ratio of each sequence's features inside `band`."""
        with one_thread():
            projection, weights, biases = self._marginal(band)
            x = torch.from_numpy(frames[:, band.mask()[:-1]])
            owners = torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths))
            totals = x.new_zeros(len(lengths), biases.shape[1])
            members = _members(x, projection, self.centres)
            for rows, weight, bias in zip(members, weights, biases, strict=True):
                if len(rows):
                    totals.index_add_(0, owners[rows], torch.addmm(bias, x[rows], weight))
        return totals.numpy().astype(np.float64) / (min(NEAREST, len(self.centres)) * lengths[:, None])

    @cached_property
    def _marginals(self) -> dict[Passband, tuple[Tensor, Tensor, Tensor]]:
        return {}

    def _marginal(self, band: Passband) -> tuple[Tensor, Tensor, Tensor]:
        """The projection, and each component's linear discriminants, for the features inside `band` alone."""
        if (found := self._marginals.get(band)) is None:
            inside = torch.from_numpy(np.flatnonzero(band.mask()[:-1]))
            # The features outside are replaced by their regression on those inside.
            cross = self.spread[inside]
            projection = torch.linalg.solve(cross[:, inside], cross @ self.projection)
            offsets = self.offsets[:, :, inside].float().mT
            factors = torch.linalg.cholesky(self.covariances[:, inside][:, :, inside])
            weights = torch.cholesky_solve(offsets, factors)
            biases = self.log_shares - (weights * (offsets / 2 + self.means[:, inside, None])).sum(1)
            found = self._marginals[band] = projection, weights, biases
        return found


def _members(x: Tensor, projection: Tensor, centres: Tensor) -> tuple[Tensor, ...]:
    """For each component, the frames that have it among their nearest."""
    n = min(NEAREST, len(centres))

    def nearest(block: Tensor) -> Tensor:
        with one_thread():
            closeness = torch.addmm(-centres.square().sum(1) / 2, block @ projection, centres.T)
            return closeness.topk(n, sorted=False).indices

    chosen = torch.cat(parallel_map(nearest, x.split(BLOCK))).numpy().ravel().astype(np.int16)
    rows = torch.from_numpy(np.argsort(chosen, kind="stable") // n)
    return rows.split(np.bincount(chosen, minlength=len(centres)).tolist())


def _adapted(centred: Tensor, classes: Tensor, n_classes: int, weight: float) -> tuple[Tensor, Tensor]:
    """Each class's count of frames in a component, and the offset of its mean."""
    counts = weight * torch.bincount(classes, minlength=n_classes).to(centred.dtype)
    sums = weight * centred.new_zeros(n_classes, centred.shape[1]).index_add_(0, classes, centred)
    return counts, sums / (counts[:, None] + RELEVANCE)


def _log_shares(counts: Tensor, shares: Tensor) -> Tensor:
    prior = RELEVANCE / 4 * len(shares)
    return ((counts / shares[:, None] + prior) / (counts.sum(0) + prior)).log()
