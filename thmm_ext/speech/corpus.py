"""Corpora of labelled recordings, and the step from times in seconds to frames."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thmm_ext.speech.audio import StrPath, read_audio
from thmm_ext.speech.features import Analysis, Frames, FrontEnd, map_in_threads
from thmm_ext.speech.layouts import recordings
from thmm_ext.speech.pairing import LabelIndex
from thmm_ext.speech.segments import Labels, fault


class Recording(NamedTuple):
    """The path of an audio file, and its `Labels`."""

    audio: Path
    labels: Labels


class Utterance(NamedTuple):
    """A recording's frames, and the start, stop and label of each of its segments."""

    frames: Frames  # (T, d)
    bounds: NDArray[np.int64]  # (S, 2), [start, stop) in frames: in order, never empty or overlapping
    labels: list[str]  # (S,)


def segment_corpus(
    root: StrPath,
    split: str | None = None,
    *,
    labels: StrPath | None = None,
    tier: str | int | None = None,
    need_times: bool = True,
    on_error: Callable[[Path, ValueError], None] | None = None,
) -> list[Recording]:
    """List the recordings under `root`, or in one split of it, each with its labels.

    `labels` is an MLF, a CTM or a folder of label files, where the corpus has none of its own or several.
    `need_times=False` also accepts transcripts that have no times. With `on_error`, a recording whose labels
    cannot be used is passed to it with the error, and left out.
    """
    _, paths = recordings(root, split)
    found = pair_labels(root, paths, labels=labels, tier=tier, need_times=need_times, on_error=on_error)
    if skipped := sum(recording.labels.skipped for recording in found):
        first = next(recording.labels.path for recording in found if recording.labels.skipped)
        warnings.warn(f"Skipped {skipped} zero-length segment(s), the first in {first}.", stacklevel=2)
    return found


def pair_labels(
    root: StrPath,
    paths: Iterable[Path],
    *,
    labels: StrPath | None = None,
    tier: str | int | None = None,
    need_times: bool = True,
    on_error: Callable[[Path, ValueError], None] | None = None,
) -> list[Recording]:
    """Find the labels of some of the recordings under `root`, as `segment_corpus` does for all."""
    index = LabelIndex(Path(root), None if labels is None else Path(labels), tier)
    found = []
    owners: dict[tuple[Path, int], Path] = {}
    for audio in paths:
        try:
            chosen = _choose(audio, index.candidates(audio), need_times).check()
            owner = owners.setdefault((chosen.path, chosen.lines[0]), audio)
            if owner != audio:
                cause = f"these labels fit the names of both {owner} and {audio}"
                raise fault(chosen.path, chosen.lines[0], f"{cause}. Give each recording labels of its own.")
        except ValueError as error:
            if on_error is None:
                raise
            on_error(audio, error)
        else:
            found.append(Recording(audio, chosen))
    return found


def load_utterance(recording: Recording, front_end: FrontEnd) -> Utterance:
    """Compute a recording's frames, and which of them belong to each of its segments. No frame is dropped."""
    analysis, bounds = analyze_in_time(recording.audio, front_end, recording.labels)
    return Utterance(analysis.frames, bounds, recording.labels.transcript)


def analyze_in_time(audio: Path, front_end: FrontEnd, labels: Labels | None) -> tuple[Analysis, Any]:
    """An analysis with a frame for every hop, and the bounds in it of any labels' segments."""
    if front_end.silence == "drop":
        front_end = replace(front_end, silence="ignore")
    samples = read_audio(audio, front_end.sample_rate).samples
    analysis = front_end.analyze(samples, audio)
    if labels is None:
        return analysis, None
    frames, labels = analysis.frames, _require_times(labels).check(len(samples) / front_end.sample_rate)
    times = np.array([segment[:2] for segment in labels.segments])
    if len(times) > len(frames) or np.diff(times).mean() < front_end.hop / 4:
        cause = (
            f"these {len(times)} segments last {np.diff(times).sum():g} s in all, too little for a frame each"
        )
        raise fault(
            labels.path, labels.lines[0], f"{cause}. Check the units: .lab counts 100 ns, .phn samples."
        )
    return analysis, _spread(front_end.to_frames(times), len(frames))


def load_utterances(
    corpus: Iterable[Recording], front_end: FrontEnd, n_threads: int | None = None
) -> list[Utterance]:
    """`load_utterance` for each recording, in threads."""
    return map_in_threads(lambda recording: load_utterance(recording, front_end), corpus, n_threads)


def _spread(bounds: NDArray[np.int64], n_frames: int) -> NDArray[np.int64]:
    """Give every segment a frame of its own, taken from what follows or, at the end, what precedes."""
    # With one frame set aside for each segment, the bounds need only be in order and inside the recording.
    reserved = np.arange(1, bounds.size + 1) // 2
    free = np.maximum.accumulate(bounds.ravel() - reserved).clip(0, n_frames - len(bounds))
    return (free + reserved).reshape(-1, 2)


def _choose(audio: Path, candidates: Iterable[Labels], need_times: bool) -> Labels:
    """The first labels with times or, failing that, the first transcript."""
    others: list[Labels] = []
    for labels in candidates:
        if labels.segments:
            return labels
        if not labels.transcript and not others:  # a damaged file must not give way to a lesser one
            raise ValueError(
                f"{labels.path}: holds no labels for {audio}. Add them or leave the recording out."
            )
        others.append(labels)
    if not others:
        raise ValueError(
            f"{audio}: its label file is missing. Put {audio.stem}.phn, .lab or .TextGrid beside it or in a "
            "sibling folder, list it in an MLF or CTM, or leave the recording out. What thmm predict wrote "
            "counts only if --labels names it."
        )
    return _require_times(others[0]) if need_times else others[0]


def _require_times(labels: Labels) -> Labels:
    if not labels.segments:
        line = min(labels.lines, default=1)
        raise fault(labels.path, line, "these labels have no times. Write start, end and label on each line.")
    return labels
