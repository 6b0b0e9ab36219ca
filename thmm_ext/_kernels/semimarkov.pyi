from collections.abc import Sequence

from numpy import ndarray

class Graph:
    def __init__(
        self,
        starts: ndarray,
        stops: ndarray,
        labels: ndarray,
        last: int,
        scores: ndarray,
        table: ndarray,
        following: ndarray,
        ends: ndarray,
    ) -> None: ...
    def posteriors(self, crowd: int, beam: float) -> tuple[float, ndarray]: ...
    def best(self, count: int, crowd: int, beam: float) -> list[tuple[float, ndarray]]: ...

class Recursion:
    def __init__(
        self,
        starts: ndarray,
        switch: ndarray,
        entry: ndarray,
        within: ndarray,
        exits: ndarray,
        stop: ndarray,
        go: ndarray,
    ) -> None: ...
    def forward(
        self, f: ndarray, alpha: ndarray, arrive: ndarray, scales: ndarray, fresh: bool, best: bool
    ) -> None: ...
    def backward(
        self,
        f: ndarray,
        alpha: ndarray,
        arrive: ndarray,
        scales: ndarray,
        fresh: bool,
        beta: ndarray,
        leave: ndarray,
        counts: Sequence[ndarray] | None,
    ) -> None: ...
    def trace(self, alpha: ndarray, fresh: bool, path: ndarray, uniforms: ndarray | None) -> None: ...

def find_arcs(
    f: ndarray,
    entry: ndarray,
    within: ndarray,
    exits: ndarray,
    arrive: ndarray,
    leave: ndarray,
    beta: ndarray,
    beam: float,
    short: int,
    reach: ndarray,
    most: int,
) -> ndarray | None: ...
def score_arcs(
    f: ndarray,
    entry: ndarray,
    within: ndarray,
    exits: ndarray,
    starts: ndarray,
    stops: ndarray,
    labels: ndarray,
) -> ndarray: ...
def align(
    f: ndarray, entry: ndarray, within: ndarray, exits: ndarray, labels: ndarray, width: int
) -> tuple[float, ndarray]: ...
