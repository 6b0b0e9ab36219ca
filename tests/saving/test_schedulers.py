"""Emissions that hold a learning-rate scheduler."""

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import thmm_ext as te

X = np.random.default_rng(0).normal(size=(3, 30, 1)).cumsum(axis=1)


class Scheduled(te.ConditionalEmission):
    def __init__(self, schedule):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
        self.optimizer = torch.optim.Adam([self.slope], lr=0.1)
        self.scheduler = schedule(self.optimizer)

    def log_probability(self, X, past):
        return torch.distributions.Normal(self.slope * past[:, 0], 1.0).log_prob(X).sum(dim=1)

    def summarize(self, X, past, sample_weight):
        (-sample_weight @ self.log_probability(X, past)).backward()

    def from_summaries(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()


@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: schedulers.StepLR(optimizer, 1, 0.7),
        lambda optimizer: schedulers.MultiStepLR(optimizer, [1, 3]),
        lambda optimizer: schedulers.OneCycleLR(optimizer, 0.2, 10),
        lambda optimizer: schedulers.ChainedScheduler([schedulers.CosineAnnealingLR(optimizer, 5)]),
    ],
)
def test_training_goes_on_from_a_file_as_it_would_have(schedule, tmp_path):
    def build(max_iter):
        return te.TemporalHMM([Scheduled(schedule)], max_iter=max_iter, tol=None, random_state=0)

    te.save(build(2).fit(X), tmp_path / "model")
    resumed, whole = te.load(tmp_path / "model").fit(X), build(4).fit(X)
    assert resumed.distributions[0].slope.item() == whole.distributions[0].slope.item() > 0


def test_a_schedule_that_is_code_is_named(tmp_path):
    model = te.TemporalHMM([Scheduled(lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 0.5))])
    with pytest.raises(ValueError, match=r"scheduler.lr_lambdas\[0\] is a function"):
        te.save(model, tmp_path / "model")
