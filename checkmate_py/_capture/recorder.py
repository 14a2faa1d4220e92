"""A dispatch mode that writes down the ATen ops that fake tensors go through.

It sits below autograd and autocast, and decomposes nothing, so the ops are the ones that eager runs.
"""

from dataclasses import replace
from typing import Any

import sympy
import torch

from .._core.errors import CheckmateError
from .._graph import Layout, Ref, Value, map_leaves
from .._torch import private
from .._torch.ops import BATCH_NORMS
from .strides import Strides
from .trace import Origin, Question, Record, Trace

aten = torch.ops.aten

_BATCH_NORM_BACKWARDS = {aten.cudnn_batch_norm_backward.default, aten.miopen_batch_norm_backward.default}
_CHOICES = ("Clamp", "Fmax", "Fmin", "Maximum", "Minimum")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Untraceable(CheckmateError):
    """Says what the model does; the caller adds where, and the advice."""


def plain(number: Any) -> Any:
    """A number as it is, or as a sympy expression if it depends on the inputs' sizes."""
    if not isinstance(number, _SYMBOLIC):
        return number
    if not number.node.has_hint():
        raise Untraceable("a size or a number depends on the values in a tensor, so its memory cannot be planned")
    expression = number.node.expr
    return number.node.hint if isinstance(expression, sympy.Number) else expression


def layout_of(tensor: torch.Tensor) -> Layout:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Untraceable("it uses a sparse, nested or quantized tensor")
    size, stride = (tuple(map(plain, numbers)) for numbers in (tensor.shape, tensor.stride()))
    offset = plain(tensor.storage_offset())
    return Layout(size, stride, tensor.dtype, tensor.device, offset, tensor.is_conj(), tensor.is_neg())


class Recorder(private.TorchDispatchMode):
    def __init__(self, trace: Trace, argument_count: int, real_strides: bool) -> None:
        super().__init__()
        self.trace, self.argument_count = trace, argument_count
        self.records = trace.forward
        self.origin = Origin()
        self.origin_of_autograd_node: dict[int | None, Origin] = {}
        self.autograd_nodes: dict[int | None, Any] = {}  # by number, once forward has run
        self.last_autograd_node: int | None = None
        self._values: dict[int, Value] = {}
        self._storages: list[torch.UntypedStorage] = []  # a freed storage's key could come up again
        self._strides = Strides() if real_strides else None

    def add(self, tensor: torch.Tensor, source: int | None = None) -> Value:
        value = self._values[private.storage_key(tensor)] = Value(layout_of(tensor), source=source)
        self._storages.append(tensor.untyped_storage())
        return value

    def ref(self, tensor: torch.Tensor) -> Ref:
        layout = layout_of(tensor)
        if private.storage_key(tensor) not in self._values:
            if isinstance(tensor, private.FakeTensor):
                raise Untraceable("it uses a tensor whose origin the trace cannot see")
            self.add(tensor, self.argument_count + len(self.trace.constants))
            self.trace.constants.append(tensor)
        return Ref(self._values[private.storage_key(tensor)], layout)

    def note_question(self, function: str, guess: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        args, kwargs = map_leaves((args, kwargs), self._leaf)
        self.trace.questions.append(Question(function, guess, args, kwargs, len(self.trace.forward)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.last_autograd_node = private.running_sequence_number()
        if "c10d" in op.namespace:
            raise Untraceable(f"{op} talks to other ranks, and cannot be measured or repeated on one alone")
        if op.namespace == "prim" or not (private.schema(op).is_mutable or _returns_tensors_or_nothing(op)):
            return self._ask(op, args, kwargs)
        lifted = op is aten.lift_fresh.default and not isinstance(args[0], private.FakeTensor)
        op = aten.lift_fresh_copy.default if lifted else op
        if op is aten.slice_backward.default and _is_whole_slice(*args):
            op, args = aten.alias.default, args[:1]
        if op is aten._conj.default and isinstance(args[0], complex):  # autograd has saved the number as a tensor
            options = {"dtype": torch.complex128, "device": torch.device("cpu")}
            args = (self.__torch_dispatch__(aten.scalar_tensor.default, (), args, options),)
        if op is aten.masked_fill.Scalar and self._strides and self._fills_in_place(args[0]):
            op, self.trace.is_reordered = aten.masked_fill_.Scalar, True
        self._check_offsets(op, args, kwargs)
        if _is_view(op):
            with private.enable_python_dispatcher():
                return self._view(op, args, kwargs)
        if any(isinstance(leaf, torch.Generator) for leaf in (*args, *kwargs.values())):
            raise Untraceable(f"{op} draws from a generator of its own, which cannot be replayed")

        arg_refs, kwarg_refs = map_leaves((args, kwargs), self._leaf)
        changed = [(tensor, self.ref(tensor)) for tensor in _changed_tensors(op, args, kwargs)]
        with private.enable_python_dispatcher():
            result = op(*args, **kwargs)
            map_leaves(result, lambda leaf: layout_of(leaf) if isinstance(leaf, torch.Tensor) else None)
        if self._strides and not private.schema(op).is_mutable:
            result = self._strides.corrected(op, args, kwargs, result)
            self.trace.is_reordered |= self._strides.has_reordered
        with private.enable_python_dispatcher():
            result, returns = self._new_values(result, [tensor for tensor, _ in changed])
        successors: dict[Value, Value] = {}
        for tensor, ref in changed:
            if layout_of(tensor).size != ref.layout.size:
                raise Untraceable(f"{op} resizes a tensor in place")
            if ref.value not in successors:
                successor = ref.value if ref.value.source is not None else replace(ref.value)
                self._values[private.storage_key(tensor)] = successors[ref.value] = successor
        writes = tuple((ref, successors[ref.value]) for _, ref in changed)
        origin = self.origin_of_autograd_node.get(self.last_autograd_node, self.origin)
        self.records.append(Record(op, _without_unread(op, arg_refs), kwarg_refs, returns, writes, origin))
        return result

    def _fills_in_place(self, tensor: torch.Tensor) -> bool:
        """Some formulas do in eager, and make a contiguous copy only for tracers. Later sums would round otherwise."""
        node = self.autograd_nodes.get(self.last_autograd_node)
        if node is None or not node.name().startswith(_CHOICES) or tensor.is_contiguous():
            return False
        return self.records[-1].op is aten.where.self and self.records[-1].returns == (self.ref(tensor).value,)

    def _check_offsets(self, op: Any, args: Any, kwargs: Any) -> None:
        """The trace counts from a tensor's first element, wherever in its storage that lies."""
        name = private.op_name(op)
        if name in ("as_strided_copy", "as_strided_scatter", "set_"):
            raise Untraceable(f"{op} works on a tensor's whole storage, which a schedule lays out in its own way")
        if name in ("as_strided", "as_strided_") and self.ref(args[0]).value.source is not None:
            tensor, size, stride, offset = (*args, kwargs.get("storage_offset"))[:4]
            last = tensor.storage_offset() + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
            if offset is not None or last * tensor.element_size() >= tensor.untyped_storage().nbytes():
                raise Untraceable(f"{op} is given an offset into the storage of an input, or reads past that input")

    def _leaf(self, leaf: Any) -> Any:
        return self.ref(leaf) if isinstance(leaf, torch.Tensor) else plain(leaf)

    def _ask(self, op: Any, args: Any, kwargs: Any) -> Any:
        """An op that answers a question, such as a size. It must be answerable without data."""
        with private.enable_python_dispatcher():
            answer = op(*args, **kwargs)
        map_leaves(answer, plain)
        return answer

    def _view(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Views leave no record: a Ref says all about them."""
        base = self.ref(args[0])
        before = plain(args[0].untyped_storage().nbytes())
        result = op(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags and plain(args[0].untyped_storage().nbytes()) != before:
            raise Untraceable(f"{op} resizes a tensor in place")
        for tensor in private.tree_leaves(result):  # a view of a constant comes back on a fake storage
            self._values.setdefault(private.storage_key(tensor), base.value)
            self._storages.append(tensor.untyped_storage())
        return result

    def _new_values(self, result: Any, changed: list[torch.Tensor]) -> tuple[Any, tuple[Value | None, ...]]:
        returns: list[Value | None] = []

        def enter(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or any(leaf is tensor for tensor in changed):
                returns.append(None)
                return leaf
            layout = layout_of(leaf)
            if private.storage_key(leaf) in self._values or layout.offset != 0 or layout.conj or layout.neg:
                # A value is a plain tensor in a storage of its own. `conform` makes the real result one.
                leaf = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=leaf.device)
            returns.append(self.add(leaf))
            return leaf

        return map_leaves(result, enter), tuple(returns)


def recorder_in_use() -> Recorder | None:
    return next((mode for mode in private.dispatch_modes() if isinstance(mode, Recorder)), None)


def _returns_tensors_or_nothing(op: Any) -> bool:
    returns = private.schema(op).returns
    return not returns or any("Tensor" in str(entry.type) for entry in returns)


def _is_whole_slice(grad: torch.Tensor, sizes: Any, dim: int, *_: Any) -> bool:
    """Eager leaves out a slice such as [0:], and indexing with symbolic sizes does not. The graphs must agree."""
    return bool(plain(grad.shape[dim]) == plain(sizes[dim]))


def _is_view(op: Any) -> bool:
    unmarked = private.op_name(op) in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
    return op.is_view or unmarked or torch.Tag.inplace_view in op.tags


def _changed_tensors(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if op in BATCH_NORMS:
        return [tensor for tensor in args[3:5] if args[5] and tensor is not None]
    written = [
        args[at] if at < len(args) else kwargs.get(argument.name)
        for at, argument in enumerate(private.schema(op).arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return [leaf for leaf in private.tree_leaves(written) if isinstance(leaf, torch.Tensor)]


def _without_unread(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """In training, batch norm's backward is given the running statistics and does not read them."""
    if op in _BATCH_NORM_BACKWARDS or (op is aten.native_batch_norm_backward.default and args[7]):
        return (*args[:3], None, None, *args[5:])
    return args
