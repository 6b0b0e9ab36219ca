import json
import shutil

import numpy as np
import pytest

import thmm_ext as te
from thmm_ext.classify.ensemble.rules import RULES
from thmm_ext.cli import options
from thmm_ext.inference import chunks
from thmm_ext.speech import FrontEnd, store

SMALL = ("--components", 2, "--states", 2, "--iterations", 3)


@pytest.mark.parametrize("name", [*options.MODELS, "gmm,ldm"])
def test_each_model_tells_the_tones_apart(name, thmm, voices, tmp_path):
    assert thmm("train", voices / "train", "-o", tmp_path / "m", "--model", name, *SMALL).status == 0
    result = json.loads(thmm("eval", tmp_path / "m", voices / "test", "--json").out)
    assert (result["error_rate"], result["n"]) == (0, 6)
    assert te.load(tmp_path / "m").front_end == FrontEnd.speaker(8000)


def test_the_default_recipe(thmm, voices, tmp_path):
    for label in ("low", "high"):
        (tmp_path / "few" / label).mkdir(parents=True)
        shutil.copy(voices / "train" / label / "0.wav", tmp_path / "few" / label)
    assert thmm("train", tmp_path / "few", "-o", tmp_path / "m").status == 0
    assert thmm("predict", tmp_path / "m", voices / "test" / "low" / "5.wav").out.endswith("\tlow\n")


def test_errors_and_unseen_classes_are_counted(thmm, voices, voice_model, tmp_path):
    for source, label in (("low", "low"), ("high", "средний"), ("high", "stranger")):
        shutil.copytree(voices / "test" / source, tmp_path / label)
    run = thmm("eval", voice_model, tmp_path, "--json")
    result = json.loads(run.out)
    assert (result["error_rate"], result["unseen"]) == (4 / 6, {"stranger": 2}) and "stranger" in run.err
    assert {"true": "средний", "predicted": "high", "n": 2} in result["confusions"]
    assert "66.67%: 4 of 6" in thmm("eval", voice_model, tmp_path).out


def test_predict_takes_files_and_folders(thmm, voices, voice_model):
    paths = [voices / "test" / "средний" / "6.wav", *sorted((voices / "test" / "low").iterdir())]
    lines = thmm("predict", voice_model, paths[0], paths[1].parent).out.splitlines()
    assert lines == [f"{path}\t{path.parent.name}" for path in paths]
    assert te.load(voice_model).predict(paths) == [path.parent.name for path in paths]


def test_a_command_repeats_exactly_and_the_seed_changes_it(thmm, voices, tmp_path):
    for name, seed in (("a", ()), ("b", ()), ("c", ("--seed", 1))):
        thmm("train", voices, "-o", tmp_path / name, "--model", "gmm", *SMALL, *seed)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != (tmp_path / "c").read_bytes()


def assert_same_scores(first, second, voices):
    first, second = te.load(first), te.load(second)
    X = first.front_end.many(sorted(voices.glob("test/*/*.wav")))
    np.testing.assert_allclose(
        first.classifier.log_likelihoods(X), second.classifier.log_likelihoods(X), 1e-3
    )


def test_features_on_disk_give_the_same_model(thmm, voices, voice_model, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SPILL_BYTES", 10_000)
    monkeypatch.setattr(store, "BATCH_FRAMES", 50)
    monkeypatch.setattr(te.SequenceClassifier, "fit", None)
    assert (
        thmm("train", voices, "-o", tmp_path / "m", "--model", "temporal-gmm", "--components", 2).status == 0
    )
    assert_same_scores(tmp_path / "m", voice_model, voices)
    assert json.loads(thmm("eval", tmp_path / "m", voices, "--json").out)["errors"] == 0


def test_a_recipe_that_needs_memory_says_how_much_it_used(thmm, voices, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "total_memory", lambda: 8 * 15 * 30 * 26 * 4 / 2)
    run = thmm("train", voices, "-o", tmp_path / "m", "--model", "gmm,ldm", *SMALL)
    assert "50%" in run.err and "on 6 recordings" in run.out


def test_a_scheduler_gives_the_same_model(thmm, voices, voice_model, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {
        "host": "127.0.0.1",
        "protocol": "tcp://",
        "dashboard_address": "127.0.0.1:0",
        "processes": False,
    }
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        run = thmm(
            "train", voices, "-o", tmp_path / "m", "--components", 2, "--scheduler", cluster.scheduler_address
        )
    assert run.status == 0, run.err
    assert_same_scores(tmp_path / "m", voice_model, voices)


def test_dev_recordings_calibrate(thmm, voices, tmp_path):
    run = thmm(
        "train", voices / "train", "-o", tmp_path / "m", "--model", "gmm", "--dev", voices / "test", *SMALL
    )
    assert run.status == 0, run.err
    assert (
        te.load(tmp_path / "m").classifier.calibration_
        != type(te.load(tmp_path / "m").classifier.calibration_)()
    )


@pytest.mark.parametrize("content", [b"", b"not audio" * 20])
def test_a_bad_recording_is_named_and_the_old_model_stays(content, thmm, voices, voice_model, tmp_path):
    shutil.copytree(voices / "train", corpus := tmp_path / "corpus")
    (corpus / "low" / "bad\n.wav").write_bytes(content)
    shutil.copy(voice_model, model := tmp_path / "m")
    assert thmm("train", corpus, "-o", model, "--model", "gmm").refuses("bad\\n.wav")
    assert thmm("eval", model, corpus).refuses("bad\\n.wav")
    assert thmm("predict", model, corpus / "absent.wav").refuses("absent.wav")
    assert model.read_bytes() == voice_model.read_bytes()


def test_wrong_paths_and_options_get_one_line(thmm, voices, voice_model, tmp_path):
    recording = voices / "test" / "low" / "5.wav"
    assert thmm("train", tmp_path / "absent", "-o", tmp_path / "no" / "m").refuses("cannot write")
    assert thmm("train", voices, "-o", tmp_path).refuses(tmp_path, "folder")
    assert thmm("train", voices, "-o", recording).refuses(recording)
    assert thmm("train", voices, "-o", tmp_path / "m", "--model", "hmm").refuses("temporal-hmm")
    assert thmm("train", voices, "-o", tmp_path / "m", "--states", 0).refuses("--states")
    assert thmm("eval", tmp_path / "absent", voices).refuses("absent")
    assert thmm("eval", recording, voices).refuses("5.wav", "not a thmm_ext model")
    assert thmm("eval", voice_model, voices, "--split", "dev").refuses("train, test")
    assert thmm("align", voice_model, recording).refuses(voice_model, "--segments")
    te.save(te.LinearDynamicModel(2), tmp_path / "bare")
    assert thmm("predict", tmp_path / "bare", recording).refuses("bare", "feature settings")


def test_the_rules_on_offer_are_the_librarys():
    assert set(options.RULES) == {*RULES, "likelihood"}


def test_demo(thmm):
    rows = [line for line in thmm("demo").out.splitlines() if " of 370" in line]
    assert [row.split()[0] for row in rows] == ["GMM,", "temporal", "temporal", "linear"]
    assert all(int(row.partition(" of 370")[0].split()[-1]) < 20 for row in rows)


def test_a_wrapping_folder_or_a_lone_split_is_no_class(thmm, voices, voice_model, tmp_path):
    shutil.copytree(voices, tmp_path / "unpacked" / "voices")
    shutil.copytree(voices / "test", tmp_path / "lone" / "test")
    for given in ("unpacked", "lone"):
        result = json.loads(thmm("eval", voice_model, tmp_path / given, "--json").out)
        assert (result["errors"], result["n"]) == (0, 6)


def test_a_class_in_an_unread_format_is_not_dropped(thmm, voices, tmp_path):
    shutil.copytree(voices / "train", tmp_path / "corpus")
    (tmp_path / "corpus" / "phone").mkdir()
    (tmp_path / "corpus" / "phone" / "1.amr").write_bytes(b"#!AMR\n")
    assert thmm("train", tmp_path / "corpus", "-o", tmp_path / "m").refuses("1.amr", "WAV")


def test_recordings_below_the_models_rate_are_pointed_out(thmm, voices, tmp_path):
    shutil.copytree(voices / "test", tmp_path / "wide", ignore=shutil.ignore_patterns("5.wav"))
    assert thmm("train", tmp_path / "wide", "-o", tmp_path / "m", "--model", "gmm", *SMALL).status == 0
    assert not thmm("eval", tmp_path / "m", tmp_path / "wide").err
    assert "only 8000 Hz" in thmm("predict", tmp_path / "m", voices / "test" / "low" / "5.wav").err
