"""How many free parameters a model has."""

import numpy as np

from thmm_ext.emissions.own_parameters import count_own
from thmm_ext.parameters import origins
from thmm_ext.parameters.coordinates import Coordinates
from thmm_ext.parameters.domains import Simplex
from thmm_ext.parameters.reader import Reader

TINY = 1e-300


def count_free(reader: Reader, known: origins.Origins) -> int:
    """A probability of 0 that was given is structure. One that training found is a parameter like any other."""
    record, revived = reader.parameters, {}
    given = record.replace(origins.untrained_values(known, reader), root=record.root).completed()
    completing = {slot.rest: slot.domain for slot in record.slots}
    for i, (slot, value, before) in enumerate(zip(record.slots, record.values, given.values, strict=True)):
        if isinstance(domain := slot.domain or completing.get(i), Simplex) and value is not None:
            zero, tiny = (-np.inf, np.log(TINY)) if domain.logs else (0.0, TINY)
            revived[i] = np.where((value == zero) & (before is None or before > zero), tiny, value)
    return Coordinates(record.replace(revived)).size + count_own(record, known)
