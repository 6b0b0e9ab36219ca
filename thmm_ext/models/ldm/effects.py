"""The coefficients of a linear dynamic model's inputs: their start, and their part of the M-step."""

from dataclasses import replace

import numpy as np

from thmm_ext.inference.batch import Batch, Float64Array
from thmm_ext.inference.kalman.changes import product
from thmm_ext.inference.kalman.system import Matrices, System
from thmm_ext.inference.statistics import Statistics
from thmm_ext.models.ldm.update import Constraints, free_regressors, whitener


def centre_of(inputs: Float64Array) -> Float64Array:
    """The mean of each column, exact for a constant one."""
    return inputs[0] + np.mean(inputs - inputs[0], axis=0)


def least_squares(targets: Float64Array, inputs: Float64Array) -> Float64Array:
    """(targets, inputs). It does not depend on the inputs' units, and collinear ones share their effect."""
    root = whitener(product(inputs.T, inputs))
    return product(targets.T, inputs) @ root @ root.T


def guessed(sample: Batch, frames: Float64Array, inputs: Float64Array) -> Float64Array:
    """D from the steps between complete `frames`, which a wandering state disturbs less than it does the frames."""
    within = (sample.positions()[1:] > 0)[:, None]
    return least_squares(np.diff(frames, axis=0) * within, np.diff(inputs, axis=0) * within)


def without(sample: Batch, inputs: Float64Array, coefficients: Float64Array) -> Batch:
    return replace(sample, frames=sample.frames - product(inputs, coefficients.T))


def regressors(
    system: System, statistics: Statistics, part: str, matrix: bool, offsets: bool
) -> tuple[Float64Array, Float64Array]:
    """The moments of [z - m | 1 | u - centre], and as rows of coefficients on that, what the inputs' coefficients
    and the free ones of the matrix and the offsets multiply."""
    n, centre = system.n_states, system.effects[part].centre
    with_inputs = statistics[f"{part}_inputs"][:, : n + 1 + len(centre)]
    energy = np.block([[statistics[part][: n + 1, : n + 1], with_inputs[:, : n + 1].T], [with_inputs]])
    others = free_regressors(system.origin, matrix, offsets) if matrix or offsets else np.zeros((0, n + 1))
    basis = np.eye(len(others) + len(centre), len(energy), n + 1 - len(others))
    basis[: len(others)] = np.pad(others, [(0, 0), (0, len(centre))])
    basis[len(others) :, n] = 0 if offsets else centre
    return energy, basis


def updated(
    system: System, statistics: Statistics, rules: Constraints, jointly: bool
) -> tuple[Matrices, dict[str, Float64Array], Statistics]:
    """The first half of an M-step: new coefficients, with the parameters and the moments that the rest begins from.

    Unless they are solved `jointly` with F or H, those stay, so that each half raises the objective.
    """
    n, new, coefficients = system.n_states, system.parameters._asdict(), {}
    for part, effect in system.effects.items():
        name, matrix, offsets = (f"{part}_{kind}" for kind in ("coefficients", "matrices", "offsets"))
        if name in rules.fixed or not (moments := statistics[part])[n, n] > 0:
            continue
        moving = part == "transition"
        free_offsets = not (
            offsets in rules.fixed or rules.inertia or (moving and system.initial == "stationary")
        )
        free_matrix = jointly and not (matrix in rules.fixed or rules.inertia or (moving and rules.stable))
        energy, basis = regressors(system, statistics, part, free_matrix, free_offsets)
        with_inputs = statistics[f"{part}_inputs"][:, len(energy) :].T
        cross = np.hstack(
            [moments[n + 1 :, : n + 1], (system.process if moving else system.noise) @ with_inputs]
        )
        white = basis.T @ whitener(basis @ energy @ basis.T)
        step = (1 - rules.inertia) * cross @ white @ white.T

        coefficients[name] = effect.coefficients + step[:, n + 1 :]
        new[matrix] = new[matrix] + step[:, :n]
        if free_offsets:
            new[offsets] = (
                new[offsets] + step[:, n] - step[:, :n] @ system.origin - step[:, n + 1 :] @ effect.centre
            )
        left = cross - step @ energy
        squares = moments[n + 1 :, n + 1 :] - step @ cross.T - left @ step.T
        moments = np.block([[energy[: n + 1, : n + 1], left[:, : n + 1].T], [left[:, : n + 1], squares]])
        statistics = Statistics(statistics | {part: moments})
    return Matrices(**new), coefficients, statistics
