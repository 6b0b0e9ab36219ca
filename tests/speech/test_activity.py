from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.voices import RATE, chatter, noise, padded, write
from thmm_ext._cepstra import to_power
from thmm_ext.speech import FrontEnd, read_audio
from thmm_ext.speech.pauses import Timeline, shortened

KINDS = ["zeros", "hiss", "rumble", "hum"]
VOICE_ONLY = replace(FrontEnd.phone(RATE), listens_for="voice")


@settings(max_examples=25)
@given(
    st.sampled_from(KINDS), st.integers(50, 300), st.integers(50, 300), st.floats(-2, 0.5), st.integers(0, 99)
)
def test_the_voice_is_found_where_it_was_put(kind, before, after, gain, seed):
    rng = np.random.default_rng(seed)
    x = 10**gain * padded(chatter("cy", rng), kind, rng, (before / 100, after / 100))
    found = np.flatnonzero(VOICE_ONLY.analyze(x).activity.heard)
    assert abs(found[0] - before) <= 6 and abs(found[-1] - before - 79) <= 6 and len(found) >= 68


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("level", [1e-4, 0.2])
def test_steady_noise_has_no_voice_whatever_clicks_or_steps_it_has(kind, level):
    rng = np.random.default_rng(0)
    x = np.concatenate([noise(kind, 3, rng, level), noise(kind, 2, rng, level / 10)])
    x[5000] += 0.5
    assert not len(VOICE_ONLY.analyze(x).audible)


def test_rustles_are_bursts_but_no_voice_and_knocks_are_not_steady():
    rng = np.random.default_rng(7)
    floor, rustle = noise("hiss", 2, rng), np.zeros(2 * RATE)
    rustle[4000:6400] = noise("hiss", 0.3, rng, 0.02) * np.hanning(2400)
    knock = np.where(np.arange(2 * RATE) // 40 == 200, noise("hiss", 2, rng, 0.3), 0)
    for sound in (rustle, knock):
        assert not len(VOICE_ONLY.analyze(floor + sound).audible)
        heard, _, kind = FrontEnd.phone(RATE).analyze(floor + sound).activity
        assert kind == "bursts" and 0 < heard.sum() < 30
    heard = VOICE_ONLY.analyze(
        np.concatenate([floor + rustle, chatter("cy", rng), floor + rustle])
    ).activity.heard
    assert heard[205:275].all() and heard.sum() < 90


def test_a_long_cut_inside_a_sound_goes_to_the_silence_beside_it():
    heard = np.repeat([True, False, False], [12, 100, 8])
    kept = np.repeat([True, False, True], [12, 100, 8])
    assert Timeline(kept, heard).restored(np.array([[0, 14], [14, 20]])).tolist() == [[0, 12], [12, 120]]


def test_a_voice_is_found_in_noise_nearly_as_loud():
    rng = np.random.default_rng(1)
    x = padded(chatter("bob", rng), "zeros", rng, (1, 1))
    found = np.flatnonzero(
        VOICE_ONLY.analyze(x + noise("hiss", 2.8, rng, x[RATE:-RATE].std() / 2)).activity.heard
    )
    assert 95 <= found[0] <= 110 and 170 <= found[-1] <= 185


@pytest.mark.parametrize("kind", KINDS)
def test_silence_does_not_move_the_mean(kind):
    rng = np.random.default_rng(2)
    x, front_end = chatter("ann", rng, 12), FrontEnd.phone(RATE)
    longer = padded(x, kind, rng, (20, 0))
    ours, former = (
        np.abs(own(longer)[2010:-10] - own(x)[10:-10]).max()
        for own in (front_end, replace(front_end, silence="keep"))
    )
    assert ours < 1 and former > 10


@pytest.mark.parametrize("front_end", [FrontEnd.speaker(RATE), FrontEnd.auto(RATE)], ids=["speaker", "auto"])
def test_zeros_around_a_recording_change_no_frame(front_end):
    x = chatter("di", np.random.default_rng(3))
    assert np.array_equal(front_end(np.pad(x, (12_345, 6789))), front_end(x))


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_steady_sound_is_kept_and_the_silence_around_it_is_not(kind):
    rng = np.random.default_rng(4)
    engine = noise("rumble", 3, rng, 0.2) + noise("hiss", 3, rng, 0.05)
    assert abs(len(FrontEnd.speaker(RATE).analyze(padded(engine, kind, rng)).audible) - 300) <= 6


def test_the_spectrum_can_be_recovered_from_the_defaults_frames():
    t = np.arange(RATE) / RATE
    power = to_power(FrontEnd.auto(RATE)(0.1 * np.sin(2 * np.pi * 1000 * t)))[20:-20]
    # By Parseval: half of a 1,024-point transform of a sine under a Hann window of 640 samples.
    assert_allclose(power.sum(axis=1), 512 * 640 * 3 / 8 * (0.1 * 32768) ** 2 / 2, rtol=0.01)
    mel = 1127 * np.log1p(np.array([20, 1000, 4000]) / 700)
    assert (power.argmax(axis=1) == round(129 * (mel[1] - mel[0]) / (mel[2] - mel[0])) - 1).all()


def test_long_pauses_are_cut_and_times_come_back(tmp_path):
    rng = np.random.default_rng(5)
    x = np.concatenate([padded(chatter("cy", rng), "hiss", rng, (10, 5)), chatter("cy", rng)])
    found = shortened(write(tmp_path / "a.wav", x), VOICE_ONLY)
    assert 240 <= len(found.frames) <= 260
    assert np.array_equal(found.frames, VOICE_ONLY(tmp_path / "a.wav")[found.timeline.kept])


def test_a_silent_segment_takes_in_the_cut_beside_it_and_speech_does_not():
    kept, heard = (np.array([c == "x" for c in row]) for row in ("..xxxx..xx..", "....xx..xx.."))
    assert Timeline(kept, heard).restored(np.array([[0, 2], [2, 4], [4, 6]])).tolist() == [
        [0, 4],
        [4, 6],
        [8, 10],
    ]


@pytest.mark.parametrize(
    ("gains", "expected"), [((1, -1), 1), ((1, -0.6), 0.8), ((0, 1, -1, 1), 0.75), ((1, 0), 0.5)]
)
def test_channels_do_not_cancel(wav, gains, expected):
    x = padded(chatter("ann", rng := np.random.default_rng(6)), "zeros", rng, (9, 1))
    assert_allclose(read_audio(wav("a.wav", x[:, None] * gains)).samples, expected * x, atol=1e-4)
