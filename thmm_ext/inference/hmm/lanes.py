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


def expect_varying(
    rows: Float64Array,
    offsets: IndexArray,
    starts: Float64Array,
    coefficients: Float64Array,
    references: IndexArray,
    products: Float64Array,
) -> tuple[Float64Array, Float64Array, Float64Array, Float64Array]:
    """As `expect` for rows that are logits of z = (1, inputs), with their gradient and curvature for the moves.

    `starts` is (sequences, chains, n). A chain's row of `coefficients` holds (n, n, len(z)) log odds against the
    moves `references`, as does its gradient; its curvature holds (n, n, n, products) for j < k in [i, j, k].
    `products` has the upper triangle of z z' for each frame.
    """
    return kernel("lanes").expect_varying(rows, offsets, starts, coefficients, references, products)
