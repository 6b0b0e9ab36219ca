"""A voicing measure from the autocorrelation, which tells voiced speech from other bursts of sound."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from thmm_ext.speech.audio import Samples

WINDOW_SECONDS = 0.048
LOWEST_PITCH, HIGHEST_PITCH = 65, 600  # Hz
BAND = (70, 1500)  # Hz, where a voice's harmonics stand furthest above noise
ENVELOPE_HERTZ = 1200
_BLOCK = 1024


def periodicity(samples: Samples, centres: NDArray[np.int64], rate: int) -> NDArray[np.float32]:
    """The highest autocorrelation at a pitch period, of a window at each centre: near 1 for a vowel.

    The spectrum is first flattened, or any narrow noise would pass for a pitch.
    """
    taper, size, band, lags, gains = _constants(rate)
    width = len(taper)
    found = np.empty(len(centres), np.float32)
    for first in range(0, len(centres), _BLOCK):
        windows = samples.take(
            centres[first : first + _BLOCK, None] + np.arange(width) - width // 2, mode="clip"
        )
        spectra = np.abs(fft.rfft((windows - windows.mean(axis=1, keepdims=True)) * taper, size))
        power = np.square(spectra, dtype=np.float64) * band
        envelope = ndimage.uniform_filter1d(power, round(ENVELOPE_HERTZ * size / rate), axis=1)
        power /= np.maximum(envelope, 0.01 * envelope.max(axis=1, keepdims=True)) + 1e-30
        correlations = fft.irfft(power, size)
        peaks = (correlations[:, lags] * gains).max(axis=1)
        found[first : first + _BLOCK] = peaks / (correlations[:, 0] + 1e-30)
    return found


@lru_cache(maxsize=8)
def _constants(rate: int) -> tuple[Any, ...]:
    """The window, the size, the bins and lags that count, and gains that half undo the window at each lag."""
    width = round(WINDOW_SECONDS * rate)
    size, taper = fft.next_fast_len(2 * width, real=True), np.hanning(width).astype(np.float32)
    hertz, lags = fft.rfftfreq(size, 1 / rate), slice(max(rate // HIGHEST_PITCH, 1), rate // LOWEST_PITCH)
    tapering = fft.irfft(np.abs(fft.rfft(taper, size)) ** 2, size)
    return taper, size, (hertz > BAND[0]) & (hertz < BAND[1]), lags, (tapering[0] / tapering[lags]) ** 0.5
