"""How often the 95% intervals of `summary` hold the truth, in fits to simulated series, as a Markdown table.

Each fit starts from the true parameters, so that the states keep their order.
"""

import argparse
import copy

import numpy as np
import pandas as pd
from pomegranate.distributions import Normal, Poisson

import thmm_ext as te

CONVERGED = {"tol": 1e-7, "max_iter": 2000}
CHAIN = {"edges": np.array([[0.95, 0.05], [0.1, 0.9]]), "starts": "stationary"}


def gaussian_states():
    return te.TemporalHMM([Normal([0.0], [1.0], "diag"), Normal([2.5], [2.0], "diag")], **CHAIN, **CONVERGED)


def poisson_states():
    return te.TemporalHMM([Poisson([15.0]), Poisson([26.0])], **CHAIN, **CONVERGED)


def full_covariances():
    states = [Normal([0.0, 0.0], [[1.0, 0.5], [0.5, 1.0]]), Normal([2.0, 0.0], [[1.0, -0.25], [-0.25, 2.0]])]
    return te.TemporalHMM(states, **CHAIN, **CONVERGED)


def local_level():
    fixed = ["transition_matrices", "observation_matrices", "transition_offsets", "observation_offsets"]
    return te.LinearDynamicModel(
        1, 1.0, 1.0, 0.25, 1.0, 0.0, 0.0, fixed=fixed, initial="diffuse", **CONVERGED
    )


def simulated(model, frames, seed):
    if isinstance(model, te.TemporalHMM):
        return model.sample(1, frames, random_state=seed)
    shocks, noise = np.random.default_rng(seed).normal(size=(2, frames))  # a diffuse level cannot be drawn
    return 0.5 * shocks.cumsum() + noise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=1000)
    parser.add_argument("--frames", type=int, default=500)
    options = parser.parse_args()
    print("| model | entries | covered, % | least | most | with no interval, % |\n|---|---|---|---|---|---|")
    for build in (gaussian_states, poisson_states, full_covariances, local_level):
        model, covered, missing = build(), [], []
        truth = model.summary(simulated(model, options.frames, 0)).query("note != 'frozen'")["estimate"]
        for seed in range(options.fits):
            X = simulated(model, options.frames, seed)
            table = copy.deepcopy(model).fit(X).summary(X).loc[truth.index]
            covered.append(truth.between(table["lower"], table["upper"]))  # no interval counts as a miss
            missing.append(table["note"] != "")
        rates = 100 * pd.DataFrame(covered).mean()
        figures = " | ".join(
            f"{x:.1f}" for x in (rates.mean(), rates.min(), rates.max(), 100 * np.mean(missing))
        )
        print(f"| {build.__name__.replace('_', ' ')} | {len(truth)} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
