"""The line that tells what a long command is doing."""

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from thmm_ext._progress import Step, watching

# The seconds before the first line, and between lines. A terminal's is redrawn; a log gets a new one each time.
ON_TERMINAL, IN_LOG = (2.0, 0.25), (10.0, 10.0)

_lock = threading.RLock()
_drawn = 0  # characters on the terminal's last line


@contextmanager
def displayed(command: str) -> Iterator[None]:
    started, finished, terminal = time.monotonic(), threading.Event(), sys.stderr.isatty()

    def show(steps: list[Step]) -> None:
        wait, pause = ON_TERMINAL if terminal else IN_LOG
        while not finished.wait(wait):
            wait, (minutes, seconds) = pause, divmod(int(time.monotonic() - started), 60)
            counts = {step.name: f"{step.name} {step.done}/{step.total}" for step in steps.copy()}
            _draw(f"thmm {command} {minutes}:{seconds:02} {', '.join(counts.values())}".rstrip(), terminal)

    with watching() as steps:
        (thread := threading.Thread(target=show, args=[steps], daemon=True)).start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
            with out_of_the_way():
                pass


@contextmanager
def out_of_the_way() -> Iterator[None]:
    """Wipe the line, and keep it away while something else is printed."""
    with _lock:
        if _drawn:
            _draw("", True)
        yield


def _draw(text: str, terminal: bool) -> None:
    global _drawn
    with _lock, suppress(OSError):
        if terminal:
            text = text[: shutil.get_terminal_size().columns - 1]
            text, _drawn = f"\r{text.ljust(_drawn)}\r", len(text)
        print(text, end="" if terminal else "\n", file=sys.stderr, flush=True)
