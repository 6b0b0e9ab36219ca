"""The trial in which the default chooses its models and their weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from thmm_ext._cepstra import N_BANDS
from thmm_ext._progress import progress
from thmm_ext.classify import holdout
from thmm_ext.classify.auto_members import MEMBERS
from thmm_ext.classify.auto_weights import contenders, fit_weights
from thmm_ext.classify.members import Scoring, Task
from thmm_ext.classify.spectral.voice_members import VoiceMixture, VoiceNetwork
from thmm_ext.classify.spectral.word_members import WordMember
from thmm_ext.classify.weights import typical_margin
from thmm_ext.emissions.probabilities import log
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray, join

AMPLE = 100_000  # frames, from which the frame network gains so much by full training that its trial misleads
# With too few sequences to try models on, these lead by so many nats on their own training data.
UNTRIED = {"mixture": 1.0, "full-hmm": 3.0}
LONG = 150  # frames: longer than a word
WORST = 1e4  # nats a frame; one model's veto must leave the others a say


@dataclass(frozen=True)
class Recipe:
    members: Mapping[str, Callable[[Task], Scoring]]
    # A costly model is tried only if this cheap one, which looks at the same side of the data, is near the best.
    scouts: Mapping[str, str] = field(default_factory=dict)
    unordered: tuple[str, ...] = ()  # models to which a stretch of a sequence is as good as the whole


GENERAL = Recipe(MEMBERS)
SPECTRAL = Recipe(
    {
        "mixture": VoiceMixture.of,
        "full-hmm": partial(WordMember.of, MEMBERS["full-hmm"]),
        "frame-network": VoiceNetwork.of,
        "shape-network": WordMember.network,
    },
    scouts={"frame-network": "mixture", "shape-network": "full-hmm"},
    unordered=("mixture", "frame-network"),
)


class Selection(NamedTuple):
    members: dict[str, Any]  # trained on everything
    weights: dict[str, float]
    generative_weights: dict[str, float]
    errors: dict[str, float]
    held: Batch
    truths: IndexArray
    held_scores: dict[str, Float64Array]  # of each member as it was in the trial


def recipe_for(task: Task) -> Recipe:
    return SPECTRAL if task.cepstra and task.batch.n_features == N_BANDS and not task.batch.gaps else GENERAL


def evidence(scores: Float64Array, lengths: IndexArray) -> Float64Array:
    """Frames are far from independent, so evidence is taken to grow with the root of their number."""
    with np.errstate(invalid="ignore"):
        return np.fmax(scores - scores.max(axis=1, keepdims=True), -WORST) * np.sqrt(lengths)[:, None]


def select(recipe: Recipe, task: Task, rng: np.random.Generator) -> Selection:
    batch, labels = holdout.without_repeats(task.batch, task.labels)
    batch = replace(batch, weights=None)
    if recipe.unordered:
        batch, labels = holdout.divided(batch, labels)
    folds = holdout.folds(batch, labels, rng) if labels.any() else []
    if sum(map(len, folds)) < holdout.FEWEST_HELD:
        return _untried(recipe, task)
    trials = [_Fold(task, batch, labels, rows) for rows in folds]
    scores: dict[str, Float64Array] = {}
    truths = np.concatenate([fold.truths for fold in trials])
    lengths = np.concatenate([fold.held.lengths for fold in trials])

    def near_the_best() -> list[str]:
        near = contenders(np.array([evidence(own, lengths) for own in scores.values()]), truths)
        return [name for name, is_near in zip(scores, near, strict=True) if is_near]

    def order_matters() -> bool:
        """Among long sequences a model of their course must show that it does, not merely keep up."""
        unordered = [name in recipe.unordered for name in near_the_best()]
        return not (any if np.median(task.batch.lengths) >= LONG else all)(unordered)

    def worth_trying(name: str) -> bool:
        if name not in recipe.scouts:
            return True
        return recipe.scouts[name] in near_the_best() and (name in recipe.unordered or order_matters())

    for name in progress(recipe.members, "trying models"):
        if worth_trying(name):
            scores[name] = np.concatenate([fold.try_out(name, recipe.members[name]) for fold in trials])
    errors = {name: float(np.mean(own.argmax(axis=1) != truths)) for name, own in scores.items()}
    if not order_matters():
        for fold in trials:
            fold.add_excerpts(rng)
        names = [name for name in scores if name in recipe.unordered]
        scores = {name: np.concatenate([fold.scores(name) for fold in trials]) for name in names}
    held, truths = join([fold.held for fold in trials]), np.concatenate([fold.truths for fold in trials])

    def weights_of(names: list[str]) -> dict[str, float]:
        stacked = np.array([evidence(scores[name], held.lengths) for name in names])
        found = fit_weights(stacked, log(np.bincount(task.labels) / len(task.labels)), truths)
        return {name: weight for name, weight in zip(names, found.tolist(), strict=True) if weight}

    weights = weights_of(list(scores))
    generative = weights_of([name for name in scores if trials[0].members[name].generative])
    del trials, batch
    if "frame-network" in weights and len(task.batch.frames) >= AMPLE:
        weights["frame-network"] *= 2
    kept = [name for name in scores if name in weights or name in generative]
    members = {name: recipe.members[name](task) for name in progress(kept, "training models")}
    weights = dict.fromkeys(recipe.members, 0.0) | weights
    return Selection(
        members, weights, generative, errors, held, truths, {name: scores[name] for name in kept}
    )


class _Fold:
    """Held-out sequences, and the models that were trained on the others."""

    def __init__(self, task: Task, batch: Batch, labels: IndexArray, rows: IndexArray) -> None:
        rest = np.setdiff1d(np.arange(len(labels)), rows)
        self.task = replace(task, batch=batch.take(rest), labels=labels[rest], trial=True, parts={})
        self.held, self.truths = batch.take(rows), labels[rows]
        self.members: dict[str, Scoring] = {}

    def try_out(self, name: str, build: Callable[[Task], Scoring]) -> Float64Array:
        self.members[name] = build(self.task)
        return self.scores(name)

    def scores(self, name: str) -> Float64Array:
        return self.members[name].scores(self.held)

    def add_excerpts(self, rng: np.random.Generator) -> None:
        self.held, owners = holdout.excerpts(self.held, rng)
        self.truths = self.truths[owners]


def _untried(recipe: Recipe, task: Task) -> Selection:
    members = {name: recipe.members[name](task) for name in UNTRIED}
    scores = {name: member.scores(task.batch) for name, member in members.items()}
    weights = {
        name: UNTRIED[name] / typical_margin(evidence(own, task.batch.lengths))
        for name, own in scores.items()
    }
    scores = {name: holdout.as_if_unseen(own, task.labels) for name, own in scores.items()}
    return Selection(
        members, dict.fromkeys(recipe.members, 0.0) | weights, weights, {}, task.batch, task.labels, scores
    )
