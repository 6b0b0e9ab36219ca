"""What `clone`, `get_params`, `set_params` and the copy that training works on keep, and what they drop."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from pomegranate.distributions import Normal
from pomegranate.gmm import GeneralMixtureModel
from sklearn.base import clone

import thmm_ext as te
from tests.parameters.kinds import MODELS, data

H = te.TemporalHMM
STATES = np.repeat(np.tile([0, 1], 8), 25)
X = [np.random.default_rng(0).normal(20 * STATES)[:, None]]
MEANS = [X[0][k == STATES].mean() for k in (0, 1)]


def normal(mean, **options):
    return Normal([float(mean)], [1.0], "diag", **options)


class Shifted(torch.nn.Module):
    """A unit Gaussian in plain numbers."""

    def __init__(self, mean):
        super().__init__()
        self.mean, self.label, self.sums = mean, "first", np.zeros(2)

    def residual(self, X):
        return X[:, 0] - self.mean

    def log_probability(self, X):
        return -0.5 * (self.residual(X) ** 2 + np.log(2 * np.pi))

    def summarize(self, X, sample_weight):
        self.sums = self.sums + np.array([sample_weight.sum(), sample_weight @ X[:, 0]])

    def from_summaries(self):
        self.mean, self.sums = self.sums[1] / self.sums[0], np.zeros(2)


class Stepped(Shifted):
    def __init__(self, mean):
        super().__init__(torch.nn.Parameter(torch.tensor(mean, dtype=torch.float64)))
        self.optimizer = torch.optim.SGD([self.mean], lr=0.1, momentum=0.5)

    def from_summaries(self):
        self.mean.grad, self.sums = self.mean.detach() - self.sums[1] / self.sums[0], np.zeros(2)
        self.optimizer.step()


@pytest.mark.parametrize("change", [{"inertia": 0.5}, {"frozen": False}, {"covariance_type": "diag"}, None])
def test_set_params_keeps_the_states_that_a_user_put_in(change):
    model = H.gaussian(2)
    model.distributions[0] = normal(7, frozen=True)
    model.set_params(**change or model.get_params()).fit(X)
    assert model.distributions[0].means.item() == 7
    with pytest.raises(ValueError, match=r"n_states .* would lose distributions\.0\.means"):
        model.set_params(n_states=3)


def test_set_params_hands_on_what_the_factory_does():
    assert H.gaussian(2, 2).set_params(inertia=0.25).distributions[1].inertia == 0.25
    assert H.discrete(2, 3, temporal=False).set_params(smoothing=4).distributions[1].pseudocount == 4


def test_a_clone_keeps_edits_to_an_emission_and_drops_what_it_learned():
    model = H([Shifted(1.0), Shifted(9.0)]).fit(X)
    model.distributions[0].label = "second"
    first = clone(pickle.loads(pickle.dumps(model))).distributions[0]
    assert (first.mean, first.label) == (1.0, "second")
    model.distributions[0].mean = 3.0
    assert [state.mean for state in clone(model).distributions] == [3.0, 9.0]


def test_an_edit_of_any_type_does_not_come_between_the_two_steps():
    model = H([Shifted(1.0), Shifted(9.0)])
    model.summarize(X)
    model.distributions[0].label = "second"
    with pytest.raises(ValueError, match="edited after summarize"):
        model.from_summaries()
    model = H([normal(0), normal(20)])
    model.summarize(X)
    model.distributions[1] = model.distributions[0]
    with pytest.raises(ValueError, match="edited after summarize"):
        model.from_summaries()


def test_a_lambda_over_self_follows_the_copy():
    class Closed(Shifted):
        def __init__(self, mean):
            super().__init__(mean)
            self.residual = lambda X: X[:, 0] - self.mean

    model = H([Closed(-5.0), Closed(5.0)]).fit(X)
    assert_allclose([state.mean for state in model.distributions], MEANS)
    twin = copy.deepcopy(model)
    model.distributions[0].mean = 100.0
    assert twin.score(X) == pytest.approx(model.history.objective[-1], abs=0.01)


def test_the_callers_references_hold_through_a_fit():
    state = Stepped(1.0)
    optimizer, state.notes = state.optimizer, (notes := {})
    model = H([state, Stepped(19.0)], max_iter=2).fit(X)
    assert state.notes is notes and (reached := state.mean.item()) < 1
    assert clone(model).fit(X).distributions[0].mean.item() == reached
    optimizer.param_groups[0]["lr"] = 0
    assert model.fit(X).distributions[0].mean.item() == reached


def test_an_attribute_that_was_deleted_is_not_saved(tmp_path):
    model = H([Shifted(1.0), Shifted(9.0)])
    model.distributions[0].note = lambda: None
    del model.fit(X).distributions[0].note
    te.save(model, tmp_path / "model")
    assert clone(te.load(tmp_path / "model", classes=[Shifted])).distributions[0].mean == 1.0


def test_what_was_learned_before_a_freeze_is_dropped_after_the_thaw():
    model = H.gaussian(2, random_state=0).fit(X).freeze().fit(X)
    assert clone(model).score(X) == model.score(X)
    assert clone(model.unfreeze()).distributions[0].means is None


def test_get_params_shares_nothing_with_a_trained_model():
    model = H([normal(1), normal(9)]).fit(X)
    assert [state.means.item() for state in model.get_params()["distributions"]] == [1, 9]
    H(**model.get_params()).fit([X[0] + 5])
    assert_allclose([state.means.item() for state in model.distributions], MEANS)


@pytest.mark.parametrize(
    ("name", "options"),
    [("durations", {"max_duration": 3}), ("edges", {"edges": [[0.8, 0.1], [0.1, 0.8]], "ends": [0.1, 0.1]})],
)
def test_a_frozen_table_is_cloned_with_the_rest_of_its_rows(name, options):
    model = H([normal(0), normal(20)], **options).fit(X)
    getattr(model, name).frozen = True
    assert torch.equal(getattr(clone(model).fit(X), name), getattr(model, name))


def test_settings_can_be_assigned():
    model = H.gaussian(2, topology="left-right", random_state=0)
    model.topology = "ergodic"
    assert model.fit(X).score(X) == H.gaussian(2, random_state=0).fit(X).score(X)
    model.frozen, edges = True, model.edges.clone()
    assert torch.equal(model.fit([X[0][::5]]).edges, edges)


def test_old_sums_inside_an_emission_are_not_trained_on():
    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = normal(0)
            self.log_probability, self.summarize = self.inner.log_probability, self.inner.summarize
            self.from_summaries = self.inner.from_summaries

    (state := Wrapped()).inner.summarize(torch.full((100, 1), 50.0))
    H([state], max_iter=1).fit(X)
    assert state.inner.means.item() == pytest.approx(X[0].mean())


def test_a_clone_of_a_mixture_whose_components_were_all_edited():
    mixture = GeneralMixtureModel([Normal(covariance_type="diag") for _ in range(2)])
    model = H([mixture], random_state=0).fit(X)
    for component in mixture.distributions:
        component.means.data += 1
        component.covs.data += 1
    assert_allclose(clone(model).fit(X).distributions[0].priors, [0.5, 0.5])


def test_a_clone_whose_initial_was_edited_knows_its_features():
    frames, model = data("own"), MODELS["own"]()
    for state in model.fit(frames).distributions:
        for name, tensor in state.named_parameters():
            tensor.data += 0.1 * name.endswith(("means", "covs"))
    assert clone(model).fit(frames).d == 2


def test_a_new_learning_rate_is_cloned_without_what_was_learned():
    model = H([Stepped(1.0), Stepped(19.0)], max_iter=2).fit(X)
    model.distributions[0].optimizer.param_groups[0]["lr"] = 0.001
    state = clone(model).distributions[0]
    assert (state.mean.item(), state.optimizer.param_groups[0]["lr"], state.optimizer.state) == (1, 0.001, {})


def test_an_edit_through_a_property_is_cloned():
    class Private(Shifted):
        mean = property(lambda self: self._mean, lambda self, value: setattr(self, "_mean", value))

    model = H([Private(1.0), Private(9.0)]).fit(X)
    model.distributions[0].mean = 3.0
    assert [state.mean for state in clone(model).distributions] == [3.0, 9.0]
