"""The training and reported parts of a corpus, under any front end."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from thmm_ext import speech
from thmm_ext.metrics import TIMIT_39
from thmm_ext.speech.features import map_in_threads


class Corpus(NamedTuple):
    sample_rate: int
    train: Callable[[speech.FrontEnd], list[Any]]
    labels: list[Any] | None  # of the training sequences; utterances carry their own
    test: Callable[[speech.FrontEnd], list[Any]]
    truths: list[str]
    folding: dict[str, str | None]


def phones(root: Path, dev: bool, limit: int | None) -> Corpus:
    if dev and "dev" not in speech.splits(root):
        everything = speech.segment_corpus(root, "train")
        train, test = [item for i, item in enumerate(everything) if i % 10], everything[::10]
    else:
        train, test = (speech.segment_corpus(root, name) for name in ("train", "dev" if dev else "test"))
    train, test = train[:limit], test[:limit]
    rate = speech.choose_sample_rate([recording.audio for recording in train])
    truths = [label for u in speech.load_utterances(test, speech.FrontEnd.phone(rate)) for label in u.labels]
    return Corpus(
        rate,
        lambda front_end: speech.load_utterances(train, front_end),
        None,
        lambda front_end: speech.load_utterances(test, front_end),
        truths,
        dict(TIMIT_39) if "h#" in truths else {},
    )


def classes(root: Path, dev: bool, limit: int | None, hold: str | None, cut: bool) -> Corpus:
    """For `dev`, the training files whose names match `hold`, or else every fifth, are reported on. If `cut`,
    each of those gives two items: the second before its middle, and the second after."""
    train = list(zip(*speech.class_corpus(root, "train"), strict=True))
    if dev:
        held = [bool(re.search(hold, path.name)) if hold else i % 5 == 2 for i, (path, _) in enumerate(train)]
        train, test = (
            [item for item, out in zip(train, held, strict=True) if out == side] for side in (0, 1)
        )
    else:
        test = list(zip(*speech.class_corpus(root, "test"), strict=True))
    if limit:
        kept = sorted({label for _, label in train})[:limit]
        train, test = (
            [item for label in kept for item in [item for item in part if item[1] == label][:limit]]
            for part in (train, test)
        )
    rate, cut = speech.choose_sample_rate(*zip(*train, strict=True)), cut and dev

    def reported(front_end: speech.FrontEnd) -> list[Any]:
        def halves(path: Path) -> list[Any]:
            samples = speech.read_audio(path, rate).samples
            middle = len(samples) // 2
            return [front_end(samples[:middle][-rate:]), front_end(samples[middle:][:rate])]

        paths = [path for path, _ in test]
        return [x for pair in map_in_threads(halves, paths) for x in pair] if cut else front_end.many(paths)

    return Corpus(
        rate,
        lambda front_end: front_end.many([path for path, _ in train]),
        [label for _, label in train],
        reported,
        [label for _, label in test for _ in range(1 + cut)],
        {},
    )
