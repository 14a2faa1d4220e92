"""The values of one forward, and the calls that can make them again.

A saved tensor holds its value, a value its call, and a call its inputs. Nothing points the other way, so whatever
backward can no longer need is freed at once.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.errors import AutogradError
from .._torch import private
from .._torch.flags import LibraryFlags, library_flags, with_library_flags
from .._torch.private_autograd import sparse_parts, version, without_batching
from .facts import Place

Layout = tuple[torch.dtype, torch.Size, tuple[int, ...], int]
"""A tensor's dtype, shape, strides and offset in its storage."""

OUTSIDE = -1
"""The number of a value that was there before forward."""


def layout_of(tensor: Tensor) -> Layout:
    return _shared(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())


@lru_cache(2**12)
def _shared(*layout: Any) -> Any:
    """Equal layouts are one object, which leaves the garbage collector less to go through."""
    return layout


def whole(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold the memory of a sparse or nested one."""
    if tensor.is_nested:
        return [tensor.values()] if tensor.layout == torch.strided and tensor.is_contiguous() else []
    return [] if tensor.is_mkldnn else sparse_parts(tensor)


class Value:
    """One state of one storage. `tensor` is any that lies in it, or None if it is dropped.

    A value that `is_fixed` is never dropped: it has no call, or the user holds it anyway.
    """

    __slots__ = ("__weakref__", "call", "is_fixed", "number", "stowed", "tensor", "version")

    def __init__(self, number: int, call: "Call | None", tensor: Tensor | None = None) -> None:
        self.number, self.call, self.tensor, self.is_fixed = number, call, tensor, call is None
        self.version: int | None = None  # the recorder sees all writes until forward ends
        self.stowed: Callable[[], Tensor] | None = None  # gets it back from the user's own hooks

    def is_there(self) -> bool:
        """Whether it can be read without a replay. One that has been changed since is dropped."""
        if self.stowed is not None:
            self.tensor, self.stowed, self.version = self.stowed(), None, None
        tensor = self.tensor
        if tensor is None:
            return False
        if self.version is None or version(tensor) == self.version:
            return True
        if self.call is None:
            raise AutogradError(
                f"A weight, buffer or input of shape {list(tensor.shape)} that backward needs has been modified by an "
                "inplace operation since forward. Change it after backward, or change a clone."
            )
        self.tensor, self.is_fixed = None, False
        return False

    def read(self, layout: Layout) -> Tensor:
        dtype, shape, strides, offset = layout
        tensor = self.tensor
        assert tensor is not None
        if tensor.dtype != dtype:
            tensor = whole(tensor.untyped_storage(), dtype)
        try:
            return tensor.as_strided(shape, strides, offset)
        except RuntimeError as error:
            raise AutogradError(
                f"The memory of a tensor of shape {list(shape)} that backward needs has been freed since forward. "
                "Fill it again before backward reaches the layers that follow it, or free it by setting `.data`."
            ) from error

    def drop(self) -> None:
        if not self.is_fixed:
            self.tensor = self.stowed = None


class Recipe(NamedTuple):
    """A call without its tensors. `slots` has the place of each, its index in a list or else -1, and its layout."""

    run: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    slots: list[tuple[Place, int, Layout]]


class Call:
    """`inputs` fill the recipe's slots. `outputs` has each result's index, and a weak reference to its value."""

    __slots__ = ("__weakref__", "draw", "flags", "inputs", "number", "outputs", "overwrites", "recipe")

    number: int  # its place in the log

    def __init__(self, recipe: Recipe, inputs: list[Value]) -> None:
        self.recipe, self.inputs = recipe, inputs
        self.draw: tuple[torch.Generator, torch.Generator] | None = None  # the generator, and a copy of how it was
        self.flags: LibraryFlags | None = None
        self.overwrites: Value | None = None
        self.outputs: tuple[tuple[int, Callable[[], Value | None]], ...] = ()

    def can_run(self) -> bool:
        return all(map(Value.is_there, self.inputs))

    def replay(self) -> None:
        """Call this while `replaying`, once it `can_run`."""
        run, bare, kwargs, slots = self.recipe
        args = bare.copy()
        for (place, at, layout), value in zip(slots, self.inputs, strict=True):
            if isinstance(place, str):
                kwargs = {**kwargs, place: value.read(layout)}
            elif at < 0:
                args[place] = value.read(layout)
            else:
                if args[place] is bare[place]:
                    args[place] = list(args[place])
                args[place][at] = value.read(layout)
        if self.draw is None and self.flags is None:
            results = run(*args, **kwargs)
        else:
            with self._as_at_first():
                results = run(*args, **kwargs)
        if self.overwrites is not None:
            self.overwrites.tensor = None
        for at, output in self.outputs:
            if (value := output()) is not None and not value.is_fixed:  # type: ignore[assignment]
                value.tensor = tensor = results if at < 0 else results[at]
                value.version, value.stowed = version(tensor), None

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.flags is not None and self.flags != library_flags():
                stack.enter_context(with_library_flags(self.flags))
            if self.draw is not None:
                generator, then = self.draw
                stack.enter_context(without_batching())
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(then.get_state())
            yield


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """No operand needs a gradient. But an LSTM's kernel fills what its backward reads only while they are enabled."""
    with private.without_autocast(), torch.enable_grad():
        yield


def calls_behind(targets: Iterable[Value]) -> list[Call]:
    """Those that must run to make the targets, in order."""
    calls: dict[int, Call] = {}
    pending = list(targets)
    while pending:
        value = pending.pop()
        if not value.is_there() and value.call is not None and value.call.number not in calls:
            calls[value.call.number] = value.call
            pending += value.call.inputs
    return [calls[number] for number in sorted(calls)]


def remake(calls: list[Call], kept: Collection[Value], run: Callable[[Call], None] = Call.replay) -> None:
    """Replay `calls_behind`. What they make is dropped after its last use, but for the values in `kept`."""
    made = {value: at for at, call in enumerate(calls) for _, ref in call.outputs if (value := ref())}
    last_use = {value: at for value, at in made.items() if value not in kept and not value.is_there()}
    last_use.update((value, at) for at, call in enumerate(calls) for value in call.inputs if value in last_use)
    ending: list[list[Value]] = [[] for _ in calls]
    for value, at in last_use.items():
        ending[at].append(value)
    with replaying():
        for call, ended in zip(calls, ending, strict=True):
            if not call.can_run():  # an op in place has taken an input's memory
                remake(calls_behind(call.inputs), call.inputs, run)
            run(call)
            for value in ended:
                value.drop()
