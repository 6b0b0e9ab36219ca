"""One gradient of our likelihoods beside Pyro's `DiscreteHMM` and `GaussianHMM`, as a Markdown table.

Both sides are functions of the same float64 tensors, as they are under NUTS, and their gradients must agree.
"""

import argparse
import time
import timeit

import numpy as np
import pyro.distributions as dist
import torch
from pomegranate.distributions import Normal

import thmm_ext as te

SIZES = [(100, 2), (1_000, 3), (10_000, 5), (10_000, 10)]  # frames and states


def tensors(**arrays):
    return {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}


def hmm_case(frames, n):
    edges, means = 0.8 * np.eye(n) + 0.2 / n, 2.0 * np.arange(n)
    starts = np.full(n, 1 / n)
    model = te.TemporalHMM([Normal(mean[None], np.ones(1), "diag") for mean in means], edges, starts)
    y, likelihood = (y := model.sample(1, frames, random_state=0)[0, :, 0]), model.likelihood(y)

    def ours(edges, means, covs):
        # Pyro's first state comes one move before the first frame.
        return likelihood(starts=edges.mean(dim=0), edges=edges, means=means, covs=covs)

    def theirs(edges, means, covs):
        emissions = dist.Normal(means, covs.sqrt())
        return dist.DiscreteHMM(torch.tensor(starts).log(), edges.log(), emissions).log_prob(y)

    return ours, theirs, tensors(edges=edges, means=means, covs=np.ones(n))


def ldm_case(frames, n):
    F, H, Q, R = np.diag(np.linspace(0.5, 0.9, n)), np.ones((1, n)), np.eye(n), np.eye(1)
    model = te.LinearDynamicModel(n, F, H, Q, R, np.zeros(n), np.zeros(1), np.zeros(n), np.eye(n))
    y, likelihood = (y := model.sample(1, frames, random_state=0)[0]), model.likelihood([y])

    def ours(F, H, Q, R):
        return likelihood(
            transition_matrices=F,
            observation_matrices=H,
            transition_covariance=Q,
            observation_covariance=R,
            initial_state_covariance=torch.addmm(Q, F, F.T),
        )

    def theirs(F, H, Q, R):
        first, shocks, noise = (dist.MultivariateNormal(torch.zeros(len(S)), S) for S in (torch.eye(n), Q, R))
        return dist.GaussianHMM(first, F.T, shocks, H.T, noise, duration=frames).log_prob(y)

    return ours, theirs, tensors(F=F, H=H, Q=Q, R=R)


def gradient(function, arguments):
    return dict(
        zip(arguments, torch.autograd.grad(function(**arguments), [*arguments.values()]), strict=True)
    )


def seconds(function, arguments, clock):
    timer = timeit.Timer(lambda: gradient(function, arguments), timer=clock)
    number = timer.autorange()[0]
    return min(timer.repeat(5, number)) / number


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that has other work")
    clock = time.process_time if parser.parse_args().cpu_time else time.perf_counter
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    dist.enable_validation(False)
    print("| Pyro's class | frames | states | ours, ms | Pyro, ms | ratio |\n|---|---|---|---|---|---|")
    for name, case in (("DiscreteHMM", hmm_case), ("GaussianHMM", ldm_case)):
        for frames, n in SIZES:
            *functions, arguments = case(frames, n)
            found, expected = (gradient(function, arguments) for function in functions)
            if "edges" in arguments:  # Pyro normalises the rows, so only changes within a row compare
                for each in (found, expected):
                    each["edges"] = each["edges"] - each["edges"][:, :1]
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
            ours, theirs = (1e3 * seconds(function, arguments, clock) for function in functions)
            print(
                f"| `{name}` | {frames:,} | {n} | {ours:.2f} | {theirs:.1f} | {theirs / ours:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
