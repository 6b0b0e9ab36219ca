"""How long a chain stays in each state, and what share of the frames each has in the long run."""

import numpy as np

from thmm_ext.inference.batch import Float64Array
from thmm_ext.inference.hmm.chain import Chain
from thmm_ext.inference.hsmm.chain import SemiMarkovChain
from thmm_ext.models.markov.stationary import require_unique, stationary
from thmm_ext.parameters.probabilities import TOLERANCE


def expected_durations(chain: Chain | Float64Array) -> Float64Array:
    """(states,) for a chain with one substate a state, or (..., states) for log transition matrices."""
    with np.errstate(divide="ignore", invalid="ignore"):
        if not isinstance(chain, SemiMarkovChain):
            return 1 / np.abs(np.expm1(np.minimum(_edges(chain).diagonal(0, -2, -1), 0)))
        reached = np.pad(chain.hazards[:, :-1, 1].cumsum(axis=1), ((0, 0), (1, 0)))
        reached[:, -1] -= chain.hazards[:, -1, 0]  # the last age repeats until the stay ends
        return np.exp(reached).sum(axis=1)


def shares(chain: Chain | Float64Array) -> Float64Array:
    """(states,): the stationary distribution of such a chain, which has no ends."""
    if isinstance(chain, SemiMarkovChain):  # it has the shares of a chain whose stays last as long on average
        moves = chain.switch - np.log(expected_durations(chain))[:, None]
    else:
        moves = _edges(chain)
    require_unique(moves if moves.ndim == 2 else moves[0], "this chain", asked_by="stationary_distribution")
    return stationary(moves)


def _edges(chain: Chain | Float64Array) -> Float64Array:
    if not isinstance(chain, Chain):
        return chain
    sums = np.exp(chain.within[0]).sum(axis=1)
    if (wrong := np.minimum(np.abs(sums - 1), np.abs(sums + np.exp(chain.ends[0]) - 1)) > TOLERANCE).any():
        raise ValueError(
            f"row {wrong.argmax()} of edges sums to {sums[wrong.argmax()]:.6g}, so it holds weights and not "
            "probabilities. Normalise the rows first."
        )
    return chain.within[0]
