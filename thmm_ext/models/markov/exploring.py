"""The starts that a search tries for a chain model."""

from functools import cached_property
from typing import Any

import numpy as np

from thmm_ext.emissions.emission_set import Mixtures
from thmm_ext.emissions.families.normal.regression import Regressions
from thmm_ext.emissions.group import widened
from thmm_ext.inference.batch import FLOAT64, Batch, Float64Array, IndexArray
from thmm_ext.models.markov.population import SideBySide, fits_side_by_side
from thmm_ext.models.markov.proposals import Guesses, Proposer
from thmm_ext.parameters.record import Node
from thmm_ext.training.convergence import Stopping
from thmm_ext.training.em import run_em
from thmm_ext.training.initialization import Starter
from thmm_ext.training.search import Explorer, Population

OF_THE_DATA = ("n_symbols", "n_keys", "input_means")
TRIAL = Stopping(4)
STAY = 0.9  # of a guess that starts from long stays
ERRATIC = 0.15  # how often a guess starts from random edges, as states that take turns need
BLUR = 0.2  # the share of a frame's weight that goes to all states alike, for symbols


class ChainExplorer(Explorer[Any]):
    """Its starts come from guesses of each frame's state. Values that the user gave begin every one."""

    SIDE_BY_SIDE = SideBySide

    def __init__(self, first: Any, given: Any, sample: Batch, rng: np.random.Generator) -> None:
        # What `first` learned of the data as a whole stays: the alphabets, and the record's own fields.
        blank = {i: value for i, value in enumerate(given.values) if first.slots[i].name not in OF_THE_DATA}
        super().__init__(first.replace(blank, modules=given.modules, root=first.root), sample, rng)
        self.first, self.starter = first, Starter(sample, rng, first.largest, first.root.parts)
        self.frames = self.starter.frames  # which keep what the emissions derive from them
        self.proposer = Proposer(self.starter.traits, first.n_states, first.root.has("symbols"), rng)
        self.in_turn = self.given.is_left_right()
        # Labelled frames say where each state is.
        self.worthwhile = sample.priors is None and (
            first.n_states > 1 or issubclass(first.root.parts[0].kind, Mixtures)
        )
        emissions = (
            slot for part in first.root.parts for node in part.walk() for slot in node.slots.values()
        )
        self.prefers_first = any(given.values[i] is not None and given.slots[i].domain for i in emissions)
        if fits_side_by_side(first) and not self.in_turn and not self._goes_by_column():
            self.population = self.SIDE_BY_SIDE

    def _goes_by_column(self) -> bool:
        """Whether the emissions work on one column at a time, so that running side by side gains nothing.
        Gaussian regressions do so for frames that are partly missing, and after a wild value."""
        regressions = [node for node in self.first.root.walk() if issubclass(node.kind, Regressions)]
        lagged, missing = (
            any(node.settings.get("order") for node in regressions),
            np.isnan(self.sample.frames),
        )
        coupled = lagged or any(node.settings.get("covariance_type") == "full" for node in regressions)
        return (coupled and (missing != missing[:, :1]).any()) or (lagged and not self.starter.tame.all())

    @cached_property
    def neutral(self) -> Any:
        """A start in which every state has all of the frames. An `initial` that sees few of them cannot change
        who wins, so side by side it stays as it is, with no prior."""
        record, sample = (
            self.given.from_labels(self.starter, np.full(len(self.sample.frames), -1)),
            self.sample,
        )
        restarts = len(sample) + np.isnan(sample.frames).any(axis=1).sum()
        if self.population is Population or record.order * restarts > 0.05 * len(sample.frames):
            return record
        priors, held = _initial_slots(record.root)
        return record.replace(dict.fromkeys(priors)).with_inertia(
            lambda i, slot: 1.0 if i in held else slot.inertia
        )

    def adopted(self, record: Any) -> Any:
        priors = {slot: self.first.values[slot] for slot in _initial_slots(record.root)[0]}
        return record.replace(priors, slots=self.first.slots) if priors else record

    def _from_labels(self, labels: IndexArray) -> Any:
        return self.given.from_labels(self.starter, labels)

    def _fresh(self, count: int) -> Guesses:
        return self.proposer.in_turn(count) if self.in_turn else self.proposer.fresh(count)

    def restart(self) -> Any:
        return self._from_labels(self._fresh(1).labels[0])

    def anchored(self, record: Any) -> Any:
        """The record with the priors that its own states' frames give, so that it no longer matters where it began."""
        own = self._from_labels(self._posteriors(record).argmax(axis=1))
        root = self.given.root
        slots = _initial_slots(root)[1]
        slots += [root.slots["starts"]] if slots and "starts" in root.slots else []
        return record.replace({slot: own.values[slot] for slot in [*slots, *prior_slots(self.given)]})

    def restarts(self, count: int) -> Population[Any]:
        guesses = self._fresh(count)
        guesses.labels[0], guesses.sticky[0] = self._posteriors(self.first).argmax(axis=1), False
        return self._population(guesses)

    def variations(self, best: Any, count: int) -> Population[Any] | None:
        if self.in_turn or best.n_states == 1:
            return None
        return self._population(self.proposer.varied(self._posteriors(best), count))

    def with_rare_states(self, best: Any) -> Any:
        """A state that can be spared gives up its frames, and takes those that are far less likely than is usual."""
        if self.in_turn or best.n_states == 1:
            return best
        network = best.decoding()
        likeliest = network.emissions.evaluate(self.frames, FLOAT64, 0)[:, : network.chain.n_columns].max(
            axis=1
        )
        guesses = self.proposer.reborn(self._posteriors(best), -likeliest)
        fits = [run_em(start, self.source, TRIAL) for start in (best, *map(self._from_labels, guesses))]
        scores = [fit.history.objective[-1] - fit.parameters.handicap(self.sample) for fit in fits]
        return fits[int(np.argmax(scores))].parameters

    def _posteriors(self, record: Any) -> Float64Array:
        return record.decoding().posteriors(self.sample)

    def _population(self, guesses: Guesses) -> Population[Any]:
        if self.population is not self.SIDE_BY_SIDE:
            # Members share their priors, or their objectives could not be compared.
            priors = {slot: self.neutral.values[slot] for slot in prior_slots(self.given)}
            return Population(self, [self._from_labels(labels).replace(priors) for labels in guesses.labels])
        (count, length), n = guesses.labels.shape, self.first.n_states
        # As in any start, each state also gets a little of all the ordinary frames.
        weights = (guesses.labels.T[:, None] == np.arange(n)[:, None]).reshape(length, -1).astype(np.float64)
        weights += self.starter.tame * max(1 / length, BLUR / n * self.proposer.symbols)
        pairs = (np.arange(count)[:, None] * n + guesses.labels[:, :-1]) * n + guesses.labels[:, 1:]
        moves = np.bincount(pairs.ravel(), minlength=count * n * n).reshape(count, n, n) + 1 / n
        totals = moves.sum(axis=2, keepdims=True)
        moves = 0.9 * moves + 0.1 * totals / n
        moves[guesses.sticky] = (totals * (STAY * np.eye(n) + (1 - STAY) / n))[guesses.sticky]
        erratic = self.rng.random(count) < ERRATIC
        moves[erratic] = (totals * (self.rng.dirichlet(np.full(n, 0.5), (count, n)) + 0.02))[erratic]
        population = self.SIDE_BY_SIDE(self, self.neutral, count)
        held = [slot for slot in population.sizes if self.given.values[slot] is not None]
        population.maximize(self.frames, widened(weights, FLOAT64), np.ones((count, n)), moves, held)
        return population


def _outside_mixtures(root: Node) -> list[Node]:
    return [node for part in root.parts if not issubclass(part.kind, Mixtures) for node in part.walk()]


def _initial_slots(root: Node) -> tuple[list[int], list[int]]:
    """Those of the priors of conditional emissions' `initial`s, and those of their parameters."""
    routed = [node for node in _outside_mixtures(root) if "prior_frames" in node.slots]
    own = [slot for node in routed for part in node.parts[1].walk() for slot in part.slots.values()]
    return [node.slots["prior_frames"] for node in routed], own


def prior_slots(given: Any) -> list[int]:
    """Those of the priors that a start takes from its frames, and that training then leaves."""
    nodes = [given.root, *_outside_mixtures(given.root)]
    slots = (node.slots[name] for node in nodes for name in ("priors", "prior_frames") if name in node.slots)
    return [slot for slot in slots if given.slots[slot].domain is None and given.values[slot] is None]
