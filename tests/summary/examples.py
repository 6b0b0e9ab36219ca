import numpy as np
from pomegranate.distributions import Normal

import thmm_ext as te

EXACT = {"tol": 1e-11, "max_iter": 2000, "n_init": 1, "random_state": 0}


def normals(*means):
    return [Normal(np.array([mean], float), np.ones(1), covariance_type="diag") for mean in means]


def two_regimes(gap):
    """(1, 300, 1)"""
    return te.TemporalHMM(normals(0, gap), [[0.9, 0.1], [0.2, 0.8]]).sample(1, 300, random_state=0).numpy()


def local_level():
    given = {"transition_matrices": [[1.0]], "observation_matrices": [[1.0]]}
    given |= {"transition_offsets": [0.0], "observation_offsets": [0.0]}
    return te.LinearDynamicModel(1, **given, fixed=list(given), initial="diffuse", **EXACT)
