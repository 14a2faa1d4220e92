"""The graph of one training step, in terms of storages.

A `Value` is one state of one storage, and a `Ref` is a tensor laid over it. So views are not nodes: they cost
nothing and keep their base alive. An in-place op reads one value and makes the next.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch

from .sizes import are_always_equal


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie. In a trace, the numbers may be expressions of the inputs' sizes."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int = 0
    conj: bool = False
    neg: bool = False

    @staticmethod
    def contiguous(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "Layout":
        return Layout(size, tuple(math.prod(max(n, 1) for n in size[d + 1 :]) for d in range(len(size))), dtype, device)

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    @cached_property
    def nbytes(self) -> int:
        """From the first element to the last."""
        span = 1 + sum((n - 1) * step for n, step in zip(self.size, self.stride, strict=True))
        return span * self.dtype.itemsize if self.numel else 0

    @property
    def is_dense(self) -> bool:
        """No gaps and no overlap."""
        expected = 1
        for step, n in sorted((step, n) for n, step in zip(self.size, self.stride, strict=True) if n != 1):
            if step != expected:
                return not self.numel
            expected *= n
        return True

    @cached_property
    def is_contiguous(self) -> bool:
        return self.same_order(Layout.contiguous(self.size, self.dtype, self.device))

    @cached_property
    def channels_last(self) -> "Layout":
        """A new tensor of this shape, with dimension 1 innermost."""
        batch, channels, *space = self.size
        first, *middle, _ = Layout.contiguous((batch, *space, channels), self.dtype, self.device).stride
        return Layout(self.size, (first, 1, *middle), self.dtype, self.device)

    @cached_property
    def is_channels_last(self) -> bool:
        return len(self.size) > 2 and self.same_order(self.channels_last)

    def same_order(self, other: "Layout") -> bool:
        """The same shape and strides. The stride of a dimension of one element means nothing."""
        strides = zip(self.size, self.stride, other.stride, strict=False)
        return self.size == other.size and all(n == 1 or a == b for n, a, b in strides)

    def is_always(self, other: "Layout") -> bool:
        """The same, at every shape that its sizes stand for."""
        if self is other:
            return True
        numbers = ((*each.size, *each.stride, each.offset) for each in (self, other))
        return are_always_equal(*numbers) and self == other

    def dense(self) -> "Layout":
        """The layout of a new tensor like this one."""
        if self.is_dense:
            return Layout(self.size, self.stride, self.dtype, self.device)
        return Layout.contiguous(self.size, self.dtype, self.device)


@dataclass(eq=False)
class Value:
    """Graph inputs (`source` is their number) are always there; all other values take part in the budget.

    A value without a layout is a token: it takes no memory, and only orders ops.
    """

    layout: Layout | None
    name: str = ""
    source: int | None = None

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes if self.layout else 0

    @property
    def is_discrete(self) -> bool:
        """It holds integers or booleans."""
        return self.layout is not None and not (self.layout.dtype.is_floating_point or self.layout.dtype.is_complex)

    @property
    def whole(self) -> "Ref":
        assert self.layout is not None
        return Ref(self, self.layout)


@dataclass(frozen=True)
class Ref:
    value: Value
    layout: Layout

    @property
    def covers(self) -> bool:
        """Each byte of the value is in this tensor exactly once."""
        base, own = self.value.whole.layout, self.layout
        plain = own.offset == 0 and own.dtype == base.dtype and not (own.conj or own.neg)
        return plain and own.is_dense and own.nbytes == base.nbytes


@dataclass(frozen=True)
class GraphVariant:
    """A variant as the graph holds it, with the function and the tensors that run it.

    `returns` lines up with what `function` returns. Each pair (old, new) of `updates` is a buffer that is made
    ready before `function`, which writes it through its arguments: uninitialized if old is None, old itself if
    that is `overwrites`, and otherwise a copy of old.
    """

    name: str
    function: Callable[..., Any] | None
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    returns: tuple[Value | None, ...] = ()
    updates: tuple[tuple[Value | None, Value], ...] = ()
    overwrites: Value | None = None
    family: str = ""
    exact: bool = True
    waits_for: tuple[Value, ...] = ()
    token: Value | None = None
    generator_state: Value | None = None  # a random op replays from it
    args_again: tuple[Any, ...] | None = None  # for later runs, if only the first may have a side effect
    frugal: bool = False  # it is there to save memory, and is not expected to be the fastest
    spare: bool = False  # of no use at these sizes, but there for a schedule that was made for others
    coarse: bool = False  # it rounds worse than eager, and goes if another variant can take its place
    undoes: tuple[Ref | None, Ref | None] | None = None  # a scale and a shift: see `runtime.can_undo`

    @cached_property
    def refs(self) -> tuple[Ref, ...]:
        return tuple(refs_in((self.args, self.kwargs)))

    @cached_property
    def outputs(self) -> tuple[Value, ...]:
        made = (*(new for _, new in self.updates), *self.returns, self.token)
        return tuple(value for value in made if value is not None)

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        """Graph inputs included."""
        olds = (old for old, _ in self.updates)
        read = (*(ref.value for ref in self.refs), *olds, *self.waits_for, self.generator_state)
        return tuple(dict.fromkeys(value for value in read if value is not None and value not in self.outputs))

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(value for value in self.reads if value.source is None)

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        """The values whose contents a first run reads, graph inputs included."""
        return tuple(v for v in self.reads if v.layout and v is not self.generator_state and v not in self.waits_for)

    def with_refs(self, change: Callable[[Ref], Ref]) -> "GraphVariant":
        args, kwargs, again = map_refs((self.args, self.kwargs, self.args_again), change)
        return replace(self, args=args, kwargs=kwargs, args_again=again)


Kind = Literal["forward", "backward", "intermediate", "boundary"]


@dataclass(eq=False)
class Node:
    """An op. Its first variant is the one that eager runs.

    A new plan runs a `kept` op once, and any op after the tokens that it `follows`. A stored schedule need not.
    """

    name: str
    kind: Kind
    variants: list[GraphVariant]
    module: str = ""
    once: bool = False
    optional: bool = False
    line: str = ""
    kept: bool = False
    follows: tuple[Value, ...] = ()
    has_gradient: bool = True  # it is False in a forward op that autograd does not follow
    moving: tuple[
        Value, ...
    ] = ()  # the buffers and the teacher's weights that it reads, which may move before backward


@dataclass(frozen=True)
class Gradient:
    """The gradient of graph input number `source`, and the outputs that it comes from."""

    source: int
    ref: Ref
    outputs: frozenset[int]


@dataclass
class Graph:
    """`tangents` has the incoming gradient of each output, or None. The `boundary` node makes them.

    `written` has the numbers of the graph inputs that the step changes, and `copied` those of the buffers that a
    recomputation reads from a copy. Each of the `releases` gives the gradients that it reads to autograd.
    """

    device: torch.device
    nodes: list[Node]
    boundary: Node
    outputs: list[Ref]
    tangents: list[Value | None]
    gradients: list[Gradient]
    written: frozenset[int] = frozenset()
    fingerprint: str = ""
    copied: frozenset[int] = frozenset()
    releases: tuple[Node, ...] = ()

    @property
    def results(self) -> list[Value]:
        """What is held to the end: new gradients, and what the caller may keep.

        The caller has the outputs, and the gradients that it passes in. From a model that returns a loss, that
        is the loss's alone.
        """
        tangents = [value for value in self.tangents if value is not None]
        passed_in = [value for value in tangents if value.whole.layout.numel == 1] or tangents
        held = (*(ref.value for ref in self.outputs), *passed_in, *(g.ref.value for g in self.gradients))
        released = {value for node in self.releases for value in node.variants[0].inputs}
        return [value for value in dict.fromkeys(held) if value.source is None and value not in released]

    @property
    def output_bytes(self) -> int:
        return sum(value.nbytes for value in {ref.value for ref in self.outputs} if value.source is None)

    @property
    def outside_loss_bytes(self) -> int:
        """The size of the outputs that need a gradient, if the loss is yet to be computed from them."""
        tangents = [value for value in self.tangents if value is not None]
        return 0 if any(value.whole.layout.numel == 1 for value in tangents) else sum(v.nbytes for v in tangents)


def refs_in(tree: Any) -> Iterator[Ref]:
    if isinstance(tree, Ref):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from refs_in(item)


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(item, change) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_leaves(item, change) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return change(tree)


def map_refs(tree: Any, change: Callable[[Ref], Ref]) -> Any:
    return map_leaves(tree, lambda leaf: change(leaf) if isinstance(leaf, Ref) else leaf)
