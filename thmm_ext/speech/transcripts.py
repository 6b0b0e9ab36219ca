"""Checks that a supposed transcript is one, and not a table, subtitles or text that can be read in two ways."""

import re
from itertools import pairwise

from thmm_ext.speech.audio import StrPath
from thmm_ext.speech.columns import HTK_LINE, Lines
from thmm_ext.speech.segments import NUMBER, fault, limited

_TIME = r"\d++(?::\d\d(?:,\d{3})?){0,2}+(?:\.\d++)?+(?: ?m?s\b)?+"
# Neither a minus sign nor the comma of 1,250.50 separates two times.
_SPAN = re.compile(
    rf'(?<![\w.:])({_TIME})(\s*+-->\s*+|\s++[-\u2013]\s++|[-\u2013]|(?!,\d{{3}}\b)[\s,;|"]++)({_TIME})(?![\w.])'
)


def refuse_other_times(path: StrPath, lines: Lines) -> None:
    """Refuse a supposed transcript that is a table or subtitles, with times in a layout that is not read."""
    spans = list(limited(((line, match) for line, text in lines for match in _SPAN.finditer(text)), path))
    ends = {match[3]: line for line, match in spans if len(match[3]) > 2}
    timed: dict[int, str] = {}
    for line, match in spans:
        start, between, end = match.groups()
        in_prose = (
            len(lines) == 1
            and match.start() > 1
            and re.match(r" \w", match.string[match.end() : match.end() + 2])
        )
        if "-->" in between:
            raise _unread_times(path, line, match[0])
        adjoins = ends.get(start) == line - 1
        if "\t" in between or adjoins or not ((start + end).isdecimal() or in_prose):
            timed.setdefault(line, match[0])
    if timed and 2 * len(timed) >= len(lines):
        raise _unread_times(path, *min(timed.items()))


def _unread_times(path: StrPath, line: int, found: str) -> ValueError:
    cause = f"{found[:60]!r} looks like two times, in a layout that cannot be read"
    return fault(path, line, f"{cause}. Write start, end and label, as in 0.25 0.5 a, or only the words.")


def refuse_ends_after_labels(path: StrPath, lines: Lines) -> None:
    """Refuse lines of start, label and number, where the number may be an end or a duration and not a score."""
    found = [(line, match) for line, text in lines if (match := HTK_LINE.match(text))]
    rows = [(line, match) for line, match in found if match["start"] and match["score"]]
    if not rows or 2 * len(rows) < len(lines) or all(NUMBER.fullmatch(match["name"]) for _, match in rows):
        return
    pairs = [(float(match["start"]), float(match["score"])) for _, match in rows]
    decimals = any("." in match["start"] for _, match in rows)
    if min(number for _, number in pairs) < 0 or (len(lines) == 1 and rows[0][1]["more"]):
        return
    ends = all(start < number for start, number in pairs) and (len(rows) > 1 or pairs[0][0] == 0)
    durations = len(rows) > 1 and all(sum(one) == following[0] for one, following in pairwise(pairs))
    if decimals or ends or durations:
        line, match = rows[0]
        cause = f"{match['score'][:40]!r} after the label could be an end, a duration or a score"
        raise fault(path, line, f"{cause}. Write start, end and label, as in 0.25 0.5 a, or only the words.")


def refuse_text_like_htk(path: StrPath, lines: Lines, suffix: str) -> None:
    """Refuse supposed starts and scores that may as well be words, as in "3.5 percent" or "minus -5 degrees"."""
    line, text = lines[0]
    match = HTK_LINE.match(text)
    assert match is not None
    start, score, more = match["start"], match["score"], match["more"]
    if start and float(start) == 0:
        return
    negative = bool(score) and score.startswith("-") and (suffix != ".txt" or "." in score)
    if (more and not score) or (len(lines) == 1 and (more or not negative)):
        raise _word_or_not(path, line, start or score)


def refuse_columns_of_numbers(path: StrPath, lines: Lines, suffix: str) -> None:
    """Refuse supposed words among which the first or last of every line is a number that seems a time or a score."""
    if not lines:
        return
    tabbed = all("\t" in text for _, text in lines)
    firsts, lasts = (
        [text.split(maxsplit=1) for _, text in lines],
        [text.rsplit(maxsplit=1) for _, text in lines],
    )
    for pairs in firsts, [pair[::-1] for pair in lasts]:
        if not all(len(pair) == 2 and NUMBER.fullmatch(pair[0]) for pair in pairs):
            continue
        numbers, others = zip(*pairs, strict=True)
        decimals = ["." in number.rstrip(".") for number in numbers]
        values = [float(number) for number in numbers]
        rising = values == sorted(set(values)) and (values[-1] >= 100 or any(decimals))
        one_label = all(re.fullmatch(r"[^\s\d]\S*", other) for other in others)
        column = all(decimals) or (one_label and (rising or tabbed or suffix != ".txt"))
        if (len(lines) > 1 and column) or (tabbed and any(decimals)):
            raise _word_or_not(path, lines[0][0], numbers[0])


def refuse_comments(path: StrPath, lines: Lines) -> None:
    """Refuse a line that starts as a comment does, unless the rest of the file shows that its mark is a label."""
    for mark in "#", ";;", "//":
        marked = [(line, text) for line, text in lines if mark in text]
        if len(marked) < len(lines) and all(text.rfind(mark) == 0 for _, text in marked):
            for line, text in marked:
                if len(text.split(maxsplit=1)) > 1:
                    cause = f"{text[:60]!r} could be a comment or labels"
                    raise fault(path, line, f"{cause}. Remove it, or put all the labels on one line.")


def _word_or_not(path: StrPath, line: int, number: str) -> ValueError:
    cause = f"{number[:40]!r} could be a word, a time or a score"
    return fault(path, line, f"{cause}. Write start, end and label, or each word on a line of its own.")
