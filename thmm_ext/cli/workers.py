"""`thmm train --scheduler`: the recordings are read, and stay, on the workers of a Dask scheduler."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from thmm_ext.cli.failures import Failures
from thmm_ext.cli.reading import read_one
from thmm_ext.cli.training_set import listened_for
from thmm_ext.interop.dask import map_on_scheduler, on_scheduler
from thmm_ext.speech import FrontEnd
from thmm_ext.speech.activity import KINDS, VOICE


def survey(
    address: str, front_end: FrontEnd, paths: list[Path], labels: list[str], failures: Failures
) -> tuple[FrontEnd, list[bool]]:
    """The front end as the corpus needs it, and whether anything is heard in each recording."""
    front_end = replace(front_end, listens_for=VOICE)
    found = map_on_scheduler(address, [path.absolute() for path in paths], partial(_heard, front_end))
    for path, result in zip(paths, found, strict=True):
        if isinstance(result, str):
            failures.add(path, result)
    failures.check()
    needed = listened_for([kind for _, kind in found], labels)
    enough = KINDS[: KINDS.index(needed) + 1]
    return replace(front_end, listens_for=needed), [voice or kind in enough for voice, kind in found]


def _heard(front_end: FrontEnd, path: Path) -> Any:
    result = read_one(front_end, False, path)
    return result if isinstance(result, str) else (len(result[0]) > 0, result[1])


def fit(
    classifier: Any, address: str, front_end: FrontEnd, paths: list[Path], members: dict[str, Any]
) -> None:
    with on_scheduler(address, [path.absolute() for path in paths], front_end) as workers:
        classifier.fit_batches({label: workers.take(own) for label, own in members.items()}, background=True)
