"""The public functions that take a model."""

from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import nn

from .._core.budget import Budget
from .._core.errors import CheckmateError, brief
from .._core.problem import Problem
from .._core.schedule import LIVE, Schedule, check_schedule
from .._planning.captured import Call
from .._planning.planner import Planner
from .._planning.search import Options
from .functions import Function, as_function, bound_to, module_for, name_of
from .live import ASKED, check_options
from .planned import PlannedForward, engines, own_forward_of, planned_forwards
from .steps import work_on_step

Model = Callable[..., Any]
"""A module, or a function that calls modules."""

M = TypeVar("M", bound=Model)


def optimize(
    model: M,
    budget: int | float | str | None = None,
    *,
    schedule: Schedule | None = None,
    exact: bool = False,
    reserve: int | str = 0,
    drop_logits: bool = False,
    arena: bool = False,
    capture: str = "auto",
    **solver_options: Any,
) -> M:
    """Make `model` train within `budget`, or by `schedule`. A module is changed in place and returned.

    For a function, the result is a new function, and one budget covers all the models that it calls.
    Planning happens at the first call with gradients enabled. The options are those of `plan`.
    """
    module = module_for(model)
    if (budget is None) == (schedule is None):
        raise CheckmateError("optimize needs either a budget, such as budget='8GiB' or '40%', or a schedule; not both.")
    options = Options.read(1 if budget is None else budget, solver_options, exact, reserve, drop_logits, arena, capture)
    if schedule is not None:
        options = _options_for(schedule, options)
    if options.capture == LIVE:
        check_options(options, name_of(module), "its schedule was planned live" if schedule else ASKED)
    if isinstance(module, Function):
        module = Function(MethodType(module.function, *bound_to(model)) if bound_to(model) else module.function)
    restore(module)
    PlannedForward(module, Planner(options, schedule), own_forward_of(module)).install()
    return cast(M, as_function(module) if isinstance(module, Function) else module)


def _options_for(schedule: Schedule, asked: Options) -> Options:
    if not isinstance(schedule, Schedule):
        raise CheckmateError(f"Expected a Schedule, found {brief(schedule)}. Read a file with checkmate_py.load(path).")
    check_schedule(schedule)
    if asked.capture not in ("auto", schedule.capture):
        raise CheckmateError(
            f"The schedule was planned with capture={schedule.capture!r}. Leave `capture` out, or pass it to plan."
        )
    if schedule.capture == LIVE:
        check_options(asked, schedule.problem.name, "its schedule was planned live")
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
    planned = schedule.exact, schedule.reserve_bytes, schedule.drop_logits
    return Options(budget, asked.settings, *planned, arena, schedule.capture)


def plan(
    model: Model,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    budget: int | float | str = "auto",
    *,
    exact: bool = False,
    reserve: int | str = 0,
    drop_logits: bool = False,
    arena: bool = False,
    capture: str = "auto",
    **solver_options: Any,
) -> Schedule:
    """Plan the training step `model(*args, **kwargs)` and its backward. The model is left as it was.

    budget: bytes, a size ("8GiB"), a share of eager's peak ("40%", 0.4), "min" or "auto".
    exact: use only variants whose results equal eager's bit for bit.
    reserve: bytes of the budget to leave free, for a loss that is computed outside the model.
    drop_logits: leave "logits" out of an output that has a "loss", so that they need never be whole.
    arena: keep one block of memory between steps, inside the budget, for the values that can be placed in it.
    capture: "trace" the model once, run it "live" at every step, or with "auto" trace it if that can be done.
    solver_options: those of `solve`, such as solver="auto" and time_limit=30.
    """
    options = Options.read(budget, solver_options, exact, reserve, drop_logits, arena, capture)
    return work_on_step(module_for(model), read_call(model, args, kwargs), options, lambda step: step.schedule(options))


def extract(
    model: Model,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    exact: bool = False,
    capture: str = "auto",
) -> Problem:
    """Capture and measure a training step, as a problem that `solve` can work on without torch. Times are seconds."""
    options = Options.read(1, {}, exact, capture=capture)
    return work_on_step(module_for(model), read_call(model, args, kwargs), options, lambda step: step.problem())


def schedules(model: Model) -> list[Schedule]:
    """The schedules that `model` and its optimized submodules have, oldest first."""
    return [schedule for forward in planned_forwards(module_for(model)) for schedule in forward.planner.schedules]


def generated_code(model: Model) -> str:
    """The code that `model` runs for each graph and shape that it has met, for reading."""
    return "\n\n".join(listing for engine in engines(module_for(model)) for listing in engine.listings())


def restore(model: M) -> M:
    """Undo `optimize`, on `model` and its submodules. A function that `optimize` returned then just calls yours."""
    for forward in (forward for forward in planned_forwards(module_for(model)) if not forward.is_frozen):
        if vars(forward.module)["forward"] is not forward:
            raise CheckmateError(
                f"{type(forward.module).__name__}.forward has been wrapped since optimize. Remove that wrapper first."
            )
        forward.remove()
    return model


def check_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise CheckmateError(f"Expected a torch.nn.Module, found {brief(model)}. Wrap a function in a module.")
    return model


def read_call(model: Model, args: Any, kwargs: Mapping[str, Any] | None) -> Call:
    args = (args,) if isinstance(args, torch.Tensor) else args
    kwargs = {} if kwargs is None or (isinstance(kwargs, tuple | list) and not kwargs) else kwargs
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping):
        raise CheckmateError("`args` must be a tuple of the model's arguments, and `kwargs` a dict.")
    return (*bound_to(model), *args), dict(kwargs)
