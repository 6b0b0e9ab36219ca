"""Writing a file whole or not at all."""

import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file in one step, so that a crash or a full disk leaves the earlier one as it was."""
    target = Path(path).resolve()  # through a link, as a plain write would go
    if target.exists() and not target.is_file():  # renaming would replace a device such as /dev/null
        raise ValueError(f"{path}: this is a folder or a device. Give the name of a file.")
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)
