"""TIMIT's standard splits."""

# ruff: noqa: SIM905  (as list literals the speakers would take a line each)

import re
from pathlib import Path

# The corpus's own core test set, and the development set of Kaldi's recipe.
CORE_TEST_SPEAKERS = frozenset(
    """mdab0 mwbt0 felc0 mtas1 mwew0 fpas0 mjmp0 mlnt0 fpkt0 mlll0 mtls0 fjlm0
    mbpm0 mklt0 fnlp0 mcmj0 mjdh0 fmgd0 mgrt0 mnjm0 fdhc0 mjln0 mpam0 fmld0""".split()
)
DEV_SPEAKERS = frozenset(
    """faks0 fdac1 fjem0 mgwt0 mjar0 mmdb1 mmdm2 mpdf0 fcmh0 fkms0 mbdg0 mbwm0 mcsh0 fadg0 fdms0 fedw0 mgjf0
    mglb0 mrtk0 mtaa0 mtdt0 mthc0 mwjg0 fnmr0 frew0 fsem0 mbns0 mmjr0 mdls0 mdlf0 mdvc0 mers0 fmah0 fdrw0
    mrcs0 mrjm4 fcal1 mmwh0 fjsj0 majc0 mjsw0 mreb0 fgjd0 fjmg0 mroa0 mteb0 mjfc0 mrjr0 fmml0 mrws1""".split()
)
_PATH = re.compile(r".*/(?P<half>train|test)/dr[1-8]/(?P<speaker>[fm][a-z]{3}\d)/s(?P<kind>[aix])\d+(\.\w+)+")


def is_timit(paths: list[Path]) -> bool:
    """Whether most of these recordings are laid out as TIMIT's: a copy may hold a few others."""
    sample = paths[:: 1 + len(paths) // 50]
    return 2 * sum(_match(path) is not None for path in sample) > len(sample)


def divide(paths: list[Path]) -> dict[str, list[Path]]:
    """Sort the recordings into the splits that they fill."""
    parts: dict[str, list[Path]] = {"train": [], "dev": [], "test": [], "full-test": []}
    seen = set()
    for path in paths:
        match = _match(path)
        # Everybody reads the two SA sentences, which would bias the phone and language models.
        if match is None or match["kind"] == "a":
            continue
        # Some copies keep a converted SI1027.WAV.wav beside each SI1027.WAV.
        sentence = match["speaker"], path.name.lower().partition(".")[0]
        if sentence in seen:
            continue
        seen.add(sentence)
        parts["train" if match["half"] == "train" else "full-test"].append(path)
        if match["half"] == "test" and match["speaker"] in DEV_SPEAKERS | CORE_TEST_SPEAKERS:
            parts["dev" if match["speaker"] in DEV_SPEAKERS else "test"].append(path)
    return {name: part for name, part in parts.items() if part}


def _match(path: Path) -> re.Match[str] | None:
    return _PATH.fullmatch(path.absolute().as_posix().lower())
