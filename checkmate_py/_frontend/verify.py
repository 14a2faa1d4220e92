"""Holds a planned model against eager on the user's own inputs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from .._core.budget import format_bytes
from .._core.errors import CheckmateError
from .._live.stand_ins import Listener, standing_in
from .._measure.agreement import Reference, describe_drift
from .._measure.lazy import lazy_layers_built
from .._measure.trainee import Outcome, Trainee
from .._rewrites import RELEASE
from .._torch.device import is_out_of_memory
from .api import Model, read_call
from .functions import Function, module_for, name_of
from .live import parts_of
from .planned import PlannedForward, engines, planned_forwards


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
    with contextlib.ExitStack() as stack:
        for account in filter(None, (forward.planner.account for forward in forwards)):
            stack.enter_context(account.as_it_is_now(trainee.device))
        stack.enter_context(lazy_layers_built(trainee))
        ours = trainee.outcome()
        for engine in engines(module):
            engine.release()  # so that what it keeps between steps is counted
        peak_bytes = trainee.peak_bytes()
        budget_bytes = _budget_bytes(forwards[0], trainee) if is_whole else None
        try:
            return Verdict(peak_bytes, budget_bytes, *_beside_eager(trainee, ours))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return Verdict(peak_bytes, budget_bytes)


def _budget_bytes(forward: PlannedForward, trainee: Trainee) -> int | None:
    """The trainee's step holds its gradients, also where a real one releases them."""
    schedule = forward.engine.schedule if forward.engine else None
    account = forward.planner.account
    if schedule is None:
        return None
    releases = RELEASE in schedule.rewrites
    if account and account.latest:
        releases = account.latest.releases_gradients
        return account.allowance().pass_bytes(releases) + releases * trainee.gradient_bytes
    return schedule.budget_bytes + releases * trainee.gradient_bytes


def _beside_eager(trainee: Trainee, ours: Outcome) -> tuple[int, float, str]:
    """Eager's peak, the drift, and where it is.

    A plan takes the place of the model's own checkpoints. Eager keeps them, as it may not fit otherwise, unless they
    are reentrant or change the results: what they run again updates its buffers twice.
    """
    heard = Listener(lambda _: None)
    plain = partial(_without_checkpoints, trainee.model, heard)
    try:
        with as_eager(trainee.model):
            peak_bytes = trainee.peak_bytes()
    except RuntimeError as error:
        if "use_reentrant" not in str(error):  # those refuse to give gradients without writing `.grad`
            raise
        with plain():
            peak_bytes = trainee.peak_bytes()
        return peak_bytes, *Reference(trainee, plain).drift(ours, trainee)
    drift, worst = Reference(trainee, partial(as_eager, trainee.model)).drift(ours, trainee)
    if drift > 1:
        reference = Reference(trainee, plain)
        if heard.met_checkpoint:
            drift, worst = reference.drift(ours, trainee)
    return peak_bytes, drift, worst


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


@contextlib.contextmanager
def _without_checkpoints(model: nn.Module, heard: Listener) -> Iterator[None]:
    """As eager, but a checkpoint inside a planned module just calls its function."""

    def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with standing_in(heard):
            return function(*args, **kwargs)

    before = [(forward, forward.own_forward) for forward in planned_forwards(model)]
    try:
        for forward, _ in before:
            forward.own_forward = partial(run, forward.__wrapped__)
        with as_eager(model):
            yield
    finally:
        for forward, own in before:
            forward.own_forward = own
