"""Scaling log scores on held-out data, so that their softmax can be believed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax, softmax

from thmm_ext.classify.weights import fit_positive, loss, overconfidence, typical_margin
from thmm_ext.inference.batch import Float64Array, IndexArray

CHANCE = 4.0  # nats that fitting two numbers may gain on models that are right already
MODEST = 6.0  # nats; a few held-out sequences cannot show that a larger lead is earned


@dataclass(frozen=True)
class Calibration:
    """Scores are divided by `temperature * frames ** power`.

    A model that misses how frames depend on each other counts the same evidence again in each, so its
    overconfidence grows with a sequence's length.
    """

    temperature: float = 1.0
    power: float = 0.0

    def __call__(self, scores: Float64Array, lengths: IndexArray) -> Float64Array:
        return scores / (self.temperature * lengths[:, None] ** float(self.power))


def fit_calibration(
    scores: Float64Array, lengths: IndexArray, labels: IndexArray, log_priors: Any = 0.0, wary: bool = False
) -> Calibration:
    """The calibration of (items, classes) scores under which, with `log_priors`, the labels are likeliest.

    A `wary` one allows for errors too rare to have shown.
    """
    rows, usual = np.arange(len(labels)), float(np.exp(np.log(lengths).mean()))

    def calibration(values: Float64Array) -> Calibration:
        power = float(values[1] / (1 + values[1]))
        return Calibration(float(values[0]) / usual**power, power)

    def objective(values: Float64Array) -> float:
        logs = log_softmax(calibration(values)(scores, lengths) + log_priors, axis=1)
        return loss(np.exp(logs[rows, labels])) + (overconfidence(logs, labels) if wary else 0)

    # The loss is bounded, so it is flat far from the answer: the search must start near it.
    margin = typical_margin(scores) if scores.shape[1] > 1 else 1.0
    starts = [np.array([margin / lead, 1.0]) for lead in (4.0, 1.0, 0.25)]
    return calibration(fit_positive(objective, min(starts, key=objective), len(labels)))


def needed_calibration(
    scores: Float64Array, lengths: IndexArray, labels: IndexArray, log_priors: Any = 0.0
) -> Calibration:
    """`fit_calibration`, or none where the models' own posteriors are modest and do about as well."""
    fitted, rows = fit_calibration(scores, lengths, labels, log_priors, wary=True), np.arange(len(labels))
    plain, best = (
        loss(softmax(own(scores, lengths) + log_priors, axis=1)[rows, labels])
        for own in (Calibration(), fitted)
    )
    return Calibration() if plain < best + CHANCE and typical_margin(scores) < MODEST else fitted
