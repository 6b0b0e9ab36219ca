"""Recordings as people make them: padded, noisy, filtered, reverberant and compressed.

Everything here works on the waveform, and shares no code with the augmentation that training uses.
"""

import io
from collections.abc import Callable, Sequence

import av
import numpy as np
from scipy import signal

Condition = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))


def coloured(n: int, exponent: float, rng: np.random.Generator) -> np.ndarray:
    """Noise of unit power whose density falls as frequency ** -exponent: 0 is white, 1 pink and 2 brown."""
    spectrum = np.fft.rfft(rng.standard_normal(n))
    noise = np.fft.irfft(spectrum * np.maximum(np.fft.rfftfreq(n), 0.005) ** (-exponent / 2), n)
    return noise / rms(noise)


def hum(n: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Mains hum of unit power: 50 or 60 Hz and its first harmonics."""
    orders = np.arange(1, 12)[:, None]
    phases = 2 * np.pi * (rng.choice([50, 60]) * orders * np.arange(n) / rate + rng.random(orders.shape))
    tones = (np.sin(phases) / orders).sum(axis=0)
    return tones / rms(tones)


def room_noise(n: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Hiss or rumble with some hum, of unit power, whose level drifts by a decibel or two."""
    noise = coloured(n, rng.uniform(0, 2), rng) + rng.uniform(0, 1) * hum(n, rate, rng)
    noise *= 1 + 0.15 * np.sin(2 * np.pi * (rng.uniform(0.1, 1) * np.arange(n) / rate + rng.random()))
    return noise / rms(noise)


def babble(n: int, talkers: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Six people at once, of unit power."""
    voices = (talkers[i] / rms(talkers[i]) for i in rng.integers(len(talkers), size=6))
    noise = sum(np.resize(np.roll(voice, rng.integers(len(voice))), n) for voice in voices)
    return noise / rms(noise)


def reverberated(x: np.ndarray, seconds: float, rate: int, rng: np.random.Generator) -> np.ndarray:
    """In a room whose echoes fall by 60 dB in `seconds`, and hold as much energy as the direct sound."""
    t = np.arange(round(seconds * rate)) / rate
    response = rng.standard_normal(len(t)) * 10 ** (-3 * t / seconds)
    response /= np.linalg.norm(response)
    response[0] = 1
    y = signal.fftconvolve(x, response)
    return y * rms(x) / rms(y[: len(x)])


def compressed(x: np.ndarray, rate: int, codec: str, container: str, bits: int) -> np.ndarray:
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, layout="mono", bit_rate=bits)
        frame = av.AudioFrame.from_ndarray(x.astype(np.float32)[None], "flt", "mono")
        frame.rate = rate
        output.mux([*stream.encode(frame), *stream.encode(None)])
    with av.open(io.BytesIO(file.getvalue())) as source:
        resampler = av.AudioResampler("flt", "mono", rate)
        frames = [part for frame in [*source.decode(audio=0), None] for part in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def conditions(rate: int, talkers: Sequence[np.ndarray]) -> dict[str, Condition]:
    """Each condition by name. A ratio in dB is of the mean power of the whole recording to the noise's."""
    telephone = signal.butter(4, [300, 3400], "bandpass", fs=rate, output="sos")

    def padded(x: np.ndarray, rng: np.random.Generator, level: float) -> np.ndarray:
        before, after = (rng.uniform(0.5, 3, 2) * rate).astype(int)
        noise = level * room_noise(before + after, rate, rng)
        return np.concatenate([noise[:before], x, noise[before:]])

    def noisy(ratio: float, make: Callable[[int, np.random.Generator], np.ndarray]) -> Condition:
        return lambda x, rng: x + rms(x) * 10 ** (-ratio / 20) * make(len(x), rng)

    def across_a_room(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        y = padded(reverberated(x, 0.3, rate, rng), rng, 0)
        return 0.2 * (y + rms(x) * 10 ** (-20 / 20) * room_noise(len(y), rate, rng))

    def microphone(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Three resonances, a change of level, and an overdriven input."""
        for centre in rng.uniform(200, 0.45 * rate, 3):
            x = x + rng.uniform(-0.7, 2) * signal.lfilter(*signal.iirpeak(centre, 3, rate), x)
        return rng.uniform(0.05, 0.5) * np.tanh(1.5 * x / np.abs(x).max())

    return {
        "clean": lambda x, rng: x,
        "padded with zeros": lambda x, rng: padded(x, rng, 0),
        "padded with room noise": lambda x, rng: padded(x, rng, rms(x) * 10 ** -rng.uniform(1.25, 2.5)),
        "white noise, 20 dB": noisy(20, lambda n, rng: coloured(n, 0, rng)),
        "white noise, 10 dB": noisy(10, lambda n, rng: coloured(n, 0, rng)),
        "300 to 3,400 Hz": lambda x, rng: signal.sosfilt(telephone, x),
        "reverberation, 0.4 s": lambda x, rng: reverberated(x, 0.4, rate, rng),
        "babble, 15 dB": noisy(15, lambda n, rng: babble(n, talkers, rng)),
        "hum, 10 dB": noisy(10, lambda n, rng: hum(n, rate, rng)),
        "Opus, 8 kbit/s": lambda x, rng: compressed(x, rate, "libopus", "ogg", 8000),
        "a resonant, overdriven microphone": microphone,
        "across a noisy room, padded": across_a_room,
    }
