"""Mel power spectra, computed for a block of frames at a time."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, sparse

from thmm_ext._cepstra import Frames
from thmm_ext._extras import require
from thmm_ext.speech.audio import Samples

# About the level of 16-bit rounding noise. A floor at machine epsilon would put digital silence so far from
# every recorded sound that a few such frames would decide an utterance's score.
ENERGY_FLOOR = 1.0
_FULL_SCALE = 32768  # energies are in squared steps of 16-bit audio, as in Kaldi and HTK
_PRE_EMPHASIS = 0.97
_BLOCK = 256  # frames whose spectra fit in the cache


class Framing(NamedTuple):
    """Window `t` covers `width` samples from `start + t * hop`. Beyond its ends the audio is reflected."""

    rate: int
    hop: int
    width: int
    start: int

    def n_frames(self, samples: Samples) -> int:
        return (len(samples) + self.hop // 2) // self.hop


def mel_spectra(
    samples: Samples, framing: Framing, n_mels: int, kaldi: bool
) -> Iterator[tuple[slice, Frames, Frames]]:
    """Each block's rows, its (frames, n_mels) power, and its (frames,) energy.

    With `kaldi` there is pre-emphasis and a Hamming window, and the energy is that before both. Otherwise there
    is only a Hann window, which leaks far less from loud bands into weak ones, and the energy is their total.
    """
    rate, hop, width, start = framing
    taper, banks = _filters(rate, width, n_mels, "hamming" if kaldi else "hanning")
    n_frames = framing.n_frames(samples)
    padded = np.zeros((min(_BLOCK, n_frames), 2 * (banks.shape[1] - 1)), np.float32)
    for first in range(0, n_frames, _BLOCK):
        n, begin = min(_BLOCK, n_frames - first), start + first * hop
        stretch = _mirrored(samples, begin, begin + (n - 1) * hop + width) * _FULL_SCALE
        windows = sliding_window_view(stretch, width)[::hop]
        shaped = padded[:n, :width]
        if kaldi:
            centred = windows - windows.mean(axis=1, keepdims=True)
            np.multiply(centred[:, :-1], -_PRE_EMPHASIS, out=shaped[:, 1:])
            shaped[:, 0] = -_PRE_EMPHASIS * centred[:, 0]
            shaped += centred
        else:  # the plain mean of a window of speech is not 0, and taking it away would add to the lowest bands
            np.subtract(windows, np.einsum("tn,n->t", windows, taper / taper.sum())[:, None], out=shaped)
        shaped *= taper
        spectra = np.abs(fft.rfft(padded[:n]))
        # A sparse product keeps BLAS, whose own threads would fight with ours, out of the front end.
        mel = np.maximum(banks @ np.square(spectra, out=spectra).T, ENERGY_FLOOR).T
        energy = np.einsum("tn,tn->t", centred, centred) if kaldi else mel.sum(axis=1)
        yield slice(first, first + n), mel, np.maximum(energy, ENERGY_FLOOR)


@lru_cache(maxsize=8)
def _filters(sample_rate: int, width: int, n_mels: int, window: str) -> tuple[Samples, sparse.csr_array]:
    """Kaldi's window, `(width,)`, and its mel filters, `(n_mels, spectrum bins)`."""
    kaldi = require("kaldi_native_fbank", "speech")
    framing, mel = kaldi.FrameExtractionOptions(), kaldi.MelBanksOptions()
    framing.samp_freq = sample_rate
    framing.frame_length_ms = 1000 * (width + 0.5) / sample_rate  # Kaldi rounds down
    framing.window_type = window
    mel.num_bins = n_mels
    banks = np.asarray(kaldi.MelBanks(mel, framing, 1.0).get_matrix(), np.float32)
    return np.asarray(kaldi.FeatureWindowFunction(framing).window, np.float32), sparse.csr_array(banks)


def _mirrored(samples: Samples, start: int, stop: int) -> Samples:
    """`samples[start:stop]`, reflected where that runs past either end."""
    before, after = max(-start, 0), max(stop - len(samples), 0)
    return np.concatenate([samples[:before][::-1], samples[start + before : stop], samples[::-1][:after]])
