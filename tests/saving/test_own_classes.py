import sys

import pytest
import torch

import thmm_ext as te
from tests.saving.examples import FILES, QUICK, OwnHMM, frames


class Learned(te.ConditionalEmission):
    built = 0

    def __init__(self):
        super().__init__(order=2)
        Learned.built += 1
        self.memory, self.output = torch.nn.GRU(2, 3, batch_first=True), torch.nn.Linear(3, 2)
        self.optimizer, self._cache = torch.optim.Adam(self.parameters()), {"scale": 2.0}

    def log_probability(self, X, past):
        mean = self.output(self.memory(past)[0][:, -1])
        return torch.distributions.Normal(mean, self._cache["scale"]).log_prob(X).sum(axis=1)

    def summarize(self, X, past, sample_weight):
        with torch.enable_grad():
            (-self.log_probability(X, past) @ sample_weight).backward()

    def from_summaries(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


def test_an_emission_with_a_network_loads_without_its_constructor_and_trains_on(tmp_path):
    X = frames()
    te.save(model := te.TemporalHMM([Learned()], **QUICK).fit(X), tmp_path / "model")
    built, loaded = Learned.built, te.load(tmp_path / "model")
    assert Learned.built == built
    assert loaded.fit(X).history == model.fit(X).history


def test_what_a_subclass_adds_is_kept_in_its_place(tmp_path):
    te.save(te.load(FILES / "own-classes.thmm"), tmp_path / "model")
    model = te.load(tmp_path / "model")
    assert type(model) is OwnHMM and model.note == "mine"
    assert model.get_buffer("extra").tolist() == [1, 1]


def test_a_class_that_is_not_imported_is_named_and_its_module_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "my_emissions.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    saved = type("Shift", (torch.nn.Linear,), {"__module__": "my_emissions"})
    te.save(saved(1, 2), tmp_path / "model")
    saved.__module__ = "gone"
    with pytest.raises(ValueError, match=r"model: .*'Shift' of the module 'my_emissions'.*classes="):
        te.load(tmp_path / "model")
    assert "my_emissions" not in sys.modules

    class Shift(torch.nn.Linear):
        pass

    assert type(te.load(tmp_path / "model", classes=[Shift])) is Shift


class Settings:
    def __setstate__(self, state):
        raise AssertionError("loading ran a method")


def test_any_other_class_must_be_given(tmp_path):
    settings = Settings()
    settings.rate = 3
    te.save(settings, tmp_path / "model")
    with pytest.raises(ValueError, match="'Settings'"):
        te.load(tmp_path / "model")
    assert te.load(tmp_path / "model", [Settings]).rate == 3


@pytest.mark.parametrize("code", [lambda x: x, torch.tanh, Settings, sys.stderr, iter([])], ids=type)
def test_what_cannot_be_saved_is_named_and_the_old_file_stays(code, tmp_path):
    te.save(model := te.TemporalHMM([te.AutoregressiveNormal()]), tmp_path / "model")
    before = (tmp_path / "model").read_bytes()
    model.distributions[0].link = code
    with pytest.raises(ValueError, match=r"model\.distributions\.0\.link"):
        te.save(model, tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
