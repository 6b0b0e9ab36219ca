"""`thmm train`."""

import warnings
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

import thmm_ext as te
from thmm_ext.cli import recipes
from thmm_ext.cli.console import check_writable, printable, writing
from thmm_ext.cli.reading import read_frames, split_of
from thmm_ext.speech import (
    FrontEnd,
    Recording,
    Utterance,
    choose_sample_rate,
    class_corpus,
    gaps,
    segment_corpus,
    splits,
)
from thmm_ext.speech.layouts import AUDIO_SUFFIXES
from thmm_ext.speech.pairing import SUFFIXES
from thmm_ext.speech.store import FrameStore
from thmm_ext.speech.trained import AudioClassifier

COPIES = 8  # training in memory holds up to about this many copies of the features


def run(options: Namespace) -> None:
    _settle(options)
    check_writable(options.output)
    if options.output.exists() and options.output.suffix.lower() in {*AUDIO_SUFFIXES, *SUFFIXES}:
        raise ValueError(
            f"{options.output}: this is a recording or a label file. Give the model another name."
        )
    split = split_of(options.corpus, "train", options.split)
    dev = None if options.dev is None else (options.dev, split_of(options.dev, "dev"))
    if dev is None and split == "train" and "dev" in splits(options.corpus):
        dev = options.corpus, "dev"
    model, n = (_on_segments if options.segments else _on_recordings)(options, split, dev)
    with writing():
        te.save(model, options.output)
    name, saved = ",".join(options.model), printable(options.output)
    print(
        f"Trained {name} for {len(gaps.without(model.classifier.classes_))} classes on {n} recordings at "
        f"{model.front_end.sample_rate} Hz. Saved {saved}."
    )
    if len(weights := getattr(model.classifier, "weights_", {})) > 1:
        print("Weights:", ", ".join(f"{name} {weight:.3g}" for name, weight in weights.items()))


def _settle(options: Namespace) -> None:
    """Fill in the model's name, and refuse options that do not go together."""
    if options.model is None:
        options.model = (
            ["gmm-hmm", "ldm"] if options.paper else ["temporal-gmm" if options.scheduler else "auto"]
        )
    auto = options.model == ["auto"]
    if options.scheduler and (options.segments or auto or len(options.model) > 1):
        raise ValueError(
            "--scheduler trains one named model of whole recordings, as with --model temporal-gmm."
        )
    if not options.segments and (
        options.paper or options.labels or options.tier or options.rule == "likelihood"
    ):
        raise ValueError("--paper, --labels, --tier and --rule likelihood are for segments. Add --segments.")
    if auto and options.paper:
        raise ValueError("--paper is for named models, as in --model gmm-hmm,ldm.")
    if auto and (
        options.components or options.states or options.iterations or options.topology != "left-right"
    ):
        warnings.warn("--model auto chooses its own sizes. To set them, name a model.", stacklevel=1)
    if options.rule != "product" and not options.segments and len(options.model) == 1:
        warnings.warn("--rule is not used: it combines a list, as in --model gmm,ldm.", stacklevel=1)


def _on_recordings(options: Namespace, split: str | None, dev: Any) -> tuple[AudioClassifier, int]:
    try:
        paths, labels = class_corpus(options.corpus, split)
    except ValueError as error:
        if "class folders" not in str(error):
            raise
        raise ValueError(f"{error} Or, if they have label files, add --segments.") from None
    members = defaultdict(list)
    for number, label in enumerate(labels):
        members[label].append(number)
    if len(members) < 2:
        raise ValueError(
            f"{options.corpus}: there is only the class {labels[0]!r}. Give a folder with one folder a class "
            "or, if the recordings have label files, add --segments."
        )
    if dev is not None and options.model == ["auto"]:
        if options.dev is not None:
            warnings.warn(
                "--dev is not used: for whole recordings, auto holds data out itself.", stacklevel=1
            )
        dev = None
    dev_paths, dev_labels = ([], []) if dev is None else class_corpus(*dev)
    for path, label in zip(dev_paths, dev_labels, strict=True):
        if label not in members:
            raise ValueError(
                f"{path}: the class {label!r} has no training recordings. Add some, or leave it out."
            )
    front_end = recipes.front_end(options, choose_sample_rate(paths, labels))
    if options.scheduler:
        classifier, n = _on_workers(options, front_end, paths, members), len(paths)
        held = read_frames(front_end, dev_paths)[0]
    else:
        store, held = read_frames(front_end, paths)[0], read_frames(front_end, dev_paths)[0]
        classifier, n = recipes.classifier(options), len(paths)
        if store.spilled and hasattr(classifier, "fit_batches"):
            classifier.fit_batches({label: store.batches(own) for label, own in members.items()})
        else:
            kept = sorted(chain(*_as_many_as_fit(store, list(members.values()), options.seed)))
            pair = (
                {"dev": (held.take(range(len(held))), dev_labels)} if dev and len(options.model) > 1 else {}
            )
            classifier.fit(store.take(kept), [labels[number] for number in kept], **pair)
            n = len(kept)
    if dev is not None and len(options.model) == 1:
        classifier.calibrate(held.batches(range(len(held))), dev_labels)
    return AudioClassifier(front_end, classifier), n


def _on_workers(options: Namespace, front_end: FrontEnd, paths: list[Path], members: dict[str, Any]) -> Any:
    from thmm_ext.interop.dask import on_scheduler

    with on_scheduler(options.scheduler, [path.absolute() for path in paths], front_end) as workers:
        return recipes.classifier(options).fit_batches(
            {label: workers.take(own) for label, own in members.items()}
        )


def _on_segments(options: Namespace, split: str | None, dev: Any) -> tuple[AudioClassifier, int]:
    where = {"labels": options.labels, "tier": options.tier, "need_times": False}
    corpus = segment_corpus(options.corpus, split, **where)
    recordings = corpus + ([] if dev is None else segment_corpus(*dev, **where))
    front_end = recipes.front_end(options, choose_sample_rate([recording.audio for recording in corpus]))
    store, bounds = read_frames(front_end, recordings)

    training, development = range(len(corpus)), range(len(corpus), len(recordings))
    known = {label for recording in corpus for label in recording.labels.transcript}
    for number, recording in enumerate(recordings):
        if bounds[number] is None:
            _check_transcript(recording, store.length(number), known)
    pauses = not options.paper and gaps.worth_learning((bounds[i], store.length(i)) for i in training)

    def examples(numbers: Sequence[int]) -> tuple[list[Any], list[list[str]], list[Path]]:
        X, y = [], []
        for x, i in zip(store.take(numbers), numbers, strict=True):
            one = Utterance(x, bounds[i], recordings[i].labels.transcript)
            one = gaps.filled(one) if pauses and bounds[i] is not None else one
            X.append(x if bounds[i] is None else one)
            y.append(one.labels)
        return X, y, [recordings[i].audio for i in numbers]

    auto = options.model == ["auto"]
    kept, held = _as_many_as_fit(store, [training, development], options.seed, warn=auto)
    if len(kept) < len(corpus):  # a rare label must not be lost with the recordings that are left out
        missing = known.difference(*(corpus[i].labels.transcript for i in kept))
        for i in training:
            if not missing.isdisjoint(own := corpus[i].labels.transcript):
                missing.difference_update(own)
                kept.append(i)
        # Nor may the gaps, if few recordings have them.
        gapped = (i for i in training if pauses and gaps.worth_learning([(bounds[i], store.length(i))]))
        kept = sorted({*kept, *islice(gapped, 1)})
    X, y, names = examples(kept)
    classifier = recipes.classifier(options).fit(X, y, examples(held)[:2] if held else None, names)
    if len(kept) < len(corpus) and not auto:
        from thmm_ext.classify.segment_batches import refit_in_batches

        refit_in_batches(classifier, lambda: map(examples, store.batches(training).groups))
    return AudioClassifier(front_end, classifier), len(kept if auto else corpus)


def _check_transcript(recording: Recording, n_frames: int, known: set[str]) -> None:
    place, transcript = f"{recording.audio} with {recording.labels.path}", recording.labels.transcript
    if len(transcript) > n_frames:
        raise ValueError(
            f"{place}: the transcript is too long for the recording, with {len(transcript)} labels for "
            f"{n_frames} frames. Check that the two belong together."
        )
    if known.isdisjoint(transcript):
        raise ValueError(
            f"{place}: training has none of this transcript's labels, such as {transcript[0]!r}. Write them "
            "as the training labels are written."
        )


def _as_many_as_fit(
    store: FrameStore, groups: Sequence[Sequence[int]], seed: int, warn: bool = True
) -> list[list[int]]:
    """All the recordings of each group or, if memory is short, an equal share of each."""
    from thmm_ext.inference.chunks import total_memory

    if (share := total_memory() / COPIES / store.nbytes) < 1:
        rng = np.random.default_rng(seed)
        groups = [rng.permutation(own)[: max(int(share * len(own)), 1)].tolist() for own in groups]
        if warn:
            warnings.warn(
                f"This recipe trains in memory, which has room for a random {share:.0%} of the recordings. "
                "One named model, such as --model gmm-hmm, trains on any amount.",
                stacklevel=1,
            )
    return [sorted(own) for own in groups]
