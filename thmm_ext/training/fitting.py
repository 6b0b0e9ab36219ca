"""A whole fit: its starts, the search among them, the climb to the maximum, and the finishing touches."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from thmm_ext.inference.batch import FLOAT64, Batch
from thmm_ext.inference.validation import as_batch
from thmm_ext.parameters.coordinates import Coordinates
from thmm_ext.training.convergence import History
from thmm_ext.training.effort import AUTO, PRECISE, Effort
from thmm_ext.training.em import Fit, Record, Trainable, run_em
from thmm_ext.training.search import explorer_of
from thmm_ext.training.sources import InMemory, Source, count_frames, unweighted

SEARCH_FRAMES = 10_000
MOST_TO_SEARCH = 300_000  # frames. Beyond them a search would be a noticeable part of the fit's time
CLOSE = 3.0  # nats on a sample, within which another maximum may be the best on all the data
HEDGE = 0.006  # nats given up so that a start which was learned from a few sequences is not certain
NEGLIGIBLE = 0.01  # nats


class Fitted(NamedTuple):
    parameters: Trainable
    history: History
    notes: list[str]  # on parts that got no frames
    shortfall: list[str]  # on ending short of the maximum


def fit(given: Record, source: Source, rng: np.random.Generator, verbose: bool = False) -> Fitted:
    """Train a record from its values, and from the data where it has none."""
    first = given.started(source, rng)
    effort = Effort.of(given.root.settings, first.climbs)
    frames, weighted = count_frames(source) if effort.tol is not None and AUTO in effort else (0, 0.0)
    stopping = effort.stopping(frames, Coordinates(first).size if frames else 0)
    stopping = stopping._replace(accelerated=stopping.accelerated and not first.root.has("trained"))
    if stopping.gain == PRECISE and isinstance(source, InMemory):  # float32's rounding would hide such gains
        source = InMemory(_in_float64(source.batch))

    starts = [first := first.relaxed(source) if effort.tol == AUTO and effort.unhurried else first]
    if not given.ready and effort.searches and frames <= MOST_TO_SEARCH:
        whole = frames == weighted <= SEARCH_FRAMES
        starts = source.on_sample(partial(_searched, first, given, rng.spawn(1)[0], whole), SEARCH_FRAMES)
    elif not given.ready and effort.n_init not in (AUTO, 1):
        starts += source.on_sample(
            partial(_restarts, first, given, rng.spawn(1)[0], effort.n_init - 1), SEARCH_FRAMES
        )
    best = _best(
        (run_em(start, source, stopping, verbose) for start in starts),
        source,
        len(starts) > 1 and first.climbs,
    )

    if effort.tol == AUTO and effort.unhurried:
        floored = source.on_sample(partial(_refloored, best.parameters), SEARCH_FRAMES)
        best = best if floored is None else run_em(floored, source, stopping, verbose)
    trained = best.parameters.finished(source)
    if effort.tol is not None and (best.history.converged or effort.unhurried):
        spare = HEDGE if effort.tol == AUTO else min(HEDGE, effort.tol * best.history.frames)
        trained = trained.hedged(best.statistics, spare)
    statistics = best.statistics
    if effort.tol is not None and not given.ready:
        trained, order = source.on_sample(partial(_ordered, trained, given), SEARCH_FRAMES)
    else:
        order = None
    short = effort.tol is not None and first.climbs and not best.history.converged
    return Fitted(
        trained, best.history, trained.notes(statistics, order), _shortfall(best.history) if short else []
    )


def _shortfall(history: History) -> list[str]:
    if (left := history.remaining_gain) is not None and left < NEGLIGIBLE:
        return []
    gain = (
        "too soon to tell how much is left to gain"
        if left is None
        else f"with about {left:.3g} nats left to gain"
    )
    return [
        f"The fit stopped at its limit of iterations, {gain}. Call fit again to go on, or raise max_iter."
    ]


def _in_float64(batch: Batch) -> Batch:
    return replace(batch, frames=batch.frames.astype(FLOAT64, copy=False))


def _prepared(record: Record, sample: Batch) -> Batch:
    return _in_float64(unweighted(as_batch(sample, record.n_features), keep_all=record.root.has("bounded")))


def _searched(
    first: Record, given: Record, rng: np.random.Generator, whole: bool, sample: Batch
) -> list[Record]:
    """The starts that deserve a run on all the data, of which the sample is perhaps the `whole`."""
    explorer = explorer_of(first, given, _prepared(first, sample), rng)
    if not (found := explorer.maxima(first)):
        return [first]
    close = (
        found[:1] if whole else [maximum for maximum in found[:2] if maximum.score > found[0].score - CLOSE]
    )
    return [explorer.adopted(maximum.record) for maximum in close] + [first] * (not whole)


def _restarts(
    first: Record, given: Record, rng: np.random.Generator, count: int, sample: Batch
) -> list[Record]:
    explorer = explorer_of(first, given, _prepared(first, sample), rng)
    return [explorer.restart() for _ in range(count)]


def _best(fits: Iterable[Fit[Record]], source: Source, handicapped: bool) -> Fit[Record]:
    def score(fit: Fit[Record]) -> float:
        handicap = source.on_sample(partial(_handicap, fit.parameters), SEARCH_FRAMES) if handicapped else 0.0
        return fit.history.objective[-1] - handicap * fit.history.frames

    return max(fits, key=score)


def _handicap(record: Record, sample: Batch) -> float:
    """For each frame."""
    return record.handicap(sample := _prepared(record, sample)) / len(sample.frames)


def _refloored(record: Record, sample: Batch) -> Record | None:
    new = record.refloored(_prepared(record, sample))
    return None if new is record else new


def _ordered(trained: Record, given: Record, sample: Batch) -> tuple[Record, Any]:
    return trained.ordered(given, _prepared(trained, sample))
