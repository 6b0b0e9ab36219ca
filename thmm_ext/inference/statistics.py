"""Sufficient statistics, which add across chunks, batches, threads and machines."""

from collections.abc import Iterable
from typing import Any


class Statistics(dict[str, Any]):
    """Named sums: numbers, arrays, lists or further `Statistics`."""

    def __add__(self, other: "Statistics") -> "Statistics":
        total = Statistics(self)
        for name, value in other.items():
            total[name] = total[name] + value if name in total else value
        return total

    def __mul__(self, factor: Any) -> "Statistics":
        return Statistics({name: value * factor for name, value in self.items()})


def total(parts: Iterable[Statistics]) -> Statistics:
    """The sum, taken in the order given so that rounding never depends on which part was ready first."""
    return sum(parts, Statistics())
