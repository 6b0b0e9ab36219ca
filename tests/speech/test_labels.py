import os
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from praatio import textgrid

from thmm_ext.speech import Segment, read_ctm, read_labels, read_mlf, segments, write_ctm, write_textgrid

quick = settings(deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])

SEGMENTS = [(0, 0.25, "é"), (0.25, 0.5, "食"), (0.5, 1, "r\\")]
GRID = 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n'
FILES = {
    "a.PHN": "0 2000 é\n2000 4000 食\n4000 4000 sp\n4000 8000 r\\\n",
    "htk.lab": '0 2500000 é -1.5 w\n2500000 5000000 "\\351\\243\\237"\n'
    "5000000 5000000 sp\n5000000 1e7 r\\\n///\n0 9 x\n",
    "seconds.lab": "0 0.25 é\n0.25 0.5 食\n0.5 0.5 sp\n0.5 1 r\\\n",
    "audacity.txt": "0.000\t0.250\té\n0.500\t1.000\tr\\\n0.250\t0.500\t食\n0.700\t0.700\tpoint\n",
    "festival.lab": "separator ;\nnfields 1\n#\n 0.25 125 é ; file w1 ;\n0.5 -1 食\n0.5 26 sp\n1 26 r\\\n",
    "a.mlf": '#!MLF!#\n"*/a.rec"\n0 2500000 é -6.2\n2500000 2500000 #1\n'
    "2500000 5000000 食\n5000000 10000000 r\\\n.\n",
    "a.ctm": ";; note\na 1 0 .25 é 0.9\na 1 * * <ALT_BEGIN>\na 1 0.25 0.25 食\n"
    "a 1 * * <ALT>\na 1 0.25 0.25 x\na 1 * * <ALT_END>\na 1 0.5 0 sp\na 1 0.5 0.5 r\\\n",
    "short.TextGrid": GRID
    + '-0\n2\n<exists>\n3\n"TextTier"\n"f0"\n0\n2\n1\n0.3\n"120"\n"IntervalTier"\n"words"\n0\n2\n'
    '1\n0\n2\n"w"\n"IntervalTier"\n"phones"\n0\n2\n5\n-0\n2.5e-1\n"é"\n0.25\n0.5\n"食"\n0.5\n0.5\n"sp"\n0.5\n1\n"r\\"\n'
    '1\n2\n""\n',
}
VARIANTS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "blanks": lambda text: ("\n" + text.replace("\n", "  \n\n ")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_however_it_was_saved(write, name):
    for variant, save in VARIANTS.items():
        labels = read_labels(write(name, save(FILES[name])), sample_rate=8_000)
        assert (labels.segments, labels.skipped) == (SEGMENTS, 1), variant


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.txt", "4 7 1\n9", "4 7 1 9"),
        ("a.lab", "sil\n#\na b\n#\n", "sil # a b #"),
        ("a.mlf", '#!MLF!#\n"*/a.lab"\nsil\n\\\'em -3.5\n.\n', "sil 'em"),
    ],
)
def test_transcripts_without_times(write, name, text, words):
    labels = read_labels(write(name, text))
    assert (labels.transcript, labels.segments) == (words.split(), [])


def test_files_of_many_recordings(write):
    mlf = read_mlf(write("a.mlf", '#!MLF!#\n"*/a.lab"\nx\n.\n#!MLF!#\n"C:\\data\\b.1.rec"\ny\n.\n'))
    assert {name: labels.transcript for name, labels in mlf.items()} == {"a": ["x"], "C:/data/b.1": ["y"]}
    ctm = read_ctm(write("a.ctm", "a A 0 0.51 x\na B 0 1 y\na A 0.5 1 z\n"))
    assert {key: labels.check().transcript for key, labels in ctm.items()} == {
        ("a", "A"): ["x", "z"],
        ("a", "B"): ["y"],
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.phn", "0 800 a\n\n400 900 b", "line 3: .*overlaps the one on line 1"),
        ("a.phn", "0 800 a\n900 850 b", "line 2: .*run forward"),
        ("a.phn", "-5 800 a", "line 1: .*start at 0"),
        ("a.phn", "0 800 a\n800 nan b", "line 2: .*'nan'"),
        ("a.phn", "0 800 a\n800 900", "line 2: .*a label"),
        ("a.phn", "0 4.000 a\n4.000 8.000 b", "line 1: '4.000' .*thousands"),
        ("a.ctm", "a\t1\t0\t0.5\t\t0.9", "line 1: .*and label"),
        ("a.phn", "0 0.5 a", "line 1: .*whole sample"),
        ("a.phn", b"0 8 a\n8 9 \xe9\n", "line 2: .*UTF-8"),
        ("a.txt", "0,0.5,a", "line 1: .*'0,0.5,a'"),
        ("a.txt", '"0";"1";"a"', "line 1: .*(a number|two times)"),
        ("a.txt", "start end label\n0 1 a\n1 2 b", "line 1: .*'start'"),
        ("a.txt", "#REF!\t0.5\ta\n0.5\t1.0\tb", "line 1: .*'#REF!'"),
        ("a.lab", "0,0 0,5 a", "line 1: .*'0,0'"),
        ("a.lab", "#\n0.5 1 a\n0.4 1 b", "line 3: .*run forward"),
        ("a.mlf", '#!MLF!#\n"a.lab"\nx\n"b.lab"\ny\n.', "line 2: .*no end"),
        ("a.mlf", '#!MLF!#\n"a.lab"\nx\n.\n"a.rec"\ny\n.', "line 5: .*earlier"),
        ("a.ctm", "a 1 0 1 new york", "line 1: .*'york'"),
        ("a.ctm", "a 1 * * <ALT_BEGIN>\na 1 * * <ALT>\na 1 0 1 x", "line 1: .*no end"),
        ("a.TextGrid", FILES["short.TextGrid"][:-7], r"line \d+: .*ends too early"),
        ("a.TextGrid", FILES["short.TextGrid"].replace("\n5\n", "\n4\n"), r"line \d+: .*more here"),
        ("a.TextGrid", FILES["short.TextGrid"].replace("\n0.25\n", "\n0.2\n"), "line 31: .*overlaps"),
    ],
)
def test_errors_give_the_file_and_line(write, name, content, message):
    with pytest.raises(ValueError, match=f"{name}, {message}"):
        read_labels(write(name, content), 8_000)


def test_limits(write, monkeypatch):
    path = write("a.lab", "")
    os.truncate(path, 129 << 20)
    with pytest.raises(ValueError, match="128 MB"):
        read_labels(path)
    monkeypatch.setattr(segments, "MAX_ITEMS", 10)
    for text in ("a " * 11, "0 1 a\n" * 11):
        with pytest.raises(ValueError, match="10 entries"):
            read_labels(write("a.lab", text))


@settings(quick, max_examples=400)
@given(
    st.sampled_from(list(FILES)),
    st.lists(
        st.tuples(st.integers(0, 250), st.integers(0, 9), st.text('09.-e"\\#*;[!\n\t \0٣x', max_size=4))
    ),
)
def test_damage_gives_labels_or_an_error(write, name, edits):
    text = FILES[name]
    for position, length, new in edits:
        text = text[:position] + new + text[position + length :]
    path = write(name, text)
    try:
        assert all(0 <= start < end and label for start, end, label in read_labels(path, 8_000).segments)
    except ValueError as error:
        assert str(error).startswith(str(path))
        assert "\n" not in str(error)


def test_choosing_a_tier(write):
    path = write("a.TextGrid", FILES["short.TextGrid"])
    assert read_labels(path, tier="words").transcript == read_labels(path, tier=2).transcript == ["w"]
    twins = write("b.TextGrid", FILES["short.TextGrid"].replace("phones", "words"))
    assert read_labels(twins).transcript == ["w"]
    with pytest.raises(ValueError, match="2 'words', 3 'words'"):
        read_labels(twins, tier="words")


def test_praatio_reads_our_textgrid(tmp_path):
    tiers = {"phones": SEGMENTS, "words": [Segment(0.5, 0.75, 'say "a"')]}
    write_textgrid(tmp_path / "a.TextGrid", tiers, duration=2)
    grid = textgrid.openTextgrid(str(tmp_path / "a.TextGrid"), includeEmptyIntervals=False)
    assert grid.maxTimestamp == 2
    assert {tier.name: [tuple(entry) for entry in tier.entries] for tier in grid.tiers} == tiers


@quick
@given(st.text('"!=[]1a食\n ', min_size=1).map(str.strip).filter(bool))
def test_any_label_stays_text_in_a_textgrid(tmp_path, label):
    written = [(1e-5, 0.3, label), (0.3, 1, "item [2]:")]
    write_textgrid(tmp_path / "a.TextGrid", {label: written})
    assert read_labels(tmp_path / "a.TextGrid", tier=label).segments == written


def test_a_tier_may_be_empty(tmp_path):
    write_textgrid(tmp_path / "a.TextGrid", [], duration=1)
    assert read_labels(tmp_path / "a.TextGrid").segments == []


def test_ctm_round_trip(tmp_path):
    write_ctm(tmp_path / "a.ctm", {";;my take": SEGMENTS}, {";;my take": [0.5, 1, 0]})
    assert (tmp_path / "a.ctm").read_text("utf-8").startswith("__my_take 1 0.000000 0.250000 é 0.5000\n")
    assert read_labels(tmp_path / "a.ctm").segments == SEGMENTS


def test_a_failed_write_keeps_the_earlier_file(write, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = write("a.ctm", "earlier")
    with pytest.raises(ValueError, match="cannot hold the label"):
        write_ctm(path, {"a": [(0, 1, "x\nb 1 0 1 y")]})
    with pytest.raises(ValueError, match="segment 1"):
        write_textgrid(path, [(0, 1, "x"), (0.5, 2, "y")])
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*a\.ctm"):
        write_textgrid(path, SEGMENTS)
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "0\t0.5\ta\n0.5\t1\tb", [(0, 0.5, "a"), (0.5, 1, "b")]),
        ("a.txt", "0e0\t5e-1\ta\n5E-01\t1e+00\tb", [(0, 0.5, "a"), (0.5, 1, "b")]),
        ("a.lab", "0 5e-1 a", [(0, 0.5, "a")]),
        ("a.txt", "0\t1\ta", [(0, 1, "a")]),
        ("a.txt", "0 1 a\n2 3 b", [(0, 1, "a"), (2, 3, "b")]),
        ("a.txt", "1\t2\t7\n2\t3\t4", [(1, 2, "7"), (2, 3, "4")]),
        ("a.txt", "0 5000000 a -3.5", [(0, 0.5, "a")]),
        ("a.lab", "0e0 5e6 a", [(0, 0.5, "a")]),
        ("a.lab", "0.00 0.50 a -12.5\n0.50 1.00 b 3.5 word", [(0, 0.5, "a"), (0.5, 1, "b")]),
        ("a.txt", "0.0\t0.5\tgain -3\n0.5 1.0 take 2", [(0, 0.5, "gain -3"), (0.5, 1, "take 2")]),
        ("a.txt", "0.0\t0.2\t\n0.2\t0.5\ta\n0.6\t0.6\t\n", [(0.2, 0.5, "a")]),
        ("a.lab", "#\n0.2 125\n0.5 125 a", [(0.2, 0.5, "a")]),
        ("a.wrd", "0 5000 gas\n3000 8000 station", [(0, 0.5, "gas"), (0.5, 1, "station")]),
        ("a.wrd", "0 4000 a\n0 8000 b\n8000 8000 c", [(0, 0.25, "a"), (0.25, 1, "b")]),
    ],
)
def test_times_are_not_taken_for_labels(write, name, text, expected):
    assert read_labels(write(name, text), 8_000).segments == expected


@pytest.mark.parametrize("name", ["a.lab", "a.rec", "a.txt", "a.mlf"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0 sil\n2200000 ay", "sil ay"),
        ("0 sil -3.5\n2200000 ay -7 I", "sil ay"),
        ("0 sil\n2200000 ay I\n3000000 m", "sil ay m"),
        ("0.0 sil\n0.22 ay", "sil ay"),
        ("sil -120.5", "sil"),
        ("sil -120\nay\n4 -3.5", "sil ay 4"),
    ],
)
def test_htks_starts_and_scores_are_not_labels(write, name, text, words):
    path = write(name, f'#!MLF!#\n"*/a.lab"\n{text}\n.\n' if name == "a.mlf" else text)
    assert read_labels(path).transcript == words.split()


@pytest.mark.parametrize(
    "text",
    [
        "3 blind mice",
        "room 101",
        "1 2 go",
        "0 is even\nso is 2",
        "4 7 1\n7 9 2",
        "0\n5",
        "3.5 percent",
        "1,000,000 times",
    ],
)
def test_numbers_in_a_transcript_are_words(write, text):
    assert read_labels(write("a.txt", text)).transcript == text.split()


def test_timits_sentence_file_is_a_transcript(write):
    assert read_labels(write("SA1.TXT", "0 46797 She had your\n")).transcript == ["She", "had", "your"]


@pytest.mark.parametrize("tier", ["spk1_phones", "phones_1", "AnnaPhones", "A - phones", "PHONE", "phn"])
def test_the_phone_tier_is_found_inside_a_longer_name(tmp_path, tier):
    tiers = {"spk1_words": [(0, 1, "word")], "headphones": [(0, 1, "on")], tier: [(0, 1, "w")]}
    write_textgrid(tmp_path / "a.TextGrid", tiers)
    assert read_labels(tmp_path / "a.TextGrid").transcript == ["w"]


@pytest.mark.parametrize(
    "names",
    [
        ["ORT-MAU", "KAN-MAU", "MAU"],
        ["ORT-MAU", "phones_1"],
        ["phonetic_notes", "phones_auto", "spk1_phones", "phonetic", "phones"],
        ["phonetic_notes", "spk1_phones"],
    ],
)
def test_the_closest_tier_name_wins(tmp_path, names):
    write_textgrid(tmp_path / "a.TextGrid", {name: [(0, 1, name)] for name in names})
    assert read_labels(tmp_path / "a.TextGrid").transcript == names[-1:]


@pytest.mark.parametrize("name", ["a.txt", "a.lab"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("phones\t\t0.0\t0.5\t0.5\ta\nphones\t\t0.5\t1.0\t0.5\tb", "line 1: .*two times"),
        ("a\t0.0\t0.5", "line 1: .*two times"),
        ("a 0 8000\nb 8000 16000\nc 16000 20000", r"line \d: .*two times"),
        ("spk1 0.0 0.5 a\nspk1 0.5 1.0 b", "line 1: .*two times"),
        ("0.0 - 0.5 a", "line 1: .*two times"),
        ("0.0s 0.5s a", "line 1: .*two times"),
        ("00:00\t00:05\ta", "line 1: .*(two times|a number)"),
        ("1\n00:00:00,000 --> 00:00:00,500\na\nb", "line 2: .*two times"),
        ("[00:00.000 --> 00:00.500] a", "line 1: .*two times"),
        ("0,0.5,1", "line 1: .*two times"),
        ("label,start,end\na,0,0.5", "line 2: .*two times"),
        ("0|0.5|a", "line 1: .*two times"),
        ("0\t1\t3\n2\t3\t7", "line 1: .*two times"),
        ("0.0\t0.5\t0.5\ta\n0.5\t0.53\t0.030\tb", "line 1: .*durations"),
        ("0 5000000 5000000 a\n5000000 7000000 2000000 b", "line 1: .*durations"),
        ("0.0\t0.5\tspk1\ta", "line 1: .*'spk1' or 'a'"),
    ],
)
def test_other_layouts_of_times_are_refused(write, name, text, message):
    with pytest.raises(ValueError, match=f"{name}, {message}"):
        read_labels(write(name, text))


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.lab", "0.00 0.50 a 0.9\n0.5 1.0 b 1", "a b"),
        ("a.lab", "0.00\t0.50\ta -12.5\n0.5 1.0 b -inf", "a b"),
        ("a.txt", "route 66\nroute 3.5", "route 66 route 3.5"),
        ("a.txt", "3.5 percent\n2 apples", "3.5 percent 2 apples"),
        ("a.txt", "it takes 1.5-2 hours", "it takes 1.5-2 hours"),
        ("a.txt", "1,250.50 dollars", "1,250.50 dollars"),
        ("a.txt", "1999 2000 were dry", "1999 2000 were dry"),
        ("a.txt", "0 46797 'Tis a suit.", "'Tis a suit."),
        ("a.txt", "2048 46797 12 people", "12 people"),
        ("a.txt", "0 46797 Stop.", "Stop."),
        ("a.lab", "4 7 1", "4 7 1"),
        ("a.lab", "4 7 oh", "4 7 oh"),
        ("a.lab", "0 3\n2200000 7", "3 7"),
        ("a.mlf", '#!MLF!#\n"a.rec"\n0 sil -1.5\n2200000 7 -3.2\n.', "sil 7"),
    ],
)
def test_numbers_are_kept_only_where_they_are_labels(write, name, text, words):
    assert read_labels(write(name, text)).transcript == words.split()


def test_a_word_inside_another_is_refused(write):
    with pytest.raises(ValueError, match=r"line 2: .*overlaps the one on line 1"):
        read_labels(write("a.wrd", "0 16000 a\n4000 8000 b\n16000 20000 c"), 16_000)


def test_times_too_small_for_htks_units_are_refused(write):
    with pytest.raises(ValueError, match=r"line 1: .*Check the units"):
        read_labels(write("a.lab", "1 2 three\n4 5 six"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.lab", "0 0.5 a 12", "line 1: .*'a 12', or 'a'"),
        ("a.txt", "0 0.5 a 12\n0.5 1 b 13", "line 1: .*'a 12', or 'a'"),
        ("a.lab", "0 0.5 a\n0.5 1 route 3.5", "line 2: .*'route 3.5', or 'route'"),
        ("a.lab", "0 0.5 a word\n0.5 1 b", "line 1: .*'a word', or 'a'"),
        ("a.txt", "0 0.5 spk1 a\n0.5 1 spk1 b", "line 1: .*'spk1 a', or 'spk1'"),
        ("a.lab", "0 0.5 0.93 a", "line 1: .*'0.93 a'"),
        ("a.txt", "0.0\ta\t0.5", "line 1: '0.5' .*an end"),
        ("a.txt", "0.0\ta\t0.5\n0.5\tb\t1.0", "line 1: '0.5' .*an end"),
        ("a.lab", "0 a 8000\n8000 b 16000", "line 1: '8000' .*an end"),
        ("a.lab", "0 a 5000000\n5000000 b 2000000", "line 1: '5000000' .*a duration"),
        ("a.txt", "0.5\t1\n1.0\t2", "line 1: .*a time and a label"),
        ("a.txt", "0.5\ta", "line 1: '0.5' could be a word"),
        ("a.txt", "a 0.5\nb 1.0", "line 1: '0.5' could be a word"),
        ("a.txt", "sil 2200\nay 4000", "line 1: '2200' could be a word"),
        ("a.lab", "sil 120\nay 33", "line 1: '120' could be a word"),
        ("a.lab", "3.5 percent", "line 1: '3.5' could be a word"),
        ("a.lab", "route 3.5 is closed", "line 1: '3.5' could be a word"),
        ("a.txt", "minus -5 degrees", "line 1: '-5' could be a word"),
        ("a.txt", "10001 hello there\n10002 good day", "line 1: '10001' could be a word"),
        ("a.txt", "# take 1\nsil a sil", "line 1: .*a comment"),
        ("a.txt", "1,250\t2,500\ta", "line 1: .*'1,250'"),
    ],
)
def test_what_can_be_read_in_two_ways_is_refused(write, name, text, message):
    with pytest.raises(ValueError, match=f"{name}, {message}"):
        read_labels(write(name, text))


@pytest.mark.parametrize(
    ("name", "text", "labels"),
    [
        ("a.lab", "0\t0.5\ta 12\n0.5\t1\tb 13", ["a 12", "b 13"]),
        ("a.lab", "0\t0.5\ta\t12\n0.5\t1\tb\t13", ["a", "b"]),
        ("a.lab", "0 0.5 in\n0.5 1 new york", ["in", "new york"]),
        ("a.lab", '0 0.5 "new york" -1.5\n0.5 1 "a" -2', ["new york", "a"]),
        ("a.txt", '"0"\t"0.5"\t"say ""a"""\n"0.5"\t"1"\t"b"', ['say "a"', "b"]),
        ("a.txt", "0,000000\t0,500000\ta, b\n0,500000\t1,000000\t1,5", ["a, b", "1,5"]),
    ],
)
def test_tabs_and_quotes_show_where_a_label_ends(write, name, text, labels):
    assert read_labels(write(name, text)).segments == [(0, 0.5, labels[0]), (0.5, 1, labels[1])]


@pytest.mark.parametrize("space", ["\xa0", "  "])
def test_timits_sentence_may_have_other_spaces(write, space):
    assert read_labels(write("a.txt", space.join(["0", "46797", "She", "had"]))).transcript == ["She", "had"]


@pytest.mark.parametrize(
    "names", [("spk1_phones", "spk2_phones"), ("A - phones", "B - phones"), ("s1", "s2")]
)
def test_every_speakers_tier_is_read(tmp_path, names):
    path, first = tmp_path / "a.TextGrid", [(0, 1, "a"), (2, 3, "c")]
    write_textgrid(path, {names[0]: first, "words": [(0, 3, "w")], names[1]: [(1, 2, "b")]})
    assert read_labels(path).segments == [(0, 1, "a"), (1, 2, "b"), (2, 3, "c")]
    write_textgrid(path, {names[0]: first, names[1]: [(0.5, 2, "b")]})
    with pytest.raises(ValueError, match=f"1 '{names[0]}', 2 '{names[1]}' .*same stretch.*--tier"):
        read_labels(path)
    assert read_labels(path, tier=names[0]).segments == first


@pytest.mark.parametrize("names", [("Anna", "Ben"), ("phones", "Ben_phones")])
def test_a_tier_that_may_be_another_speakers_is_not_passed_over(tmp_path, names):
    write_textgrid(path := tmp_path / "a.TextGrid", {names[0]: [(0, 1, "a")], names[1]: [(0.9, 2, "b")]})
    with pytest.raises(ValueError, match=f"2 '{names[1]}' label different stretches"):
        read_labels(path)


@pytest.mark.parametrize("names", [("Anna", "Ben"), ("phones", "Ben_phones")])
def test_labelled_silence_does_not_hide_another_speaker(tmp_path, names):
    path, first = tmp_path / "a.TextGrid", [(0, 1, "a"), (1, 4, "sil")]
    write_textgrid(path, {names[0]: first, names[1]: [(0, 3, "<p:>"), (3, 4, "b")]})
    with pytest.raises(ValueError, match=f"2 '{names[1]}' label different stretches"):
        read_labels(path)
    write_textgrid(path, {names[0]: first[:1], names[1]: [(1, 4, "sil")]})
    assert read_labels(path).transcript == ["a"]


@pytest.mark.parametrize("name", ["a.lab", "a.txt"])
def test_times_on_only_some_lines_are_not_labels(write, name):
    assert read_labels(write(name, "0 sil\nay\n4000000 m")).transcript == ["sil", "ay", "m"]
    with pytest.raises(ValueError, match="line 2"):
        read_labels(write(name, "0 2200000 sil\n2200000 ay\n4000000 m"))
