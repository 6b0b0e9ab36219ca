"""Stock distributions of independent features that have no kernel: their own torch code does the work."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pomegranate import distributions as dist

from thmm_ext.emissions import stock
from thmm_ext.emissions.custom import call_checked
from thmm_ext.emissions.floors import is_movable, placeholder_moments, variance_floor
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.gaussians import blend
from thmm_ext.emissions.group import Group, Settings, widened
from thmm_ext.emissions.probabilities import STARVED
from thmm_ext.inference.batch import FLOAT64, Float64Array, FloatArray
from thmm_ext.inference.statistics import Statistics

# At a rate or probability of exactly 0, stock distributions compute 0 * log(0).
LEAST = 1e-12
BOUNDS = {"lambdas": (LEAST, np.inf), "probs": (LEAST, 1 - LEAST), "scales": (1e-150, np.inf)}

SAMPLERS = {
    dist.Bernoulli: lambda rng, size, probs: rng.random(size) < probs,
    dist.DiracDelta: lambda rng, size, alphas: np.zeros(size),
    dist.Exponential: lambda rng, size, scales: rng.exponential(scales, size),
    dist.Gamma: lambda rng, size, shapes, rates: rng.gamma(shapes, 1 / rates, size),
    dist.Poisson: lambda rng, size, lambdas: rng.poisson(lambdas, size),
    dist.StudentT: lambda rng, size, means, covs, dofs: means + np.sqrt(covs) * rng.standard_t(dofs, size),
    dist.Uniform: lambda rng, size, mins, maxs: rng.uniform(mins, maxs, size),
}


@dataclass
class Extent:
    """The least and greatest value of each feature among frames that have weight."""

    mins: Float64Array
    maxs: Float64Array

    def __add__(self, other: "Extent") -> "Extent":
        return Extent(np.minimum(self.mins, other.mins), np.maximum(self.maxs, other.maxs))

    def __mul__(self, factor: Any) -> "Extent":
        return self


def _parameters(leaf: Any) -> dict[str, Float64Array]:
    return {name: stock.values(p) for name, p in leaf.named_parameters() if not name.startswith("_")}


def _all_at_once(kind: type, copies: list[Any], X: torch.Tensor) -> torch.Tensor | None:
    """(leaves, frames), where the logs that are most of the work can be shared. At the edge of the support, or
    outside it, this is None or not finite, and the distributions' own code has the last word."""

    def stacked(name: str) -> torch.Tensor:
        return torch.stack([getattr(copy, name) for copy in copies])

    if kind is dist.Poisson and X.min() >= 0:
        rates = stacked("lambdas")
        return rates.log() @ X.T - rates.sum(dim=1, keepdim=True) - torch.lgamma(X + 1).sum(dim=1)
    if kind is dist.Gamma:
        shapes, rates = stacked("shapes"), stacked("rates")
        constants = (shapes * rates.log() - shapes.lgamma()).sum(dim=1, keepdim=True)
        return (shapes - 1) @ X.log().T - rates @ X.T + constants
    if kind is dist.StudentT:
        logs = []
        for copy in copies:
            dofs = float(copy.dofs)
            factors = (X - copy.means).square_().div_(dofs * copy.covs).add_(1)
            logs.append(copy.log_probability(copy.means[None]) - (dofs + 1) / 2 * factors.prod(dim=1).log_())
        return torch.stack(logs)
    return None


class Families(Group):
    """Leaves of one class."""

    thread_safe = False  # torch brings its own threads

    def __init__(self, leaves: list[Any], names: list[str]) -> None:
        super().__init__(leaves, names)
        self.kind, self.copies = type(leaves[0]), [stock.working_copy(leaf) for leaf in leaves]

    @classmethod
    def allocate(cls, leaf: Any, frames: Frames) -> None:
        stock.allocate(leaf, frames.values.shape[1])
        mean, variance = placeholder_moments(frames.values)
        spread, positive = np.sqrt(variance), np.maximum(mean, LEAST)
        guesses = {
            "means": mean,
            "covs": variance,
            "lambdas": positive,
            "scales": positive,
            "rates": 1 / positive,
        }
        guesses |= {
            "probs": np.clip(mean, LEAST, 1 - LEAST),
            "mins": mean - 2 * spread,
            "maxs": mean + 2 * spread,
        }
        for name in _parameters(leaf):
            stock.assign(leaf, name, guesses.get(name, np.ones_like(mean)))
        stock.refresh(leaf)

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        out = np.zeros((self.n_columns, len(frames)))
        if not frames.gaps:
            # By columns, since torch is slow along short rows.
            X = torch.from_numpy(np.array(frames.values, FLOAT64, order="F"))
            if (logs := _all_at_once(self.kind, self.copies, X)) is not None and logs.sum().isfinite():
                return widened(logs.T.numpy(), dtype, stride)
            for k, copy in enumerate(self.copies):
                out[k] = call_checked(copy.log_probability, (X,), self.names[k], frames)
        for i in range(frames.values.shape[1] if frames.gaps else 0):
            if len(rows := np.flatnonzero(~np.isnan(frames.values[:, i]))):
                seen = frames.feature(i).take(rows)
                X = torch.from_numpy(seen.as_type(FLOAT64))
                for k, copy in enumerate(self.copies):
                    marginal = stock.working_copy(copy, i)
                    out[k, rows] += call_checked(marginal.log_probability, (X,), self.names[k], seen)
        return widened(out.T, dtype, stride)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Statistics:
        X, columns = (
            np.array(frames.values, FLOAT64, order="F"),
            np.array(weights[:, : self.n_columns].T, order="C"),
        )
        seen = ~np.isnan(X)
        X[~seen] = 1.0  # 1 is in every support, and here it has no weight
        added = {
            str(k): self._sums(copy, X, seen * columns[k, :, None]) for k, copy in enumerate(self.copies)
        }
        return Statistics(added) if sums is None else sums + Statistics(added)

    def _sums(self, copy: Any, X: Float64Array, weights: Float64Array) -> Any:
        if self.kind is dist.Uniform:  # its own summarize ignores weights
            used = weights > STARVED
            return Extent(
                X.min(axis=0, where=used, initial=np.inf), X.max(axis=0, where=used, initial=-np.inf)
            )
        if self.kind is dist.StudentT:  # its own update is a Normal's, which can lower the likelihood
            dofs, offsets = float(copy.dofs), X - stock.values(copy.means)
            trust = weights * (dofs + 1) / (dofs + offsets**2 / stock.values(copy.covs))
            parts = {"w_sum": weights, "trust": trust, "first": trust * offsets, "second": trust * offsets**2}
            return Statistics({name: part.sum(axis=0) for name, part in parts.items()})
        return Statistics(stock.sums_of(copy, torch.from_numpy(X), torch.from_numpy(weights)))

    def _estimate(self, leaf: Any, sums: Any, settings: Settings) -> dict[str, Float64Array]:
        old = _parameters(leaf)
        if self.kind is dist.Uniform:
            wide = sums.maxs > sums.mins
            return {name: np.where(wide, getattr(sums, name), old[name]) for name in old}
        if self.kind is not dist.StudentT:
            return stock.from_sums(leaf, sums)
        step = sums["first"] / sums["trust"] * (settings.keeps(leaf, "means") < 1)
        means, covs = old["means"] + step, (sums["second"] - step * sums["first"]) / sums["w_sum"]
        floor = variance_floor(sums["w_sum"][None], means[None], covs[None], old["covs"][None], settings)[0]
        floor = np.minimum(floor, old["covs"]) if is_movable(settings) else floor
        if leaf.covariance_type == "sphere":  # one scale, which a feature that was never seen has no say in
            pooled = np.nansum(covs * sums["w_sum"]) / sums["w_sum"].sum()
            covs, floor = np.full_like(covs, pooled), np.nanmax(floor)
        return {"means": means, "covs": np.maximum(covs, np.maximum(floor, leaf.min_cov or 0.0))}

    def update(self, statistics: Statistics, settings: Settings) -> float:
        counts = [sums.get("w_sum", 1.0) if isinstance(sums, dict) else 1.0 for sums in statistics.values()]
        for leaf, sums, count in zip(self.leaves, statistics.values(), counts, strict=True):
            with np.errstate(all="ignore"):
                new = self._estimate(leaf, sums, settings)
            fed = (count > STARVED * sum(counts)) & np.isfinite(sum(new.values()))
            if self.kind is dist.Gamma:  # equal values leave no shape to estimate
                fed &= (new["shapes"] > 0) & (new["shapes"] < 1 / LEAST)
            for name, old in _parameters(leaf).items():
                value = np.clip(np.where(fed, new[name], old), *BOUNDS.get(name, (-np.inf, np.inf)))
                stock.assign(leaf, name, blend(old, value, np.where(fed, settings.keeps(leaf, name), 1.0)))
            stock.refresh(leaf)
        return 0.0

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        leaf = self.leaves[column]
        extra = {"dofs": float(leaf.dofs)} if self.kind is dist.StudentT else {}
        sampler: Any = SAMPLERS[self.kind]
        return sampler(rng, (n, leaf.d), **_parameters(leaf), **extra)

    def count_parameters(self) -> int:
        return 0 if self.kind is dist.DiracDelta else sum(map(stock.count_parameters, self.leaves))
