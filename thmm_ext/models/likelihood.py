"""A model's log-likelihood of fixed data as a function of tensors, for samplers and optimisers."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from thmm_ext.inference.batch import CPU, Float64Array
from thmm_ext.models.summary.entries import indexed
from thmm_ext.parameters.domains import POSITIVE, SPHERICAL, UNIT, Simplex
from thmm_ext.parameters.probabilities import TOLERANCE, check_sums
from thmm_ext.training.sources import Source, in_float64
from thmm_ext.training.trainable import Trainable


class _Argument(NamedTuple):
    slots: list[int]  # each takes an equal part of the tensor, along its first axis
    shape: tuple[int, ...]
    domain: Any  # None for `ends` and `longer`
    logs: bool  # whether the slots hold logs


class Likelihood:
    """What a model's `likelihood` returns. Later changes to the model do not affect it."""

    def __init__(self, record: Trainable, source: Source) -> None:
        # All slots count as fixed, for training may add a term to the likelihood of those that are not.
        self._record = record.detached().with_inertia(lambda *_: 1.0)
        self._source, self._arguments = in_float64(source, record.n_features), _arguments(record)
        sum(self._source.map(self._record.weighted_score))  # which checks the data against the model

    def __call__(self, **tensors: torch.Tensor) -> torch.Tensor:
        """The log-likelihood of all the data, as a float64 scalar with a gradient by each tensor."""
        if unknown := tensors.keys() - self._arguments.keys():
            known = sorted(name for name in self._arguments if "." not in name)
            raise ValueError(f"This model has no parameter {min(unknown)!r} to give. It has {known}.")
        tracked = torch.is_grad_enabled()
        return _Evaluation.apply(self, tracked, tuple(tensors), *map(torch.as_tensor, tensors.values()))

    def _evaluate(
        self, given: dict[str, Float64Array], wanted: list[str]
    ) -> tuple[float, list[Float64Array]]:
        """With the gradient by each of the arguments that are wanted."""
        old, values = self._record.values, {}
        valid = all(self._is_valid(name, array, given) for name, array in given.items())
        for name, array in given.items() if valid else ():
            slots, _, _, logs = self._arguments[name]
            for slot, part in zip(
                slots, (np.log(array) if logs else array).reshape(len(slots), -1), strict=True
            ):
                values[slot] = part.reshape(old[slot].shape)
        record, slots = (
            self._record.replace(values),
            [i for name in wanted for i in self._arguments[name].slots],
        )
        value, by_slot = -math.inf, dict[int, Float64Array]()
        try:
            if valid and wanted:
                value, by_slot = record.differentiated(self._source, slots)
            elif valid:
                value = sum(self._source.map(record.weighted_score))
        except ValueError:  # a covariance that is singular, or data that has become impossible
            pass
        if not math.isfinite(value):
            return -math.inf, [np.zeros(given[name].shape) for name in wanted]
        gradients = []
        for name in wanted:
            (slots, _, _, logs), array = self._arguments[name], given[name]
            gradient = np.concatenate([by_slot[slot] for slot in slots], axis=None).reshape(array.shape)
            gradients.append(gradient / np.maximum(array, 1e-300) if logs else gradient)
        return value, gradients

    def _is_valid(self, name: str, array: Float64Array, given: dict[str, Float64Array]) -> bool:
        """False for what overflow and underflow give in a sampler. What no sampler would give is an error."""
        slots, shape, domain, logs = self._arguments[name]
        if array.shape != shape and [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(f"{name} has shape {array.shape}, but must have shape {shape}.")
        if not math.isfinite(np.add.reduce(array, None)):
            return False
        positive, rows = domain is POSITIVE or domain is SPHERICAL, isinstance(domain, Simplex)
        if (logs or rows or positive or domain is UNIT) and (least := np.minimum.reduce(array, None)) < 0:
            raise ValueError(
                f"{name} holds {least:g}, but cannot be negative. Give the values, not their logs."
            )
        if rows and np.abs(np.add.reduce(table := array.reshape(shape), -1) - 1).max() > TOLERANCE:
            rest = self._record.slots[slots[0]].rest
            ends = (
                None
                if rest is None or self._record.values[rest] is None
                else np.exp(self._record.values[rest])
            )
            if self._record.root.settings.get("normalized", True):
                ends = ends if rest is None else given.get(self._record.slots[rest].name, ends)
                check_sums(name, table.reshape(-1, shape[-1]), ends)
        return not (positive and least == 0 and name.endswith("covs"))


class _Evaluation(torch.autograd.Function):
    """The value and its gradient come from one E-step, so both are worked out at once."""

    @staticmethod
    def forward(
        ctx: Any, likelihood: Likelihood, tracked: bool, names: tuple[str, ...], *tensors: torch.Tensor
    ) -> torch.Tensor:
        given, wanted, ctx.devices = dict[str, Float64Array](), [], {}
        for name, tensor, needed in zip(names, tensors, ctx.needs_input_grad[3:], strict=True):
            given[name], ctx.devices[name] = tensor.numpy(force=True).astype(np.float64), tensor.device
            wanted += [name] * (needed and tracked)
        with np.errstate(all="ignore"):
            value, gradients = likelihood._evaluate(given, wanted)
        ctx.gradients = dict(zip(wanted, gradients, strict=True))
        return torch.from_numpy(np.array(value))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "The likelihood has no second derivatives. Take differences of its gradient."
            )
        factor, found = gradient.item(), dict.fromkeys(ctx.devices)
        for name, own in ctx.gradients.items():
            tensor, device = torch.from_numpy(np.asarray(factor * own)), ctx.devices[name]
            found[name] = tensor if device == CPU else tensor.to(device)
        return None, None, None, *found.values()


def _arguments(record: Trainable) -> dict[str, _Argument]:
    """Each parameter by its path. A bare name that the model itself lacks stands for those of all its parts."""
    rests, found, namesakes = {slot.rest for slot in record.slots}, {}, dict[str, list[_Argument]]()
    for i, (slot, value) in enumerate(zip(record.slots, record.values, strict=True)):
        if value is not None and (slot.domain is not None or i in rests):
            own = _Argument([i], value.shape, slot.domain, getattr(slot.domain, "logs", i in rests))
            found[indexed(slot.path)] = own
            if ".initial." not in slot.path:
                namesakes.setdefault(slot.name, []).append(own)
    taken = {slot.path for slot in record.slots}
    for name, each in namesakes.items():
        if name not in taken and all(own[1:] == each[0][1:] for own in each):
            stacked = record.slots[each[0].slots[0]].path.endswith(f"distributions.{name}")
            shape = (len(each) * (each[0].shape[0] if stacked else 1), *each[0].shape[stacked:])
            found[name] = each[0]._replace(slots=[own.slots[0] for own in each], shape=shape)
    return found
