"""Recordings with their long pauses cut short, as models of segments get them, and the way back to true times.

A model has learnt the pauses of its own corpus. Minutes of another room's noise, or digital silence, may suit
any label better, and would then be filled with labels or draw them out of the speech.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from thmm_ext._cepstra import Frames
from thmm_ext.speech.activity import KINDS, Bounds, Mask
from thmm_ext.speech.corpus import analyze_in_time
from thmm_ext.speech.features import FrontEnd
from thmm_ext.speech.segments import Labels

LONG_CUT = 30  # frames; a shorter one may lie within a sound, as a dropout does
FEWEST = 10  # frames that a labelled segment keeps, however idle it is


class Timeline(NamedTuple):
    """Masks over all the frames of a recording."""

    kept: Mask
    heard: Mask

    def restored(self, bounds: Bounds) -> Bounds:
        """Bounds among the kept frames as bounds among all. A silent segment takes in the cuts beside it."""
        places = np.flatnonzero(self.kept)
        counts = np.append(0, self.heard[places].cumsum())
        silent = 2 * np.diff(counts[bounds])[:, 0] < np.diff(bounds)[:, 0]
        bounds = _trimmed_at_cuts(bounds, silent, 1 + np.flatnonzero(np.diff(places) > LONG_CUT))
        # A boundary at a cut has two times.
        before, after = np.append(0, places + 1), np.append(places, len(self.kept))
        stops = np.where(silent, after[bounds[:, 1]], before[bounds[:, 1]])
        starts = np.where(silent, before[bounds[:, 0]], after[bounds[:, 0]])
        return np.column_stack([np.maximum(starts, np.append(0, stops[:-1])), stops])


def _trimmed_at_cuts(bounds: Bounds, silent: Mask, cuts: Bounds) -> Bounds:
    """Trim a non-silent segment that spans a cut to its longer side. A silent neighbour gets the rest."""
    bounds = bounds.copy()
    for cut in cuts.tolist():
        k = int(np.searchsorted(bounds[:, 1], cut, side="right"))
        if k < len(bounds) and bounds[k, 0] < cut and not silent[k]:
            edge = int(cut - bounds[k, 0] >= bounds[k, 1] - cut)  # its stop moves, or else its start
            neighbour = k + 2 * edge - 1
            if (
                0 <= neighbour < len(bounds)
                and silent[neighbour]
                and bounds[neighbour, 1 - edge] == bounds[k, edge]
            ):
                bounds[neighbour, 1 - edge] = cut
            bounds[k, edge] = cut
    return bounds


class Shortened(NamedTuple):
    frames: Frames
    bounds: Any  # of the labelled segments among those frames, or None
    timeline: Timeline
    kind: str | None  # what a front end must listen for to hear the recording's segments


def shortened(audio: Path, front_end: FrontEnd, labels: Labels | None = None) -> Shortened:
    """A recording's frames without its long pauses. None remain if no voice is detected and no segment labelled."""
    analysis, bounds = analyze_in_time(audio, front_end, labels)
    heard, idle, kind = analysis.activity
    kept = _kept(idle, bounds)
    if heard.any() and _boundaries_in_silence(bounds, idle):
        kind = KINDS[KINDS.index(front_end.listens_for) + 1]
    bounds = None if bounds is None else np.append(0, kept.cumsum())[bounds]
    return Shortened(analysis.frames[kept], bounds, Timeline(kept, heard), kind)


def _kept(idle: Mask, bounds: Any) -> Mask:
    kept = ~idle
    for start, stop in () if bounds is None else bounds.tolist():
        if kept[start:stop].sum() < min(FEWEST, stop - start):
            kept[start:stop][:FEWEST] = True
    return kept


def _boundaries_in_silence(bounds: Any, idle: Mask) -> bool:
    """Whether over 30% of the boundaries between segments lie within what the detector takes for silence."""
    if bounds is None or not len(inner := bounds[1:, 0]):
        return False
    return bool((idle[inner] & idle[inner - 1]).mean() > 0.3)
