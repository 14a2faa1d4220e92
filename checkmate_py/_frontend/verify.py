"""Holds a planned model against eager on the user's own inputs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from .._core.budget import format_bytes
from .._core.errors import CheckmateError
from .._measure.agreement import Reference, describe_drift
from .._measure.trainee import Trainee
from .._torch.device import is_out_of_memory
from .api import Model, read_call
from .functions import Function, module_for, name_of
from .live import parts_of
from .planned import engines, planned_forwards


@dataclass(frozen=True)
class Verdict:
    """What `verify` measured. It is true if it found no fault.

    `drift` is the worst difference from eager over what rounding explains, in the tensor `worst`: 0 is bit for
    bit, and above 1 is a fault. It and `eager_peak_bytes` are None if the eager step did not fit in memory.
    `budget_bytes` is None if only submodules are planned, because their budgets do not bound the whole step.
    """

    peak_bytes: int
    budget_bytes: int | None
    eager_peak_bytes: int | None = None
    drift: float | None = None
    worst: str = ""

    @property
    def ok(self) -> bool:
        return (self.drift or 0) <= 1 and self.peak_bytes <= (self.budget_bytes or self.peak_bytes)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def memory(self) -> str:
        peak = f"peak     {format_bytes(self.peak_bytes)} (measured)"
        if self.budget_bytes is not None:
            side = "within" if self.peak_bytes <= self.budget_bytes else "OVER"
            peak += f", {side} the budget of {format_bytes(self.budget_bytes)}"
        return peak

    def __str__(self) -> str:
        peak = self.memory
        if self.drift is None or self.eager_peak_bytes is None:
            return f"{peak}\nresults  not compared: the eager step does not fit in memory. Verify a smaller batch too."
        share = self.peak_bytes / max(self.eager_peak_bytes, 1)
        eager = f"eager    {format_bytes(self.eager_peak_bytes)} (measured), so memory x{share:.2f}"
        return f"{peak}\n{eager}\nresults  {describe_drift(self.drift, self.worst)}"


def verify(model: Model, args: Sequence[Any] | torch.Tensor = (), kwargs: Mapping[str, Any] | None = None) -> Verdict:
    """Measure an optimized model's peak, and compare its outputs, gradients, buffers and generators with eager's.

    The model, its gradients, the inputs and the generators are left as they were.
    """
    module, call = module_for(model), read_call(model, args, kwargs)
    if isinstance(module, nn.parallel.DistributedDataParallel):
        if "forward" in vars(module):
            raise CheckmateError("verify cannot run DDP's own forward on one rank. Call optimize on its `.module`.")
        module = module.module
    forwards = planned_forwards(module)
    if not forwards:
        raise CheckmateError(f"{name_of(module)} has no plan to verify. Call checkmate_py.optimize on it first.")
    is_whole = forwards[0].module is module
    if isinstance(module, Function):
        module = _WithParts(module, *parts_of(module, call))
    trainee = Trainee(module, *call, any(forward.planner.options.drop_logits for forward in forwards))
    ours = trainee.outcome()
    for engine in engines(module):
        engine.release()  # so that what it keeps between steps is counted
    peak_bytes = trainee.peak_bytes()
    own = forwards[0].engine if is_whole else None
    budget_bytes = own.schedule.budget_bytes if own and own.schedule else None
    try:
        with as_eager(module):
            eager_peak_bytes = trainee.peak_bytes()
        drift, worst = Reference(trainee, partial(as_eager, module)).drift(ours, trainee)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return Verdict(peak_bytes, budget_bytes)
    return Verdict(peak_bytes, budget_bytes, eager_peak_bytes, drift, worst)


class _WithParts(nn.Module):
    """A function as a model that owns what it trains."""

    def __init__(self, function: Function, models: list[nn.Module], weights: list[torch.Tensor]) -> None:
        super().__init__()
        self.function, self.models, self.weights = function, nn.ModuleList(models), nn.ParameterList(weights)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function.forward(*args, **kwargs)


@contextlib.contextmanager
def as_eager(model: nn.Module) -> Iterator[None]:
    forwards = planned_forwards(model)
    for forward in forwards:
        forward.is_bypassed = True
    try:
        yield
    finally:
        for forward in forwards:
            forward.is_bypassed = False
