"""How far long work has come: as bars on a terminal, or for the command line's own display."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

QUIET_SECONDS = 2.0  # a step shorter than this shows no bar


class Step:
    """A piece of work in `total` parts. One that is `hidden` has no bar, as beside others of its kind."""

    watched: ClassVar[list["Step"] | None] = None  # those under way, while something else displays them

    def __init__(
        self, name: str, total: int, done: int = 0, hidden: bool = False, delay: float = QUIET_SECONDS
    ) -> None:
        self.name, self.total, self.done, self._among = name, total, done, Step.watched
        disable = hidden or self._among is not None or None
        self._bar = tqdm(desc=name, total=total, initial=done, leave=False, delay=delay, disable=disable)
        if self._among is not None:
            self._among.append(self)

    def update(self, parts: int = 1) -> None:
        self.done += parts
        self._bar.update(parts)

    def close(self) -> None:
        self._bar.close()
        if self._among is not None:
            self._among.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


def progress(
    items: Iterable[Item], name: str, total: int | None = None, hidden: bool = False
) -> Iterator[Item]:
    with Step(name, len(items) if total is None else total, hidden=hidden) as step:  # type: ignore[arg-type]
        for item in items:
            yield item
            step.update()


@contextmanager
def watching() -> Iterator[list[Step]]:
    """The steps under way, outermost first, which then draw no bars."""
    steps: list[Step] = []
    Step.watched = steps
    try:
        yield steps
    finally:
        Step.watched = None
