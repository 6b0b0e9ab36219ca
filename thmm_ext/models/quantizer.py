"""Frames to symbols, for the discrete models."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.cluster import KMeans
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits

from thmm_ext.emissions.frames import placeholder_moments
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import FLOAT64
from thmm_ext.inference.columns import UNNAMED, refuse_symbols
from thmm_ext.inference.densities import DiagonalBank
from thmm_ext.inference.threads import parallel_map
from thmm_ext.inference.validation import as_batch
from thmm_ext.training.sources import InMemory

CHUNK = 4096


class Quantizer(TransformerMixin, BaseEstimator):
    """Replace each frame by the number of its nearest k-means centre: (T, d) sequences become (T, 1) ones.

    With `standardize`, distances are in each feature's standard deviations. A frame is placed by the features
    that it has, and one that has none stays missing.
    """

    def __init__(self, n_symbols: int, standardize: bool = False, random_state: Any = None) -> None:
        self.n_symbols, self.standardize, self.random_state = n_symbols, standardize, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        k, batch = arguments.count("n_symbols", self.n_symbols), as_batch(X)
        refuse_symbols(batch.columns)
        frames = InMemory(batch).sample(max(100_000, 100 * k)).frames
        mean, variance = placeholder_moments(frames)
        scale = np.sqrt(variance) if self.standardize else np.ones_like(mean)
        points = np.nan_to_num((frames[~np.isnan(frames).all(axis=1)] - mean) / scale)
        if len(np.unique(points[:, 0])) < k and (distinct := len(np.unique(points, axis=0))) < k:
            raise ValueError(f"X has {distinct} distinct frames, fewer than the {k} symbols asked for.")
        seed = int(arguments.generator(self.random_state).integers(2**31))
        with threadpool_limits(1):  # its sums, and so its centres, depend on the thread count
            centres = KMeans(k, n_init=1, max_iter=50, random_state=seed).fit(points).cluster_centers_
        self.centres_, self.scale_, self.columns_ = centres * scale + mean, scale, batch.columns
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """`fit` and then `transform`, reading X once, so that it may be an iterator."""
        batch = as_batch(X)
        return self.fit(batch).transform(batch)

    def transform(self, X: Any) -> Any:
        """Arrays of symbols in the form of X: integers, or floats if a frame is missing."""
        check_is_fitted(self)
        batch = as_batch(X, len(self.scale_), columns=self.columns_ or UNNAMED)
        variances = np.broadcast_to(self.scale_**2, self.centres_.shape)
        bank = DiagonalBank(self.centres_, variances, FLOAT64, normalized=False)

        def nearest(start: int) -> np.ndarray:
            frames = batch.frames[start : start + CHUNK].astype(np.float64)
            return bank.densities(frames, batch.gaps, 0)[:, : len(self.centres_)].argmax(axis=1)

        symbols = np.concatenate(parallel_map(nearest, range(0, len(batch.frames), CHUNK)))[:, None]
        if batch.gaps and (missing := np.isnan(batch.frames).all(axis=1, keepdims=True)).any():
            symbols = np.where(missing, np.nan, symbols)
        if (layout := batch.layout) is not None and (layout.single or layout.rows is not None):
            return batch.unpack(symbols[:, 0]).rename("symbol") if layout.indexes else symbols[:, 0]
        return symbols.reshape(len(batch), -1, 1) if batch.stacked else np.split(symbols, batch.offsets[1:-1])
