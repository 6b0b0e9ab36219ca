"""Synthetic speech whose speaker, word and extent are known by construction."""

import wave

import numpy as np
from scipy import signal

RATE = 8000
VOWELS = {"a": (750, 1250, 2600), "i": (300, 2250, 3000), "u": (330, 850, 2300)}  # formants in Hz
SPEAKERS = {
    "ann": (215, 1.13),
    "bob": (105, 0.9),
    "cy": (150, 1.0),
    "di": (290, 1.25),
}  # pitch, formant scale


def syllable(vowel, speaker, rng, seconds=0.2):
    pitch, scale = SPEAKERS[speaker]
    n = round(seconds * RATE)
    cycles = np.cumsum(pitch * rng.uniform(0.96, 1.04) * np.linspace(1.03, 0.97, n)) / RATE
    x = signal.sawtooth(2 * np.pi * cycles) + 0.05 * rng.standard_normal(n)
    y = sum(signal.lfilter(*signal.iirpeak(f * scale, 7, RATE), x) for f in VOWELS[vowel])
    return y * signal.windows.tukey(n, 0.6) * 0.1 / y.std()


def say(vowels, speaker, rng):
    """The vowels one after another, over a faint hiss."""
    x = np.concatenate([syllable(vowel, speaker, rng) for vowel in vowels])
    return x + 3e-4 * rng.standard_normal(len(x))


def chatter(speaker, rng, syllables=4):
    return say(rng.permutation(list(VOWELS) * 4)[:syllables], speaker, rng)


def noise(kind, seconds, rng, level=0.003):
    n = round(seconds * RATE)
    t, white = np.arange(n) / RATE, rng.standard_normal(n)
    x = {
        "zeros": 0 * t,
        "hiss": white,
        "rumble": signal.lfilter([1], [1, -0.98], white),
        "hum": sum(np.sin(2 * np.pi * 50 * k * t + k) / k for k in (1, 2, 3, 5)),
    }[kind]
    return x * level / x.std() if x.any() else x


def padded(x, kind, rng, seconds=(1.3, 2.1)):
    return np.concatenate([noise(kind, seconds[0], rng), x, noise(kind, seconds[1], rng)])


def write(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.round(32767 * samples.clip(-1, 1)).astype("<i2").tobytes())
    return path
