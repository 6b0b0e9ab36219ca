"""Every use of the private names of pomegranate's distributions, and the mending of what they get wrong."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pomegranate import distributions as stock
from pomegranate.distributions._distribution import Distribution
from pomegranate.hmm import DenseHMM, SparseHMM
from pomegranate.markov_chain import MarkovChain

from thmm_ext.emissions.stack import NormalStack, parameter

__all__ = ["Distribution"]


def is_stock(module: Any) -> bool:
    return type(module).__module__.startswith("pomegranate.")


def is_initialized(module: Any) -> bool:
    return bool(getattr(module, "_initialized", True))


def mark_initialized(module: Any, n_features: int | None) -> None:
    module.d, module._initialized = n_features, True


def is_frozen(module: Any, name: str | None = None) -> bool:
    """Whether the whole distribution is frozen or, as `d.means.frozen = True` does, the named parameter."""
    if getattr(module, "frozen", False):
        return True
    return name is not None and bool(getattr(getattr(module, name, None), "frozen", False))


def inertia_of(module: Any) -> float:
    return float(getattr(module, "inertia", 0.0))


def parts(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules directly inside one. IndependentComponents does not register its own."""
    if isinstance(module, NormalStack) and module.stacked:
        return []
    if isinstance(module, stock.IndependentComponents):
        return list(module.distributions)
    return [part for part in module._modules.values() if part is not None]


def walk(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """A module and everything in it, leaving stacks of Gaussians stacked."""
    yield module
    for part in parts(module):
        yield from walk(part)


def refresh(module: Any, tracked: bool = False) -> None:
    """Recompute what a stock distribution derives from its parameters, with a graph if `tracked`."""
    if is_stock(module) and isinstance(module, Distribution) and is_initialized(module):
        with torch.set_grad_enabled(tracked):
            module._reset_cache()
            if isinstance(module, stock.StudentT):
                half = module.dofs.double() / 2
                module._lgamma_dofsp1, module._lgamma_dofs = torch.lgamma(half + 0.5), torch.lgamma(half)
                module._log_sqrt_dofs_pi_cov = 0.5 * torch.log(2 * half * np.pi * module.covs)


def refresh_derived(module: Any) -> None:
    """As `refresh`, also for a subclass of a stock distribution, and keeping what `summarize` has added."""
    reset: Any = getattr(type(module), "_reset_cache", None)
    inherited = getattr(reset, "__module__", "").startswith("pomegranate.")
    if inherited and reset is not Distribution._reset_cache and is_initialized(module) and not parts(module):
        sums = "_sum", "_x_mins", "_x_maxs"
        held = {name: t for name, t in (vars(module) | module._buffers).items() if name.endswith(sums)}
        with torch.no_grad():
            reset(module)
        for name, tensor in held.items():
            setattr(module, name, tensor)


def promote(root: torch.nn.Module) -> None:
    """Make every parameter float64 in place. Integer ones would truncate the data, and float32 ones round it."""
    for module in reversed(list(walk(root))):
        rounded: list[torch.Tensor] = [
            tensor
            for tensor in module._parameters.values()
            if tensor is not None
            and tensor.dtype != torch.float64
            and (tensor.is_floating_point() or is_stock(module))
        ]
        if not is_stock(module):
            rounded += [tensor for tensor in loose_tensors(module) if tensor.dtype == torch.float32]
        for tensor in rounded:
            tensor.data = tensor.data.double()
        if rounded:
            refresh(module)


def values(tensor: torch.Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def assign(module: Any, name: str, array: Any) -> None:
    """Write a parameter in place, so that whoever holds it sees the change, or create it."""
    tensor = getattr(module, name, None)
    if tensor is None or tensor.shape != np.shape(array) or tensor.dtype != torch.float64:
        device = getattr(module, "device", "cpu")
        setattr(module, name, parameter(torch.tensor(array, dtype=torch.float64, device=device)))
    elif tensor.is_cpu:
        values(tensor)[...] = array
    else:
        tensor.data.copy_(torch.as_tensor(array))


def assign_normal(normal: Any, means: np.ndarray, covs: np.ndarray) -> None:
    """Set a stock Normal's parameters. Its own refresh takes longer than an EM iteration of a small model."""
    assign(normal, "means", means)
    assign(normal, "covs", covs)
    buffers = normal._buffers
    if type(normal) is stock.Normal and covs.ndim == 1 and normal.covs.is_cpu and "_inv_two_sigma" in buffers:
        values(buffers["_inv_two_sigma"])[...] = 0.5 / covs
        values(buffers["_log_sigma_sqrt_2pi"])[...] = -0.5 * np.log(2 * np.pi * covs)
    else:
        mark_initialized(normal, len(means))
        refresh(normal)


def assign_categorical(categorical: Any, probs: np.ndarray) -> None:
    assign(categorical, "probs", probs)
    categorical.n_keys = probs.shape[1]
    mark_initialized(categorical, len(probs))
    refresh(categorical)


def assign_priors(mixture: Any, priors: np.ndarray) -> None:
    assign(mixture, "priors", priors)
    if is_stock(mixture):
        mixture._buffers["_log_priors"] = torch.log(mixture.priors.detach())
        mixture._buffers["_w_sum"] = torch.zeros_like(mixture.priors)


def allocate(module: Any, n_features: int) -> None:
    """Give a stock distribution parameters of the right shape, to be filled in by `from_sums`."""
    module._initialize(n_features)
    promote(module)


def _detached(module: Any) -> Any:
    """A copy on the CPU whose attributes can be replaced without touching the original."""
    twin = copy.copy(module)
    for group in ("_parameters", "_buffers"):
        tensors = getattr(module, group)
        twin.__dict__[group] = {name: t if t is None else t.detach().cpu() for name, t in tensors.items()}
    twin._buffers["frozen"] = torch.tensor(False)
    return twin


def working_copy(module: Any, feature: int | None = None) -> Any:
    """A stock distribution with independent features, ready to evaluate: whole, or one feature's marginal."""
    return _ready(_detached(module), feature, False)


def tracked_copy(module: Any, feature: int | None = None) -> Any:
    """As `working_copy`, but on the same device and with gradients that reach the original's parameters."""
    twin = copy.copy(module)
    twin.__dict__.update(_parameters=dict(module._parameters), _buffers=dict(module._buffers))
    twin._buffers["check_data"] = torch.tensor(False)
    return _ready(twin, feature, True)


def _ready(twin: Any, feature: int | None, tracked: bool) -> Any:
    if feature is not None:
        for name, tensor in twin._parameters.items():
            if name != "_device" and tensor is not None and tensor.ndim:
                twin._parameters[name] = tensor[feature : feature + 1]
        twin.d = 1
    refresh(twin, tracked)
    return twin


def sums_of(module: Any, X: torch.Tensor, weights: torch.Tensor) -> dict[str, np.ndarray]:
    """What `summarize` would add, in float64: several stock distributions keep their sums in float32."""
    twin = _detached(module)
    names = [name for name in twin._buffers if name.endswith("_sum")]
    twin._buffers.update(
        {name: torch.zeros(twin._buffers[name].shape, dtype=torch.float64) for name in names}
    )
    twin.summarize(X, weights)
    return {name.strip("_"): values(twin._buffers[name]) for name in names}


def from_sums(module: Any, sums: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The parameters that the distribution's own rule gives for these sums, with no inertia."""
    twin = _detached(module)
    twin.__dict__["_parameters"] = {n: t if t is None else t.clone() for n, t in twin._parameters.items()}
    twin._buffers.update({f"_{name}": torch.from_numpy(array) for name, array in sums.items()})
    twin._buffers["inertia"] = torch.tensor(0.0)
    twin._reset_cache = lambda: None
    twin.from_summaries()
    return {name: values(t) for name, t in twin._parameters.items() if name != "_device" and t is not None}


def count_parameters(module: torch.nn.Module) -> int:
    return sum(tensor.numel() for name, tensor in module.named_parameters() if not name.endswith("_device"))


def set_frozen(root: torch.nn.Module, frozen: bool) -> None:
    """Freeze or thaw a distribution and everything in it."""
    for module in walk(root):
        if isinstance(module, Distribution):
            module._buffers["frozen"] = torch.tensor(frozen)
        elif isinstance(module, NormalStack):
            module.__dict__["frozen"] = frozen


def own_parameters(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A module's own parameters that have a value, less the one that pomegranate keeps to know its device."""
    return {
        name: tensor
        for name, tensor in module._parameters.items()
        if tensor is not None and name != "_device"
    }


def why_unusable(module: Any) -> str | None:
    """The reason, for a stock distribution that gives no density of a frame in pomegranate either."""
    if type(module) is stock.ZeroInflated:
        return "has no log_probability. Use GeneralMixtureModel([DiracDelta([1.0]), distribution])"
    if type(module) is stock.ConditionalCategorical:
        return "scores tuples of symbols, not one frame. Use TemporalCategorical or CategoricalHistory"
    if type(module) is stock.StudentT and module.covariance_type == "full":
        return 'has no density with a full covariance. Use covariance_type="diag"'
    return None


def is_sequence_model(module: Any) -> bool:
    return hasattr(type(module), "bic") or isinstance(module, DenseHMM | SparseHMM | MarkovChain)


def copied(value: Any) -> Any:
    """A deep copy that keeps `parameter.frozen`, which torch's own drops."""
    memo: dict[int, Any] = {}
    twin = copy.deepcopy(value, memo)
    for original in memo.get(id(memo), ()):
        if isinstance(original, torch.nn.Parameter):
            vars(memo[id(original)]).update(vars(original))
    return twin


def chain_of(hmm: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The probabilities of a stock HMM's starts, edges and ends, with the defaults that it would fill in."""
    n = hmm.k

    def read(logs: Any, default: np.ndarray) -> np.ndarray:
        if logs is None:
            return default
        given = np.exp(values(logs).astype(np.float64))
        # `add_edge` subtracts infinity from uninitialised memory, which can leave NaN.
        return given if isinstance(logs, torch.nn.Parameter) else np.nan_to_num(given)

    even = np.full(n, 1 / n)
    if isinstance(hmm, DenseHMM):
        return read(hmm.starts, even), read(hmm.edges, np.tile(even, (n, 1))), read(hmm.ends, even)
    table = np.zeros((n + 1, n + 1))  # the last row starts a sequence, and the last column ends it
    table[n, :n], table[:n, n] = read(hmm.starts, 0 * even), np.nan_to_num(read(hmm.ends, 0 * even))
    if hasattr(hmm, "_edge_log_probs"):
        places = values(hmm._edge_idx_starts), values(hmm._edge_idx_ends)
        np.add.at(table, places, read(hmm._edge_log_probs, even))
    else:
        index = {id(state): j for j, state in reversed(list(enumerate(hmm.distributions)))}
        for source, target, probability in hmm.edges or ():
            table[index.get(id(source), n), index.get(id(target), n)] += probability
    if not table[:n, :n].any():
        raise ValueError("This SparseHMM has no edges between its states. Add them first.")
    # With no end at all a SparseHMM scores every sequence -inf, which nobody means.
    starts, ends = table[n, :n], table[:n, n]
    return starts if starts.any() else even, table[:n, :n], ends if ends.any() else None


def is_optimized(module: Any) -> bool:
    """Whether an optimiser may move the module's own parameters, whose rows then need not sum to 1."""
    return any(tensor is not None and tensor.requires_grad for tensor in module._parameters.values())


def loose_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """The tensors that a module holds as buffers or as plain attributes."""
    return [t for t in (*module._buffers.values(), *vars(module).values()) if isinstance(t, torch.Tensor)]


def place_of(module: torch.nn.Module) -> tuple[torch.device | None, torch.dtype]:
    """The device and the type that a distribution takes its frames in."""
    tensors = itertools.chain(module.parameters(), module.buffers(), loose_tensors(module))
    symbols = isinstance(module, stock.Categorical | stock.JointCategorical)
    return next((tensor.device for tensor in tensors), None), torch.int64 if symbols else torch.float64
