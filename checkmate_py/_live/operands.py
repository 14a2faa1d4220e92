"""The tensors among a call's arguments, and what they say about whether it can be replayed."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import private_autograd
from .._torch.device import hardware
from .._torch.private_autograd import base, storage_key
from .costs import Key
from .facts import Facts, Place
from .ledger import Cell, Ledger
from .values import OUTSIDE, Layout, Recipe, dense_parts, layout_of

SETTING_TYPES = frozenset({int, bool, str, type(None), torch.dtype, torch.memory_format, torch.device, torch.layout})

# Their custom Functions launch kernels through the dispatcher alone.
_TRANSPARENT_LIBRARIES = ("bitsandbytes.",)


class Operand(NamedTuple):
    """`at` is its index if the argument is a list, and else -1."""

    place: Place
    at: int
    tensor: Tensor
    cell: Cell
    layout: Layout


class Arguments:
    """`key` is that of the call's cost. `are_plain` says whether a replay could pass the same arguments."""

    def __init__(self, ledger: Ledger, facts: Facts, args: Any, kwargs: dict[str, Any]) -> None:
        self.operands: list[Operand] = []
        self.are_plain = True
        self._ledger, self._key = ledger, list[Any]([facts])
        placed: list[tuple[Place, Any]] = [*enumerate(args), *kwargs.items()]
        for place, arg in placed:
            if type(arg) in (list, tuple):
                self._add_list(place, arg)
            elif isinstance(arg, Tensor):
                self._add_tensor(place, -1, arg)
            else:
                self._key.append(setting_key(arg))
        self.key: Key = tuple(self._key)

    def _add_list(self, place: Place, items: Any) -> None:
        if not items or type(items[0]) is int:
            self._key.append(tuple(items))
            return
        for at, item in enumerate(items):
            if isinstance(item, Tensor):
                self._add_tensor(place, at, item)
                self.are_plain &= isinstance(place, int)
            elif type(item) is list:  # as a collective takes
                self._add_list(place, item)
                self.are_plain = False
            else:
                self._key.append(setting_key(item))

    def _add_tensor(self, place: Place, at: int, tensor: Tensor) -> None:
        try:
            address, layout = storage_key(tensor), layout_of(tensor)
        except RuntimeError:  # sparse or nested
            self._key += map(layout_of, dense_parts(tensor))
            self.are_plain = False
            return
        ledger = self._ledger
        if (cell := ledger.cells.get(address)) is None:
            is_new = is_unseen() and ledger.may_be_new(tensor, address)
            cell = ledger.stranger(tensor, address) if is_new else ledger.outsider(tensor, address)
        self.operands.append(Operand(place, at, tensor, cell, layout))
        self._key += layout, tensor.requires_grad
        self.are_plain &= not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def setting_key(setting: object) -> object:
    """A float may change at every step. All that its value can do to a cost is to switch something off."""
    return setting if type(setting) in SETTING_TYPES else type(setting) is float and setting != 0


def recipe_of(facts: Facts, args: Any, kwargs: dict[str, Any], operands: list[Operand]) -> Recipe:
    slots = [(operand.place, operand.at, operand.layout) for operand in operands]
    return Recipe(facts.run, _bare(args), {name: _bare(arg) for name, arg in kwargs.items()}, slots)


def _bare(arg: Any) -> Any:
    return [_bare(item) for item in arg] if type(arg) in (list, tuple) else None if isinstance(arg, Tensor) else arg


def without_gradient(facts: Facts, operands: list[Operand]) -> tuple[bool, bool]:
    """For a call that no gradient passes: whether its results are weights in another form, and whether to keep them.

    A teacher's weights may move before backward, unseen, so what it computes is kept. A dequantized weight is not.
    """
    cells = [operand.cell for operand in operands]
    if any(cell.is_settled and not cell.is_copied for cell in cells):
        return False, True
    if not any(cell.is_weight for cell in cells):
        return False, False
    if facts.mixes and not all(cell.is_weight for cell in cells):
        return False, True
    return all(cell.is_weight or cell.number == OUTSIDE for cell in cells), False


def is_dirty(tensor: Tensor) -> bool:
    """Whether a custom Function has said that it changed the tensor in place."""
    owner = base(tensor)
    return private_autograd.is_custom((tensor if owner is None else owner).grad_fn)


def is_unseen() -> bool:
    """Whether a custom Function's `forward` is running, in which a kernel may be launched behind the dispatcher."""
    if private_autograd.is_outside_function():
        return False
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "forward":
        frame = frame.f_back
    return frame is None or not str(frame.f_globals.get("__name__")).startswith(_TRANSPARENT_LIBRARIES)


def generator_now(
    facts: Facts, args: Any, kwargs: dict[str, Any], operands: list[Operand]
) -> tuple[torch.Generator, torch.Generator]:
    """The generator that the call will draw from, and a copy of it."""
    place = facts.generator
    generator = args[place] if isinstance(place, int) and place < len(args) else kwargs.get("generator")
    if generator is None:
        device = kwargs.get("device") or (operands[0].tensor.device if operands else torch.device("cpu"))
        generator = hardware(device).generator() if device.type == "cuda" else torch.default_generator
    return generator, generator.clone_state()
