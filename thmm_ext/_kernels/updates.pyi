from numpy import ndarray

STARVED: float
OF_WITHIN: float
ROUNDING: float

def reestimate(
    old: ndarray,
    counts: ndarray,
    smoothing: float,
    shares: ndarray | None,
    inertia: float,
    logs: bool,
    seen_only: bool,
) -> tuple[ndarray, float]: ...
def variance_floors(
    counts: ndarray, means: ndarray, variances: ndarray, old: ndarray, limits: ndarray
) -> ndarray: ...
def diagonal_update(
    centres: ndarray,
    sums: ndarray,
    means: ndarray,
    variances: ndarray,
    ties: ndarray,
    inertia: ndarray,
    limits: ndarray,
    starting: bool,
) -> tuple[ndarray, ndarray]: ...
