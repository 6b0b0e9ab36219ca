from typing import Literal, TypeAlias

import numpy as np

_Array: TypeAlias = np.ndarray

lanes: int

class Recursion:
    floored: bool
    dtype: np.dtype
    record: int
    stride: int
    substate_stride: int
    n_substates: int
    n_counts: int
    def __init__(
        self,
        mode: Literal["scaled", "wide", "best"] | None,
        sizes: _Array,
        starts: _Array,
        ends: _Array,
        switch: _Array,
        within: _Array,
        entry: _Array,
        shared: bool,
        one_codebook: bool,
    ) -> None: ...
    def forward(
        self,
        densities: _Array,
        offsets: _Array,
        scores: _Array,
        together: int,
        shortest: int,
        resume: _Array | None = None,
        leave: _Array | None = None,
        log_alpha: _Array | None = None,
    ) -> None: ...
    def smooth(
        self,
        densities: _Array,
        offsets: _Array,
        scores: _Array,
        together: int,
        shortest: int,
        weights: _Array | None,
        occupancy: _Array,
        by_substate: bool,
        counts: _Array,
        resume: _Array | None = None,
        link: _Array | None = None,
        finishes: bool = True,
    ) -> None: ...
    def trace(
        self,
        densities: _Array,
        offsets: _Array,
        scores: _Array,
        together: int,
        shortest: int,
        paths: _Array,
        links: _Array,
        uniforms: _Array | None,
        resume: _Array | None,
    ) -> None: ...
    def unpack(self, counts: _Array, largest: int) -> tuple[_Array, _Array, _Array, _Array, _Array]: ...
