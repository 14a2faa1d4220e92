"""Runs a stretch of instructions as kernels that Inductor compiles.

Stretches that differ only in their numbers have one *form*. A form is compiled for the numbers that it has had so far,
with symbols for those that differ, so equal layers share a kernel and so do the shapes of a run.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..._core.progress import phase
from ..._graph import Layout, map_leaves
from ..._torch import private, private_inductor
from ..instructions import Instruction, Slot, run_all
from .meanings import changing_args, meaning
from .patterns import Pattern

_MOST_CALLS = 64  # of one stretch, whose kernels are remembered
_MOST_SEEN = 256
_HOLES = {int: Slot(-100), float: Slot(-101)}  # where a form has a number

Numbers = tuple[Any, ...]
Given = Layout | int
Call = Callable[..., Sequence[Tensor]]

_compiling = threading.RLock()
_forms: dict[str, "_Form"] = {}


@dataclass(frozen=True)
class Stretch:
    """Its arguments fill the first slots. If it `is_sliced`, the first is the number of rows in the slice."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[Slot, ...]
    is_sliced: bool = False

    @cached_property
    def calls(self) -> dict[Any, Call]:
        return {}


class Onlooker(private.TorchDispatchMode):
    """A dispatch mode sees nothing of a kernel. One of these runs it, and can have its ops run one by one."""

    def run_kernel(self, compiled: Call, op_by_op: Call) -> Sequence[Tensor]:
        return compiled()


def run(stretch: Stretch, *args: Any) -> Any:
    key = torch.get_num_threads(), *(arg if type(arg) is int else (arg.shape, arg.stride()) for arg in args)
    if (call := stretch.calls.get(key)) is None:
        given = [a if type(a) is int else Layout(tuple(a.shape), a.stride(), a.dtype, a.device) for a in args]
        if len(stretch.calls) >= _MOST_CALLS:
            stretch.calls.clear()
        with _compiling:
            form, numbers = _noted(stretch, given)
            call = stretch.calls[key] = form.kernel_for(numbers).bound(numbers)
    if onlookers := [mode for mode in private.dispatch_modes() if isinstance(mode, Onlooker)]:
        op_by_op = partial(_op_by_op, stretch.instructions, stretch.outputs, args)
        made = onlookers[0].run_kernel(partial(call, *args[stretch.is_sliced :]), op_by_op)
    else:
        made = call(*args[stretch.is_sliced :])
    return made[0] if len(made) == 1 else made


def _op_by_op(instructions: Iterable[Instruction], outputs: Sequence[Slot], args: Iterable[Any]) -> list[Tensor]:
    slots = dict(enumerate(args))
    run_all([replace(each, function=meaning(each.function)) for each in instructions], slots)
    return [slots[slot.number] for slot in outputs]


def compile_all(calls: Iterable[tuple[Stretch, Sequence[Layout], bool]]) -> None:
    """Those with a flag. The cores share the work, and a form knows all its numbers. An error waits for `run`."""
    with _compiling:
        noted = [(*_noted(stretch, given), is_wanted) for stretch, given, is_wanted in calls]
        missing = {form: numbers for form, numbers, is_wanted in noted if is_wanted and not form.serving(numbers)}
        if not missing:
            return
        with phase("Compiling", len(missing), "kernels") as shown:
            started = []
            for form, numbers in missing.items():
                with contextlib.suppress(Exception):
                    started.append(form.kernel_for(numbers))
                shown.update()
            for kernel in started:
                with contextlib.suppress(Exception):
                    kernel.load()


def form_of(stretch: Stretch, given: Sequence[Given]) -> str:
    return _split(stretch, given)[0]


def compilations() -> int:
    """How many kernels have been loaded in this process."""
    return _Kernel.loaded


def first_calls() -> int:
    """How many calls in this process have had to find their kernel, which can take longer than it runs."""
    return _Kernel.found


def _noted(stretch: Stretch, given: Sequence[Given]) -> tuple["_Form", Numbers]:
    name, (args, instructions), numbers = _split(stretch, given)
    if name not in _forms:
        _forms[name] = _Form(args, instructions, stretch.outputs)
    if stretch.is_sliced and isinstance(rows := given[0], int) and rows > 1:  # the next count of slices will come
        longer = [replace(g, size=(rows + 1, *g.size[1:])) if _has_rows(g, rows) else g for g in given[1:]]  # type: ignore
        _forms[name].note(_split(stretch, [rows + 1, *longer])[2])
    _forms[name].note(numbers)
    return _forms[name], numbers


def _has_rows(given: Given, rows: int) -> bool:
    return isinstance(given, Layout) and given.size[:1] == (rows,)


def _split(stretch: Stretch, given: Sequence[Given]) -> tuple[str, Any, Numbers]:
    """The form's name, its instructions and arguments with holes, and their numbers. Zero and one are no holes."""
    numbers: list[Any] = []

    def hole(item: Any) -> Any:
        if (type(item) is float and item and math.isfinite(item)) or (type(item) is int and item > 1):
            numbers.append(item)
            return _HOLES[type(item)]
        return item

    def holed(each: Instruction) -> Instruction:
        places = changing_args(each.function)
        return replace(each, args=tuple(map_leaves(a, hole) if at in places else a for at, a in enumerate(each.args)))

    def strides(layout: Layout) -> list[int]:
        return [0 if n == 1 else step for n, step in zip(layout.size, layout.stride, strict=True)]

    args = [
        hole(g) if isinstance(g, int) else (map_leaves((g.size, strides(g)), hole), g.dtype, g.device) for g in given
    ]
    instructions = list(map(holed, stretch.instructions))
    return repr((args, instructions, stretch.outputs, torch.get_num_threads())), (args, instructions), tuple(numbers)


class _Kernel:
    loaded = found = 0

    def __init__(self, pattern: Pattern, compiled: private_inductor.Compiled) -> None:
        self.pattern, self._compiled, self._is_loaded = pattern, compiled, False

    def serves(self, numbers: Numbers) -> bool:
        return self.pattern.gives(numbers) and self._compiled.serves([numbers[at] for at in self.pattern.symbols])

    def load(self) -> None:
        if not self._is_loaded:
            _Kernel.loaded += 1
            self._compiled.wait()
            self._is_loaded = True

    def bound(self, numbers: Numbers) -> Call:
        self.load()
        _Kernel.found += 1
        call, (sizes, floats) = self._compiled.call, ([numbers[at] for at in each] for each in self._free)
        return lambda *tensors: call(*sizes, *map(_scalar, floats), *tensors)

    @property
    def _free(self) -> tuple[list[int], list[int]]:
        return self.pattern.symbols, self.pattern.floats


def _scalar(number: float) -> Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


class _Form:
    def __init__(self, args: list[Any], instructions: list[Instruction], outputs: tuple[Slot, ...]) -> None:
        self._args, self._instructions, self._outputs = args, instructions, outputs
        self._seen: dict[Numbers, None] = {}
        self._kernels: list[_Kernel] = []

    def note(self, numbers: Numbers) -> None:
        self._seen[numbers] = None
        if len(self._seen) > _MOST_SEEN:
            del self._seen[next(iter(self._seen))]

    def kernel_for(self, numbers: Numbers) -> _Kernel:
        if (found := self.serving(numbers)) is None:
            # The largest makes Inductor write a kernel for many threads. Its guards may shut these numbers out.
            unserved = [each for each in self._seen if each == numbers or self.serving(each) is None]
            pattern = Pattern(list(self._seen))
            for typical in dict.fromkeys((max(unserved, key=_magnitude), numbers)):
                self._kernels.append(found := self._compile(pattern, typical))
                if found.serves(numbers):
                    break
        assert found is not None
        return found

    def serving(self, numbers: Numbers) -> _Kernel | None:
        return next((kernel for kernel in self._kernels if kernel.serves(numbers)), None)

    def _compile(self, pattern: Pattern, typical: Numbers) -> _Kernel:
        free = len(pattern.symbols) + len(pattern.floats)

        def filler(given: Sequence[Any]) -> Callable[[Any], Any]:
            numbers = iter(pattern.numbers(given))
            return lambda tree: map_leaves(tree, lambda leaf: next(numbers) if _is_hole(leaf) else leaf)

        def examples(*sizes: Any) -> list[Tensor]:
            args = filler([*sizes, *pattern.floats])(self._args)
            tensors = (arg for arg in args if isinstance(arg, tuple))
            made = [torch.empty_strided(*shape, dtype=dtype, device=device) for shape, dtype, device in tensors]
            return [*(_scalar(0) for _ in pattern.floats), *made]

        def function(*given: Any) -> list[Tensor]:
            fill, tensors = filler(given[:free]), iter(given[free:])
            args = [next(tensors) if isinstance(arg, tuple) else arg for arg in fill(self._args)]
            return _op_by_op([replace(i, args=fill(i.args)) for i in self._instructions], self._outputs, args)

        with private.without_autocast():
            sizes = [typical[at] for at in pattern.symbols]
            return _Kernel(pattern, private_inductor.compile_function(function, sizes, examples))


def _is_hole(leaf: Any) -> bool:
    return type(leaf) is Slot and leaf in _HOLES.values()


def _magnitude(numbers: Numbers) -> int:
    return sum(number for number in numbers if type(number) is int and number < 2**62)
