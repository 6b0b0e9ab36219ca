"""Choosing the frames that each state of a chain model starts from."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.optimize import linear_sum_assignment

from thmm_ext.emissions.emission_set import emission_set
from thmm_ext.emissions.frames import Frames
from thmm_ext.inference.batch import FLOAT64, Batch, FloatArray, IndexArray
from thmm_ext.models.markov.parameters import MarkovParameters
from thmm_ext.training.clustering import cluster, slopes_of, windows_of
from thmm_ext.training.convergence import Stopping
from thmm_ext.training.effort import AUTO, Effort
from thmm_ext.training.em import run_em
from thmm_ext.training.initialization import Starter
from thmm_ext.training.sources import InMemory
from thmm_ext.training.trainable import Record

SURELY_SEARCHED = 3000  # values times states
TRIAL_FRAMES, TRIAL = 10_000, Stopping(6)


def guesses(parameters: MarkovParameters, starter: Starter, by_window: bool) -> Iterator[IndexArray]:
    """Labels for the frames: clusters of the frames themselves, and perhaps of their neighbourhoods."""
    batch, n, rng = starter.batch, parameters.n_states, starter.rng
    if batch.priors is not None and batch.priors.shape[1] == n:
        known = np.where(batch.priors.max(axis=1) > max(0.5, 1.5 / n), batch.priors.argmax(axis=1), -1)
        if len(np.unique(known[known >= 0])) == n:
            yield known
            return
    else:
        known = np.full(len(batch.frames), -1)
    symbols = parameters.root.has("symbols")
    kinds = [True, True] if symbols else [False, True] if by_window and n > 1 else [False]
    searched = _will_be_searched(parameters, batch)

    def clustered(points: FloatArray) -> IndexArray:
        labels = cluster(points, n, rng)
        return np.where(known >= 0, known, _matched(parameters, batch, labels, known)[labels])

    for windows in kinds[:1] if searched else kinds:
        yield clustered(windows_of(starter.traits, symbols, rng) if windows else starter.points)
    if (
        parameters.root.has("inputs") and n > 1 and not searched
    ):  # states may differ in nothing but their slopes
        choice = next(filter(None, (node.settings.get("inputs") for node in parameters.root.walk())))
        yield clustered(slopes_of(starter.traits, batch.chosen(choice)))


def _will_be_searched(parameters: MarkovParameters, batch: Batch) -> bool:
    """Whether the problem is so small that this start is sure to be only one among many."""
    effort = Effort.of(parameters.root.settings, parameters.climbs)
    small = batch.frames.size * parameters.n_states <= SURELY_SEARCHED and batch.priors is None
    return small and effort.unhurried and effort.n_init == AUTO


def _matched(parameters: MarkovParameters, batch: Batch, labels: IndexArray, known: IndexArray) -> IndexArray:
    """A state for each cluster: one that is labelled there, or that has parameters which suit it."""
    n, parameters = parameters.n_states, MarkovParameters.completed(parameters)
    fit = np.zeros((n, n))
    np.add.at(fit, (labels[known >= 0], known[known >= 0]), 1.0)
    for k, part in enumerate(parameters.root.parts):
        if part.size == 1 and not part.settings.get("temporal") and not parameters.lacks(part):
            group = emission_set([part], [f"{parameters.PART} {k}"], parameters)
            scores = np.maximum(group.evaluate(Frames.of(batch), FLOAT64, 0)[:, 0], -1e12)
            means = np.bincount(labels, scores, n) / np.maximum(np.bincount(labels, None, n), 1)
            fit[:, k] += np.exp(means - means.max())
    return linear_sum_assignment(fit, maximize=True)[1] if fit.any() else np.arange(n)


def best_start(batch: Batch, candidates: list[IndexArray], start: Callable[[IndexArray], Record]) -> Record:
    """Start from each set of labels, and keep the start that a few iterations on a little data favour."""
    if len(candidates) == 1:
        return start(candidates[0])
    trial = InMemory(InMemory(batch).sample(TRIAL_FRAMES))
    # `replace` with a field gives a record without its networks, which may hold large tables.
    starts = (one.replace(root=one.root) for one in map(start, candidates))
    return max(
        starts,
        key=lambda one: run_em(one.replace(root=one.root), trial, TRIAL).history.objective[-1],
    )
