"""`thmm eval`."""

import json
import warnings
from argparse import Namespace
from collections import Counter, defaultdict
from itertools import chain
from typing import Any

import thmm_ext as te
from thmm_ext.cli.console import printable
from thmm_ext.cli.reading import check_bandwidth, read_frames, read_header, read_model, split_of
from thmm_ext.speech import FrontEnd, Utterance, class_corpus, gaps, segment_corpus

WHOLE = ""  # the key of the classifier's own answers, among those of its models


def run(options: Namespace) -> None:
    front_end, segments = read_header(options.model)
    if not segments and (options.recognize or options.labels or options.tier or options.fold == "timit"):
        raise ValueError(
            f"{options.model}: this model labels whole recordings. For --recognize, --labels, --tier or "
            "--fold, train one with --segments."
        )
    split = split_of(options.corpus, "test", options.split)
    result = (_on_segments if segments else _on_recordings)(options, front_end, split)
    if unseen := result["unseen"]:
        warnings.warn(
            f"{len(unseen)} label(s) were never seen in training, such as {next(iter(unseen))!r}. Their "
            f"{sum(unseen.values())} example(s) count as errors.",
            stacklevel=1,
        )
    if options.json:
        print(json.dumps(result, default=str))
    else:
        _show(result)


def _on_recordings(options: Namespace, front_end: FrontEnd, split: str | None) -> dict[str, Any]:
    paths, truths = class_corpus(options.corpus, split)
    check_bandwidth(front_end, paths)
    store, classifier = read_frames(front_end, paths)[0], read_model(options.model).classifier
    members = getattr(classifier, "models_", None)
    systems = {WHOLE: classifier} | (members if isinstance(members, dict) else {})
    guesses: dict[str, list[Any]] = defaultdict(list)
    for batch in store.batches(range(len(store))):
        for name, system in systems.items():
            guesses[name] += map(str, system.predict(batch).tolist())  # as folders name them
    return _compare(truths, guesses) | _unseen(truths, map(str, classifier.classes_.tolist()))


def _on_segments(options: Namespace, front_end: FrontEnd, split: str | None) -> dict[str, Any]:
    where = {"labels": options.labels, "tier": options.tier, "need_times": not options.recognize}
    corpus = segment_corpus(options.corpus, split, **where)
    check_bandwidth(front_end, [one.audio for one in corpus])
    store, bounds = read_frames(front_end, [one.audio for one in corpus] if options.recognize else corpus)
    classifier = read_model(options.model).classifier

    from thmm_ext.classify.evaluation import TIMIT_39, fold, fold_pairs
    from thmm_ext.cli.report import edit_rates

    classes = [str(label) for label in classifier.classes_.tolist()]
    timit = options.fold == "timit" or (options.fold is None and "h#" in classes)
    folding = TIMIT_39 if timit else {}
    transcripts = [recording.labels.transcript for recording in corpus]
    guesses: dict[str, list[Any]] = defaultdict(list)
    for numbers in store.batches(range(len(store))).groups:
        frames = store.take(numbers)
        if options.recognize:
            found = te.Decoder(classifier).predict(frames)
            guesses[WHOLE] += (fold(map(str, gaps.without(own)), folding) for own in found)
            continue
        pairs = zip(frames, numbers, strict=True)
        scores = gaps.acoustic_scores(classifier, [Utterance(x, bounds[i], transcripts[i]) for x, i in pairs])
        for name in [WHOLE, *(classifier.scorers_ if len(classifier.scorers_) > 1 else ())]:
            guesses[name] += map(
                str, gaps.without(chain.from_iterable(classifier.predict(scores, name or None)))
            )
    truths = list(chain.from_iterable(transcripts))
    if options.recognize:
        result = edit_rates([fold(own, folding) for own in transcripts], guesses[WHOLE])
    else:
        folded = {name: fold_pairs(truths, own, folding)[1] for name, own in guesses.items()}
        result = _compare(fold(truths, folding), folded)
    skipped = sum(recording.labels.skipped for recording in corpus)
    return (
        result
        | _unseen(fold(truths, folding), fold(classes, folding))
        | {"skipped": skipped, "folded": timit}
    )


def _compare(truths: list[str], guesses: dict[str, list[str]]) -> dict[str, Any]:
    from thmm_ext.cli.report import confusions, rates

    whole = guesses.pop(WHOLE)
    models = {name: rates(truths, own, whole) for name, own in guesses.items()}
    return rates(truths, whole) | {"models": models, "confusions": confusions(truths, whole)}


def _unseen(truths: list[str], classes: Any) -> dict[str, Any]:
    known = set(classes)
    return {"unseen": dict(Counter(label for label in truths if label not in known))}


def _show(result: dict[str, Any]) -> None:
    from thmm_ext.cli.report import print_rates

    if "insertions" in result:
        print(
            "Error rate {error_rate:.2%}: {substitutions} substitutions, {deletions} deletions and "
            "{insertions} insertions in {n} labels.".format_map(result)
        )
    elif result["models"]:
        print_rates({**result["models"], "combined": result}, "combined")
    else:
        interval = "{:.2%} to {:.2%}".format(*result["interval"])
        print("Error rate {error_rate:.2%}: {errors} of {n} (95% interval {0}).".format(interval, **result))
    if commonest := result.get("confusions", [])[:5]:
        print(
            "Commonest errors:",
            printable(", ".join(map("{true} as {predicted} ({n})".format_map, commonest))),
        )
    if result.get("folded"):
        print("TIMIT's 61 phones were folded to 39 classes.")
