"""The search for the best maximum: a race among many starts, and then among variations on the winner."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, Self

import numpy as np

from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.parameters.coordinates import Coordinates
from thmm_ext.training.convergence import Stopping
from thmm_ext.training.effort import STEP_WORK, frame_work
from thmm_ext.training.em import Record, run_em
from thmm_ext.training.sources import InMemory

HEATS = 11, 11, 15  # iterations, after each of which the slower half drops out
RACE_WORK = 6e7  # the most for one race
MOST_STARTS, FEWEST_STARTS = 64, 4
MOST_RACES = 5
FINALISTS = 3
FINAL = Stopping(150, gain=2e-3, accelerated=True)
MOST_LEFT = 3.0  # nats: an estimate of the gain that is left is trusted no further
SAME = 0.02  # nats between two maxima that count as one
HOPE = 2.0  # nats by which a start may yet outdo what its gains foretell


class Population(Generic[Record]):
    """Records that take their iterations together. This one runs them in turn."""

    STEP_WORK = 2 * STEP_WORK  # of one member, with its share of the cost of starting it
    FRAME_SHARE = 1.0  # of what a frame costs a record alone
    MULTIPLE = 1  # of which the number of members must be one

    def __init__(self, explorer: "Explorer[Record]", records: Sequence[Record]) -> None:
        self.explorer, self.records = explorer, list(records)

    def __len__(self) -> int:
        return len(self.records)

    def advance(self, iterations: int) -> tuple[Float64Array, Float64Array]:
        """Each member's objective after about so many iterations, and what it seems to have left to gain."""
        reached, left = np.full(len(self), -np.inf), np.zeros(len(self))
        for i, record in enumerate(self.records):
            with suppress(ValueError):  # it has broken down
                self.records[i], history, _ = run_em(
                    record, self.explorer.source, FINAL._replace(max_iter=iterations)
                )
                reached[i], left[i] = history.objective[-1], history.remaining_gain or 0.0
        return reached, left

    def handicaps(self) -> Float64Array:
        return np.array([record.handicap(self.explorer.sample) for record in self.records])

    def only(self, members: IndexArray) -> Self:
        return type(self)(self.explorer, [self.records[i] for i in members])

    def record(self, member: int) -> Record:
        return self.records[member]


class Explorer(Generic[Record]):
    """Proposes starts on a sample of the data. This one starts the model anew, with other random numbers."""

    population: type[Population] = Population
    worthwhile = True  # whether other starts may lead to other maxima

    def __init__(self, given: Record, sample: Batch, rng: np.random.Generator) -> None:
        self.given, self.sample, self.source, self.rng = given, sample, InMemory(sample), rng

    def restart(self) -> Record:
        """One start, unlike the others."""
        return self.given.started(self.source, self.rng)

    def restarts(self, count: int) -> Population[Record]:
        return Population(self, [self.restart() for _ in range(count)])

    def variations(self, best: Record, count: int) -> Population[Record] | None:
        """Starts that keep most of a maximum."""
        return None

    def maxima(self, first: Record) -> "list[Maximum[Record]]":
        """What a search finds, best first; nothing, if the problem is too large for one."""
        return search(self, first)

    def adopted(self, record: Record) -> Record:
        """A winner, made ready to go on with all the data."""
        return record


class Maximum(NamedTuple, Generic[Record]):
    score: float  # its objective on the sample, less its handicap
    record: Record


def explorer_of(first: Record, given: Record, sample: Batch, rng: np.random.Generator) -> Explorer[Record]:
    return first.explorer(given, sample, rng) or Explorer(given, sample, rng)


def search(explorer: Explorer[Record], first: Record) -> list[Maximum[Record]]:
    """The distinct maxima that were found, best first. None, if the problem is too large to search."""
    kind, frames = explorer.population, len(explorer.sample.frames)
    step = kind.STEP_WORK + kind.FRAME_SHARE * frames * frame_work(Coordinates(first).size)
    iterations = sum(heat / 2**k for k, heat in enumerate(HEATS))
    count = min(int(RACE_WORK / (step * iterations)), MOST_STARTS) // kind.MULTIPLE * kind.MULTIPLE
    if count < FEWEST_STARTS or not explorer.worthwhile:
        return []
    found = _race(explorer.restarts(count), [])
    for _ in range(MOST_RACES - 1):
        if not found or (population := explorer.variations(found[0].record, count)) is None:
            break
        best, found = found[0].score, _race(population, found)
        if found[0].score < best + SAME:
            break
    return found


def _race(population: Population[Record], found: list[Maximum[Record]]) -> list[Maximum[Record]]:
    """The maxima found so far, with those that the most promising members go on to."""
    for number, iterations in enumerate(HEATS, 1):
        reached, left = population.advance(iterations)
        reached = np.nan_to_num(reached - population.handicaps(), nan=-1e300, neginf=-1e300)
        promised = reached + np.minimum(np.nan_to_num(left), MOST_LEFT)
        order = _ranked(reached, promised, [maximum.score for maximum in found])
        if number < len(HEATS):
            multiple = population.MULTIPLE
            population = population.only(order[: max(len(order) // 2 // multiple, 1) * multiple])
    for member in order[:FINALISTS]:
        if found and promised[member] + HOPE < found[0].score:
            continue
        if _is_known(reached[member], promised[member], [maximum.score for maximum in found]):
            continue
        with suppress(ValueError):
            record, history, _ = run_em(population.record(member), population.explorer.source, FINAL)
            score = history.objective[-1] - record.handicap(population.explorer.sample)
            if all(abs(score - maximum.score) > SAME / 4 for maximum in found):
                found = sorted([*found, Maximum(score, record)], key=lambda maximum: -maximum.score)
    return found


def _is_known(reached: float, promised: float, scores: Sequence[float]) -> bool:
    """Whether a member has all but arrived at one of these scores."""
    return promised - reached < 5 * SAME and any(abs(promised - score) < SAME for score in scores)


def _ranked(reached: Float64Array, promised: Float64Array, known: list[float]) -> IndexArray:
    """The members by their promise, but last those that head for the same maximum as another."""
    order, scores = np.argsort(-promised, kind="stable"), list(known)
    repeats = np.zeros(len(order), bool)
    for place, member in enumerate(order):
        repeats[place] = _is_known(reached[member], promised[member], scores)
        if not repeats[place] and promised[member] - reached[member] < 5 * SAME:
            scores.append(promised[member])
    return order[np.argsort(repeats, kind="stable")]
