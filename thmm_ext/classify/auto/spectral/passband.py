"""Which bands of a recording hold its sound, and which were cut off by a filter or drowned by hum.

Models leave the others out. Training on filtered copies is no substitute: a model that must expect any
response in the lowest bands can no longer use them, and they tell much about a voice.
"""

import warnings
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

from thmm_ext._cepstra import N_BANDS
from thmm_ext.classify.auto.spectral.augmentation import Augmentation, band_passed, mixed, steady_noise
from thmm_ext.classify.auto.spectral.features import GROUP, STEP, Pieces, SpeakerFeatures
from thmm_ext.inference.batch import FloatArray

LOWS, HIGHS = (0, 10, 20, 30), (128, 120, 104, 88)
LOW_PRIORS, HIGH_PRIORS = (0.1, 0.2, 0.55, 0.15), (0.3, 0.4, 0.15, 0.15)  # of a recording that is limited
EXAMPLES, EXAMPLE_STEPS = 7000, 30
ODDS_ALONE, ODDS_WITH_HIGH_CUT = 5.0, 0.1  # that the lowest bands are cut, from which they are left out


class Passband(NamedTuple):
    """The bands from `low` up to `high`."""

    low: int = 0
    high: int = N_BANDS

    @classmethod
    def random(cls, rng: np.random.Generator) -> Self:
        return cls(int(rng.choice(LOWS, p=LOW_PRIORS)), int(rng.choice(HIGHS, p=HIGH_PRIORS)))

    def mask(self) -> np.ndarray:
        """Which of the speaker features lie inside."""
        inside = (np.arange(N_BANDS) >= self.low) & (np.arange(N_BANDS) < self.high)
        wide = inside.reshape(-1, GROUP).all(axis=1)
        return np.concatenate([inside, wide, wide, [True]])

    def imposed(self, power: FloatArray, rng: np.random.Generator) -> FloatArray:
        """`power` as it might be in a recording that has this passband."""
        low = self.low and self.low + int(rng.integers(-4, 6))
        # Any cut short of the next edge belongs to this one.
        above = min((edge for edge in HIGHS if edge > self.high), default=N_BANDS)
        high = int(rng.integers(self.high - 4, above - 2)) if self.high < N_BANDS else N_BANDS
        if low and rng.random() < 0.25:
            rumble = steady_noise(power, rng.uniform(0, 20), rng.uniform(1, 3), rng)
            power = mixed(power, rumble / (1 + (np.arange(N_BANDS, dtype=np.float32) / low) ** 6), rng, STEP)
            low = 0
        return band_passed(power, low, high, rng, STEP)


@dataclass
class PassbandDetector:
    """A perceptron with one hidden layer, from each band's mean and spread to the likeliest passband."""

    layers: list[tuple[FloatArray, FloatArray]]  # weights and biases
    passbands: list[Passband]

    @classmethod
    def fit(
        cls,
        pieces: Pieces,
        features: SpeakerFeatures,
        augmentation: Augmentation,
        rng: np.random.Generator,
    ) -> Self:
        parts = pieces.spectra
        statistics, bands = [], []
        for piece in rng.integers(len(parts), size=min(EXAMPLES, 600 + 10 * len(parts))):
            start = rng.integers(max(len(parts[piece]) - EXAMPLE_STEPS, 0) + 1)
            power = parts[piece][start : start + EXAMPLE_STEPS]
            bands.append(band := Passband.random(rng) if rng.random() < 0.5 else Passband())
            if rng.random() < 0.4:
                power = augmentation(power, rng, STEP)
            limited = power if band == Passband() else band.imposed(power, rng)
            statistics.append(_statistics(features(limited)))
        passbands = sorted(set(bands))
        network = MLPClassifier(64, alpha=0.01, learning_rate_init=4e-3, max_iter=60, random_state=0)
        with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            network.fit(np.array(statistics), [*map(passbands.index, bands)])
        return cls([*zip(network.coefs_, network.intercepts_, strict=True)], passbands)

    def __call__(self, features: FloatArray) -> Passband:
        (first, first_biases), (second, biases) = self.layers
        hidden = np.maximum(np.einsum("s,sh->h", _statistics(features), first) + first_biases, 0)
        posteriors = softmax(np.einsum("h,hb->b", hidden, second) + biases)
        lows, highs = np.transpose(self.passbands)
        high = max(HIGHS, key=lambda edge: posteriors[highs == edge].sum())
        # Many microphones lack the lowest bands by nature, so a cut there alone needs more proof.
        odds = ODDS_WITH_HIGH_CUT if high < N_BANDS else ODDS_ALONE
        if posteriors[lows > 0].sum() < odds * posteriors[lows == 0].sum():
            return Passband(0, high)
        return Passband(max(LOWS[1:], key=lambda edge: posteriors[lows == edge].sum()), high)


def _statistics(features: FloatArray) -> FloatArray:
    bands = np.einsum("tgb->tg", features[:, :N_BANDS].reshape(len(features), -1, 4)) / 4
    low, high = np.sort(bands, axis=0)[np.array([1, 5]) * len(bands) // 6]
    return np.concatenate([bands.mean(axis=0), high - low - 1])
