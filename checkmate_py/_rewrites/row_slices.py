"""Runs a few ops on one slice of rows after another, so that their wide results are never whole."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

aten = torch.ops.aten

Role = Literal["whole", "rows", "columns", "sum", "wide", "wide.T"]


@dataclass(frozen=True)
class Slot:
    """One of the given tensors or, if it is wide, a result that exists for a slice only.

    Where the loss skips rows of the projection, `fill` stands in for those rows.
    """

    number: int
    role: Role
    fill: int = 0


SKIPPED = Slot(-1, "rows")
"""A column that is true at the rows which the loss skips."""


@dataclass(frozen=True)
class Instruction:
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Slot
    frees: tuple[int, ...] = ()


@dataclass(frozen=True)
class Recipe:
    """`picked` is the size, strides and offset of the rows that the loss reads, if those are not all.

    `row_bytes` is the most that the wide results hold together, for one row.
    """

    instructions: tuple[Instruction, ...]
    rows: int
    picked: tuple[tuple[int, ...], tuple[int, ...], int] | None
    row_bytes: int


def run(recipe: Recipe, count: int, *tensors: Tensor) -> None:
    """Fills those of `tensors` that are the instructions' results."""
    given = list(tensors)
    slots = [
        item
        for instruction in recipe.instructions
        for item in (*instruction.args, instruction.result)
        if isinstance(item, Slot)
    ]
    index = recipe.picked and torch.arange(recipe.rows, device=tensors[0].device).as_strided(*recipe.picked).flatten()
    if index is not None:
        given.append(index.new_ones((recipe.rows, 1), dtype=torch.bool).index_fill_(0, index, False))
    for slot in dict.fromkeys(slots):
        if slot.role == "sum":
            wider = torch.promote_types(given[slot.number].dtype, torch.float32)
            given[slot.number] = given[slot.number].zero_().to(wider)
        elif slot.role == "rows" and len(part := given[slot.number]) != recipe.rows:
            assert index is not None
            given[slot.number] = part.new_full((recipe.rows, *part.shape[1:]), slot.fill).index_copy_(0, index, part)
    length = -(-recipe.rows // count)
    for start in range(0, recipe.rows, length):
        _run_slice(recipe.instructions, given, slice(start, start + length))
    for slot in (instruction.result for instruction in recipe.instructions):
        if slot.role != "wide" and (found := given[slot.number]) is not tensors[slot.number]:
            tensors[slot.number].copy_(found[index] if slot.role == "rows" else found)


def _run_slice(instructions: tuple[Instruction, ...], given: list[Tensor], rows: slice) -> None:
    wide: dict[int, Tensor] = {}

    def fetch(slot: Any) -> Any:
        if not isinstance(slot, Slot):
            return slot
        if slot.role in ("wide", "wide.T"):
            return wide[slot.number] if slot.role == "wide" else wide[slot.number].T
        tensor = given[slot.number]
        return tensor[rows] if slot.role == "rows" else tensor[:, rows] if slot.role == "columns" else tensor

    for instruction in instructions:
        args = list(map(fetch, instruction.args))
        if instruction.result.role == "wide":
            wide[instruction.result.number] = instruction.function(*args, **instruction.kwargs)
        elif instruction.result.role == "rows":
            fetch(instruction.result).copy_(instruction.function(*args, **instruction.kwargs))
        elif instruction.function is aten.mm.default and args[0].dtype == fetch(instruction.result).dtype:
            fetch(instruction.result).addmm_(*args)
        else:
            fetch(instruction.result).add_(
                instruction.function(*args, **instruction.kwargs).view(fetch(instruction.result).shape)
            )
        for number in instruction.frees:
            del wide[number]


def losses(log_probabilities: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    return aten.nll_loss_forward.default(log_probabilities, target, weight, 0, ignore_index)[0]


def total_weight(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    counted = target != ignore_index
    return (counted if weight is None else torch.where(counted, weight[target * counted], 0)).sum().to(dtype)


def reduce(each: Tensor, divisor: Tensor | None) -> Tensor:
    total = each.sum(dtype=torch.promote_types(each.dtype, torch.float32))
    return (total if divisor is None else total / divisor).to(each.dtype)
