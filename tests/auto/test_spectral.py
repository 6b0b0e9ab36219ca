import numpy as np
import pytest
import torch
from pytest import approx
from scipy import signal
from scipy.stats import multivariate_normal

import thmm_ext as te
from tests.voices import RATE, SPEAKERS, chatter, noise, padded, say
from thmm_ext._cepstra import to_power
from thmm_ext.classify.auto.spectral import augmentation
from thmm_ext.classify.auto.spectral.passband import Passband
from thmm_ext.classify.auto.spectral.ubm import AdaptedUBM
from thmm_ext.speech import AudioClassifier, FrontEnd

FRONT_END = FrontEnd.auto(RATE)
TELEPHONE = signal.butter(6, [300, 3400], "bandpass", fs=RATE, output="sos")
CHANGES = {
    "padded": lambda x, rng: padded(x, "hiss", rng),
    "noisy": lambda x, rng: x + noise("hiss", len(x) / RATE, rng, x.std() / 3),
    "softer": lambda x, rng: x / 30,
    "telephone": lambda x, rng: signal.sosfilt(TELEPHONE, x),
}


@pytest.fixture(scope="module")
def by_speaker():
    """From one recording of each."""
    rng, y = np.random.default_rng(0), list(SPEAKERS)[:3]
    return AudioClassifier(
        FRONT_END, te.auto(cepstra=True).fit([FRONT_END(chatter(k, rng, 12)) for k in y], y)
    )


@pytest.mark.parametrize("change", CHANGES)
def test_speakers_are_known_in_conditions_that_training_lacked(by_speaker, change):
    rng, y = np.random.default_rng(1), list(SPEAKERS)[:3] * 4
    assert by_speaker.predict([CHANGES[change](chatter(name, rng), rng) for name in y]) == y


def test_a_recordings_answer_does_not_depend_on_the_others(by_speaker, threads):
    rng = np.random.default_rng(2)
    X = [change(chatter("bob", rng), rng) for change in CHANGES.values()]
    together = by_speaker.verify(X)
    threads(2)
    assert np.vstack([by_speaker.verify([x]) for x in X]) == approx(together, abs=1e-2)


def test_words_are_told_by_their_order_and_a_new_one_is_enrolled():
    rng, words = np.random.default_rng(3), ["ai", "ia", "ua"]
    spoken = {word: [say(word, name, rng) for name in ("ann", "bob", "cy")] for word in words}
    classifier = te.auto(cepstra=True).fit(
        [FRONT_END(x) for word in words[:2] for x in spoken[word]], np.repeat(words[:2], 3)
    )
    model = AudioClassifier(FRONT_END, classifier).enroll(spoken["ua"], ["ua"] * 3)
    assert (
        model.predict([change(say(word, "cy", rng), rng) for change in CHANGES.values() for word in words])
        == words * 4
    )


def test_simulated_noise_is_like_noise_added_to_the_waveform():
    rng = np.random.default_rng(4)
    t = np.arange(10 * RATE) / RATE
    tone, hiss = 0.01 * np.sin(2 * np.pi * 700 * t), noise("hiss", 10, rng, 0.02)
    clean, added, real = (to_power(FRONT_END(x))[:900] for x in (tone, hiss, tone + hiss))
    simulated = augmentation.mixed(clean, added.mean(axis=0), rng, 1)
    assert np.log(simulated).mean(axis=0) == approx(np.log(real).mean(axis=0), abs=0.35)
    assert np.log(simulated).std() == approx(np.log(real).std(), rel=0.2)


@pytest.mark.parametrize("band", [Passband(), Passband(20, 104)])
def test_the_mixtures_ratio_is_that_of_its_marginal_gaussians(band):
    rng, labels, width = np.random.default_rng(5), np.arange(900) % 3, len(band.mask()) - 1
    frames = (rng.standard_normal((900, width)) + 0.2 * labels[:, None]).astype(np.float32)
    mixture = AdaptedUBM.fit(frames, labels, 1, 2, rng)  # so few components that each takes every frame
    inside, x, expected = band.mask()[:-1], frames[:7], np.zeros(3)
    for mean, covariance, offsets, shares in zip(
        mixture.means, mixture.covariances, mixture.offsets, mixture.log_shares, strict=True
    ):
        own = [
            multivariate_normal((mean + offset)[inside], covariance[inside][:, inside])
            .logpdf(x[:, inside])
            .mean()
            for offset in [torch.zeros(width), *offsets.float()]
        ]
        expected += (np.array(own[1:]) - own[0] + shares.numpy()) / 2
    assert mixture.ratios(x, np.array([7]), band)[0] == approx(expected, abs=1e-3)
    again = mixture.with_classes(frames[labels == 1], np.zeros(300, np.int64), 1).ratios(
        x, np.array([7]), band
    )
    assert again[0] == approx(expected[[0, 1, 2, 1]], abs=1e-2)
