"""Our own emissions that depend on earlier frames."""

from typing import Any

import numpy as np
import torch
from pomegranate.distributions import Categorical, Normal

from thmm_ext.emissions import stock
from thmm_ext.emissions.affine import Autoregressions
from thmm_ext.emissions.conditional import ConditionalEmission
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group, Settings, widened
from thmm_ext.emissions.probabilities import as_logs
from thmm_ext.emissions.tables import SymbolChains
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import FLOAT64
from thmm_ext.inference.validation import as_array


class _OnFastPath(ConditionalEmission):
    """The four methods, served by the same code that serves a whole model's emissions at once."""

    group: type[Group]
    _summaries: Any = None

    def _frames(self, X: Any, past: Any) -> Frames:
        values, earlier = (np.ascontiguousarray(as_array(array), np.float64) for array in (X, past))
        if values.ndim != 2 or earlier.shape != (len(values), self.order, self.d or values.shape[1]):
            raise ValueError(
                f"X must be (n, d) and past (n, {self.order}, d), not {values.shape} and {earlier.shape}."
            )
        return Frames(values, bool(np.isnan(values).any()), lambda order: earlier)

    def _group(self) -> Group:
        if not self.has_parameters:
            raise ValueError(f"This {self.name} has no parameters yet. Train it, or give them all.")
        return self.group([self], [self.name])

    def log_probability(self, X: Any, past: Any) -> torch.Tensor:
        scores = self._group().evaluate(self._frames(X, past), FLOAT64, 1)[:, 0]
        return torch.tensor(scores, device=self.device)

    def summarize(self, X: Any, past: Any, sample_weight: Any = None) -> None:
        frames = self._frames(X, past)
        if not self.has_parameters:
            self.group.allocate(self, frames)
        weights = np.ones(len(frames)) if sample_weight is None else as_array(sample_weight)
        group = self._group()
        added = group.statistics(
            group.accumulate(None, frames, widened(weights.reshape(-1, 1), FLOAT64)), FLOAT64
        )
        self._summaries = added if self._summaries is None else self._summaries + added

    def from_summaries(self) -> None:
        if self._summaries is not None:
            self._group().update(self._summaries, Settings())
            self._summaries = None

    def sample(self, past: Any, generator: torch.Generator | None = None) -> torch.Tensor:
        seed = torch.randint(2**62, (), generator=generator, device=getattr(generator, "device", None))
        rng = np.random.default_rng(int(seed))
        return torch.tensor(self._group().draw(0, len(past), as_array(past), rng), device=self.device)


class AutoregressiveNormal(_OnFastPath):
    """x_t = bias + sum over l of coefficients[l] @ x_(t-1-l) + Gaussian noise of covariance `covs`.

    `coefficients` is (order, d, d), `bias` is (d,), and `covs` is (d,) or (d, d) as `covariance_type` is "diag"
    or "full". Parameters that are not given are learned. Missing features of a frame are marginalised.
    """

    group = Autoregressions

    def __init__(
        self,
        order: int = 1,
        coefficients: Any = None,
        bias: Any = None,
        covs: Any = None,
        covariance_type: str | None = None,
        initial: Any = None,
        inertia: float = 0.0,
        frozen: bool = False,
        check_data: bool = True,
    ) -> None:
        given = {"coefficients": coefficients, "bias": bias, "covs": covs}
        given = {
            name: as_array(value).astype(np.float64) for name, value in given.items() if value is not None
        }
        kind = covariance_type or ("full" if "covs" in given and given["covs"].ndim == 2 else "diag")
        arguments.choice("covariance_type", kind, ("diag", "full"))
        super().__init__(
            order, Normal(covariance_type=kind) if initial is None else initial, inertia, frozen, check_data
        )
        self.covariance_type = kind
        self.coefficients = self.bias = self.covs = None
        for name, value in given.items():
            d = self.d = self.d or (value.shape or (1,))[-1]
            shape = {"coefficients": (order, d, d), "bias": (d,), "covs": (d,) if kind == "diag" else (d, d)}[
                name
            ]
            if value.shape != shape:
                raise ValueError(f"{name} has shape {value.shape}, but must have shape {shape}.")
            stock.assign(self, name, value)
        self._initialized = len(given) == 3
        stock.promote(self)
        if self.has_parameters:
            self._group()

    def __repr__(self) -> str:
        return f"AutoregressiveNormal(order={self.order}, covariance_type={self.covariance_type!r})"


class TemporalCategorical(_OnFastPath):
    """A Markov chain of symbols: `starts` is the first symbol's distribution, and `edges` each later one's.

    Both go in as probabilities and are stored as logs. Training adds `smoothing` pseudo-counts an entry, shared
    out by the symbols' overall frequencies; None takes the value of the model that holds the emission.
    """

    group = SymbolChains

    def __init__(
        self,
        edges: Any = None,
        starts: Any = None,
        n_symbols: int | None = None,
        smoothing: float | None = None,
        inertia: float = 0.0,
        frozen: bool = False,
        check_data: bool = True,
    ) -> None:
        super().__init__(1, None, inertia, frozen, check_data)
        n = (
            n_symbols
            if n_symbols is not None
            else next((len(x) for x in (edges, starts) if x is not None), None)
        )
        self.n_symbols = None if n is None else arguments.count("n_symbols", n)
        self.smoothing = None if smoothing is None else arguments.amount("smoothing", smoothing)
        self.edges = self.starts = self.priors = None
        if n is not None and edges is not None:
            stock.assign(self, "edges", as_logs("edges", edges, (n, n)))
            starts = np.full(n, 1 / n) if starts is None else starts
        if n is not None and starts is not None:
            stock.assign(self, "starts", as_logs("starts", starts, (n,)))
        self._initialized = edges is not None
        stock.promote(self)

    def _set_initial(self, initial: Any) -> None:
        self.d = 1

    @property
    def initial(self) -> Categorical:
        """A copy of `starts` as a distribution."""
        return Categorical(None if self.starts is None else self.starts.exp()[None])

    def __repr__(self) -> str:
        return f"TemporalCategorical(n_symbols={self.n_symbols})"
