"""Every use of the private names of pomegranate's distributions, and the mending of what they get wrong."""

from typing import Any

import numpy as np
import torch
from pomegranate import distributions as stock
from pomegranate.distributions._distribution import Distribution
from pomegranate.hmm import DenseHMM

from thmm_ext.parameters import modules

__all__ = ["Distribution"]


def values(tensor: torch.Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def is_initialized(module: Any) -> bool:
    return bool(getattr(module, "_initialized", True))


def has_stock_cache(module: Any) -> bool:
    """Whether what a distribution derives from its parameters is derived by pomegranate's code."""
    reset = getattr(type(module), "_reset_cache", Distribution._reset_cache)
    return reset is not Distribution._reset_cache and reset.__module__.startswith("pomegranate.")


def refresh(module: Any, keep_sums: bool = False, tracked: bool = False) -> None:
    """Recompute what a stock distribution derives from its parameters, with a graph if `tracked`."""
    if not (has_stock_cache(module) and is_initialized(module)):
        return
    held = modules.tensors_of(module) if keep_sums else {}
    with torch.set_grad_enabled(tracked):
        module._reset_cache()
        if isinstance(module, stock.StudentT):
            half = torch.as_tensor(module.dofs).double() / 2
            module._lgamma_dofsp1, module._lgamma_dofs = torch.lgamma(half + 0.5), torch.lgamma(half)
            module._log_sqrt_dofs_pi_cov = 0.5 * torch.log(2 * half * np.pi * module.covs)
    for name, tensor in held.items():
        if name.endswith(("_sum", "_x_mins", "_x_maxs")):
            setattr(module, name, tensor)


def forget_sums(module: Any) -> None:
    """Clear what `summarize` has added, where a distribution follows pomegranate's convention for that."""
    for part in modules.walk(module):
        reset = getattr(type(part), "_reset_cache", Distribution._reset_cache)
        if has_stock_cache(part):
            refresh(part)
        elif reset is not Distribution._reset_cache and getattr(part, "has_parameters", is_initialized(part)):
            reset(part)


def settle(module: Any, n_features: int | None, initialized: bool = True) -> None:
    """Tell a distribution that it has new parameters for this many features, or that it has none."""
    module._initialized = initialized
    if not isinstance(module, stock.IndependentComponents):
        module.d = n_features if initialized else None
    buffers = module._buffers
    if not initialized:
        for name in [name for name in buffers if name.startswith("_") and "lgamma" not in name]:
            del buffers[name]
    elif type(module) is stock.Normal and _is_like(buffers.get("_inv_two_sigma"), module.covs):
        # Its own refresh takes longer than an EM iteration of a small model.
        values(buffers["_inv_two_sigma"])[...] = 0.5 / (covs := values(module.covs))
        values(buffers["_log_sigma_sqrt_2pi"])[...] = -0.5 * np.log(2 * np.pi * covs)
    else:
        refresh(module)


def _is_like(cached: torch.Tensor | None, tensor: torch.Tensor) -> bool:
    return (
        cached is not None and tensor.is_cpu and (cached.shape, cached.dtype) == (tensor.shape, tensor.dtype)
    )


def promote(root: torch.nn.Module) -> None:
    """Make every parameter float64 in place. Integer ones would truncate the data, and float32 ones round it.
    A HalfNormal that was given its `covs` also gets its means of 0, and a ZeroInflated one prior for one feature."""
    for module in reversed(list(modules.walk(root))):
        if isinstance(module, stock.HalfNormal) and module.means is None and module.covs is not None:
            # Its constructor takes no means, and so never counts as having its parameters.
            module.covs.data = module.covs.data.double()
            module.means = modules.as_parameter(np.zeros(len(module.covs)), module.device)
            settle(module, len(module.covs))
        if (
            isinstance(module, stock.ZeroInflated)
            and module.d in (None, 1)
            and np.shape(module.priors) == (2,)
        ):
            # Its constructor takes only priors that sum to 1, so one feature's are given as (distribution, zero).
            module.priors.data = module.priors.data[:1].clone()
        is_stock = type(module).__module__.startswith("pomegranate.")
        rounded = [
            tensor
            for name, tensor in modules.tensors_of(module).items()
            if (tensor.dtype == torch.float32 and not is_stock)
            or (
                name in module._parameters
                and tensor.dtype != torch.float64
                and (is_stock or tensor.is_floating_point())
            )
        ]
        for tensor in rounded:
            tensor.data = tensor.data.double()
        if rounded:
            refresh(module)


def set_frozen(root: torch.nn.Module, frozen: bool) -> None:
    """Freeze or thaw a distribution and everything in it."""
    for module in modules.walk(root):
        if isinstance(module, Distribution):
            module._buffers["frozen"] = torch.tensor(frozen)
        elif "frozen" in vars(module):
            vars(module)["frozen"] = frozen


def why_unusable(module: Any) -> str | None:
    """The reason, for a stock distribution that gives no density of a frame in pomegranate either."""
    if type(module) is stock.ConditionalCategorical:
        return "scores tuples of symbols, not one frame. Use TemporalCategorical or CategoricalHistory"
    if type(module) is stock.StudentT and module.covariance_type == "full":
        return 'has no density with a full covariance. Use covariance_type="diag"'
    return None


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
