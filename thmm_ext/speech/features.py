"""Mel cepstra with energy and deltas: Kaldi's MFCCs, computed for a block of frames at a time."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, Self, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray
from scipy import fft, sparse

from thmm_ext._extras import require
from thmm_ext.speech.audio import MAX_RATE, Samples, StrPath, check_amplitude, read_audio, to_float

Frames = NDArray[np.float32]
Item = TypeVar("Item")
Result = TypeVar("Result")

_PRE_EMPHASIS = 0.97
_LIFTER = 22
_FULL_SCALE = 32768  # energies are in squared steps of 16-bit audio, as in Kaldi and HTK
# About the level of 16-bit rounding noise. A floor at machine epsilon would put digital silence so far from
# every recorded sound that a few such frames would decide an utterance's score.
_ENERGY_FLOOR = 1.0
_BLOCK = 256  # frames whose spectra fit in the cache


@dataclass(frozen=True)
class FrontEnd:
    """Settings that turn a recording into frames. `FrontEnd(**dataclasses.asdict(f))` equals `f`.

    Frame `t` stands for the time from `t * hop` to `(t + 1) * hop`, and its window starts at `t * hop`,
    as in the aligners (HTK, Kaldi, Sphinx) that make most label files. The last windows reflect the audio.
    A frame's values are the log energy and cepstra 1 to `n_cepstra - 1`, then each order of deltas.
    """

    sample_rate: int = 16_000
    window: float = 0.025  # seconds
    hop: float = 0.010  # seconds
    n_cepstra: int = 13  # the energy included
    n_mels: int = 26
    delta_order: int = 2
    normalize_energy: bool = False  # measure energy from the utterance's loudest frame
    subtract_mean: bool = True

    def __post_init__(self) -> None:
        self._check("sample_rate", Integral, 1000, MAX_RATE)
        self._check("window", Real, 16 / self.sample_rate, 1)
        self._check("hop", Real, 0.001, self.window)
        self._check("n_mels", Integral, 3, 256)
        self._check("n_cepstra", Integral, 1, self.n_mels)
        self._check("delta_order", Integral, 0, 4)

    def _check(self, name: str, kind: Any, low: float, high: float) -> None:
        value = getattr(self, name)
        if not (isinstance(value, kind) and low <= value <= high):
            number = "a whole number" if kind is Integral else "a time in seconds"
            raise ValueError(
                f"FrontEnd's {name} is {value!r}, but must be {number} from {low:g} to {high:g}."
            )
        object.__setattr__(self, name, int(value) if kind is Integral else float(value))  # for JSON

    @classmethod
    def speaker(cls, sample_rate: int = 8_000) -> Self:
        """Tran's 26 values: 12 cepstra and normalised energy from 32 ms windows, with deltas."""
        return cls(sample_rate, window=0.032, delta_order=1, normalize_energy=True, subtract_mean=False)

    @classmethod
    def phone(cls, sample_rate: int = 16_000) -> Self:
        """Leutnant and Haeb-Umbach's 39 values, with two orders of deltas, less the utterance's mean."""
        return cls(sample_rate)

    @classmethod
    def auto(cls, sample_rate: int = 16_000, segments: bool = False) -> Self:
        """The 40 values that `thmm_ext.auto` does best with, from 40 mel bands.

        For whole recordings they are the log energy and 39 cepstra, left as they are, since each of its models
        takes its own view of them. For `segments` they are the first 20 and their deltas, less the mean.
        """
        if segments:
            return cls(sample_rate, n_cepstra=20, n_mels=40, delta_order=1)
        return cls(sample_rate, window=0.032, n_cepstra=40, n_mels=40, delta_order=0, subtract_mean=False)

    @property
    def n_features(self) -> int:
        return self.n_cepstra * (self.delta_order + 1)

    @property
    def _hop_samples(self) -> int:
        return round(self.hop * self.sample_rate)

    def to_frames(self, seconds: ArrayLike) -> NDArray[np.int64]:
        """The frame boundary nearest to each time."""
        # The nudge sends a time half way between two boundaries the same way however it was rounded.
        position = np.asarray(seconds, np.float64) * self.sample_rate / self._hop_samples
        return np.floor(position + 0.5 + 1e-6).astype(np.int64)

    def to_seconds(self, frames: ArrayLike) -> NDArray[np.float64]:
        """The time at which each frame starts."""
        return np.asarray(frames, np.float64) * self._hop_samples / self.sample_rate

    def __call__(self, source: StrPath | ArrayLike, name: StrPath = "the recording") -> Frames:
        """Give `(T, n_features)` frames for a file, or for mono samples that are at `sample_rate`.

        Float samples have full scale 1. `name` stands for the samples in error messages.
        """
        if isinstance(source, str | os.PathLike):
            return self(read_audio(source, self.sample_rate).samples, source)
        samples = to_float(np.asarray(source))
        if samples.ndim != 1:
            raise ValueError(f"{name}: the samples have shape {samples.shape}. Give one channel, shape (n,).")
        if len(samples) < round(self.window * self.sample_rate):
            raise ValueError(
                f"{name}: {1000 * len(samples) / self.sample_rate:.1f} ms is too short for one window of "
                f"{1000 * self.window:g} ms. Give a longer recording or leave it out."
            )
        check_amplitude(samples, name)
        orders = [self._cepstra(samples)]
        if self.normalize_energy:
            orders[0][:, 0] -= orders[0][:, 0].max()
        for _ in range(self.delta_order):
            orders.append(_deltas(orders[-1]))
        frames = np.hstack(orders)
        if self.subtract_mean:
            frames -= frames.mean(axis=0, dtype=np.float64).astype(np.float32)
        return frames

    def many(self, paths: Iterable[StrPath], n_threads: int | None = None) -> list[Frames]:
        """The frames of each file, in order."""
        return map_in_threads(self, paths, n_threads)

    def _cepstra(self, samples: Samples) -> Frames:
        hop, width = self._hop_samples, round(self.window * self.sample_rate)
        taper, banks = _filters(self.sample_rate, width, self.n_mels)
        n_frames = (len(samples) + hop // 2) // hop
        cepstra = np.empty((n_frames, self.n_cepstra), np.float32)
        padded = np.zeros((min(_BLOCK, n_frames), 2 * (banks.shape[1] - 1)), np.float32)
        for first in range(0, n_frames, _BLOCK):
            rows = cepstra[first : first + _BLOCK]
            start = first * hop
            stretch = _mirrored(samples, start, start + (len(rows) - 1) * hop + width) * _FULL_SCALE
            windows = sliding_window_view(stretch, width)[::hop]
            centred = windows - windows.mean(axis=1, keepdims=True)
            shaped = padded[: len(rows), :width]
            np.multiply(centred[:, :-1], -_PRE_EMPHASIS, out=shaped[:, 1:])
            shaped[:, 0] = -_PRE_EMPHASIS * centred[:, 0]
            shaped += centred
            shaped *= taper
            spectra = fft.rfft(padded[: len(rows)])
            # A sparse product keeps BLAS, whose own threads would fight with ours, out of the front end.
            mel = banks @ (np.square(spectra.real) + np.square(spectra.imag)).T
            rows[:] = fft.dct(np.log(np.maximum(mel, _ENERGY_FLOOR)), axis=0, norm="ortho")[
                : self.n_cepstra
            ].T
            rows[:, 0] = np.log(np.maximum(np.einsum("tn,tn->t", centred, centred), _ENERGY_FLOOR))
        cepstra *= (1 + _LIFTER / 2 * np.sin(np.pi * np.arange(self.n_cepstra) / _LIFTER)).astype(np.float32)
        return cepstra


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], n_threads: int | None = None
) -> list[Result]:
    """Map in order. An error or Ctrl-C drops the work that has not started."""
    if n_threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        n_threads = min(cores, 4)  # decoding holds the GIL for part of its time, so more only wait
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(function, items))


@lru_cache(maxsize=8)
def _filters(sample_rate: int, width: int, n_mels: int) -> tuple[Samples, sparse.csr_array]:
    """Kaldi's Hamming window, `(width,)`, and its mel filters, `(n_mels, spectrum bins)`."""
    kaldi = require("kaldi_native_fbank", "speech")
    framing, mel = kaldi.FrameExtractionOptions(), kaldi.MelBanksOptions()
    framing.samp_freq = sample_rate
    framing.frame_length_ms = 1000 * (width + 0.5) / sample_rate  # Kaldi rounds down
    framing.window_type = "hamming"
    mel.num_bins = n_mels
    banks = np.asarray(kaldi.MelBanks(mel, framing, 1.0).get_matrix(), np.float32)
    return np.asarray(kaldi.FeatureWindowFunction(framing).window, np.float32), sparse.csr_array(banks)


def _mirrored(samples: Samples, start: int, stop: int) -> Samples:
    """`samples[start:stop]`, reflected where that runs past the end."""
    return np.concatenate([samples[start:stop], samples[::-1][: max(0, stop - len(samples))]])


def _deltas(values: Frames) -> Frames:
    """The slope of a line fitted to the five frames around each, the first and last being repeated."""
    x = np.concatenate([values[:1], values[:1], values, values[-1:], values[-1:]])
    return (x[3:-1] - x[1:-3] + 2 * (x[4:] - x[:-4])) / np.float32(10)
