"""Which of a corpus's recordings are trained on, and whether its steady sounds are noise or its subject."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from thmm_ext.cli.failures import Failures
from thmm_ext.cli.reading import Read, read_frames
from thmm_ext.speech import FrontEnd

STEADY_SHARE, FEWEST_STEADY = 0.15, 4  # of all recordings; fewer are taken for failed ones


def has_steady_sounds(steady: Sequence[bool], classes: Sequence[Any]) -> bool:
    """Whether most recordings of some class, or many of all, are one steady sound, as speech never is."""
    codes = np.unique(np.array(classes), return_inverse=True)[1].astype(np.int64)
    in_a_class = (2 * np.bincount(codes, steady) > np.bincount(codes)).any()
    return bool(in_a_class or sum(steady) >= max(STEADY_SHARE * len(steady), FEWEST_STEADY))


def read_for_training(
    front_end: FrontEnd,
    items: Sequence[Any],
    classes: Sequence[Any],
    failures: Failures,
    segments: bool = False,
) -> tuple[FrontEnd, Read]:
    """The front end as the corpus needs it, and the frames. `classes` are of the training items, which come first."""
    front_end = replace(front_end, steady_sounds=False)
    read = read_frames(front_end, items, failures, segments)
    if not has_steady_sounds(read.steady[: len(classes)], classes):
        return front_end, read
    del read
    front_end = replace(front_end, steady_sounds=True)
    return front_end, read_frames(front_end, items, failures, segments)


def audible_by_class(
    paths: Sequence[Path], labels: Sequence[str], audible: Sequence[bool], failures: Failures
) -> dict[str, list[int]]:
    """The numbers of each class's recordings, less those in which nothing is heard."""
    members, silent = defaultdict(list), {}
    for number, (path, label) in enumerate(zip(paths, labels, strict=True)):
        if audible[number]:
            members[label].append(number)
        elif path not in failures:
            silent[path] = label
    for path, label in silent.items():
        if label not in members:
            failures.add(
                path, f"{path}: no voice is heard in any recording of {label!r}. Record the class again."
            )
    failures.check()
    warn_of_silence(list(silent))
    return dict(members)


def warn_of_silence(paths: Sequence[Path]) -> None:
    if paths:
        names = ", ".join(map(str, paths))
        warnings.warn(
            f"Left out {len(paths)} recording(s) in which no voice is heard: {names}.", stacklevel=1
        )
