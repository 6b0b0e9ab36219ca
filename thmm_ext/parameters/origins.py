"""The values that training and defaults replaced, so that `clone` can put them back.

An entry is (the value before or None, checksums of the value after, whether it was frozen then). It lapses when
the user edits, ties or freezes that parameter, which from then on counts as given.
"""

import zlib
from typing import Any, TypeAlias

import numpy as np

from thmm_ext.parameters import modules
from thmm_ext.parameters.reader import Place, Reader
from thmm_ext.parameters.record import Parameters

Origins: TypeAlias = dict[str, tuple[Any, tuple[int, ...], bool]]  # by path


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


def untrained(origins: Origins, reader: Reader) -> Parameters:
    """The reader's record with every entry that still holds undone."""
    present, values = reader.parameters, {}
    for i, (slot, value) in enumerate(zip(present.slots, present.values, strict=True) if origins else ()):
        entries = [_entry(origins, place.path) for place in reader.places[i]]
        if value is not None and all(
            entry and entry[1] == _checksums(place, value) and (entry[2] or slot.inertia < 1)
            for entry, place in zip(entries, reader.places[i], strict=True)
        ):
            values[i] = entries[0][0]
    held = [
        entry[0] if (entry := origins.get(path)) and entry[1] == (modules.checksum(module),) else module
        for module, path in zip(present.modules, reader.module_paths, strict=True)
    ]
    return present.replace(values, modules=tuple(held))


def write(origins: Origins, reader: Reader, new: Parameters) -> Origins:
    """Write a record to the model, and return the origins that then hold."""
    before = untrained(origins, reader)
    if new.modules is not reader.parameters.modules:
        before = before.detached()
    reader.write(new)
    return between(reader, before, new)


def between(reader: Reader, before: Parameters, after: Parameters) -> Origins:
    """The origins of a model that holds `after`, and would hold `before` if it were untrained."""
    found: Origins = {
        place.path: (old, _checksums(place, value), slot.inertia == 1)
        for slot, old, value, places in zip(
            before.slots, before.values, after.values, reader.places, strict=True
        )
        if value is not None and value is not old
        for place in places
    }
    for path, module, old in zip(reader.module_paths, reader.parameters.modules, before.modules, strict=True):
        if old is not module:
            found[path] = old, (modules.checksum(module),), False
    return found
