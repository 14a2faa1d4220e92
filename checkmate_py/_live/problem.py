"""A recorded forward and its backward, as problems for the solvers, and their answers as programs.

A value of zero bytes, a token, follows each op and so pins the order of first runs. Calls are named as `scopes` has it,
and a call's results are its name with ":0", ":1" and so on.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from .._core.budget import format_bytes
from .._core.problem import Op, Problem, Step, Variant
from .._core.simulator import buffers_of
from .backward import Program
from .costs import Costs
from .forward import Forward
from .gradients import read_gradients
from .ledger import NOTHING, Entry
from .scopes import module_of
from .values import OUTSIDE

VARIANT = "default"
TOKEN = ":done"

_HELD = "outputs"
SCALAR_BYTES = 8
_LOSS_SCALARS = 2  # a scalar loss and its gradient, which a caller makes outside the model
_LOSS_COPIES = 4  # of the outputs. A squared error takes three beside them and their gradient, and a cast one more
_NOTABLE = 1 / 16  # of the largest value. When Python lets go of a smaller one is left to the guard in forward
# Beside a sharded module's weights lie the next one's, the buffer that they come in, and that for their gradients.
_GATHERED_COPIES = 4


@dataclass(frozen=True)
class Room:
    """How much a problem leaves free for what it cannot know: a loss outside the model, and unmeasured nodes.

    Within a budget, each gets what it may need, as far as that leaves a fair share for what is kept. Without a budget,
    for the floor, unmeasured nodes get all that they may need.
    """

    budget_bytes: int | None = None
    for_a_loss: bool = False


class LiveStep:
    """Its problems take a `Room`. They hold the weights' new gradients to the end, unless it `releases` them."""

    releases = False

    def __init__(self, name: str, forward: Forward, costs: Costs) -> None:
        self.name, self._log, self._costs, self._lines = name, forward.log, costs, forward.lines
        self.gradients = read_gradients(forward, costs)
        self.kept = forward.kept  # measuring may have dropped some
        self._fixed = {value.number for value in forward.ledger.fixed_values()} - {OUTSIDE}
        self._values, entries = set(forward.backward.values), self._log.entries
        self._names = {number: f"{e.name}:{at}" for e in entries for at, number in enumerate(e.outputs)}
        self._stages = self.gradients.stages
        self._reads = [
            list(dict.fromkeys(s.value.number for s in stage.saved if s.value and s.value.number in self._names))
            for stage in self._stages
        ]
        self._stage_of = {saved.number: at for at, stage in enumerate(self._stages) for saved in stage.saved}
        for stage in self._stages:
            stage.saved = []
        # A Python number in a call becomes a tensor on the CPU, which autograd saves without a hook.
        self._numbers_bytes = SCALAR_BYTES * len(entries) * (costs.device.type == "cpu")
        self._until = self._last_stages()
        self._replayable = [e for e in entries if not e.once and any(n in self._until for n in e.outputs)]

    def with_releases(self, releases: bool) -> "LiveStep":
        twin = copy.copy(self)
        twin.releases = releases
        return twin

    @property
    def _released(self) -> dict[int, int]:
        """A sharded module's whole gradients stay until all of them are there."""
        return self.gradients.finished if self.releases and not self._log.gathered_bytes else {}

    @property
    def output_bytes(self) -> int:
        return sum(self._log.sizes[number] for number in self._log.held)

    def _last_stages(self) -> dict[int, int]:
        """For each value that backward may need, the last stage that may."""
        until = {number: at for at, numbers in enumerate(self._reads) for number in numbers}
        for entry in reversed(self._log.entries):
            if not entry.once and (last := max((until.get(n, -1) for n in entry.outputs), default=-1)) >= 0:
                until.update((number, max(until.get(number, -1), last)) for number in entry.inputs)
        return until

    @cached_property
    def held_bytes(self) -> int:
        """What stays until backward ends, whatever the schedule."""
        log = self._log
        held = sum(log.sizes[number] for number in log.held | (self._fixed - self._until.keys()))
        gathered = _GATHERED_COPIES * max(log.gathered_bytes.values(), default=0)
        loss = _LOSS_SCALARS * self._costs.counted(SCALAR_BYTES)
        return held + log.copied_bytes + log.changed_input_bytes + gathered + loss + self._numbers_bytes

    @cached_property
    def _pinned(self) -> list[int]:
        """The values that cannot be replayed, and that backward may need. Each is held until it no longer may."""
        return sorted((self._fixed & self._until.keys()) - self._log.roots)

    @cached_property
    def pinned_bytes(self) -> int:
        return sum(self._log.sizes[number] for number in self._pinned)

    @property
    def forward_bytes(self) -> int:
        """What forward needs, however little is kept. It is known only for the calls that ran while nothing was."""
        gathered = (_GATHERED_COPIES - 1) * max(self._log.gathered_bytes.values(), default=0)
        return self._log.least_bytes + gathered + self._numbers_bytes

    @property
    def copied_bytes(self) -> int:
        return self._log.copied_bytes

    @property
    def has_guesses(self) -> bool:
        return any(stage.doubt_bytes for stage in self._stages)

    @property
    def is_bound_by_python(self) -> bool:
        """Whether `forward_bytes` are needed by a call, and not by a node as it is measured."""
        return not self._log.least_for[0]

    def describe_forward(self) -> str:
        log, at = self._log, min(self._log.least_at, len(self._log.entries) - 1)
        gone = {entry.overwrites for entry in log.entries[:at]}
        held = [n for e in log.entries[:at] for n in e.outputs if log.released.get(n, at + 1) > at and n not in gone]
        largest = sorted(held, key=lambda number: -log.sizes[number])[:3]
        names = ", ".join(f"{self._names[number]} ({format_bytes(log.sizes[number])})" for number in largest)
        what, need_bytes = log.least_for
        if what:
            beside = f"beside {format_bytes(log.least_bytes - need_bytes)} that forward has left and cannot drop"
            return f"in backward at {what}, which needs {format_bytes(need_bytes)} for its own tensors, {beside}"
        name = log.entries[at].name
        where = f"{name} ({self._lines[name]})" if name in self._lines else name
        need = f"in forward at {where}, which needs {format_bytes(need_bytes)} of workspace,"
        return f"{need} while the model's own code holds {len(held)} tensors" + (f", such as {names}" if names else "")

    def describe_pinned(self) -> str:
        largest = sorted(self._pinned, key=lambda number: -self._log.sizes[number])[:3]
        return ", ".join(f"{self._names[n]} ({format_bytes(self._log.sizes[n])})" for n in largest)

    # Problems

    def eager(self) -> Problem:
        """The whole, with the sizes that the allocator usually counts, and without what only replays need."""
        problem, slack = self.with_releases(False).whole(Room(0)), self._costs.rounding.slack
        values = {name: size - slack if size > 2 * slack else size for name, size in problem.values.items()}
        values[_HELD] -= min(self._log.copied_bytes, values[_HELD])
        return replace(problem, values=values)

    def whole(self, room: Room) -> Problem:
        """Forward and backward."""
        ops = []
        token: tuple[str, ...] = ()
        for op in self._forward_ops():
            (variant,) = op.variants
            inputs, outputs, token = (*variant.inputs, *token), (*variant.outputs, op.name + TOKEN), (op.name + TOKEN,)
            chained = Variant(VARIANT, inputs, outputs, variant.time, variant.workspace, variant.overwrites)
            ops.append(Op(op.name, (chained,), op.once, kind=op.kind, module=op.module, line=op.line))
        return self._problem([*ops, *self._backward_ops(token, room)])

    def rest(self, kept: Collection[int], room: Room) -> Problem:
        """Backward alone, after a forward that has kept these values."""
        there = tuple(self._names[n] for n in sorted({*self._pinned, *kept} & self._until.keys()))
        start = Op("start", (Variant(VARIANT, (), (*there, "start" + TOKEN), 0.0),), once=True, kind="forward")
        boundary, *stages = self._backward_ops(("start" + TOKEN,), room)
        # A sharded module's weights are there again only once its backward has begun.
        opening = {stage.unit: before.name + TOKEN for before, stage in reversed(list(pairwise(self._stages)))}
        opening[0] = boundary.name + TOKEN
        replays = [self._call_op(e, (opening[e.unit],)) for e in self._replayable if e.unit in opening]
        return self._problem([start, boundary, *replays, *stages])

    def _problem(self, ops: list[Op]) -> Problem:
        sizes = {name: self._log.sizes[number] for number, name in self._names.items()}
        sizes |= {_gradient(number): size for number, size in enumerate(self.gradients.sizes)}
        sizes[_HELD] = self.held_bytes
        values = {name: sizes.get(name, 0) for op in ops for name in op.variants[0].outputs}
        released = self._released
        results = (_HELD, *(_gradient(number) for number in self.gradients.results if number not in released))
        return Problem(self.name, values, results, tuple(ops), self._costs.hardware.name())

    def _call_op(self, entry: Entry, gate: tuple[str, ...] = ()) -> Op:
        """With a `gate` it is a replay."""
        names, roots = self._names, self._log.roots
        inputs = dict.fromkeys(names[n] for n in entry.inputs if n not in roots and n in names)
        is_in_place = (
            entry.overwrites in names and self._log.sizes[entry.overwrites] == self._log.sizes[entry.outputs[0]]
        )
        variant = Variant(
            VARIANT, (*inputs, *gate), tuple(names[number] for number in entry.outputs), entry.cost.time_s,
            entry.cost.workspace, names[entry.overwrites] if is_in_place else None,
        )  # fmt: skip
        return Op(entry.name, (variant,), entry.once, bool(gate), "forward", *self._place(entry.name))

    def _place(self, name: str) -> tuple[str, str]:
        """The module and the source line of a call or a stage."""
        return module_of(name), self._lines.get(name, "")

    def _forward_ops(self) -> Iterator[Op]:
        """An op for each call that matters, and one for each run of the others and of Python's letting go."""
        log, there = self._log, set[int]()
        notable = _NOTABLE * max(log.sizes, default=0)
        last_read = {number: at for at, entry in enumerate(log.entries) for number in entry.inputs}
        let_go: dict[int, list[int]] = {}
        for number, at in log.released.items():
            if number != OUTSIDE and log.sizes[number] > notable and at > last_read.get(number, -1) + 1:
                let_go.setdefault(at - 1, []).append(number)
        yield Op("python", (Variant(VARIANT, (), (), 0.0, self.forward_bytes),), once=True, kind="forward")
        others: list[Entry] = []
        reads: list[int] = []
        for at, entry in enumerate(log.entries):
            is_needed = any(number in self._until for number in entry.outputs)
            if is_needed or entry.overwrites in there or any(log.sizes[number] > notable for number in entry.outputs):
                yield from self._others_op(log.entries[at - 1].name, others, reads)
                inputs = tuple(number for number in entry.inputs if number in there)
                overwrites = entry.overwrites if entry.overwrites in there else NOTHING
                yield self._call_op(
                    entry._replace(inputs=inputs, overwrites=overwrites, once=entry.once or not is_needed)
                )
                there.update(entry.outputs)
                there.discard(overwrites)
                others, reads = [], []
            else:
                others.append(entry)
                reads += there.intersection(entry.inputs)
            reads += there.intersection(let_go.get(at, ()))
        yield from self._others_op("last", others, reads)

    def _others_op(self, after: str, entries: list[Entry], reads: list[int]) -> Iterator[Op]:
        inputs = tuple(self._names[number] for number in sorted(set(reads) - self._log.roots))
        if inputs or entries:
            costs = [entry.cost for entry in entries]
            time_s, need_bytes = sum(cost.time_s for cost in costs), max((cost.peak_bytes for cost in costs), default=0)
            variant = Variant(VARIANT, inputs, (), time_s, need_bytes)
            yield Op(f"{after}.python", (variant,), True, False, "forward", *self._place(after))

    def _backward_ops(self, token: tuple[str, ...], room: Room) -> list[Op]:
        ending: dict[int, list[int]] = {}
        for number in self._pinned:
            ending.setdefault(self._until[number], []).append(number)
        taken: dict[int, list[int]] = {}
        for number, at in self._released.items():
            if number not in self._stages[at].outputs:
                taken.setdefault(at, []).append(number)
        ops = []
        for at, (stage, reads) in enumerate(zip(self._stages, self._reads, strict=True)):
            read = dict.fromkeys(self._names[n] for n in (*reads, *ending.get(at, ())) if n not in self._log.roots)
            gradients = map(_gradient, (*stage.inputs, *taken.get(at, ())))
            inputs, token = (*read, *gradients, *token), (stage.name + TOKEN,)
            outputs = (*map(_gradient, stage.outputs), *token, *([] if at else [_HELD]))
            workspace = stage.workspace + self._spare_bytes(at, room)
            variant = Variant(VARIANT, inputs, outputs, stage.time_s, workspace)
            kind = "backward" if at else "boundary"
            ops.append(Op(stage.name, (variant,), True, False, kind, *self._place(stage.name)))
        return ops

    def _spare_bytes(self, at: int, room: Room) -> int:
        stage = self._stages[at]
        wanted = stage.doubt_bytes
        if at == 0 and room.for_a_loss:
            wanted = max(wanted, _LOSS_COPIES * self.gradients.outside_loss_bytes - stage.workspace)
        if not wanted or room.budget_bytes is None:
            return wanted
        needed = (
            self.held_bytes + self.pinned_bytes + stage.peak_bytes + sum(self._log.sizes[n] for n in self._reads[at])
        )
        return max(min(wanted, (room.budget_bytes - needed) // 2), 0)

    # Programs

    def program(self, rest: Problem, steps: Sequence[Step]) -> Program:
        """From steps for a problem that `rest` gave."""
        numbers = {name: number for number, name in self._names.items() if number in self._until}
        numbers = {name: n for name, n in numbers.items() if n not in self._fixed and n in self._values}
        calls = {entry.name: at for at, entry in enumerate(self._log.entries)}
        ending: dict[int, list[int]] = {}
        kept = set()
        for buffer in buffers_of(rest, steps):
            if buffer.value in numbers:
                ending.setdefault(buffer.last_step, []).append(~numbers[buffer.value])
                if buffer.first_step == 0 < buffer.last_step:
                    kept.add(numbers[buffer.value])
        actions: list[tuple[int, ...]] = [()]
        pending: list[int] = []
        for at, (name, _) in list(enumerate(steps))[2:]:
            if name in calls:
                unused = (
                    ~n for n in self._log.entries[calls[name]].outputs if n not in self._until and n in self._values
                )
                pending += [calls[name], *ending.get(at, ()), *unused]
            else:
                actions.append(tuple(pending))
                pending = list(ending.get(at, ()))
        return Program(frozenset(kept), self._stage_of, tuple(actions))


def _gradient(number: int) -> str:
    return f"gradient_{number}"
