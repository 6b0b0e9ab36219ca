"""Emissions that hold other emissions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from thmm_ext.emissions import stock
from thmm_ext.emissions.conditional import ConditionalEmission
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.group import Group, Settings, widened
from thmm_ext.inference.batch import FLOAT64, FloatArray, IndexArray
from thmm_ext.inference.statistics import Statistics

Builder = Callable[[list[Any], list[str]], Group]

TYPICAL_WEIGHT = 4.0  # frames that the prior of `initial` is worth, for each unit of smoothing


class Composite(Group):
    """A group made of named groups, whose sums and statistics it keeps under their names."""

    groups: dict[str, Group]

    @property
    def thread_safe(self) -> bool:  # type: ignore[override]
        return all(group.thread_safe for group in self.groups.values())

    def _add(self, sums: dict[str, Any], name: str, frames: Frames, weights: FloatArray) -> None:
        if len(frames):
            sums[name] = self.groups[name].accumulate(sums.get(name), frames, weights)

    def statistics(self, sums: dict[str, Any], dtype: np.dtype) -> Statistics:
        return Statistics({name: self.groups[name].statistics(part, dtype) for name, part in sums.items()})

    def absorb(self, statistics: Statistics) -> Statistics:
        return Statistics({name: self.groups[name].absorb(part) for name, part in statistics.items()})

    def update(self, statistics: Statistics, settings: Settings) -> float:
        return sum(self.groups[name].update(part, settings) for name, part in statistics.items())

    def count_parameters(self) -> int:
        return sum(group.count_parameters() for group in self.groups.values())


class Routed(Composite):
    """Conditional emissions of one order. Frames that lack a whole past go to each one's `initial`."""

    def __init__(self, later: Group, build: Builder, whole_frames: bool) -> None:
        super().__init__(later.leaves, later.names)
        first = build(
            [leaf.initial for leaf in self.leaves], [f"the initial of {name}" for name in self.names]
        )
        self.groups = {"later": later, "initial": first}
        self.order, self.whole_frames = self.leaves[0].order, whole_frames

    def _split(self, frames: Frames) -> dict[str, tuple[IndexArray, Frames]]:
        if self not in frames.memo:
            past = frames.past(self.order)
            lost = np.isnan(past).any(axis=(1, 2))
            if self.whole_frames and frames.gaps:
                lost |= np.isnan(frames.values).any(axis=1)
            later, first = np.flatnonzero(~lost), np.flatnonzero(lost)
            frames.memo[self] = {
                "later": (later, replace(frames.take(later), past=lambda order: past.take(later, axis=0))),
                "initial": (first, Frames(frames.values[first], frames.gaps, place=frames.take(first).place)),
            }
        return frames.memo[self]

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        out = widened(np.zeros((len(frames), self.n_columns)), dtype, stride)
        for name, (rows, part) in self._split(frames).items():
            if len(rows):
                out[rows, : self.n_columns] = self.groups[name].evaluate(part, dtype, 0)[:, : self.n_columns]
        return out

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> dict[str, Any]:
        sums = sums or {}
        for name, (rows, part) in self._split(frames).items():
            self._add(sums, name, part, weights.take(rows, axis=0))
        return sums

    def update(self, statistics: Statistics, settings: Settings) -> float:
        if settings.starting:  # `initial` starts from all of the emission's frames, not from the first few
            return (
                self.groups["later"].update(statistics["later"], settings) if "later" in statistics else 0.0
            )
        typical = [
            (k, leaf.typical_frames) for k, leaf in enumerate(self.leaves) if leaf.typical_frames is not None
        ]
        log_prior, first = 0.0, self.groups["initial"]
        if typical and settings.smoothing:
            values = np.concatenate([frames for _, frames in typical])
            frames = Frames(values, bool(np.isnan(values).any()))
            each = [
                TYPICAL_WEIGHT * settings.smoothing / len(own) * np.eye(self.n_columns)[k]
                for k, own in typical
            ]
            weights = widened(np.repeat(each, [len(own) for _, own in typical], axis=0), FLOAT64)
            used = np.nonzero(weights)
            log_prior = float(first.evaluate(frames, FLOAT64, 0)[used] @ weights[used])
            statistics += Statistics(
                initial=first.statistics(first.accumulate(None, frames, weights), FLOAT64)
            )
        return log_prior + super().update(statistics, settings.inside(self.leaves))

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        assert past is not None
        lost = np.isnan(past[:, : self.order]).any(axis=(1, 2))
        drawn = np.empty((n, past.shape[2]))
        for name, rows in (("later", ~lost), ("initial", lost)):
            if rows.any():
                drawn[rows] = self.groups[name].draw(column, int(rows.sum()), past[rows], rng)
        return drawn


class ByFeature(Composite):
    """Stock IndependentComponents: each feature's distributions are evaluated together, on their own path."""

    def __init__(self, leaves: list[Any], names: list[str], build: Builder) -> None:
        super().__init__(leaves, names)
        self.groups = {
            str(i): build(
                [leaf.distributions[i] for leaf in leaves], [f"feature {i} of {name}" for name in names]
            )
            for i in range(leaves[0].d)
        }

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        each = (group.evaluate(frames.feature(int(i)), dtype, 0) for i, group in self.groups.items())
        total: Any = sum(rows[:, : self.n_columns] for rows in each)
        return widened(total, dtype, stride)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> dict[str, Any]:
        sums = sums or {}
        for i in self.groups:
            self._add(sums, i, frames.feature(int(i)), weights)
        return sums

    def update(self, statistics: Statistics, settings: Settings) -> float:
        def of_feature(value: Any, i: int) -> Any:
            return value if np.ndim(value) == 0 else value[i : i + 1]

        settings = settings.inside(self.leaves)
        return sum(
            self.groups[i].update(
                part,
                replace(
                    settings,
                    min_variance=of_feature(settings.min_variance, int(i)),
                    typical_variance=of_feature(settings.typical_variance, int(i)),
                ),
            )
            for i, part in statistics.items()
        )

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return np.hstack(
            [
                group.draw(column, n, None if past is None else past[:, :, i : i + 1], rng)
                for i, group in enumerate(self.groups.values())
            ]
        )


class OnLogs(Group):
    """Stock LogNormals: Gaussians of log x. As in pomegranate, the density is that of log x."""

    def __init__(self, inner: Group) -> None:
        super().__init__(inner.leaves, inner.names)
        self.inner = inner

    @staticmethod
    def logs(frames: Frames) -> Frames:
        if (wrong := frames.values <= 0).any():
            row, feature = np.argwhere(wrong)[0]
            raise ValueError(
                f"{frames.place(row)} holds {frames.values[row, feature]}; a LogNormal needs x > 0."
            )
        return Frames(np.log(frames.as_type(FLOAT64)), frames.gaps, place=frames.place)

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        return self.inner.evaluate(self.logs(frames), dtype, stride)

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Any:
        return self.inner.accumulate(sums, self.logs(frames), weights)

    def statistics(self, sums: Any, dtype: np.dtype) -> Any:
        return self.inner.statistics(sums, dtype)

    def update(self, statistics: Any, settings: Settings) -> float:
        return self.inner.update(statistics, replace(settings, typical_variance=None))

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return np.exp(self.inner.draw(column, n, past, rng))

    def count_parameters(self) -> int:
        return self.inner.count_parameters()


class Folded(OnLogs):
    """Stock HalfNormals: Gaussians about 0. As in pomegranate, a frame's density is doubled once."""

    def evaluate(self, frames: Frames, dtype: np.dtype, stride: int) -> FloatArray:
        rows = self.inner.evaluate(frames, dtype, stride)
        rows[~np.isnan(frames.values).all(axis=1), : self.n_columns] += np.log(2)
        return rows

    def accumulate(self, sums: Any, frames: Frames, weights: FloatArray) -> Any:
        return self.inner.accumulate(sums, frames, weights)

    def update(self, statistics: Any, settings: Settings) -> float:
        return self.inner.update(
            statistics, replace(settings, starting=False, held=settings.held | {"means"})
        )

    def draw(self, column: int, n: int, past: FloatArray | None, rng: np.random.Generator) -> FloatArray:
        return np.abs(self.inner.draw(column, n, past, rng))

    def count_parameters(self) -> int:
        return self.inner.count_parameters() - sum(leaf.d for leaf in self.leaves)


def order_of(module: Any) -> int:
    """The most earlier frames that anything in a model depends on."""
    return max(
        (part.order for part in stock.walk(module) if isinstance(part, ConditionalEmission)), default=0
    )
