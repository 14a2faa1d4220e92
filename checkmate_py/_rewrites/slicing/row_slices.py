"""Runs a few ops on one slice of rows after another, so that their wide results are never whole."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..instructions import Instruction, Slot, run_all

aten = torch.ops.aten

LENGTH = Slot(-1)
"""The number of rows in the slice."""

SKIPPED = Slot(-2)
"""True at the slice's rows that are not picked."""


class Pick(NamedTuple):
    """Some of `rows` rows, such as all but each sequence's last, as a view of their numbers."""

    rows: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class Given(NamedTuple):
    """How a slice gets a tensor. The first `lead` dimensions of one that is read count its rows.

    A tensor that `is_picked` has just the picked rows. A slice runs on the others too, and what it makes of them is
    thrown away.
    """

    role: Literal["whole", "rows", "result", "sum"]
    lead: int = 0
    is_picked: bool = False


@dataclass(frozen=True)
class Recipe:
    """The first slots are those of `given`. `row_bytes` is the most that the wide values hold together, for one row."""

    instructions: tuple[Instruction, ...]
    given: tuple[Given, ...]
    rows: int
    picked: Pick | None
    row_bytes: int


def run(recipe: Recipe, count: int, *tensors: Tensor) -> None:
    """Fills those of `tensors` that are results and sums."""
    numbers = picked = places = torch.arange(recipe.rows, device=tensors[-1].device)
    held, indices = list(tensors), dict[int, list[Tensor]]()
    if recipe.picked:
        picked = numbers.as_strided(*recipe.picked[1:]).flatten()
        places = torch.zeros_like(numbers).index_copy_(0, picked, numbers[: len(picked)])
        skipped = torch.ones_like(numbers, dtype=torch.bool).index_fill_(0, picked, False)
    for at, (given, tensor) in enumerate(zip(recipe.given, tensors, strict=True)):
        if given.role == "sum":
            held[at] = tensor.zero_().to(wider(tensor.dtype))
        elif given.role == "result" and given.is_picked:
            held[at] = tensor.new_empty((recipe.rows, *tensor.shape[1:]))
        elif given.role == "rows" and (given.is_picked or given.lead > 1):
            indices[at] = _unravelled(places if given.is_picked else numbers, tensor.shape[: given.lead])
    del numbers, places
    if not recipe.picked:
        del picked
    length = -(-recipe.rows // count)
    for start in range(0, recipe.rows, length):
        rows = slice(start, start + length)
        slots: dict[int, Any] = dict(enumerate(held))
        slots[LENGTH.number] = min(length, recipe.rows - start)
        slots[SKIPPED.number] = skipped[rows] if recipe.picked else None
        for at, given in enumerate(recipe.given):
            if given.role in ("rows", "result"):
                slots[at] = held[at][tuple(index[rows] for index in indices[at]) if at in indices else rows]
        run_all(recipe.instructions, slots)
    for given, tensor, found in zip(recipe.given, tensors, held, strict=True):
        if found is not tensor:
            tensor.copy_(found[picked] if given.is_picked else found)


def _unravelled(places: Tensor, shape: torch.Size) -> list[Tensor]:
    """`torch.unravel_index` would copy the shape to the device, and wait for it."""
    indices = []
    for size in reversed(shape[1:]):
        indices.append(places % size)
        places = places // size
    return [places, *indices[::-1]]


def wider(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which such numbers are summed."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def spread(x: Tensor, length: int, shape: tuple[int, ...]) -> Tensor:
    return x.expand(length, *shape)


def cleared(x: Tensor, skipped: Tensor) -> Tensor:
    return x.masked_fill(skipped.view(-1, *[1] * (x.ndim - 1)), 0)


def write(result: Tensor, x: Tensor) -> None:
    result.copy_(x)


def add(total: Tensor, x: Tensor) -> None:
    total.add_(x.view(total.shape))


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Sums over the rows of both."""
    if left.dtype == total.dtype:
        total.addmm_(left.T, right)
    else:
        total.add_(left.T @ right)


def losses(log_probabilities: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    return aten.nll_loss_forward.default(log_probabilities, target, weight, 0, ignore_index)[0]


def total_weight(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    counted = target != ignore_index
    return (counted if weight is None else torch.where(counted, weight[target * counted], 0)).sum().to(dtype)


def reduce(each: Tensor, dims: list[int], divisor: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Ends a sum or a mean, of which the slices have done each row's part."""
    total = each.sum(dims, dtype=wider(each.dtype))
    return (total if divisor is None else total / divisor).to(dtype).view(shape)
