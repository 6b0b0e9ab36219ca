"""Redraw Leutnant and Haeb-Umbach's figure: accuracy against Gaussians a state, for every rule.

The top row has the paper's fixed scales and equal weights; the bottom row fits both on development data.
"""

import copy
from itertools import chain
from pathlib import Path

import matplotlib.pyplot as plt
from phone_corpora import Corpus, load, paper_models, parser

from thmm_ext.classify.ensemble.rules import RULES
from thmm_ext.classify.segment import PAPER, SegmentClassifier
from thmm_ext.metrics import error_rate, fold_pairs, mcnemar

FITTED = dict.fromkeys(["duration_scale", "language_scale", "posterior_scale", "weights"])
SETTINGS = {"the paper's values": {name: PAPER[name] for name in FITTED}, "fitted values": FITTED}


def predictions(corpus: Corpus, components: int) -> dict[str, dict[str, list[str]]]:
    """For each setting, the test labels from each model alone and from each rule."""
    train, dev = corpus.train, corpus.dev
    if dev is None:
        train, dev = [u for i, u in enumerate(train) if i % 10], train[::10]
    trained = SegmentClassifier(paper_models(components), recognition=False, **PAPER).fit(train)
    dev_scores, test_scores = trained.acoustic_scores(dev), trained.acoustic_scores(corpus.test)
    results = {}
    for setting, values in SETTINGS.items():
        by_rule = {}
        for rule in (*RULES, "likelihood"):
            tuned = (
                copy.copy(trained).set_params(rule=rule, **values).tune(dev_scores, [u.labels for u in dev])
            )
            by_rule[rule] = tuned.predict(test_scores)
        alone = {name: tuned.predict(test_scores, model=name) for name in trained.scorers_}
        results[setting] = {name: list(chain(*labels)) for name, labels in (alone | by_rule).items()}
    return results


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--components", type=int, nargs="+", default=[1, 2, 4, 8, 12, 16, 20])
    options.add_argument("--output", type=Path, default=Path("phone_combination.png"))
    args = options.parse_args()
    shape = len(SETTINGS), len(args.corpora)
    figure, axes = plt.subplots(
        *shape, figsize=(6 * shape[1], 8), squeeze=False, sharey="col", layout="constrained"
    )
    for column, root in enumerate(args.corpora):
        corpus = load(root, args.split, args.limit)
        truth = [label for utterance in corpus.test for label in utterance.labels]
        runs = [predictions(corpus, components) for components in args.components]
        for axis, setting in zip(axes[:, column], SETTINGS, strict=True):
            print(
                f"\n{root.name}, {setting}: error %; * differs from the GMM-HMM alone (McNemar, p < 0.05)\n"
            )
            print("| Gaussians a state |", " | ".join(map(str, args.components)), "|")
            print("|---" * (len(runs) + 1) + "|")
            for number, system in enumerate(runs[0][setting]):
                rates, cells = [], []
                for run in runs:
                    folded, labels = fold_pairs(truth, run[setting][system], corpus.folding)
                    baseline = fold_pairs(truth, run[setting]["gmm-hmm"], corpus.folding)[1]
                    rates.append(100 * error_rate(folded, labels).rate)
                    cells.append(
                        f"{rates[-1]:.2f}" + "*" * (mcnemar(folded, labels, baseline).p_value < 0.05)
                    )
                print(f"| {system} |", " | ".join(cells), "|")
                style = "--" if number < 2 else "o-"
                axis.plot(args.components, [100 - rate for rate in rates], style, label=system, markersize=3)
            axis.set(xlabel="Gaussians a state", ylabel="accuracy, %", xticks=args.components)
            axis.set_title(f"{root.name}, {setting}", parse_math=False)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
