"""What a chain model knows of the frames that follow each sequence, given that the sequence lasts that long."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from thmm_ext.emissions.families.von_mises import on_forecast_turns
from thmm_ext.emissions.frames import Frames
from thmm_ext.inference.batch import FLOAT64, Batch, Float64Array, spans
from thmm_ext.inference.chunks import require_memory
from thmm_ext.inference.hmm import recursions
from thmm_ext.inference.hmm.chain import Chain
from thmm_ext.models.markov import sampling
from thmm_ext.models.markov.network import Network
from thmm_ext.models.markov.parameters import MarkovParameters


class Future:
    """It keeps copies of the parameters and the frames, so later edits to either do not reach it."""

    def __init__(self, parameters: MarkovParameters, longer: Batch, steps: int) -> None:
        """Each sequence of `longer` ends in `steps` missing frames."""
        self.parameters, self.steps, (n, d) = parameters.detached(), steps, (len(longer), longer.n_features)
        network = self.network
        require_memory(8 * n * steps * (d * d + network.chain.n_substates), "The forecast")
        # Missing frames say nothing, so the posterior over them is the forecast. No sequence has to end there.
        self.batch, offsets = longer, longer.offsets
        network = network.through(replace(network.chain, shortest=int(longer.lengths.max()) + 1))
        scores, occupancy, _ = recursions.smooth(network.chain, network.densities(longer, FLOAT64), offsets)
        network.require_possible(scores, longer)
        # (sequences, steps, substates)
        self.ahead = occupancy[spans(offsets[1:] - steps, np.full(n, steps))].reshape(n, steps, -1)

    @property
    def network(self) -> Network:
        return self.parameters.decoding()

    def gap(self, i: int) -> int:
        """For emissions that need a whole past: how many of a sequence's frames follow the last that make one."""
        if not self.parameters.root.has("needs_past"):
            return 0
        (start, stop), order = self.batch.offsets[i : i + 2], self.parameters.order
        frames = self.batch.frames[start : stop - self.steps]
        gaps = np.concatenate([[-1], np.flatnonzero(np.isnan(frames).any(axis=1)), [len(frames)]])
        return len(frames) - int(gaps[1:][np.diff(gaps) > order].max(initial=0))

    def past(self, i: int, gap: int = 0) -> Float64Array:
        """(order, d): the last frames of a sequence, before any `gap`, latest first, or NaN."""
        order, (start, stop) = self.parameters.order, self.batch.offsets[i : i + 2]
        past, latest = (
            np.full((order, self.batch.n_features), np.nan),
            self.batch.frames[start : stop - self.steps - gap],
        )
        past[: len(latest)] = latest[::-1][:order]
        return past

    def filtered(self, i: int) -> Float64Array:
        """The substates' probabilities at the last frame of a sequence."""
        one, network = self.batch.take(np.array([i])), self.network
        offsets = np.array([0, len(one.frames) - self.steps], np.int64)
        logs = recursions.log_alpha(network.chain, network.densities(one, FLOAT64), offsets)[-1]
        return np.exp(logs - np.logaddexp.reduce(logs))

    def moves(self, i: int) -> Iterator[Float64Array]:
        """For each step after a sequence, the (substates, substates) probabilities of the moves into it.
        There must be no explicit durations."""
        chain, end = self.network.chain, int(self.batch.offsets[i + 1])
        for frame in range(end - self.steps, end):
            yield self._flattened(chain.at_frame(self.batch, frame)) if chain.varies else self._constant_moves

    @cached_property
    def _constant_moves(self) -> Float64Array:
        return self._flattened(self.network.chain)

    @staticmethod
    def _flattened(chain: Chain) -> Float64Array:
        require_memory(32 * chain.n_substates**2, "The moves between all components")
        blocks, places = np.nonzero(chain.live)
        carried = chain.shared | (blocks[:, None] == blocks)
        inner = np.where(carried, chain.within[blocks, places[:, None], places], chain.entry[blocks, places])
        return np.exp(chain.switch[blocks[:, None], blocks] + inner)

    def inputs(self, sequences: Any, steps: Any) -> Frames | None:
        """The frames at these steps after these sequences, if any emission needs their inputs."""
        if not self.parameters.root.has("inputs"):
            return None
        return Frames.of(self.batch).take(
            np.atleast_1d(self.batch.offsets[sequences + 1] - self.steps + steps)
        )

    def forms(self, known: int, i: int = 0, step: int = 0) -> list[Any]:
        """Each substate's linear forms after `known` complete frames, at the inputs of a step after sequence i."""
        network, frame = self.network, self.inputs(i, step)
        emissions = network.emissions if frame is None else network.emissions.given(frame)
        return emissions.linear_forms(known) * (network.chain.n_substates // network.chain.n_columns)

    def simulated(self, i: int, draws: int, rng: np.random.Generator) -> Float64Array:
        """(steps, draws, d): continuations of a sequence. The values missing from its `gap` are drawn too."""
        one, network, gap = self.batch.take(np.array([i])), self.network, self.gap(i)
        densities, length = network.densities(one, FLOAT64), len(one.frames) - self.steps - gap
        paths = recursions.sample_onward(network.chain, densities, length, gap + self.steps, draws, rng)
        inputs = self.inputs(i, np.tile(np.arange(-gap, self.steps), draws))
        past, known = np.tile(self.past(i, gap), (draws, 1, 1)), one.frames[length : length + gap]
        drawn = sampling.draw_frames(network, paths, past, inputs, rng, known)[:, gap:]
        return on_forecast_turns(self.parameters, drawn).swapaxes(0, 1)


def complete_frames(past: Float64Array) -> int:
    """How many of the latest frames have no gap."""
    return int(np.logical_and.accumulate(~np.isnan(past).any(axis=1)).sum())
