import copy

import numpy as np
import pytest
import torch

import thmm_ext as te
from tests.hmm.builders import KINDS, random_data, random_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def close(on_gpu, on_cpu):
    return on_gpu.is_cuda and torch.allclose(on_gpu.cpu(), on_cpu, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("kind", [*KINDS, "ldm"])
def test_a_model_on_a_gpu_scores_trains_and_differentiates_there(kind):
    rng = np.random.default_rng(0)
    X = torch.tensor(np.stack(random_data(kind, rng, [20] * 4)))
    if kind == "ldm":
        here = te.LinearDynamicModel(2, max_iter=2, random_state=0).fit(X)
    else:
        here = random_model(kind, rng, max_iter=2)
    there = copy.deepcopy(here).cuda()
    assert close(there.log_probability(X.cuda()), here.log_probability(X))
    assert there.log_probability(X).is_cpu and here.log_probability(X.cuda()).is_cuda
    assert close(there.fit(X.cuda()).log_probability(X.cuda()), here.fit(X).log_probability(X))
    assert there.sample(1, 3, 0).is_cuda and there.forecast(X.cuda(), 2).means.is_cuda
    there.requires_grad_().log_probability(X.cuda()).sum().backward()
    here.requires_grad_().log_probability(X).sum().backward()
    for ours, theirs in zip(there.parameters(), here.parameters(), strict=True):
        assert ours.is_cuda and (theirs.grad is None or close(ours.grad, theirs.grad))


def test_an_unfitted_model_keeps_its_device():
    X = torch.randn(4, 30, 2, dtype=torch.float64)
    here = te.TemporalHMM.gaussian(2, 2, max_iter=2, random_state=0)
    there = copy.deepcopy(here).cuda().fit(X.cuda())
    assert all(parameter.is_cuda for parameter in there.parameters())
    assert close(there.predict_proba(X.cuda()), here.fit(X).predict_proba(X))
