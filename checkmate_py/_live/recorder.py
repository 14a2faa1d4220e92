"""Sees each ATen call of a forward, below autograd and autocast, and notes how to make its results again."""

import math
import sys
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import private, private_autograd
from .._torch.flags import library_flags
from .._torch.private_autograd import base, is_outside_function, never_compiled, storage_key, version
from .costs import Cost, Costs, Key
from .facts import FACTS, Facts, Place, learn
from .ledger import NOTHING, Cell, Entry, Ledger, dense_parts
from .probing import measure_call, watch_call
from .scopes import Scope
from .values import OUTSIDE, Call, Layout, Value, layout_of

Operand = tuple[Place, int, Tensor, Cell, Layout]

_PLAIN_TYPES = (Tensor, nn.Parameter)
_SETTING_TYPES = frozenset({int, bool, str, type(None), torch.dtype, torch.memory_format, torch.device, torch.layout})
_NO_KWARGS: dict[str, Any] = {}
# Their custom Functions launch kernels through the dispatcher alone.
_TRANSPARENT_LIBRARIES = ("bitsandbytes.",)


class Recorder(private_autograd.Mode):
    """`kept` has, for each call that the plan knows, the results that it keeps. None if there is no plan yet."""

    def __init__(self, ledger: Ledger, scope: Scope, costs: Costs, kept: Mapping[str, tuple[int, ...]] | None) -> None:
        super().__init__()
        self.ledger, self.scope, self.costs, self.kept = ledger, scope, costs, kept
        self.calls: dict[int, weakref.ref[Call]] = {}
        self.unplanned: set[int] = set()  # the values of calls that the plan does not know
        self.function_bytes: dict[int, int] = {}  # the most that each custom Function's forward took, by its node
        self._function_start: dict[int, int] = {}
        self.stream = private_autograd.stream_of(costs.device) if costs.hardware.is_asynchronous else None

    @never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(private_autograd.has_own_dispatch, types)):
            return NotImplemented  # the subclass comes back with calls on the plain tensors inside it
        facts = FACTS.get(id(op)) or learn(op)
        if facts.is_view:
            if not is_outside_function() and not _in_transparent_function():
                self.expose(args[0])
            return facts.run(*args, **kwargs) if kwargs else facts.run(*args)
        with private_autograd.without_subclass_methods():
            return self._record(facts, args, kwargs or _NO_KWARGS)

    def expose(self, tensor: Tensor) -> None:
        """Code that we cannot see may write to this tensor from now on."""
        with private_autograd.without_subclass_methods(), private_autograd.without_modes():
            cell = self.cell_of(tensor)
            if cell is not None and cell.number != OUTSIDE:
                self.ledger.settle(cell, tensor, self.scope.name("unseen"))

    def cell_of(self, tensor: Tensor) -> Cell | None:
        try:
            return self.ledger.cells.get(storage_key(tensor))
        except RuntimeError:  # it has no storage of its own
            return None

    def is_on_own_stream(self) -> bool:
        return self.stream is None or private_autograd.stream_of(self.costs.device) == self.stream

    def check_read(self, cell: Cell, tensor: Tensor) -> None:
        """A value that could be replayed so far no longer can, if it has been written unseen or leaves its unit."""
        if cell.is_blank or cell.unit not in (0, self.scope.unit) or (version(tensor) and _is_dirty(tensor)):
            self.ledger.settle(cell, tensor, self.scope.name("unseen"))

    def _record(self, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
        ledger = self.ledger
        operands, key, is_plain = self._operands(facts, args, kwargs)
        is_outside = is_outside_function()
        replays = facts.is_known and is_plain and (is_outside or _in_transparent_function()) and self.is_on_own_stream()
        target = None
        if facts.writes or facts.statistics or facts.is_special:
            operands, replays, target = self._prepare(facts, args, kwargs, operands, replays)
        has_gradient = False
        for _, _, tensor, cell, _ in operands:
            has_gradient = has_gradient or tensor.requires_grad
            if cell.value is not None:
                if (cell.is_blank or cell.unit or version(tensor)) and not facts.is_blank:
                    self.check_read(cell, tensor)
                    if cell is target and cell.value is None:
                        replays, target = False, None
            elif (cell.is_written or cell.number != OUTSIDE) and _is_parameter(tensor):
                ledger.borrow(cell, self.scope.unit)
                replays = replays and self.scope.unit > 0
        is_weight = is_settled = False
        if replays and is_outside and not (has_gradient and torch.is_grad_enabled()):
            is_weight, is_settled = _without_gradient(facts, operands)
            replays = not is_settled
        if target is not None and not replays:
            ledger.settle(target, args[0], self.scope.name("write"))
            target = None

        cost = self.costs.known.get(key) or self._new_cost(facts, key, args, kwargs, operands, is_plain)
        need_bytes = cost.peak_bytes if cost else math.inf
        if ledger.in_use + need_bytes > ledger.limit_bytes:
            ledger.make_room(need_bytes)
        draw = self._generator_now(facts, args, kwargs, operands) if facts.draws and replays else None
        before = ledger.in_use
        if cost is None:
            results, cost = watch_call(self.costs, key, partial(facts.run, *args, **kwargs))
        else:
            results = facts.run(*args, **kwargs)
        if not ledger.kept:
            ledger.note_need(cost.peak_bytes)
        if not is_outside:
            self._note_function(before, cost)

        made = self._made(results, facts)
        if not made and target is None:
            return results
        name, number = self.scope.name(facts.name), len(ledger.log.entries)
        call = self._call(number, facts, args, kwargs, operands, made) if replays else None
        inputs = tuple([cell.number for _, _, _, cell, _ in operands if cell.number != OUTSIDE])
        overwrites = NOTHING
        if call is not None:
            if target is not None:
                call.overwrites, overwrites = target.value, ledger.advance(target)
                made, target.is_blank = [(-1, args[0], target), *made], False
            if draw is not None:
                call.draw = draw
            self._note_values(name, call, made, is_weight)
        else:
            for _, _, cell in made:
                cell.is_settled = not has_gradient
        outputs = tuple([cell.number for _, _, cell in made])
        inputs = () if facts.is_blank else inputs
        ledger.log.entries.append(Entry(name, cost, inputs, outputs, overwrites, call is None, self.scope.unit))
        if call is not None and len(made) != len(call.outputs):
            for _, tensor, cell in made:
                if cell.value is None:  # it is no value that a replay could stand in for
                    old = ledger.advance(cell)
                    entry = Entry(self.scope.name("unseen"), Cost(), (old,), (cell.number,), old, True, 0)
                    ledger.log.entries.append(entry)
        return results

    def _operands(self, facts: Facts, args: Any, kwargs: dict[str, Any]) -> tuple[list[Operand], Key, bool]:
        """The tensor arguments, the key of the call's cost, and whether a replay could pass the same arguments."""
        operands: list[Operand] = []
        key: list[Any] = [facts]
        is_plain = True
        for place, arg in (*enumerate(args), *kwargs.items()) if kwargs else enumerate(args):
            kind = type(arg)
            if kind in _PLAIN_TYPES or (kind not in _SETTING_TYPES and isinstance(arg, Tensor)):
                is_plain &= self._add_operand(operands, key, place, -1, arg)
            elif kind in _SETTING_TYPES:
                key.append(arg)
            elif kind is list or kind is tuple:
                if arg and type(arg[0]) is int:
                    key.append(tuple(arg))
                    continue
                for at, item in enumerate(arg):
                    if isinstance(item, Tensor):
                        is_plain &= self._add_operand(operands, key, place, at, item) and type(place) is int
                    elif type(item) is list:  # a collective's lists of lists
                        for inner in item:
                            is_plain &= isinstance(inner, Tensor) and self._add_operand(operands, key, place, at, inner)
                        is_plain = False
                    else:
                        key.append(item if type(item) in _SETTING_TYPES else None)
            else:
                key.append(kind is float and arg != 0)
        return operands, tuple(key), is_plain

    def _add_operand(self, operands: list[Operand], key: list[Any], place: Place, at: int, tensor: Tensor) -> bool:
        try:
            address, layout = storage_key(tensor), layout_of(tensor)
        except RuntimeError:  # sparse or nested
            key += [layout_of(part) for part in dense_parts(tensor)]
            return False
        cell = self.ledger.cells.get(address) or self.ledger.outsider(tensor, address)
        operands.append((place, at, tensor, cell, layout))
        key += layout, tensor.requires_grad
        return cell.is_plain and not tensor.is_conj() and not tensor.is_neg()

    def _prepare(
        self, facts: Facts, args: Any, kwargs: dict[str, Any], operands: list[Operand], replays: bool
    ) -> tuple[list[Operand], bool, Cell | None]:
        """Deals with what the call writes. Returns what it reads, whether it can be replayed, and where in place."""
        ledger, target = self.ledger, None
        if facts.is_special:
            replays = replays and facts.repeats(args, kwargs, self.stream is not None)
        writes = facts.writes
        if facts.statistics and args[5]:
            # In training the results do not depend on the statistics, so a replay does without them.
            writes = facts.statistics
            replays = replays and (args[1] is not None or args[3] is None or args[3].dtype == args[0].dtype)
        for place, _, tensor, cell, layout in operands:
            if facts.selects and place != 0 and layout[0] is torch.bool and cell.value is not None:
                ledger.settle(cell, tensor, self.scope.name("mask"))  # backward is measured with the real one
            if place not in writes:
                continue
            if facts.fills and cell.is_blank and _covers(tensor):
                cell.is_blank = False
            if replays and facts.writes and cell.value is not None:
                target = cell
                continue
            ledger.settle(cell, tensor, self.scope.name("write"))
            replays = replays and not facts.writes
        if writes is facts.statistics and writes:
            operands = [operand for operand in operands if operand[0] not in writes]
        return operands, replays, target

    def _new_cost(
        self, facts: Facts, key: Key, args: Any, kwargs: dict[str, Any], operands: list[Operand], is_plain: bool
    ) -> Cost | None:
        """None for a call that cannot run twice, and so is measured as it runs."""
        guess, is_near = self.costs.estimate(key, is_erratic=facts.follows_flags or "rnn" in facts.name)
        if is_near:
            return guess
        self.ledger.make_room(2 * guess.peak_bytes if guess else math.inf)
        if not facts.is_known or facts.name in ("_cudnn_rnn", "miopen_rnn") or (facts.writes and not is_plain):
            return None
        generator = self._generator_now(facts, args, kwargs, operands) if facts.draws else None
        return measure_call(self.costs, key, facts, args, kwargs, generator)

    def _generator_now(
        self, facts: Facts, args: Any, kwargs: dict[str, Any], operands: list[Operand]
    ) -> tuple[torch.Generator, torch.Generator]:
        place = facts.generator
        generator = args[place] if isinstance(place, int) and place < len(args) else kwargs.get("generator")
        if generator is None:
            device = kwargs.get("device") or (operands[0][2].device if operands else torch.device("cpu"))
            is_cuda = device.type == "cuda"
            index = torch.cuda.current_device() if is_cuda and device.index is None else device.index
            generator = torch.cuda.default_generators[index] if is_cuda else torch.default_generator
        return generator, generator.clone_state()

    def _note_function(self, in_use: int, cost: Cost) -> None:
        node = private_autograd.next_node_number() - 1
        rise = in_use + cost.peak_bytes - self._function_start.setdefault(node, in_use)
        self.function_bytes[node] = max(self.function_bytes.get(node, 0), rise)

    def _made(self, results: Any, facts: Facts) -> list[tuple[int, Tensor, Cell]]:
        """The results that have a storage of their own."""
        ledger, made = self.ledger, []
        for at, tensor in ((-1, results),) if type(results) is Tensor else _tensors_in(results):
            try:
                address = storage_key(tensor)
            except RuntimeError:
                parts = ((part, storage_key(part)) for part in dense_parts(tensor))
                made += [(-2, part, ledger.newcomer(part, key)) for part, key in parts if key not in ledger.cells]
                continue
            if facts.is_literal and (cell := ledger.cells.get(address)) and cell.number == OUTSIDE:
                ledger.newcomer(tensor, address).is_copied = cell.is_copied
            elif address in ledger.cells:
                continue
            else:
                ledger.newcomer(tensor, address)
            made.append((at, tensor, ledger.cells[address]))
        return made

    def _call(
        self, number: int, facts: Facts, args: Any, kwargs: dict[str, Any], operands: list[Operand], made: list[Any]
    ) -> Call:
        if facts.is_blank:
            _, tensor, cell = made[0]
            cell.is_blank = True
            options = {"dtype": tensor.dtype, "device": tensor.device}
            return Call(number, _EMPTY, [tensor.shape, tensor.stride()], options, [])
        fix, bare, slots = self.ledger.fix, list(args), []
        for place, at, tensor, cell, layout in operands:
            slots.append((place, at, cell.value or fix(cell, tensor), layout))
            if isinstance(place, str):
                kwargs = {**kwargs, place: None}
            elif at < 0:
                bare[place] = None
            else:
                if bare[place] is args[place]:
                    bare[place] = list(args[place])
                bare[place][at] = None
        if facts.statistics and args[5]:
            bare[3] = bare[4] = None
        call = Call(number, facts, bare, kwargs, slots)
        if facts.follows_flags:
            call.flags = library_flags()
        return call

    def _note_values(self, name: str, call: Call, made: list[tuple[int, Tensor, Cell]], is_weight: bool) -> None:
        ledger, unit = self.ledger, self.scope.unit
        kept = () if self.kept is None else self.kept.get(name)
        self.calls[call.number] = weakref.ref(call)
        for position, (at, tensor, cell) in enumerate(made):
            if at < -1 or not cell.nbytes or tensor.is_quantized:  # no plain tensor, or none that counts
                cell.is_plain, cell.is_blank = not tensor.is_quantized, False
                continue
            cell.value = value = Value(cell.number, call)
            ledger.values[value.number] = reference = weakref.ref(value)
            call.outputs.append((at, reference))
            if unit or is_weight:
                cell.unit, cell.is_weight = unit, is_weight
            if cell.savers:
                ledger.redirect(cell, value)
            if kept is None:
                self.unplanned.add(value.number)
            elif position in kept:
                ledger.keep(value, tensor)


_EMPTY = learn(torch.ops.aten.empty_strided.default)


def _tensors_in(results: Any) -> list[tuple[int, Tensor]]:
    """Each with its index. One that lies deeper has -2, and so is not replayed."""
    if isinstance(results, tuple | list) and all(type(item) is Tensor or item is None for item in results):
        return [(at, item) for at, item in enumerate(results) if item is not None]
    leaves = private.tree_leaves(results)
    return [(-2, t) for t in leaves if isinstance(t, Tensor) and not private_autograd.has_own_dispatch(type(t))]


def _without_gradient(facts: Facts, operands: list[Operand]) -> tuple[bool, bool]:
    """Whether the results are weights in another form, and whether they must be kept.

    A teacher's weights may move before backward, unseen, so what it computes is kept. A dequantized weight is not.
    """
    cells = [operand[3] for operand in operands]
    if any(cell.is_settled and not cell.is_copied and cell.value is None for cell in cells):
        return False, True
    if not any(cell.is_weight for cell in cells):
        return False, False
    if facts.mixes and not all(cell.is_weight for cell in cells):
        return False, True
    return all(cell.is_weight or cell.number == OUTSIDE for cell in cells), False


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(base(tensor), nn.Parameter)


def _covers(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _is_dirty(tensor: Tensor) -> bool:
    """Whether a custom Function has said that it changed the tensor in place."""
    owner = base(tensor)
    return private_autograd.is_custom((tensor if owner is None else owner).grad_fn)


def _in_transparent_function() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "forward":
            return str(frame.f_globals.get("__name__")).startswith(_TRANSPARENT_LIBRARIES)
        frame = frame.f_back
    return False
