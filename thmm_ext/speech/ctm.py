"""NIST's CTM format: recording, channel, start, duration, label and, optionally, confidence."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

from thmm_ext._files import STAMP, STAMP_NAME, has_valid_stamp, stamped, write_atomically
from thmm_ext.speech.audio import StrPath
from thmm_ext.speech.segments import (
    Entry,
    Labels,
    Segment,
    check_writable,
    fault,
    normalized,
    parse_number,
    read_lines,
)

# Start and duration are each rounded, usually to 10 ms, so their sum can pass the next start by that much.
_ROUNDING = 0.0101


def read_ctm(path: StrPath) -> dict[tuple[str, str], Labels]:
    """Read the labels of each (recording, channel). Of a set of alternatives, the first is kept."""
    entries: dict[tuple[str, str], list[Entry]] = {}
    opened, first = 0, True  # the line of an open <ALT_BEGIN>, and whether this is its first alternative
    for line, text in read_lines(path):
        if text.startswith(";;"):
            continue
        fields = text.split(maxsplit=5)
        # Between tabs, an empty label would leave the confidence in its place.
        if len(fields) < 5 or (len(fields) == 5 and re.search(r"\t\t[01]\.\d++$", text)):
            raise fault(
                path, line, f"expected recording, channel, start, duration and label in {text[:60]!r}."
            )
        recording, channel, start, duration, label = fields[:5]
        if start == "*" and label.upper() in ("<ALT_BEGIN>", "<ALT>", "<ALT_END>"):
            if (label.upper() == "<ALT_BEGIN>") == bool(opened):
                raise fault(
                    path, line, f"{label} is out of place. Use <ALT_BEGIN>, <ALT>, <ALT_END> in turn."
                )
            opened = 0 if label.upper() == "<ALT_END>" else opened or line
            first = label.upper() != "<ALT>"
        elif first and not (opened and label == "@"):  # in an alternative, @ stands for no word
            if len(fields) > 5 and (confidence := fields[5].split(maxsplit=1)[0]) not in (
                "NA",
                "<NA>",
                "*",
                "-",
            ):
                parse_number(confidence, path, line)  # or it is the second half of a label
            begin = parse_number(start, path, line)
            end = round(begin + parse_number(duration, path, line), 9)
            entries.setdefault((recording, channel), []).append(Entry(round(begin, 9), end, label, line))
    if opened:
        raise fault(path, opened, "these alternatives have no end. Add a line with <ALT_END>.")
    return {key: Labels.timed(path, rows, _ROUNDING) for key, rows in entries.items()}


def write_ctm(
    path: StrPath,
    recordings: Mapping[str, Iterable[Segment]],
    confidences: Mapping[str, Sequence[float]] | None = None,
    comment: str | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write the segments of each named recording, on channel 1. A failure leaves an earlier file intact.

    A file that this function did not write, or that was edited since, raises `FileExistsError` unless
    `overwrite` is true.
    """
    _write(path, (comment or "").splitlines(), _lines(path, recordings, confidences), overwrite)


def update_ctm(
    path: StrPath,
    recordings: Mapping[str, Iterable[Segment]],
    confidences: Mapping[str, Sequence[float]] | None,
) -> None:
    """Replace the lines of these recordings in a CTM. Those of others stay as they are, and so do comments."""
    new, (comments, earlier) = _lines(path, recordings, confidences), ctm_contents(path)
    comments = [text for text in comments if not text.startswith(STAMP_NAME)]
    # Corrections that are carried over must not come to pass for our own output.
    _write(path, comments, dict(sorted((earlier | new).items())), True, has_valid_stamp(Path(path)))


def ctm_contents(path: StrPath) -> tuple[list[str], dict[str, list[str]]]:
    """The comments, and each recording's lines as they are written."""
    comments, lines = [], defaultdict(list)
    for _, text in read_lines(path):
        if text.startswith(";;"):
            comments.append(text[2:].strip())
        else:
            lines[normalized(text.split(maxsplit=1)[0])].append(text)
    return comments, dict(lines)


def _lines(
    path: StrPath,
    recordings: Mapping[str, Iterable[Segment]],
    confidences: Mapping[str, Sequence[float]] | None,
) -> dict[str, list[str]]:
    lines: dict[str, list[str]] = {}
    for name, given in recordings.items():
        if (key := normalized(ctm_name(name))) in lines:
            raise ValueError(
                f"{path}: two recordings' names differ only in spaces and underscores. Rename one."
            )
        segments, own = check_writable(path, given), lines.setdefault(key, [])
        scores = [""] * len(segments) if confidences is None else [f" {c:.4f}" for c in confidences[name]]
        if len(scores) != len(segments):
            raise ValueError(f"{path}: {name!r} has {len(segments)} segments but {len(scores)} confidences.")
        for (start, end, label), score in zip(segments, scores, strict=True):
            if label.split() != [label]:
                raise ValueError(f"{path}: a CTM cannot hold the label {label!r}. Write a TextGrid instead.")
            own.append(f"{ctm_name(name)} 1 {start:.6f} {round(end, 6) - round(start, 6):.6f} {label}{score}")
    return lines


def _write(
    path: StrPath, comments: list[str], lines: dict[str, list[str]], overwrite: bool, stamp: bool = True
) -> None:
    rows = chain((f";; {text}" for text in comments), *lines.values(), [f";; {STAMP}"] if stamp else [])
    write_atomically(path, stamped("".join(f"{row}\n" for row in rows)), has_valid_stamp, overwrite)


def ctm_name(name: str) -> str:
    """A recording's name as one field, which is not the start of a comment."""
    return "_".join(name.replace(";;", "__").split()) or "_"
