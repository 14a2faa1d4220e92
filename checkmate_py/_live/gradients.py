"""Reads backward off autograd's graph: the order of its nodes, what each reads, and the gradients that are alive."""

import bisect
import heapq
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .._torch import private_autograd
from .backward import Saved
from .costs import Costs
from .forms import Form, contiguous, form_of, is_dense
from .forward import Forward
from .nodes import NodeCosts, Slot


@dataclass
class Stage:
    """A node that saved tensors, and those after it that did not. Gradients are numbers."""

    name: str
    unit: int
    saved: list[Saved] = field(default_factory=list)
    time_s: float = 0.0
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    workspace: int = 0
    peak_bytes: int = 0  # of all gradients and workspace
    doubt_bytes: int = 0


@dataclass(frozen=True)
class Gradients:
    """The first stage takes the outputs' gradients, and reads no saved tensor. `results` are held to the end."""

    stages: list[Stage]
    sizes: list[int]
    results: list[int]
    finished: dict[int, int]  # the results that go to weights, with the stage in which autograd takes each
    outside_loss_bytes: int  # the size of the outputs, if the loss is yet to be computed from them


@dataclass(frozen=True)
class _Gradient:
    storage: int
    form: Form
    is_view: bool = False
    is_lazy: bool = False


def read_gradients(forward: Forward, costs: Costs) -> Gradients:
    roots, nodes = _graph(forward)
    walk, measurer = _Walk(costs), NodeCosts(forward, costs)
    for tensor in roots:
        slot = _slot(tensor.grad_fn, tensor.output_nr, costs)
        first = _Gradient(walk.allocate(slot), slot.form)
        walk.hold_to_the_end(first)  # the user may hold it
        walk.pass_on(first, tensor.grad_fn, tensor.output_nr, slot)
    saved, names = _saved_by_node(forward, nodes), _names(forward, nodes)
    for node in nodes:
        if ours := [item for item in saved[node] if isinstance(item, Saved)]:
            walk.begin(Stage(*names[node], ours))
        taken = [_slot(node, at, costs) for at in range(len(private_autograd.gradient_slots(node)))]
        incoming = [walk.waiting.pop((node, at), None) for at in range(len(taken))]
        edges = node.next_functions
        given = [None if target is None else _slot(target, at, costs) for target, at in edges]
        forms = [
            replace(slot, form=g.form, is_lazy=g.is_lazy) if g else None
            for slot, g in zip(taken, incoming, strict=True)
        ]
        cost = measurer.cost(node, forms, given, saved[node])
        outgoing = walk.run(cost, incoming, given)
        for gradient, (target, at), goal in zip(outgoing, edges, given, strict=True):
            if gradient is not None and goal is not None:
                if target in saved:
                    walk.pass_on(gradient, target, at, goal)
                else:
                    walk.finish(gradient, target, at, goal)
        walk.release(*incoming)
    walk.begin(None)
    has_loss = any(tensor.numel() == 1 for tensor in forward.returned)
    outside_bytes = 0 if has_loss else sum(tensor.nbytes for tensor in forward.returned)
    return Gradients(walk.stages, walk.sizes, sorted(walk.users), walk.finished(), outside_bytes)


def _graph(forward: Forward) -> tuple[list[torch.Tensor], list[Any]]:
    """The tensors that backward starts from, and this forward's nodes in the order that they run.

    A scalar output is taken for the loss, so what leads up to it gets no gradient of its own.
    """
    losses = [tensor for tensor in forward.returned if tensor.numel() == 1]
    roots, numbers = list(losses or forward.returned), dict[Any, int]()

    def visit(tensor: torch.Tensor) -> bool:
        pending, before = [tensor.grad_fn], len(numbers)
        while pending:
            node = pending.pop()
            if node is not None and node not in numbers and private_autograd.node_number(node) in forward.nodes:
                numbers[node] = private_autograd.node_number(node)
                pending += [target for target, _ in node.next_functions]
        return len(numbers) > before

    for root in roots:
        visit(root)
    others = sorted((*forward.returned, *forward.held), key=lambda t: -private_autograd.node_number(t.grad_fn))
    roots += [tensor for tensor in others if visit(tensor)]
    return roots, _in_the_engines_order(numbers)


def _in_the_engines_order(numbers: dict[Any, int]) -> list[Any]:
    """Of the nodes that are ready, the latest. A view that was written to gets its node after the op that reads it."""
    nodes, order = sorted(numbers, key=lambda node: -numbers[node]), []
    places = {node: at for at, node in enumerate(nodes)}
    targets = [[places[target] for target, _ in node.next_functions if target in places] for node in nodes]
    waiting = Counter(target for each in targets for target in each)
    ready = [at for at in range(len(nodes)) if not waiting[at]]
    while ready:
        order.append(nodes[at := heapq.heappop(ready)])
        for target in targets[at]:
            waiting[target] -= 1
            if not waiting[target]:
                heapq.heappush(ready, target)
    return order


def _saved_by_node(forward: Forward, nodes: list[Any]) -> dict[Any, list[Any]]:
    """A write to a view hides its node inside another, which autograd makes just after it."""
    saved = {node: private_autograd.packed_by(node) for node in nodes}
    claimed = {id(item) for items in saved.values() for item in items}
    hiding = {private_autograd.node_number(node): node for node in nodes if type(node).__name__ == "CopySlices"}
    for item in forward.saved if hiding else ():
        near = (
            hiding[number] for number in (item.node, item.node + 1, item.node + 2, item.node - 1) if number in hiding
        )
        if id(item) not in claimed and (node := next(near, None)) is not None:
            saved[node].append(item)
    return saved


def _names(forward: Forward, nodes: list[Any]) -> dict[Any, tuple[str, int]]:
    """Each node's name, in the way that calls have one, and its unit. Its source line is noted under that name."""
    starts, counts, names = [number for number, _, _ in forward.scopes], Counter[str](), {}
    for node in reversed(nodes):
        at = bisect.bisect_right(starts, private_autograd.node_number(node))
        _, path, unit = forward.scopes[at - 1] if at else (0, "", 0)
        counts[stem := f"{path}/{type(node).__name__.rstrip('0123456789')}".removeprefix("/")] += 1
        names[node] = f"{stem}_{counts[stem]}", unit
        if line := forward.node_lines.get(private_autograd.node_number(node)):
            forward.lines[names[node][0]] = line
    return names


def _slot(node: Any, at: int, costs: Costs) -> Slot:
    metadata = private_autograd.gradient_slots(node)[at]
    try:
        dtype, shape = metadata.dtype, () if metadata.is_nested_tensor else tuple(metadata.shape)
    except RuntimeError:  # an output that is not differentiable
        dtype, shape = torch.uint8, ()
    return Slot(dtype, shape, contiguous(shape), getattr(metadata, "device", costs.device))


class _Walk:
    """Counts the gradients' memory as the engine would use it."""

    def __init__(self, costs: Costs) -> None:
        self.stages = [Stage("boundary", 0)]
        self.sizes: list[int] = []
        self.users = Counter[int]()
        self.waiting: dict[tuple[Any, int], _Gradient] = {}
        self._last_stages: dict[tuple[Any, int], int] = {}  # that add to each weight's gradient
        self._costs, self._in_use, self._before, self._peak, self._first = costs, 0, 0, 0, 0

    def begin(self, stage: Stage | None) -> None:
        last = self.stages[-1]
        last.outputs = [storage for storage in range(self._first, len(self.sizes)) if storage in self.users]
        last.workspace = max(self._peak - self._before - sum(self.sizes[storage] for storage in last.outputs), 0)
        last.peak_bytes = self._peak
        self._before, self._peak, self._first = self._in_use, self._in_use, len(self.sizes)
        self.stages += [stage] if stage else []

    def allocate(self, slot: Slot, spread: float = 1) -> int:
        nbytes = math.ceil(math.prod(slot.shape) * slot.dtype.itemsize * spread) * (slot.device == self._costs.device)
        self.sizes.append(self._costs.rounding.most(nbytes))
        self.users[len(self.sizes) - 1] = 1
        self._in_use += self.sizes[-1]
        self._peak = max(self._peak, self._in_use)
        return len(self.sizes) - 1

    def release(self, *gradients: _Gradient | None) -> None:
        for storage in (gradient.storage for gradient in gradients if gradient is not None):
            self.users[storage] -= 1
            if not self.users[storage]:
                del self.users[storage]
                self._in_use -= self.sizes[storage]
                if storage < self._first:
                    self.stages[-1].inputs.append(storage)

    def hold_to_the_end(self, gradient: _Gradient) -> None:
        self.users[gradient.storage] += 1

    def run(self, cost: Any, incoming: list[_Gradient | None], given: list[Slot | None]) -> list[_Gradient | None]:
        storages = {at: gradient.storage for at, gradient in enumerate(incoming) if gradient is not None}
        outgoing: list[_Gradient | None] = []
        for output, slot in zip(cost.outputs, given, strict=True):
            if output is None or slot is None:
                outgoing.append(None)
                continue
            if output.source in storages:
                self.users[storages[output.source]] += 1
            else:
                storages[output.source] = self.allocate(slot, output.spread)
            outgoing.append(_Gradient(storages[output.source], output.form, output.is_view, output.is_lazy))
        self._peak = max(self._peak, self._in_use + cost.workspace)
        self.stages[-1].time_s += cost.time_s
        self.stages[-1].doubt_bytes = max(self.stages[-1].doubt_bytes, cost.doubt_bytes)
        return outgoing

    def pass_on(self, gradient: _Gradient, target: Any, at: int, slot: Slot) -> None:
        """The engine adds a second gradient into the first if nothing else holds that, and else into new memory."""
        first = self.waiting.setdefault((target, at), gradient)
        if first is gradient:
            return
        copies = [_Gradient(self.allocate(slot), slot.form) for each in (first, gradient) if each.is_lazy]
        if self.users[first.storage] > 1 or first.is_view or not is_dense(first.form):
            form = next((g.form for g in (first, gradient) if is_dense(g.form)), slot.form)
            self.waiting[target, at] = _Gradient(self.allocate(slot), form)
            self.release(first)
        self.release(gradient, *copies)

    def finish(self, gradient: _Gradient, target: Any, at: int, slot: Slot) -> None:
        """For a weight or an input. A weight takes the gradient itself only if that is laid out as the weight is."""
        weight = getattr(target, "variable", None)
        if (target, at) not in self.waiting and type(weight) is torch.nn.Parameter and weight.shape == slot.shape:
            assert weight is not None
            if weight.layout == torch.strided and gradient.form != form_of(weight.shape, weight.stride()):
                gradient, old = _Gradient(self.allocate(slot), slot.form), gradient
                self.release(old)
        self.pass_on(gradient, target, at, slot)
        if type(weight) is torch.nn.Parameter:
            self._last_stages[target, at] = len(self.stages) - 1

    def finished(self) -> dict[int, int]:
        """Storages that only weights' gradients use, with the last stage that needs each."""
        stages: dict[int, list[int]] = {}
        for place, stage in self._last_stages.items():
            stages.setdefault(self.waiting[place].storage, []).append(stage)
        return {storage: max(each) for storage, each in stages.items() if len(each) == self.users[storage]}
