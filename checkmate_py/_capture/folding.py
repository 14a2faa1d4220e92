"""Folds what follows a convolution or a linear layer, and scales or shifts whole channels, into its weights.

It works on Dynamo's graph, above autograd, which then derives the gradients of every weight that was folded.
"""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .._torch import private

log = logging.getLogger("checkmate_py")

Affine = tuple[Any, ...]
"""A norm or an arithmetic op that can be folded into the layer before it: its kind, and its operands."""

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
_ARITHMETIC = {
    "add": "add", "iadd": "add", "sub": "sub", "isub": "sub", "subtract": "sub", "mul": "mul", "imul": "mul",
    "multiply": "mul", "truediv": "div", "itruediv": "div", "div": "div", "divide": "div", "true_divide": "div",
}  # fmt: skip
_PURE = {
    "add", "sub", "mul", "truediv", "div", "neg", "pow", "exp", "sqrt", "rsqrt", "reciprocal", "reshape", "view",
    "unsqueeze", "squeeze", "expand", "flatten", "getitem", "t", "transpose", "permute", "contiguous", "clone", "to",
    "float", "detach", "tensor", "full", "ones", "zeros", "arange", "_weight_norm",
}  # fmt: skip
_NORM_ARGUMENTS = {"running_mean": None, "running_var": None, "weight": None, "bias": None, "training": False}


def fold(module: fx.GraphModule, written: Collection[int], inputs: Sequence[Any] | None) -> fx.GraphModule | None:
    """None if nothing folds. `written` are the numbers of the inputs that the graph changes.

    Without `inputs`, norms alone are folded, on the fly. With them, arithmetic is too, and once and for all.
    """
    if not any(node.target in (*_CONVOLUTIONS, *_TRANSPOSED, F.linear) for node in module.graph.nodes):
        return None
    try:
        return _fold(module, written, inputs)
    except Exception as error:
        log.warning("The norms are not folded, since that fails: %s.", str(error).partition("\n")[0].rstrip("."))
        return None


def _fold(module: fx.GraphModule, written: Collection[int], inputs: Sequence[Any] | None) -> fx.GraphModule | None:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    folder = _Folder(fx.GraphModule(module, graph), written, inputs)
    folded = [
        folder.fold(node) for node in list(graph.nodes) if node.target in (*_CONVOLUTIONS, *_TRANSPOSED, F.linear)
    ]
    return folder.module if any(folded) else None


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def _example(item: Any) -> Any:
    return item.meta.get("example_value") if isinstance(item, fx.Node) else item


def _argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _changed_by(node: fx.Node) -> Any:
    name = _name(node)
    in_place = name.endswith("_") or name == "setitem" or (name in _ARITHMETIC and name.startswith("i"))
    changed = node.args[0] if node.args and (in_place or node.kwargs.get("inplace")) else node.kwargs.get("out")
    return changed if isinstance(_example(changed), Tensor) else None  # `n += 1` makes a new size


class _Folder:
    def __init__(self, module: fx.GraphModule, written: Collection[int], inputs: Sequence[Any] | None) -> None:
        self.module, self.graph = module, module.graph
        placeholders = self.graph.find_nodes(op="placeholder")
        self.values = None if inputs is None else dict(zip(placeholders, inputs, strict=True))
        changed = [_example(_changed_by(node)) for node in self.graph.nodes]
        changed += [_example(node) for at, node in enumerate(placeholders) if at in written]
        unsteady = {private.storage_key(tensor) for tensor in changed if isinstance(tensor, Tensor)}
        self.steady: set[fx.Node] = set()
        self.constants: set[fx.Node] = set()
        for node in self.graph.nodes:
            derived = _name(node) in _PURE and self.constants.issuperset(node.all_input_nodes)
            if isinstance(_example(node), Tensor) and private.storage_key(_example(node)) not in unsteady:
                self.steady.add(node)
            if node in self.steady and (derived or private.is_models_own(node)):
                self.constants.add(node)
            if _name(node).removesuffix("_") in _ARITHMETIC and isinstance(old := _changed_by(node), fx.Node):
                old.replace_all_uses_with(node, lambda user, node=node: user > node)  # type: ignore[misc]

    def fold(self, layer: fx.Node) -> bool:
        weight, bias = _argument(layer, 1, "weight"), _argument(layer, 2, "bias")
        dims = _example(layer).ndim
        channel = dims - 1 if layer.target is F.linear else dims - _example(weight).ndim + 1
        if not _example(weight).is_floating_point() or _example(weight).ndim < 2 or not layer.args:
            return False
        chain, affines = [layer], list[Affine]()
        while len(chain[-1].users) == 1 and (affine := self._affine_after(chain[-1], channel)):
            chain, affines = [*chain, *chain[-1].users], [*affines, affine]
        if self.values is None:  # a norm, or one that is written out as torchvision's FrozenBatchNorm2d is
            kinds = [affine[0] for affine in affines]
            affines = affines[: 1 if kinds[:1] == ["norm"] else 2 if kinds[:2] == ["mul", "add"] else 0]
        last = chain[len(affines)]
        groups = _argument(layer, 6, "groups", 1) if layer.target in _TRANSPOSED else None
        with self.graph.inserting_before(last):
            weights = affines and self._weights(weight, bias, groups, affines)
            if not weights:
                return False
            kwargs = {key: item for key, item in layer.kwargs.items() if key not in ("weight", "bias")}
            new = self.graph.create_node(layer.op, layer.target, (layer.args[0], *weights, *layer.args[3:]), kwargs)
        for node in (new, *weights, *weights[0].all_input_nodes):
            node.meta = dict(layer.meta)
        last.replace_all_uses_with(new)
        for node in reversed(chain[: len(affines) + 1]):
            self.graph.erase_node(node)
        return True

    def _affine_after(self, source: fx.Node, channel: int) -> Affine | None:
        (user,) = source.users
        between = source.next
        while between is not user and (between in self.constants or between.op == "placeholder"):
            between = between.next
        before, after = _example(source), _example(user)
        if (
            between is not user
            or not isinstance(after, Tensor)
            or (after.dtype, after.ndim) != (before.dtype, before.ndim)
        ):
            return None
        if user.target is F.batch_norm and user.args[:1] == (source,) and channel == 1:
            *tensors, training = (_argument(user, at + 1, *pair) for at, pair in enumerate(_NORM_ARGUMENTS.items()))
            # The norm's backward reads its statistics as they are by then.
            holds = not training and self.steady.issuperset(tensors[:2])
            return ("norm", *tensors, _argument(user, 7, "eps", 1e-5)) if holds else None
        kind = _ARITHMETIC.get(_name(user).removesuffix("_"))
        if kind is None or user.kwargs or len(user.args) != 2:
            return None
        first = user.args[0] is source
        operand = user.args[first]
        if isinstance(operand, fx.Node):
            if operand not in self.constants:
                return None
            sizes = enumerate(_example(operand).shape, before.ndim - _example(operand).ndim)
            if not all(
                isinstance(n, int) and (n == 1 or (dim == channel and n == before.shape[dim])) for dim, n in sizes
            ):
                return None
        if not first and (kind == "div" or _changed_by(user) is not None):
            return None
        return "rsub" if kind == "sub" and not first else kind, operand

    def _weights(self, *arguments: Any) -> list[fx.Node]:
        """None at all if they can be made now and overflow."""
        read: list[fx.Node] = []
        fx.node.map_arg(arguments, read.append)
        if self.values is None or not self.constants.issuperset(read):
            pair = self.graph.call_function(folded_weights, arguments)
            return [self.graph.call_method("__getitem__", (pair, at)) for at in range(2)]
        with torch.no_grad():
            tensors = folded_weights(*fx.node.map_arg(arguments, self._value))
        if not all(tensor.isfinite().all() for tensor in tensors):
            return []
        names = [f"folded_{len(self.graph.nodes)}_{id(tensor)}" for tensor in tensors]
        for name, tensor in zip(names, tensors, strict=True):
            self.module.register_buffer(name, tensor)
        return [self.graph.get_attr(name) for name in names]

    def _value(self, node: fx.Node) -> Any:
        assert self.values is not None
        if node not in self.values:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._value)
            self.values[node] = getattr(fx.Interpreter(self.module), node.op)(node.target, args, kwargs)
        return self.values[node]


def folded_weights(
    weight: Tensor, bias: Tensor | None, groups: int | None, affines: list[Affine]
) -> tuple[Tensor, Tensor]:
    """`groups` is given for a transposed convolution, whose output channels lie along the weight's second dimension."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    channels = len(weight) if groups is None else weight.shape[1] * groups
    scale: Any = weight.new_ones(channels, dtype=wide)
    shift: Any = torch.zeros_like(scale) if bias is None else bias.to(wide)
    for kind, *given in affines:
        operands = [item.flatten().to(scale) if isinstance(item, Tensor) else item for item in given]
        if kind == "norm":
            mean, variance, gain, offset, eps = operands
            factor = (variance + eps).rsqrt() if gain is None else (variance + eps).rsqrt() * gain
            scale, shift = (
                scale * factor,
                (shift - mean) * factor if offset is None else (shift - mean) * factor + offset,
            )
        elif kind in ("mul", "div"):
            scale, shift = (getattr(tensor, kind)(operands[0]) for tensor in (scale, shift))
        else:
            scale, shift = (
                (-scale, operands[0] - shift) if kind == "rsub" else (scale, getattr(shift, kind)(operands[0]))
            )
    ones = [1] * (weight.ndim - 2)
    if groups is None:
        folded = weight * scale.view(-1, 1, *ones)
    else:
        folded = (weight.unflatten(0, (groups, -1)) * scale.view(groups, 1, -1, *ones)).flatten(0, 1)
    return folded.to(weight.dtype), shift.to(weight.dtype)
