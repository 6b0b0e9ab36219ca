"""Rebuild the tables of error rates of the baselines, the papers' methods and our additions to them."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from accuracy_corpora import Corpus, classes, phones
from phone_corpora import paper_models
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits

import thmm_ext as te
from thmm_ext.inference.threads import parallel_map
from thmm_ext.metrics import error_rate, fold_pairs, mcnemar
from thmm_ext.speech import FrontEnd

Rows = Iterator[tuple[str, Any]]  # a system's name, and its labels for the reported items


def left_right(emission: Any, n_states: int) -> Any:
    return te.TemporalHMM(
        [emission() for _ in range(n_states)], topology="left-right", max_iter=6, random_state=0
    )


def papers_frames(corpus: Corpus, front_end: FrontEnd) -> list[Any]:
    """Of training and of test. The papers treat silence as any other frames."""
    return [part(replace(front_end, silence="keep")) for part in (corpus.train, corpus.test)]


def speaker_rows(corpus: Corpus) -> Rows:
    y, names = np.array(corpus.labels), np.unique(np.array(corpus.labels))

    def stock(X: list[Any], test: list[Any]) -> Any:
        frames, starts = np.concatenate(test), np.cumsum([0, *map(len, test)])[:-1]

        def scores(name: str) -> Any:
            own = np.concatenate([x for x, label in zip(X, y, strict=True) if label == name])
            model = GaussianMixture(64, covariance_type="diag", reg_covar=0.01, random_state=0).fit(own)
            return np.add.reduceat(model.score_samples(frames), starts)

        with threadpool_limits(1):
            return names[np.argmax(parallel_map(scores, names), axis=0)]

    X, test = papers_frames(corpus, FrontEnd.speaker(corpus.sample_rate))
    yield "baseline: scikit-learn GMM, 64 components", stock(X, test)
    model = te.TemporalGMM.gaussian(64, max_iter=15, random_state=0)
    yield "paper: temporal GMM", te.SequenceClassifier(model, calibration=None).fit(X, y).predict(test)
    adapted = te.SequenceClassifier(model, adapt=True, calibration=None).fit(X, y)
    yield "temporal GMM, adapted from a background", adapted.predict(test)


def word_rows(corpus: Corpus) -> Rows:
    X, test = papers_frames(corpus, FrontEnd.speaker(corpus.sample_rate))

    def fitted(model: Any) -> Any:
        return te.SequenceClassifier(model, calibration=None, random_state=0).fit(X, corpus.labels)

    plain, temporal = (
        te.TemporalHMM.gaussian(5, 4, "left-right", flag, max_iter=15) for flag in (False, True)
    )
    baseline, ldm = fitted(plain), fitted(te.LinearDynamicModel(12, max_iter=15))
    yield "baseline: GMM-HMM, 5 states x 4", baseline.predict(test)
    yield "paper: temporal HMM", fitted(temporal).predict(test)
    yield "paper: LDM", ldm.predict(test)
    both = baseline.log_likelihoods(test) + ldm.log_likelihoods(test)
    yield "paper: GMM-HMM x LDM", baseline.classes_[both.argmax(axis=1)]
    yield "GMM-HMM with MMI", baseline.fit_mmi(X, corpus.labels).predict(test)
    yield "HMM with neural emissions", fitted(left_right(te.NeuralNormal, 5)).predict(test)


def phone_rows(corpus: Corpus) -> Rows:
    train, test = papers_frames(corpus, FrontEnd.phone(corpus.sample_rate))
    paper = paper_models(20)
    models = {
        "baseline: GMM-HMM, 3 states x 20": paper["gmm-hmm"],
        "paper: LDM": paper["ldm"],
        "paper: temporal HMM": te.TemporalHMM.gaussian(3, 20, "left-right", max_iter=15),
        "GMM-HMM in the context of its neighbours": te.InContext(paper["gmm-hmm"]),
        "autoregressive HMM": left_right(te.AutoregressiveNormal, 3),
        "HMM with neural emissions": left_right(te.NeuralNormal, 3),
    }
    together = te.SegmentClassifier(models, weights="equal", recognition=False).fit(train)
    scores = together.acoustic_scores(test)
    baseline, ldm, *others = [(name, chain(*together.predict(scores, name))) for name in models]
    yield from [baseline, ldm]
    together.combination_ = replace(together.combination_, weights=np.eye(len(models))[:2].mean(axis=0))
    yield from [("paper: GMM-HMM x LDM", chain(*together.predict(scores))), *others]


def run(kind: str, root: Path, args: argparse.Namespace) -> None:
    if kind == "phones":
        corpus = phones(root, args.dev, args.limit)
    else:
        corpus = classes(
            root, args.dev, args.limit, args.hold if kind == "words" else None, kind == "speakers"
        )
    print(f"\n### {root.name}, {'dev' if args.dev else 'test'}\n")
    table({"speakers": speaker_rows, "words": word_rows, "phones": phone_rows}[kind](corpus), corpus)


def table(rows: Rows, corpus: Corpus) -> None:
    """The first row is the baseline."""
    print("| system | error % | 95% interval | errors / items | fewer than the baseline % | McNemar's p |")
    print("|---" * 6 + "|")
    baseline = None
    for name, labels in rows:
        truths, found = fold_pairs(corpus.truths, list(labels), corpus.folding)
        baseline = baseline or found
        own, base = error_rate(truths, found), error_rate(truths, baseline).rate
        cells = (
            f"{100 * own.rate:.2f} | {100 * own.low:.1f} to {100 * own.high:.1f}",
            f"{round(own.rate * len(truths))} / {len(truths)}",
            f"{100 * (1 - own.rate / base):.0f}" if base else "",
            f"{mcnemar(truths, baseline, found).p_value:.2g}",
        )
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {
        "speakers": "train and test folders with one folder a speaker",
        "words": "the same with one folder a word",
        "phones": "train and test splits of recordings with label files",
    }
    for kind, text in kinds.items():
        parser.add_argument(f"--{kind}", nargs="+", type=Path, default=[], metavar="DIR", help=text)
    parser.add_argument("--dev", action="store_true", help="report on dev, or on part of train, not on test")
    parser.add_argument("--hold", help="with --dev, a pattern for the names of the word files to report on")
    parser.add_argument("--limit", type=int, help="use only so many utterances, or classes and files of each")
    args = parser.parse_args()
    if not (jobs := [(kind, root) for kind in kinds for root in getattr(args, kind)]):
        parser.error("give a corpus with --speakers, --words or --phones")
    for kind, root in jobs:
        run(kind, root, args)


if __name__ == "__main__":
    main()
