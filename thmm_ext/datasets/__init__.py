"""Small data sets that come with the package. data/README.md gives their credit and licences."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

__all__ = ["TrainTest", "japanese_vowels", "russian_folder"]

_DATA = Path(__file__).parent / "data"


class TrainTest(NamedTuple):
    X_train: list[NDArray[np.float64]]
    y_train: NDArray[np.int64]
    X_test: list[NDArray[np.float64]]
    y_test: NDArray[np.int64]


def japanese_vowels() -> TrainTest:
    """Nine speakers, labelled 1 to 9, saying /ae/: 270 training and 370 test utterances.

    An utterance is 7 to 29 frames of 12 LPC cepstra. By Kudo, Toyama and Shimbo (1999); CC BY 4.0.
    """
    parts: list[Any] = []
    with np.load(_DATA / "japanese_vowels.npz") as data:
        for split in ("train", "test"):
            frames = data[f"{split}_millionths"] / 1e6
            parts.append(np.split(frames, np.cumsum(data[f"{split}_lengths"])[:-1]))
            parts.append(data[f"{split}_speakers"].astype(np.int64))
    return TrainTest(*parts)


def russian_folder() -> Path:
    """The folder of an excerpt of Nickolay V. Shmyrev's festvox-ru: one speaker, with phone labels.

    It holds `train` and `test`, each with Ogg recordings beside Festival .lab files. Read it with
    `thmm_ext.speech.segment_corpus`, which needs the speech extra.
    """
    return _DATA / "russian"
