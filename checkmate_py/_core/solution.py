"""A solver's answer, after the simulator has replayed it."""

from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

from .errors import InvalidSchedule
from .fields import Fields
from .files import write_data
from .paths import PathLike
from .problem import Problem, Step
from .simulator import check_within, read_steps, simulate

OPTIMAL = "optimal"
RESTRICTED = "restricted-optimal"
FEASIBLE = "feasible"
INFEASIBLE = "infeasible"
NOT_FOUND = "not-found"

REPAIR = "repair"  # the solver that a solution names if it was made from another

_FLAGS = ("ran_out_of_time", "is_fallback")


@dataclass(frozen=True)
class Solution:
    """Steps that fit a budget. Times are predicted, in the problem's unit.

    No valid schedule within the budget, in any order, takes less than `lower_bound`. A fixed-order MILP's
    own bound, which holds only within its search space, is `restricted_bound`. With `is_fallback` the solver found
    nothing that fits, and the steps are those that it keeps for the smallest budget.
    """

    steps: tuple[Step, ...] = field(repr=False)
    budget_bytes: int
    peak_bytes: int
    time: float
    status: str
    lower_bound: float
    solver: str
    restricted_bound: float | None = None
    ran_out_of_time: bool = False
    is_fallback: bool = False
    if TYPE_CHECKING:
        problem: Problem | None = None
    else:  # no field, so that `asdict` does not copy it
        problem: InitVar[Problem | None] = None

        def __post_init__(self, problem: Problem | None) -> None:
            object.__setattr__(self, "problem", problem)

    @property
    def gap(self) -> float:
        """The largest share of the time that a better schedule could save."""
        return max(1 - self.lower_bound / self.time, 0.0) if self.time else 0.0

    def save(self, path: PathLike) -> None:
        """Write the steps and their figures as JSON, atomically."""
        write_data(path, solution_to_data(self))


def solution_to_data(solution: Solution) -> dict[str, Any]:
    return {
        "solver": solution.solver,
        "status": solution.status,
        "budget": solution.budget_bytes,
        "peak": solution.peak_bytes,
        "time": solution.time,
        "lower_bound": solution.lower_bound,
        "restricted_bound": solution.restricted_bound,
        **{flag: True for flag in _FLAGS if getattr(solution, flag)},
        "steps": [list(step) for step in solution.steps],
    }


def solution_from_data(fields: Fields) -> Solution:
    return Solution(
        steps=read_steps(fields.items("steps")),
        budget_bytes=fields.count("budget"),
        peak_bytes=fields.count("peak"),
        time=fields.figure("time"),
        status=fields.text("status"),
        lower_bound=fields.figure("lower_bound"),
        solver=fields.text("solver"),
        restricted_bound=None if fields.get("restricted_bound", None) is None else fields.figure("restricted_bound"),
        ran_out_of_time=fields.flag("ran_out_of_time"),
        is_fallback=fields.flag("is_fallback"),
    )


def check_solution(problem: Problem, solution: Solution) -> None:
    """Refuse steps that are not valid, that pass their budget, or whose stated figures are not their own."""
    replay = simulate(problem, solution.steps)
    check_within(solution.steps, replay, solution.budget_bytes)
    if replay.peak_bytes != solution.peak_bytes or abs(replay.time - solution.time) > 1e-6 * replay.time:
        raise InvalidSchedule(
            f"The stated peak and time ({solution.peak_bytes}, {solution.time:g}) are not those of the steps "
            f"({replay.peak_bytes}, {replay.time:g}). Solve again."
        )
