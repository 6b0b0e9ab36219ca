"""A linear dynamic model's arguments from a pykalman filter, and back."""

from typing import Any

import numpy as np

from thmm_ext.inference.kalman.system import AXES, NAMES, Matrices, has_time_axis


def arguments_of(kf: Any) -> dict[str, Any]:
    """What builds the same model. A parameter that `kf` leaves unset takes pykalman's default."""
    from pykalman import KalmanFilter

    if not isinstance(kf, KalmanFilter):
        raise ValueError(
            f"from_pykalman takes a linear pykalman KalmanFilter, not {type(kf).__name__}. "
            "Transition and observation functions cannot be carried across."
        )
    # pykalman does not update its sizes when a parameter is assigned, so they are only the last resort.
    values = {name: getattr(kf, name) for name in NAMES if getattr(kf, name) is not None}
    sizes = {"n": kf.n_dim_state, "d": kf.n_dim_obs}
    for name, value in values.items():
        sizes.update(zip(AXES[name][::-1], (1, 1, *np.shape(value))[::-1], strict=False))
    for name in NAMES:
        shape = [sizes[axis] for axis in AXES[name]]
        values.setdefault(name, np.eye(*shape) if len(shape) == 2 else np.zeros(shape))
    values |= _time_axes(values)

    learned = (
        NAMES if kf.em_vars is None or (isinstance(kf.em_vars, str) and kf.em_vars == "all") else kf.em_vars
    )
    learned = [learned] if isinstance(learned, str) else list(learned)
    if unknown := [name for name in learned if name not in NAMES]:
        raise ValueError(f"em_vars names {unknown[0]!r}, which is not a parameter. Those are {list(NAMES)}.")
    fixed = tuple(name for name in NAMES if name not in learned)
    return {"n_states": sizes["n"], **values, "fixed": fixed, "random_state": kf.random_state}


def _time_axes(values: dict[str, Any]) -> dict[str, Any]:
    """pykalman's entry t is the move out of frame t, and ours the move into it. It ignores spare entries."""
    timed = {
        name: np.asarray(value) for name, value in values.items() if has_time_axis(name, np.asarray(value))
    }
    timed = {
        name: np.concatenate([v[:1], v]) if name.startswith("transition") else v for name, v in timed.items()
    }
    length = min(map(len, timed.values()), default=0)
    return {name: value[:length] for name, value in timed.items()}


def kalman_filter(
    parameters: Matrices, time_axes: dict[str, Any], fixed: tuple[str, ...], random_state: Any
) -> Any:
    from pykalman import KalmanFilter

    parameters = parameters._replace(
        **{name: v[name.startswith("transition") :] for name, v in time_axes.items()}
    )
    if isinstance(random_state, np.random.Generator):  # pykalman knows only the older interface
        random_state = np.random.RandomState(random_state.bit_generator)
    return KalmanFilter(
        **{name: value.copy() for name, value in parameters._asdict().items()},
        em_vars=[name for name in NAMES if name not in fixed],
        random_state=random_state,
    )
