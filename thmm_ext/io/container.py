"""The container of a saved model: a safetensors file with a JSON header, a version and a checksum.

Nothing here imports torch, so a header can be read, or a wrong file refused, at once.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from thmm_ext._files import BLANK, write_atomically
from thmm_ext.io import format1

StrPath = str | os.PathLike[str]

FORMAT = 2
_KEY = "thmm_ext"  # the only metadata, since safetensors writes several in no fixed order
_MAX_HEADER = 100_000_000  # safetensors' own limit


def write(
    path: StrPath, header: dict[str, Any], arrays: dict[str, np.ndarray], overwrite: bool = False
) -> None:
    text = json.dumps({"format": FORMAT, "sha256": BLANK, **header}, separators=(",", ":"), allow_nan=False)
    try:
        data = safetensors.numpy.save(arrays, {_KEY: text})
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path}: this model cannot be saved ({error}). Save its parts singly.") from None
    data = data.replace(BLANK.encode(), hashlib.sha256(data).hexdigest().encode(), 1)
    write_atomically(path, data, is_model, overwrite)


def is_model(path: StrPath) -> bool:
    """Whether this is a model file as it was saved."""
    try:
        read(path)
    except ValueError:
        return False
    return True


def read(path: StrPath) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of a file that is whole."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device may never end
        raise ValueError(f"{path}: this is a folder or a device, not a model file.")
    with open(path, "rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        opening = file.read(min(length, _MAX_HEADER, 4096))
        if f'"{_KEY}"'.encode() not in opening:
            raise ValueError(
                f"{path}: this is not a thmm_ext model file, or its start is damaged. "
                "Give a file that save or thmm train wrote."
            )
        if length > min(_MAX_HEADER, os.fstat(file.fileno()).st_size - 8):
            raise damaged(path, "it ends inside its header")
        start += opening + file.read(length - len(opening))
        header = _header(path, start[8:])
        data = start + file.read()
    digest = hashlib.sha256(start.replace(header["sha256"].encode(), BLANK.encode(), 1))
    digest.update(memoryview(data)[len(start) :])
    if digest.hexdigest() != header["sha256"]:
        raise damaged(path, "it was cut short or changed, so its checksum is wrong")
    try:
        return header, safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise damaged(path, "its arrays cannot be read") from error


def damaged(path: StrPath, cause: str) -> ValueError:
    return ValueError(f"{path}: this model file is damaged: {cause}. Copy it again, or train anew.")


def _header(path: StrPath, text: bytes) -> dict[str, Any]:
    try:
        header = json.loads(json.loads(text)["__metadata__"][_KEY])
        newer = header["format"] > FORMAT
        sound = newer or (header["format"] >= 1 and header["sha256"].isascii())
        if header["format"] == 1:
            format1.convert_header(header)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        sound = False
    if not sound:
        raise damaged(path, "its header cannot be read")
    if newer:
        raise ValueError(
            f"{path}: this model file has format version {header['format']}, which is newer than version "
            f"{FORMAT} that this release reads. Upgrade thmm_ext."
        )
    return header
