"""Voice activity detection: which frames rise above the silence or steady noise around them.

The noise floor of each band is its morphological opening in time. That follows every level which lasts, and
every step between two such levels, so it does not matter how loud the noise is or whether it changes part way.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from thmm_ext.speech.audio import Samples
from thmm_ext.speech.spectra import ENERGY_FLOOR, Framing, mel_spectra

Mask = NDArray[np.bool_]
Values = NDArray[np.float32]
Bounds = NDArray[np.int64]

WINDOW_SECONDS = 0.024
N_BANDS, DECIDING_BANDS = 10, 3
STEADY_SECONDS = 0.75  # a sound that lasts so long without a dip is noise
SMOOTHING_SECONDS, SYLLABLE_SECONDS = 0.03, 0.15
SHORTEST_SECONDS = 0.08  # of a burst; less is a click
LONGEST_PAUSE_SECONDS = 0.2  # that still belongs to the speech around it, as the closure of a stop does
MARGIN_SECONDS = 0.3  # around a burst, in which weak sounds may still belong to it
ONSET_DB, HOLD_DB = (
    6.5,
    5.5,
)  # above the floor: a burst must reach the first, and lasts while above the second
RANGE_DB = 30.0  # a burst so far below the loud frames is a breath or a distant sound
LEAKAGE_DB = 25.0  # a band so far below the noise's strongest may only echo it
SUSTAINED_DB = 8.0  # below the loud frames
TAIL_DB = 40.0  # and a frame so far below them is no part of a burst


class Activity(NamedTuple):
    """Masks over a recording's frames."""

    voice: Mask  # bursts of speech, or of any other sound that comes and goes
    sound: Mask  # the same or, in a recording that is one steady sound, all but the silence around it
    idle: Mask  # digital silence, and whatever lies far from even the faintest burst

    @classmethod
    def throughout(cls, n_frames: int) -> Self:
        return cls(everywhere := np.ones(n_frames, bool), everywhere, ~everywhere)

    @property
    def steady(self) -> bool:
        """Whether the recording is one steady sound."""
        return bool((self.voice != self.sound).any())


def detect(samples: Samples, framing: Framing) -> Activity:
    """The activity at the centre of each of a front end's windows, from short windows of the detector's own."""
    width, hop = max(round(WINDOW_SECONDS * framing.rate), framing.hop), framing.hop / framing.rate
    own = framing._replace(width=width, start=framing.start + (framing.width - width) // 2)
    bands = np.concatenate([mel for _, mel, _ in mel_spectra(samples, own, N_BANDS, kaldi=False)])
    energy, overlap = bands.sum(axis=1), -(-width // framing.hop)
    voice, sound, near = np.zeros((3, len(bands)), bool)
    # Windows that are partly digital silence would pass for dips in the sound beside them.
    silent = energy <= N_BANDS * ENERGY_FLOOR
    heard = ~ndimage.maximum_filter1d(silent, 2 * overlap - 1)
    if heard.any():
        level, bursts = _decibels(energy[heard], SMOOTHING_SECONDS / hop), _bursts(bands[heard], hop)
        near[heard] = covered(bursts, len(level))
        voice[heard] = found = _foreground(bursts, level, hop) if len(bursts) else near[heard]
        # A rattle that is no louder than the engine behind it does not make the engine silence.
        leads = found.any() and (found.all() or level[found].max() > np.median(level[~found]) + HOLD_DB)
        sound[heard] = found if leads else level > np.quantile(level, 0.95) - RANGE_DB / 2
    return Activity(voice, sound, silent | ~ndimage.maximum_filter1d(near, _odd(2 * MARGIN_SECONDS / hop)))


def _bursts(bands: Values, hop: float) -> Bounds:
    quick = _rises(_decibels(bands, SMOOTHING_SECONDS / hop), hop)
    slow = _rises(_decibels(bands, min(SYLLABLE_SECONDS / hop, len(bands) / 8)), hop)
    # In noise a voice shows in a few bands only, so the best decide.
    bursts = runs(quick[:, -DECIDING_BANDS:].mean(axis=1) > HOLD_DB)
    bursts = bursts[np.diff(bursts)[:, 0] >= SHORTEST_SECONDS / hop]
    # Noise in a narrow band flutters as much, but faster than syllables come, and in few bands.
    onset = np.maximum(slow[:, -DECIDING_BANDS:].mean(axis=1), quick.mean(axis=1))
    return bursts[_peaks(onset, bursts) > ONSET_DB]


def _foreground(bursts: Bounds, level: Values, hop: float) -> Mask:
    """The loud bursts, and the short pauses between them."""
    loud = np.quantile(level[covered(bursts, len(level))], 0.9)
    found = covered(bursts[_peaks(level, bursts) > loud - RANGE_DB], len(level)) & (level > loud - TAIL_DB)
    # A long vowel is its own floor. It belongs to a burst that it touches, unless nothing here is quieter.
    strong = runs(found | (level > max(loud - SUSTAINED_DB, np.quantile(level, 0.02) + 2 * HOLD_DB)))
    found = covered(strong[_peaks(found, strong) > 0], len(level))
    pauses = runs(found).ravel()[1:-1].reshape(-1, 2)
    return found | covered(pauses[np.diff(pauses)[:, 0] <= LONGEST_PAUSE_SECONDS / hop], len(level))


def _rises(bands: Values, hop: float) -> Values:
    """Each band's decibels above its noise floor, in rising order."""
    width = _odd(STEADY_SECONDS / hop)
    floor = ndimage.maximum_filter1d(ndimage.minimum_filter1d(bands, width, axis=0), width, axis=0)
    floor = np.maximum(floor, floor.max(axis=1, keepdims=True) - LEAKAGE_DB)
    return np.sort(np.maximum(bands - floor, 0), axis=1)


def runs(mask: Mask) -> Bounds:
    """(runs, 2): the [start, stop) of each stretch of True."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def covered(bounds: Bounds, n_frames: int) -> Mask:
    """The mask of stretches that do not touch: the inverse of `runs`."""
    steps = np.zeros(n_frames + 1, np.int8)
    steps[bounds[:, 0]], steps[bounds[:, 1]] = 1, -1
    return steps.cumsum()[:-1] > 0


def _peaks(values: Values | Mask, bounds: Bounds) -> Values:
    return np.maximum.reduceat(np.append(values, 0), bounds.ravel())[::2]


def _decibels(power: Values, frames: float) -> Values:
    """Averaged over so many frames."""
    return 10 * np.log10(np.maximum(ndimage.uniform_filter1d(power, _odd(frames), axis=0), 1))


def _odd(frames: float) -> int:
    return 2 * int(frames / 2) + 1
