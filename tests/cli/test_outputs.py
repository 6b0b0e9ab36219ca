"""No command replaces a file that it did not write, or one that was changed since, without being told to."""

import shutil

import pytest

import thmm_ext as te
from thmm_ext.cli import predict
from thmm_ext.speech import read_ctm, read_labels, write_ctm, write_textgrid


@pytest.fixture
def takes(phones, tmp_path):
    """Two recordings in corpus/wav, with transcripts beside them."""
    (folder := tmp_path / "corpus" / "wav").mkdir(parents=True)
    for name in "ab":
        shutil.copy(phones / "test" / "u10.wav", folder / f"{name}.wav")
        words = read_labels(phones / "test" / "u10.phn", 8000).transcript
        (folder / f"{name}.txt").write_text(" ".join(words), "utf-8")
    return folder


@pytest.mark.parametrize("suffix", ["TextGrid", "ctm"])
@pytest.mark.parametrize(("command", "kind"), [("align", "aligned"), ("predict", "predicted")])
def test_corrections_are_kept_and_the_rest_is_done(thmm, phone_model, takes, command, kind, suffix):
    arguments = command, phone_model, takes, "--format", suffix
    assert thmm(*arguments).status == thmm(*arguments).status == 0
    first, second = (takes / f"{name}.{kind}.{suffix}" for name in "ab")
    written = first.read_bytes()
    first.write_bytes(corrected := written.replace(b"low", b"high", 1))
    second.unlink()
    run = thmm(*arguments)
    assert run.refuses(first, "--force") and first.read_bytes() == corrected
    assert run.out == f"{takes / 'b.wav'}\t{second}\n" and second.exists()
    assert thmm(*arguments, "--force").status == 0 and first.read_bytes() == written
    first.chmod(0o444)
    assert thmm(*arguments, "--force").refuses(first, "read-only")


def test_a_file_saved_while_the_command_works_is_kept(thmm, phone_model, takes, monkeypatch):
    def slow(path, read=predict.read_model):
        (takes / "a.aligned.TextGrid").write_text("mine")
        return read(path)

    monkeypatch.setattr(predict, "read_model", slow)
    assert thmm("align", phone_model, takes).refuses("a.aligned.TextGrid")
    assert (takes / "a.aligned.TextGrid").read_text() == "mine" and (takes / "b.aligned.TextGrid").exists()


@pytest.mark.parametrize("command", ["align", "predict"])
@pytest.mark.parametrize("given", [".", "wav", "wav/a.wav"])
def test_labels_that_were_not_read_are_never_replaced(thmm, phone_model, takes, tmp_path, command, given):
    corpus, segments = takes.parent, [(0, 0.9, "low")]
    for folder in "lab", "textgrid":
        (corpus / folder).mkdir()
    (corpus / "lab" / "a.lab").write_text("0 0.9 low")
    write_textgrid(apart := corpus / "textgrid" / "a.TextGrid", segments)
    write_textgrid(beside := takes / "b.TextGrid", segments)
    write_ctm(master := takes / "all.ctm", {"a": segments})
    for extra in (), ("--labels", corpus / "lab"):
        for output, kept in (apart.parent, apart), (master, master):
            assert thmm(command, phone_model, corpus / given, *extra, "-o", output, "--force").status == 1
            assert read_labels(kept).segments == segments
    assert thmm(command, phone_model, takes / "a.wav", "-o", beside, "--force").refuses("own labels")


def test_a_link_does_not_lead_to_a_recording_being_replaced(thmm, phone_model, voices, takes):
    for name in "a.aligned.TextGrid", "model":
        (takes / name).symlink_to(takes / "b.wav")
    assert thmm("align", phone_model, takes / "a.wav", "--force").refuses("recording")
    assert thmm("train", voices, "-o", takes / "model", "--force").refuses("recording")


@pytest.mark.parametrize("command", ["train", "enroll"])
def test_a_model_replaces_only_a_model(thmm, voices, voice_model, tmp_path, command):
    shutil.copytree(voices / "train" / "low", tmp_path / "new" / "other")
    inputs = (
        (voices, "--model", "gmm", "--components", 1)
        if command == "train"
        else (voice_model, tmp_path / "new")
    )
    (output := tmp_path / "results.csv").write_text("1,2")
    assert thmm(command, *inputs, "-o", output).refuses(output, "--force") and output.read_text() == "1,2"
    assert thmm(command, *inputs, "-o", output, "--force").status == 0
    assert thmm(command, *inputs, "-o", output).status == 0 and not te.load(output).segments
    output.chmod(0o444)
    assert thmm(command, *inputs, "-o", output, "--force").refuses(output, "read-only")


@pytest.mark.parametrize(
    ("kept", "output"),
    [
        ("annotations/a.TextGrid", "annotations"),
        ("annotations/other.TextGrid", "annotations/other.TextGrid"),
        ("../ref.ctm", "../ref.ctm"),
    ],
)
def test_labels_are_kept_wherever_they_lie(thmm, phone_model, takes, kept, output):
    (takes.parent / "annotations").mkdir()
    path, segments = takes.parent / kept, [(0, 0.9, "low")]
    (write_ctm if path.suffix == ".ctm" else write_textgrid)(path, {"a": segments})
    run = thmm("predict", phone_model, takes / "a.wav", "--recognize", "-o", takes.parent / output, "--force")
    assert run.refuses("own labels") and read_labels(path).segments == segments


def test_predictions_do_not_replace_alignments_that_serve_as_labels(thmm, phone_model, takes):
    arguments = phone_model, takes, "-o", takes.parent / "annotations", "--force"
    assert thmm("align", *arguments).status == thmm("align", *arguments).status == 0
    assert thmm("predict", *arguments, "--recognize").refuses("own labels")


def test_a_corrected_prediction_given_as_labels_is_read_and_kept(thmm, phone_model, takes, tmp_path):
    write_textgrid(path := takes / "a.predicted.TextGrid", {"predicted": (segments := [(0.1, 0.7, "low")])})
    assert thmm("predict", phone_model, takes, "--labels", path, "--force").refuses(path, "own labels")
    assert read_labels(path).segments == segments
    assert thmm("predict", phone_model, takes, "--labels", path, "-o", tmp_path / "out").status == 0
    assert [segment[:2] for segment in read_labels(tmp_path / "out" / "a.TextGrid").segments] == [(0.1, 0.7)]


def lines_of(path, name):
    return [line for line in path.read_text("utf-8").splitlines() if line.startswith(f"{name} ")]


def test_a_ctm_keeps_the_lines_of_recordings_that_were_not_done_again(thmm, phone_model, takes, tmp_path):
    arguments = "-o", (output := tmp_path / "x.ctm"), "--force"
    assert thmm("align", phone_model, takes, *arguments).status == 0
    written, transcript = output.read_text("utf-8"), (takes / "b.txt").read_text("utf-8")
    output.write_text(written.replace("low", "mine") + ";; checked\n", "utf-8")
    corrected = lines_of(output, "b")
    (takes / "b.txt").write_text("unknown")
    for given, status in (takes, 1), (takes / "a.wav", 0):
        assert thmm("align", phone_model, given, *arguments).status == status
        assert lines_of(output, "b") == corrected != [] and ";; checked" in output.read_text("utf-8")
        assert lines_of(output, "a") == [line for line in written.splitlines() if line.startswith("a ")]
    with pytest.raises(FileExistsError):
        write_ctm(output, {})
    (takes / "b.txt").write_text(transcript, "utf-8")
    assert thmm("align", phone_model, takes, *arguments).status == 0
    assert lines_of(output, "b") == [line.replace("mine", "low") for line in corrected]


def test_a_bad_transcript_leaves_its_recordings_earlier_lines(thmm, phone_model, takes, tmp_path):
    arguments = "align", phone_model, takes, "-o", (output := tmp_path / "x.ctm"), "--force"
    assert thmm(*arguments).status == 0
    written = output.read_bytes()
    (takes / "a.txt").write_text("unknown")
    assert thmm(*arguments).refuses("'unknown'") and output.read_bytes() == written


def test_a_ctm_neither_loses_predictions_nor_mixes_them_with_alignments(thmm, phone_model, takes, tmp_path):
    arguments = "-o", (output := tmp_path / "x.ctm"), "--force"
    assert thmm("predict", phone_model, takes, *arguments).status == 0
    written = output.read_bytes()
    (takes / "b.txt").write_text("unknown")
    assert thmm("align", phone_model, takes, *arguments).status == 1 and output.read_bytes() == written


def test_a_name_does_not_depend_on_which_namesakes_are_done(thmm, phone_model, takes, tmp_path):
    shutil.copytree(takes, takes.with_name("more"))
    (takes / "a.txt").unlink()
    (takes / "b.txt").unlink()
    arguments = "-o", (output := tmp_path / "x.ctm"), "--force"
    assert thmm("align", phone_model, takes.parent, *arguments).status == 1
    assert (
        thmm("align", phone_model, takes.with_name("more") / "a.wav", takes / "b.wav", *arguments).status == 1
    )
    assert [name for name, _ in read_ctm(output)] == ["more/a", "more/b"]


def test_a_model_never_replaces_a_recording_of_any_suffix(thmm, voices, tmp_path):
    (output := tmp_path / "take.snd").write_bytes(data := (voices / "train/low/0.wav").read_bytes())
    assert thmm("train", voices, "--model", "gmm", "-o", output, "--force").refuses(output, "a recording")
    assert output.read_bytes() == data
