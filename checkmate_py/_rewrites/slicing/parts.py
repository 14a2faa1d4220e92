"""Which ops treat each row by itself, and what each does on one slice of the rows.

A tensor's first dimensions, its *lead*, count its rows. In a slice they become one dimension.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from ..._graph import GraphVariant, Layout, Node, Ref, Value, map_leaves, refs_in
from ..._torch import private
from ..._torch.ops import is_pointwise
from ..._variants.context import is_ordinary
from ..._variants.slice_sums import sliced_layout
from . import row_slices
from .row_slices import LENGTH, SKIPPED

aten = torch.ops.aten

_MEAN = 1
# These work along their `dim`, and treat every other dimension as a batch.
_ALONG_A_DIMENSION = frozenset(
    """
    all amax amin any argmax argmin cat cumprod cumsum gather glu glu_backward linalg_vector_norm log_softmax
    log_softmax_backward_data logcumsumexp logsumexp max mean min prod safe_softmax scatter scatter_add select_backward
    slice_backward softmax softmax_backward_data sort stack std sum topk var var_mean
    """.split()  # noqa: SIM905
)


class Unsuited(Exception):
    pass


@dataclass(frozen=True)
class Operand:
    """A slice gets its own rows of it, or all of it. A "sum" is a result that every slice adds to."""

    ref: Ref
    role: Literal["rows", "whole", "sum"]
    lead: int = 0

    @property
    def rows(self) -> int:
        return math.prod(self.ref.layout.size[: self.lead])

    @property
    def width(self) -> int:
        return math.prod(self.ref.layout.size[self.lead :])


@dataclass(frozen=True)
class Part:
    """A node's work on one slice. The nodes `after` it do the rest.

    If it pads a gradient with rows of zeros, `placed` is where the others go.
    """

    node: Node
    function: Any
    args: tuple[Any, ...]
    results: tuple[Operand | None, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    after: tuple[Node, ...] = ()
    placed: Operand | None = None

    @property
    def operands(self) -> list[Operand]:
        return list(_operands_in(self.args))

    @property
    def made(self) -> list[Operand]:
        return [result for result in self.results if result is not None]

    @property
    def is_product(self) -> bool:
        return self.function in (aten.mm.default, aten.addmm.default, row_slices.add_product)


def _operands_in(items: Any) -> Iterator[Operand]:
    for item in items:
        if isinstance(item, Operand):
            yield item
        elif isinstance(item, list | tuple):
            yield from _operands_in(item)


def plain_variant(node: Node) -> GraphVariant | None:
    """The node as an op of ATen's that has no effect, and writes to nothing but its own new result."""
    for variant in map(_as_clone, node.variants):
        op, is_fill = variant.function, variant.function in (aten.zero_.default, aten.fill_.Scalar)
        is_new = all(old is None and is_fill for old, _ in variant.updates) and not (is_fill and not variant.updates)
        if isinstance(op, private.OpOverload) and op.namespace == "aten" and is_new:
            return None if variant.token or variant.waits_for or any(refs_in(dict(variant.kwargs))) else variant
    return None


def _as_clone(variant: GraphVariant) -> GraphVariant:
    """The backward of an in-place op on a view copies its gradient into a new tensor."""
    if variant.function is not aten.copy_.default or len(variant.updates) != 1 or variant.updates[0][0] is not None:
        return variant
    target, source = variant.args[:2]
    is_whole = target.covers and target.layout.is_contiguous and target.value.whole.layout.is_contiguous
    if not (is_whole and isinstance(source, Ref) and replace(source.layout, offset=0) == target.layout):
        return variant
    alike = Ref(source.value, replace(target.value.whole.layout, offset=source.layout.offset))
    return replace(variant, function=aten.clone.default, args=(alike,), updates=(), returns=(target.value,))


def lead_of(layout: Layout, width: int) -> int:
    """Of a tensor whose storage has a row in every `width` elements."""
    dims = [
        dim for dim, (n, step) in enumerate(zip(layout.size, layout.stride, strict=True)) if n != 1 and step >= width
    ]
    if not dims:
        raise Unsuited
    return dims[-1] + 1


def part_of(node: Node, value: Value, width: int) -> Part:
    """The node reads or makes `value`, whose rows have this width."""
    variant = plain_variant(node)
    if variant is None or not all(is_ordinary(ref.layout) and ref.layout.numel for ref in variant.refs):
        raise Unsuited
    touching = [*(ref for ref in variant.refs if ref.value is value), *(v.whole for v in variant.outputs if v is value)]
    op: Any = variant.function
    if op in (aten.mm.default, aten.addmm.default, aten.bmm.default):
        return _product(node, variant, touching[0], width)
    anchor = touching[0].layout
    reader, name = _Reader(node, variant, anchor.size[: lead_of(anchor, width)]), private.op_name(op).strip("_")
    if variant.updates:
        return reader.fill()
    if op in (aten.nll_loss_forward.default, aten.nll_loss_backward.default):
        return reader.likelihood()
    if is_pointwise(op) or name in ("to_copy", "clone"):
        return reader.pointwise(len(anchor.size))
    if name in _ALONG_A_DIMENSION:
        return reader.along(name)
    raise Unsuited


def _whole(arg: Any) -> Any:
    return Operand(arg, "whole") if isinstance(arg, Ref) else arg


def _product(node: Node, variant: GraphVariant, anchor: Ref, width: int) -> Part:
    (*bias, left, right), output = variant.args, variant.outputs[0].whole
    if variant.function is aten.bmm.default:  # a frozen layer on a slice of each sequence comes like this
        matrix = right.layout
        if matrix.stride[0] and matrix.size[0] != 1:
            raise Unsuited
        right = Ref(right.value, replace(matrix, size=matrix.size[1:], stride=matrix.stride[1:]))
        return Part(node, aten.mm.default, (Operand(left, "rows", 2), _whole(right)), (Operand(output, "rows", 2),))
    if anchor is right or (anchor is left and left.layout.stride[0] < width):
        if bias:
            raise Unsuited
        turned = Ref(left.value, replace(left.layout, size=left.layout.size[::-1], stride=left.layout.stride[::-1]))
        args = Operand(turned, "rows", 1), Operand(right, "rows", 1)
        return Part(node, row_slices.add_product, args, (Operand(output, "sum"),))
    added = (Operand(b, "rows", 1) if b.layout.size == output.layout.size else _whole(b) for b in bias)
    if any(b.layout.size not in (output.layout.size, output.layout.size[1:]) for b in bias):
        raise Unsuited
    given = *added, Operand(left, "rows", 1), _whole(right)
    return Part(node, variant.function, given, (Operand(output, "rows", 1),), dict(variant.kwargs))


class _Reader:
    """`leading` is the size of the lead."""

    def __init__(self, node: Node, variant: GraphVariant, leading: tuple[int, ...]) -> None:
        self.node, self.variant, self.leading, self.lead = node, variant, leading, len(leading)
        self.output = variant.outputs[0].whole

    def _rows(self, ref: Ref) -> Operand:
        if ref.layout.size[: self.lead] != self.leading:
            raise Unsuited
        return Operand(ref, "rows", self.lead)

    def _part(self, args: Any, function: Any = None) -> Part:
        results = tuple(self._rows(value.whole) if value else None for value in self.variant.returns)
        return Part(self.node, function or self.variant.function, tuple(args), results, dict(self.variant.kwargs))

    def fill(self) -> Part:
        result, layout = self._rows(self.output), self.output.layout
        if self.variant.args[0] != self.output:
            raise Unsuited
        args = (LENGTH, *layout.size[self.lead :]), (*self.variant.args, 0)[1]
        return Part(self.node, aten.full.default, args, (result,), {"dtype": layout.dtype, "device": layout.device})

    def pointwise(self, anchor_dims: int) -> Part:
        dims = len(self.output.layout.size)
        if anchor_dims != dims:
            raise Unsuited

        def operand(ref: Ref) -> Operand:
            size, stride = ref.layout.size, ref.layout.stride
            missing = dims - len(size)
            size, stride = (1,) * missing + size, (0,) * missing + stride
            steps = tuple(step if n != 1 else 0 for n, step in zip(size[: self.lead], stride, strict=False))
            inner = size[self.lead :], stride[self.lead :]
            if any(steps):
                layout = replace(ref.layout, size=self.leading + inner[0], stride=steps + inner[1])
                return Operand(Ref(ref.value, layout), "rows", self.lead)
            layout = replace(ref.layout, size=(1, *inner[0]), stride=(0, *inner[1]))
            return _whole(Ref(ref.value, layout) if ref.layout.size else ref)  # a scalar has no say in the dtype

        args = [operand(arg) if isinstance(arg, Ref) else arg for arg in self.variant.args]
        if all(each.role == "whole" for each in _operands_in(args)):
            at = next(at for at, arg in enumerate(self.variant.args) if isinstance(arg, Ref) and arg.layout.size)
            args[at] = self._rows(self.variant.args[at])
        return self._part(args)

    def likelihood(self) -> Part:
        args, node = self.variant.args, self.node
        if self.lead != 1:
            raise Unsuited
        if self.variant.function is aten.nll_loss_backward.default:
            grad = _whole(args[0]) if args[4] else self._rows(args[0])
            return self._part((grad, self._rows(args[1]), self._rows(args[2]), *map(_whole, args[3:])))
        (scores, target, weight, reduction, ignore_index), total = args, self.variant.outputs[1]
        if target.layout.dtype != torch.int64 or len(scores.layout.size) != 2:
            raise Unsuited
        counting = target, weight, ignore_index, total.whole.layout.dtype
        after = [self._node("weight", GraphVariant("default", row_slices.total_weight, counting, returns=(total,)))]
        each = self._each(self.output.layout.dtype) if reduction else self.output
        after += [self._ending(each, [0], total.whole if reduction == _MEAN else None)] if reduction else []
        given = self._rows(scores), self._rows(target), _whole(weight), ignore_index
        return Part(node, row_slices.losses, given, (self._rows(each),), after=tuple(after))

    def along(self, name: str) -> Part:
        op: Any = self.variant.function
        declared = private.schema(op).arguments
        names, args = [each.name for each in declared], list(self.variant.args)
        first, at = next(refs_in(args)), names.index("dim") if "dim" in names else None
        args += [each.default_value for each in declared[len(args) : (at or 0) + 1]]
        pads = name in ("slice_backward", "select_backward")
        count = len(args[1]) if pads else len(first.layout.size) + (name == "stack")
        asked = None if at is None else args[at]
        dims = [dim % count for dim in ([asked] if isinstance(asked, int) else asked or range(count))]
        if name in ("sum", "mean") and min(dims) < self.lead:
            return self._over_rows(name, first, dims)
        if name == "slice_backward" and dims[0] < self.lead:
            return self._padding(first, dims[0], args)
        if at is None or min(dims) < self.lead:
            raise Unsuited
        inner = [dim - self.lead + 1 for dim in dims]
        args[at] = inner[0] if isinstance(asked, int) else inner
        if pads:
            args[1] = (LENGTH, *args[1][self.lead :])
        return self._part(map_leaves(args, lambda arg: self._rows(arg) if isinstance(arg, Ref) else arg))

    def _padding(self, grad: Ref, dim: int, args: list[Any]) -> Part:
        given, result = Operand(grad, "rows", self.lead), Operand(self.output, "rows", self.lead)
        if grad.layout.size == self.output.layout.size:
            return Part(self.node, aten.clone.default, (given,), (result,))
        placed = Ref(self.output.value, sliced_layout(self.output.layout, grad.layout, dim, *args[3:]))
        return Part(self.node, row_slices.cleared, (given, SKIPPED), (result,), placed=replace(result, ref=placed))

    def _over_rows(self, name: str, ref: Ref, dims: list[int]) -> Part:
        size, dtype = ref.layout.size, row_slices.wider(self.output.layout.dtype)
        left = [dim for dim, n in enumerate(size) if dim not in dims and n != 1]
        if all(dim < self.lead for dim in left) and len(size) > self.lead:
            each, divisor = self._each(dtype), math.prod(size[dim] for dim in dims) if name == "mean" else None
            ending = self._ending(each, [dim for dim in dims if dim < self.lead], divisor)
            args = self._rows(ref), list(range(1, len(size) - self.lead + 1))
            return Part(self.node, aten.sum.dim_IntList, args, (self._rows(each),), {"dtype": dtype}, (ending,))
        if name == "mean" or left != [dim for dim in range(self.lead, len(size)) if size[dim] != 1]:
            raise Unsuited
        summed = (Operand(self.output, "sum"),)
        return Part(self.node, aten.sum.dim_IntList, (self._rows(ref), [0]), summed, dict(self.variant.kwargs))

    def _each(self, dtype: torch.dtype) -> Ref:
        return Value(Layout.contiguous(self.leading, dtype, self.output.layout.device), f"{self.node.name}.rows").whole

    def _ending(self, each: Ref, dims: list[int], divisor: Any) -> Node:
        args = each, dims, divisor, self.output.layout.size, self.output.layout.dtype
        return self._node("reduce", GraphVariant("default", row_slices.reduce, args, returns=(self.output.value,)))

    def _node(self, suffix: str, variant: GraphVariant) -> Node:
        return replace(self.node, name=f"{self.node.name}.{suffix}", variants=[variant])
