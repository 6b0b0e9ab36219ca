"""The table of kinds against the classes. test_round_trip.py checks it against fitted objects."""

import dataclasses
import inspect

import pytest
from sklearn.base import BaseEstimator

import thmm_ext as te
from tests.saving.examples import FILES
from thmm_ext.io import container, format1, kinds
from thmm_ext.training.em import History


@pytest.mark.parametrize("tag", kinds.KINDS)
def test_a_row_names_its_class_and_every_declared_field(tag):
    kind = kinds.KINDS[tag]
    cls, attributes = kind.load_class(), set(kind.attributes.values())
    assert kinds.tag_of(cls) == tag
    assert not [field for field in kind.attributes if field.startswith("_")]
    if dataclasses.is_dataclass(cls):
        assert attributes >= {field.name for field in dataclasses.fields(cls)}
    elif issubclass(cls, tuple):
        assert attributes == set(cls._fields)
    elif issubclass(cls, BaseEstimator):
        assert attributes >= set(inspect.signature(cls).parameters)


def test_every_released_class_has_a_row():
    assert {*format1._TAGS.values(), *format1._CONVERTERS} <= {*kinds.KINDS, kinds.PLAIN}


def test_an_object_of_ours_with_no_row_is_refused_by_name(tmp_path):
    cls = type("Newer", (History,), {"__module__": "thmm_ext.training.em"})
    with pytest.raises(ValueError, match=r"model\[0\] is a Newer, which has no row"):
        te.save([cls()], tmp_path / "model")


def test_a_renamed_class_opens_files_of_both_formats(tmp_path, monkeypatch):
    te.save(before := te.load(FILES / "ldm.thmm"), tmp_path / "model")
    row = kinds.Kind(f"{__name__}:Progress", "objective=values frames stop_reason")
    monkeypatch.setitem(kinds.KINDS, "history", row)
    monkeypatch.setitem(kinds.TAGS, row.home, "history")
    for path in (FILES / "ldm.thmm", tmp_path / "model"):
        history = te.load(path).history
        assert type(history) is Progress and history.values == before.history.objective


class Progress:
    pass


def test_a_released_class_that_is_gone_reaches_a_converter_as_a_dict(monkeypatch):
    expected = te.load(FILES / "ldm.thmm").history.objective
    monkeypatch.setitem(format1._TAGS, "training.em:History", kinds.PLAIN)
    monkeypatch.setitem(format1._CONVERTERS, "ldm", lambda s: s | {"history": s["history"]["objective"]})
    assert te.load(FILES / "ldm.thmm").history == expected


def test_the_header_of_either_format_gives_the_whole_front_end(tmp_path):
    te.save(model := te.load(FILES / "audio-classifier.thmm"), tmp_path / "model")
    assert model.front_end.silence == "keep"
    for path in (FILES / "audio-classifier.thmm", tmp_path / "model"):
        assert container.read(path)[0]["audio"]["front_end"] == dataclasses.asdict(model.front_end)
