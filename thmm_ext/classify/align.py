"""Forced alignment of known labels, and finding a corpus's boundaries from its transcripts alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from thmm_ext.classify.segment_data import as_segments, one_each
from thmm_ext.classify.segment_scorers import Scorer, small_hmms
from thmm_ext.inference.batch import Batch, FloatArray, IndexArray, offsets_of
from thmm_ext.inference.semimarkov_search import LabelChains
from thmm_ext.inference.threads import parallel_map

# Components a state in each round. A large mixture would learn the first round's wrong boundaries by heart.
ROUNDS = (1,) * 10 + (2,) * 3 + (4,) * 3 + (8,) * 2
SHORTEST_PAUSE = 5  # frames; a shorter one stays with the label before it


def namer(names: Sequence[Any] | None, n: int) -> Callable[[int], str]:
    if names is not None and len(names) != n:
        raise ValueError(f"There are {n} utterances, but {len(names)} names.")
    return lambda number: f"utterance {number}" if names is None else str(names[number])


def check_transcripts(utterances: Batch, transcripts: Sequence[Any], name: Callable[[int], str]) -> None:
    for number, (labels, frames) in enumerate(zip(transcripts, utterances.lengths, strict=True)):
        if not len(labels):
            raise ValueError(f"{name(number)}: the transcript is empty. Give at least one label.")
        if len(labels) > frames:
            raise ValueError(
                f"{name(number)}: the transcript is too long for the recording, with {len(labels)} labels "
                f"for {frames} frames. Check that the two belong together."
            )


def align(
    scorer: Scorer,
    utterances: Batch,
    transcripts: Sequence[IndexArray],
    name: Callable[[int], str],
    pause: int | None = None,
) -> list[tuple[float, IndexArray]]:
    """The score and (labels, 2) bounds of the best path through each transcript."""

    def one(number: int) -> tuple[float, IndexArray]:
        assert scorer.chains is not None
        frames = scorer.score_frames(utterances.take(np.array([number])))
        if pause is None:
            score, bounds = scorer.chains.align(frames, transcripts[number])
        else:
            score, bounds = _with_pauses(scorer.chains, frames, transcripts[number], pause)
        if score == -np.inf:
            raise ValueError(
                f"{name(number)}: the models give this transcript the probability 0. Check that it belongs "
                "to the recording."
            )
        return score, bounds

    return parallel_map(one, range(len(utterances)))


def _with_pauses(
    chains: LabelChains, frames: FloatArray, labels: IndexArray, pause: int
) -> tuple[float, IndexArray]:
    """An alignment in which a pause may come first and after any label. The bounds leave those out."""
    k = chains.entry.shape[1]
    entry, within, exits = (np.broadcast_to(part[pause], part.shape) for part in chains)
    onward = chains.exits[:, :, None] + entry[:, None]
    wide = LabelChains(
        np.hstack([chains.entry, np.full_like(entry, -np.inf)]),
        np.block([[chains.within, onward], [np.full_like(within, -np.inf), within]]),
        np.hstack([chains.exits, exits]),
    )
    scores = np.tile(frames, 2)
    scores[:, :, k:] = frames[:, pause, None]
    tries = (wide.align(scores, own) for own in (labels, np.append(pause, labels)))
    score, bounds = max(tries, key=lambda found: found[0])
    bounds = bounds[-len(labels) :]
    if score > -np.inf:
        alone = chains.score(frames, bounds[:, 0], bounds[:, 1], labels)
        for own, label, unpaused in zip(bounds, labels, alone, strict=True):
            paused, parts = chains.align(frames[own[0] : own[1]], np.array([label, pause]))
            if paused > unpaused and (length := parts[1, 1] - parts[1, 0]) >= SHORTEST_PAUSE:
                own[1] -= length
    return score, bounds


def complete(
    scorer: Scorer,
    utterances: Batch,
    bounds: Sequence[IndexArray | None],
    transcripts: list[IndexArray],
    name: Callable[[int], str],
) -> list[IndexArray]:
    """`bounds`, with each that is None found by alignment."""
    check_transcripts(utterances, transcripts, name)
    missing = np.array([number for number, given in enumerate(bounds) if given is None])
    wanted = [transcripts[number] for number in missing]
    found = iter(align(scorer, utterances.take(missing), wanted, lambda number: name(missing[number])))
    return [next(found)[1] if given is None else given for given in bounds]


def flat_start(
    utterances: Batch,
    bounds: Sequence[IndexArray | None],
    transcripts: list[IndexArray],
    n_labels: int,
    name: Callable[[int], str],
    seed: int,
) -> list[IndexArray]:
    """The missing bounds: cut evenly, then train small HMMs and realign in turn. Given bounds stay."""
    check_transcripts(utterances, transcripts, name)
    found = []
    for given, transcript, frames in zip(bounds, transcripts, utterances.lengths, strict=True):
        edges = np.arange(len(transcript) + 1) * frames // len(transcript)
        found.append(np.column_stack([edges[:-1], edges[1:]]) if given is None else given)
    labels = one_each(transcripts, offsets_of([len(given) for given in found]))
    for components in ROUNDS:
        scorer = small_hmms(components, 3, seed).fit(as_segments(utterances, found), labels, n_labels)
        found = complete(scorer, utterances, bounds, transcripts, name)
    return found
