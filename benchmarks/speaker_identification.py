"""Tran's speaker identification experiment, as a Markdown table."""

import argparse
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from thmm_ext import SequenceClassifier, TemporalGMM
from thmm_ext.metrics import error_rate, mcnemar
from thmm_ext.speech import FrontEnd, choose_sample_rate, class_corpus


def systems(X, y, size, iterations):
    """Each system's name and its fitted classifier, the plain GMM first."""

    def fitted(shared=False, **options):
        model = TemporalGMM.gaussian(size, min_variance=0.01, max_iter=iterations, random_state=0, **options)
        return SequenceClassifier(model, priors="uniform", calibration=None, shared_codebook=shared).fit(X, y)

    yield "GMM", fitted(temporal=False)
    yield "temporal GMM", fitted()
    yield "eq. 9", (printed := fitted(estimator="posterior-product"))
    for model in printed.models_:  # eq. 15 scores the same parameters in another way
        model.scoring = "chain"
    yield "eq. 15, a codebook a speaker", printed
    yield "eq. 15, one shared codebook", fitted(True, estimator="posterior-product", scoring="chain")


def accuracy(X, y, X_test, y_test, sizes, iterations):
    print(
        "| components | system | error % | 95% interval | wrong only here / only in the GMM | McNemar's p |"
    )
    print("|---|---|---|---|---|---|")
    for size in sizes:
        plain = None
        for name, classifier in systems(X, y, size, iterations):
            guesses = classifier.predict(X_test)
            found, against = error_rate(y_test, guesses), " |"
            if plain is None:
                plain = guesses
            else:
                against = "{} / {} | {:.2g}".format(*mcnemar(y_test, guesses, plain))
            interval = f"{100 * found.low:.1f} to {100 * found.high:.1f}"
            print(f"| {size} | {name} | {100 * found.rate:.2f} | {interval} | {against} |", flush=True)


def timing(X, y, X_test, y_test, sizes, iterations):
    """Both run every iteration, and score all test frames in one call a class."""
    classes, frames = sorted(set(y)), np.vstack(X_test)
    starts = np.cumsum([0, *map(len, X_test[:-1])])

    def ours(size):
        model = TemporalGMM.gaussian(size, max_iter=iterations, tol=None, random_state=0)
        classifier = SequenceClassifier(model, priors="uniform", calibration=None).fit(X, y)
        return lambda: classifier.predict(X_test)

    def theirs(size):
        options = {"covariance_type": "diag", "reg_covar": 0.01, "tol": 0, "max_iter": iterations}
        own = ([x for x, label in zip(X, y, strict=True) if label == name] for name in classes)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            models = [GaussianMixture(size, random_state=0, **options).fit(np.vstack(part)) for part in own]
        return lambda: np.take(
            classes, np.argmax([np.add.reduceat(model.score_samples(frames), starts) for model in models], 0)
        )

    print("| components | system | training, s | scoring, s | error % |\n|---|---|---|---|---|")
    for size in sizes:
        for name, train in (("temporal GMM", ours), ("scikit-learn's GMM", theirs)):
            began = time.perf_counter()
            predict, trained = train(size), time.perf_counter()
            guesses, scored = predict(), time.perf_counter()
            error = 100 * error_rate(y_test, guesses).rate
            print(
                f"| {size} | {name} | {trained - began:.1f} | {scored - trained:.1f} | {error:.2f} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with train and test splits, such as YOHO")
    parser.add_argument("--components", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--time", action="store_true", help="time ours beside scikit-learn's GaussianMixture")
    options = parser.parse_args()
    (paths, y), (test_paths, y_test) = (class_corpus(options.corpus, split) for split in ("train", "test"))
    front_end = replace(FrontEnd.speaker(choose_sample_rate(paths, y)), silence="keep")  # as in the paper
    data = front_end.many(paths), y, front_end.many(test_paths), y_test
    (timing if options.time else accuracy)(*data, options.components, options.iterations)


if __name__ == "__main__":
    main()
