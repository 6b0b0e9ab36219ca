"""Forward-backward and n-best search over a lattice, under a language model of any order."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thmm_ext.inference.batch import Float64Array, IndexArray
from thmm_ext.inference.dispatch import kernel

# The recursion is exact while at most MAX_HISTORIES histories reach a node. Past that, it prunes.
MAX_HISTORIES = 64
HISTORY_BEAM = 14.0


def power(log_values: Any, exponent: float) -> Any:
    """The log of a probability raised to `exponent`, where even 0 ** 0 is 1."""
    return log_values * exponent if exponent else np.zeros_like(log_values)


class Automaton(NamedTuple):
    """A language model as a weighted acceptor. State 0 starts a sequence, and nothing leads back to it."""

    table: Float64Array  # (states, labels): the log weight of each next label
    following: NDArray[np.int32]  # (states, labels): the state that it leads to
    ends: Float64Array  # (states,): the log weight of stopping

    def scaled(self, exponent: float, penalty: float = 0.0) -> "Automaton":
        """Every weight raised to `exponent`, and `penalty` taken off for each label."""
        return Automaton(power(self.table, exponent) - penalty, self.following, power(self.ends, exponent))

    def bigram(self) -> tuple[Float64Array, Float64Array, Float64Array]:
        """Starts, edges and ends over labels, if one label decides the state."""
        states = self.following[0]
        return self.table[0], self.table[states], self.ends[states]

    def after(self, labels: IndexArray) -> "Automaton":
        """The automaton that starts where these labels leave this one."""
        state = 0
        for label in labels:
            state = self.following[state, label]
        copies: list[Any] = [part.copy("K") for part in self]
        for part in copies:
            part[0] = part[state]
        return Automaton(*copies)


class Lattice(NamedTuple):
    """Arcs in the order of their stops. A path runs from node 0 to node `last`."""

    starts: NDArray[np.int32]
    stops: NDArray[np.int32]
    labels: NDArray[np.int32]
    last: int

    @classmethod
    def of(cls, arcs: Any, last: int) -> "Lattice":
        """From rows of starts, stops and labels."""
        starts, stops, labels = np.ascontiguousarray(arcs, np.int32)
        return cls(starts, stops, labels, last)

    def take(self, arcs: Any) -> "Lattice":
        return Lattice(self.starts[arcs], self.stops[arcs], self.labels[arcs], self.last)

    def posteriors(self, scores: Float64Array, automaton: Automaton) -> tuple[float, Float64Array]:
        """The log of the sum over all paths, and the (arcs,) posteriors."""
        compiled = self._compiled(scores, automaton)
        found = compiled.posteriors(MAX_HISTORIES, HISTORY_BEAM)
        return found if found[0] > -np.inf else compiled.posteriors(MAX_HISTORIES, np.inf)

    def best(self, scores: Float64Array, automaton: Automaton, n: int = 1) -> list[tuple[float, IndexArray]]:
        """The score and arcs of the best path for each of the `n` best label sequences, if there are any."""
        compiled = self._compiled(scores, automaton)
        return compiled.best(n, MAX_HISTORIES, HISTORY_BEAM) or compiled.best(n, MAX_HISTORIES, np.inf)

    def _compiled(self, scores: Float64Array, automaton: Automaton) -> Any:
        scores = np.ascontiguousarray(scores, np.float64)
        tables = map(np.asfortranarray, automaton)
        return kernel("semimarkov", np.float64, width=1).Graph(*self, scores, *tables)
