import numpy as np
import pytest
from pgmpy.inference import VariableElimination
from pomegranate.distributions import Categorical
from pomegranate.gmm import GeneralMixtureModel
from pomegranate.markov_chain import MarkovChain

import thmm_ext as te
from tests.hmm.builders import KINDS, chain_of, normal, random_data, random_model, rows


def agree(model, x, hidden="state"):
    network = te.to_pgmpy(model, len(x), x)
    assert network.check_model()
    inference, expected = VariableElimination(network), model.predict_proba([x])[0].numpy()
    for t in range(len(x)):
        found = inference.query([f"{hidden}_{t}"], network.evidence, show_progress=False)
        assert found.values == pytest.approx(expected[t], abs=1e-9)
    score = np.log(inference.query(list(network.evidence), show_progress=False).get_value(**network.evidence))
    assert score + network.log_scale == pytest.approx(model.log_probability([x]).item(), rel=1e-9)
    return network, inference


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_variable_elimination_agrees(kind, hard):
    rng = np.random.default_rng(0)
    model, (x,) = random_model(kind, rng, zeros=hard, ends=hard), random_data(kind, rng, [4], gaps=hard)
    network, inference = agree(model, x, "component" if kind == "temporal-gmm" else "state")
    if kind != "temporal-gmm" and "component_2" in network:
        joint = inference.query(["state_2", "component_2"], network.evidence, show_progress=False)
        values = joint.values if joint.variables[0] == "state_2" else joint.values.T
        assert values == pytest.approx(model.predict_proba([x], components=True)[0][2].numpy(), abs=1e-9)


@pytest.mark.parametrize("length", [2, 4])
def test_left_right_and_plain_mixtures(length):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(length, 2))
    agree(te.TemporalHMM([normal(rng) for _ in range(3)], topology="left-right"), x)
    agree(te.TemporalGMM([normal(rng), normal(rng)], priors=[0.3, 0.7], temporal=False), x, "component")


def symbol_models():
    rng = np.random.default_rng(2)

    def table():
        return Categorical(rows(rng, 1, 3))

    inner = GeneralMixtureModel([table(), table()], rows(rng, 2))
    yield random_model("discrete", rng)
    yield te.TemporalHMM([table(), chain_of(rng, [table(), inner])], rows(rng, 2, 2))
    yield te.from_pomegranate(MarkovChain(k=2).fit(rng.integers(0, 3, (200, 5, 1))))


@pytest.mark.parametrize("model", list(symbol_models()))
def test_a_discrete_model_is_the_network_itself(model):
    network = te.to_pgmpy(model, 3)
    joint = VariableElimination(network).query(["x_0", "x_1", "x_2"], show_progress=False)
    for x in np.ndindex(3, 3, 3):
        expected = model.probability([np.array(x)[:, None]]).item()
        assert joint.get_value(x_0=x[0], x_1=x[1], x_2=x[2]) == pytest.approx(expected, rel=1e-5)


def test_what_cannot_be_unrolled_is_named():
    with pytest.raises(ValueError, match="LinearDynamicModel"):
        te.to_pgmpy(te.LinearDynamicModel(1), 3)
    with pytest.raises(ValueError, match="length is 3, but there are 2 frames"):
        te.to_pgmpy(random_model("diag", np.random.default_rng(0)), 3, np.zeros((2, 2)))
