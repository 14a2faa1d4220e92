"""What the ops of one trace need beside their tensors, at each shape: measured there, or bounded from a larger one.

A workspace need not grow with the tensors. A library that picks its algorithm by their sizes can want more for smaller
ones. So only the ops that are listed here are ever bounded, and any other is measured at each new shape.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._graph import GraphVariant, runtime
from .._graph.sizes import Binding
from .._rewrites import views
from .._rewrites.slicing import row_slices
from .._torch import private
from .._torch.ops import is_pointwise, product_kind
from .._variants import bit_kernels, bits, draws, norm_kernels, norms
from .profile import signature

# PyTorch's own kernels for these allocate their results, and at most some copies of their tensors or of their rows.
_STEADY = {
    "arange", "bernoulli", "cat", "clone", "constant_pad_nd", "copy", "embedding", "fill", "flip", "full", "gather",
    "index_select", "log_softmax", "log_softmax_backward_data", "native_dropout", "native_dropout_backward",
    "native_layer_norm", "nll_loss_backward", "nll_loss_forward", "normal", "ones", "rand", "randn", "repeat", "roll",
    "safe_softmax", "scalar_tensor", "select_backward", "slice_backward", "softmax", "softmax_backward_data", "stack",
    "to_copy", "tril", "triu", "uniform", "zero", "zeros",
}  # fmt: skip
# On a GPU these share their work out by their sizes, and keep partial results for each share.
_STEADY_ON_CPU = {
    "all", "amax", "any", "argmax", "cumsum", "embedding_dense_backward", "index", "max", "mean", "native_batch_norm",
    "native_batch_norm_backward", "native_layer_norm_backward", "scaled_dot_product_flash_attention_for_cpu",
    "scaled_dot_product_flash_attention_for_cpu_backward", "sum",
}  # fmt: skip
_OWN = {module.__name__ for module in (bits, runtime, views)}
_OWN_ON_CPU = {module.__name__ for module in (bit_kernels, draws, norm_kernels, norms, row_slices)}

_FARTHEST = 2  # a bound from sizes that are larger by more than this is used only if it is small
_SMALL_SHARE, _SMALL_BYTES = 1 / 16, 2048  # of the op's tensors, and for a few scalars
_MOST_KINDS, _MOST_SHAPES = 4096, 32


class Cost(NamedTuple):
    """`output_bytes` is empty if the outputs have the sizes that the trace gives them."""

    workspace_bytes: int
    output_bytes: tuple[int, ...]
    conforms: bool


class Kind(NamedTuple):
    """The variants that are the same call at every shape. `places` are those of the sizes in it."""

    form: str
    places: tuple[int, ...]
    is_steady: bool

    @staticmethod
    def of(variant: GraphVariant, device: torch.device) -> "Kind":
        parts = re.split(r"\bsize_(\d+)", signature(variant))
        form = f"{'?'.join(parts[::2])}{variant.generator_state is not None}"
        return Kind(form, tuple(map(int, parts[1::2])), _is_steady(variant, device))


class _Measured(NamedTuple):
    numbers: list[Any]
    cost: Cost


class Workspaces:
    def __init__(self) -> None:
        self._measured: dict[str, list[_Measured]] = {}

    def find(self, kind: Kind, binding: Binding, tensor_bytes: int) -> Cost | None:
        """None if it must be measured. `tensor_bytes` are those that the op reads and makes at this shape."""
        numbers, bounds = _numbers(kind, binding), []
        for other in self._measured.get(kind.form, ()):
            if other.numbers == numbers:
                return other.cost
            if kind.is_steady and not other.cost.output_bytes and _covers(other.numbers, numbers):
                is_small = other.cost.workspace_bytes <= _SMALL_SHARE * tensor_bytes + _SMALL_BYTES
                if is_small or _covers([_FARTHEST * number for number in numbers], other.numbers):
                    bounds.append(other.cost)
        return min(bounds, default=None)

    def note(self, kind: Kind, binding: Binding, cost: Cost) -> None:
        known = self._measured.pop(kind.form, [])[1 - _MOST_SHAPES :]
        self._measured[kind.form] = [*known, _Measured(_numbers(kind, binding), cost)]
        if len(self._measured) > _MOST_KINDS:
            del self._measured[next(iter(self._measured))]


def _numbers(kind: Kind, binding: Binding) -> list[Any]:
    return [binding.numbers[place] for place in kind.places]


def _covers(larger: Sequence[Any], smaller: Sequence[Any]) -> bool:
    """A float is a factor, and no size."""
    return all(a >= b or type(a) is float for a, b in zip(larger, smaller, strict=True))


def _is_steady(variant: GraphVariant, device: torch.device) -> bool:
    """Whether its workspace is never more than it is for larger tensors."""
    functions = [variant.function]
    if variant.function is row_slices.run:
        functions = [instruction.function for instruction in variant.args[0].instructions]
    dtypes = {ref.layout.dtype for ref in variant.refs if ref.layout.dtype.is_floating_point}
    return all(_runs_steadily(function, device.type == "cpu", dtypes) for function in functions)


def _runs_steadily(function: Any, on_cpu: bool, dtypes: set[torch.dtype]) -> bool:
    if function is row_slices.add_product:
        function = torch.ops.aten.mm.default
    if function in (None, row_slices.losses, row_slices.spread, row_slices.cleared, row_slices.write, row_slices.add):
        return True
    if not isinstance(function, private.OpOverload):
        return function.__module__ in _OWN or (on_cpu and function.__module__ in _OWN_ON_CPU)
    name = private.op_name(function).strip("_")
    if function.namespace != "aten":
        return False
    if product_kind(function) == "matmul":  # cuBLAS has one workspace for all, and oneDNN picks blocks by size
        return name in ("mm", "addmm", "bmm", "baddbmm") and (not on_cpu or _multiplies_with_blas(dtypes))
    return is_pointwise(function) or name in _STEADY or (on_cpu and name in _STEADY_ON_CPU)


def _multiplies_with_blas(dtypes: set[torch.dtype]) -> bool:
    is_full = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    return torch.backends.mkl.is_available() and is_full and dtypes <= {torch.float32, torch.float64}
