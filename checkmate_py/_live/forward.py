"""Runs one forward under the recorder and the hooks."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._core.errors import CheckmateError
from .._torch import private, private_autograd
from .._torch.private_autograd import never_compiled, next_node_number
from .backward import Backward, Program, Saved, check_version, unpack
from .costs import Costs
from .ledger import Ledger, Log
from .recorder import Recorder
from .scopes import Directory, Scope
from .stand_ins import Listener, listener, standing_in
from .values import OUTSIDE, Call, Value, layout_of, whole

_UNDER_FUNC = (
    "torch.func's grad, vjp, jacrev and hessian allow no hooks on saved tensors, which live capture needs. Use "
    "torch.autograd.grad(..., create_graph=True) instead."
)

Hooks = tuple[Callable[..., Any], Callable[..., Any]]


def is_recording() -> bool:
    """Whether this thread is inside a live forward. A planned submodule is then just part of the outer model."""
    return listener() is not None


@dataclass
class Forward:
    """A forward that has run. Its backward can start once it has been given a program."""

    log: Log
    ledger: Ledger
    backward: Backward
    saved: list[Saved]
    returned: list[Tensor]  # the outputs that need a gradient
    held: list[Tensor]  # whatever else the user holds of this forward
    nodes: range  # autograd's numbers
    scopes: list[tuple[int, str, int]]
    function_bytes: dict[int, int]
    met_checkpoint: bool

    @property
    def kept(self) -> frozenset[int]:
        return frozenset(self.ledger.kept)

    def identity(self) -> tuple[Any, ...]:
        """Two forwards that agree in this can have the same program."""
        log, start = self.log, self.nodes.start
        saved = [(s.number, s.node - start, s.value and s.value.number) for s in self.saved]
        returned = [(tensor.shape, private_autograd.node_number(tensor.grad_fn) - start) for tensor in self.returned]
        parts = log.entries, log.sizes, saved, returned, sorted(log.held)
        return *map(tuple, parts), len(self.nodes), log.copied_bytes, self.kept

    def follow(self, program: Program, outer: Hooks | None) -> None:
        """`outer` are the user's own saved-tensor hooks, which get all that is kept."""
        self.backward.program = program
        for number, value in self.ledger.kept.items():
            if number not in program.kept:
                value.drop()
        if outer is not None:
            for value in (*self.ledger.kept.values(), *self.ledger.fixed_values()):
                if value.tensor is not None and value.number != OUTSIDE and value.number not in self.log.held:
                    packed = outer[0](whole(value.tensor.untyped_storage(), value.tensor.dtype))
                    value.tensor, value.stowed = None, partial(outer[1], packed)
        self.ledger.kept.clear()


def record(
    work: Callable[[], Any],
    directory: Directory,
    costs: Costs,
    limit_bytes: int,
    kept: Mapping[str, tuple[int, ...]] | None,
) -> tuple[Any, Forward]:
    """What `work` returns, and its record. `kept` is as for the `Recorder`."""
    if private_autograd.saving_hooks_are_barred():
        raise CheckmateError(_UNDER_FUNC)
    directory.refresh()
    ledger, scope = Ledger(costs, limit_bytes, directory.buffers), Scope(directory)
    recorder = Recorder(ledger, scope, costs, kept)
    packer, heard, first = _Packer(recorder), Listener(recorder.expose), next_node_number()
    try:
        with (
            private_autograd.around_every_module(scope.enter, scope.leave),
            standing_in(heard),
            torch.autograd.set_multithreading_enabled(False),  # a backward inside forward numbers its nodes here too
            torch.autograd.graph.saved_tensors_hooks(packer.pack, unpack),  # type: ignore[arg-type]
            recorder,
        ):
            output = work()
    except BaseException as error:
        ledger.abandon()
        ledger.kept.clear()
        if isinstance(error, RuntimeError) and "support saved tensor hooks" in str(error):
            raise CheckmateError(_UNDER_FUNC) from error
        raise
    finally:
        packer.backward.interceptor, packer.recorder = None, None  # type: ignore[assignment]
    with private_autograd.without_subclass_methods(), private_autograd.without_modes():
        held = [tensor for tensor in ledger.close() if tensor.grad_fn is not None]
        nodes = range(first, next_node_number())
        returned = [
            leaf
            for leaf in private.tree_leaves(output)
            if isinstance(leaf, Tensor) and leaf.grad_fn and private_autograd.node_number(leaf.grad_fn) in nodes
        ]
    saved = [found for reference in packer.saved if (found := reference()) is not None]
    return output, Forward(
        ledger.log, ledger, packer.backward, saved, returned, held, nodes, scope.changes, recorder.function_bytes,
        heard.met_checkpoint,
    )  # fmt: skip


class _Packer:
    """Autograd keeps the pack hook beside each saved tensor, so it lets go of the recorder when forward ends."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.backward = Backward(recorder.calls, recorder.ledger.values)
        self.backward.interceptor = self._unpack_early
        self.saved: list[weakref.ref[Saved]] = []
        self._nothing: dict[torch.dtype, Tensor] = {}

    @never_compiled
    def pack(self, tensor: Tensor) -> Saved:
        with private_autograd.without_subclass_methods():
            cell = None if isinstance(tensor, nn.Parameter) else self.recorder.cell_of(tensor)
            if cell is None or cell.number == OUTSIDE or not cell.is_plain or not _is_plain(tensor):
                saved = self._as_it_is(tensor, cell)
            else:
                with private_autograd.without_modes():
                    saved = self._as_value(tensor, cell)
        self.saved.append(reference := weakref.ref(saved))
        if saved.value is not None:
            cell.savers += (reference,)  # type: ignore[union-attr]
        return saved

    def _as_it_is(self, tensor: Tensor, cell: Any) -> Saved:
        """A node's own output would close a reference cycle. Others stay whole, as a parameter's `.data` may change."""
        node = next_node_number() - 1
        is_output = tensor.grad_fn is not None and private_autograd.node_number(tensor.grad_fn) >= node - 1
        saved = Saved(self.backward, len(self.saved), node, tensor.detach() if is_output else tensor)
        if cell is not None and cell.value is not None:
            self.recorder.expose(tensor)
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested:
            saved.layout = layout_of(tensor)
        return saved

    def _as_value(self, tensor: Tensor, cell: Any) -> Saved:
        recorder, ledger = self.recorder, self.recorder.ledger
        if cell.value is not None:
            if recorder.is_on_own_stream():
                recorder.check_read(cell, tensor)
            else:
                ledger.settle(cell, tensor, recorder.scope.name("unseen"))
        saved = Saved(self.backward, len(self.saved), next_node_number() - 1, witness := tensor.detach())
        if cell.value is None:
            cell.is_copied = False
        saved.value, saved.layout = cell.value or ledger.fix(cell, tensor), layout_of(tensor)
        if cell.number in recorder.unplanned and saved.value.tensor is None:
            ledger.keep(saved.value, tensor)
        if (nothing := self._nothing.get(tensor.dtype)) is None:
            nothing = self._nothing[tensor.dtype] = torch.empty(0, dtype=tensor.dtype, device="cpu")
        witness.data = nothing
        return saved

    def _unpack_early(self, saved: Saved) -> Tensor:
        """For a backward inside forward, as in a gradient penalty. What it reads is part of this forward again."""
        check_version(saved)
        if saved.value is None:
            return saved.witness
        ledger = self.recorder.ledger
        with private_autograd.without_modes():
            if not saved.value.is_there():
                staying = self.backward.improvise(saved.value, self._replay_early)
                ledger.kept.update((value.number, value) for value in staying if value.tensor is not None)
            assert saved.layout is not None
            return saved.value.read(saved.layout)

    def _replay_early(self, call: Call) -> None:
        ledger = self.recorder.ledger
        inputs: list[Value] = [ledger.kept.pop(slot[2].number, None) for slot in call.slots]  # type: ignore[misc]
        need_bytes = ledger.log.entries[call.number].cost.peak_bytes
        ledger.make_room(need_bytes)
        ledger.note_need(need_bytes)
        call.replay()
        ledger.kept.update((value.number, value) for value in inputs if value and value.tensor is not None)
        for _, reference in call.outputs:
            if (value := reference()) is not None and not value.is_fixed:
                ledger.twin(value)


def _is_plain(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) is Tensor or not private_autograd.has_own_dispatch(type(tensor))
    return is_ordinary and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
