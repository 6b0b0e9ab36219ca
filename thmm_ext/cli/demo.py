"""`thmm demo`."""

from argparse import Namespace
from typing import Any

import thmm_ext as te
from thmm_ext.cli.console import say
from thmm_ext.cli.report import print_rates, rates
from thmm_ext.datasets import japanese_vowels


def run(options: Namespace) -> None:
    X, y, X_test, y_test = japanese_vowels()
    say(
        f"Japanese Vowels: 9 speakers, {len(X)} utterances to train on and {len(X_test)} to identify.\n",
    )
    common: dict[str, Any] = {"max_iter": 20, "random_state": 0}
    models = {
        "GMM, 8 components": te.TemporalGMM.gaussian(8, temporal=False, **common),
        "temporal GMM, 8 components": te.TemporalGMM.gaussian(8, **common),
        "temporal HMM, 4 states x 2": te.TemporalHMM.gaussian(4, 2, "left-right", **common),
        "linear dynamic model, 4 states": te.LinearDynamicModel(4, **common),
    }
    guesses = {
        name: te.SequenceClassifier(model, calibration=None).fit(X, y).predict(X_test).tolist()
        for name, model in models.items()
    }
    plain = next(iter(guesses.values()))
    results = {
        name: rates(y_test.tolist(), own, None if own is plain else plain) for name, own in guesses.items()
    }
    print_rates(results, "GMM")
    say("\np is McNemar's: above 0.05, a difference may be chance.")
    say("For recordings of your own, in one folder a speaker: thmm train DIR -o MODEL")
