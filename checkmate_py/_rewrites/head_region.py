"""Finds the ops that touch a cross-entropy's logits, and says how each works on a slice of their rows.

A value is *wide* if it has a number for each row and class: the logits, their softmax, and the gradients of both.
"""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch

from .._graph import Graph, GraphVariant, Layout, Node, Ref, Value
from .._torch import private
from .._torch.ops import is_pointwise
from .._variants.context import Context, is_ordinary
from . import row_slices
from .linearity import nonlinear
from .parts import Operand, Part

aten = torch.ops.aten

_ALONG_CLASSES = {
    aten._log_softmax.default: 1,
    aten._softmax.default: 1,
    aten._log_softmax_backward_data.default: 2,
    aten._softmax_backward_data.default: 2,
}


class _Unsuited(Exception):
    pass


@dataclass
class Region:
    loss: Node
    classes: int
    parts: dict[Node, Part] = field(default_factory=dict)
    projection: Node | None = None
    picked: tuple[tuple[int, ...], tuple[int, ...], int] | None = None
    is_linear: bool = False  # its backward, in the gradients that come from outside


def find_region(graph: Graph, loss: Node, context: Context) -> Region | None:
    """None if anything else needs the logits whole, as the caller does when they are an output."""
    scores, target = loss.variants[0].args[:2]
    if len(scores.layout.size) != 2 or not scores.layout.numel or target.layout.dtype != torch.int64:
        return None
    region, wide = Region(loss, scores.layout.size[1]), [scores.value]
    try:
        for value in wide:
            if value not in context.maker or value in context.results or not value.whole.layout.is_contiguous:
                return None
            for node in (context.maker[value], *context.readers[value]):
                if node not in region.parts:
                    part = region.parts[node] = _Reader(region, node, set(wide)).part()
                    touched = (o.ref.value for o in (*part.operands, part.result) if o.role.startswith("wide"))
                    wide += [other for other in dict.fromkeys(touched) if other not in wide]
    except _Unsuited:
        return None
    operands = [operand for part in region.parts.values() for operand in (*part.operands, part.result)]
    if region.projection is None or any((o.ref.value in wide) != o.role.startswith("wide") for o in operands):
        return None
    if not all(is_ordinary(operand.ref.layout) for operand in operands) or not _rows_stay_apart(region):
        return None
    if region.picked is None and any(row_slices.SKIPPED in part.args for part in region.parts.values()):
        return None
    region.parts = {node: region.parts[node] for node in graph.nodes if node in region.parts}
    bent = nonlinear([part for node, part in region.parts.items() if node.kind == "backward"], context.maker)
    region.is_linear = not bent
    # The rows that the loss skips are computed too. Until their gradient is cleared, they must reach nothing else.
    mixing = (*bent, *(part for part in region.parts.values() if part.result.role == "sum"))
    whole = region.parts[region.projection].result.ref.layout.numel
    wide_operands = (o for part in mixing for o in part.operands if o.role.startswith("wide"))
    return region if all(operand.ref.layout.numel == whole for operand in wide_operands) else None


def _rows_stay_apart(region: Region) -> bool:
    """Of what the region makes, a slice has only its own rows. A sum over the rows is not ready until the last one."""
    made = {part.result.ref.value: part.result for part in region.parts.values() if part.result.role != "wide"}

    def is_own(operand: Operand, result: Operand) -> bool:
        ours, theirs = (
            (o.ref.layout.size[:1], o.ref.layout.stride[:1], o.ref.layout.offset) for o in (operand, result)
        )
        alike = ours == theirs if region.picked is None else operand.ref == result.ref
        return operand.role == result.role == "rows" and alike

    operands = (operand for part in region.parts.values() for operand in part.operands)
    return all(is_own(operand, made[operand.ref.value]) for operand in operands if operand.ref.value in made)


class _Reader:
    def __init__(self, region: Region, node: Node, wide: set[Value]) -> None:
        variant = next((variant for variant in node.variants if not variant.updates), None)
        if (
            variant is None
            or not isinstance(variant.function, private.OpOverload)
            or variant.token
            or variant.waits_for
        ):
            raise _Unsuited
        self.region, self.node, self.wide = region, node, wide
        self.variant: GraphVariant = variant
        self.output = variant.outputs[0].whole

    def part(self) -> Part:
        op: Any = self.variant.function
        args = self.variant.args
        if op in (aten.mm.default, aten.addmm.default):
            return self._product()
        if op is aten.nll_loss_forward.default and self.node is self.region.loss:
            rows = Layout.contiguous(args[1].layout.size, self.output.layout.dtype, self.output.layout.device)
            each = Value(rows, f"{self.node.name}.rows").whole if args[3] else self.output
            given = self._wide(args[0]), Operand(args[1], "rows", args[4]), _whole(args[2]), args[4]
            return Part(row_slices.losses, given, Operand(each, "rows"))
        if op is aten.nll_loss_backward.default:
            grad, target = Operand(args[0], "whole" if args[4] else "rows"), Operand(args[2], "rows", args[5])
            return self._to_wide(op, (grad, self._wide(args[1]), target, *map(_whole, args[3:])))
        if op in _ALONG_CLASSES and self._is_last(args[0], args[(at := _ALONG_CLASSES[op])]):
            return self._to_wide(op, (*map(self._wide, args[:at]), 1, *args[at + 1 :]))
        if op is aten.sum.dim_IntList and args[1]:
            return self._sum(args[0], args[1])
        if op is aten.slice_backward.default and not self._is_last(args[0], args[2]):
            return self._to_wide(aten.masked_fill.Scalar, (self._wide(args[0]), row_slices.SKIPPED, 0))
        if op.namespace == "aten" and (is_pointwise(op) or op in (aten._to_copy.default, aten.clone.default)):
            return self._to_wide(op, tuple(self._broadcast(arg) if isinstance(arg, Ref) else arg for arg in args))
        raise _Unsuited

    def _to_wide(self, op: Any, args: tuple[Any, ...]) -> Part:
        return Part(op, args, self._wide(self.output), dict(self.variant.kwargs))

    @staticmethod
    def _is_last(ref: Ref, dim: int) -> bool:
        return dim in (-1, len(ref.layout.size) - 1)

    def _wide(self, ref: Ref) -> Operand:
        """The value's rows, or one selection of them: a slice runs on them all, and the others get no gradient."""
        layout, classes = ref.layout, self.region.classes
        if layout.size[-1:] != (classes,) or layout.stride[-1] != 1 or layout.dtype != ref.value.whole.layout.dtype:
            raise _Unsuited
        if not (ref.covers and layout.is_contiguous):
            steps = [step if n > 1 else 0 for n, step in zip(layout.size[:-1], layout.stride, strict=False)]
            picked = layout.size[:-1], tuple(step // classes for step in steps), layout.offset // classes
            moving = [(step, n) for step, n in zip(steps, layout.size, strict=False) if n > 1]
            ordered = all(a > (n - 1) * b > 0 for (a, _), (b, n) in pairwise(moving))
            aligned = not any(number % classes for number in (*steps, layout.offset))
            if not (aligned and ordered and any(steps) and self.region.picked in (None, picked)):
                raise _Unsuited
            self.region.picked = picked
        return Operand(ref, "wide")

    def _broadcast(self, ref: Ref) -> Operand:
        layout = ref.layout
        if all(n == 1 for n in layout.size[:-1]) and ref.value not in self.wide:
            return Operand(Ref(ref.value, replace(layout, size=layout.size[-1:], stride=layout.stride[-1:])), "whole")
        if len(layout.size) == len(self.output.layout.size) == 2 and (layout.size[1] == 1 or layout.stride[1] == 0):
            return Operand(ref, "rows")
        if layout.size != self.output.layout.size:
            raise _Unsuited
        return self._wide(ref)

    def _sum(self, ref: Ref, dims: list[int]) -> Part:
        last = len(ref.layout.size) - 1
        summed = sorted(dim % (last + 1) for dim in dims)
        if summed == list(range(last)) and self.node.kind == "backward":
            return Part(
                aten.sum.dim_IntList, (self._wide(ref), [0]), Operand(self.output, "sum"), dict(self.variant.kwargs)
            )
        if summed != [1] or last != 1:
            raise _Unsuited
        return Part(
            self.variant.function,
            (self._wide(ref), *self.variant.args[1:]),
            Operand(self.output, "rows"),
            dict(self.variant.kwargs),
        )

    def _product(self) -> Part:
        op, (*bias, left, right) = self.variant.function, self.variant.args
        if self.output.value in self.wide:
            if self.region.projection or self.node.kind != "forward" or any(len(b.layout.size) != 1 for b in bias):
                raise _Unsuited
            self.region.projection = self.node
            return self._to_wide(op, (*map(_whole, bias), Operand(left, "rows"), _whole(right)))
        scores = left if left.value in self.wide else right
        if bias or not scores.covers:
            raise _Unsuited
        if scores is right:
            return Part(op, (Operand(left, "columns"), self._wide(right)), Operand(self.output, "sum"))
        if left.layout.stride == (self.region.classes, 1):
            return Part(op, (self._wide(left), _whole(right)), Operand(self.output, "rows"))
        turned = self._wide(
            Ref(left.value, replace(left.layout, size=left.layout.size[::-1], stride=left.layout.stride[::-1]))
        )
        return Part(op, (replace(turned, role="wide.T"), Operand(right, "rows")), Operand(self.output, "sum"))


def _whole(arg: Any) -> Any:
    return Operand(arg, "whole") if isinstance(arg, Ref) else arg
