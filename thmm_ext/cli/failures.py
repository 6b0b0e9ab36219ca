"""The files that a command could not use, which it lists together."""

from pathlib import Path


class Failures(Exception):
    """A message for each such file."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: dict[Path, str] = {}

    def add(self, path: Path, error: Exception | str) -> None:
        self.messages.setdefault(path, str(error))

    def __contains__(self, path: Path) -> bool:
        return path in self.messages

    def check(self) -> None:
        if self.messages:
            raise self

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        """The distinct messages. A bad label file for many recordings is reported once."""
        return list(dict.fromkeys(self.messages[path] for path in sorted(self.messages)))
