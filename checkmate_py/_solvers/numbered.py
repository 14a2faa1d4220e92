"""The problem with numbers in place of names, and the solvers' own accounting.

Solvers call a list of variant numbers a *plan*.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

from .._core.problem import Problem, Step

F = TypeVar("F", bound=Callable[..., Any])

Plan = list[int]
NOTHING = -1

_REMEMBERED_PEAKS = 16


@dataclass(slots=True)
class NumberedVariant:
    """A variant with numbers for names. `extra_bytes` is what its step needs on top of all that was held before it."""

    op: int
    step: Step
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    overwrites: int
    time: float
    workspace: int
    extra_bytes: int
    family: str


class NumberedProblem:
    """With `count_steps` every variant takes one unit of time, so that no result depends on a measured time."""

    def __init__(self, problem: Problem, count_steps: bool = False) -> None:
        number = {name: at for at, name in enumerate(problem.values)}.__getitem__
        self.problem, self.count_steps = problem, count_steps
        self.sizes = list(problem.values.values())
        self.results = set(map(number, problem.results))
        self.once = [op.once for op in problem.ops]
        self.optional = [op.optional for op in problem.ops]
        self.variants: list[NumberedVariant] = []
        self.of_op: list[range] = []
        self.answers: dict[Any, Any] = {}
        self._peaks: dict[tuple[int, ...], int] = {}
        for at, op in enumerate(problem.ops):
            self.of_op.append(range(len(self.variants), len(self.variants) + len(op.variants)))
            for v in op.variants:
                inputs, outputs = tuple(map(number, v.inputs)), tuple(map(number, v.outputs))
                old = number(v.overwrites) if v.overwrites else NOTHING
                extra = self.bytes_of(outputs) + v.workspace - (self.sizes[old] if v.overwrites else 0)
                time = 1.0 if count_steps else v.time
                step = op.name, v.name
                self.variants.append(
                    NumberedVariant(at, step, inputs, outputs, old, time, v.workspace, extra, v.family)
                )

    def bytes_of(self, values: Sequence[int] | set[int]) -> int:
        return sum(map(self.sizes.__getitem__, values))

    @cached_property
    def useful(self) -> list[list[int]]:
        """For each op, its variants less those that another beats in every way."""
        return [
            [k for k in group if not any(o != k and self._beats(o, k) for o in group)] if len(group) > 1 else [*group]
            for group in self.of_op
        ]

    def _beats(self, one: int, other: int) -> bool:
        a, b = self.variants[one], self.variants[other]
        if a.outputs != b.outputs or a.overwrites != b.overwrites or a.time > b.time or a.workspace > b.workspace:
            return False
        first = (a.time, a.workspace, len(a.inputs), one) < (b.time, b.workspace, len(b.inputs), other)
        return first and set(a.inputs) <= set(b.inputs)

    @cached_property
    def producers(self) -> list[list[int]]:
        """For each value, the useful variants that make it."""
        producers: list[list[int]] = [[] for _ in self.sizes]
        for group in self.useful:
            for k in group:
                for value in self.variants[k].outputs:
                    producers[value].append(k)
        return producers

    def time(self, plan: Plan) -> float:
        return sum([self.variants[k].time for k in plan])

    def memory(self, plan: Plan) -> list[int]:
        """The bytes in use at each step of a valid plan."""
        live, held, sizes, memory = set(self.results), self.bytes_of(self.results), self.sizes, []
        for variant in map(self.variants.__getitem__, reversed(plan)):
            for value in variant.outputs:
                if value in live:
                    live.remove(value)
                    held -= sizes[value]
            for value in variant.inputs:
                if value not in live:
                    live.add(value)
                    held += sizes[value]
            memory.append(held + variant.extra_bytes)
        return memory[::-1]

    def is_valid(self, plan: Plan) -> bool:
        there: set[int] = set()
        runs = [0] * len(self.of_op)
        for k in plan:
            variant = self.variants[k]
            if not there.issuperset(variant.inputs):
                return False
            there.discard(variant.overwrites)
            there.update(variant.outputs)
            runs[variant.op] += 1
        counts = zip(runs, self.once, self.optional, strict=True)
        return self.results <= there and all((n or optional) and (n <= 1 or not once) for n, once, optional in counts)

    def peak(self, plan: Plan) -> int:
        """Solvers ask about their best plan again and again, so the last answers are kept."""
        if (peak := self._peaks.get(key := tuple(plan))) is None:
            if len(self._peaks) >= _REMEMBERED_PEAKS:
                self._peaks.clear()
            peak = self._peaks[key] = max(self.memory(plan), default=0)
        return peak

    def rank(self, plan: Plan, budget_bytes: int) -> tuple[int, float]:
        """Lower is better: first come within the budget, then be fast."""
        return max(self.peak(plan), budget_bytes), self.time(plan)

    def steps(self, plan: Plan) -> tuple[Step, ...]:
        return tuple(self.variants[k].step for k in plan)

    def plan(self, steps: Sequence[Step]) -> Plan:
        return [self._number[step] for step in steps]

    @cached_property
    def _number(self) -> dict[Step, int]:
        return {variant.step: k for k, variant in enumerate(self.variants)}

    def adopt(self, other: "NumberedProblem", plan: Plan) -> Plan:
        """A plan of a problem whose ops and variants are among these."""
        return plan if other is self else self.plan(other.steps(plan))


def remembered(function: F) -> F:
    """For a function of a numbered problem that many solvers call. They share its answer, and must not change it."""

    @wraps(function)
    def recall(numbered: NumberedProblem, *arguments: Any) -> Any:
        if (key := (function, *arguments)) not in numbered.answers:
            numbered.answers[key] = function(numbered, *arguments)
        return numbered.answers[key]

    return cast(F, recall)
