"""The example of docs/uncertainty.md: NUTS on an HMM and on an LDM, beside the observed information.

With this many frames and vague priors, a posterior's mean and deviation are near the estimate and its error.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pomegranate.distributions import Normal
from pyro.infer import MCMC, NUTS

import thmm_ext as te


def posterior(model):
    sampler = MCMC(NUTS(model), num_samples=1000, warmup_steps=300, disable_progbar=True)
    sampler.run()
    return sampler.get_samples()


def hmm_example():
    states = [Normal([0.0], [1.0], "diag"), Normal([3.0], [2.0], "diag")]
    y = te.TemporalHMM(states, [[0.95, 0.05], [0.1, 0.9]]).sample(1, 2000, random_state=0)
    hmm = te.TemporalHMM(states, starts="stationary").fit(y)
    likelihood = hmm.likelihood(y)

    def model():
        edges = pyro.sample("edges", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
        low, gap = pyro.sample("low", dist.Normal(0, 10)), pyro.sample("gap", dist.HalfNormal(10))
        covs = pyro.sample("covs", dist.LogNormal(torch.zeros(2), 2).to_event(1))
        pyro.factor("y", likelihood(edges=edges, means=torch.stack([low, low + gap]), covs=covs))

    draws = posterior(model)
    named = {f"edges[{i}, {1 - i}]": draws["edges"][:, i, 1 - i] for i in range(2)}
    for k in range(2):
        named[f"distributions[{k}].means[0]"] = draws["low"] + k * draws["gap"]
        named[f"distributions[{k}].covs[0]"] = draws["covs"][:, k]
    return hmm.summary(y), named


def ldm_example():
    fixed = {"observation_matrices": 1.0, "transition_offsets": 0.0, "observation_offsets": 0.0}
    ldm = te.LinearDynamicModel(1, 0.9, **fixed, fixed=list(fixed), initial="stationary")
    ldm.transition_covariance, ldm.observation_covariance = 1.0, 2.0
    y = ldm.sample(1, 2000, random_state=0)
    likelihood = ldm.fit(y).likelihood(y)

    def model():
        F = pyro.sample("transition_matrices", dist.Uniform(-1, 1))
        Q = pyro.sample("transition_covariance", dist.LogNormal(0, 2))
        R = pyro.sample("observation_covariance", dist.LogNormal(0, 2))
        pyro.factor("y", likelihood(transition_matrices=F, transition_covariance=Q, observation_covariance=R))

    return ldm.summary(y), {f"{name}[0, 0]": draws for name, draws in posterior(model).items()}


def main():
    pyro.set_rng_seed(0)
    torch.set_default_dtype(torch.float64)
    for example in (hmm_example, ldm_example):
        table, named = example()
        draws = pd.DataFrame({name: np.asarray(own) for name, own in named.items()})
        table = table.loc[draws.columns, ["estimate", "std_error"]]
        print(table.assign(posterior_mean=draws.mean(), posterior_deviation=draws.std()).round(4).to_string())


if __name__ == "__main__":
    main()
