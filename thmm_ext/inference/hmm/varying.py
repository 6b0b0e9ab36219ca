"""A chain whose transitions depend on each frame's inputs. The kernel computes them 64 frames at a time."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from thmm_ext.inference.batch import FLOAT64, Batch, Float64Array, FloatArray, IndexArray
from thmm_ext.inference.chunks import Densities
from thmm_ext.inference.columns import input_indices
from thmm_ext.inference.dispatch import kernel
from thmm_ext.inference.hmm import recursions
from thmm_ext.inference.hmm.chain import Chain
from thmm_ext.inference.hmm.elimination import stationary
from thmm_ext.inference.hmm.graph import Graph, graph_of
from thmm_ext.inference.hmm.logit import Logit, LogitSums, stationary_sums, triangle
from thmm_ext.inference.statistics import Statistics

SWITCH = -1  # in place of a block's number: the logit of `switch`
FLOOR = np.log(1e-130)  # of the moves, above which rescaling each frame is exact
SLACK = 16  # numbers after the last frame's, which a vector may read


@dataclass
class VaryingChain(Chain):
    """`logits[j]` takes the place of `within[j]`, and `logits[SWITCH]` that of `switch`. The tables that they replace
    say only which moves are possible. For a chain over tuples of states, see `Logit.states`.

    The outermost logit may be `stationary`. Its log stationary probabilities are then added to `starts`.
    Among the counts, "logits" has the `LogitSums` of each, under its key as a string, and "gradients" has the
    (n, n, 1 + inputs) gradient by its `edges` and `slopes`. The kernel takes float64.
    """

    varies: ClassVar[bool] = True
    logits: dict[int, Logit] = field(kw_only=True)
    batch: Batch | None = field(default=None, kw_only=True)  # the one that it runs over

    def over(self, batch: Batch | None) -> "VaryingChain":
        return replace(self, batch=batch)

    def at_frame(self, batch: Batch, frame: int) -> Chain:
        switch, within = self.switch.copy(), self.within.copy()
        for key, logit in self.logits.items():
            assert batch.inputs is not None
            logs = logit.logs(
                batch.inputs[frame : frame + 1, input_indices(logit.choice, batch.input_names)]
            )[0]
            logs = logs if logit.states is None else logs[np.ix_(logit.states, logit.states)]
            table = (switch if key == SWITCH else within[key])[: len(logs), : len(logs)]
            np.copyto(table, logs, where=table > -np.inf)
        return Chain(self.sizes, self.starts, self.ends, switch, within, self.entry, self.shared)

    @cached_property
    def _inputs(self) -> "_Inputs":
        assert self.batch is not None
        return _Inputs(self.batch, self.logits)

    @cached_property
    def _logs(self) -> Float64Array:
        return np.concatenate([self.switch, self.within, self.entry, [0.0]], axis=None)

    @cached_property
    def _graph(self) -> Graph:
        (n, k), entries, count = self.starts.shape, np.full(len(self._logs), -1), 0
        for key, logit in self.logits.items():
            allowed = logit.edges > -np.inf
            numbers = np.where(allowed, count - 1 + allowed.cumsum().reshape(allowed.shape), -1)
            numbers = numbers if logit.states is None else numbers[np.ix_(logit.states, logit.states)]
            first, size = (0, n) if key == SWITCH else (n * n + key * k * k, k)
            entries[first : first + size**2].reshape(size, size)[: len(numbers), : len(numbers)] = numbers
            count += int(np.count_nonzero(allowed))
        form = "plain" if n == 1 and SWITCH not in self.logits else "shared" if self.shared else "per state"
        possible = (self._logs > -np.inf).tobytes()
        return graph_of(tuple(self.sizes.tolist()), form, possible, entries.tobytes(), count)

    @cached_property
    def _start(self) -> "_StationaryStart | None":
        for key, logit in self.logits.items():
            if logit.stationary:
                assert self.batch is not None
                return _StationaryStart(self, key, self.batch)
        return None

    def is_floored(self, dtype: np.dtype) -> bool:
        if dtype != FLOAT64 or self.batch is None:
            return False
        lowest = self.switch.min() + self.within[self.live[:, :, None] & self.live[:, None]].min()
        if len(self.sizes) > 1 and not self.shared:
            lowest += self.entry[self.live].min()
        for key, logit in self.logits.items():
            _, lows, highs = self._inputs.extent(key)
            reach = np.abs(logit.slopes) @ np.maximum(highs - logit.means, logit.means - lows)
            lowest += logit.edges.min() - logit.edges.max() - 2 * reach.max()
        return bool(lowest > FLOOR)

    def _compile(self, dtype: np.dtype, mode: str | None) -> Any:
        assert self.batch is not None
        graph, inputs, start, rows, sizes = self._graph, self._inputs, self._start, [], [[0]]
        for key, logit in self.logits.items():
            allowed = logit.edges > -np.inf
            rows.append(own := np.zeros((np.count_nonzero(allowed), 1 + len(inputs.centre))))
            own[:, 1:] = (slopes := logit.slopes[allowed]) @ np.eye(len(inputs.centre))[inputs.places[key]]
            own[:, 0] = logit.edges[allowed] + slopes @ (inputs.extent(key)[0] - logit.means)
            sizes.append(allowed.sum(axis=1))
        compiled = kernel("chain", dtype, self.n_substates)
        moves = compiled.Moves(
            graph.inner, graph.first_edge, graph.edges, self._logs[graph.constants],
            np.concatenate(sizes).cumsum(), np.concatenate(rows), inputs.values,
            self.batch.offsets, start and start.starts, start and start.firsts,
        )  # fmt: skip
        starts, ends = self.starts[self.live][None], self.ends[self.live][None]
        mode = mode or ("scaled" if self.is_floored(dtype) else "wide")
        return compiled.Recursion(
            mode, np.array([self.n_substates]), starts, ends, None, None, None, False, False, moves
        )

    def unpack(self, recursion: Any, counts: Float64Array) -> Statistics:
        (n, k), graph, width = self.starts.shape, self._graph, recursion.stride
        ends = np.zeros((2, n, k))
        ends[:, self.live] = counts[: 2 * width].reshape(2, -1)[:, : self.n_substates]
        by_edge, sums = counts[3 * width :][: len(graph.places)], counts[3 * width + len(graph.places) :]
        moves = np.bincount(graph.places, by_edge, len(self._logs))
        within = moves[n * n : n * n + n * k * k].reshape(n, k, k)
        switch = moves[: n * n].reshape(n, n) if graph.inner else within.sum(axis=(1, 2))[None]
        logits = self._logit_sums(sums, float(switch.sum()))
        return Statistics(
            starts=ends[0],
            ends=ends[1],
            entry=moves[-1 - n * k : -1].reshape(n, k),
            switch=switch,
            within=within,
            logits=logits,
            gradients=Statistics(
                {key: own.slope(self.logits[int(key)].means) for key, own in logits.items()}
            ),
        )

    def _logit_sums(self, sums: Float64Array, weight: float) -> Statistics:
        """The kernel's sums are the gradients of all entries, and then the curvatures of all pairs in a row."""
        size, found = 1 + len(self._inputs.centre), Statistics()
        split = size * sum(np.count_nonzero(logit.edges > -np.inf) for logit in self.logits.values())
        gradients, curvatures = (
            sums[:split].reshape(-1, size),
            sums[split:].reshape(-1, size * (size + 1) // 2),
        )
        for key, logit in self.logits.items():
            allowed, n, own = (
                logit.edges > -np.inf,
                len(logit.edges),
                np.append(0, 1 + self._inputs.places[key]),
            )
            pairs = allowed[:, :, None] & allowed[:, None] & (np.arange(n)[:, None] < np.arange(n))
            gradient, curvature = np.zeros((n, n, len(own))), np.zeros((n, n, n, len(own), len(own)))
            entries, n_pairs = np.count_nonzero(allowed), np.count_nonzero(pairs)
            gradient[allowed] = gradients[:entries, own]
            curvature[pairs] = curvatures[:n_pairs, triangle(size)[own[:, None], own]]
            gradients, curvatures = gradients[entries:], curvatures[n_pairs:]
            total = LogitSums(
                *self._inputs.extent(key), gradient, curvature + curvature.swapaxes(1, 2), weight
            )
            found[str(key)] = total + self._start.sums() if logit.stationary and self._start else total
        return found

    def forward(
        self, rows: Float64Array, offsets: IndexArray, resume: Any, leave: Any, predicts: bool
    ) -> tuple[Float64Array, Float64Array | None]:
        """The next frame's inputs may not be known yet, so the predictions are of these frames themselves."""
        n = self.n_substates
        logs = np.empty((len(rows), n * (1 + predicts)))
        self.recursion(FLOAT64).forward(rows, offsets, np.empty(len(offsets) - 1), 1, 0, resume, leave, logs)
        return logs[:, :n], logs[:, n:] if predicts else None

    def count_paths(
        self, substates: IndexArray, offsets: IndexArray, weights: Float64Array | None
    ) -> Statistics:
        return recursions.expect(
            self, _Known(substates, self.n_substates, self.batch), offsets, weights
        ).counts


class _Inputs:
    """The columns that any logit uses, as rows, less their means in this batch."""

    def __init__(self, batch: Batch, logits: dict[int, Logit]) -> None:
        assert batch.inputs is not None
        chosen = {key: input_indices(logit.choice, batch.input_names) for key, logit in logits.items()}
        for key, own in chosen.items():
            logits[key].require_columns(len(own))
        columns = sorted(set().union(*chosen.values()))
        self.places = {key: np.searchsorted(columns, own) for key, own in chosen.items()}
        self.values = np.empty((len(columns), len(batch.inputs) + SLACK))
        used, self.values[:, -SLACK:] = self.values[:, :-SLACK], 0
        for row, column in zip(used, columns, strict=True):
            row[:] = batch.inputs[:, column]
        self.lows, self.highs = used.min(axis=1), used.max(axis=1)
        self.centre = np.minimum(np.maximum(used.sum(axis=1) / used.shape[1], self.lows), self.highs)
        used -= self.centre[:, None]

    def extent(self, key: int) -> tuple[Float64Array, Float64Array, Float64Array]:
        """The centres, least and greatest values of one logit's columns."""
        own = self.places[key]
        return self.centre[own], self.lows[own], self.highs[own]


class _StationaryStart:
    """Each sequence's log `starts`, and room for the posteriors of its first frame: (sequences, substates)."""

    def __init__(self, chain: VaryingChain, key: int, batch: Batch) -> None:
        assert batch.inputs is not None
        logit, (blocks, places) = chain.logits[key], np.nonzero(chain.live)
        self.inputs = batch.inputs[batch.offsets[:-1]][:, input_indices(logit.choice, batch.input_names)]
        self.logs, rows = logit.logs(self.inputs), blocks if key == SWITCH else places
        self.states = rows if logit.states is None else logit.states[rows]
        with np.errstate(divide="ignore"):
            self.starts = np.log(stationary(self.logs)).take(self.states, axis=1) + chain.starts[chain.live]
        self.firsts = np.zeros(self.starts.shape)

    def sums(self) -> LogitSums:
        return stationary_sums(self.inputs, self.logs, self.firsts @ np.eye(self.logs.shape[1])[self.states])


class _Known(Densities):
    """Densities under which only one path is possible."""

    dtype = FLOAT64

    def __init__(self, substates: IndexArray, n_columns: int, batch: Batch | None) -> None:
        self.substates, self.n_columns, self.batch = substates, n_columns, batch

    def evaluate(self, start: int, stop: int, stride: int, keep: bool = False) -> tuple[FloatArray, Any]:
        rows = np.full((stop - start, stride), -np.inf)
        rows[np.arange(stop - start), self.substates[start:stop]] = 0
        return rows, None
