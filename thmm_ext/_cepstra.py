"""From log mel spectra to cepstra and back, for the front end and for the classifiers that read its frames."""

import numpy as np
from numpy.typing import NDArray
from scipy import fft

Frames = NDArray[np.float32]

N_BANDS = 128  # of `FrontEnd.auto`, which keeps as many cepstra and so loses nothing
_LIFTER = 22


def to_cepstra(log_mel: Frames, n_cepstra: int) -> Frames:
    """(frames, bands) to (frames, n_cepstra), by an orthonormal DCT and Kaldi's lifter."""
    return fft.dct(log_mel, norm="ortho")[:, :n_cepstra] * _lifter(n_cepstra)


def to_power(frames: Frames) -> Frames:
    """The mel power spectra of frames that hold the log of their total and then every other cepstrum."""
    cepstra = frames / _lifter(frames.shape[1])
    cepstra[:, 0] = 0
    power = fft.idct(cepstra, norm="ortho")
    power -= power.max(axis=1, keepdims=True)
    np.exp(power.clip(min=-40), out=power)
    power *= np.exp(frames[:, :1].clip(-20, 50)) / power.sum(axis=1, keepdims=True)
    return power


def _lifter(n: int) -> Frames:
    return (1 + _LIFTER / 2 * np.sin(np.pi * np.arange(n) / _LIFTER)).astype(np.float32)
