"""The default: classifiers that choose their models, sizes and weights from the training data alone."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from thmm_ext.classify.auto_members import MEMBERS, Member, Task
from thmm_ext.classify.auto_weights import fit_weights, folds
from thmm_ext.classify.decoder_search import Search
from thmm_ext.classify.neural import NeuralScorer
from thmm_ext.classify.segment import SegmentClassifier
from thmm_ext.classify.segment_split import Labelled
from thmm_ext.classify.sequence_base import ScoringClassifier, class_priors, distinct, positions, read_labels
from thmm_ext.classify.sequence_data import checked_source
from thmm_ext.classify.weights import typical_margin
from thmm_ext.emissions.probabilities import log
from thmm_ext.inference import arguments
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.validation import as_batch
from thmm_ext.models.mgram import MGram
from thmm_ext.models.temporal_hmm import TemporalHMM

MOST_TRIGRAM_LABELS = 150  # its table grows with their cube
FEWEST_HELD = 4
AMPLE = 100_000  # frames, from which the frame network gains so much by full training that its trial misleads
# With fewer sequences to try models on, these lead by so many nats on their own training data.
UNTRIED = {"mixture": 1.0, "full-hmm": 3.0}
WORST = 1e4  # nats a frame; one model's veto must leave the others a say


def auto(segments: bool = False, *, cepstra: bool = False, random_state: Any = 0) -> Any:
    """Our best recipe, as an unfitted scikit-learn estimator.

    For audio, take the features from `speech.FrontEnd.auto(sample_rate, segments)` and pass `cepstra=True`.

    Parameters
    ----------
    segments : False gives an `AutoClassifier`, with a label for each sequence. True gives a
        `SegmentClassifier`, with a label for each segment of an utterance, which a `Decoder` takes too.
    cepstra : whether a frame is a log energy followed by cepstra in order. Otherwise nothing is assumed of
        the features. Segments are treated alike either way.
    random_state : the seed of everything.
    """
    if not segments:
        return AutoClassifier(cepstra=cepstra, random_state=random_state)
    hmm = TemporalHMM.gaussian(3, 20, topology="left-right", temporal=False, max_iter=15)
    return AutoSegmentClassifier(
        {"network": NeuralScorer(random_state=None), "gmm-hmm": hmm}, random_state=random_state
    )


class AutoSegmentClassifier(SegmentClassifier):
    """Recognises under a trigram of labels. Given the boundaries, the network sees the neighbours itself."""

    def _count(self, train: Labelled, smoothing: float) -> None:
        super()._count(train, smoothing)
        n, transcripts = len(self.classes_), train.transcripts
        wanted = self.recognition and self.order == 2 and n <= MOST_TRIGRAM_LABELS
        self.trigram_ = MGram.estimate(transcripts, n, 3, smoothing or 1.0) if wanted else None

    def _search(self) -> Search:
        return replace(super()._search(), language=self.trigram_ or self.language_)


class AutoClassifier(ScoringClassifier):
    """Tries six kinds of model on held-out sequences, and combines those that help.

    Parameters
    ----------
    cepstra, random_state : as in `auto`.
    priors : None for the classes' shares of the training data, "uniform", or one number a class.

    Attributes
    ----------
    weights_ : the weight of each kind of model, by name. Only those above 0 are in `members_`.
    held_out_errors_ : each one's error rate in the trial, which is harder than new data usually is.
    """

    def __init__(self, *, cepstra: bool = False, priors: Any = None, random_state: Any = 0) -> None:
        self.cepstra = cepstra
        self.priors = priors
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Train on sequences `X` with labels `y`. If training fails, nothing changes."""
        batch = as_batch(X)
        classes = distinct(labels := read_labels(y, len(batch)))
        codes, rng = positions(labels, classes), arguments.generator(self.random_state)
        priors = class_priors(self.priors, classes, np.bincount(codes).astype(np.float64))
        task = Task(batch, codes, bool(self.cepstra), int(rng.integers(2**30)))
        held = folds(batch, codes, rng) if len(classes) > 1 else []
        weights, errors = dict.fromkeys(MEMBERS, 0.0), {}
        if sum(map(len, held)) >= FEWEST_HELD:
            scores = np.concatenate([_trial(task, rows) for rows in held], axis=1)
            truths = codes[np.concatenate(held)]
            found = fit_weights(scores, log(np.bincount(codes) / len(codes)), truths)
            weights = dict(zip(MEMBERS, found.tolist(), strict=True))
            if len(batch.frames) >= AMPLE:
                weights["frame-network"] *= 2
            errors = dict(zip(MEMBERS, (scores.argmax(axis=2) != truths).mean(axis=1).tolist(), strict=True))
            members = {name: MEMBERS[name](task) for name, weight in weights.items() if weight}
        else:
            members = {name: MEMBERS[name](task) for name in UNTRIED}
            for name, member in members.items():
                weights[name] = UNTRIED[name] / typical_margin(_evidence(member, batch))
        self.members_, self.weights_, self.held_out_errors_ = members, weights, errors
        self.classes_, self.class_prior_ = classes, priors
        self.n_features_in_, self.columns_ = batch.n_features, batch.columns
        return self

    def _log_scores(self, X: Any) -> Float64Array:
        check_is_fitted(self, "members_")

        def scores(batch: Batch) -> Float64Array:
            total = np.tile(log(self.class_prior_), (len(batch), 1))
            return sum(
                (self.weights_[name] * _evidence(m, batch) for name, m in self.members_.items()), total
            )

        return np.vstack(list(checked_source(X, self.n_features_in_, self.columns_).map(scores)))


def _trial(task: Task, held: IndexArray) -> Float64Array:
    """(models, held-out sequences, classes), from models trained on the other sequences."""
    rest = np.setdiff1d(np.arange(len(task.labels)), held)
    trial, unseen = (
        task._replace(batch=task.batch.take(rest), labels=task.labels[rest], trial=True),
        task.batch.take(held),
    )
    return np.array([_evidence(build(trial), unseen) for build in MEMBERS.values()])


def _evidence(member: Member, batch: Batch) -> Float64Array:
    """Frames are far from independent, so evidence is taken to grow with the root of their number."""
    return np.fmax(member.scores(batch), -WORST) * np.sqrt(batch.lengths)[:, None]
