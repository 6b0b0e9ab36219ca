"""Rebuild the tables of errors on recordings as people make them, beside an earlier revision's.

Models are trained by `thmm train`, and kept in --work, where a later run finds them.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from conditions import coloured, conditions, hum, room_noise

import thmm_ext as te
from thmm_ext import speech
from thmm_ext.speech.features import map_in_threads

THMM = [sys.executable, "-m", "thmm_ext"]
AVERAGED = ["white noise, 20 dB", "white noise, 10 dB", "300 to 3,400 Hz", "reverberation, 0.4 s"]
ENROLLED_SHARE = 0.2


class Corpus(NamedTuple):
    name: str
    train: list[tuple[Path, str]]
    samples: list[np.ndarray]  # of the recordings that are reported on
    truths: np.ndarray
    rate: int


def load(root: Path, dev: bool, hold: str | None) -> Corpus:
    """For `dev`, the training files whose names match `hold` are reported on or, without it, the two seconds
    around the middle of each class's last three."""
    train = list(zip(*speech.class_corpus(root, "train"), strict=True))
    rate = speech.choose_sample_rate(*zip(*train, strict=True))
    if not dev:
        test = list(zip(*speech.class_corpus(root, "test"), strict=True))
    elif hold:
        test = [item for item in train if re.search(hold, item[0].name)]
    else:
        test = [
            item for item, later in zip(train, [*train[3:], *train[:3]], strict=True) if item[1] != later[1]
        ]
    samples = map_in_threads(lambda item: speech.read_audio(item[0], rate).samples, test)
    truths, held = np.array([label for _, label in test]), set(test)
    if dev and not hold:
        samples = [part for x in samples for part in (x[: len(x) // 2][-rate:], x[len(x) // 2 :][:rate])]
        truths = truths.repeat(2)
    name = root.name + f"-dev-{hold or 'last'}" * dev
    return Corpus(name, [item for item in train if item not in held], samples, truths, rate)


def linked(folder: Path, items: list[tuple[Path, str]]) -> Path:
    for path, label in items:
        (folder / label).mkdir(parents=True, exist_ok=True)
        if not (link := folder / label / path.name).exists():
            link.symlink_to(path.resolve())
    return folder


def made(model: Path, command: list[Any]) -> Any:
    if not model.exists():
        started, process = time.perf_counter(), subprocess.Popen([*map(str, command), "-o", model], stdout=2)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command} failed")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        model.with_suffix(".txt").write_text(f"{time.perf_counter() - started:.0f} s, {peak / 1e9:.1f} GB")
    return te.load(model)


def earlier(revision: str, work: Path) -> list[Any]:
    """The command line of that revision, which sets itself up when it is first run."""
    if not (folder := work / revision).exists():
        subprocess.run(["git", "clone", "-q", Path(__file__).parents[1], folder], check=True)
        subprocess.run(["git", "-C", folder, "checkout", "-q", revision], check=True)
    return [folder / "scripts" / "thmm"]


def as_saved(x: np.ndarray) -> np.ndarray:
    """In 16 bits, as a WAV file would hold it."""
    return np.round(32767 * x / max(np.abs(x).max(), 1)).astype(np.int16)


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """The expected calibration error, over 15 bins of equal width."""
    bins = np.minimum(15 * confidences, 14).astype(int)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(right))


def measure(model: Any, samples: list[np.ndarray], truths: np.ndarray) -> tuple[float, float]:
    """The error rate, in which no answer is an error, and the calibration error of the answers; in percent."""
    chances = model.predict_proba(samples)
    answered = chances.any(axis=1)
    right = answered & (model.classifier.classes_[chances.argmax(axis=1)] == truths)
    return 100 * (1 - right.mean()), 100 * calibration_error(chances.max(axis=1)[answered], right[answered])


def print_row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def spread(values: Any) -> str:
    return f"{np.mean(values):.1f}" + f" ({np.min(values):.1f} to {np.max(values):.1f})" * bool(
        np.ptp(values)
    )


def conditions_table(
    corpus: Corpus, systems: dict[str, list[Any]], talkers: list[np.ndarray], only: Any
) -> None:
    print_row("condition", *(f"{name}: {what} %" for what in ("error", "ECE") for name in systems))
    print("|---" * (1 + 2 * len(systems)) + "|")
    errors: dict[str, list[Any]] = {}
    for number, (condition, change) in enumerate(conditions(corpus.rate, talkers).items()):
        if only and number not in only:
            continue
        samples = [
            as_saved(change(x, np.random.default_rng([number, i]))) for i, x in enumerate(corpus.samples)
        ]
        found = [
            np.array([measure(model, samples, corpus.truths) for model in own]) for own in systems.values()
        ]
        errors[condition] = [own[:, 0] for own in found]
        print_row(condition, *map(spread, errors[condition]), *(spread(own[:, 1]) for own in found))
        if condition == AVERAGED[-1] and errors.keys() >= set(AVERAGED):
            means = [np.mean([errors[name][k] for name in AVERAGED], axis=0) for k in range(len(systems))]
            print_row("**mean of those four**", *map(spread, means), *[""] * len(systems))
    rng, n = np.random.default_rng(0), 3 * corpus.rate
    noises = [np.zeros(n)] + [
        as_saved(noise * 10 ** -rng.uniform(1, 3))
        for _ in range(33)
        for noise in (
            coloured(n, rng.uniform(0, 2), rng),
            hum(n, corpus.rate, rng),
            room_noise(n, corpus.rate, rng),
        )
    ]
    named = (
        [100 * model.predict_proba(noises).any(axis=1).mean() for model in own] for own in systems.values()
    )
    print_row("no voice, yet a label", *map(spread, named), *[""] * len(systems))


def enrolment_table(corpus: Corpus, whole: Any, work: Path, options: list[Any], tag: str) -> None:
    """Train on most classes, and enrol the others."""
    classes = whole.classifier.classes_
    late = np.random.default_rng(1).permutation(classes)[: int(ENROLLED_SHARE * len(classes))]
    first, later = (
        linked(work / f"{corpus.name}-{name}", [item for item in corpus.train if (item[1] in late) == side])
        for name, side in (("first", False), ("later", True))
    )
    start = made(path := work / f"{corpus.name}-first-{tag}.thmm", [*THMM, "train", first, *options])
    grown = made(work / f"{corpus.name}-grown-{tag}.thmm", [*THMM, "enroll", path, later])
    new = np.isin(corpus.truths, late)
    wrong, together = (np.array(model.predict(corpus.samples)) != corpus.truths for model in (grown, whole))
    answers = np.array(start.identify(corpus.samples, ""))
    claims, true = start.verify(corpus.samples), corpus.truths[:, None] == start.classifier.classes_
    rows = {
        f"errors of the {len(classes) - len(late)} classes trained on, after enrolling": wrong[~new].mean(),
        f"errors of the {len(late)} enrolled": wrong[new].mean(),
        "errors of the same classes, had all been trained on": together[new].mean(),
        "equal error rate, all trained on": whole.equal_error_rate(corpus.samples, corpus.truths),
        "equal error rate, after enrolling": grown.equal_error_rate(corpus.samples, corpus.truths),
        "`verify` before enrolling: true claims rejected": np.mean(claims[true] <= 0),
        "other classes' claims accepted": np.mean(claims[~new][~true[~new]] > 0),
        "strangers' claims accepted": np.mean(claims[new] > 0),
        "`--open` before enrolling: members turned away": np.mean(answers[~new] == ""),
        "strangers given a label": np.mean(answers[new] != ""),
    }
    print("\n| enrolment and verification, on clean recordings | % |\n|---|---|")
    for name, value in rows.items():
        print_row(name, f"{100 * value:.1f}")


def run(corpus: Corpus, args: argparse.Namespace, enrol: bool) -> None:
    work, systems = args.work.resolve(), {}
    folder = linked(work / corpus.name, corpus.train)
    if args.before:
        path = work / f"{corpus.name}-{args.model}-{args.before}.thmm"
        command = [] if path.exists() else earlier(args.before, work)
        systems["before"] = [made(path, [*command, "train", folder, "--model", args.model])]
    options = {seed: ["--model", args.model, "--seed", seed] for seed in args.seeds}
    paths = {seed: work / f"{corpus.name}-{args.model}-{seed}.thmm" for seed in args.seeds}
    systems["now"] = [made(paths[seed], [*THMM, "train", folder, *options[seed]]) for seed in args.seeds]
    started = time.perf_counter()
    systems["now"][0].predict(corpus.samples)
    speed = sum(map(len, corpus.samples)) / corpus.rate / (time.perf_counter() - started)
    costs = "; ".join(path.with_suffix(".txt").read_text() for path in paths.values())
    print(f"\n### {corpus.name}, {args.model}\n\nTraining: {costs}. Use: {speed:.0f}x real time.\n")
    talkers = [speech.read_audio(path, corpus.rate).samples for path in speech.find_audio(args.talkers)[:200]]
    conditions_table(corpus, systems, talkers, args.only)
    if enrol:
        enrolment_table(
            corpus, systems["now"][0], work, options[args.seeds[0]], f"{args.model}-{args.seeds[0]}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--speakers", type=Path, metavar="DIR", help="train and test folders with one folder a speaker")
    add("--words", type=Path, metavar="DIR", help="the same with one folder a word")
    add("--talkers", type=Path, metavar="DIR", required=True, help="other people's speech, for babble")
    add("--work", type=Path, metavar="DIR", required=True, help="where models are kept")
    add("--before", metavar="REVISION", help="the git revision to compare with")
    add("--model", default="auto", help="as in thmm train")
    add("--seeds", type=int, nargs="+", default=[0], help="the table gives their mean and range")
    add("--dev", action="store_true", help="report on part of train, not on test")
    add("--hold", help="with --dev, a pattern for the names of the word files to report on")
    add("--only", type=int, nargs="+", help="the numbers of the conditions to try, from 0; and enrol nobody")
    args = parser.parse_args()
    if args.speakers:
        run(load(args.speakers, args.dev, None), args, enrol=not args.only)
    if args.words:
        run(load(args.words, args.dev, args.hold), args, enrol=False)


if __name__ == "__main__":
    main()
