"""One small model of every kind, data that suits it, and its twin built from what a user can see."""

import numpy as np
import torch
from pomegranate import distributions as dist
from pomegranate.gmm import GeneralMixtureModel

import thmm_ext as te
from thmm_ext.inference.kalman.system import NAMES

H, G, QUICK = te.TemporalHMM, te.TemporalGMM, {"max_iter": 2, "random_state": 0}


class Level(te.ConditionalEmission):
    """x = rho * previous + unit noise, in plain numbers."""

    rho, products, squares = 0.0, 0.0, 0.0
    n_parameters = 1

    def log_probability(self, X, past):
        return torch.distributions.Normal(self.rho * past[:, 0], 1.0).log_prob(X).sum(dim=1)

    def summarize(self, X, past, sample_weight):
        self.products += float(sample_weight @ (X * past[:, 0]).sum(dim=1))
        self.squares += float(sample_weight @ (past[:, 0] ** 2).sum(dim=1))

    def from_summaries(self):
        self.rho, self.products, self.squares = self.products / self.squares, 0.0, 0.0


def diag(family=dist.Normal, *arguments):
    return family(*arguments, covariance_type="diag")


def two(make):
    return [make(), make()]


MODELS = {
    "stack": lambda: H.gaussian(2, **QUICK),
    "full": lambda: H.gaussian(2, covariance_type="full", **QUICK),
    "sphere": lambda: H(two(lambda: dist.Normal(covariance_type="sphere")), **QUICK),
    "left-right": lambda: H.gaussian(2, 2, "left-right", **QUICK),
    "shared": lambda: H.gaussian(2, 2, shared=True, **QUICK),
    "gmm-hmm": lambda: H(two(lambda: GeneralMixtureModel(two(diag))), **QUICK),
    "durations": lambda: H.gaussian(2, max_duration=3, **QUICK),
    "autoregressive": lambda: H.gaussian(2, order=1, **QUICK),
    "autoregressive full": lambda: H.gaussian(2, order=2, covariance_type="full", **QUICK),
    "gmm": lambda: G.gaussian(2, **QUICK),
    "plain gmm": lambda: G(two(diag), temporal=False, **QUICK),
    "student": lambda: H(two(lambda: diag(dist.StudentT, 4)), **QUICK),
    "gamma": lambda: H(two(dist.Gamma), **QUICK),
    "positive": lambda: H([*two(dist.Exponential), *two(lambda: diag(dist.LogNormal))], **QUICK),
    "side by side": lambda: H(two(lambda: dist.IndependentComponents([diag(), diag()])), **QUICK),
    "own": lambda: H(two(Level), **QUICK),
    "counts": lambda: H(two(dist.Poisson), **QUICK),
    "bits": lambda: H(two(dist.Bernoulli), **QUICK),
    "symbols": lambda: H.discrete(2, 3, temporal=False, **QUICK),
    "symbol chains": lambda: H.discrete(2, 3, **QUICK),
    "ldm": lambda: te.LinearDynamicModel(2, **QUICK),
    "ldm diag": lambda: te.LinearDynamicModel(1, covariance_type="diag", **QUICK),
}


def data(kind, seed=0, lengths=(40, 25, 33)):
    rng = np.random.default_rng(seed)
    levels = [(np.arange(length) // 6 % 2)[:, None] for length in lengths]
    if kind.startswith("symbol"):
        return [(rng.random((len(x), 2)) < 0.2 + 0.6 * x).sum(axis=1, keepdims=True) * 1.0 for x in levels]
    if kind == "bits":
        return [(rng.random((len(x), 2)) < 0.2 + 0.6 * x) * 1.0 for x in levels]
    if kind == "counts":
        return [rng.poisson(1 + 4 * x, (len(x), 2)) * 1.0 for x in levels]
    return [rng.gamma(4 + 8 * x, 0.5, (len(x), 2)) for x in levels]


def parts(model):
    yield model
    for part in [*getattr(model, "distributions", ()), *filter(None, [model._modules.get("initial")])]:
        yield from parts(part)


def tensors(model):
    """Each (module, name) that holds a parameter."""
    owners = {id(part): part for part in parts(model)}.values()
    return [
        (m, name)
        for m in owners
        for name, _ in m.named_parameters(recurse=False, remove_duplicate=False)
        if name != "_device"
    ]


def afresh(m):
    """A new model or distribution from the public attributes of this one, through the public constructors."""

    def array(name, change=np.array):
        return None if (tensor := getattr(m, name, None)) is None else change(tensor.detach().numpy())

    inner = [afresh(part) for part in getattr(m, "distributions", ())]
    if isinstance(m, te.LinearDynamicModel):
        return te.LinearDynamicModel(m.n_states, **{name: array(name) for name in NAMES})
    if isinstance(m, H):
        chain = {name: array(name, np.exp) for name in ("edges", "starts", "ends", "durations")}
        return H(inner, **chain, topology=m.topology, shared=m.shared)
    if isinstance(m, G):
        chain = {name: array(name, np.exp) for name in ("edges", "starts") if m.temporal}
        return G(inner, **chain, priors=array("priors"), temporal=m.temporal)
    if isinstance(m, GeneralMixtureModel):
        return GeneralMixtureModel(inner, array("priors"))
    if isinstance(m, dist.IndependentComponents):
        return dist.IndependentComponents(inner)
    if isinstance(m, te.TemporalCategorical):
        return te.TemporalCategorical(array("edges", np.exp), array("starts", np.exp))
    if isinstance(m, Level):
        twin = Level(initial=afresh(m.initial))
        twin.rho = m.rho
        return twin
    own = {name: array(name) for name in m._parameters if name != "_device"}
    if isinstance(m, te.AutoregressiveNormal):
        return te.AutoregressiveNormal(m.order, **own, initial=afresh(m.initial))
    if isinstance(m, dist.Normal):
        full = m.covariance_type == "full"
        own |= (
            {"covariance_type": "full"}
            if full
            else {"covariance_type": "diag", "covs": own["covs"] * np.ones(m.d)}
        )
    family = next(cls for cls in type(m).__mro__ if cls.__module__.startswith("pomegranate"))
    return family(*[int(m.dofs)] if family is dist.StudentT else [], **own)
