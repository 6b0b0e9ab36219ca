"""What the two phone benchmarks share: their arguments, corpora and models."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from thmm_ext.metrics import TIMIT_39
from thmm_ext.models.hmm.model import TemporalHMM
from thmm_ext.models.ldm.model import LinearDynamicModel
from thmm_ext.speech import FrontEnd, Utterance, load_utterances, segment_corpus, splits


class Corpus(NamedTuple):
    train: list[Utterance]
    dev: list[Utterance] | None
    test: list[Utterance]
    folding: dict[str, str | None]
    hop: float


def parser(description: str | None) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description)
    found.add_argument(
        "corpora", nargs="+", type=Path, help="folders with train and test splits, such as TIMIT"
    )
    found.add_argument("--split", default="test", help="the split to report on")
    found.add_argument("--limit", type=int, help="use only this many utterances of each split")
    return found


def load(root: Path, split: str, limit: int | None) -> Corpus:
    """If the report is on the development split, or there is none, scales are fitted on part of training."""
    front_end = replace(FrontEnd.phone(), silence="keep")  # as in the paper

    def read(name: str) -> list[Utterance]:
        return load_utterances(segment_corpus(root, name)[:limit], front_end)

    train, dev = read("train"), read("dev") if split != "dev" and "dev" in splits(root) else None
    timit = any("h#" in utterance.labels for utterance in train)
    return Corpus(train, dev, read(split), dict(TIMIT_39) if timit else {}, front_end.hop)


def paper_models(components: int) -> dict[str, object]:
    hmm = TemporalHMM.gaussian(3, components, topology="left-right", temporal=False, max_iter=15)
    return {"gmm-hmm": hmm, "ldm": LinearDynamicModel(12, max_iter=15)}
