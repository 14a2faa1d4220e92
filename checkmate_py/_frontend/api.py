"""The public functions that take a model."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from .._capture import Capture, check_traceable
from .._core.budget import Budget
from .._core.errors import CheckmateError, brief
from .._core.problem import Problem
from .._core.schedule import Schedule, check_schedule
from .._planning.captured import Call, CapturedCall
from .._planning.planner import Planner, make_schedule
from .._planning.search import Options
from .planned import PlannedForward, engines, planned_forwards
from .traced import traced_forward

M = TypeVar("M", bound=nn.Module)


def optimize(
    model: M,
    budget: int | float | str | None = None,
    *,
    schedule: Schedule | None = None,
    exact: bool = False,
    reserve: int | str = 0,
    drop_logits: bool = False,
    arena: bool = False,
    **solver_options: Any,
) -> M:
    """Make `model` train within `budget`, or by `schedule`. The module is changed in place and returned.

    Planning happens at the first call with gradients enabled. The options are those of `plan`.
    """
    _checked(model)
    if (budget is None) == (schedule is None):
        raise CheckmateError("optimize needs either a budget, such as budget='8GiB' or '40%', or a schedule; not both.")
    options = Options.read(1 if budget is None else budget, solver_options, exact, reserve, drop_logits, arena)
    if schedule is not None:
        options = _options_for(schedule, options)
    restore(model)
    model.forward = PlannedForward(model, Planner(options, schedule), vars(model).get("forward"))
    return model


def _options_for(schedule: Schedule, asked: Options) -> Options:
    if not isinstance(schedule, Schedule):
        raise CheckmateError(f"Expected a Schedule, found {brief(schedule)}. Read a file with checkmate_py.load(path).")
    check_schedule(schedule)
    if (
        asked.exact > schedule.exact
        or asked.drop_logits > schedule.drop_logits
        or asked.reserve_bytes not in (0, schedule.reserve_bytes)
    ):
        raise CheckmateError(
            "The schedule was planned with another `exact`, `reserve` or `drop_logits`. Pass those to plan."
        )
    budget = Budget("bytes", schedule.budget_bytes)
    arena = asked.arena or schedule.arena
    return Options(budget, asked.settings, schedule.exact, schedule.reserve_bytes, schedule.drop_logits, arena)


def plan(
    model: nn.Module,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    budget: int | float | str = "auto",
    *,
    exact: bool = False,
    reserve: int | str = 0,
    drop_logits: bool = False,
    arena: bool = False,
    **solver_options: Any,
) -> Schedule:
    """Plan the training step `model(*args, **kwargs)` and its backward. The model is left as it was.

    budget: bytes, a size ("8GiB"), a share of eager's peak ("40%", 0.4), "min" or "auto".
    exact: use only variants whose results equal eager's bit for bit.
    reserve: bytes of the budget to leave free, for a loss that is computed outside the model.
    drop_logits: leave "logits" out of an output that has a "loss", so that they need never be whole.
    arena: keep one block of memory between steps, inside the budget, for the values that can be placed in it.
    solver_options: those of `solve`, such as solver="auto" and time_limit=30.
    """
    options = Options.read(budget, solver_options, exact, reserve, drop_logits, arena)
    return make_schedule(capture_call(model, args, kwargs, options), options)


def extract(
    model: nn.Module,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    exact: bool = False,
) -> Problem:
    """Trace and profile a training step, as a problem that `solve` can work on without torch. Times are seconds."""
    return capture_call(model, args, kwargs, Options.read(1, {}, exact)).problem({})


def schedules(model: nn.Module) -> list[Schedule]:
    """The schedules that `model` and its optimized submodules have, oldest first."""
    return [schedule for forward in planned_forwards(_checked(model)) for schedule in forward.planner.schedules]


def generated_code(model: nn.Module) -> str:
    """The code that `model` runs for each graph and shape that it has met, for reading."""
    return "\n\n".join(listing for engine in engines(_checked(model)) for listing in engine.listings())


def restore(model: M) -> M:
    """Undo `optimize`, on `model` and its submodules."""
    for forward in (forward for forward in planned_forwards(_checked(model)) if not forward.is_frozen):
        if vars(forward.module)["forward"] is not forward:
            raise CheckmateError(
                f"{type(forward.module).__name__}.forward has been wrapped since optimize. Remove that wrapper first."
            )
        if forward.own_forward is None:
            del forward.module.forward
        else:
            forward.module.forward = forward.own_forward
    return model


def _checked(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise CheckmateError(f"Expected a torch.nn.Module, found {brief(model)}. Wrap a function in a module.")
    return model


def read_call(model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> Call:
    _checked(model)
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
        raise CheckmateError("`args` must be a tuple of the model's arguments, and `kwargs` a dict.")
    return tuple(args), dict(kwargs or {})


def capture_call(model: nn.Module, args: Any, kwargs: Any, options: Options) -> CapturedCall:
    call, name = read_call(model, args, kwargs), type(model).__name__
    check_traceable(model)
    forward = model.forward.__wrapped__ if isinstance(model.forward, PlannedForward) else model.forward
    with torch.enable_grad():
        capture = Capture(traced_forward(forward, options.drop_logits), name)
        return capture.peek(
            lambda trace, given: CapturedCall.of(name, trace, given, call, options.exact, options.arena), *call
        )
