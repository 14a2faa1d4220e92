"""Hands each ATen call of a forward to the recorder, below autograd and autocast.

On a GPU the host's time per op decides whether a step keeps the device busy. So the usual call, a known op on ordinary
tensors that a gradient passes, is noted right here in one pass. It leaves just what `Recorder.record` would.
"""

from typing import Any
from weakref import ref

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from .._torch import private_autograd
from .._torch.private_autograd import alias, is_outside_function, never_compiled, storage_key, stream_of, version
from .._torch.private_dispatch import resolving_conjugates
from .costs import Cost, Key
from .facts import FACTS, Facts, learn
from .ledger import NOTHING, Entry
from .operands import SETTING_TYPES, Arguments, is_unseen, recipe_of
from .recorder import ALONE, Recorder
from .values import OUTSIDE, Call, Recipe, Value

aten = torch.ops.aten

_NO_KWARGS: dict[str, Any] = {}
_UNUSUAL = object()
_MOST_RECIPES = 20_000
_JOINERS = ("cat", "stack")  # their tensors come as a list, which is their first argument


class Dispatch(private_autograd.Mode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(private_autograd.has_own_dispatch, types)):
            return NotImplemented  # the subclass comes back with calls on the plain tensors inside it
        facts = FACTS.get(id(op)) or learn(op)
        if facts.is_view:
            if not is_outside_function() and is_unseen():
                self._recorder.expose(args[0])
            return facts.run(*args, **kwargs) if kwargs else facts.run(*args)
        if facts.is_usual and is_outside_function() and is_grad_enabled():
            results = _record_usual(self._recorder, facts, args, kwargs or _NO_KWARGS)
            if results is not _UNUSUAL:
                return results
        with private_autograd.without_subclass_methods():
            if op is aten.bernoulli_.float and _is_wide_mask(self._recorder, args[0]):
                return _record_as_bytes(self._recorder, facts, args, kwargs or _NO_KWARGS)
            if args and isinstance(args[0], Tensor) and args[0].is_complex():
                with resolving_conjugates():
                    return self._recorder.record(facts, args, kwargs or _NO_KWARGS)
            return self._recorder.record(facts, args, kwargs or _NO_KWARGS)


def _is_wide_mask(recorder: Recorder, tensor: Tensor) -> bool:
    cell = recorder.cell_of(tensor)
    return cell is not None and cell.is_blank and tensor.is_cpu and tensor.is_floating_point() and not is_unseen()


def _record_as_bytes(recorder: Recorder, draw: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
    """Dropout on the CPU draws floats, slowly. The same draws fit in a byte each, and a schedule can keep those."""
    blank, copy = (FACTS.get(id(op)) or learn(op) for op in (aten.empty_like.default, aten.copy_.default))
    mask = recorder.record(blank, args[:1], {"dtype": torch.uint8})
    recorder.record(draw, (mask, *args[1:]), kwargs)
    return recorder.record(copy, (args[0], mask), _NO_KWARGS)


def _record_usual(recorder: Recorder, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
    """`_UNUSUAL`, if the call turns out not to be. It has not run then."""
    ledger = recorder.ledger
    key: list[Any] = [facts]  # unlike a cost's, it tells all arguments apart
    values, inputs, has_gradient = [], [], False
    flat = (*args[0], None, *args[1:]) if facts.name in _JOINERS else args
    arg: Any
    for arg in (*flat, *kwargs, *kwargs.values()) if kwargs else flat:
        kind = type(arg)
        if kind is Tensor or kind is Parameter:
            try:
                address, needs_gradient = storage_key(arg), arg.requires_grad
                key += arg.dtype, arg.shape, arg.stride(), arg.storage_offset(), needs_gradient
            except RuntimeError:
                return _UNUSUAL
            cell = ledger.cells.get(address) or ledger.outsider(arg, address)
            value = cell.value
            if not cell.is_ordinary or (value is not None and version(arg)):
                return _UNUSUAL
            values.append(value or ledger.fix(cell, arg))
            if cell.number != OUTSIDE:
                inputs.append(cell.number)
            has_gradient = has_gradient or needs_gradient
        elif kind is float or kind is bool:
            key.append(repr(arg))
        elif kind in SETTING_TYPES:
            key.append(arg)
        elif kind is list and (not arg or type(arg[0]) is int):
            key.append(tuple(arg))
        else:
            return _UNUSUAL
    if not has_gradient or (recorder.stream is not None and stream_of(recorder.gpu) != recorder.stream):
        return _UNUSUAL
    known = recorder.costs.recipes.get(tuple(key)) or _learn_recipe(recorder, tuple(key), facts, args, kwargs)
    if known is None:
        return _UNUSUAL

    recipe, cost = known
    if ledger.in_use + cost.peak_bytes > ledger.limit_bytes:
        ledger.make_room(cost.peak_bytes)
    result = facts.run(*args, **kwargs)
    call, scope = Call(recipe, values), recorder.scope
    if not cost.is_one_tensor or scope.unit:
        made = recorder.made(result, facts)
        ledger.note_need(cost.workspace)
        if made:
            recorder.log(facts, cost, tuple(inputs), made, call, None)
        return result
    cell = ledger.newcomer(result, storage_key(result))
    if not ledger.kept:
        ledger.note_need(cost.workspace)
    if not cell.nbytes:
        recorder.log(facts, cost, tuple(inputs), [(ALONE, result, cell)], call, None)
        return result
    name, number, entries = scope.name(facts.name), cell.number, ledger.log.entries
    call.number = len(entries)
    entries.append(tuple.__new__(Entry, (name, cost, tuple(inputs), (number,), NOTHING, False, 0)))
    cell.value = value = Value(number, call)
    cell.is_ordinary, recorder.calls[call.number] = True, ref(call)
    ledger.values[number] = reference = ref(value)
    call.outputs = ((ALONE, reference),)
    if recorder.kept is not None:
        kept = recorder.kept.get(name)
        if kept:
            value.tensor, ledger.kept[number] = alias(result), value
        elif kept is None:
            cell.is_unplanned = True
    return result


def _learn_recipe(recorder: Recorder, key: Key, facts: Facts, args: Any, kwargs: Any) -> tuple[Recipe, Cost] | None:
    """Once the call's cost is known."""
    costs, arguments = recorder.costs, Arguments(recorder.ledger, facts, args, kwargs)
    if (cost := costs.known.get(arguments.key)) is None or not arguments.are_plain:
        return None
    if len(costs.recipes) > _MOST_RECIPES:
        costs.recipes.clear()
    costs.recipes[key] = known = recipe_of(facts, args, kwargs, arguments.operands), cost
    return known
