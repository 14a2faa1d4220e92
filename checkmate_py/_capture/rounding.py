"""Finds the few places where a trace has other ops than eager, and so may differ from it in the last bit."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx


def rounds_otherwise(module: fx.GraphModule, autograd_nodes: Iterable[Any]) -> str:
    """What does, or an empty string. `autograd_nodes` are those of the module's forward."""
    for node in module.graph.nodes:
        if "prims.fma" in str(node.target) or _is_addcdiv(node):
            return "Dynamo splits addcmul_, addcdiv and their like into other ops"
    for node in autograd_nodes:  # eager's own formulas read values, and so tracers get others
        if node.name().startswith("ProdBackward"):
            return "PyTorch gives tracers another formula for the gradient of prod"
        if node.name() == "MaskedFillBackward1" and node.next_functions[1][0] is not None:
            return "PyTorch gives tracers another formula for the gradient of masked_fill's value"
    return ""


def rounds_otherwise_in_python(module: fx.GraphModule) -> str:
    """The same, for a trace of the Python forms of composite ops."""
    names = (getattr(node.target, "__name__", "") for node in module.graph.nodes)
    if any(name.startswith(("interpolate", "upsample")) for name in names):
        return "at changing sizes PyTorch splits interpolate into other ops"
    return ""


def _is_addcdiv(node: Any) -> bool:
    """Dynamo turns it into three calls on one line."""
    line = node.meta.get("stack_trace")
    for function, inner in ((torch.add, 1), (torch.mul, 0), (torch.div, 0)):
        is_call = isinstance(node, fx.Node) and node.target is function and len(node.args) == 2
        if not is_call or node.meta.get("stack_trace") != line:
            return False
        node = node.args[inner]
    return True
