"""Which of a corpus's recordings are trained on, and which kind of sound the activity detector accepts."""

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
from thmm_ext.speech.activity import KINDS, VOICE

# Fewer recordings than this without a voice are taken for failed ones: a share of all, or a number.
SHARE, FEWEST, FEWEST_IN_A_CLASS, DECISIVE_SHARE = 0.15, 4, 2, 1 / 3


def listened_for(kinds: Sequence[str | None], classes: Sequence[Any]) -> str:
    """The most permissive of `KINDS` that is needed by most recordings of one class, or by many overall."""
    codes = np.unique(np.array(classes), return_inverse=True)[1].astype(np.int64)
    sizes = np.bincount(codes)
    for rank in range(len(KINDS) - 1, 0, -1):
        needy = np.bincount(codes, [kind in KINDS[rank:] for kind in kinds])
        many = min(max(SHARE * len(codes), FEWEST), DECISIVE_SHARE * len(codes))
        if needy.sum() > many or ((2 * needy > sizes) & (needy >= FEWEST_IN_A_CLASS)).any():
            return KINDS[rank]
    return VOICE


def read_for_training(
    front_end: FrontEnd,
    items: Sequence[Any],
    classes: Sequence[Any],
    failures: Failures,
    segments: bool = False,
) -> tuple[FrontEnd, Read]:
    """The front end as the corpus needs it, and the frames. `classes` are of the training items, which come first."""
    needed = VOICE
    while True:
        front_end = replace(front_end, listens_for=needed)
        read = read_frames(front_end, items, failures, segments)
        needed = listened_for(read.kinds[: len(classes)], classes)
        if KINDS.index(needed) <= KINDS.index(front_end.listens_for):
            return front_end, read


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
                path,
                f"{path}: no voice is heard in any recording of {label!r}. Record the class again or, if it is "
                "another kind of sound, give two or more recordings of it.",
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
