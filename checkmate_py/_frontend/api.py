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
from .._core.solution import Solution
from .._planning.account import Account
from .._planning.captured import Call
from .._planning.options import Options
from .._planning.planner import Planner
from .._planning.warm_up import start_warm_up
from .._rewrites import FUSE
from .._solvers import as_schedule
from .compiled import for_compiled
from .functions import Function, as_function, bound_to, module_for, name_of
from .limits import Largest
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
    memory: int | str | None = None,
    optimizer: Any = None,
    largest: Sequence[Any] | Mapping[str, Any] | torch.Tensor | None = None,
    schedule: Schedule | Solution | None = None,
    exact: bool = False,
    reserve: int | str = 0,
    drop_logits: bool = False,
    arena: bool = False,
    capture: str = "auto",
    fuse: bool = False,
    **solver_options: Any,
) -> M:
    """Make `model` train within the device's memory, `memory` or `budget`, or by `schedule`.

    A module is changed in place and returned. For a function, the result is a new function, and one plan covers all
    the models that it calls. `schedule` may be a Solution for a problem from `extract`.
    Planning happens at the first call with gradients enabled. The options are those of `plan`.
    """
    module = module_for(model)
    account = _account({"budget": budget, "schedule": schedule}, memory, optimizer, arena)
    budget = 1 if budget is None else budget
    options = Options.read(budget, solver_options, exact, reserve, drop_logits, arena, capture, fuse)
    if schedule is not None:
        options = _options_for(schedule := as_schedule(schedule), options)
    options = for_compiled(module, options, schedule is not None)
    if options.capture == LIVE:
        check_options(options, name_of(module), "its schedule was planned live" if schedule else ASKED)
    declared = None if largest is None else Largest(_read_largest(largest))
    if isinstance(module, Function):
        module = Function(MethodType(module.function, *bound_to(model)) if bound_to(model) else module.function)
    if schedule is None:
        start_warm_up(module, options.exact or options.capture == LIVE)
    restore(module)
    planner = Planner(options, schedule)
    planner.account = account
    PlannedForward(module, planner, own_forward_of(module), declared).install()
    return cast(M, as_function(module) if isinstance(module, Function) else module)


def _account(
    for_the_pass: Mapping[str, object], memory: object, optimizer: object, arena: object, for_any_pass: bool = False
) -> Account | None:
    """None if the limit is on the pass."""
    given = [name for name, value in {**for_the_pass, "memory": memory}.items() if value is not None]
    if len(given) > 1:
        raise CheckmateError(f"Give a {given[0]} or a {given[1]}, not both.")
    if given and memory is None:
        if optimizer is not None:
            raise CheckmateError(f"A {given[0]} is for the pass alone, and counts no optimizer. Use `memory=` instead.")
        return None
    if arena is True:
        raise CheckmateError("`arena=True` keeps a block the size of the pass, so it needs a `budget`.")
    return Account.read(memory, optimizer, for_any_pass)


def _read_largest(largest: object) -> Call:
    if isinstance(largest, Mapping) and largest:
        return (), dict(largest)
    if isinstance(largest, torch.Tensor) or (isinstance(largest, tuple | list) and largest):
        return (largest,) if isinstance(largest, torch.Tensor) else tuple(largest), {}
    raise CheckmateError(
        f"`largest` must be the largest batch, as a tuple of args or a dict of kwargs, found {brief(largest)}."
    )


def check_runnable(schedule: Schedule) -> None:
    if not schedule.fingerprint:
        raise CheckmateError(
            f"The problem {brief(schedule.problem.name)} does not say which model it was captured from, so its "
            "solutions cannot be run. Solve one from `extract` or `checkmate-py export`."
        )
    check_schedule(schedule)


def _options_for(schedule: Schedule, asked: Options) -> Options:
    check_runnable(schedule)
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
    if asked.fuse and FUSE not in schedule.rewrites:
        raise CheckmateError("The schedule has no fused kernels. Leave `fuse` out, or pass it to plan.")
    budget = Budget("bytes", schedule.budget_bytes)
    arena = asked.arena or schedule.arena
    planned = schedule.exact, schedule.reserve_bytes, schedule.drop_logits
    return Options(budget, asked.settings, *planned, arena, schedule.capture, FUSE in schedule.rewrites)


def plan(
    model: Model,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    budget: int | float | str | None = None,
    *,
    memory: int | str | None = None,
    optimizer: Any = None,
    largest: Sequence[Any] | Mapping[str, Any] | torch.Tensor | None = None,
    exact: bool = False,
    reserve: int | str = 0,
    drop_logits: bool = False,
    arena: bool = False,
    capture: str = "auto",
    fuse: bool = False,
    **solver_options: Any,
) -> Schedule:
    """Plan the training step `model(*args, **kwargs)` and its backward. The model is left as it was.

    budget: bytes, a size ("8GiB"), a share of eager's peak ("40%", 0.4), "min" or, by default, "auto".
    memory: in place of a budget, a limit on everything, with gradient accumulation too.
    optimizer: for `memory`, an optimizer or its name. By default the one that has the model's weights, or "adamw".
    largest: the largest batch, as a tuple of args or a dict of kwargs. The plan is made for it.
    exact: use only variants whose results equal eager's bit for bit.
    reserve: bytes of the budget to leave free, for a loss that is computed outside the model.
    drop_logits: leave "logits" out of an output that has a "loss", so that they need never be whole.
    arena: keep one block of memory between steps, inside the budget, for the values that can be placed in it.
    capture: "trace" the model once, run it "live" at every step, or with "auto" trace it if that can be done.
    fuse: compile stretches of pointwise ops, reductions and norms with Inductor, where that measures faster.
    solver_options: those of `solve`, such as solver="auto" and time_limit=30.
    """
    budget = "auto" if budget is None and memory is None and optimizer is None else budget
    module, account = module_for(model), _account({"budget": budget}, memory, optimizer, arena, for_any_pass=True)
    options = Options.read(1 if account else budget, solver_options, exact, reserve, drop_logits, arena, capture, fuse)
    options = for_compiled(module, options, is_stored=False)
    call = read_call(model, args, kwargs)
    if largest is not None:
        call = Largest(read_call(model, *_read_largest(largest))).like(call)
    if account is None:
        return work_on_step(module, call, options, lambda step: step.schedule(options))
    account.begin(module, call)
    return work_on_step(module, call, options, lambda step: step.schedule_within(account, options))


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
    call = read_call(model, args, kwargs)
    return work_on_step(module_for(model), call, options, lambda step: step.with_origin(step.problem(), options))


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
