"""The problem with numbers in place of names, and the solvers' own accounting.

Solvers call a list of variant numbers a *plan*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from .._core.problem import Problem, Step

Plan = list[int]
NOTHING = -1


@dataclass(frozen=True)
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
        number = {name: at for at, name in enumerate(problem.values)}
        self.problem, self.count_steps = problem, count_steps
        self.sizes = list(problem.values.values())
        self.results = {number[name] for name in problem.results}
        self.once = [op.once for op in problem.ops]
        self.optional = [op.optional for op in problem.ops]
        self.variants: list[NumberedVariant] = []
        self.of_op: list[range] = []
        for at, op in enumerate(problem.ops):
            self.of_op.append(range(len(self.variants), len(self.variants) + len(op.variants)))
            for v in op.variants:
                inputs, outputs = (tuple(number[name] for name in names) for names in (v.inputs, v.outputs))
                old = number[v.overwrites] if v.overwrites else NOTHING
                extra = self.bytes_of(outputs) + v.workspace - (self.sizes[old] if v.overwrites else 0)
                time = 1.0 if count_steps else v.time
                step = op.name, v.name
                self.variants.append(
                    NumberedVariant(at, step, inputs, outputs, old, time, v.workspace, extra, v.family)
                )

    def bytes_of(self, values: Sequence[int] | set[int]) -> int:
        return sum(self.sizes[value] for value in values)

    @cached_property
    def useful(self) -> list[list[int]]:
        """For each op, its variants less those that another beats in every way."""
        return [[k for k in group if not any(self._beats(o, k) for o in group)] for group in self.of_op]

    def _beats(self, one: int, other: int) -> bool:
        a, b = self.variants[one], self.variants[other]
        same_effect = a.outputs == b.outputs and a.overwrites == b.overwrites and set(a.inputs) <= set(b.inputs)
        no_worse = a.time <= b.time and a.workspace <= b.workspace
        first = (a.time, a.workspace, len(a.inputs), one) < (b.time, b.workspace, len(b.inputs), other)
        return same_effect and no_worse and first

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
        return sum(self.variants[k].time for k in plan)

    def memory(self, plan: Plan) -> list[int]:
        """The bytes in use at each step of a valid plan."""
        live, held, memory = set(self.results), self.bytes_of(self.results), []
        for k in reversed(plan):
            variant = self.variants[k]
            held -= self.bytes_of([value for value in variant.outputs if value in live])
            held += self.bytes_of([value for value in variant.inputs if value not in live])
            live.difference_update(variant.outputs)
            live.update(variant.inputs)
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
        return max(self.memory(plan), default=0)

    def rank(self, plan: Plan, budget_bytes: int) -> tuple[int, float]:
        """Lower is better: first come within the budget, then be fast."""
        return max(self.peak(plan), budget_bytes), self.time(plan)

    def steps(self, plan: Plan) -> tuple[Step, ...]:
        return tuple(self.variants[k].step for k in plan)

    def plan(self, steps: Sequence[Step]) -> Plan:
        number = {variant.step: k for k, variant in enumerate(self.variants)}
        return [number[step] for step in steps]

    def adopt(self, other: "NumberedProblem", plan: Plan) -> Plan:
        """A plan of a problem whose ops and variants are among these."""
        return self.plan(other.steps(plan))
