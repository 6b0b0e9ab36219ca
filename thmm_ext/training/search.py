"""The search for the best maximum: a race among many starts, and then among variations on the winner."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, Self

import numpy as np

from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.parameters.coordinates import Coordinates
from thmm_ext.training.convergence import Stopping
from thmm_ext.training.effort import STEP_WORK, frame_work
from thmm_ext.training.em import run_em
from thmm_ext.training.sources import InMemory
from thmm_ext.training.trainable import Record

HEATS = 11, 11, 15  # iterations, after each of which the slower half drops out
RACE_WORK = 6e7  # the most for one race
MOST_STARTS, FEWEST_STARTS = 64, 4
FINALISTS = 2  # of those that still climb after the last heat
FINAL = Stopping(150, gain=2e-3, accelerated=True)
MOST_LEFT = 3.0  # nats: an estimate of the gain that is left is trusted no further
SETTLED = 0.05  # nats left, below which a member's maximum is as good as known
BEHIND = 10.0  # nats by which a member that still climbs may trail, and be waited for
NEAR = 0.3  # nats from the best maximum, within which a start is taken to have made for it
AGREED, COMMON = 0.7, 0.3  # shares of the starts
PRONE = 0.25  # the share of members that collapse where sound maxima are hard to find
SAME = 0.02  # nats between two maxima that count as one
HOPE = 2.0  # nats by which a start may yet outdo what its gains foretell


class Population(Generic[Record]):
    """Records that take their iterations together. This one runs them in turn."""

    STEP_WORK = 2 * STEP_WORK  # of one member, with its share of the cost of starting it
    FRAME_SHARE = 1.0  # of what a frame costs a record alone
    MOST_RACES = 3
    COUNTS_PRIORS = True  # whether what `advance` gives includes the log prior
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
    """Proposes starts on a sample of the data."""

    population: type[Population] = Population
    prefers_first = False  # whether the usual start's maximum wins a tie, as where states were told apart
    worthwhile = True  # whether other starts may lead to other maxima

    def __init__(self, given: Record, sample: Batch, rng: np.random.Generator) -> None:
        self.given, self.sample, self.source, self.rng = given, sample, InMemory(sample), rng

    def restart(self) -> Record:
        """One start, unlike the others."""
        raise NotImplementedError

    def restarts(self, count: int) -> Population[Record]:
        """The first race of `search`."""
        raise NotImplementedError

    def variations(self, best: Record, count: int) -> Population[Record] | None:
        """Starts that keep most of a maximum."""
        return None

    def with_rare_states(self, best: Record) -> Record:
        """A maximum that was found on less data, or a better one that explains the frames which it fits worst."""
        return best

    def maxima(self, first: Record) -> "list[Maximum[Record]]":
        """What a search finds, best first; nothing, if the problem is too large for one."""
        return search(self, first)

    def adopted(self, record: Record) -> Record:
        """A winner, made ready to go on with all the data."""
        return record


class Maximum(NamedTuple, Generic[Record]):
    score: float  # its objective on the sample, less its handicap
    record: Record


def search(explorer: Explorer[Record], first: Record) -> list[Maximum[Record]]:
    """The distinct maxima that were found, best first. Nothing, if the problem is too large to search."""
    kind, frames = explorer.population, len(explorer.sample.frames)
    step = kind.STEP_WORK + kind.FRAME_SHARE * frames * frame_work(Coordinates(first).size)
    iterations = sum(heat / 2**k for k, heat in enumerate(HEATS))
    count = min(int(RACE_WORK / (step * iterations)), MOST_STARTS) // kind.MULTIPLE * kind.MULTIPLE
    if count < FEWEST_STARTS or not explorer.worthwhile:
        return []
    race, idle = _Race[Record](), 0  # races since the last that found something better
    if explorer.prefers_first:
        race.finish(first, explorer)
    for number in range(explorer.population.MOST_RACES):
        before = race.best
        with suppress(ValueError):  # members that run together break down together
            varied = explorer.variations(race.found[0].record, count) if number and idle % 2 == 0 else None
            race.run(varied or explorer.restarts(count))
        idle = 0 if number == 0 or race.best > before + SAME else idle + 1
        if not (race.found and race.heats) or idle >= race.patience:
            break
    return race.found


class _Race(Generic[Record]):
    def __init__(self) -> None:
        self.found: list[Maximum[Record]] = []
        self.marks: list[float] = []  # their scores as the population reckons them
        self.heats: list[Float64Array] = []  # the first race's promises, after each of its heats
        self.collapsed: list[float] = []  # each heat's share of members that collapsed

    @property
    def best(self) -> float:
        return self.found[0].score if self.found else -np.inf

    @property
    def mark(self) -> float:
        """What a member must reach to match the best."""
        return self.marks[0] if self.marks else -np.inf

    @property
    def patience(self) -> int:
        """How many races in a row may find nothing better. The fewer starts made for the best, the more."""
        share = max((abs(heat - self.mark) < NEAR).sum() for heat in self.heats) / len(self.heats[0])
        return 0 if share >= AGREED else 1 if share >= COMMON else 4 if max(self.collapsed) > PRONE else 2

    def run(self, population: Population[Record]) -> None:
        """Add the maxima that the most promising members go on to."""
        heats, arrived = [] if self.heats else self.heats, list[Maximum[Record]]()
        for number, iterations in enumerate(HEATS, 1):
            reached, left = population.advance(iterations)
            self.collapsed.append(((handicaps := population.handicaps()) > 0).mean())
            reached = np.nan_to_num(reached - handicaps, nan=-1e300, neginf=-1e300)
            heats.append(promised := reached + np.minimum(np.nan_to_num(left), MOST_LEFT))
            settled = promised - reached < SETTLED
            distinct, repeats = self._ranked(promised, settled)
            # The leader of those that have settled is set aside, since all that are ahead of it may yet collapse.
            arrived += [Maximum(promised[i], population.record(i)) for i in distinct[settled[distinct]][:1]]
            climbing = distinct[~settled[distinct]]
            if number == len(HEATS) or not (promised[climbing] + BEHIND > max(self.mark, *promised)).any():
                break
            multiple = population.MULTIPLE
            kept = max(min(len(population) // 2 // multiple, -(-len(distinct) // multiple)), 1) * multiple
            population = population.only(np.concatenate([distinct, repeats])[:kept])
        leader = max(arrived, key=lambda maximum: maximum.score, default=None)
        if leader is not None and leader.score > self.mark + SAME:
            self.finish(leader.record, population.explorer)
        for member in climbing[:FINALISTS]:
            if promised[member] + HOPE > self.mark:
                self.finish(population.record(member), population.explorer)

    def finish(self, record: Record, explorer: Explorer[Record]) -> None:
        with suppress(ValueError):
            record, history, statistics = run_em(record, explorer.source, FINAL)
            score = history.objective[-1] - (handicap := record.handicap(explorer.sample))
            if all(abs(score - maximum.score) > SAME / 2 for maximum in self.found):
                place = sum(maximum.score > score for maximum in self.found)
                self.found.insert(place, Maximum(score, record))
                self.marks.insert(
                    place,
                    score if explorer.population.COUNTS_PRIORS else statistics["log_likelihood"] - handicap,
                )

    def _ranked(self, promised: Float64Array, settled: np.ndarray) -> tuple[IndexArray, IndexArray]:
        """The members by their promise, and apart from them those that settle where another has."""
        order, scores = np.argsort(-promised, kind="stable"), list(self.marks)
        repeats = np.zeros(len(order), bool)
        for place in np.flatnonzero(settled[order]):
            score = promised[order[place]]
            repeats[place] = any(abs(score - other) < SAME for other in scores)
            scores += [] if repeats[place] else [score]
        return order[~repeats], order[repeats]
