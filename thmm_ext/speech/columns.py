"""Telling times, scores and labels apart in text files, which do not say what their columns hold."""

import re
from itertools import pairwise

from thmm_ext.speech.audio import StrPath
from thmm_ext.speech.segments import NUMBER, Entry, fault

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
_QUOTED = re.compile(rf'"([^"]++)"(?:\s++{NUMBER.pattern})?')
_QUOTED_ROW = re.compile(r'"[\d.,]++"\t"[\d.,]++"\t"(?:[^"\t]|"")*+"')
_COMMA_TIMES = re.compile(r"^\d++(?:,\d++)?\t\d++(?:,\d++)?(?=\t|$)")
_TAB_BEFORE_LABEL = re.compile(r"\S++\s++\S++ *+\t")
# As HTK's units, six digits are under 0.1 s. Two years, as in "1999 2000 were dry", are words.
_TIMIT_SENTENCE = re.compile(
    r"(?:0[^\S\t]++\d{4,6}|\d{1,4}[^\S\t]++\d{5,6})[^\S\t]++(?!\S++\s++-\d)(?=.*[^\W\d])(.*)"
)


def without_spreadsheet_forms(lines: Lines) -> Lines:
    """Tab-separated times without quotes around every field, and with decimal points for decimal commas."""
    if all(_QUOTED_ROW.fullmatch(text) for _, text in lines):
        lines = [(line, text[1:-1].replace('"\t"', "\t").replace('""', '"').strip()) for line, text in lines]
    found = [_COMMA_TIMES.match(text) for _, text in lines]
    # The comma of 1,250 may separate thousands, but not that of 0,250 or 1,25.
    if any(match and re.search(r"(?<!\d)0,|,(?!\d{3}(?!\d))", match[0]) for match in found):
        return [
            (line, _COMMA_TIMES.sub(lambda match: match[0].replace(",", "."), text)) for line, text in lines
        ]
    return lines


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
    in_htk_units = len(lines) > 1 and any(len(row) == 3 and len(row[1]) > 5 for row in rows)
    return not (adjoining or table or in_htk_units)


def has_starts_or_scores(lines: Lines, suffix: str) -> bool:
    """Whether these are HTK's lines of one label each, and not text with numbers in it, as "3 blind mice" is."""
    found = [match for _, text in lines if (match := HTK_LINE.match(text))]
    starts = [match["start"] for match in found if match["start"]]
    if len(found) == len(starts) > 1 and any(len(start) > 4 for start in starts):
        return True
    if any(match["more"] and not match["score"] for match in found):
        return False
    scores = [match["score"] for match in found if match["score"]]
    if suffix == ".txt":  # where text is the rule, it takes a minus sign or a column of rising starts
        if any(score.startswith("-") for score in scores):
            return True
        if len(starts) < 2 or starts != sorted(starts, key=float):
            return False
        if len(starts) < len(found) and len(starts[-1]) <= 5:
            return False
        scores = []
    times = any(start == "0" or len(start) > 4 for start in starts)
    return times or not all(map(str.isdecimal, starts + scores))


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
    tabbed = {line for line, text in lines if _TAB_BEFORE_LABEL.match(text)}
    if suffix == ".txt" and tabbed:  # Audacity's labels are free text
        return [row._replace(label=_first_field(path, row.label, row.line)) for row in rows]
    named = [row for row in rows if row.label]
    found = [_SCORED.fullmatch(row.label) for row in named]
    # The number of "take 2" or "route 3.5" is a score only if the whole column shows it.
    scores = [match[2] for match in found if match]
    scored = any(score.startswith(("-", "nan")) for score in scores) or (
        len(scores) == len(named) and not all(map(str.isdecimal, scores))
    )
    n_words = {len(row.label.split()) for row in named}
    kept: list[Entry] = []
    for row, match in zip(named, found, strict=True):
        label = _first_field(path, match[1] if match and scored else row.label, row.line)
        # A further column, such as a speaker or HTK's next level, would begin on the first line.
        column = match or (not kept and (suffix != ".txt" or len(n_words) == 1))
        if quoted := _QUOTED.fullmatch(row.label) or _QUOTED.fullmatch(label):
            label = quoted[1]
        elif column and row.line not in tabbed and len(words := label.split(maxsplit=1)) > 1:
            cause = f"the label could be {label[:40]!r}, or {words[0][:40]!r} with another column after it"
            raise fault(path, row.line, f"{cause}. Put tabs between the columns, or remove that one.")
        kept.append(row._replace(label=label))
    return kept


def _first_field(path: StrPath, text: str, line: int) -> str:
    """What precedes any tab. Only a score may follow it."""
    label, *more = [field.strip() for field in text.split("\t") if field.strip()] or [""]
    if more and not NUMBER.fullmatch(more[0]):
        cause = f"either {label[:40]!r} or {more[0][:40]!r} could be the label"
        raise fault(path, line, f"{cause}. Keep only the columns of start, end and label.")
    return label
