import numpy as np

lanes: int

def scan(values: np.ndarray) -> tuple[float, bool]: ...
