"""`thmm predict` and `thmm align`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import thmm_ext as te
from thmm_ext.cli.console import printable
from thmm_ext.cli.outputs import Outputs
from thmm_ext.cli.reading import check_bandwidth, read_frames, read_header, read_model
from thmm_ext.speech import FrontEnd, Recording, Segment, Utterance, find_audio, gaps, read_sample_rate
from thmm_ext.speech.pairing import ALIGNED, PREDICTED, LabelIndex


def run(options: Namespace) -> None:
    front_end, segments = read_header(options.model)
    roots = {}  # each recording, and the folder that was given for it
    for given in options.files:
        roots.update(dict.fromkeys(find_audio(given), given) if given.is_dir() else {given: None})
    check_bandwidth(front_end, list(roots))
    if segments:
        return _on_segments(options, front_end, roots)
    if options.command == "align" or options.recognize or options.output or options.format or options.labels:
        raise ValueError(
            f"{options.model}: this model gives a whole recording one label, which thmm predict prints. To "
            "write or align segments, train one with --segments."
        )
    store, classifier = read_frames(front_end, list(roots))[0], read_model(options.model).classifier
    paths, results = iter(roots), []
    for batch in store.batches(range(len(store))):
        for row in classifier.predict_proba(batch):
            label = classifier.classes_.tolist()[row.argmax()]
            results.append({"file": str(next(paths)), "label": label, "probability": float(row.max())})
    _show(options, results, "label")


def _on_segments(options: Namespace, front_end: FrontEnd, roots: dict[Path, Any]) -> None:
    aligning, paths = options.command == "align", list(roots)
    items: list[Path | Recording] = []
    references = set()
    for path, found, beside in _with_labels(options, roots):
        references |= {file.resolve() for file in [*beside, *(labels.path for labels in found)]}
        timed = [labels for labels in found if labels.segments]
        if aligning and not found:
            raise ValueError(
                f"{path}: its transcript is missing. Put the labels in {path.stem}.txt or {path.stem}.lab "
                "beside it, or give --labels."
            )
        chosen = (timed or found) if aligning else [] if options.recognize else timed
        items.append(Recording(path, chosen[0]) if chosen else path)
    outputs = Outputs(options, paths, references)
    store, bounds = read_frames(front_end, paths if aligning else items)
    classifier = read_model(options.model).classifier
    segments, confidences = [], []
    for numbers in store.batches(range(len(store))).groups:
        own = [items[i] for i in numbers]
        if aligning:
            results = _aligned(classifier, store.take(numbers), own)
        else:
            results = _predicted(classifier, store.take(numbers), own, [bounds[i] for i in numbers])
        for item, (labels, frames, scores) in zip(own, results, strict=True):
            kept = [i for i, label in enumerate(labels) if label != gaps.GAP]
            labels = gaps.without(labels)
            frames = None if frames is None else frames[kept]
            times = _own_times(item) if frames is None else front_end.to_seconds(frames).tolist()
            segments.append([Segment(a, b, str(label)) for (a, b), label in zip(times, labels, strict=True)])
            confidences += [] if scores is None else [scores[kept].tolist()]
    outputs.write(
        segments, confidences, [float(front_end.to_seconds(store.length(i))) for i in range(len(store))]
    )
    written = zip(paths, outputs.targets, segments, strict=True)
    _show(options, [{"file": str(a), "output": str(b), "segments": c} for a, b, c in written], "output")


def _with_labels(options: Namespace, roots: dict[Path, Any]) -> Iterator[tuple[Path, list[Any], list[Path]]]:
    """Each recording, its labels up to the first that have times, and the label files beside it."""
    ignored = (PREDICTED, ALIGNED) if options.command == "align" else (PREDICTED,)
    indexes: dict[Any, LabelIndex] = {}
    for path, root in roots.items():
        read_sample_rate(path)  # a wrong path is told of as such, not as a missing transcript
        if (key := (root or path.parent, root is not None)) not in indexes:
            indexes[key] = LabelIndex(key[0], options.labels, options.tier, key[1], ignored)
        found = []
        try:
            for labels in indexes[key].candidates(path):
                found.append(labels)
                if labels.segments:
                    break
        except ValueError as error:
            if options.command == "align":
                raise
            if not options.recognize:
                raise ValueError(f"{error} Or add --recognize, which needs no labels.") from None
        yield path, found, indexes[key].beside(path)


def _aligned(classifier: Any, frames: list[Any], items: list[Any]) -> list[tuple[Any, Any, Any]]:
    names = [f"{item.audio} with {item.labels.path}" for item in items]
    transcripts = [item.labels.transcript for item in items]
    found = te.Decoder(classifier).align(frames, transcripts, names, gaps.pause_of(classifier))
    return [(one.labels, one.bounds, None) for one in found]


def _predicted(classifier: Any, frames: list[Any], items: list[Any], bounds: list[Any]) -> list[Any]:
    """The labels, any new bounds and the confidences of each recording."""
    results: list[Any] = [None] * len(items)
    if bare := [i for i, own in enumerate(bounds) if own is None]:
        for i, found in zip(bare, te.Decoder(classifier).decode([frames[i] for i in bare]), strict=True):
            results[i] = found.labels, found.bounds, found.confidences
    if cut := [i for i, own in enumerate(bounds) if own is not None]:
        given = [Utterance(frames[i], bounds[i], items[i].labels.transcript) for i in cut]
        scores = gaps.acoustic_scores(classifier, given)
        column = {label: k for k, label in enumerate(classifier.classes_.tolist())}
        for i, labels, rows in zip(
            cut, classifier.predict(scores), classifier.predict_proba(scores), strict=True
        ):
            results[i] = labels, None, rows[range(len(labels)), [column[label] for label in labels]]
    return results


def _own_times(recording: Any) -> list[tuple[float, float]]:
    """The label file's times, less the overlaps that rounding left in them."""
    times, latest = [], 0.0
    for start, end, _ in recording.labels.segments:
        start = max(start, latest)
        times.append((start, latest := max(end, start + 1e-6)))
    return times


def _show(options: Namespace, results: list[dict[str, Any]], column: str) -> None:
    if getattr(options, "json", False):
        print(json.dumps(results, default=str))
    else:
        print("\n".join(f"{printable(row['file'])}\t{printable(row[column])}" for row in results))
