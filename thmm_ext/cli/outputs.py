"""Where models and segments are written, so that no recordings or labels of the user's are lost."""

import os
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from thmm_ext.cli.console import check_writable, writing
from thmm_ext.speech import Segment, write_ctm, write_textgrid
from thmm_ext.speech.layouts import AUDIO_SUFFIXES
from thmm_ext.speech.pairing import ALIGNED, PREDICTED, SUFFIXES

_SUFFIXES = {"textgrid": ".TextGrid", "ctm": ".ctm"}


def check_model_path(path: Path) -> None:
    check_writable(path)
    if path.exists() and path.suffix.lower() in {*AUDIO_SUFFIXES, *SUFFIXES}:
        raise ValueError(f"{path}: this is a recording or a label file. Give the model another name.")


class Labelling(NamedTuple):
    segments: list[Segment]
    confidences: list[float]
    duration: float


class Outputs:
    """The file for each recording, checked before any work is done."""

    def __init__(self, options: Namespace, paths: list[Path], references: set[Path]) -> None:
        output = options.output
        named = "" if output is None or output.is_dir() else output.suffix.lower()[1:]
        one_file = named in _SUFFIXES
        self.format = options.format or (named if one_file else "textgrid")
        if one_file and (named != self.format or (named == "textgrid" and len(paths) > 1)):
            raise ValueError(
                f"{output}: a .TextGrid holds one recording and a .ctm any number, each in its own format. "
                "Give a folder with -o, or a name that fits."
            )
        self.names = _names(paths)
        self.kind = ALIGNED if options.command == "align" else PREDICTED
        if output is not None and not one_file and output.is_file():
            raise ValueError(f"{output}: this is a file. Give -o a folder, a .ctm or a .TextGrid.")
        if output is None:
            self.targets = [path.with_suffix(f".{self.kind}{_SUFFIXES[self.format]}") for path in paths]
        else:
            self.targets = [output if one_file else output / (n + _SUFFIXES[self.format]) for n in self.names]
        owners: dict[Any, Path] = {}
        for path, name, target in zip(paths, self.names, self.targets, strict=True):
            if (owner := owners.setdefault((target, name), path)) != path:
                raise ValueError(f"{path}: its labels would replace those of {owner}. Rename one of the two.")
        for target in dict.fromkeys(self.targets):
            if target.resolve() in references:
                raise ValueError(
                    f"{target}: this holds a recording's own labels. Give another place with -o."
                )
            if output is not None and target.exists() and not options.force:
                raise ValueError(f"{target}: this file exists. Give another place with -o, or add --force.")
        for target in dict.fromkeys(self.targets):
            if output is not None and not one_file:
                target.parent.mkdir(parents=True, exist_ok=True)
            check_writable(target)

    def write(self, results: dict[int, Labelling]) -> None:
        """Write the recordings of these numbers. A file that would hold none of them is left alone."""
        files: dict[Path, dict[str, Labelling]] = defaultdict(dict)
        for number in sorted(results):
            files[self.targets[number]][self.names[number]] = results[number]
        with writing():
            for target, named in files.items():
                if self.format == "textgrid":
                    [only] = named.values()
                    write_textgrid(target, {self.kind: only.segments}, only.duration)
                    continue
                scores = (
                    None if self.kind == ALIGNED else {name: own.confidences for name, own in named.items()}
                )
                write_ctm(target, {name: own.segments for name, own in named.items()}, scores, self.kind)


def _names(paths: list[Path]) -> list[str]:
    """The stems or, if those are not distinct, the paths from the folder that holds them all."""
    if len({path.stem.casefold() for path in paths}) == len(paths):
        return [path.stem for path in paths]
    whole = [Path(os.path.abspath(path)) for path in paths]
    common = os.path.commonpath([path.parent for path in whole])
    return [path.relative_to(common).with_suffix("").as_posix() for path in whole]
