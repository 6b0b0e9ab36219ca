"""Log densities of many emissions at once, one to a lane, and their sufficient statistics."""

include "vector.pxi"
include "elementary.pxi"
include "diagonal.pxi"
include "affine.pxi"
include "mixtures.pxi"
include "tables.pxi"
