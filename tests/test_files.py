"""No function that writes a file replaces one that it did not write, or one that was changed since."""

import pytest

import thmm_ext as te
from thmm_ext.speech import write_ctm, write_textgrid

WRITERS = {
    "model": lambda path, n, **options: te.save(te.Quantizer(n), path, **options),
    "textgrid": lambda path, n, **options: write_textgrid(path, [(0, n, "é")], **options),
    "ctm": lambda path, n, **options: write_ctm(path, {"a": [(0, n, "é")]}, **options),
}


@pytest.fixture(params=WRITERS)
def writer(request):
    return WRITERS[request.param]


@pytest.fixture(params=["directly", "through a link"])
def path(request, tmp_path):
    (real := tmp_path / "real").touch()  # as tempfile leaves one
    (tmp_path / "link").symlink_to(real)
    return real if request.param == "directly" else tmp_path / "link"


def test_its_own_unchanged_file_is_replaced(writer, path, tmp_path):
    writer(path, 2)
    writer(path, 3)
    writer(tmp_path / "fresh", 3)
    assert (tmp_path / "real").read_bytes() == (tmp_path / "fresh").read_bytes()


@pytest.mark.parametrize(
    "change",
    [lambda data: b'{"thmm_ext": 1}', lambda data: data + b"\n", lambda data: data.replace(b"2", b"4", 1)],
)
def test_any_other_file_needs_overwrite(writer, path, change):
    writer(path, 2)
    path.write_bytes(work := change(path.read_bytes()))
    with pytest.raises(FileExistsError, match=f"overwrite=True.*{path.name}"):
        writer(path, 3)
    assert path.read_bytes() == work and len(list(path.parent.iterdir())) == 2
    writer(path, 3, overwrite=True)
    assert path.read_bytes() != work


def test_a_read_only_file_is_never_replaced(writer, path):
    writer(path, 2)
    before = path.read_bytes()
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        writer(path, 3, overwrite=True)
    assert path.read_bytes() == before


def test_models_and_labels_do_not_replace_each_other(tmp_path):
    for first, second in ("model", "ctm"), ("textgrid", "model"):
        WRITERS[first](tmp_path / first, 2)
        with pytest.raises(FileExistsError):
            WRITERS[second](tmp_path / first, 2)
