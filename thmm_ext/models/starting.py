"""Choosing the frames that each state of a chain model starts from."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from thmm_ext.emissions import stock
from thmm_ext.emissions.emission_set import emission_set
from thmm_ext.emissions.frames import Frames
from thmm_ext.emissions.stack import members, size_of
from thmm_ext.inference.batch import FLOAT64, Batch, IndexArray
from thmm_ext.models.base import ModelSteps
from thmm_ext.training.clustering import cluster, windows_of
from thmm_ext.training.em import run_em
from thmm_ext.training.initialization import Starter, holds_symbols
from thmm_ext.training.snapshot import Snapshot
from thmm_ext.training.sources import InMemory

TRIAL_FRAMES, TRIAL_ITERATIONS = 10_000, 6


def guesses(model: Any, starter: Starter, by_window: bool) -> Iterator[IndexArray]:
    """Labels for the frames: clusters of the frames themselves, and perhaps of their neighbourhoods."""
    batch, n, rng = starter.batch, len(model.distributions), starter.rng
    if batch.priors is not None and batch.priors.shape[1] == n:
        known = np.where(batch.priors.max(axis=1) > max(0.5, 1.5 / n), batch.priors.argmax(axis=1), -1)
        if len(np.unique(known[known >= 0])) == n:
            yield known
            return
    else:
        known = np.full(len(batch.frames), -1)
    symbols = holds_symbols(model)
    for windows in [True, True] if symbols else [False, True] if by_window and n > 1 else [False]:
        labels = cluster(windows_of(batch, symbols, rng) if windows else starter.points, n, rng)
        yield np.where(known >= 0, known, _matched(model, batch, labels, known)[labels])


def _matched(model: Any, batch: Batch, labels: IndexArray, known: IndexArray) -> IndexArray:
    """A state for each cluster: one that is labelled there, or that has parameters which suit it."""
    n = len(model.distributions)
    fit = np.zeros((n, n))
    np.add.at(fit, (labels[known >= 0], known[known >= 0]), 1.0)
    for k, part in enumerate(members(model.distributions)):
        if stock.is_initialized(part) and size_of(part) == 1 and not getattr(part, "temporal", False):
            scores = emission_set([part], [f"{model.PART} {k}"]).evaluate(Frames.of(batch), FLOAT64, 0)[:, 0]
            means = np.bincount(labels, np.maximum(scores, -1e12), n) / np.maximum(
                np.bincount(labels, None, n), 1
            )
            fit[:, k] += np.exp(means - means.max())
    return linear_sum_assignment(fit, maximize=True)[1] if fit.any() else np.arange(n)


def start_from_best(
    model: Any, batch: Batch, candidates: list[IndexArray], start: Callable[..., None]
) -> None:
    """Start from each set of labels, and keep the start that a few iterations on a little data favour."""
    if len(candidates) > 1:
        trial, untouched = InMemory(InMemory(batch).sample(TRIAL_FRAMES)), Snapshot(model)
        objectives = []
        for labels in candidates:
            start(labels)
            objectives.append(run_em(ModelSteps(model), trial, TRIAL_ITERATIONS, None).objective[-1])
            untouched.restore()
        candidates = [candidates[int(np.argmax(objectives))]]
    start(candidates[0])
