"""What a schedule does, worked out for people: memory by kind, by module, at the peak and at the floor."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from .._core.names import Names, short_name
from .._core.problem import Op, Variant
from .._core.schedule import Schedule
from .._core.simulator import buffers_of, simulate

KINDS = ("gradients", "activations", "workspace")
NO_MODULE = "(outside any submodule)"


@dataclass
class ModuleRow:
    """`kept_bytes` are held from forward to backward, and `packed_bytes` of them in a compact form."""

    line: str = ""
    kept_bytes: int = 0
    packed_bytes: int = 0
    recomputed: Counter[str] = field(default_factory=Counter)
    in_place: Counter[str] = field(default_factory=Counter)
    algorithms: Counter[str] = field(default_factory=Counter)


class Analysis:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, problem = schedule, schedule.problem
        self.sizes = problem.values
        known = {(op.name, variant.name): (op, variant) for op in problem.ops for variant in op.variants}
        self.ran: list[tuple[Op, Variant]] = [known[step] for step in schedule.steps]
        self.replay, self.buffers = simulate(problem, schedule.steps), buffers_of(problem, schedule.steps)
        self.maker = self.names.maker
        self.turn = next((at for at, (op, _) in enumerate(self.ran) if op.kind == "boundary"), len(self.ran))
        first = {op.name: at for at, (op, _) in reversed(list(enumerate(self.ran)))}
        self.is_again = [first[op.name] != at for at, (op, _) in enumerate(self.ran)]

    @cached_property
    def names(self) -> Names:
        """A report that an earlier release pickled comes without them."""
        return Names(self.schedule.problem)

    def kind_of(self, value: str) -> str:
        return "gradients" if self.maker[value].kind in ("backward", "boundary") else "activations"

    def memory_by_kind(self) -> dict[str, np.ndarray]:
        memory = {kind: np.zeros(len(self.ran), np.int64) for kind in KINDS}
        for buffer in self.buffers:
            memory[self.kind_of(buffer.value)][buffer.first_step : buffer.last_step + 1] += self.sizes[buffer.value]
        for at, (_, variant) in enumerate(self.ran):
            memory["workspace"][at] = variant.workspace
            if variant.overwrites:
                memory[self.kind_of(variant.overwrites)][at] -= self.sizes[variant.overwrites]
        return memory

    def modules(self) -> dict[str, ModuleRow]:
        rows = {op.module or NO_MODULE: ModuleRow() for op in self.schedule.problem.ops}
        for (op, variant), again in zip(self.ran, self.is_again, strict=True):
            row, name = rows[op.module or NO_MODULE], short_name(op.name)
            row.line = row.line or op.line
            row.recomputed.update([name] * again)
            row.in_place.update([name] * bool(variant.overwrites and variant.family != "boundary"))
            if variant.family not in ("", "in-place", "boundary"):
                row.algorithms[name if variant.name == "default" else f"{name}: {variant.name}"] += 1
            if op.name in self.schedule.rewrites.get("layout", ()):
                row.algorithms["channels-last"] = 1
        for buffer in self.buffers:
            if buffer.first_step < self.turn < buffer.last_step:
                op = self.ran[buffer.first_step][0]
                rows[op.module or NO_MODULE].kept_bytes += self.sizes[buffer.value]
                rows[op.module or NO_MODULE].packed_bytes += self.sizes[buffer.value] * (op.kind == "intermediate")
        return rows

    def held_at_peak(self) -> list[str]:
        """The largest first. A value that is being overwritten is counted once, under its new name."""
        old = self.ran[self.replay.peak_step][1].overwrites if self.ran else None
        return sorted((v for v in self.replay.held_at_peak if self.sizes[v] and v != old), key=lambda v: -self.sizes[v])

    def floor(self) -> tuple[int, Op, Variant] | None:
        """The op that needs the most on its own, with its leanest variant."""

        def need(variant: Variant) -> int:
            touched = {*variant.inputs, *variant.outputs} - {variant.overwrites}
            return variant.workspace + sum(self.sizes[value] for value in touched if value)

        leanest = ((op, min(self._first_runs(op), key=need)) for op in self.schedule.problem.ops if not op.optional)
        return max(((need(v), op, v) for op, v in leanest), key=lambda found: found[0], default=None)

    def _first_runs(self, op: Op) -> list[Variant]:
        return [v for v in op.variants if all(self.maker[value] is not op for value in v.inputs)] or list(op.variants)
