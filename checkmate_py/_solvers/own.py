"""A user's own solver: a function `(problem, budget_bytes, time_limit)` that returns steps.

It runs on the caller's thread, where a debugger and Ctrl-C reach it. No other solver's plan ever stands in for its own.
"""

import inspect
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._core.budget import Budget
from .._core.errors import BudgetTooSmall, CheckmateError, InvalidSchedule, brief
from .._core.problem import Problem, Step
from .._core.simulator import Replay, describe_step, first_step_over, read_steps, simulate
from .._core.solution import INFEASIBLE, NOT_FOUND, REPAIR, Solution
from .bounds import least_peak
from .families import switch_off
from .numbered import NumberedProblem
from .plans import keep_all
from .refusal import Unsolved, unrestricted
from .settings import Settings
from .solving import Solving, in_bytes, run
from .task import SOLVERS
from .time_limit import spending, without_time_limit

_MOST_CALLS = 12  # in the search for its lowest peak
_TAKEN_NAMES = (REPAIR, "eager", "blocks", "torch.compile")  # beside those of the solvers


class _Answer(NamedTuple):
    steps: tuple[Step, ...]
    replay: Replay | None  # None if it found no schedule
    is_late: bool


def is_own(settings: Settings) -> bool:
    return settings.solver not in SOLVERS


def checked_name(function: Any) -> str:
    """The name under which its results appear."""
    named = function
    while isinstance(named, partial) and not hasattr(named, "__name__"):
        named = named.func
    name = str(getattr(named, "__name__", type(named).__name__))
    try:
        inspect.signature(function, follow_wrapped=False).bind(None, None, None)
    except TypeError as error:
        raise CheckmateError(
            f"The solver {name} must take the arguments (problem, budget_bytes, time_limit): {error}."
        ) from None
    except ValueError:  # compiled code need not have a signature
        pass
    return f"{name} (yours)" if name in SOLVERS or name in _TAKEN_NAMES else name


def solve_own(problem: Problem, asked: Budget, settings: Settings) -> Solution:
    budget_bytes = in_bytes(asked, NumberedProblem(problem))
    if budget_bytes is None:
        answer = leanest_answer(problem, settings)
        budget_bytes = settings.budget_for(answer.replay.peak_bytes if answer.replay else 0)
    else:
        answer = _ask(problem, settings.usable_bytes(budget_bytes), settings)
    if answer.replay is None or answer.replay.peak_bytes > settings.usable_bytes(budget_bytes):
        raise _refusal(problem, budget_bytes, settings, answer)
    solution = run(problem, settings, lambda solving: solving.judge(answer.steps, budget_bytes))
    return replace(solution, ran_out_of_time=answer.is_late)


def leanest_answer(problem: Problem, settings: Settings) -> _Answer:
    """By bisection, from a budget in which nothing need be dropped."""
    numbered = NumberedProblem(problem)
    eager = keep_all(numbered)
    low, high = least_peak(numbered), numbered.peak(eager) if eager else sum(numbered.sizes)
    best = _ask(problem, high, settings, 1 / _MOST_CALLS)
    if best.replay is None:
        raise CheckmateError(
            f"The solver {settings.solver} returned no steps for {high} bytes, in which nothing need be dropped. So "
            "its smallest budget cannot be found."
        )
    lowest = best.replay.peak_bytes
    for _ in range(_MOST_CALLS - 1):
        if low >= (high := min(high, lowest)):
            break
        answer = _ask(problem, middle := (low + high) // 2, settings, 1 / _MOST_CALLS)
        if answer.replay and answer.replay.peak_bytes < lowest:
            best, lowest = answer, answer.replay.peak_bytes
        low = low if lowest <= middle else middle + 1
    return best


def _ask(problem: Problem, budget_bytes: int, settings: Settings, share: float = 1) -> _Answer:
    """It gets this share of the time limit, as far as that is left, and always some time."""
    if settings.function is None:
        raise CheckmateError(
            f"This step needs a new plan from the solver {brief(settings.solver)}, and a saved model holds no "
            "function. Call optimize on the model again, with `solver=`."
        )
    problem = switch_off(problem, settings.without)
    with spending(settings) as limit, without_time_limit():
        allowed_s = max(min(share * settings.time_limit, limit.left_s), settings.time_limit / _MOST_CALLS)
        began = time.monotonic()
        try:
            given = settings.function(replace(problem, values=dict(problem.values)), budget_bytes, allowed_s)
            given = list(given) if isinstance(given, Iterator) else given  # a generator does its work here
        except BudgetTooSmall:
            given = None
        is_late = time.monotonic() - began >= allowed_s
    if given is None:
        return _Answer((), None, is_late)
    try:
        return _Answer(steps := read_steps(given), simulate(problem, steps), is_late)
    except InvalidSchedule as error:
        raise InvalidSchedule(f"The answer of the solver {settings.solver} is not valid. {error}") from None


def _refusal(problem: Problem, budget_bytes: int, settings: Settings, answer: _Answer) -> Unsolved:
    """The smallest budget is that of its steps or, if it gave none, `auto`'s."""
    status = INFEASIBLE if budget_bytes < least_peak(NumberedProblem(problem)) else NOT_FOUND
    if answer.replay is None:
        shortfall = run(problem, unrestricted(settings)[0], lambda it: it.shortfall(it.lean(), budget_bytes, status))
        shortfall = replace(shortfall, verdict=f"The solver {settings.solver} returned no schedule", is_autos=True)
    else:
        memory, at = answer.replay.memory_bytes, first_step_over(answer.replay, settings.usable_bytes(budget_bytes))

        def of_its_steps(solving: Solving) -> Any:
            return solving.shortfall(solving.numbered.plan(answer.steps), budget_bytes, status)

        verdict = f"{describe_step(at, answer.steps[at])} of the solver {settings.solver} needs {memory[at]} bytes"
        shortfall = replace(run(problem, settings, of_its_steps), verdict=f"{verdict}, so its schedule is not")
    return Unsolved(replace(shortfall, ran_out_of_time=answer.is_late, is_own=True))
