"""The plans that come from one schedule: its own, those that repeat nothing, and what short searches make of them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .._core.problem import Op, Problem, Step, Variant
from .._core.schedule import Schedule
from .._graph import Graph, GraphVariant, Node, Value
from .._rewrites import SLICES
from .._rewrites.slicing import slice_bytes
from .._solvers import Settings
from .._solvers.adjust import adjust, once_each
from .sized import Shape, Steps

_MOST_PLANS = 24
_RUNG = 1.1  # shapes whose activations differ by less than this share a plan
_HEADROOM = 0.04  # of the limit, so that a plan also serves somewhat larger shapes
_WORTH_A_SEARCH = 0.01  # of the time
_ATTEMPTS = 3  # a search goes by estimated workspaces, and each attempt learns some real ones
_FINER_SLICES = 1.05  # the time that a region is taken to need, for each finer count of slices


class Plan(NamedTuple):
    """`time_s` is at the schedule's own shape. `step_lists` are as a schedule has them."""

    repeats: bool
    time_s: float
    step_lists: tuple[Steps, ...]


class Repairs:
    """For the graph of `shape`, which may have more rewrites than the schedule. If it `is_fixed`, there is one plan."""

    def __init__(self, schedule: Schedule, shape: Shape, settings: Settings, is_fixed: bool) -> None:
        self._schedule, self._settings, self._is_fixed = schedule, settings, is_fixed
        self._costs = {(op.name, variant.name): variant for op in schedule.problem.ops for variant in op.variants}
        self._add_new_ops(shape)
        self._own = self._plan(*(_completed(steps, shape.sized.graph) for steps in schedule.step_lists))
        self._plans, self._plain, self._tried = [self._own], list[Plan](), set[int]()

    def plain(self, shape: Shape, limit_bytes: int) -> Plan | None:
        """A plan that fits, and gives up no time for that."""
        self.prepare(shape)
        return next((p for p in self._plans if self._is_plain(p) and self._fits(p, shape, limit_bytes)), None)

    def best(self, shape: Shape, limit_bytes: int) -> Plan | None:
        """It searches if nothing fits, and once for each rung at which a plan may do more than it must."""
        self.prepare(shape)
        found = next((plan for plan in self._plans if self._fits(plan, shape, limit_bytes)), None)
        if not self._plain or (found and self._is_plain(found)):
            return found
        rung, fastest = self._rung(shape, limit_bytes), self._plain[0]
        if found and (rung in self._tried or found.time_s <= fastest.time_s * (1 + _WORTH_A_SEARCH)):
            return found
        self._tried.add(rung)
        start = found or self._nearest(shape)
        for target_bytes in (int(limit_bytes * (1 - _HEADROOM)), limit_bytes)[: 1 if found else 2]:
            new = start and self._search(shape, start, target_bytes, limit_bytes)
            if new and (not found or self._rank(new) < self._rank(found)):
                self._add(new)
                return new
        return found

    def own(self, shape: Shape) -> Plan | None:
        """The schedule's steps, if they can run at this shape with any amount of memory."""
        return self._own if self._is_valid(self._own, shape) and all(map(shape.measure, self._own.step_lists)) else None

    def prepare(self, shape: Shape) -> None:
        if self._plain or self._is_fixed:
            return
        self._plain = sorted(map(self._plan, once_each(self.problem(shape), self._settings.without)))
        for plan in self._plain:
            if self._own.repeats or plan.time_s < self._own.time_s * (1 - _WORTH_A_SEARCH) or self._has_new_ops:
                self._add(plan)

    def note_solved(self, shape: Shape, limit_bytes: int) -> None:
        """A short search would not beat the schedule where it was planned."""
        if self._plain:
            self._tried.add(self._rung(shape, limit_bytes))

    def growth(self, shape: Shape) -> float:
        """Of the values, since the schedule's own shape."""
        then, numbers = self._schedule.problem.values, shape.sized.numbers
        shared = then.keys() & numbers.keys()
        return _ratio(shape.value_bytes[[numbers[name] for name in shared]].sum(), sum(map(then.__getitem__, shared)))

    def problem(self, shape: Shape, step_lists: Sequence[Steps] = ()) -> Problem:
        """Times are the schedule's, scaled by each op's tensors. So are the workspaces that are not known here.

        Of the variants that divide by a norm's scale, it has only those of `step_lists`.
        """
        sized, then, growth = shape.sized, self._schedule.problem.values, self.growth(shape)
        now = dict(zip(sized.numbers, shape.value_bytes.tolist(), strict=True))
        used, copy_bytes = set[Step]().union(*step_lists), max(map(shape.copy_bytes, step_lists), default=0)

        def scaled(node: Node, wiring: Variant) -> Variant:
            cost, known_bytes = self._costs[node.name, wiring.name], shape.workspace_bytes((node.name, wiring.name))
            names = (*wiring.inputs, *wiring.outputs)
            ratio = _ratio(sum(now[name] for name in names), sum(then.get(name, now[name] / growth) for name in names))
            workspace = int(cost.workspace * ratio) if known_bytes is None else known_bytes + copy_bytes
            inputs = (*wiring.inputs, *(token.name for token in node.follows))
            return Variant(
                wiring.name, inputs, wiring.outputs, cost.time * ratio, workspace, wiring.overwrites, wiring.family
            )

        def is_offered(node: Node, variant: GraphVariant) -> bool:
            step = node.name, variant.name
            return step in used or (step in self._costs and not variant.undoes and not variant.spare)

        ops = []
        for node, wiring in zip(sized.graph.nodes, sized.wiring.ops, strict=True):
            pairs = zip(node.variants, wiring.variants, strict=True)
            if variants := tuple(scaled(node, wired) for variant, wired in pairs if is_offered(node, variant)):
                once = node.once or node.kept
                ops.append(Op(node.name, variants, once, node.optional, node.kind, node.module, node.line))
        return replace(self._schedule.problem, values=now, results=sized.wiring.results, ops=tuple(ops))

    def _add_new_ops(self, shape: Shape) -> None:
        """Sliced regions share out the time of the ops that they replace. Any other new op is taken to be free."""
        ops, nodes = {op.name: op for op in self._schedule.problem.ops}, shape.sized.graph.nodes
        new = [node for node in nodes if not node.optional and node.name not in ops]
        self._has_new_ops = bool(new)
        gone = (ops[name] for name in ops.keys() - {node.name for node in nodes} if not ops[name].optional)
        sliced = [node for node in new if node.variants[0].family in SLICES]
        each_s, growth = sum(op.variants[0].time for op in gone) / max(len(sliced), 1), self.growth(shape)
        for node in new:
            for at, variant in enumerate(shape.bind(node.variants)):
                time_s, workspace = (node in sliced) * each_s * _FINER_SLICES**at, int(slice_bytes(variant) / growth)
                self._costs[node.name, variant.name] = Variant(variant.name, (), (), time_s, workspace)

    def _plan(self, *step_lists: Steps) -> Plan:
        steps = step_lists[0]
        return Plan(len(dict(steps)) < len(steps), sum(self._costs[step].time for step in steps), step_lists)

    def _add(self, plan: Plan) -> None:
        found = [known for known in self._plans if known is not self._own and known not in self._plain]
        if len(found) >= _MOST_PLANS:
            self._plans.remove(found[len(found) // 2])  # its neighbours are nearly as good
        self._plans = sorted(dict.fromkeys([*self._plans, plan]), key=self._rank)

    def _is_plain(self, plan: Plan) -> bool:
        slowest_s = self._plain[-1].time_s if self._plain else 0
        return not plan.repeats and plan.time_s <= slowest_s * (1 + _WORTH_A_SEARCH)

    def _rank(self, plan: Plan) -> tuple[bool, float]:
        return not self._is_plain(plan), plan.time_s

    def _is_valid(self, plan: Plan, shape: Shape) -> bool:
        timelines = map(shape.sized.timeline, plan.step_lists)
        return all(each and (self._is_fixed or not each.repeats_kept) for each in timelines)

    def _fits(self, plan: Plan, shape: Shape, limit_bytes: int) -> bool:
        return self._is_valid(plan, shape) and all(shape.fits(steps, limit_bytes) for steps in plan.step_lists)

    def _nearest(self, shape: Shape) -> Plan | None:
        valid = (plan for plan in self._plans if self._is_valid(plan, shape))
        return min(valid, key=lambda plan: shape.tensor_bytes(plan.step_lists[-1]).max(), default=None)

    def _rung(self, shape: Shape, limit_bytes: int) -> int:
        plain = self._plain[0]
        kept_bytes = shape.kept_bytes(plain.step_lists[0]) if self._is_valid(plain, shape) else 0
        return math.floor(math.log(_ratio(kept_bytes, max(limit_bytes, 0)), _RUNG))

    def _search(self, shape: Shape, start: Plan, target_bytes: int, limit_bytes: int) -> Plan | None:
        steps: Steps | None = start.step_lists[-1]
        for _ in range(_ATTEMPTS):
            assert steps is not None
            if (steps := adjust(self.problem(shape, [steps]), target_bytes, steps, self._settings)) is None:
                return None
            if self._fits(plan := self._plan(steps), shape, limit_bytes):
                return plan
            if not self._is_valid(plan, shape):
                return None
        return None


def _ratio(now: float, then: float) -> float:
    return float(now + 1) / (then + 1)


def _completed(steps: Steps, graph: Graph) -> Steps:
    """Without the ops that a further rewrite has replaced, and with its new ones, each as early as it can run."""
    variants = {(node.name, variant.name): variant for node in graph.nodes for variant in node.variants}
    placed = [(at, step) for at, step in enumerate(steps) if step in variants]
    made_at, read_at = dict[Value | None, int](), dict[Value | None, int]()

    def enter(at: int, variant: GraphVariant) -> None:
        made_at.update({value: at for value in variant.outputs if value not in made_at})
        read_at.update({value: max(at, read_at.get(value, at)) for value in variant.inputs})

    for at, step in placed:
        enter(at, variants[step])
    present = {name for name, _ in steps}
    for node in (node for node in graph.nodes if not node.optional and node.name not in present):
        variant = node.variants[0]
        at = max([read_at.get(variant.overwrites, -1), *(made_at.get(value, -1) for value in variant.inputs)])
        placed.append((at, (node.name, variant.name)))
        enter(at, variant)
    return tuple(step for _, step in sorted(placed, key=lambda pair: pair[0]))
