"""Mel cepstra with energy and deltas: Kaldi's MFCCs, less any silence."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thmm_ext._cepstra import N_BANDS, Frames, to_cepstra
from thmm_ext.speech.activity import KINDS, STEADY, Activity, detect
from thmm_ext.speech.audio import MAX_RATE, Samples, StrPath, check_amplitude, read_audio, to_float
from thmm_ext.speech.spectra import Framing, mel_spectra

Item = TypeVar("Item")
Result = TypeVar("Result")


class Analysis(NamedTuple):
    """A recording's frames, and what is heard in it."""

    frames: Frames
    activity: Activity  # of all its frames, also those that were dropped

    @property
    def audible(self) -> Frames:
        """The frames, or none if nothing is heard."""
        return self.frames if self.activity.heard.any() else self.frames[:0]


@dataclass(frozen=True)
class FrontEnd:
    """Settings that turn a recording into frames. `FrontEnd(**dataclasses.asdict(f))` equals `f`.

    Frame `t` stands for the time from `t * hop` to `(t + 1) * hop`, and its window starts at `t * hop`,
    as in the aligners (HTK, Kaldi, Sphinx) that make most label files. The last windows reflect the audio.
    A frame's values are the log energy and cepstra 1 to `n_cepstra - 1`, then each order of deltas.

    `silence` says what becomes of silence and steady noise. "ignore" gives their frames but leaves them out of
    the mean, "drop" leaves them out altogether, and "keep" treats them as any others. What is not silence depends on
    `listens_for`: a "voice"; any "bursts" of sound, as of a clap; or, where a recording has none, a "steady"
    sound too, as of an engine. A recording in which nothing is heard gives all its frames.
    """

    sample_rate: int = 16_000
    window: float = 0.025  # seconds
    hop: float = 0.010  # seconds
    n_cepstra: int = 13  # the energy included
    n_mels: int = 26
    delta_order: int = 2
    normalize_energy: bool = False  # measure energy from the utterance's loudest frame
    subtract_mean: bool = True
    silence: str = "ignore"
    listens_for: str = STEADY
    invertible: bool = False  # a Hann window, no pre-emphasis, and the bands' total as the energy

    def __post_init__(self) -> None:
        self._check("sample_rate", Integral, 1000, MAX_RATE)
        self._check("window", Real, 16 / self.sample_rate, 1)
        self._check("hop", Real, 0.001, self.window)
        self._check("n_mels", Integral, 3, 256)
        self._check("n_cepstra", Integral, 1, self.n_mels)
        self._check("delta_order", Integral, 0, 4)
        for name, choices in (("silence", ("keep", "ignore", "drop")), ("listens_for", KINDS)):
            if getattr(self, name) not in choices:
                raise ValueError(
                    f"FrontEnd's {name} is {getattr(self, name)!r}, but must be one of {choices}."
                )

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
        """Tran's 26 values: 12 cepstra and normalised energy from 32 ms windows, with deltas. No silence."""
        return cls(
            sample_rate, 0.032, delta_order=1, normalize_energy=True, subtract_mean=False, silence="drop"
        )

    @classmethod
    def phone(cls, sample_rate: int = 16_000) -> Self:
        """Leutnant and Haeb-Umbach's 39 values, with two orders of deltas, less the speech's mean."""
        return cls(sample_rate)

    @classmethod
    def auto(cls, sample_rate: int = 16_000, segments: bool = False) -> Self:
        """The values that `thmm_ext.auto` does best with.

        For whole recordings they are the log energy and all cepstra of 128 mel bands, without silence. The
        classifier recovers the spectrum from them, to add noise to it in training. For `segments` they are 20
        from 40 bands and their deltas, less the mean.
        """
        if segments:
            return cls(sample_rate, n_cepstra=20, n_mels=40, delta_order=1)
        return cls(
            sample_rate,
            0.08,
            0.01,
            N_BANDS,
            N_BANDS,
            0,
            subtract_mean=False,
            silence="drop",
            invertible=True,
        )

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
        return self.analyze(source, name).frames

    def analyze(self, source: StrPath | ArrayLike, name: StrPath = "the recording") -> Analysis:
        """The frames, and where the recording has a voice or other sound."""
        if isinstance(source, str | os.PathLike):
            return self.analyze(read_audio(source, self.sample_rate).samples, source)
        samples = to_float(np.asarray(source))
        if samples.ndim != 1:
            raise ValueError(f"{name}: the samples have shape {samples.shape}. Give one channel, shape (n,).")
        if len(samples) < round(self.window * self.sample_rate):
            raise ValueError(
                f"{name}: {1000 * len(samples) / self.sample_rate:.1f} ms is too short for one window of "
                f"{1000 * self.window:g} ms. Give a longer recording or leave it out."
            )
        check_amplitude(samples, name)
        hop, width, dropping = (
            self._hop_samples,
            round(self.window * self.sample_rate),
            self.silence == "drop",
        )
        # With frames dropped none stands for a time, so padding can go, and windows can be centred on their hops.
        if dropping and len(trimmed := _without_padding(samples)) >= width:
            samples = trimmed
        framing = Framing(self.sample_rate, hop, width, (hop - width) // 2 if dropping else 0)
        cepstra = self._cepstra(samples, framing)
        if self.silence == "keep":
            activity = Activity.throughout(len(cepstra))
        else:
            activity = detect(samples, framing, self.listens_for)
        counted: Any = activity.heard if activity.heard.any() else slice(None)
        if dropping:
            cepstra, counted = cepstra[counted], slice(None)
        if self.normalize_energy:
            cepstra[:, 0] -= cepstra[counted, 0].max()
        orders = [cepstra]
        for _ in range(self.delta_order):
            orders.append(_deltas(orders[-1]))
        frames = np.hstack(orders)
        if self.subtract_mean:
            frames -= frames[counted].mean(axis=0, dtype=np.float64).astype(np.float32)
        return Analysis(frames, activity)

    def many(self, paths: Iterable[StrPath], n_threads: int | None = None) -> list[Frames]:
        """The frames of each file, in order."""
        return map_in_threads(self, paths, n_threads)

    def _cepstra(self, samples: Samples, framing: Framing) -> Frames:
        cepstra = np.empty((framing.n_frames(samples), self.n_cepstra), np.float32)
        for rows, mel, energy in mel_spectra(samples, framing, self.n_mels, kaldi=not self.invertible):
            cepstra[rows] = to_cepstra(np.log(mel), self.n_cepstra)
            cepstra[rows, 0] = np.log(energy)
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


def _without_padding(samples: Samples) -> Samples:
    sounding = samples != 0
    return samples[sounding.argmax() : len(samples) - sounding[::-1].argmax()]


def _deltas(values: Frames) -> Frames:
    """The slope of a line fitted to the five frames around each, the first and last being repeated."""
    x = np.concatenate([values[:1], values[:1], values, values[-1:], values[-1:]])
    return (x[3:-1] - x[1:-3] + 2 * (x[4:] - x[:-4])) / np.float32(10)
