"""Telling times, scores and labels apart in text files, which do not say what their columns hold."""

import re
from itertools import pairwise

from thmm_ext.speech.audio import StrPath
from thmm_ext.speech.segments import NUMBER, Entry, fault, limited

Lines = list[tuple[int, str]]

# Looser than a number, so that times with a decimal comma, or from a CSV, are refused and not taken for words.
TWO_TIMES = re.compile(
    r"[-+]?[.,]?\d[-+\d.,:eE]*+[\s;]++[-+]?[.,]?\d[-+\d.,:eE]*+(?:[\s;]|$)"
    r'|[\d.]++,[\d.]++,[^\s\d]|"[\d.]++"[\s,;]++"[\d.]++"'
)
# HTK's "[start] name [score]", and any higher levels. A negative number after another is a score.
HTK_LINE = re.compile(
    rf"(?:(?P<start>{NUMBER.pattern})\s++(?!-\d))?(?P<name>\S++)(?:\s++(?P<score>{NUMBER.pattern})(?!\S))?(?P<more>.*)"
)
_START_AND_NAME = re.compile(r"(\d++)\s++(?:\d{1,4}|[^\s\d]\S*+)(?!\S)")
_SCORED = re.compile(rf"(\S++)\s++({NUMBER.pattern}|-inf|nan)(?:\s.*)?")
# As HTK's units, six digits are under 0.1 s. Two years, as in "1999 2000 were dry", are words.
_TIMIT_SENTENCE = re.compile(r"(?:0 \d{4,6}|\d{1,4} \d{5,6}) (?!\S++ -\d)(?=.*[^\W\d])(.*)")
_TIME = r"\d++(?::\d\d(?:,\d{3})?){0,2}+(?:\.\d++)?+(?: ?m?s\b)?+"
# Neither a minus sign nor the comma of 1,250.50 separates two times.
_SPAN = re.compile(
    rf'(?<![\w.:])({_TIME})(\s*+-->\s*+|\s++[-\u2013]\s++|[-\u2013]|(?!,\d{{3}}\b)[\s,;|"]++)({_TIME})(?![\w.])'
)


def has_times(lines: Lines) -> bool:
    """Whether some line starts with two numbers, other than a digit and its score."""
    return any(TWO_TIMES.match(text) and not re.fullmatch(r"\d++\s++-\S++", text) for _, text in lines)


def has_starts_and_names(lines: Lines) -> bool:
    """Whether each line has a start in HTK's units, and then what is too small to be an end, as "2200000 7" has."""
    starts = [float(match[1]) for _, text in lines if (match := _START_AND_NAME.match(text))]
    return len(starts) == len(lines) > 1 and starts == sorted(starts) and starts[-1] >= 10_000


def timit_sentence(lines: Lines) -> list[str]:
    """The words of TIMIT's one line of start, end and sentence, or none."""
    match = _TIMIT_SENTENCE.fullmatch(lines[0][1]) if len(lines) == 1 else None
    return match[1].split() if match else []


def is_digit_transcript(lines: Lines, suffix: str) -> bool:
    """Whether the numbers that start these lines are words, as in "4 7 1", and not times."""
    rows = [text.split(maxsplit=2) for _, text in lines if TWO_TIMES.match(text)]
    if any(re.search(r'[.,]\d|\d[eE]|[;"]', " ".join(row[:2])) for row in rows):
        return False
    if suffix != ".txt" and any(len(field) > 2 for row in rows for field in row[:2]):
        return False
    if not all((row[0] + row[1]).isdecimal() for row in rows):
        return True
    tabbed = all("\t" in text for _, text in lines)
    adjoining = len(rows) > 1 and all(a[1] == b[0] for a, b in pairwise(rows))
    labels = [row[2] for row in rows if len(row) == 3]
    if not labels or any(map(NUMBER.match, labels)):
        return not (adjoining and len(labels) == len(lines) and (tabbed or rows[0][0] == "0"))
    table = len(rows) == len(lines) and (len(rows) > 1 or tabbed or len(rows[0][1]) > 4)
    return not (adjoining or table)


def has_starts_or_scores(lines: Lines, suffix: str) -> bool:
    """Whether these are HTK's lines of one label each, and not text with numbers in it, as "3 blind mice" is."""
    found = [match for _, text in lines if (match := HTK_LINE.match(text))]
    starts = [match["start"] for match in found if match["start"]]
    if len(found) == len(starts) > 1 and any(len(start) > 4 for start in starts):
        return True
    if any(match["more"] and not match["score"] for match in found):
        return False
    scores = [match["score"] for match in found if match["score"]]
    if suffix == ".txt":  # where text is the rule, it takes a minus sign or a whole column of rising starts
        if any(score.startswith("-") for score in scores):
            return True
        if not len(found) == len(starts) > 1 or starts != sorted(starts, key=float):
            return False
        scores = []
    times = any(start == "0" or len(start) > 4 for start in starts)
    return times or not all(map(str.isdecimal, starts + scores))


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


def refuse_durations(path: StrPath, rows: list[Entry]) -> None:
    """Refuse rows whose third column, which should be the label, is the end less the start throughout."""
    for start, end, rest, _ in rows:
        third, *more = rest.split(maxsplit=1) or [""]
        if (
            not (NUMBER.fullmatch(third) and (more or "." in third))
            or abs(end - start - float(third)) > 0.011
        ):
            return
    if rows:
        raise fault(path, rows[0].line, "the third column holds durations, not labels. Remove it.")


def without_scores(path: StrPath, rows: list[Entry], lines: Lines, suffix: str) -> list[Entry]:
    """Cut the rest of each row in seconds down to its label, which may hold spaces and ends at a tab or a score."""
    # Audacity's labels, after tabs, are free text.
    found = [
        None if suffix == ".txt" and "\t" in text else _SCORED.fullmatch(row.label)
        for row, (_, text) in zip(rows, lines, strict=True)
    ]
    # The "2" of "take 2" is a score only if other lines have plainer ones.
    scored = any(match and not match[2].isdecimal() for match in found)
    kept = []
    for row, match in zip(rows, found, strict=True):
        rest = match[1] if match and scored else row.label
        label, *more = [field.strip() for field in rest.split("\t") if field.strip()] or [""]
        if more and not NUMBER.fullmatch(more[0]):
            cause = f"either {label[:40]!r} or {more[0][:40]!r} could be the label"
            raise fault(path, row.line, f"{cause}. Keep only the columns of start, end and label.")
        kept.append(row._replace(label=label))
    return kept
