"""Readers of label files: TIMIT, HTK, Festival and Audacity labels, and transcripts without times."""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from thmm_ext.speech.audio import MAX_HOURS, StrPath
from thmm_ext.speech.ctm import read_ctm
from thmm_ext.speech.segments import NUMBER, Entry, Labels, fault, parse_number, read_lines
from thmm_ext.speech.textgrid import read_textgrid

Lines = list[tuple[int, str]]

_HTK_UNITS = 10_000_000  # a second
# Looser than a number, so that times with a decimal comma are refused and not taken for words.
_TWO_TIMES = re.compile(r"[-+]?[.,]?\d[-+\d.,:eE]*+[\s;]++[-+]?[.,]?\d[-+\d.,:eE]*+(?:[\s;]|$)")
_HTK_NAME = re.compile(r"""(["'])(?P<quoted>(?:\\.|(?!\1)[^\\])++)\1(?:\s|$)|\S+""")
_HTK_ESCAPE = re.compile(rb"""\\([0-3][0-7][0-7]|["'\\])""")


def read_labels(path: StrPath, sample_rate: int | None = None, tier: str | int | None = None) -> Labels:
    """Read the labels of one recording, in the format that the file's suffix and contents show.

    A .phn or .wrd file counts samples, and needs the `sample_rate` at which its audio is stored.
    `tier` is the name or number of a TextGrid's tier.
    """
    suffix = Path(path).suffix.lower()
    if suffix == ".textgrid":
        return read_textgrid(path, tier).check()
    if suffix in (".mlf", ".ctm"):
        found = list(read_mlf(path).values() if suffix == ".mlf" else read_ctm(path).values())
        if len(found) != 1:
            raise ValueError(
                f"{path}: holds the labels of {len(found)} recordings or channels, where one was expected. "
                f"Use read_{suffix[1:]}, or put the file in the corpus's folder."
            )
        return found[0].check()
    lines = read_lines(path)
    if (header := _festival_header(lines)) is not None:
        return Labels.timed(path, _festival(path, lines[:header], lines[header + 1 :])).check()
    timed = [text for _, text in lines if _TWO_TIMES.match(text)]
    # In a .txt, "4 7 1" is a transcript of digits. Audacity always writes decimals.
    if not timed or (suffix == ".txt" and not re.match(r"\d++[.,]\d++\s++\d++[.,]\d", timed[0])):
        words = (
            (line, word[0]) for line, text in _first_alternative(lines) for word in re.finditer(r"\S+", text)
        )
        return Labels.untimed(path, words)
    if suffix not in (".phn", ".wrd"):
        return _htk(path, lines).check()
    if not sample_rate:
        raise ValueError(f"{path}: its times are sample numbers. Give the sample_rate of its audio file.")
    return Labels.timed(path, _timit(path, lines, sample_rate)).check()


def read_mlf(path: StrPath) -> dict[str, Labels]:
    """Read an HTK master label file. The keys are its names, without a leading `*/` or a suffix."""
    lines = read_lines(path)
    if not lines or lines[0][1] != "#!MLF!#":
        raise fault(path, lines[0][0] if lines else 1, "an MLF starts with #!MLF!#. Add that line.")
    found: dict[str, Labels] = {}
    rest = iter(lines)
    for line, text in rest:
        if text == "#!MLF!#":  # MLFs joined with cat repeat it
            continue
        if re.search(r"\s[-=]>\s", text) or _TWO_TIMES.match(text):
            raise fault(path, line, 'expected a name such as "*/a.lab", with its labels on the next lines.')
        name = _unescape(text.strip("\"'"), path, line).replace("\\", "/").removeprefix("*/")
        name = re.sub(r"\.[^./]*+$", "", name)
        if name in found:
            raise fault(path, line, f"{name[:80]!r} has labels earlier in this file. Keep one set of them.")
        body = []
        for row in rest:
            if row[1] == "." or re.fullmatch(r'"[^"]*\.(?:lab|rec)"', row[1]):
                break
            body.append(row)
        else:
            row = (line, "")
        if row[1] != ".":
            raise fault(path, line, "these labels have no end. Add a line that holds only a full stop.")
        if any(_TWO_TIMES.match(text) for _, text in body):
            found[name] = _htk(path, body)
        else:
            words = ((line, _htk_name(text, path, line)) for line, text in _first_alternative(body))
            found[name] = Labels.untimed(path, words)
    return found


def _rows(path: StrPath, lines: Lines) -> Iterator[Entry]:
    """Split each line into two numbers and the rest."""
    for line, text in lines:
        if text.startswith(("#", ";;")):
            continue
        first, *others = text.split(maxsplit=2)
        start = parse_number(first, path, line)
        if len(others) < 2:
            raise fault(
                path, line, f"expected two numbers and a label but found {text[:60]!r}. Complete the line."
            )
        yield Entry(start, parse_number(others[0], path, line), others[1], line)


def _timit(path: StrPath, lines: Lines, sample_rate: int) -> Iterator[Entry]:
    for start, end, label, line in _rows(path, lines):
        if start % 1 or end % 1:
            raise fault(
                path, line, "these times must be whole sample numbers. If they are seconds, name it .lab."
            )
        if len(label.split(maxsplit=1)) > 1:
            raise fault(path, line, f"expected one label but found {label[:60]!r}. Write it without spaces.")
        yield Entry(start / sample_rate, end / sample_rate, label, line)


def _htk(path: StrPath, lines: Lines) -> Labels:
    # Audacity gives a selection's frequencies a line of their own, after a backslash.
    rows = list(_rows(path, [row for row in _first_alternative(lines) if not row[1].startswith("\\\t")]))
    # Audacity and WaveSurfer write seconds in the same columns. As HTK's units, theirs would all fit in 2 ms.
    decimals = any(
        "." in field for _, text in lines if text[0] != "#" for field in text.split(maxsplit=2)[:2]
    )
    if decimals and all(row.end <= MAX_HOURS * 3600 for row in rows):
        return Labels.timed(path, (row._replace(label=row.label.partition("\t")[0].strip()) for row in rows))
    entries = (
        Entry(start / _HTK_UNITS, end / _HTK_UNITS, _htk_name(rest, path, line), line)
        for start, end, rest, line in rows
    )
    return Labels.timed(path, entries)


def _first_alternative(lines: Lines) -> Iterator[tuple[int, str]]:
    return takewhile(lambda row: row[1] != "///", lines)


def _htk_name(text: str, path: StrPath, line: int) -> str:
    """The lowest level's label: a score and higher levels may follow it."""
    match = _HTK_NAME.match(text)
    return _unescape((match["quoted"] or match[0]) if match else text, path, line)


def _unescape(text: str, path: StrPath, line: int) -> str:
    """HTK writes each byte past ASCII in octal. Other backslashes stay, since X-SAMPA uses them."""
    if "\\" not in text:
        return text
    data = _HTK_ESCAPE.sub(lambda m: bytes([int(m[1], 8)]) if m[1].isdigit() else m[1], text.encode())
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise fault(path, line, "these octal escapes are not UTF-8. Write the label in UTF-8.") from None


def _festival_header(lines: Lines) -> int | None:
    """The position of the `#` that ends an xlabel header. In a transcript, `#` is a label like any other."""
    for index, (_, text) in enumerate(lines):
        if _TWO_TIMES.match(text):
            return None
        if text == "#":
            following = lines[index + 1][1].split(maxsplit=1)[0] if index + 1 < len(lines) else None
            if following is None:
                return index if index == 0 or lines[0][1].startswith(("signal", "separator")) else None
            return index if NUMBER.fullmatch(following.replace(",", ".")) else None
    return None


def _festival(path: StrPath, header: Lines, body: Lines) -> Iterator[Entry]:
    separator = next((text[-1] for _, text in header if re.fullmatch(r"separator\s+\S", text)), ";")
    start = 0.0
    for end, _colour, fields, line in _rows(path, body):
        yield Entry(start, end, fields.partition(separator)[0].strip(), line)
        start = end
