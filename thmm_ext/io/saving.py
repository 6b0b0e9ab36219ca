"""Models and classifiers in one file that holds no code."""

from collections.abc import Iterable
from typing import Any

from thmm_ext.io import container, format1
from thmm_ext.io.container import StrPath
from thmm_ext.io.foreign import UnknownClass
from thmm_ext.io.tree import Reader, Unsavable, Writer


def save(model: Any, path: StrPath, *, overwrite: bool = False) -> None:
    """Write a model, an emission or a classifier, fitted or not. If that fails, an earlier file stays.

    An earlier model file is replaced. Any other file raises `FileExistsError` unless `overwrite` is true, and a
    read-only one always raises `PermissionError`.
    """
    if isinstance(model, str | bytes) or hasattr(model, "__fspath__"):
        raise ValueError("The model comes first, as in save(model, path).")
    writer = Writer()
    try:
        header = {"model": writer.tree(model, "model")}
    except Unsavable as error:
        raise ValueError(f"{path}: cannot save this {type(model).__name__}: {error}") from None
    # With this, the command line can start on the audio before it has imported torch.
    if hasattr(model, "audio_settings"):
        header["audio"] = model.audio_settings()
    container.write(path, header, writer.arrays, overwrite)


def load(path: StrPath, classes: Iterable[type] = ()) -> Any:
    """Read what `save` wrote, onto the CPU.

    A class of your own must be imported already, or be among `classes`. None of its methods is run.
    """
    given: list[Any] = [classes] if isinstance(classes, type) else list(classes)
    if not all(isinstance(cls, type) for cls in given):
        raise ValueError("classes must be a list of classes, as in load(path, classes=[Drift]).")
    header, arrays = container.read(path)
    converters = (format1.rename, format1.convert, format1.finish) if header["format"] == 1 else ()
    try:
        return Reader(arrays, given, *converters).value(header["model"])
    except UnknownClass as error:
        raise ValueError(f"{path}: {error}") from None
    except Exception as error:  # the checksum holds, so this file was put together by something else
        raise container.damaged(path, "its header does not describe a model") from error
