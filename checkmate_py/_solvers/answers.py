"""Makes a schedule of an answer that was found apart from the model: a Solution, or a file of steps."""

from typing import Any

from .._core.budget import Budget, parse_budget
from .._core.errors import CheckmateError, InvalidSchedule, brief
from .._core.fields import Fields, read_as
from .._core.origin import Origin
from .._core.paths import PathLike
from .._core.problem import Problem
from .._core.schedule import Schedule, check_schedule
from .._core.simulator import check_within, read_steps, simulate
from .._core.solution import Solution
from .numbered import NumberedProblem
from .settings import Settings
from .solve import eager_cost, eager_peak_bytes
from .solving import in_bytes, run

_UNNAMED = "given steps"


def as_schedule(given: object) -> Schedule:
    """From a Schedule or a Solution. It can run only if it has a fingerprint."""
    if isinstance(given, Schedule):
        return given
    if not isinstance(given, Solution):
        raise CheckmateError(
            f"Expected a Schedule or a Solution, found {brief(given)}. Read a file with checkmate_py.load(path)."
        )
    if (problem := given.problem) is None:
        raise CheckmateError("This Solution does not say which problem it is for. Use one that `solve` returned.")
    check_schedule(schedule := Schedule.of(problem, given, problem.origin or _of_no_model(problem)))
    return schedule


def _of_no_model(problem: Problem) -> Origin:
    eager = eager_cost(problem)
    memory = tuple(zip(eager.times, eager.memory_bytes, strict=True))
    return Origin("", "", "", (), False, 0, eager_peak_bytes(problem), eager.time, eager_memory=memory)


def load_steps(path: PathLike, problem: Problem, budget: str | None = None) -> Solution:
    """Only the steps, the budget and the solver's name are read. Every figure is worked out here."""
    asked = None if budget is None else parse_budget(budget)

    def parse(data: Any) -> Solution:
        fields = Fields({"steps": data} if isinstance(data, list) else data, "A steps file")
        steps = read_steps(fields.items("steps"))
        try:
            replay = simulate(problem, steps)
            stated = asked or Budget("bytes", fields.count("budget", replay.peak_bytes))
            budget_bytes = in_bytes(stated, NumberedProblem(problem))
            budget_bytes = replay.peak_bytes if budget_bytes is None else budget_bytes
            check_within(steps, replay, budget_bytes)
        except InvalidSchedule as error:
            raise InvalidSchedule(f"These steps do not solve the problem {brief(problem.name)}. {error}") from None
        settings = Settings(fields.text("solver", _UNNAMED))
        return run(problem, settings, lambda solving: solving.judge(steps, budget_bytes))

    return read_as(path, parse)
