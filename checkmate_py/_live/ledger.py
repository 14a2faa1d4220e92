"""Follows the storages of one forward: the value that each holds, what is kept, and how much memory is in use."""

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._torch.private_autograd import (
    alias,
    base,
    never_compiled,
    next_node_number,
    node_number,
    storage_key,
    storage_users,
    version,
)
from .costs import FREE, Cost, Costs
from .values import OUTSIDE, Value, whole

NOTHING = -1

# A tensor from outside may change unseen before backward. Replays read a copy of one that is this small.
_COPIED_BYTES, _COPIED_BUFFER_BYTES = 2**12, 2**20


class Entry(NamedTuple):
    """One call, as plain data. Values are numbers. `unit` is the sharded module that it ran in, or 0."""

    name: str
    cost: Cost
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    overwrites: int
    once: bool
    unit: int


@dataclass
class Log:
    """All of one forward that planning needs. It holds no tensor."""

    entries: list[Entry] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    released: dict[int, int] = field(default_factory=dict)  # how many calls had run when Python let go of each value
    held: set[int] = field(default_factory=set)  # what the user still holds when forward ends
    roots: set[int] = field(default_factory=set)  # those of them that replays may start from
    copied_bytes: int = 0
    changed_input_bytes: int = 0  # an input that forward changes in place is from then on one of its values
    gathered_bytes: dict[int, int] = field(default_factory=dict)  # the weights of each sharded module
    least_bytes: int = 0  # the most that was needed while nothing could be dropped,
    least_at: int = 0  # at which call,
    least_for: tuple[str, int] = ("", 0)  # and what needed how much of it


class Cell(weakref.ref):
    """One storage. `value` is its state if that can be replayed. If not, those that need the state hold it."""

    key: int
    number = OUTSIDE
    nbytes = 0
    unit = 0
    value: Value | None = None
    fixed: Callable[[], Value | None] | None = None
    tensor: Callable[[], Tensor | None] | None = None  # the one that its call returned
    savers: tuple[Callable[[], Any], ...] = ()
    is_ordinary = False  # a call that reads it need look at none of the flags below
    is_unplanned = False  # the plan does not know its call
    is_blank = False  # it holds no data yet
    is_copied = False  # replays read a copy
    is_weight = False  # a parameter, or made from parameters alone
    is_settled = False  # made without a gradient, and not to be replayed
    is_written = False  # by something that cannot be replayed
    borrowed_in = 0  # the unit that last read it
    is_borrowed = False  # a parameter that was filled during this forward, and may be emptied again


class Ledger:
    """`limit_bytes` is what forward may hold. `buffers` and `inputs` have the keys of those tensors' storages."""

    def __init__(self, costs: Costs, limit_bytes: int, buffers: set[int], inputs: set[int]) -> None:
        self.limit_bytes, self.in_use, self.log = limit_bytes, 0, Log()
        self.cells: dict[int, Cell] = {}
        self.kept: dict[int, Value] = {}
        self.values: dict[int, Callable[[], Value | None]] = {}
        self._fixed: list[Callable[[], Value | None]] = []
        self._buffers, self._inputs, self._on_free = buffers, inputs, self._freed
        self._first_node, self._is_closed = next_node_number(), False
        self._device, self._counted = costs.device, costs.counted

    # Storages

    def outsider(self, tensor: Tensor, key: int) -> Cell:
        """For a storage that no call has made. If its history begins in this forward, compiled code has."""
        if (maker := tensor.grad_fn) is not None and self.may_be_new(tensor, key):
            owner = base(tensor)
            maker = maker if owner is None else owner.grad_fn
            if maker is not None and self._first_node <= node_number(maker) < next_node_number():
                return self.stranger(tensor, key)
        storage = tensor.untyped_storage()
        self.cells[key] = cell = Cell(storage, self._on_free)
        cell.key = key
        if is_parameter(tensor):
            cell.is_weight = True
        else:
            is_state = key in self._buffers and tensor.is_floating_point()
            cell.is_copied = storage.nbytes() <= (_COPIED_BUFFER_BYTES if is_state else _COPIED_BYTES)
        cell.is_ordinary = not (tensor.is_quantized or tensor.is_complex() or tensor.is_neg())
        return cell

    def newcomer(self, tensor: Tensor, key: int) -> Cell:
        storage = tensor.untyped_storage()
        self.cells[key] = cell = Cell(storage, self._on_free)
        cell.key, cell.number, cell.tensor = key, len(self.log.sizes), weakref.ref(tensor)
        cell.nbytes = nbytes = self._counted(storage.nbytes()) if tensor.device == self._device else 0
        self.in_use += nbytes
        self.log.sizes.append(nbytes)
        return cell

    def may_be_new(self, tensor: Tensor, key: int) -> bool:
        return key not in self._inputs and key not in self._buffers and not is_parameter(tensor)

    def stranger(self, tensor: Tensor, key: int) -> Cell:
        """For a storage that was allocated in this forward without the dispatcher, as compiled kernels do."""
        cell = self.newcomer(tensor, key)
        self.log.entries.append(Entry(f"compiled_{cell.number}", FREE, (), (cell.number,), NOTHING, True, 0))
        self.note_need(0)
        return cell

    def twin(self, value: Value) -> None:
        """Notes the storage that a replay inside forward has made for a value."""
        assert value.tensor is not None
        key, value.version = storage_key(value.tensor), None
        if (cell := self.cells.get(key)) is None:
            self.cells[key] = cell = Cell(value.tensor.untyped_storage(), self._on_free)
            cell.key, cell.nbytes = key, self.log.sizes[value.number]
            self.in_use += cell.nbytes
        cell.number, cell.value = value.number, value

    @never_compiled
    def _freed(self, cell: Cell) -> None:
        self.cells.pop(cell.key, None)
        self.in_use -= cell.nbytes
        self.log.released.setdefault(cell.number, len(self.log.entries))
        cell.value = None

    # States

    def fix(self, cell: Cell, tensor: Tensor) -> Value:
        """The state of a storage that cannot be replayed, for a replay or for backward to read."""
        value = cell.fixed and cell.fixed()
        if value is None:
            value = Value(cell.number, None, self._copy(cell, tensor) if cell.is_copied else alias(tensor))
            cell.fixed = reference = weakref.ref(value)
            self._fixed.append(reference)
        return value

    def _copy(self, cell: Cell, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if tensor.device == self._device:
            nbytes = self._counted(storage.nbytes())
            self.make_room(nbytes)
            self.in_use += nbytes
            self.log.copied_bytes += nbytes * (cell.number == OUTSIDE or cell.is_copied)
        is_whole = tensor.nbytes == storage.nbytes() and tensor.is_contiguous()
        return (alias(tensor) if is_whole else whole(storage, tensor.dtype)).clone()

    def advance(self, cell: Cell) -> int:
        """Gives a storage that is written in place its next number, and returns the one that it had."""
        old, cell.number = cell.number, len(self.log.sizes)
        self.log.sizes.append(cell.nbytes)
        if cell.value is not None:
            cell.value.tensor = None
            self.kept.pop(old, None)
        return old

    def redirect(self, cell: Cell, value: Value) -> None:
        """As in eager, what autograd has saved of a storage sees later writes to it."""
        for saver in cell.savers:
            if (saved := saver()) is not None:
                saved.value = value

    def settle(self, cell: Cell, tensor: Tensor, name: str) -> None:
        """Call this before something that cannot be replayed changes the storage, or gets the chance to."""
        earlier = cell.fixed and cell.fixed()
        has_savers = any(saver() is not None for saver in cell.savers)
        if earlier is not None and has_savers:  # only replays need the old state
            self.redirect(cell, None)  # type: ignore[arg-type]
            del earlier
            earlier = cell.fixed and cell.fixed()
        if earlier is not None and not cell.is_copied and not cell.is_borrowed:
            earlier.tensor = self._copy(cell, tensor)
        if cell.key in self._inputs and not cell.is_written and tensor.device == self._device:
            self.log.changed_input_bytes += self._counted(tensor.untyped_storage().nbytes())
            self.in_use += self._counted(tensor.untyped_storage().nbytes())
        cell.fixed, cell.is_blank, cell.is_written, cell.is_ordinary = None, False, True, False
        if cell.number != OUTSIDE and (cell.value is not None or earlier is not None):
            old = self.advance(cell)
            entry = Entry(name, FREE, (old,), (cell.number,), old if earlier is None else NOTHING, True, 0)
            self.log.entries.append(entry)
        cell.value = None
        if has_savers:
            cell.is_copied = False
            self.redirect(cell, self.fix(cell, tensor))

    def borrow(self, cell: Cell, unit: int) -> None:
        """A parameter's memory is outside the budget, also if it is allocated during forward."""
        cell.is_borrowed, cell.is_weight, cell.is_copied = True, True, False
        if cell.number != OUTSIDE:
            self.in_use -= cell.nbytes
            self.log.sizes[cell.number], cell.nbytes, cell.number = 0, 0, OUTSIDE
        if unit and cell.borrowed_in != unit and (storage := cell()) is not None:
            cell.borrowed_in = unit
            self.log.gathered_bytes[unit] = self.log.gathered_bytes.get(unit, 0) + storage.nbytes()

    # Memory

    def keep(self, value: Value, tensor: Tensor) -> None:
        value.tensor = alias(tensor)
        self.kept[value.number] = value

    def make_room(self, need_bytes: float) -> None:
        """Drop kept values until this much more fits, or none is left. Those that are quickest to remake go first."""
        if self.in_use + need_bytes <= self.limit_bytes or not self.kept:
            return
        gc.collect(0)  # the collector is paused, and the model may have left tensors in cycles
        entries, sizes = self.log.entries, self.log.sizes

        def price(value: Value) -> float:
            return entries[value.call.number].cost.time_s / (sizes[value.number] or 1e-9) if value.call else 0

        for value in sorted(self.kept.values(), key=price):
            if self.in_use + need_bytes <= self.limit_bytes:
                break
            if self._is_closed and value.number not in self.log.held:  # storages are no longer followed
                self.in_use -= sizes[value.number]
            value.drop()
            del self.kept[value.number]

    def note_need(self, need_bytes: int, what: str = "") -> None:
        """`what` needs them, unless it is the call that is logged next."""
        if not self.kept and self.in_use + need_bytes > self.log.least_bytes:
            self.log.least_bytes, self.log.least_at = self.in_use + need_bytes, len(self.log.entries)
            self.log.least_for = what, need_bytes

    # The end of forward

    def close(self) -> list[Tensor]:
        """Returns the tensors of this forward that the user still holds. From here on, versions tell of changes."""
        held = []
        for cell in list(self.cells.values()):
            if cell.number == OUTSIDE:
                continue
            tensor, value = cell.tensor and cell.tensor(), cell.value or (cell.fixed and cell.fixed())
            if tensor is not None:
                held.append(tensor)
                if value is not None and value.call is not None:
                    value.tensor, value.is_fixed = alias(tensor), True
                    self._fixed.append(weakref.ref(value))
                    self.kept.pop(value.number, None)
            elif value and value.tensor is not None and (cell.is_copied or not storage_users(value.tensor)):
                continue
            self.log.held.add(cell.number)
            if value is not None and value.is_fixed:
                self.log.roots.add(cell.number)
        for value in (*self.kept.values(), *(reference() for reference in self._fixed)):
            if value is not None and value.tensor is not None and not value.tensor.is_inference():
                value.version = version(value.tensor)
        self.abandon()
        return held

    def abandon(self) -> None:
        """Stop following the storages. What is kept stays, if backward can need it."""
        self.cells.clear()
        self._is_closed = True
        del self._on_free  # it would close a reference cycle

    def fixed_values(self) -> list[Value]:
        return [value for reference in self._fixed if (value := reference()) is not None and value.is_fixed]


def is_parameter(tensor: Tensor) -> bool:
    """Or a view of one."""
    return isinstance(base(tensor) if type(tensor) is Tensor else tensor, nn.Parameter)
