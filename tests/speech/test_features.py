import dataclasses
import json

import kaldi_native_fbank as kaldi
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import savgol_filter

from thmm_ext.speech import FrontEnd


def noise(n):
    return np.random.default_rng(n).normal(0.02, 0.1, n).astype(np.float32)


@pytest.mark.parametrize(
    ("rate", "width", "n"),
    [(16_000, 400, 50_001), (8_000, 256, 8_039), (11_025, 276, 9_000), (8_000, 200, 200)],
)
def test_cepstra_are_kaldis(rate, width, n):
    options = kaldi.MfccOptions()
    framing = options.frame_opts
    framing.samp_freq, framing.frame_length_ms = rate, 1000 * (width + 0.1) / rate
    framing.dither, framing.snip_edges, framing.window_type = 0, True, "hamming"
    options.mel_opts.num_bins = 26
    peer = kaldi.OnlineMfcc(options)
    peer.accept_waveform(rate, np.pad(noise(n) * 32768, (0, width), "symmetric").tolist())
    peer.input_finished()
    ours = FrontEnd(rate, width / rate, delta_order=0, subtract_mean=False)(noise(n))
    assert_allclose(ours, [peer.get_frame(t) for t in range(round(n / (rate // 100) + 1e-9))], atol=3e-3)


def test_the_papers_front_ends():
    x = noise(16_000)
    speaker, phone = FrontEnd.speaker()(x), FrontEnd.phone()(x)
    assert (speaker.shape, phone.shape, phone.dtype) == ((200, 26), (100, 39), np.float32)
    assert speaker[:, 0].max() == 0
    assert_allclose(phone.mean(0), 0, atol=1e-4)
    assert_allclose(FrontEnd.speaker()(x / 4), speaker, atol=1e-3)


def test_deltas_are_slopes():
    frames = FrontEnd(subtract_mean=False)(noise(8_000))
    assert_allclose(
        frames[:, 13:], savgol_filter(frames[:, :26], 5, 1, deriv=1, axis=0, mode="nearest"), atol=1e-4
    )


@pytest.mark.parametrize("rate", [16_000, 22_050])
def test_a_click_lands_in_the_frame_for_its_time(rate):
    front_end = FrontEnd(rate, window=0.01)
    samples = np.zeros(30 * rate)
    samples[round(float(front_end.to_seconds(2900.5)) * rate)] = 1
    assert front_end(samples)[:, 0].argmax() == 2900
    assert np.array_equal(front_end.to_frames(front_end.to_seconds(np.arange(5000))), np.arange(5000))


def test_digital_silence_is_ordinary():
    assert np.array_equal(FrontEnd.speaker()(np.zeros(800)), np.zeros((10, 26)))


def test_files_integers_and_threads_agree(wav):
    whole = [np.round(noise(n) * 32768).astype(np.int16) for n in (900, 3000, 500)]
    paths = [wav(f"{i}.wav", x / 32768) for i, x in enumerate(whole)]
    for frames, x in zip(FrontEnd().many(paths, n_threads=3), whole, strict=True):
        assert np.array_equal(frames, FrontEnd()(x))


def test_settings_survive_json():
    front_end = FrontEnd.speaker(np.int64(11_025))
    assert FrontEnd(**json.loads(json.dumps(dataclasses.asdict(front_end)))) == front_end


@pytest.mark.parametrize("setting", [{"window": 25}, {"hop": 0}, {"n_cepstra": 27}, {"sample_rate": "16k"}])
def test_bad_settings(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        FrontEnd(**setting)
