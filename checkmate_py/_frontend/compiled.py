"""`torch.compile` of a planned model asks for fused kernels, whichever of the two came first."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .._planning.options import Options, note_not_fused, why_not_fused
from .._planning.planner import Planner
from .._torch import private_dynamo
from .functions import Function, name_of


def for_compiled(module: nn.Module, options: Options, is_stored: bool) -> Options:
    """If the module was compiled before it came here."""
    forward: Any = module.function if isinstance(module, Function) else module.forward
    uses_inductor = private_dynamo.compiles_with_inductor(getattr(forward, "__wrapped__", None), forward)
    if uses_inductor is None or options.fuses:
        return options
    if reason := _obstacle(options, uses_inductor, is_stored):
        note_not_fused(name_of(module), reason)
        return options
    return replace(options, is_compiled=True)


def obstacle(module: nn.Module, planner: Planner) -> str:
    """Why the `torch.compile` that is running this call cannot have the module's kernels fused, if so."""
    outer, uses_inductor = private_dynamo.running_compile()
    if any(each is not module and not isinstance(each, nn.parallel.DistributedDataParallel) for each in outer):
        return "it is part of a larger model that is compiled (pass fuse=True to optimize)"
    return _obstacle(planner.options, uses_inductor, planner.trusts_traces or planner.loaded is not None)


def _obstacle(options: Options, uses_inductor: bool, is_stored: bool) -> str:
    if not uses_inductor:
        return "its backend is not Inductor"
    return why_not_fused(options) or ("its stored schedule was planned without fuse=True" if is_stored else "")


def compiled_frame() -> bool:
    """`fullgraph=True` insists that Dynamo compiles some function in each call."""
    return torch.compiler.is_compiling()
