"""Many starts of one small model as a single record, so that an iteration of all costs little more than one's."""

from typing import Any, Self

import numpy as np

from thmm_ext.emissions.emission_set import Mixtures, emission_set
from thmm_ext.emissions.frames import Frames
from thmm_ext.inference.batch import FLOAT64, Float64Array, IndexArray
from thmm_ext.inference.hmm import lanes
from thmm_ext.inference.statistics import Statistics
from thmm_ext.inference.threads import stop_if_interrupted
from thmm_ext.models.markov import collapse
from thmm_ext.parameters.coordinates import Coordinates
from thmm_ext.parameters.probabilities import TRACE
from thmm_ext.parameters.record import Node, Parameters
from thmm_ext.parameters.update import Rows, Update
from thmm_ext.training.acceleration import GROWTH, extrapolated, next_longest, step_length
from thmm_ext.training.convergence import gain_left, gain_ratio
from thmm_ext.training.search import Population

SLOWEST = 0.95  # the most that the ratio of two gains is trusted to be so early
MOST_STATES = 16  # beyond this, one chain fills the vector lanes itself


def fits_side_by_side(record: Any) -> bool:
    """Whether the model is one plain chain, with no ends, over emissions of our own families."""
    root = record.root
    nested = any(issubclass(node.kind, Mixtures) for part in root.parts for node in part.walk())
    timed = "durations" in root.slots or ("ends" in root.slots and record.value(root, "ends") is not None)
    return not (nested or timed or record.modules) and record.n_states <= MOST_STATES


class SideBySide(Population[Any]):
    """Each emission's node stands for that emission in every member, and each table of the chain gains a first
    axis. The families and their M-steps then serve as they are. Column state * members + member is one's state."""

    explorer: Any
    COUNTS_PRIORS = False
    STEP_WORK, FRAME_SHARE, MOST_RACES, MULTIPLE = 3e3, 0.3, 7, lanes.LANES

    def __init__(
        self, explorer: Any, one: Any, count: int, values: dict[int, Float64Array] | None = None
    ) -> None:
        """`values` are (distributions, members, numbers) for each trained slot; by default those of `one`."""
        self.explorer, self.one, self.count = explorer, one, count
        self.sizes = _sizes(one)
        if values is None:
            values = {
                slot: one.values[slot].reshape(size, 1, -1).repeat(count, axis=1)
                for slot, size in self.sizes.items()
            }
        shaped = {
            slot: value.reshape(-1, *one.values[slot].shape[self.sizes[slot] > 1 :])
            for slot, value in values.items()
        }
        done: dict[int, Node] = {}
        parts = tuple(_widened(part, count, done) for part in one.root.parts)
        self.all: Parameters = one.replace(shaped, root=one.root._replace(parts=parts))
        self.emissions = emission_set(parts, ["a state"] * (one.n_states * count), self.all).racing(
            explorer.frames
        )
        self.transitions = one.decoding().transitions
        self._free: Coordinates[Any] | None = None

    def __len__(self) -> int:
        return self.count

    def _by_member(self, slot: int) -> Float64Array:
        return self.all.values[slot].reshape(self.sizes[slot], self.count, -1)

    def only(self, members: IndexArray) -> Self:
        values = {slot: self._by_member(slot)[:, members] for slot in self.sizes}
        return type(self)(self.explorer, self.one, len(members), values)

    def record(self, member: int) -> Any:
        shapes = {slot: self.one.values[slot].shape for slot in self.sizes}
        return self.one.replace(
            {slot: self._by_member(slot)[:, member].reshape(shape).copy() for slot, shape in shapes.items()}
        )

    def _expect(self, frames: Frames, rows: Float64Array) -> tuple[Float64Array, Float64Array, Float64Array]:
        chain = self.transitions.chain(self.all)
        return lanes.expect(
            rows, self.explorer.sample.offsets, np.exp(chain.starts[0]), np.exp(chain.within[0])
        )

    def advance(self, iterations: int) -> tuple[Float64Array, Float64Array]:
        """Three steps of EM and an extrapolation, in turn. A member that this lowers goes back."""
        longest, objectives, path = np.full(self.count, GROWTH), list[Float64Array](), list[Any]()
        with np.errstate(all="ignore"):
            for cycle in range(iterations // 4 + 1):
                stop_if_interrupted()
                if cycle:
                    lengths = step_length(gain_ratio(objectives), longest)
                    self._leap(path, lengths)
                    self.step()
                objective = self.step()
                if cycle:
                    kept = objective >= objectives[-1]
                    longest, objective = (
                        next_longest(longest, lengths, kept),
                        np.where(kept, objective, objectives[-1]),
                    )
                    self._restore(~kept, path[-1])
                objectives, path = [objective], [self.all]
                for _ in range(2):
                    objectives.append(self.step())
                    path.append(self.all)
            return objectives[-1], gain_left(objectives, np.minimum(gain_ratio(objectives), SLOWEST))

    def _leap(self, path: list[Any], lengths: Float64Array) -> None:
        free = self._free = self._free or Coordinates(self.all)
        members = [
            chart.entries // self._by_member(slots[0]).shape[2] % self.count
            for slots, chart, _ in free.tables
        ]
        vectors = [free.vector(record) for record in path]
        new = extrapolated(free, vectors, np.nan_to_num(lengths, nan=1.0)[np.concatenate(members)])
        self._load(free.record(np.where(np.isfinite(new), new, vectors[-1])))

    def _restore(self, members: np.ndarray, old: Any) -> None:
        if members.any():
            values = {slot: self._by_member(slot).copy() for slot in self.sizes}
            for slot, value in values.items():
                value[:, members] = old.values[slot].reshape(value.shape)[:, members]
            self._load(
                old.replace({slot: value.reshape(old.values[slot].shape) for slot, value in values.items()})
            )

    def _load(self, record: Any) -> None:
        self.all, self.emissions = record, self.emissions.at(record)

    def step(self) -> Float64Array:
        frames = self.explorer.frames
        scores, firsts, moves = self._expect(frames, rows := self.emissions.evaluate(frames, FLOAT64, 0))
        self.maximize(frames, rows, firsts, moves)
        return scores

    def maximize(
        self, frames: Frames, weights: Float64Array, firsts: Float64Array, moves: Float64Array, held: Any = ()
    ) -> None:
        """One M-step from the frames' weights and the chains' counts. The `held` slots stay."""
        update = Update(self.all)
        update.strict = True
        emissions = self.emissions
        if held and self.all.root.has("inputs"):  # an intercept must suit the coefficients that stay
            frozen = self.all.with_inertia(lambda i, slot: 1.0 if i in held else slot.inertia)
            emissions = emission_set(frozen.root.parts, emissions.names, frozen)
        sums = emissions.accumulate(None, frames, weights)
        emissions.collect(emissions.statistics(sums, FLOAT64), update)
        self._collect(firsts, moves, update)
        new = update.finish()
        self._load(new.replace({slot: self.all.values[slot] for slot in held}) if held else new)

    def _collect(self, firsts: Float64Array, moves: Float64Array, update: Update) -> None:
        if self.one.root.settings.get(
            "stationary"
        ):  # what the first frames say of the edges waits for the finals
            update.count(Rows(self.one.root.slots["edges"], True, TRACE), moves)
        else:
            none = np.zeros((1, *firsts.shape))
            self.transitions.collect(
                Statistics(starts=firsts[None], within=moves[None], ends=none, entry=none), update
            )

    @np.errstate(all="ignore")  # as in `advance`: a member that has broken down merely ranks last
    def handicaps(self) -> Float64Array:
        if not self.one.root.has("narrows"):
            return np.zeros(self.count)
        frames, n = self.explorer.frames, self.one.n_states
        logs = self.emissions.evaluate(frames, FLOAT64, 0)
        self._expect(frames, posteriors := logs.copy())
        width = self.emissions.n_columns
        each = (rows[:, :width].reshape(len(frames), -1, self.count) for rows in (logs, posteriors))
        return collapse.handicaps(self.one, frames.values, *collapse.by_state(n, *each))


def _sizes(record: Any) -> dict[int, int]:
    """The slots that differ between members, and how many distributions each holds."""
    sizes = {slot: 1 for slot in record.root.slots.values() if record.slots[slot].domain is not None}
    for node in (node for part in record.root.parts for node in part.walk()):
        sizes |= {
            i: node.size for name, i in node.slots.items() if name in getattr(node.kind, "PARAMETERS", ())
        }
    return {slot: size for slot, size in sizes.items() if record.values[slot] is not None}


def _widened(node: Node, count: int, done: dict[int, Node]) -> Node:
    """A node that is used twice stays one."""
    if id(node) not in done:
        parts = tuple(_widened(part, count, done) for part in node.parts)
        done[id(node)] = node._replace(parts=parts, size=node.size * count)
    return done[id(node)]
