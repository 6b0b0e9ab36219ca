import wave

import numpy as np
import pytest


@pytest.fixture
def tone():
    def make(rate=16_000, seconds=0.5):
        return (0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)).astype(np.float32)

    return make


@pytest.fixture
def write(tmp_path):
    """Write text or bytes under tmp_path."""

    def make(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return make


@pytest.fixture
def wav(write, tone):
    """Write (samples,) or (samples, channels) as PCM with the standard library; by default a tone."""

    def make(name, samples=None, rate=16_000, width=2):
        samples = tone(rate) if samples is None else samples
        whole = np.round(samples.astype(float) * 2 ** (8 * width - 1) + 128 * (width == 1)).astype("<i4")
        path = write(name, b"")
        with wave.open(str(path), "wb") as file:
            file.setparams((samples.shape[1] if samples.ndim == 2 else 1, width, rate, 0, "NONE", ""))
            file.writeframes(whole.reshape(-1, 1).view(np.uint8)[:, :width].tobytes())
        return path

    return make


@pytest.fixture
def sphere(write, tone):
    def make(name, rate=16_000, order="<", coding="pcm", payload=None):
        whole = np.round(tone(rate) * 32768).astype(f"{order}i2")
        header = (
            f"NIST_1A\n   1024\nchannel_count -i 1\nsample_count -i {len(whole)}\nsample_rate -i {rate}\n"
            f"sample_n_bytes -i 2\nsample_byte_format -s2 {'01' if order == '<' else '10'}\n"
            f"sample_coding -s{len(coding)} {coding}\nend_head\n"
        )
        return write(name, header.ljust(1024).encode() + (payload or whole.tobytes()))

    return make
