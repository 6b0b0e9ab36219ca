"""`Regression`, and the choice of the family that evaluates one."""

from typing import Any, NoReturn

import numpy as np
import torch

from thmm_ext.emissions import stock
from thmm_ext.emissions.families.regression.base import OnInputs
from thmm_ext.emissions.families.regression.centered import CenteredRegressions
from thmm_ext.emissions.families.regression.lagged import LaggedRegressions
from thmm_ext.emissions.families.regression.log_link import GammaRegressions, PoissonRegressions
from thmm_ext.emissions.families.regression.logit import BernoulliRegressions, CategoricalRegressions
from thmm_ext.emissions.families.regression.normal import NormalRegressions
from thmm_ext.emissions.group import Group
from thmm_ext.inference import arguments
from thmm_ext.inference.columns import input_choice
from thmm_ext.inference.validation import as_numbers
from thmm_ext.parameters.modules import as_parameter
from thmm_ext.parameters.reader import Reader
from thmm_ext.parameters.record import Node, Scope

FAMILIES: dict[str, type[OnInputs]] = {
    "normal": NormalRegressions,
    "poisson": PoissonRegressions,
    "bernoulli": BernoulliRegressions,
    "categorical": CategoricalRegressions,
    "gamma": GammaRegressions,
}


class Regression(stock.Distribution):
    """A generalised linear model of a frame on that frame's inputs: `intercept + coefficients @ inputs`.

    That is the mean of a "normal", the log of the mean of a "poisson" or a "gamma", the log odds of a "bernoulli",
    and for a "categorical" the log odds of each later symbol against the first. Parameters that are not given
    are learned. With one feature, they may be given without their first axis.

    Parameters
    ----------
    family : "normal", "poisson", "bernoulli", "categorical" or "gamma".
    inputs : the names or numbers of the m columns of `inputs=` to use, or True for all.
    intercept, coefficients : (d,) and (d, m); for a "categorical", (d, symbols - 1) and (d, symbols - 1, m).
    covs : a "normal"'s noise, (d,) or (d, d) as `covariance_type` is "diag" or "full".
    shapes : a "gamma"'s, (d,). Its variance is the squared mean over the shape.
    n_symbols : a "categorical"'s; by default as many as the data has.
    inertia, frozen, check_data : as in pomegranate.
    """

    def __init__(
        self,
        family: str = "normal",
        inputs: Any = True,
        *,
        intercept: Any = None,
        coefficients: Any = None,
        covs: Any = None,
        shapes: Any = None,
        covariance_type: str | None = None,
        n_symbols: int | None = None,
        inertia: float = 0.0,
        frozen: bool = False,
        check_data: bool = True,
    ) -> None:
        super().__init__(torch.tensor(inertia, dtype=torch.float64), frozen, check_data)
        self.name, self.family = type(self).__name__, arguments.choice("family", family, tuple(FAMILIES))
        self.inputs = input_choice("inputs", inputs)
        if self.inputs is None:
            raise ValueError("A Regression needs inputs: the names or numbers of columns, or True for all.")
        for name, value, owner in (
            ("covs", covs, "normal"),
            ("covariance_type", covariance_type, "normal"),
            ("shapes", shapes, "gamma"),
            ("n_symbols", n_symbols, "categorical"),
        ):
            if value is not None and family != owner:
                raise ValueError(f'{name} belongs to a "{owner}" Regression, not to a "{family}" one.')
        named = {"intercept": intercept, "coefficients": coefficients, "covs": covs, "shapes": shapes}
        given = {name: as_numbers(value, name) for name, value in named.items() if value is not None}
        form = covariance_type or ("full" if "covs" in given and given["covs"].ndim == 2 else "diag")
        self.covariance_type = arguments.choice("covariance_type", form, ("diag", "full"))
        self.n_symbols = None if n_symbols is None else arguments.count("n_symbols", n_symbols, least=2)
        self._parameters.update(dict.fromkeys(FAMILIES[family].PARAMETERS))
        self._take(given)
        stock.promote(self)

    def _take(self, given: dict[str, np.ndarray]) -> None:
        outputs = ["symbols - 1"] * (self.family == "categorical")
        axes = {
            "intercept": ["features", *outputs],
            "coefficients": ["features", *outputs, "inputs"],
            "covs": ["features"] * (2 if self.covariance_type == "full" else 1),
            "shapes": ["features"],
        }
        sizes = {"inputs": len(self.inputs)} if isinstance(self.inputs, tuple) else {}
        sizes |= {} if self.n_symbols is None else {"symbols - 1": self.n_symbols - 1}
        for name, value in given.items():
            whole = value.reshape((1,) * (len(axes[name]) - value.ndim) + value.shape)
            wanted = tuple(
                sizes.setdefault(axis, n) for axis, n in zip(axes[name], whole.shape, strict=False)
            )
            if whole.shape != wanted or not whole.size:
                raise ValueError(
                    f"{name} has shape {value.shape}, but must have shape {wanted}: ({', '.join(axes[name])})."
                )
            setattr(self, name, as_parameter(whole))

    def _names(self) -> list[str]:
        return list(FAMILIES[self.family].PARAMETERS)

    def _sizes(self) -> list[int]:
        """How many features each parameter has: 0 if it is None or, as a tie that has no value yet is, empty."""
        return [0 if (value := getattr(self, name)) is None else len(value) for name in self._names()]

    @property
    def d(self) -> int | None:
        """The number of features."""
        return next(filter(None, self._sizes()), None)

    @d.setter
    def d(self, value: int | None) -> None:
        """It follows from the parameters."""

    @property
    def _initialized(self) -> bool:
        return all(self._sizes())

    @_initialized.setter
    def _initialized(self, value: bool) -> None:
        """It follows from the parameters."""

    def _reset_cache(self) -> None:
        pass

    def _needs_a_model(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "A Regression gets its inputs from a TemporalHMM or a TemporalGMM, and a stock pomegranate model has "
            "none to give. For a single one, use TemporalHMM([regression]).fit(X, inputs=U)."
        )

    log_probability = summarize = from_summaries = fit = sample = _needs_a_model

    def __repr__(self) -> str:
        inputs = list(self.inputs) if isinstance(self.inputs, tuple) else self.inputs
        return f"Regression({self.family!r}, inputs={inputs})"


class LaggedRegression(Regression):
    """A state of `TemporalHMM.regression`: a "normal" Regression, with or without inputs, that also has `lags`,
    (d, order * d), for the earlier frames, latest first."""

    def __init__(self, order: int, inputs: Any, centered: bool, covariance_type: str) -> None:
        super().__init__(covariance_type=covariance_type)
        self.order, self.inputs, self.centered = order, input_choice("inputs", inputs), centered
        self._parameters["lags"] = None

    def _names(self) -> list[str]:
        return list(
            LaggedRegressions.domains({"inputs": self.inputs, "covariance_type": self.covariance_type})
        )

    def __repr__(self) -> str:
        return f"LaggedRegression(order={self.order}, inputs={self.inputs}, centered={self.centered})"


class ByFamily(Group):
    DISTRIBUTIONS = (Regression,)

    @classmethod
    def read(cls, module: Any, reader: Reader, scope: Scope) -> Node:
        if isinstance(module, LaggedRegression):
            kind = CenteredRegressions if reader.get(module, "centered") else LaggedRegressions
            return kind.node(module, reader, scope)
        return FAMILIES[reader.get(module, "family")].node(module, reader, scope)
