"""The frames of a corpus, in memory while they are few and in a temporary file from then on."""

import mmap
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from thmm_ext.speech.features import Frames

SPILL_BYTES = 256 << 20
BATCH_FRAMES = 200_000


class FrameStore:
    """Recordings' frames, numbered as they are appended. Any number of threads may read."""

    def __init__(self, n_features: int) -> None:
        self.n_features = n_features
        self._offsets = [0]
        self._held: list[Frames] = []
        self._file: IO[bytes] | None = None

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @property
    def nbytes(self) -> int:
        return 4 * self.n_features * self._offsets[-1]

    @property
    def spilled(self) -> bool:
        return self._file is not None

    def length(self, number: int) -> int:
        return self._offsets[number + 1] - self._offsets[number]

    def append(self, frames: Frames) -> None:
        self._held.append(np.ascontiguousarray(frames, np.float32))
        self._offsets.append(self._offsets[-1] + len(frames))
        if self.nbytes <= SPILL_BYTES:
            return
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115  (it has no name, so nothing is left behind)
                weakref.finalize(self, self._file.close)
            self._file.writelines(held.data for held in self._held)
            self._file.flush()
        except OSError as error:
            cause = f"{error.strerror}. Set TMPDIR to a folder with room for the features"
            raise OSError(error.errno, cause, tempfile.gettempdir()) from None
        self._held.clear()

    def take(self, numbers: Sequence[int]) -> list[Frames]:
        if self._file is None:
            return [self._held[number] for number in numbers]
        # Mapped anew each time, so that the pages are given back with the arrays.
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        frames = np.frombuffer(mapped, np.float32).reshape(-1, self.n_features)
        return [np.array(frames[self._offsets[number] : self._offsets[number + 1]]) for number in numbers]

    def batches(self, numbers: Sequence[int]) -> "StoredBatches":
        """These recordings as a source of batches, which `fit` and `predict` take."""
        groups: list[list[int]] = []
        room = 0
        for number in numbers:
            if room <= 0:
                groups.append([])
                room = BATCH_FRAMES
            groups[-1].append(number)
            room -= self.length(number)
        return StoredBatches(self, groups)


@dataclass
class StoredBatches:
    store: FrameStore
    groups: list[list[int]]

    def __iter__(self) -> Iterator[list[Frames]]:
        return map(self.store.take, self.groups)
