"""Writing a file whole or not at all, and never over someone's work."""

import errno
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

BLANK = "0" * 64  # stands for a file's checksum while that is computed
STAMP_NAME = "thmm_ext sha256"
STAMP = f"{STAMP_NAME} {BLANK}"  # goes in a comment of a text file


def stamped(text: str) -> bytes:
    """The text in UTF-8, with its checksum in its `STAMP`."""
    data = text.encode(errors="replace")
    return data.replace(STAMP.encode(), STAMP.replace(BLANK, hashlib.sha256(data).hexdigest()).encode(), 1)


def has_valid_stamp(path: Path) -> bool:
    """Whether the file is byte for byte what `stamped` gave."""
    data = path.read_bytes()
    found = re.search(STAMP_NAME.encode() + rb" ([0-9a-f]{64})", data)
    if found is None:
        return False
    return hashlib.sha256(data.replace(found[0], STAMP.encode(), 1)).hexdigest().encode() == found[1]


def check_replaceable(
    path: str | os.PathLike[str],
    is_ours: Callable[[Path], bool],
    overwrite: bool,
    option: str = "overwrite=True",
) -> None:
    """Refuse a read-only file and, unless `overwrite`, one that is neither empty nor our unchanged output."""
    target = Path(path).resolve()
    if not target.exists():
        return
    if not target.is_file():  # renaming would replace a device such as /dev/null
        raise ValueError(f"{path}: this is a folder or a device. Give the name of a file.")
    # Renaming ignores a file's permissions, and `access` ignores them for root.
    if not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "this file is read-only. Give another name", os.fspath(path))
    if not overwrite and target.stat().st_size and not is_ours(target):
        cause = "this file is no earlier output of the same kind, or has been changed since"
        raise FileExistsError(errno.EEXIST, f"{cause}. Give another name, or add {option}", os.fspath(path))


def write_atomically(
    path: str | os.PathLike[str], data: bytes, is_ours: Callable[[Path], bool], overwrite: bool
) -> None:
    """Replace the file in one step, so that a crash or a full disk leaves the earlier one as it was."""
    check_replaceable(path, is_ours, overwrite=True)
    target = Path(path).resolve()  # through a link, as a plain write would go
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        check_replaceable(path, is_ours, overwrite)  # last, so that an edit has no time to come between
        os.replace(partial, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)
