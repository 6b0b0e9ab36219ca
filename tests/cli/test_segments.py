import json
import shutil

import numpy as np
import pytest

from thmm_ext.speech import read_ctm, read_labels, write_textgrid

SMALL = ("--segments", "--model", "gmm-hmm", "--components", 1, "--iterations", 3)


@pytest.fixture
def recording(phones, tmp_path):
    """A recording with no labels beside it, and its true segments."""
    shutil.copy(phones / "test" / "u10.wav", path := tmp_path / "my take.wav")
    return path, read_labels(phones / "test" / "u10.phn", 8000)


def assert_close(found, truth):
    assert found.transcript == truth.transcript
    np.testing.assert_allclose([s[:2] for s in found.segments], [s[:2] for s in truth.segments], atol=0.035)


def test_eval_shows_each_model_beside_the_combination(thmm, phones, phone_model):
    result = json.loads(thmm("eval", phone_model, phones, "--json").out)
    assert (result["error_rate"], result["n"], list(result["models"])) == (0, 12, ["gmm-hmm", "gmm"])
    assert [line.split()[0] for line in thmm("eval", phone_model, phones).out.splitlines()[1:]] == [
        "gmm-hmm",
        "gmm",
        "combined",
    ]


def test_recognition_counts_edits_against_a_transcript(thmm, phone_model, recording):
    path, truth = recording
    path.with_suffix(".txt").write_text(" ".join([*truth.transcript, "new"]), "utf-8")
    result = json.loads(thmm("eval", phone_model, path.parent, "--recognize", "--json").out)
    assert [result[key] for key in ("n", "deletions", "errors", "unseen")] == [7, 1, 1, {"new": 1}]
    assert "1 deletions" in thmm("eval", phone_model, path.parent, "--recognize").out


def test_predict_finds_boundaries_and_its_output_is_no_reference(thmm, phone_model, recording, tmp_path):
    path, truth = recording
    assert thmm("predict", phone_model, path).out == f"{path}\t{tmp_path / 'my take.predicted.TextGrid'}\n"
    assert_close(read_labels(tmp_path / "my take.predicted.TextGrid"), truth)
    assert thmm("predict", phone_model, path, "--format", "ctm").status == 0
    assert_close(read_ctm(tmp_path / "my take.predicted.ctm")["my_take", "1"], truth)
    assert thmm("eval", phone_model, tmp_path).refuses("label file is missing")


def test_predict_keeps_given_boundaries_and_never_replaces_labels(thmm, phone_model, recording, tmp_path):
    path, truth = recording
    write_textgrid(own := path.with_suffix(".TextGrid"), [s._replace(label="x") for s in truth.segments])
    before = own.read_bytes()
    for output in (own, tmp_path):
        assert thmm("predict", phone_model, path, "-o", output, "--force").refuses(own, "own labels")
    assert thmm("predict", phone_model, path, "-o", tmp_path / "out").status == 0
    assert read_labels(tmp_path / "out" / own.name).segments == truth.segments
    assert thmm("predict", phone_model, path, "-o", tmp_path / "out").refuses("--force")
    assert thmm("predict", phone_model, path, "-o", tmp_path / "out", "--force").status == 0
    assert own.read_bytes() == before


def test_namesakes_keep_their_folders(thmm, phone_model, recording, tmp_path):
    for folder in "ab":
        (tmp_path / "in" / folder).mkdir(parents=True)
        shutil.copy(recording[0], tmp_path / "in" / folder / "1.wav")
    assert thmm("predict", phone_model, tmp_path / "in", "-o", tmp_path / "all.ctm").status == 0
    assert list(read_ctm(tmp_path / "all.ctm")) == [("a/1", "1"), ("b/1", "1")]


def test_forgetting_segments_is_pointed_out(thmm, phones, tmp_path):
    assert thmm("train", phones, "-o", tmp_path / "m").refuses(phones, "--segments")


def test_align(thmm, phone_model, recording, tmp_path):
    path, truth = recording
    assert thmm("align", phone_model, path).refuses(path, "transcript is missing")
    for words, cause in ((["low", "hm"], "'hm'"), (["low"] * 200, "too long")):
        path.with_suffix(".txt").write_text(" ".join(words))
        assert thmm("align", phone_model, path).refuses("my take.txt", cause)
    path.with_suffix(".txt").write_text(" ".join(truth.transcript), "utf-8")
    assert thmm("align", phone_model, path).status == 0
    assert_close(read_labels(tmp_path / "my take.aligned.TextGrid"), truth)


def test_training_from_transcripts_without_times(thmm, phones, tmp_path):
    shutil.copytree(phones / "train", corpus := tmp_path / "corpus")
    for path in corpus.glob("*.phn"):
        path.with_suffix(".txt").write_text(" ".join(read_labels(path, 8000).transcript), "utf-8")
        path.unlink()
    assert thmm("train", corpus, "-o", tmp_path / "m", *SMALL).status == 0
    assert json.loads(thmm("eval", tmp_path / "m", phones, "--json").out)["errors"] == 0


def test_timit_is_split_and_folded(thmm, phones, tmp_path):
    for path in phones.glob("t*/*.wav"):
        testing = path.parent.name == "test"
        target = (
            tmp_path
            / "timit"
            / ("TEST/DR1/MDAB0" if testing else "TRAIN/DR1/FCJF0")
            / f"SX{path.stem[1:]}.WAV"
        )
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
        text = path.with_suffix(".phn").read_text("utf-8").replace("low", "h#").replace("средний", "q")
        target.with_suffix(".PHN").write_text(text.replace("high", "ih" if testing else "ix"))
    assert thmm("train", tmp_path / "timit", "-o", tmp_path / "m", *SMALL, "--paper").status == 0
    for fold, expected in (((), (0, 8)), (("--fold", "none"), (4, 12))):
        result = json.loads(thmm("eval", tmp_path / "m", tmp_path / "timit", "--json", *fold).out)
        assert (result["errors"], result["n"]) == expected
