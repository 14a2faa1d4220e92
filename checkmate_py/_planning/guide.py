"""What a live schedule says by name, so that a step with other branches or sizes can follow it where it matches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .._core.problem import Op, Problem, Step
from .._core.simulator import buffers_of
from .._live.problem import TOKEN, VARIANT


@dataclass(frozen=True)
class Guide:
    """`kept` has the results that forward keeps of each call, and `replays` the calls to replay before each stage."""

    kept: Mapping[str, tuple[int, ...]]
    replays: Mapping[str, tuple[str, ...]]

    @staticmethod
    def of(problem: Problem, steps: Sequence[Step]) -> "Guide":
        kinds = {op.name: op.kind for op in problem.ops}
        turn = next((at for at, (name, _) in enumerate(steps) if kinds[name] == "boundary"), 0)
        kept: dict[str, tuple[int, ...]] = {op.name: () for op in problem.ops if op.kind == "forward"}
        for buffer in buffers_of(problem, steps):
            call, _, position = buffer.value.rpartition(":")
            if buffer.first_step < turn < buffer.last_step and call in kept and position.isdecimal():
                kept[call] += (int(position),)
        replays, pending = {}, []
        for name, _ in steps[turn + 1 :]:
            if kinds[name] == "forward":
                pending.append(name)
            else:
                replays[name], pending = tuple(pending), []
        return Guide(kept, replays)

    def over(self, earlier: "Guide") -> "Guide":
        """A branch that this guide's step did not take stays as it was planned."""
        return Guide({**earlier.kept, **self.kept}, {**earlier.replays, **self.replays})

    def steps(self, problem: Problem) -> tuple[Step, ...]:
        """Valid steps for a live problem. What the guide takes for kept, and forward has not kept, is made first."""
        turn = next(at for at, op in enumerate(problem.ops) if op.kind == "boundary")
        run = _Run(problem)
        for op in problem.ops[: turn + 1]:
            run.add(op)
        wanted: list[Op] = []
        needed: set[str] = set()
        for stage in reversed([op for op in problem.ops if op.kind == "backward"]):
            wanted.append(stage)
            needed.update(stage.variants[0].inputs)
            for name in reversed(self.replays.get(stage.name, ())):
                call = run.calls.get(name)
                if call and run.is_allowed(call, stage) and any(map(_is_tensor, needed & {*call.variants[0].outputs})):
                    wanted.append(call)
                    needed.difference_update(call.variants[0].outputs)
                    needed.update(call.variants[0].inputs)
        run.make(value for value in needed if value in run.makers and run.is_open(run.makers[value]))
        for op in reversed(wanted):
            run.add(op)
        return tuple((op.name, VARIANT) for op in run.ops)


def _is_tensor(value: str) -> bool:
    return not value.endswith(TOKEN)


class _Run:
    """Ops in order, with replays for whatever they read that is not there."""

    def __init__(self, problem: Problem) -> None:
        self.ops: list[Op] = []
        self.calls = {op.name: op for op in problem.ops if not op.once}
        self.makers = {value: op for op in self.calls.values() for value in op.variants[0].outputs}
        self._order = {op.name: at for at, op in enumerate(problem.ops)}
        self._there: set[str] = set()

    def is_allowed(self, call: Op, stage: Op) -> bool:
        """Whether the token that the call waits for comes before the stage."""
        return self._order[call.variants[0].inputs[-1].removesuffix(TOKEN)] < self._order[stage.name]

    def is_open(self, call: Op) -> bool:
        return call.variants[0].inputs[-1] in self._there

    def add(self, op: Op) -> None:
        (variant,) = op.variants
        while not self._there.issuperset(variant.inputs):  # a replay in place can take one that was there
            self.make(variant.inputs)
        self.ops.append(op)
        self._there.discard(variant.overwrites or "")
        self._there.update(variant.outputs)

    def make(self, values: Iterable[str]) -> None:
        pending, calls = list(values), {}
        while pending:
            value = pending.pop()
            if value not in self._there and (call := self.makers[value]).name not in calls:
                calls[call.name] = call
                pending += call.variants[0].inputs
        for name in sorted(calls, key=self._order.__getitem__):
            self.add(calls[name])
