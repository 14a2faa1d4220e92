"""Takes the tensors that autograd saves, and gives it references to their values instead."""

import contextlib
import sys
import weakref
from functools import cache

import torch
from torch import Tensor, nn

from .._torch import private, private_autograd
from .._torch.private_autograd import never_compiled, next_node_number, version
from .backward import Backward, Saved, check_version
from .ledger import Cell
from .recorder import Recorder
from .values import OUTSIDE, Call, layout_of


class Packer:
    """Autograd keeps the pack hook beside each saved tensor, so it lets go of the recorder when forward ends."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.backward = Backward(recorder.calls, recorder.ledger.values)
        self.backward.interceptor = self._unpack_early
        self.saved: list[weakref.ref[Saved]] = []

    @never_compiled
    def pack(self, tensor: Tensor) -> Saved:
        if type(tensor) is Tensor:
            cell = self.recorder.cell_of(tensor)
            if cell is not None and cell.is_ordinary:
                return self._as_it_is(tensor) if cell.number == OUTSIDE else self._as_value(tensor, cell)
        with private_autograd.without_subclass_methods():
            cell = None if isinstance(tensor, nn.Parameter) else self.recorder.cell_of(tensor)
            if cell is None and type(tensor) is Tensor and sys._getframe(1).f_code.co_name == "apply":
                cell = self._stranger(tensor)
            if cell is not None and cell.number != OUTSIDE:
                if _is_plain(tensor):
                    return self._as_value(tensor, cell)
                self.recorder.expose(tensor)
            return self._as_it_is(tensor)

    def _stranger(self, tensor: Tensor) -> Cell | None:
        """What a custom Function saves, and no call has met, is taken to be its own work."""
        ledger = self.recorder.ledger
        key = next(private.dense_storage_keys([tensor]), None)
        return ledger.stranger(tensor, key) if key is not None and ledger.may_be_new(tensor, key) else None

    def _as_it_is(self, tensor: Tensor) -> Saved:
        """A node's own output would close a reference cycle. Others stay whole, as a parameter's `.data` may change."""
        node, maker = next_node_number() - 1, tensor.grad_fn
        if maker is not None and private_autograd.node_number(maker) >= node - 1:
            with private_autograd.without_modes() if type(tensor) is Tensor else contextlib.nullcontext():
                tensor = tensor.detach()
        is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
        saved = Saved(self.backward, len(self.saved), node, tensor, None, layout_of(tensor) if is_dense else None)
        self.saved.append(weakref.ref(saved))
        return saved

    def _as_value(self, tensor: Tensor, cell: Cell) -> Saved:
        recorder, ledger, layout = self.recorder, self.recorder.ledger, layout_of(tensor)
        with private_autograd.without_modes():
            if cell.value is not None:
                if not recorder.is_on_own_stream():
                    ledger.settle(cell, tensor, recorder.scope.name("unseen"))
                elif not cell.is_ordinary or version(tensor):
                    recorder.check_read(cell, tensor)
            value = cell.value
            if value is None:
                cell.is_copied = False
                value = ledger.fix(cell, tensor)
            elif cell.is_unplanned and value.tensor is None:
                ledger.keep(value, tensor)
            witness = tensor.detach()
            witness.data = _nothing(layout[0])
        saved = Saved(self.backward, len(self.saved), next_node_number() - 1, witness, value, layout)
        self.saved.append(reference := weakref.ref(saved))
        cell.savers += (reference,)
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
        inputs = [ledger.kept.pop(value.number, None) for value in call.inputs]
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
    return is_ordinary and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


@cache
def _nothing(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")
