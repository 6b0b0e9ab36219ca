"""TemporalHMM with explicit durations, against the plain HMM and against enumeration."""

import pickle
from itertools import groupby, pairwise, product

import numpy as np
import pytest
from pomegranate.distributions import Normal
from pytest import approx
from scipy.stats import norm
from sklearn.base import clone

from thmm_ext.inference import chunks
from thmm_ext.inference.hsmm import chain as hsmm
from thmm_ext.models.gmm import TemporalGMM
from thmm_ext.models.hmm.model import TemporalHMM

EDGES = np.array([[0.7, 0.2, 0.1], [0.1, 0.5, 0.4], [0.3, 0.1, 0.6]])
DURATIONS = np.array([[0.1, 0.2, 0.7], [0.0, 1.0, 0.0], [0.5, 0.0, 0.5]])
CHAINS = {
    "open": {"edges": EDGES, "starts": [0.5, 0.25, 0.25]},
    "ends": {"edges": 0.75 * EDGES, "starts": [0.5, 0.25, 0.25], "ends": [0.25] * 3},
    "left-right": {"topology": "left-right"},
    "absorbing": {"edges": [[0.5, 0.5, 0], [0, 0.75, 0.25], [0, 0, 1]], "starts": [1, 0, 0]},
}


def normals(*means):
    return [Normal(np.array([mean], float), np.ones(1), covariance_type="diag") for mean in means]


def states(kind):
    if kind == "plain":
        return normals(0, 2, 4)
    codebook, edges = normals(0, 3), [[[0.9, 0.1], [0.2 + j / 4, 0.8 - j / 4]] for j in range(3)]
    built = [
        TemporalGMM(codebook if kind == "shared" else normals(j, j + 2), edges[j], [0.5, 0.5])
        for j in range(3)
    ]
    return [*built[:2], *normals(4)] if kind == "mixed" else built


@pytest.mark.parametrize("kind", ["plain", "mixed", "shared"])
@pytest.mark.parametrize("chain", CHAINS)
def test_geometric_durations_are_the_plain_hmm(kind, chain):
    X = [np.random.default_rng(n).normal(2, 2, (n, 1)) for n in (1, 2, 9, 30)]
    options = {"shared": kind == "shared", "smoothing": 0, "max_iter": 1, **CHAINS[chain]}
    plain, timed = TemporalHMM(states(kind), **options), TemporalHMM(states(kind), max_duration=4, **options)
    for method in ("log_probability", "best_path_log_probability", "predict_proba", "viterbi", "forward"):
        for ours, theirs in zip(getattr(timed, method)(X), getattr(plain, method)(X), strict=True):
            assert ours.numpy() == approx(theirs.numpy(), rel=1e-9, abs=1e-12)
    assert timed.forward_backward(X)[0].numpy() == approx(plain.forward_backward(X)[0].numpy())
    stream = timed.stream()
    stream.update(X[3][:11]), stream.update(X[3][11:])
    assert stream.log_probability == approx(plain.log_probability(X)[3].item())
    for ours, theirs in zip(
        timed.fit(X).distributions.parameters(), plain.fit(X).distributions.parameters(), strict=True
    ):
        assert ours.numpy() == approx(theirs.numpy())
    assert timed.edges.exp().numpy() == approx(plain.edges.exp().numpy())


def path_probability(path, closed):
    """A product over runs, of which the last may be cut short unless the model has ends."""
    runs = [(state, len(list(run))) for state, run in groupby(path)]
    edges = 0.75 * EDGES if closed else EDGES
    last, length = runs[-1]
    final = DURATIONS[last, length - 1 : length].sum() * 0.25 / (1 - edges[last, last])
    probability = [0.5, 0.25, 0.25][path[0]] * (final if closed else DURATIONS[last, length - 1 :].sum())
    for (i, length), (j, _) in pairwise(runs):
        probability *= DURATIONS[i, length - 1 : length].sum() * edges[i, j] / (1 - edges[i, i])
    return probability


@pytest.mark.parametrize("chain", ["open", "ends"])
def test_given_durations_match_enumeration(chain):
    x, paths = np.random.default_rng(0).normal(2, 1, (6, 1)), np.array(list(product(range(3), repeat=6)))
    priors = np.array([path_probability(path, chain == "ends") for path in paths])
    joint = priors * norm.pdf(x[:, 0], 2 * paths).prod(axis=1)
    model = TemporalHMM(normals(0, 2, 4), durations=DURATIONS, **CHAINS[chain])
    posterior = np.einsum("p,ptk->tk", joint / joint.sum(), np.eye(3)[paths])
    assert model.log_probability([x]).item() == approx(np.log(joint.sum()), rel=1e-9)
    assert model.predict_proba([x])[0].numpy() == approx(posterior, abs=1e-10)
    assert model.viterbi([x])[0].tolist() == paths[joint.argmax()].tolist()
    assert model.viterbi(emissions=[norm.logpdf(x, [0, 2, 4])])[0].tolist() == paths[joint.argmax()].tolist()
    drawn = model.sample_paths([x], 3000, random_state=0)[0].numpy()
    assert np.eye(3)[drawn].mean(axis=0) == approx(posterior, abs=0.03)
    assert all(path_probability(path, chain == "ends") > 0 for path in np.unique(drawn, axis=0))


@pytest.mark.parametrize("estimator", ["baum-welch", "viterbi"])
def test_em_recovers_the_durations_that_were_sampled(estimator):
    X = TemporalHMM(normals(0, 6, 12), durations=DURATIONS, **CHAINS["open"]).sample(20, 200, random_state=0)
    model = TemporalHMM.gaussian(3, max_duration=5, estimator=estimator, random_state=0).fit(X.float())
    order = np.argsort([state.means.item() for state in model.distributions])
    assert model.durations.exp().numpy()[order] == approx(np.pad(DURATIONS, ((0, 0), (0, 2))), abs=0.06)
    assert np.diff(model.history.objective).min() > -1e-3
    assert model.bic(X) < TemporalHMM.gaussian(3, random_state=0).fit(X).bic(X)
    assert pickle.loads(pickle.dumps(model)).log_probability(X).tolist() == model.log_probability(X).tolist()
    assert clone(model).durations is None
    assert model.viterbi(np.zeros((1, 500, 1))).eq(order[0]).all()  # far longer than any stay in training


def test_sampling_to_the_end_follows_the_durations():
    model = TemporalHMM(normals(0, 2, 4), durations=DURATIONS, topology="left-right")
    counts = np.bincount([len(x) for x in model.sample(2000, random_state=0)], minlength=10)
    assert counts[3:] / 2000 == approx(np.convolve(np.convolve(*DURATIONS[:2]), DURATIONS[2]), abs=0.03)


@pytest.mark.parametrize(
    "options", [{"durations": 2 * DURATIONS}, {"durations": DURATIONS / 2}, {"durations": DURATIONS[:2]},
                {"durations": [0.5, 0.5]}, {"max_duration": 0}]
)  # fmt: skip
def test_bad_durations_are_named(options):
    with pytest.raises(ValueError, match="duration"):
        TemporalHMM(normals(0, 2, 4), **options).log_probability([np.zeros((3, 1))])


def test_a_sequence_that_the_durations_forbid_is_named():
    model = TemporalHMM(normals(0, 2, 4), durations=DURATIONS, topology="left-right")
    X = [np.zeros((5, 1)), np.zeros((12, 1))]
    assert model.log_probability(X)[1] == -np.inf
    with pytest.raises(ValueError, match="sequence 1, frame 8"):
        model.fit(X)


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("kind", ["plain", "mixed", "shared"])
def test_a_sequence_in_pieces_gives_what_it_does_whole(kind, chain, monkeypatch):
    X = [np.random.default_rng(0).normal(2, 2, (length, 1)) for length in (103, 2)]

    def results():
        model = TemporalHMM(
            states(kind), shared=kind == "shared", max_duration=4, max_iter=2, **CHAINS[chain]
        )
        found = [model.log_probability(X), *model.predict_proba(X), *model.viterbi(X), *model.forward(X)]
        return [*found, model.fit(X).log_probability(X), model.durations.exp()]

    whole = results()
    monkeypatch.setattr(chunks, "WORKING_BYTES", 1)
    monkeypatch.setattr(chunks, "CACHE_BYTES", 1)
    monkeypatch.setattr(hsmm, "WORKING_BYTES", 1)
    for cut, expected in zip(results(), whole, strict=True):
        assert cut.numpy() == approx(expected.numpy())
