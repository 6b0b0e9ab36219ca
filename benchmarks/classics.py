"""Run the analyses of docs/classics.md, and print their figures beside the references. Exit with 1 on a miss.

    python benchmarks/classics.py SERIES

SERIES is a folder of the CSV files that the page lists. A section's code leaves its log-likelihood in `score`, and
its summary in `table`.
"""

import argparse
import contextlib
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pykalman
import statsmodels.api as sm

PAGE = Path(__file__).resolve().parents[1] / "docs/classics.md"


class Figure(NamedTuple):
    name: str
    ours: float
    reference: float
    source: str
    met: bool


def likelihood(results, reference, source):
    ours = results["score"]
    return [Figure("log-likelihood", ours, reference, source, ours >= reference - 0.01)]


def errors(results, references, source):
    """`references` has a standard error for each of some rows of the summary."""
    ours = results["table"].std_error
    return [
        Figure(f"standard error of {row}", ours[row], value, source, abs(ours[row] / value - 1) <= 0.02)
        for row, value in references.items()
    ]


def fixed(score, rows=(), std_errors=(), source="published"):
    references = dict(zip(rows, std_errors, strict=True))
    return lambda results: likelihood(results, score, source) + errors(results, references, source)


def switching(*terms):
    """The summary's rows for terms that differ between two states, in statsmodels' order."""
    return [f"distributions[{state}].{term}" for term in terms for state in range(2)]


EDGES = ["edges[0, 0]", "edges[1, 0]"]
FOUR_LAGS = [f"distributions[0].lags[0, {lag}]" for lag in range(4)]


def filardo(results):
    growth, leading = results["growth"].to_numpy(), sm.add_constant(results["leading"].to_numpy()[1:])
    peer = sm.tsa.MarkovAutoregression(growth, 2, order=4, switching_ar=False, exog_tvtp=leading)
    logits, lags = [4.35941747, -1.6493936, 1.7702123, 0.9945672], [0.189474, 0.079344, 0.110944, 0.122251]
    published = np.r_[logits, 0.517298, -0.865888, np.exp(2 * -0.362469), lags]
    # Its first state is the expansion, and ours the recession.
    rows = ["transition_intercepts[1, 0]", "transition_intercepts[0, 1]"]
    rows += ["transition_slopes[1, 0, 0]", "transition_slopes[0, 1, 0]"]
    rows += [*reversed(switching("intercept[0]")), "distributions[0].covs[0]", *FOUR_LAGS]
    references = dict(zip(rows, peer.smooth(published, cov_type="approx").bse, strict=True))
    return likelihood(results, -586.5718, "published") + errors(results, references, "statsmodels")


def drifting_beta(results):
    returns = results["capm"].rfood.to_numpy()
    peer = pykalman.KalmanFilter(
        observation_matrices=sm.add_constant(results["capm"].rmrf.to_numpy())[:, None],
        transition_covariance=0.001 * np.eye(2),
        observation_covariance=8,
        initial_state_mean=[0, 1],
    )
    pairs = {
        "log-likelihood": (results["score"], peer.loglikelihood(returns)),
        "last alpha": (results["path"].iloc[-1, 0], (last := peer.filter(returns)[0][-1])[0]),
        "last beta": (results["path"].iloc[-1, 1], last[1]),
    }
    return [Figure(name, *pair, "pykalman", np.isclose(*pair)) for name, pair in pairs.items()]


def carbon_dioxide(results):
    peer = sm.tsa.UnobservedComponents(results["co2"], "lltrend", seasonal=12, use_exact_diffuse=True)
    fitted = peer.fit(method="bfgs", cov_type="approx", disp=False)
    rows = [f"{part}_variance" for part in ("irregular", "level", "slope", "seasonal")]
    references = dict(zip(rows, fitted.bse, strict=True))
    return likelihood(results, fitted.llf, "statsmodels") + errors(results, references, "statsmodels")


# By the page's headings.
CHECKS = {
    "Hamilton": fixed(
        -181.26339,
        EDGES + switching("intercept[0]") + FOUR_LAGS,
        [0.0965189, 0.0377362, 0.2645396, 0.0745187, 0.1199942, 0.137663, 0.1069103, 0.1105311],
    ),
    "Filardo": filardo,
    "Absolute returns": fixed(
        -745.7977,
        EDGES + switching("intercept[0]", "lags[0, 0]"),
        [0.0634387, 0.0662574, 0.0782852, 0.2784204, 0.0301862, 0.0857841],
    ),
    "Federal funds: a switching mean": fixed(
        -508.63592, EDGES + switching("means[0]"), [0.0104002, 0.0268434, 0.1767083, 0.2999889]
    ),
    "Federal funds: with a lag": fixed(
        -264.71069,
        EDGES + switching("intercept[0]", "lags[0, 0]"),
        [0.1202616, 0.0495924, 0.2886657, 0.1183838, 0.0337234, 0.0185031],
    ),
    "Federal funds: a Taylor rule": fixed(
        -229.25614,
        EDGES + switching("intercept[0]", "lags[0, 0]", "coefficients[0, 0]", "coefficients[0, 1]"),
        [0.0929915, 0.0641179, 0.1373889, 0.1279231, 0.0333236, 0.0270852, 0.0294113, 0.0240138, 0.0408057,
         0.0297351],
    ),
    "Speed": fixed(-296.11),
    "Speed: with a pay-off": fixed(-248.972219),
    "Elk": fixed(-1892.9744, source="direct maximisation"),
    "Elk: with the distance to water": fixed(-1884.7466, source="direct maximisation"),
    "A drifting beta": drifting_beta,
    "Carbon dioxide": carbon_dioxide,
}  # fmt: skip


def analyses():
    """Each section's heading, and the variables that its code leaves when run after the page's imports."""
    sections = re.split(r"(?m)^## ", PAGE.read_text("utf-8"))
    imports, *blocks = ("".join(re.findall(r"(?ms)^```py(?:thon)?\n(.*?)^```", text)) for text in sections)
    for section, code in zip(sections[1:], blocks, strict=True):
        if code:
            exec(imports + code, results := {})
            yield section.partition("\n")[0], results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("series", type=Path, metavar="SERIES", help="a folder of the CSV files")
    folder, met = parser.parse_args().series, []
    print("| analysis | figure | thmm_ext | reference | source | |\n" + "|---" * 6 + "|")
    with contextlib.chdir(folder):
        for heading, results in analyses():
            for figure in CHECKS[heading](results):
                cells = heading, figure.name, f"{figure.ours:.7g}", f"{figure.reference:.7g}", figure.source
                print("|", " | ".join(cells), "| ok |" if figure.met else "| **miss** |", flush=True)
                met.append(figure.met)
    print(f"\n{sum(met)} of {len(met)} figures are met.")
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
