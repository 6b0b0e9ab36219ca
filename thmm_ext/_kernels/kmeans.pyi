from numpy import ndarray

lanes: int

def kmeans(rows: ndarray, uniforms: ndarray, iterations: int, labels: ndarray) -> float: ...
