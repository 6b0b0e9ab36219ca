"""Phone recognition without given boundaries: errors, speed, the cost of pruning, and alignment."""

import time

import numpy as np
from phone_corpora import Corpus, load, paper_models, parser

from thmm_ext.classify.segment import SegmentClassifier
from thmm_ext.classify.segment.decoder import Decoder
from thmm_ext.metrics import edit_errors, fold

WIDER = 2  # times the beam


def systems(components: int) -> dict[str, SegmentClassifier]:
    models = paper_models(components)
    return {
        "gmm-hmm": SegmentClassifier(models["gmm-hmm"]),
        "gmm-hmm, ldm": SegmentClassifier(models),
    }


def report(name: str, classifier: SegmentClassifier, corpus: Corpus) -> None:
    decoder, truths = Decoder(classifier), [fold(u.labels, corpus.folding) for u in corpus.test]
    started = time.perf_counter()
    found = decoder.predict(corpus.test)
    speed = corpus.hop * sum(len(u.frames) for u in corpus.test) / (time.perf_counter() - started)
    wider = Decoder(classifier, WIDER * decoder.beam).predict(corpus.test)
    errors, wide = (
        edit_errors(truths, [fold(own, corpus.folding) for own in labels]) for labels in (found, wider)
    )
    known = [u for u in corpus.test if set(u.labels) <= set(classifier.classes_)]
    shifts = [(a.bounds[1:, 0] - u.bounds[1:, 0]) for a, u in zip(decoder.align(known), known, strict=True)]
    close = np.mean(np.abs(np.concatenate(shifts)) <= round(0.020 / corpus.hop))
    counts = f"{errors.substitutions} / {errors.deletions} / {errors.insertions} of {errors.n}"
    cells = f"{100 * errors.rate:.2f}", counts, f"{100 * wide.rate:.2f}", f"{speed:.0f}", f"{100 * close:.1f}"
    print(f"| {name} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--components", type=int, default=20)
    options.add_argument("--flat", action="store_true", help="also train the GMM-HMM from transcripts alone")
    args = options.parse_args()
    for root in args.corpora:
        corpus = load(root, args.split, args.limit)
        print(f"\n| {root.name} | error % | S / D / I | {WIDER} x the beam | x real time | within 20 ms, % |")
        print("|---" * 6 + "|")
        for name, classifier in systems(args.components).items():
            report(name, classifier.fit(corpus.train, dev=corpus.dev), corpus)
        if args.flat:
            flat = systems(args.components)["gmm-hmm"]
            flat.fit([u.frames for u in corpus.train], [u.labels for u in corpus.train])
            report("gmm-hmm, started flat", flat, corpus)


if __name__ == "__main__":
    main()
