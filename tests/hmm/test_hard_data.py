"""Fill values, states of very different widths, and labels or modes that could pass for something else."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from pomegranate.distributions import LogNormal, Normal
from scipy import stats
from sklearn.pipeline import make_pipeline
from torch.utils.data import DataLoader, TensorDataset

import thmm_ext as te

H = te.TemporalHMM
NOISE, QUARTER = np.random.default_rng(0).normal(size=(10, 100, 1)), (np.arange(100) // 25)[:, None]
LABELS = np.arange(10) // 5


def variances(model):
    return np.sort([state.covs.item() for state in model.distributions])


@pytest.mark.parametrize("wild", [999_999, 1e20, 9.97e36])
@pytest.mark.parametrize("cls", [H, te.TemporalGMM])
def test_a_fill_value_gets_a_state_of_its_own(cls, wild):
    X = NOISE + 6 * (QUARTER % 2)
    X[3, 40] = wild
    means = np.sort([state.means.item() for state in cls.gaussian(3, random_state=0).fit(X).distributions])
    assert_allclose(means, [0, 6, wild], rtol=1e-6, atol=0.15)


@pytest.mark.parametrize("wild", [1e9, 1e20])
def test_a_fill_value_widens_one_state_of_a_chain(wild):
    X = NOISE + 6 * QUARTER
    X[3, 40] = wild
    found = variances(H.gaussian(4, topology="left-right", random_state=0).fit(X))
    assert found[0] < 1.3 and found[2] < 11  # two neighbouring levels in one state have a variance of 10


@pytest.mark.parametrize("covariance_type", ["diag", "full"])
def test_a_quiet_state_beside_a_very_wide_one(covariance_type):
    X = np.where(QUARTER < 2, NOISE, 1e5 * NOISE + 1e6)
    model = H.gaussian(2, covariance_type=covariance_type, random_state=0).fit(X)
    assert_allclose(variances(model), [X[:, :50].var(), X[:, 50:].var()], rtol=1e-6)


def test_walks_of_two_features_at_distant_levels():
    X = np.random.default_rng(0).normal(size=(6, 200, 2)).cumsum(axis=1) + 1e8 * np.arange(6)[:, None, None]
    covs = H([te.AutoregressiveNormal(1)]).fit(X).distributions[0].covs
    assert_allclose(covs, np.diff(X, axis=1).var(axis=(0, 1)), rtol=0.02)


def test_labels_are_not_taken_for_weights():
    class Mine(H):
        @torch.no_grad()
        def fit(self, X, sample_weight=None):
            return super().fit(X, sample_weight=sample_weight)

    X = torch.tensor(NOISE + 20 * LABELS[:, None, None])
    piped = make_pipeline(Mine([Normal()])).fit(X, LABELS)[-1]
    loaded = H([Normal()]).fit(DataLoader(TensorDataset(X), batch_size=4))
    assert_allclose([model.distributions[0].means.item() for model in (piped, loaded)], X.mean())
    with pytest.raises(ValueError, match="may be labels"):
        H([Normal()]).fit(DataLoader(TensorDataset(X, torch.tensor(LABELS)), batch_size=4))


def test_a_subclass_of_lognormal_is_a_density_of_x():
    class Mine(LogNormal):
        def from_summaries(self):
            super().from_summaries()

    assert H([Mine([0.0], [1.0], "diag")]).score([[[5.0]]]) == pytest.approx(stats.lognorm(1).logpdf(5))


def test_scoring_leaves_dropout_and_batch_statistics_alone():
    layers = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Dropout(), torch.nn.Linear(1, 1))
    model = H([layers])
    assert model.score(NOISE[:1]) + model.score(NOISE[1:]) == pytest.approx(model.score(NOISE))
    assert layers.training and layers[0].num_batches_tracked == 0
