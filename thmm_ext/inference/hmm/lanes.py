"""The E-step of many small chains at once."""

from thmm_ext.inference.batch import Float64Array, IndexArray
from thmm_ext.inference.dispatch import kernel

LANES = 8  # the most float64 numbers in a vector


def expect(
    rows: Float64Array, offsets: IndexArray, starts: Float64Array, edges: Float64Array
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Each chain's log-likelihood, and its expected counts of `starts` (chains, n) and `edges` (chains, n, n).

    Column state * chains + chain of `rows` holds log densities, which become the posteriors. The number of chains
    is a multiple of LANES.
    """
    return kernel("lanes").expect(rows, offsets, starts, edges)
