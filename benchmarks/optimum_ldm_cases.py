"""The linear dynamic models of optimum.py, beside statsmodels' best of ten converged runs.

statsmodels has no search for these models, so its first run is from its own start and the others from random changes
to that. Its result is scored by putting its matrices in our model, so both answer to one likelihood.
"""

from contextlib import suppress

import numpy as np
import pandas as pd
from optimum import Case
from optimum_hmm_cases import RUNS, as_sequence, growth, statsmodels_data
from statsmodels.tsa.api import SARIMAX, DynamicFactor, UnobservedComponents

import thmm_ext as te

THOROUGH = 60  # starts of ours in the long search


def beside_statsmodels(x, peer_model, n_states, **options):
    def peer(seed):
        rng, runs = np.random.default_rng(seed), []
        usual = peer_model.untransform_params(peer_model.start_params)
        for run in range(RUNS):
            start = usual * np.exp(rng.standard_normal(len(usual)) * (run > 0))
            with suppress(np.linalg.LinAlgError):
                runs.append(
                    peer_model.fit(start, transformed=False, maxiter=500, disp=False, return_params=True)
                )
        return max(runs, key=lambda found: np.nan_to_num(peer_model.loglike(found), nan=-np.inf))

    def peer_score(found):
        peer_model.update(found)
        names = (
            "transition",
            "design",
            "selection",
            "state_cov",
            "obs_cov",
            "state_intercept",
            "obs_intercept",
        )
        F, H, G, Q, R, b, d = (getattr(peer_model.ssm, name)[..., 0].real for name in names)
        R = R + np.diag(1e-12 * np.nanvar(x, axis=0))  # the peer's may be 0
        try:
            return te.LinearDynamicModel(
                len(F), F, H, G @ Q @ G.T, R, b, d, initial=options["initial"]
            ).score([x])
        except ValueError:  # it ended on a unit root
            return -np.inf

    def ours(seed, **more):
        return te.LinearDynamicModel(n_states, random_state=seed, **options, **more).fit([x])

    return Case(
        "LDM",
        ours,
        peer,
        lambda model: model.score([x]),
        peer_score,
        lambda: ours(99, n_init=THOROUGH).score([x]),
    )


def trend(n_states, values):
    """A local level or, with two states, a local linear trend."""
    x, kind = as_sequence(values), ["local level", "local linear trend"][n_states - 1]
    known = {
        "transition_matrices": np.triu(np.ones((n_states, n_states))),
        "observation_matrices": np.eye(1, n_states),
        "transition_offsets": np.zeros(n_states),
        "observation_offsets": 0,
    }
    peer = UnobservedComponents(x, kind, use_exact_diffuse=True)
    return beside_statsmodels(
        x, peer, n_states, **known, fixed=list(known), covariance_type="diag", initial="diffuse"
    )


def free(n_states, values):
    """With everything free, n states are an ARMA(n, n - 1) in noise."""
    x = as_sequence(values)
    peer = SARIMAX(x, np.ones(len(x)), order=(n_states, 0, n_states - 1), measurement_error=True)
    return beside_statsmodels(x, peer, n_states, initial="stationary")


def factors(n_states, values):
    """The peer has no means, so they are taken out."""
    x = as_sequence(values)
    x = x - np.nanmean(x, axis=0)
    known = {"transition_offsets": np.zeros(n_states), "observation_offsets": np.zeros(x.shape[1])}
    peer = DynamicFactor(x, k_factors=n_states, factor_order=1)
    return beside_statsmodels(
        x, peer, n_states, **known, fixed=list(known), covariance_type="diag", initial="stationary"
    )


def cases(folder):
    macro, spots = statsmodels_data("macrodata"), statsmodels_data("sunspots").SUNACTIVITY
    monthly = statsmodels_data("co2").co2.resample("MS").mean()
    growths = np.column_stack(
        [growth(macro[name]) for name in ("realgdp", "realcons", "realinv", "realdpi", "cpi")]
    )
    return {
        "Nile, local level": trend(1, statsmodels_data("nile").volume),
        "log GDP, local linear trend": trend(2, 100 * np.log(macro.realgdp)),
        "CO2 with gaps, local linear trend": trend(2, monthly),
        "inflation, AR(1) in noise": free(1, macro.infl[1:]),
        "sunspots, 2 free states": free(2, spots),
        "earthquakes, 2 free states": free(2, pd.read_csv(folder / "earthquakes.csv")["count"]),
        "interest, unemployment and inflation, 1 factor": factors(
            1, macro[["tbilrate", "unemp", "infl"]][1:]
        ),
        "five growth rates, 2 factors": factors(2, growths),
    }
