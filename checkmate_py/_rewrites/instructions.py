"""What a region's node runs: a few calls on numbered tensors."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._graph import map_leaves


@dataclass(frozen=True)
class Slot:
    number: int


@dataclass(frozen=True)
class Instruction:
    """`results` lines up with what `function` returns. Nothing reads the slots in `frees` afterwards."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: tuple[Slot | None, ...] = ()
    frees: tuple[Slot, ...] = ()

    @property
    def reads(self) -> list[Slot]:
        return list(_slots_in(self.args))

    @property
    def makes(self) -> list[Slot]:
        return [slot for slot in self.results if slot is not None]


def _slots_in(items: Sequence[Any]) -> Iterator[Slot]:
    for item in items:
        if isinstance(item, Slot):
            yield item
        elif isinstance(item, list | tuple):
            yield from _slots_in(item)


def with_frees(instructions: Sequence[Instruction], kept: Collection[Slot] = ()) -> tuple[Instruction, ...]:
    last = {slot: at for at, each in enumerate(instructions) for slot in (*each.reads, *each.makes)}
    freed = [slot for each in instructions for slot in each.makes if slot not in kept]
    return tuple(replace(each, frees=tuple(s for s in freed if last[s] == at)) for at, each in enumerate(instructions))


def run_all(instructions: Sequence[Instruction], slots: dict[int, Any]) -> None:
    def fetch(item: Any) -> Any:
        return slots[item.number] if type(item) is Slot else item

    for instruction in instructions:
        made = instruction.function(*map_leaves(instruction.args, fetch), **instruction.kwargs)
        pairs = zip(instruction.results, made if isinstance(made, list | tuple) else (made,), strict=False)
        slots.update((slot.number, tensor) for slot, tensor in pairs if slot is not None)
        del made, pairs
        for slot in instruction.frees:
            del slots[slot.number]
