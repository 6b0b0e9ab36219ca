"""From the paths on a command line to frames and models."""

import gc
import os
import pickle
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from thmm_ext.interop import saving_file
from thmm_ext.speech import FrontEnd, Recording, choose_sample_rate, load_utterance, splits
from thmm_ext.speech.features import map_in_threads
from thmm_ext.speech.store import FrameStore
from thmm_ext.speech.trained import AudioClassifier

FILES_AT_ONCE = 64


def split_of(corpus: Path, usual: str, named: str | None = None) -> str | None:
    """The split to read: the one named or, of a divided corpus, the command's usual one."""
    if named is not None:
        return named
    found = splits(corpus)
    present = usual in found or (usual == "test" and "full-test" in found)
    return usual if present and len(found) > 1 else None


def read_header(path: Path) -> tuple[FrontEnd, bool]:
    """A model's front end and whether it labels segments, without the wait for torch."""
    if (header := saving_file.read(path)[0].get("audio")) is None:
        raise ValueError(
            f"{path}: this model has no feature settings, so it cannot read audio. Use one from thmm train, "
            "or save speech.AudioClassifier(front_end, classifier)."
        )
    try:
        return FrontEnd(**header["front_end"]), bool(header["segments"])
    except (TypeError, KeyError, ValueError):
        raise saving_file.damaged(path, "its feature settings are not valid") from None


def read_model(path: Path) -> AudioClassifier:
    return import_module("thmm_ext.interop.saving").load(path)


def check_bandwidth(front_end: FrontEnd, paths: Sequence[Path]) -> None:
    """Resampling cannot restore the frequencies that a model has learnt to expect."""
    rate = choose_sample_rate(paths[:: 1 + len(paths) // 8])
    if rate < min(front_end.sample_rate, 16_000):
        warnings.warn(
            f"The model was trained at {front_end.sample_rate} Hz, but recordings here have only {rate} Hz, "
            "which adds errors. Train on recordings like these.",
            stacklevel=1,
        )


def read_frames(front_end: FrontEnd, items: Sequence[Path | Recording]) -> tuple[FrameStore, list[Any]]:
    """Each item's frames and, if it is a recording with timed labels, its segments' bounds."""

    def read(item: Path | Recording) -> tuple[Any, Any]:
        if isinstance(item, Path):
            return front_end(item), None
        return load_utterance(item, front_end)[:2] if item.labels.segments else read(item.audio)

    store, bounds = FrameStore(front_end.n_features), []
    results = _all(read, items)
    for frames, own in tqdm(results, "features", len(items), leave=False, delay=1, disable=None):
        store.append(frames)
        bounds.append(own)
    return store, bounds


def _all(read: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    done = 0
    # Other systems cannot fork safely, and a process that has torch already has nothing to wait for.
    if sys.platform == "linux" and "torch" not in sys.modules:
        for result in _while_torch_imports(read, items):
            done += 1
            yield result
    for start in range(done, len(items), FILES_AT_ONCE):
        yield from map_in_threads(read, items[start : start + FILES_AT_ONCE])


def _while_torch_imports(read: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """The results for as many of the first items as a child process reads meanwhile.

    Importing holds the GIL for seconds, so a thread would get nowhere.
    """
    parent = os.getpid()
    with tempfile.TemporaryFile() as file:  # nameless, so only the child can write what is unpickled here
        with warnings.catch_warnings(action="ignore"):  # of BLAS's idle threads
            child = os.fork()
        if child == 0:
            try:
                _read_ahead(read, items, file, parent)
            finally:
                os._exit(0)
        gc.disable()  # the imports make many objects and little garbage
        try:
            import_module("thmm_ext.classify.sequence")
        finally:
            gc.freeze()
            gc.enable()
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        file.seek(0)
        with suppress(EOFError, pickle.UnpicklingError):  # the last result may be cut short
            while True:
                yield pickle.load(file)


def _read_ahead(read: Callable[[Any], Any], items: Sequence[Any], file: IO[bytes], parent: int) -> None:
    warnings.simplefilter("error", UserWarning)  # stop at any trouble: the parent will meet it and say so
    for item in items:
        if os.getppid() != parent:
            return
        pickle.dump(read(item), file)
        file.flush()
