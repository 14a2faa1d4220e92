"""Notes each ATen call of a forward, and how to make its results again."""

import math
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch import private, private_autograd
from .._torch.flags import library_flags
from .._torch.ops import same_without_statistics
from .._torch.private_autograd import is_outside_function, storage_key, version
from .costs import FREE, Cost, Costs
from .facts import Facts
from .ledger import NOTHING, Cell, Entry, Ledger, is_parameter
from .operands import Arguments, Operand, generator_now, is_dirty, is_unseen, recipe_of, without_gradient
from .probing import measure_call, watch_call
from .scopes import Scope
from .values import OUTSIDE, Call, Recipe, Value, dense_parts

Made = list[tuple[int, Tensor, Cell]]
"""The results that have a storage of their own, each with its index among the results."""

ALONE, _HIDDEN = -1, -2  # the index of the only result, and of one that a replay could not pick out


class Recorder:
    """`kept` has, for each call that the plan knows, the results that it keeps. None if there is no plan yet."""

    def __init__(self, ledger: Ledger, scope: Scope, costs: Costs, kept: Mapping[str, tuple[int, ...]] | None) -> None:
        self.ledger, self.scope, self.costs, self.kept = ledger, scope, costs, kept
        self.calls: dict[int, weakref.ref[Call]] = {}
        self.function_bytes: dict[int, int] = {}  # the most that each custom Function's forward took, by its node
        self._function_start: dict[int, int] = {}
        self.gpu = costs.device.index
        self.stream = private_autograd.stream_of(self.gpu) if costs.hardware.is_asynchronous else None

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
        return self.stream is None or private_autograd.stream_of(self.gpu) == self.stream

    def check_read(self, cell: Cell, tensor: Tensor) -> None:
        """A value can no longer be replayed if it has been written unseen, or leaves its sharded module."""
        if cell.is_blank or cell.unit not in (0, self.scope.unit) or (version(tensor) and is_dirty(tensor)):
            self.ledger.settle(cell, tensor, self.scope.name("unseen"))

    def record(self, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs the call."""
        ledger, arguments = self.ledger, Arguments(self.ledger, facts, args, kwargs)
        replays = facts.is_known and arguments.are_plain and not is_unseen() and self.is_on_own_stream()
        replays = replays and (not facts.is_special or facts.repeats(args, kwargs, self.stream is not None))
        writes = facts.statistics if facts.statistics and args[5] else facts.writes
        operands = self._reads(facts, arguments.operands, writes)
        if facts.statistics and args[5]:
            replays = replays and same_without_statistics(args[0], args[1], args[3:5])
        replays = self._can_read_again(operands) and replays
        has_gradient = any(operand.tensor.requires_grad for operand in operands) and torch.is_grad_enabled()
        is_weight = False
        if replays and not has_gradient and is_outside_function():
            is_weight, is_settled = without_gradient(facts, operands)
            replays = not is_settled
        target = None
        for place, _, tensor, cell, _ in arguments.operands:
            if place in writes and replays and facts.writes and cell.value is not None:
                target = cell
            elif place in writes:
                ledger.settle(cell, tensor, self.scope.name("write"))
                cell.is_settled, replays = not has_gradient and cell.number != OUTSIDE, replays and not facts.writes

        cost = self.costs.known.get(arguments.key) or self._new_cost(facts, args, kwargs, arguments)
        ledger.make_room(cost.peak_bytes if cost else 0)
        draw = generator_now(facts, args, kwargs, operands) if facts.draws and replays else None
        in_use = ledger.in_use
        if cost is None:
            results, cost = watch_call(self.costs, arguments.key, partial(facts.run, *args, **kwargs))
        else:
            results = facts.run(*args, **kwargs)
        if not is_outside_function():
            self._note_function(in_use, cost)

        made = self.made(results, facts)
        ledger.note_need(cost.workspace)
        if made or target is not None:
            call = self._call(facts, args, kwargs, operands, made) if replays else None
            if call is not None:
                call.draw = draw
            for _, _, cell in made:
                cell.is_weight, cell.is_settled = is_weight, call is None and not has_gradient
            inputs = [operand.cell.number for operand in operands if operand.cell.number != OUTSIDE]
            if target is not None:
                made = [(ALONE, args[0], target), *made]
            self.log(facts, cost, () if facts.is_blank else tuple(inputs), made, call, target)
        return results

    def _reads(self, facts: Facts, operands: list[Operand], writes: tuple[Any, ...]) -> list[Operand]:
        """In training a norm's results do not depend on its running statistics, so a replay does without them."""
        if facts.is_blank:
            return []
        for place, _, tensor, cell, layout in operands:
            if facts.fills and place in writes and tensor.nbytes == tensor.untyped_storage().nbytes():
                cell.is_blank = False
            if cell.value is not None and facts.selects and place != 0 and layout[0] is torch.bool:
                self.ledger.settle(cell, tensor, self.scope.name("mask"))  # backward is measured with the real one
            if cell.value is not None:
                self.check_read(cell, tensor)
        return [operand for operand in operands if facts.writes or operand.place not in writes]

    def _can_read_again(self, operands: list[Operand]) -> bool:
        """A weight that was filled during forward may be emptied again. Only a sharded module's comes back."""
        borrowed = [
            cell
            for _, _, tensor, cell, _ in operands
            if cell.value is None and (cell.is_written or cell.number != OUTSIDE) and is_parameter(tensor)
        ]
        for cell in borrowed:
            self.ledger.borrow(cell, self.scope.unit)
        return not borrowed or self.scope.unit > 0

    def _new_cost(self, facts: Facts, args: Any, kwargs: dict[str, Any], arguments: Arguments) -> Cost | None:
        """None for a call that cannot run twice, and so is measured as it runs."""
        guess, is_near = self.costs.estimate(arguments.key, is_erratic=facts.follows_flags or "rnn" in facts.name)
        if is_near:
            return guess
        written_bytes = sum(operand.tensor.nbytes for operand in arguments.operands if operand.place in facts.writes)
        self.ledger.make_room(2 * guess.peak_bytes + written_bytes if guess else math.inf)
        if not facts.is_known or facts.is_stateful or (facts.writes and not arguments.are_plain):
            return None
        draw = generator_now(facts, args, kwargs, arguments.operands) if facts.draws else None
        return measure_call(self.ledger, self.costs, arguments.key, facts, args, kwargs, draw)

    def _note_function(self, in_use: int, cost: Cost) -> None:
        node = private_autograd.next_node_number() - 1
        rise = in_use + cost.peak_bytes - self._function_start.setdefault(node, in_use)
        self.function_bytes[node] = max(self.function_bytes.get(node, 0), rise)

    def made(self, results: Any, facts: Facts) -> Made:
        ledger, made = self.ledger, []
        for at, result in _tensors_in(results):
            is_dense = result.layout == torch.strided and not result.is_nested
            for tensor in [result] if is_dense else dense_parts(result):
                cell = ledger.cells.get(address := storage_key(tensor))
                if cell is None or (facts.is_literal and cell.number == OUTSIDE):
                    new = ledger.newcomer(tensor, address)
                    new.is_copied = cell is not None and cell.is_copied  # NumPy may still write to it
                    made.append((at if is_dense and not tensor.is_quantized else _HIDDEN, tensor, new))
        return made

    def _call(self, facts: Facts, args: Any, kwargs: dict[str, Any], operands: list[Operand], made: Made) -> Call:
        if facts.is_blank:
            _, tensor, cell = made[0]
            cell.is_blank = True
            options = {"dtype": tensor.dtype, "device": tensor.device}
            return Call(Recipe(torch.empty_strided, [tensor.shape, tensor.stride()], options, []), [])
        values = [cell.value or self.ledger.fix(cell, tensor) for _, _, tensor, cell, _ in operands]
        call = Call(recipe_of(facts, args, kwargs, operands), values)
        if facts.follows_flags:
            call.flags = library_flags()
        return call

    def log(
        self, facts: Facts, cost: Cost, inputs: tuple[int, ...], made: Made, call: Call | None, target: Cell | None
    ) -> None:
        """For a call that has run. `target` is what it has written in place, if it can be replayed."""
        ledger, name, overwrites = self.ledger, self.scope.name(facts.name), NOTHING
        if call is not None and target is not None:
            call.overwrites, overwrites = target.value, ledger.advance(target)
        outputs = tuple([cell.number for _, _, cell in made])
        ledger.log.entries.append(Entry(name, cost, inputs, outputs, overwrites, call is None, self.scope.unit))
        if call is None:
            return
        call.number, kept = len(ledger.log.entries) - 1, () if self.kept is None else self.kept.get(name)
        self.calls[call.number] = weakref.ref(call)
        for position, (at, tensor, cell) in enumerate(made):
            if at == _HIDDEN or not cell.nbytes:  # a replay cannot stand in for it, or it takes no memory that counts
                cell.is_blank, old = False, ledger.advance(cell)
                ledger.log.entries.append(Entry(self.scope.name("unseen"), FREE, (old,), (cell.number,), old, True, 0))
                continue
            cell.value = value = Value(cell.number, call)
            ledger.values[value.number] = reference = weakref.ref(value)
            call.outputs += ((at, reference),)
            cell.unit, cell.is_unplanned = self.scope.unit, kept is None
            cell.is_ordinary = not (cell.is_blank or cell.unit or tensor.is_complex())
            ledger.redirect(cell, value)
            if kept and position in kept:
                ledger.keep(value, tensor)


def _tensors_in(results: Any) -> list[tuple[int, Tensor]]:
    if type(results) is Tensor:
        return [(ALONE, results)]
    if isinstance(results, tuple | list) and all(type(item) is Tensor or item is None for item in results):
        return [(at, item) for at, item in enumerate(results) if item is not None]
    leaves = private.tree_leaves(results)
    return [(_HIDDEN, t) for t in leaves if isinstance(t, Tensor) and not private_autograd.has_own_dispatch(type(t))]
