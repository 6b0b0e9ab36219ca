"""How often a default fit ends at the best maximum that anything finds, and how long it takes beside the peers.

    python benchmarks/optimum.py SERIES [--seeds 10] [--only PATTERN]

SERIES is a folder of the CSV files that docs/fitting.md lists. The other series come with statsmodels.
"""

import argparse
import logging
import re
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

WITHIN = 0.1  # nats


class Case(NamedTuple):
    """Each fit takes a seed. A score is a log-likelihood, or -inf for a fit that is not sound."""

    kind: str
    ours: Callable  # seed -> a model fitted with default settings
    peer: Callable  # seed -> what the peer's search finds
    score: Callable  # our model -> its score
    peer_score: Callable  # the peer's result -> the score of the same model
    thorough: Callable  # () -> the score of a far longer search of ours


def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def measure(case, seeds, peer_seeds):
    """How many of our fits and of the peer's reach the best, and the median seconds of each."""
    case.ours(seeds)  # a warm-up
    ours, peers = (
        [timed(fit, seed) for seed in range(n)] for fit, n in ((case.ours, seeds), (case.peer, peer_seeds))
    )
    scores = np.array([case.score(model) for model, _ in ours])
    peer_scores = np.array([case.peer_score(result) for result, _ in peers])
    best = max(*scores, *peer_scores, case.thorough())
    seconds = [np.median([took for _, took in runs]) for runs in (ours, peers)]
    return best, (scores > best - WITHIN).sum(), (peer_scores > best - WITHIN).sum(), *seconds


def main():
    import optimum_hmm_cases
    import optimum_ldm_cases

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("series", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--peer-seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern that a problem's name or kind must match")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    cases = optimum_hmm_cases.cases(options.series) | optimum_ldm_cases.cases(options.series)
    rows = {}
    print(
        "| problem | best | ours reach it | the peer's search | ms | the peer's ms | ratio |\n|---|"
        + "---|" * 6
    )
    for name, case in cases.items():
        if re.search(options.only, f"{name} {case.kind}"):
            best, hits, peer_hits, ours, peer = measure(case, options.seeds, options.peer_seeds)
            rows.setdefault(case.kind, []).append(
                (hits / options.seeds, peer_hits / options.peer_seeds, ours, peer)
            )
            reached = f"{hits}/{options.seeds} | {peer_hits}/{options.peer_seeds}"
            print(
                f"| {name} | {best:.2f} | {reached} | {1e3 * ours:.0f} | {1e3 * peer:.0f} | {peer / ours:.1f} |",
                flush=True,
            )

    print(
        "\n| kind | problems | ours reach the best | the peer's search | median ms | times faster | at worst |"
    )
    print("|---|" + "---|" * 6)
    for kind, own in (rows | {"all": [row for some in rows.values() for row in some]}).items():
        hits, peer_hits, ours, peer = np.transpose(own)
        speed = f"{1e3 * np.median(ours):.0f} | {np.exp(np.log(peer / ours).mean()):.1f} | {(peer / ours).min():.1f}"
        print(f"| {kind} | {len(own)} | {hits.mean():.1%} | {peer_hits.mean():.1%} | {speed} |")


if __name__ == "__main__":
    main()
