import subprocess
import sys

import av
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.io import wavfile

from thmm_ext.speech import FrontEnd, audio, choose_sample_rate, class_corpus, read_audio, segment_corpus

OTHER_FILES = [("4.wma", "wmav2"), ("5.wv", "wavpack"), ("6.mov", "aac")]


def encode(path, codec, samples, rate, layout="stereo", **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(
            codec, rate=rate, layout=layout, options={"strict": "experimental", "b": "64k"}
        )
        channels = np.repeat(samples, av.AudioLayout(layout).nb_channels)
        frame = av.AudioFrame.from_ndarray(channels[None], "flt", layout)
        frame.rate, frame.pts = rate, 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize(("width", "channels"), [(1, 1), (2, 2), (3, 3), (4, 8), (2, 11)])
def test_pcm_gives_the_mean_of_its_channels(wav, width, channels):
    samples = np.random.default_rng(0).uniform(-0.9, 0.9, (70_000, channels))
    result = read_audio(wav("a.wav", samples, 22_050, width))
    assert (result.samples.dtype, result.sample_rate) == (np.float32, 22_050)
    assert_allclose(result.samples, samples.mean(1), atol=max(2.0 ** (-8 * width), 1e-6))


@pytest.mark.parametrize(
    ("name", "codec", "layout"),
    [
        ("a.flac", "flac", "stereo"),
        ("a.ogg", "vorbis", "stereo"),
        ("a.opus", "libopus", "mono"),
        ("a.mp3", "libmp3lame", "stereo"),
        ("a.m4a", "aac", "stereo"),
        ("b.m4a", "alac", "7.1(wide)"),
        ("a.wav", "pcm_f64le", "mono"),
        ("b.wav", "pcm_mulaw", "mono"),
    ],
)
def test_every_format_gives_the_tone_in_time(tmp_path, tone, name, codec, layout):
    result = read_audio(encode(tmp_path / name, codec, tone(48_000), 48_000, layout), 16_000)
    assert result.file_rate == 48_000
    assert_allclose(result.samples[1000:7000], tone()[1000:7000], atol=0.06)


@pytest.mark.parametrize("rate", [8_000, 11_025, 44_100])
def test_resampling_across_blocks(wav, tone, rate):
    samples = read_audio(wav("a.wav", tone(rate, 9), rate), 16_000).samples
    assert_allclose(samples[99:-99], tone(16_000, 9)[99:-99], atol=1e-3)


def test_the_rate_may_change_within_a_file(tmp_path, write, tone):
    parts = [
        encode(tmp_path / f"{rate}.aac", "aac", tone(rate, 2), rate, "mono") for rate in (16_000, 32_000)
    ]
    samples = read_audio(write("joined.aac", b"".join(part.read_bytes() for part in parts)), 8_000).samples
    assert len(samples) / 8_000 == pytest.approx(4, abs=0.2)


def test_joined_and_tagged_mp3s(tmp_path, write, tone):
    data = encode(tmp_path / "a.mp3", "libmp3lame", tone(16_000, 2), 16_000).read_bytes()
    assert len(read_audio(write("b.mp3", data + data + bytes(700))).samples) / 16_000 == pytest.approx(
        4, abs=0.3
    )


@pytest.mark.filterwarnings("error")
def test_a_tag_that_is_not_utf_8_and_a_format_other_than_wav_read_quietly(tmp_path, write, tone):
    data = encode(tmp_path / "a.wav", "pcm_s16le", tone(16_000, 1), 16_000).read_bytes()
    assert len(read_audio(write("b.wav", data.replace(b"Lavf", b"\xff\xfe\xe9f"))).samples) == 16_000
    assert len(read_audio(encode(tmp_path / "a.flac", "flac", tone(16_000, 1), 16_000)).samples) == 16_000


@pytest.mark.parametrize("order", "<>")
def test_sphere_named_wav(sphere, tone, order):
    assert_allclose(read_audio(sphere("SA1.WAV", order=order)).samples, tone(), atol=2**-16)


def test_sphere_compressed_with_shorten(sphere, tone):
    def rice(value, k):
        return "0" * (value >> k) + "1" + format(value % 2**k, f"0{k}b")

    whole = np.round(tone(8_000) * 32768).astype(int)
    # Type (16-bit), channels, block size, LPC order, means and skipped bytes; then unpredicted blocks.
    bits = "".join(rice(8, 2) + rice(value, 8) for value in (5, 1, 250, 0, 0, 0))
    for block in whole.reshape(-1, 250).tolist():
        bits += rice(0, 2) + rice(13, 3) + "".join(rice(2 * x if x >= 0 else -2 * x - 1, 14) for x in block)
    bits += rice(4, 2)
    bits += "0" * (-len(bits) % 32)
    payload = b"ajkg\x02" + int(bits, 2).to_bytes(len(bits) // 8)
    path = sphere("a.wav", 8_000, coding="pcm,embedded-shorten-v2.00", payload=payload)
    assert np.array_equal(read_audio(path).samples * 32768, whole)
    for length in range(len(payload) // 4, len(payload) - 500, 397):
        with pytest.raises(ValueError, match=r"cut short|cannot be read"):
            read_audio(sphere("a.wav", 8_000, coding="pcm,embedded-shorten-v2.00", payload=payload[:length]))
    with pytest.raises(ValueError, match=r"mu-law.*sph2pipe"):
        read_audio(sphere("a.wav", 8_000, coding="ulaw,embedded-shorten-v2.00", payload=payload))


def test_a_file_shorter_than_its_header_states_is_refused(tmp_path, sphere, write, tone):
    with pytest.raises(ValueError, match=r"cut short, and holds 0.25 s of the 0.5 s"):
        read_audio(sphere("a.sph", payload=bytes(8_000)))
    data = encode(tmp_path / "a.flac", "flac", tone(16_000, 2), 16_000).read_bytes()
    with pytest.raises(ValueError, match="cut short"):
        read_audio(write("b.flac", data[: data.rindex(b"\xff\xf8", 0, len(data) - 3_000)]))  # between frames


@pytest.mark.parametrize("rate", [16_000, 44_100])
@pytest.mark.parametrize(("name", "options"), [("a.mp3", {}), ("a.mp3", {"write_xing": "0"}), ("a.wav", {})])
def test_an_mp3_starts_on_time(tmp_path, tone, rate, name, options):
    samples = np.concatenate([np.zeros(rate // 2, np.float32), tone(rate)])
    found = read_audio(encode(tmp_path / name, "libmp3lame", samples, rate, "mono", **options)).samples
    assert np.argmax(found > 0.25) == pytest.approx(np.argmax(samples > 0.25), abs=2)


@pytest.mark.parametrize("name", ["a.opus", "a.webm"])
def test_opus_has_the_rate_of_its_header(tmp_path, write, tone, name):
    path = encode(tmp_path / name, "libopus", tone(8_000), 8_000, "mono")
    write("a.phn", "0 4000 a")
    assert segment_corpus(tmp_path)[0].labels.segments == [(0, 0.5, "a")]
    assert read_audio(path).file_rate == choose_sample_rate(iter([path])) == 8_000


@pytest.mark.parametrize("name", ["concat:a.wav", "pipe:0", "-", "100% [é] %d?.wav"])
def test_a_name_is_only_a_name(wav, tmp_path, monkeypatch, name):
    wav("a.wav", np.zeros(10))
    wav(name)
    monkeypatch.chdir(tmp_path)
    assert len(read_audio(name).samples) == 8_000


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile a.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.wav\n#EXT-X-ENDLIST\n",
    ],
)
@pytest.mark.parametrize("name", ["list.wav", "list.m3u8"])
def test_a_playlist_is_not_followed(wav, write, text, name):
    wav("a.wav")
    with pytest.raises(ValueError, match="cannot be read as audio"):
        read_audio(write(name, text))


def test_bad_recordings_get_one_line(tmp_path, wav, write):
    wavfile.write(tmp_path / "nan.wav", 8_000, np.full(900, np.nan, np.float32))
    wavfile.write(tmp_path / "huge.wav", 8_000, np.full(900, 1e300))
    for path, cause in [
        (tmp_path / "missing.wav", "no such file"),
        (tmp_path, "no such file"),
        (write("zero.wav", ""), "empty"),
        (wav("header.wav", np.zeros(0)), "empty"),
        (write("text.mp3", "not audio"), "audio"),
        (wav("short.wav", np.zeros(100)), "too short"),
        (wav("slow.wav", np.zeros(30_000), rate=1), "longer than 6 hours"),
        (tmp_path / "nan.wav", "NaN"),
        (tmp_path / "huge.wav", "huge"),
    ]:
        with pytest.raises(ValueError, match=cause) as caught:
            FrontEnd()(path)
        assert str(caught.value).startswith(f"{path}: ")
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.flac", "flac"), ("a.ogg", "vorbis")])
def test_damage_gives_samples_or_an_error(tmp_path, tone, monkeypatch, name, codec):
    monkeypatch.setattr(audio, "MAX_HOURS", 0.01)
    path = encode(tmp_path / name, codec, tone(16_000, 0.2), 16_000)
    clean, rng = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0)
    for _ in range(60):
        data = clean[: rng.integers(100, 2 * len(clean))].copy()
        data[rng.integers(rng.choice([60, len(data)]), size=2)] = rng.integers(256, size=2)
        path.write_bytes(data.tobytes())
        try:
            assert np.isfinite(FrontEnd()(path)).all()
        except ValueError as error:
            assert str(error).startswith(f"{path}: ")


def test_choosing_a_rate(wav):
    low, high, higher = (wav(f"{rate}.wav", rate=rate) for rate in (8_000, 16_000, 44_100))
    assert choose_sample_rate([higher]) == 16_000
    assert choose_sample_rate([low] + [high] * 5, "aaabbb") == 16_000  # one odd file
    assert choose_sample_rate([low, high] * 10) == 8_000
    assert choose_sample_rate([low] * 3 + [high] * 150, np.arange(153) // 3) == 8_000  # one odd class


def test_the_package_is_light():
    code = "import sys, thmm_ext.speech; print({'torch', 'sklearn', 'pomegranate', 'av'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        ("aac", "aac"),
        ("mp2", "mp2"),
        ("ac3", "ac3"),
        ("ts", "aac"),
        ("flv", "aac"),
        ("mpg", "mp2"),
        ("avi", "libmp3lame"),
    ],
)
def test_a_stream_that_states_no_delay_is_not_late(tmp_path, suffix, codec):
    sweep = (0.3 * np.sin(np.arange(16_000) ** 2 / 1e5)).astype(np.float32)
    samples = read_audio(encode(tmp_path / f"a.{suffix}", codec, sweep, 32_000, "mono")).samples
    assert np.correlate(samples[:8000], sweep[:4000]).argmax() == 0


def test_a_corpus_has_all_its_audio_whatever_the_suffix(tmp_path, wav, write, tone):
    expected = [wav("a/1.wav"), wav("a/2"), wav("a/3.snd")]
    expected += [encode(tmp_path / "a" / name, codec, tone(), 16_000) for name, codec in OTHER_FILES]
    write("a/1.wav.bak", expected[0].read_bytes())
    write("a/features.bin", np.random.default_rng(0).bytes(5000))
    write("a/README", "Recorded in May.")
    assert class_corpus(tmp_path)[0] == expected
    for path in expected:
        assert np.abs(np.fft.rfft(read_audio(path).samples, 16_000)).argmax() == pytest.approx(440, abs=1)
        write(f"a/{path.stem}.lab", f"0.0 0.4 take{path.stem}")
    assert [one.labels.transcript for one in segment_corpus(tmp_path)] == [[f"take{k}"] for k in range(1, 7)]


def test_audio_that_cannot_be_read_is_listed_so_that_reading_names_it(tmp_path, wav, write):
    expected = [wav("a/1.wav"), write("a/2.raw", bytes(900)), write("a/3.wma", "damaged")]
    write("a/1.raw", bytes(900))
    assert class_corpus(tmp_path)[0] == expected


def test_a_damaged_video_is_listed_so_that_it_fails_by_name(tmp_path, wav, write):
    expected = [wav("a/1.wav"), write("b/1.mov", bytes(500))]
    write("a/1.mkv", bytes(500))
    assert class_corpus(tmp_path)[0] == expected
