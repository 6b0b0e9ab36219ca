"""Mel power spectra as they would be in another room, through another microphone or line, or in noise.

The sample rate is not known here. Frequencies are those of a rate between 8 and 16 kHz, which the random
ranges are wide enough to allow for.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage, signal

from thmm_ext._cepstra import N_BANDS
from thmm_ext.inference.batch import FloatArray

_PLACES = (np.arange(N_BANDS) + 1) / (N_BANDS + 1)
_HERTZ = 700 * np.expm1(_PLACES * np.log1p(5000 / 700))
_WIDTHS = (_HERTZ + 700) / (_HERTZ[0] + 700)  # of the bands, and so the spectrum of white noise
_RIPPLES = np.cos(np.pi * np.arange(1, 9)[:, None] * _PLACES) / np.arange(1, 9)[:, None] ** 0.7
_DECAY = np.log(1e6) / 100  # in nats a frame, of a room whose echoes fall by 60 dB in a second
_NOISE_FRAMES = 4096


@dataclass(frozen=True)
class Augmentation:
    """The probability of each change to a recording."""

    reverberation: float = 0  # of 0.1 to 0.9 s, from 12 dB below the direct sound to 6 dB above
    microphone: float = 0  # a smooth response of up to about 10 dB
    band_limit: float = 0  # a high-pass and a low-pass filter, as of a telephone
    noise: float = 0  # steady, of any smooth colour, `snr` dB below the recording
    snr: tuple[float, float] = (5, 28)

    def __call__(self, power: FloatArray, rng: np.random.Generator, step: int = 1) -> FloatArray:
        """A changed copy of (frames, bands), less any ends that the voice detector would lose in the noise.

        Each frame is the mean of `step` frames of 10 ms.
        """
        if rng.random() < self.reverberation:
            kept = np.float32(np.exp(-step * _DECAY / rng.uniform(0.1, 0.9)))
            echoes = signal.lfilter([1 - kept], [np.float32(1), -kept], power, axis=0)
            power = mixed(power, echoes * _ratio(rng.uniform(-12, 6)), rng, step)
        if rng.random() < self.microphone:
            power = power * _ratio(rng.uniform(0, 6) * _ripple(rng))
        if rng.random() < self.band_limit:
            low, high = rng.integers(N_BANDS // 4), N_BANDS - rng.integers(N_BANDS // 3)
            power = band_passed(power, int(low), int(high), rng, step)
        if rng.random() < self.noise:
            noise = steady_noise(power, rng.uniform(*self.snr), max(rng.uniform(-0.7, 2), 0), rng)
            audible = np.flatnonzero((power > 2 * noise).mean(axis=1) > 0.1)
            if step * len(audible) >= 8:
                power = power[max(audible[0] - 1, 0) : audible[-1] + 2]
            power = mixed(power, noise, rng, step)
        return power


def band_passed(power: FloatArray, low: int, high: int, rng: np.random.Generator, step: int) -> FloatArray:
    """Through Butterworth filters of random orders that pass the bands from `low` up to `high`."""
    loss = np.ones(N_BANDS)
    if low > 0:
        loss += (_HERTZ[low] / _HERTZ) ** (2 * rng.uniform(1.5, 8))
    if high < N_BANDS:
        loss += (_HERTZ / _HERTZ[high]) ** (2 * np.exp(rng.uniform(2, 5.5)))
    power = power / loss.clip(max=1e10).astype(np.float32)
    hiss = steady_noise(power, rng.uniform(30, 90), 0, rng)  # of whatever follows the filter
    return mixed(power, hiss, rng, step)


def steady_noise(power: FloatArray, snr: float, slope: float, rng: np.random.Generator) -> FloatArray:
    """(bands,): a spectrum `snr` dB below `power` that falls about as frequency ** -slope."""
    colour = _WIDTHS * (_HERTZ + 50) ** -slope * _ratio(rng.uniform(0, 4) * _ripple(rng))
    return (colour * (power.sum() / len(power) / colour.sum() / _ratio(snr))).astype(np.float32)


def mixed(power: FloatArray, added: FloatArray, rng: np.random.Generator, step: int) -> FloatArray:
    """|s + n|^2, where n is Gaussian with the mean power `added`."""
    rows = (rng.integers(_NOISE_FRAMES) + step * np.arange(len(power))) % _NOISE_FRAMES
    fading, interference = (table[rows] for table in _unit_noise(step))
    total = power + added * fading + np.sqrt(power) * np.sqrt(added) * interference
    return np.maximum(total, 0.03 * (power + added))


@cache
def _unit_noise(step: int) -> FloatArray:
    """|n|^2 and 2 Re n for noise of unit power. Windows and bands overlap, and a wide band varies less."""
    parts = np.random.default_rng(0).standard_normal((2, _NOISE_FRAMES, N_BANDS))
    parts = ndimage.gaussian_filter(parts, (0, 1.2, 0.7), mode="wrap")
    parts /= np.sqrt(2 * parts.var())
    fading = np.square(parts).sum(axis=0) ** _WIDTHS**-0.5
    tables = np.array([fading / fading.mean(axis=0), 2 * parts[0] / _WIDTHS**0.5], np.float32)
    return ndimage.uniform_filter1d(tables, step, axis=1, mode="wrap")


def _ripple(rng: np.random.Generator) -> FloatArray:
    return np.einsum("k,kb->b", rng.standard_normal(len(_RIPPLES)), _RIPPLES)


def _ratio(decibels: float | FloatArray) -> FloatArray:
    return np.asarray(10 ** (decibels / 10), np.float32)
