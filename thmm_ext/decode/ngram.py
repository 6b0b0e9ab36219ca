"""The n-gram language model of label sequences."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from thmm_ext.inference import arguments
from thmm_ext.inference.chunks import require_memory
from thmm_ext.inference.lattice.lattice import Automaton

_START = -1


@dataclass
class NGram:
    """The probability of a label, or of the sequence's end, given the `order - 1` labels before it.

    Smoothing is Witten and Bell's: after a history that was followed by `n` different symbols, the next lower
    order gets `smoothing * n` pseudo-counts. With `smoothing=0` probabilities are relative frequencies.
    """

    order: int
    automaton: Automaton  # one state for each history seen in training

    @classmethod
    def estimate(
        cls, sequences: Iterable[Iterable[int]], n_labels: int, order: int = 2, smoothing: float = 1.0
    ) -> Self:
        """Count sequences of labels that run from 0 to `n_labels - 1`."""
        order, smoothing = arguments.count("order", order), arguments.amount("smoothing", smoothing)
        followers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for sequence in sequences:
            symbols = (_START, *map(int, sequence), n_labels)
            if not all(0 <= label < n_labels for label in symbols[1:-1]):
                raise ValueError(f"Labels must run from 0 to {n_labels - 1}, but a sequence is {sequence}.")
            for t in range(1, len(symbols)):
                for start in range(max(t - order + 1, 0), t + 1):
                    followers[symbols[start:t]].append(symbols[t])
        if not followers:
            raise ValueError("There are no label sequences to count.")
        require_memory(40 * len(followers) * n_labels, f"A language model of order {order}")

        histories = sorted(followers, key=len)
        state = {history: number for number, history in enumerate(histories, 1)}
        probabilities = np.full((len(state) + 1, n_labels + 1), 1 / (n_labels + 1), order="F")
        following = np.ones((len(state) + 1, n_labels), np.int32, order="F")
        for history, number in state.items():
            lower = state[history[1:]] if history else 0
            counts = np.bincount(followers[history], minlength=n_labels + 1)
            weight = smoothing * np.count_nonzero(counts)
            probabilities[number] = (counts + weight * probabilities[lower]) / (counts.sum() + weight)
            following[number] = following[lower]
            for label in np.flatnonzero(counts[:-1]).tolist():
                following[number, label] = state.get((*history, label), following[lower, label])
        first = state.get((_START,), 1)
        probabilities[0], following[0] = probabilities[first], following[first]
        with np.errstate(divide="ignore"):
            logs = np.log(probabilities)
        return cls(order, Automaton(logs[:, :-1], following, logs[:, -1]))
