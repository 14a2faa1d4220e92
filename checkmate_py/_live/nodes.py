"""What each of autograd's nodes costs, and which gradients it makes.

A built-in node is called alone, on made-up data where the real data is dropped. A custom Function's backward may do
anything, so it is estimated at first, and then watched as it runs.
"""

import contextlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import private, private_autograd
from .._torch.allocator import highest
from .._torch.device import is_out_of_memory
from .backward import Saved
from .costs import Cost, Costs, Key
from .forms import Form, form_of, made_up, span_of, strides_of
from .forward import Forward
from .values import Value, dense_parts
from .worst_cases import worst_cases

_SETTING_TYPES = (int, bool, str)


@dataclass(frozen=True)
class Slot:
    """A gradient that a node takes or gives. One that `is_lazy` is a conjugate or negative view."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    form: Form
    device: torch.device
    is_lazy: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def layout(self) -> tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]:
        return self.dtype, self.shape, strides_of(self.shape, self.form)


class Output(NamedTuple):
    """`source` is the incoming gradient whose memory it shares, or is negative for new memory.

    `spread` is that memory's size over the gradient's own.
    """

    source: int
    form: Form
    is_view: bool = False
    spread: float = 1.0
    is_lazy: bool = False


class NodeCosts:
    def __init__(self, forward: Forward, costs: Costs) -> None:
        self._forward, self._costs = forward, costs

    def cost(self, node: Any, taken: list[Slot | None], given: list[Slot | None], saved: list[Any]) -> Cost:
        if not any(taken):
            return Cost(outputs=[None] * len(given))
        ours = [item for item in saved if isinstance(item, Saved)]
        is_builtin = _is_builtin(node) and len(ours) == len(saved)
        key = (
            private_autograd.function_of(node) if private_autograd.is_custom(node) else node.name(),
            *(slot and slot.layout for slot in (*taken, *given)),
            any(slot.is_lazy for slot in taken if slot),
            *(item.layout for item in ours),
            *(_hashable(setting) for setting in (private_autograd.settings_of(node) if is_builtin else ())),
        )
        cost = self._costs.known.get(key)
        if cost is not None:
            return cost
        guess, is_near = self._costs.estimate(key, is_erratic=any(w in node.name() for w in ("Convolution", "Rnn")))
        if guess is not None and is_near:
            return guess
        if is_builtin:
            stand_in_bytes = sum(slot.nbytes for slot in taken if slot) + sum(map(self._bytes_of, ours))
            self._forward.ledger.make_room(stand_in_bytes + 2 * guess.peak_bytes if guess else math.inf)
            try:
                return self._costs.add(key, self._at_worst(node, taken, given, ours))
            except (RuntimeError, IndexError, ValueError) as error:  # made-up data does not suit every node
                if is_out_of_memory(error):
                    raise
        cost = self._guessed(node, taken, given)
        _watch(node, key, cost, self._costs)
        return cost

    def _bytes_of(self, saved: Saved) -> int:
        if saved.value is not None and saved.value.call is not None:
            return self._forward.log.sizes[saved.value.number]
        return 0

    def _guessed(self, node: Any, taken: list[Slot | None], given: list[Slot | None]) -> Cost:
        """A backward seldom needs less workspace than its forward did, or more than twice that beside its gradients."""
        largest = max(slot.nbytes for slot in (*taken, *given) if slot)
        in_forward = self._forward.function_bytes.get(private_autograd.node_number(node), largest)
        outputs = [slot and Output(~at, slot.form) for at, slot in enumerate(given)]
        workspace = max(in_forward - sum(slot.nbytes for slot in taken if slot), 0)
        return Cost(workspace=workspace, outputs=outputs, doubt_bytes=self._costs.counted(workspace + 3 * largest))

    def _at_worst(self, node: Any, taken: list[Slot | None], given: list[Slot | None], saved: list[Saved]) -> Cost:
        cost = self._measured(node, taken, given, saved, {})
        first, source = next(slot.shape for slot in taken if slot), [slot.shape for slot in given if slot][-1:]
        for ones in worst_cases(node, saved, first, source[0] if source else None):
            self._forward.ledger.make_room(math.inf)
            with contextlib.suppress(RuntimeError, IndexError):
                other = self._measured(node, taken, given, saved, ones)
                cost.peak_bytes = max(cost.peak_bytes, other.peak_bytes)
                cost.workspace = max(cost.workspace, other.workspace)
        return cost

    def _measured(
        self,
        node: Any,
        taken: list[Slot | None],
        given: list[Slot | None],
        saved: list[Saved],
        ones: Mapping[Saved, int],
    ) -> Cost:
        gradients = [_gradient_for(slot) if slot else None for slot in taken]
        stand_ins = _StandIns(self._forward, self._costs, ones)
        for item in saved:
            stand_ins.unpack(item)
        found: list[Any] = []

        def work() -> None:
            with torch.no_grad(), private.without_autocast(), private.modes_set_aside():
                results = node(*gradients)
                results = results if isinstance(results, tuple) else (results,)
                found[:] = self._outputs(list(map(_as_the_engine_leaves_it, results, given)), gradients)

        self._forward.backward.interceptor = stand_ins.unpack
        try:
            time_s, peak_bytes = self._costs.measure(work)
        finally:
            self._forward.backward.interceptor = None
        taken_bytes = sum(self._costs.counted(g.untyped_storage().nbytes()) for g in gradients if g is not None)
        self._forward.ledger.note_need(stand_ins.nbytes + taken_bytes + peak_bytes, node.name())
        outputs, new_bytes = found
        return Cost(time_s, peak_bytes, max(peak_bytes - new_bytes, 0), outputs)

    def _outputs(self, results: list[Tensor | None], gradients: list[Any]) -> tuple[list[Output | None], int]:
        """And the bytes of new memory that they take."""
        sources = {private_autograd.storage_key(g): at for at, g in enumerate(gradients) if g is not None}
        outputs: list[Output | None] = []
        new_bytes = 0
        for at, result in enumerate(results):
            if result is None:
                outputs.append(None)
                continue
            is_dense = result.layout == torch.strided
            parts = [result] if is_dense else dense_parts(result)
            nbytes = sum(part.untyped_storage().nbytes() for part in parts)
            source = sources.setdefault(private_autograd.storage_key(result), ~at) if is_dense else ~at
            new_bytes += self._costs.rounding.most(nbytes) * (source == ~at and result.device == self._costs.device)
            form = form_of(
                result.shape, result.stride() if is_dense else torch.empty(result.shape, device="meta").stride()
            )
            spread = nbytes / max(result.numel() * result.element_size(), 1)
            is_view, is_lazy = private_autograd.base(result) is not None, result.is_conj() or result.is_neg()
            outputs.append(Output(source, form, is_view, spread, is_lazy))
        return outputs, new_bytes


class _StandIns:
    """The saved tensors of a node that is called alone: the real ones where they are there, but for `ones`."""

    def __init__(self, forward: Forward, costs: Costs, ones: Mapping[Saved, int]) -> None:
        self.nbytes, self._sizes, self._costs = 0, forward.log.sizes, costs
        self._made: dict[Value | Saved, Tensor] = {}
        self._given: dict[Saved, Tensor] = {}
        for saved, count in ones.items():
            assert saved.layout is not None
            self._given[saved] = tensor = torch.zeros(saved.layout[1], dtype=saved.layout[0], device=costs.device)
            tensor.view(-1)[:count] = 1
            self.nbytes += costs.counted(tensor.nbytes)

    def unpack(self, saved: Saved) -> Tensor:
        if saved in self._given:
            return self._given[saved]
        value, layout = saved.value, saved.layout
        if value is not None and layout is not None and value.is_there() and _has_memory(value.tensor):
            return value.read(layout)
        if layout is None or (value is None and saved.witness.shape == layout[1] and _has_memory(saved.witness)):
            return saved.witness
        dtype, shape, strides, offset = layout
        owner = value if value is not None and value.call is not None else saved
        if owner not in self._made or self._made[owner].dtype != dtype:
            count = offset + span_of(shape, strides)
            count = max(count, self._sizes[owner.number] // dtype.itemsize) if owner is value else count
            self._made[owner] = made_up(dtype, (count,), (1,), self._costs.device)
            self.nbytes += self._costs.counted(count * dtype.itemsize)
        return self._made[owner].as_strided(shape, strides, offset)


def _gradient_for(slot: Slot) -> Tensor:
    tensor = made_up(*slot.layout, slot.device)
    return tensor if not slot.is_lazy else tensor.conj() if tensor.is_complex() else private.negative_view(tensor)


def _is_builtin(node: Any) -> bool:
    """A C++ extension's Function has a node of another name."""
    return not private_autograd.is_custom(node) and "CppNode" not in node.name() and "Python" not in node.name()


def _hashable(setting: Any) -> Any:
    if isinstance(setting, tuple):
        return tuple(part for item in setting for part in (item if isinstance(item, tuple) else [_hashable(item)]))
    return (
        setting if isinstance(setting, _SETTING_TYPES) else isinstance(setting, float) and setting in (1, 2) and setting
    )


def _has_memory(tensor: Tensor | None) -> bool:
    return tensor is not None and (tensor.untyped_storage().nbytes() > 0 or not tensor.numel())


def _as_the_engine_leaves_it(gradient: Tensor | None, slot: Slot | None) -> Tensor | None:
    if gradient is None or slot is None:
        return None
    return (gradient if gradient.shape == slot.shape else gradient.sum_to_size(slot.shape)).to(slot.dtype)


def _watch(node: Any, key: Key, guess: Cost, costs: Costs) -> None:
    """Measure the node's real run, and let that replace the guess from the next step on."""
    started: list[float] = []

    def before(_: Any) -> None:
        if key not in costs.known and not private.profiler_is_on():
            private.start_allocations()
            started.append(time.perf_counter())

    def after(results: Any, _: Any) -> None:
        if started:
            time_s = time.perf_counter() - started.pop()
            peak_bytes = highest(private.stop_allocations(costs.device.type), costs.rounding.most)
            outputs = [None if r is None else output for r, output in zip(results, guess.outputs, strict=True)]
            new_bytes = sum(r.nbytes for r in results if r is not None and r.layout == torch.strided)
            costs.add(key, Cost(time_s, peak_bytes, max(peak_bytes - new_bytes, 0), outputs))
            costs.changes += 1

    node.register_prehook(before)
    node.register_hook(after)
