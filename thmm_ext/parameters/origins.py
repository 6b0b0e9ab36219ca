"""The values that training and defaults replaced, so that `clone` can put them back.

An entry is (the value before or None, checksums of the value after, how much was frozen then). It lapses when
the user edits or ties that parameter, which from then on counts as given, as it does while it is frozen. For an
emission that keeps its own state, the value is all the attributes that training changed.
"""

import zlib
from typing import Any, TypeAlias

import numpy as np

from thmm_ext.parameters import attributes, modules
from thmm_ext.parameters.reader import Place, Reader
from thmm_ext.parameters.record import Parameters

Origins: TypeAlias = dict[str, tuple[Any, tuple[int, ...], int]]  # by path


def _checksums(place: Place, value: Any) -> tuple[int, ...]:
    """One for each distribution, since a list that is held as arrays may later be held as modules."""
    rows: Any = np.ascontiguousarray(value)
    return tuple(map(zlib.crc32, rows if hasattr(place.module, "__len__") else [rows]))


def _entry(origins: Origins, path: str) -> Any:
    head, _, name = path.rpartition(".")
    stack, _, index = head.rpartition(".")
    if path not in origins and index.isdigit() and (whole := origins.get(f"{stack}.{name}")):
        return None, whole[1][int(index) :][:1], whole[2]
    return origins.get(path)


def _n_frozen(module: Any) -> int:
    held = (each for part in modules.walk(module) for each in (part, *part._parameters.values()))
    return sum(bool(getattr(each, "frozen", False)) for each in held)


def untrained_values(origins: Origins, reader: Reader, thawed: bool = False) -> dict[int, Any]:
    """By slot, the value before, for every entry that still holds or, if `thawed`, would once it is thawed."""
    present, values, lapsed = reader.parameters, {}, set()
    for i, (slot, value) in enumerate(zip(present.slots, present.values, strict=True) if origins else ()):
        entries = [_entry(origins, place.path) for place in reader.places[i]]
        if value is not None and all(
            entry and entry[1] == _checksums(place, value) and (thawed or entry[2] or slot.inertia < 1)
            for entry, place in zip(entries, reader.places[i], strict=True)
        ):
            values[i] = entries[0][0]
        elif value is not None and any(entries):
            lapsed.add(i)
    for i, slot in enumerate(present.slots):
        if not lapsed.isdisjoint(pair := (i, slot.rest)):  # they are one table, whose rows sum to 1
            values = {k: value for k, value in values.items() if k not in pair}
    return values


def untrained(origins: Origins, reader: Reader, thawed: bool = False) -> Parameters:
    """The reader's record with those values, and with copies of its modules as they were."""
    changes = []
    for module, path in zip(reader.parameters.modules, reader.module_paths, strict=True):
        old, after, frozen = origins.get(path, ({}, (), 0))
        holds = after == (attributes.checksum(module, old),) and (thawed or _n_frozen(module) <= frozen)
        changes.append(old if holds else {})
    *twins, changes = modules.copied((*reader.parameters.modules, changes)) if changes else [[]]
    for twin, own in zip(twins, changes, strict=True):
        attributes.apply(twin, own)
    return reader.parameters.replace(untrained_values(origins, reader, thawed), modules=tuple(twins))


def write(origins: Origins, reader: Reader, new: Parameters) -> Origins:
    """Write a record to the model, and return the origins that then hold."""
    before = untrained(origins, reader, thawed=True)
    reader.write(new)
    return between(reader, before, new, origins)


def between(reader: Reader, before: Parameters, after: Parameters, earlier: Origins) -> Origins:
    """The origins of a model that holds `after`, and would hold `before` if it were untrained."""

    def frozen(path: str, now: int) -> int:
        return min(now, entry[2]) if now and (entry := _entry(earlier, path)) else now

    found: Origins = {
        place.path: (old, _checksums(place, value), frozen(place.path, slot.inertia == 1))
        for slot, old, value, places in zip(
            before.slots, before.values, after.values, reader.places, strict=True
        )
        if value is not None and value is not old
        for place in places
    }
    held = reader.parameters.modules
    for path, module, old in zip(reader.module_paths, held, reader.differences(before), strict=True):
        if old:
            found[path] = old, (attributes.checksum(module, old),), frozen(path, _n_frozen(module))
    return found
