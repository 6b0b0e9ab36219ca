import numpy as np

lanes: int

class Filter:
    steady: bool
    steps: int
    def __init__(
        self,
        F: np.ndarray,
        drift: np.ndarray,
        Lq: np.ndarray,
        Lp: np.ndarray,
        H: np.ndarray,
        centre: np.ndarray,
        Lr: np.ndarray,
        steps: int,
    ) -> None: ...
    def new_sums(self) -> np.ndarray: ...
    def run(
        self,
        frames: np.ndarray,
        offsets: np.ndarray,
        sequences: np.ndarray,
        complete: bool,
        scores: np.ndarray,
        smooth: bool = False,
        weights: np.ndarray | None = None,
        sums: np.ndarray | None = None,
        means: np.ndarray | None = None,
        covariances: np.ndarray | None = None,
        states: np.ndarray | None = None,
        resume: bool = False,
        noise: np.ndarray | None = None,
    ) -> None: ...
    def filtered_covariances(self, out: np.ndarray) -> None: ...
    def smoothed_covariances(
        self,
        lengths: np.ndarray,
        weights: np.ndarray,
        sums: np.ndarray | None = None,
        out: np.ndarray | None = None,
    ) -> None: ...

def find_gaps(frames: np.ndarray, offsets: np.ndarray, found: np.ndarray) -> None: ...
def propagate(F: np.ndarray, z: np.ndarray) -> None: ...
def product(a: np.ndarray, b: np.ndarray) -> np.ndarray: ...
