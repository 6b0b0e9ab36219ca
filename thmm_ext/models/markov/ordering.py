"""A stable order for states that nothing but the data tells apart: by the mean of their frames, lowest first."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from thmm_ext.inference.batch import Batch, IndexArray
from thmm_ext.parameters.record import Node, Parameters
from thmm_ext.training.clustering import traits_of

DIGITS = 3  # of a feature's deviation, beyond which two means count as equal


def exchangeable(given: Any) -> list[list[int]]:
    """The sets of states that could swap their trained values without going against anything that was given."""
    root = given.root
    if root.settings.get("topology", "ergodic") != "ergodic" or not all(
        map(_is_symmetric, _chain(given).values())
    ):
        return []
    uses = Counter(slot for part in root.parts for slot in set(_slots(part)))
    sets: dict[str, list[int]] = {}
    first = 0
    for part in root.parts:
        ties = list(map((own := list(_slots(part))).index, own))  # within the state
        sets.setdefault(repr((_form(given, part, uses), ties)), []).extend(range(first, first + part.size))
        first += part.size
    return [states for states in sets.values() if len(states) > 1]


def _chain(record: Any) -> dict[int, Any]:
    """The tables whose first axis runs over the states."""
    slots = (slot for name, slot in record.root.slots.items() if name != "input_means")
    return {slot: record.values[slot] for slot in slots if record.values[slot] is not None}


def _is_symmetric(table: np.ndarray) -> bool:
    """Whether it treats all states alike, as equal starts do, or one stay for all."""
    if table.ndim == 2 and len(table) == table.shape[1]:
        stays = np.eye(len(table), dtype=bool)
        return _is_symmetric(table[stays]) and _is_symmetric(table[~stays])
    return bool(np.allclose(table, table[:1]))


def _slots(node: Node) -> Iterator[int]:
    return (slot for part in node.walk() for slot in part.slots.values())


def _form(given: Parameters, node: Node, uses: Counter[int]) -> Any:
    """All that sets a state apart. A slot that another state shares, or that has a value, is told by that."""
    slots = {
        name: (
            slot if uses[slot] > 1 else None,
            given.slots[slot].inertia,
            np.asarray(given.values[slot]).tobytes() if given.values[slot] is not None else None,
        )
        for name, slot in node.slots.items()
    }
    return node.kind, node.scope[1:], node.settings, slots, [_form(given, part, uses) for part in node.parts]


def stable_order(record: Any, sets: list[list[int]], sample: Batch) -> IndexArray:
    """For each place, the state that should take it. States with no frames go last."""
    weights = record.decoding().posteriors(sample)
    seen = ~np.isnan(frames := traits_of(record.root.parts, sample).frames)
    values = np.where(seen, frames - np.nan_to_num(frames).sum(axis=0) / np.maximum(seen.sum(axis=0), 1), 0)
    values /= np.where(values.any(axis=0), np.abs(values).mean(axis=0), 1)
    counts = np.maximum(weights.T @ seen, 1e-300)
    means, squares = (weights.T @ powers / counts for powers in (values, values**2))
    keys = np.column_stack(
        [weights.sum(axis=0) < 1e-6, means.round(DIGITS), squares.round(DIGITS), -counts[:, 0]]
    )
    order = np.arange(record.n_states)
    for states in sets:
        order[states] = np.array(states)[np.lexsort(keys[states].T[::-1])]
    return order


def reordered(record: Any, order: IndexArray) -> Any:
    root = record.root
    values = {slot: table[order] for slot, table in _chain(record).items()}
    for square in values.keys() & map(root.slots.get, ("edges", "transition_slopes")):
        values[square] = values[square][:, order]
    if len(root.parts) == len(order):
        for part, source in zip(root.parts, order, strict=True):
            pairs = zip(_slots(part), _slots(root.parts[source]), strict=True)
            values |= {slot: record.values[other] for slot, other in pairs}
    else:  # one stack of Gaussians
        values |= {slot: record.values[slot][order] for slot in _slots(root.parts[0])}
    return record.replace(values, root=root)
