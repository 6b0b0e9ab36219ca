"""The base class of emissions that depend on earlier frames."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from pomegranate.distributions import Normal

from thmm_ext.emissions import stock
from thmm_ext.inference import arguments
from thmm_ext.inference.columns import InputChoice, input_choice
from thmm_ext.parameters import modules

NEEDS_PAST = (
    "{name} depends on earlier frames, and a stock pomegranate model would score its frames as independent. "
    "Put it in a TemporalHMM or a TemporalGMM; for a single one, use TemporalHMM([emission])."
)


def _needing_past(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(args[0] if args else kwargs.get("past"), "ndim", 3) != 3 or not (args or "past" in kwargs):
            raise ValueError(NEEDS_PAST.format(name=type(self).__name__))
        return method(self, X, *args, **kwargs)

    return checked


class ConditionalEmission(stock.Distribution):
    """A density of a frame given the `order` frames before it.

    A subclass writes four methods in plain torch. `X` is (n, d), `past` is (n, order, d) with the latest frame
    first, and `sample_weight` is (n,); all are float64. A sequence's first `order` frames go to `initial`, a
    plain distribution (a diagonal Normal by default), so a subclass never sees a boundary. So does a frame
    with a gap in its past, and one that is itself partly missing: a gap restarts the history.

    With `inputs`, the names or numbers of m columns or True for all, each method takes their (n, m) values as a
    further argument after `past`. `order` may then be 0, which needs no `initial`.
    """

    order: int
    chosen_inputs: InputChoice | None = None
    # Frames drawn from `initial` as it started. They are its prior, since it may see only one frame a sequence.
    prior_frames: Any = None

    def __init__(
        self,
        order: int = 1,
        initial: Any = None,
        inertia: float = 0.0,
        frozen: bool = False,
        check_data: bool = True,
        *,
        inputs: Any = None,
    ) -> None:
        super().__init__(
            inertia=torch.tensor(inertia, dtype=torch.float64), frozen=frozen, check_data=check_data
        )
        if choice := input_choice("inputs", inputs):
            self.chosen_inputs = choice
        self.name, self.order = type(self).__name__, arguments.count("order", order, least=int(not choice))
        if not self.order and initial is not None:
            raise ValueError("With order=0 no frame lacks its past, so leave initial out.")
        self._set_initial(initial)
        self._initialized = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in {"log_probability", "summarize"} & set(vars(cls)):
            setattr(cls, name, _needing_past(vars(cls)[name]))

    def _set_initial(self, initial: Any) -> None:
        self.initial = Normal(covariance_type="diag") if initial is None and self.order else initial
        self.d = getattr(self.initial, "d", None)

    @property
    def _initialized(self) -> bool:
        return self.has_parameters and all(map(stock.is_initialized, modules.parts(self).values()))

    @_initialized.setter
    def _initialized(self, value: bool) -> None:
        self.has_parameters = value

    def _reset_cache(self) -> None:
        pass

    def log_probability(self, X: torch.Tensor, past: torch.Tensor) -> torch.Tensor:
        """The log density of each frame given its past, (n,)."""
        raise NotImplementedError(f"{self.name} must define log_probability(X, past).")

    def summarize(self, X: torch.Tensor, past: torch.Tensor, sample_weight: torch.Tensor) -> None:
        """Add the weighted sufficient statistics of these frames to those held."""
        raise NotImplementedError(f"{self.name} must define summarize(X, past, sample_weight), or be frozen.")

    def from_summaries(self) -> None:
        """Update the parameters from the statistics held, and forget those."""
        raise NotImplementedError(f"{self.name} must define from_summaries(), or be frozen.")

    def sample(self, past: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """One frame for each past, (n, d)."""
        raise NotImplementedError(f"{self.name} must define sample(past, generator) to be sampled from.")

    def fit(self, X: Any, sample_weight: Any = None) -> Self:
        raise ValueError(NEEDS_PAST.format(name=self.name))

    def freeze(self) -> Self:
        return self._set_frozen(True)

    def unfreeze(self) -> Self:
        return self._set_frozen(False)

    def _set_frozen(self, frozen: bool) -> Self:
        stock.set_frozen(self, frozen)
        return self
