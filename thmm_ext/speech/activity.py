"""Voice activity detection: which frames rise above the silence or steady noise around them.

The noise floor of each band is its morphological opening in time. That follows every level which lasts, and
every step between two such levels, so it does not matter how loud the noise is or whether it changes part way.
"""

from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from thmm_ext.speech.audio import Samples
from thmm_ext.speech.periodicity import periodicity
from thmm_ext.speech.spectra import ENERGY_FLOOR, Framing, mel_spectra

Mask = NDArray[np.bool_]
Values = NDArray[np.float32]
Bounds = NDArray[np.int64]

#: What a front end may listen for. Each takes in those before it.
KINDS = VOICE, BURSTS, STEADY = ("voice", "bursts", "steady")

WINDOW_SECONDS = 0.024
N_BANDS, DECIDING_BANDS = 10, 3
STEADY_SECONDS = 0.75  # a sound that lasts so long without a dip is noise
SMOOTHING_SECONDS, SYLLABLE_SECONDS = 0.03, 0.15
SHORTEST_SECONDS = 0.08  # of a burst; less is a click
LONGEST_PAUSE_SECONDS = 0.2  # that still belongs to the speech around it, as the closure of a stop does
MARGIN_SECONDS = 0.3  # around a burst, in which weak sounds may still belong to it
# Above the floor, a burst must reach the first, and lasts while above the second. A click must reach the third.
ONSET_DB, HOLD_DB, CLICK_DB = 6.5, 5.5, 12.0
LEAKAGE_DB = 25.0  # a band so far below the noise's strongest may only echo it
# Below the loud frames: a long vowel; a burst that counts by itself; one that counts beside such; any frame.
SUSTAINED_DB, STRONG_DB, RANGE_DB, TAIL_DB = 8.0, 15.0, 30.0, 40.0
VOICED, PER_DB = 0.52, 0.01  # the periodicity that a burst of voice reaches, and the allowance for its rise
TRIED_FRAMES = 8


class Activity(NamedTuple):
    """What is heard in a recording, by a front end that listens for one of `KINDS`."""

    heard: Mask
    idle: Mask  # digital silence, and whatever lies far from even the faintest sound that is listened for
    kind: str | None  # the first of `KINDS` that the recording holds, or None if it is digital silence

    @classmethod
    def throughout(cls, n_frames: int) -> Self:
        return cls(np.ones(n_frames, bool), np.zeros(n_frames, bool), STEADY)


def detect(samples: Samples, framing: Framing, wanted: str) -> Activity:
    """The activity at the centre of each of a front end's windows, from short windows of the detector's own."""
    width, hop = max(round(WINDOW_SECONDS * framing.rate), framing.hop), framing.hop / framing.rate
    own = framing._replace(width=width, start=framing.start + (framing.width - width) // 2)
    bands = np.concatenate([mel for _, mel, _ in mel_spectra(samples, own, N_BANDS, kaldi=False)])
    silent, (heard, near) = bands.max(axis=1) <= ENERGY_FLOOR, np.zeros((2, len(bands)), bool)
    # Windows that are partly digital silence would pass for dips in the sound beside them.
    inside = ~ndimage.maximum_filter1d(silent, 2 * -(-width // framing.hop) - 1)
    rows = np.flatnonzero(inside if inside.any() else ~silent)
    if not len(rows):
        return Activity(heard, silent, None)
    level = _decibels(bands[rows].sum(axis=1), SMOOTHING_SECONDS / hop)
    bursts, snrs, clicks = _bursts(bands[rows], hop)
    pitches = _periodicities(
        samples, own.start + width // 2 + rows * framing.hop, framing.rate, bursts, level
    )
    # Reverberation lowers periodicity, so the threshold falls as a burst's SNR rises.
    voiced = bursts[pitches + PER_DB * np.clip(snrs - 12, 0, 10) > VOICED]
    anchors = {VOICE: voiced, BURSTS: bursts if len(bursts) else clicks}
    found = cache(lambda kind: _foreground(anchors[kind], bursts, level, hop))
    kind = next((kind for kind in anchors if _stands_out(found(kind), level)), STEADY)
    if wanted == STEADY:
        heard[rows] = level > _quantile(level, 0.95) - STRONG_DB if kind == STEADY else found(BURSTS)
        return Activity(heard, np.zeros_like(heard), kind)
    heard[rows], near[rows] = found(wanted), found(wanted) | covered(anchors[wanted], len(rows))
    return Activity(heard, silent | ~ndimage.maximum_filter1d(near, _odd(2 * MARGIN_SECONDS / hop)), kind)


def _stands_out(found: Mask, level: Values) -> bool:
    """Whether the peak level of the `found` frames is `HOLD_DB` above the median of any others."""
    return bool(found.all() or (found.any() and level[found].max() > _quantile(level[~found], 0.5) + HOLD_DB))


def _bursts(bands: Values, hop: float) -> tuple[Bounds, Values, Bounds]:
    """The bounds of the bursts above the noise floor, each burst's peak SNR in dB, and the bounds of clicks."""
    quick = _band_snrs(_decibels(bands, SMOOTHING_SECONDS / hop), hop)
    slow = _band_snrs(_decibels(bands, min(SYLLABLE_SECONDS / hop, len(bands) / 8)), hop)
    # In noise a voice shows in a few bands only, so the best decide.
    found = runs((best := quick[:, -DECIDING_BANDS:].mean(axis=1)) > HOLD_DB)
    # Noise in a narrow band flutters as much, but faster than syllables come, and in few bands.
    snrs = _peaks(np.maximum(slow[:, -DECIDING_BANDS:].mean(axis=1), quick.mean(axis=1)), found)
    lasting, strong = found[:, 1] - found[:, 0] >= SHORTEST_SECONDS / hop, snrs > ONSET_DB
    clicks = found[~lasting & strong & (_peaks(best, found) > CLICK_DB)]
    return found[lasting & strong], snrs[lasting & strong], clicks


def _periodicities(samples: Samples, centres: Bounds, rate: int, bursts: Bounds, level: Values) -> Values:
    """Each burst's periodicity: the second highest among a few frames of its louder half."""
    tried = np.empty((len(bursts), TRIED_FRAMES), np.int64)
    for own, (start, stop) in zip(tried, bursts.tolist(), strict=True):
        own[:] = (
            start
            + np.argsort(-level[start:stop])[np.arange(TRIED_FRAMES) * (stop - start) // (2 * TRIED_FRAMES)]
        )
    return np.sort(periodicity(samples, centres[tried.ravel()], rate).reshape(tried.shape), axis=1)[:, -2]


def _foreground(anchors: Bounds, bursts: Bounds, level: Values, hop: float) -> Mask:
    """The loud `anchors`, the other bursts beside them, and the short pauses between."""
    if not (found := covered(anchors, len(level))).any():
        return found
    loud = _quantile(level[found], 0.9)
    found = covered(anchors[_peaks(level, anchors) > loud - STRONG_DB], len(level))
    beside = ndimage.maximum_filter1d(found, _odd(2 * MARGIN_SECONDS / hop))
    found |= beside & covered(bursts[_peaks(level, bursts) > loud - RANGE_DB], len(level))
    found &= level > loud - TAIL_DB
    # A long vowel is its own floor. It belongs to a burst that it touches, unless nothing here is quieter.
    strong = runs(found | (level > max(loud - SUSTAINED_DB, _quantile(level, 0.02) + 2 * HOLD_DB)))
    found = covered(strong[_peaks(found, strong) > 0], len(level))
    pauses = runs(found).ravel()[1:-1].reshape(-1, 2)
    return found | covered(pauses[pauses[:, 1] - pauses[:, 0] <= LONGEST_PAUSE_SECONDS / hop], len(level))


def _band_snrs(bands: Values, hop: float) -> Values:
    """(frames, bands): each band's SNR in dB over its noise floor, sorted within each frame."""
    width = _odd(STEADY_SECONDS / hop)
    floor = ndimage.maximum_filter1d(ndimage.minimum_filter1d(bands, width, axis=0), width, axis=0)
    floor = np.maximum(floor, floor.max(axis=1, keepdims=True) - LEAKAGE_DB)
    return np.sort(np.maximum(bands - floor, 0), axis=1)


def runs(mask: Mask) -> Bounds:
    """(runs, 2): the [start, stop) of each stretch of True."""
    edged = np.concatenate([[False], mask, [False]])
    return (edged[1:] != edged[:-1]).nonzero()[0].reshape(-1, 2)


def covered(bounds: Bounds, n_frames: int) -> Mask:
    """The mask of stretches that do not touch: the inverse of `runs`."""
    steps = np.zeros(n_frames + 1, np.int8)
    steps[bounds[:, 0]], steps[bounds[:, 1]] = 1, -1
    return steps.cumsum()[:-1] > 0


def _peaks(values: Values | Mask, bounds: Bounds) -> Values:
    return np.maximum.reduceat(np.append(values, 0), bounds.ravel())[::2]


def _quantile(values: Values, share: float) -> float:
    """`np.quantile`, which takes ten times as long on arrays this short."""
    return float(np.interp(share * (len(values) - 1), np.arange(len(values)), np.sort(values)))


def _decibels(power: Values, frames: float) -> Values:
    """The moving average of `power` over so many frames, in dB."""
    return 10 * np.log10(np.maximum(ndimage.uniform_filter1d(power, _odd(frames), axis=0), 1))


def _odd(frames: float) -> int:
    return 2 * int(frames / 2) + 1
