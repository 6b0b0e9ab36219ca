import copy
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import thmm_ext as te
from tests.saving.examples import FILES
from thmm_ext.io import container

with tempfile.TemporaryDirectory() as folder:
    te.save(te.load(FILES / "temporal-hmm.thmm"), new := Path(folder, "model"))
    WHOLE, (HEADER, ARRAYS) = new.read_bytes(), container.read(new)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "speakers.thmm"


def refused(path, data, match=""):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=rf"speakers\.thmm: .*{match}"):
        te.load(path)


@settings(max_examples=300)
@given(st.integers(0, len(WHOLE) - 1), st.integers(0, 7))
def test_any_flipped_bit_or_cut_is_noticed(path, place, bit):
    refused(path, WHOLE[:place] + bytes([WHOLE[place] ^ 1 << bit]) + WHOLE[place + 1 :])
    refused(path, WHOLE[:place], "damaged")


@pytest.mark.parametrize(
    "data",
    [b"", b"hello", b"\xff" * 99, pickle.dumps([1]), safetensors.numpy.save({"weight": np.zeros(3)})],
    ids=len,
)
def test_a_foreign_file_is_called_one(path, data):
    refused(path, data, "not a thmm_ext model")


def test_added_bytes_a_newer_version_and_wrong_paths(path):
    refused(path, WHOLE + b"\n", "damaged")
    refused(path, WHOLE.replace(b'format\\":2', b'format\\":3'), "version 3.*Upgrade")
    for other in (path.parent, os.devnull):
        with pytest.raises(ValueError, match="folder or a device"):
            te.load(other)
    with pytest.raises(FileNotFoundError, match="absent"):
        te.load(path.with_name("absent"))
    with pytest.raises(ValueError, match=r"save\(model, path\)"):
        te.save(path, te.LinearDynamicModel(1))


@pytest.mark.parametrize(
    "tree",
    [
        ["object", "subprocess:Popen", {}],
        ["object", "thmm_ext.io.container:Path", {}],
        ["object", "thmm_ext.__main__:main", {}],
        ["object", "thmm_ext.training.em:History", {}],
        ["object", "a-later-kind", {}],
        ["object", "history", {"__class__": None}],
        ["record", "automaton", {}],
        ["enum", "history", "objective"],
        ["object", "ldm", {"factory": ["tuple", "fit", None]}],
        ["array", min(ARRAYS), "O", [1]],
        ["array", min(ARRAYS), "U0", [10**12]],
        ["objects", "O", [10**12]],
        ["list", ["array", min(ARRAYS)], ["array", min(ARRAYS)]],
        ["fraction", "1e999999999", None],
        ["same", 7],
    ],
    ids=str,
)
def test_a_header_cannot_ask_for_other_classes_or_more_memory(path, tree):
    container.write(path, {"model": tree}, ARRAYS, overwrite=True)
    refused(path, path.read_bytes())


def slots(tree):
    for key, inner in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(inner, dict | list):
            yield from slots(inner)


def outcome(path, tree):
    container.write(path, {"model": tree}, ARRAYS, overwrite=True)
    try:
        return te.load(path)
    except ValueError as error:
        return str(error)


@settings(max_examples=150)
@given(st.data())
def test_an_edited_header_with_a_right_checksum_loads_or_is_refused_in_our_words(path, data):
    places = list(slots(tree := copy.deepcopy(HEADER["model"])))
    (holder, key), (source, other) = (places[data.draw(st.integers(0, len(places) - 1))] for _ in range(2))
    holder[key] = data.draw(st.sampled_from([copy.deepcopy(source[other]), None, -1, 10**30, "", [], {}]))
    if isinstance(found := outcome(path, tree), str):
        assert found.startswith((f"{path}: this model file is damaged", f"{path}: it holds"))
    elif holder is not tree:  # whose own items say what the whole is
        assert isinstance(found, te.TemporalHMM)


def test_a_harmless_edit_loads(path):
    tree = copy.deepcopy(HEADER["model"])
    tree[2]["max_iter"] = 77
    assert outcome(path, tree).max_iter == 77
