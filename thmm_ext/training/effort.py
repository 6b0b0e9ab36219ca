"""How hard a fit works: what `max_iter`, `tol` and `n_init` come to, for a problem of some size."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from thmm_ext.training.convergence import Stopping

AUTO = "auto"
USUAL_ITERATIONS, USUAL_TOL = 100, 1e-4  # of a brief fit
PRECISE = 1e-5  # nats. Estimates are then within a two-hundredth of a standard error
# Work is counted, not timed, so that results do not depend on the machine. A unit takes roughly a nanosecond.
STEP_WORK = 2e5  # what an iteration costs however small the problem
MOST_FOR_PRECISION = 5e6  # in one iteration
MOST_IN_A_RUN = 1e9

_brief: ContextVar[bool] = ContextVar("brief", default=False)


@contextmanager
def briefly() -> Iterator[None]:
    """On this thread "auto" means one start and plain EM, as suits the many models of a classifier."""
    token = _brief.set(True)
    try:
        yield
    finally:
        _brief.reset(token)


def frame_work(n_free: int) -> float:
    """What one frame of an E-step costs."""
    return 20 + n_free / 2


class Effort(NamedTuple):
    max_iter: Any  # each of these three is as the user gave it, or AUTO
    tol: Any
    n_init: Any

    @classmethod
    def of(cls, settings: dict[str, Any], climbs: bool) -> "Effort":
        effort = cls(*(settings[name] for name in cls._fields))
        effort = effort._replace(tol=None) if effort.tol == 0 else effort  # which no gain is below
        if climbs and not _brief.get():
            return effort
        usual = USUAL_ITERATIONS, USUAL_TOL, 1
        return cls(*(default if own == AUTO else own for own, default in zip(effort, usual, strict=True)))

    @property
    def unhurried(self) -> bool:
        """A few iterations, or a set number of them, are a request for just those steps of EM."""
        return self.tol is not None and (self.max_iter == AUTO or self.max_iter >= USUAL_ITERATIONS)

    @property
    def thorough(self) -> bool:
        """Whether the fit is to end at a sound maximum, by whatever steps lead there."""
        return self.unhurried and self.tol == AUTO

    def stopping(self, frames: float, n_free: int) -> Stopping:
        """For data of so many frames. A large fit stops well within the n_free / 2 nats that chance adds."""
        work = STEP_WORK + frames * frame_work(n_free)
        affordable = (
            USUAL_ITERATIONS if self.tol is None else max(int(MOST_IN_A_RUN / work), USUAL_ITERATIONS)
        )
        max_iter = affordable if self.max_iter == AUTO else self.max_iter
        if self.tol != AUTO:
            return Stopping(max_iter, self.tol)
        gain = PRECISE if work <= MOST_FOR_PRECISION else min(n_free / 10, 1e-3 * frames)
        return Stopping(max_iter, None, max(gain, PRECISE), self.unhurried)
