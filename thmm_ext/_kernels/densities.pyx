"""Log densities of many emissions at once, one to a lane, and their sufficient statistics."""

include "simd/vector.pxi"
include "simd/denormals.pxi"
include "simd/elementary.pxi"
include "densities/diagonal.pxi"
include "densities/affine.pxi"
include "densities/mixtures.pxi"
include "densities/tables.pxi"
