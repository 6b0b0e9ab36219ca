import wave
from typing import NamedTuple

import numpy as np
import pytest

from thmm_ext.cli import main, status

RATE = 8000
PITCHES = {"high": 2400, "low": 300, "средний": 1100}


def write_tones(path, pitches, seconds, seed, rate=RATE):
    t = np.arange(round(seconds * rate)) / rate
    samples = np.concatenate([np.sin(2 * np.pi * pitch * t) for pitch in pitches])
    samples += np.random.default_rng(seed).normal(0, 0.05, len(samples))
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((8000 * samples).astype("<i2").tobytes())


@pytest.fixture(scope="session")
def voices(tmp_path_factory):
    """One tone a class, with a stray file and a recording at another rate."""
    root = tmp_path_factory.mktemp("voices")
    for split, seeds in (("train", range(5)), ("test", range(5, 7))):
        for label, pitch in PITCHES.items():
            for seed in seeds:
                write_tones(
                    root / split / label / f"{seed}.wav", [pitch], 0.3, seed, 16000 if seed == 6 else RATE
                )
    (root / "train" / "low" / ".DS_Store").write_bytes(b"\0")
    return root


@pytest.fixture(scope="session")
def phones(tmp_path_factory):
    """Recordings of six tones of 0.15 s, with a .phn beside each."""
    root = tmp_path_factory.mktemp("phones")
    for seed in range(12):
        path = root / ("train" if seed < 8 else "dev" if seed < 10 else "test") / f"u{seed}.wav"
        labels = [list(PITCHES)[(seed + k * (1 + seed % 2)) % 3] for k in range(6)]
        write_tones(path, [PITCHES[label] for label in labels], 0.15, seed)
        lines = (f"{1200 * k} {1200 * (k + 1)} {label}\n" for k, label in enumerate(labels))
        path.with_suffix(".phn").write_text("".join(lines), "utf-8")
    return root


@pytest.fixture(scope="session")
def voice_model(voices, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "voices.thmm"
    assert main(["train", voices, "-o", path, "--model", "temporal-gmm", "--components", 2]) == 0
    return path


@pytest.fixture(scope="session")
def phone_model(phones, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "phones.thmm"
    options = ["--segments", "--model", "gmm-hmm,gmm", "--components", 1, "--iterations", 3]
    assert main(["train", phones, "-o", path, *options]) == 0
    return path


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def refuses(self, *words):
        return self.status != 0 and self.err.count("\n") == 1 and all(str(word) in self.err for word in words)


@pytest.fixture
def thmm(capsys, monkeypatch):
    monkeypatch.setattr(status, "IN_LOG", (1e4, 1e4))  # or a slow machine would add lines of progress

    def run(*arguments):
        capsys.readouterr()
        try:
            code = main(arguments)
        except SystemExit as stop:
            code = stop.code
        return Result(code, *capsys.readouterr())

    return run
