"""Runs a program on HiGHS or, if it is a PuLP model, on another back end, and says how the run ended."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import highspy
import numpy as np
import pulp

from ..._core.errors import CheckmateError, brief
from ..task import Clock, in_background
from .sparse import SparseProgram

Start = Sequence[tuple[Any, float]]

HIGHS = "highs"
_PULP_NAMES = {
    "cbc": ("COIN_CMD", "PULP_CBC_CMD"),
    "gurobi": ("GUROBI", "GUROBI_CMD"),
    "scip": ("SCIP_PY", "SCIP_CMD"),
    "cplex": ("CPLEX_PY", "CPLEX_CMD"),
}
_RELATIVE_GAP = 1e-5
_POLL_S = 0.05
_GRACE_S = 0.3  # a back end's own time limit is soft
_NODES_WITHOUT_DEADLINE = 200
# These take longer than they save on a program that is solved near its root.
_SKIPPED = (
    "mip_allow_restart", "mip_detect_symmetry", "mip_heuristic_run_feasibility_jump",
    "mip_heuristic_run_root_reduced_cost",
)  # fmt: skip


@dataclass(frozen=True)
class Ending:
    """`finished` means optimal, or infeasible if there is no solution. `bound` is on the objective."""

    has_solution: bool = False
    finished: bool = False
    bound: float = -math.inf
    values: Sequence[float] = ()  # of the columns, from HiGHS


def check_backend(backend: str) -> None:
    if backend.lower() != HIGHS:
        _pulp_name(backend)


def _pulp_name(backend: str) -> str:
    every = {name.lower(): name for name in pulp.listSolvers()}
    names = [every[name.lower()] for name in _PULP_NAMES.get(backend.lower(), (backend,)) if name.lower() in every]
    if not names:
        raise CheckmateError(
            f"There is no back end {brief(backend)}. Use highs, cbc, gurobi, scip or a PuLP solver's name."
        )
    for name in names:
        if pulp.getSolver(name, msg=False).available():
            return name
    raise CheckmateError(
        f"The back end {brief(backend)} is not installed, or PuLP cannot find it. Install it, or use highs."
    )


def run(model: pulp.LpProblem, clock: Clock, backend: str = HIGHS, start: Start = (), whole: bool = False) -> Ending:
    """Returns by the deadline even if the back end does not. Without one, HiGHS counts nodes unless `whole`."""
    abandoned = threading.Event()
    if backend.lower() == HIGHS:
        solving = in_background(partial(_run_highs, model, clock, start, abandoned, whole))
        grace_s = _GRACE_S
    else:
        solving = in_background(partial(_run_other, model, clock, start, _pulp_name(backend)))
        grace_s = 10 * _GRACE_S  # it may have to write and read files
    return _wait(solving, clock, grace_s, abandoned) or Ending()


def run_sparse(
    program: SparseProgram, clock: Clock, gap: float, is_integer: bool = True, cutoff: float = math.inf,
    is_enough: Callable[[float], bool] = lambda bound: False,
) -> Ending:  # fmt: skip
    """Looks for solutions below `cutoff`, until it is within the relative `gap` or its bound `is_enough`."""
    abandoned, bound = threading.Event(), -math.inf

    def should_stop(reached: float) -> bool:
        nonlocal bound
        bound = max(bound, min(reached, cutoff))
        return abandoned.is_set() or is_enough(bound)

    def solve() -> Ending:
        highs = highspy.Highs()
        highs.silent()
        program.load(highs, is_integer)
        options = dict.fromkeys(_SKIPPED, False) | {"threads": 1, "mip_rel_gap": gap, "mip_abs_gap": 0.0}
        for name, value in (options | ({"objective_bound": cutoff} if is_integer else {})).items():
            highs.setOptionValue(name, value)
        return _finish(highs, clock, is_integer, should_stop)

    ending = _wait(in_background(solve), clock, _GRACE_S, abandoned) or Ending()
    return replace(ending, bound=max(bound, min(ending.bound, cutoff)))


def _wait(solving: "Future[Ending]", clock: Clock, grace_s: float, abandoned: threading.Event) -> Ending | None:
    try:
        while not wait([solving], _POLL_S).done:
            if clock.left_s() < -grace_s:
                return None
        return solving.result()
    finally:
        abandoned.set()


def _run_highs(model: pulp.LpProblem, clock: Clock, start: Start, abandoned: threading.Event, whole: bool) -> Ending:
    """PuLP's own class has no warm start, and calls a run that was cut short optimal. So it only builds the model."""
    # HiGHS keeps a scheduler for each calling thread, and each run has a new thread, so `threads` is safe.
    builder = pulp.HiGHS(msg=False, gapRel=_RELATIVE_GAP, gapAbs=0, threads=1)
    builder.createAndConfigureSolver(model)
    builder.buildSolverModel(model)
    highs, model.solverModel = model.solverModel, None
    if start:
        columns = np.array([variable.index for variable, _ in start], np.int32)
        highs.setSolution(len(columns), columns, np.array([value for _, value in start]))
    ending = _finish(highs, clock, model.isMIP(), lambda bound: abandoned.is_set(), whole)
    if ending.has_solution:
        for variable in model.variables():
            variable.varValue = ending.values[variable.index]
    return ending


def _finish(
    highs: highspy.Highs, clock: Clock, is_integer: bool, should_stop: Callable[[float], bool], whole: bool = False
) -> Ending:
    """`should_stop` is asked now and then, with the bound so far."""
    highs.setOptionValue("time_limit", max(clock.left_s(), 0.0))
    if clock.is_stopped and not whole:
        highs.setOptionValue("mip_max_nodes", _NODES_WITHOUT_DEADLINE)
    highs.cbMipInterrupt.subscribe(lambda event: event.interrupt(should_stop(event.data_out.mip_dual_bound)))
    if not is_integer:
        highs.cbSimplexInterrupt.subscribe(lambda event: event.interrupt(should_stop(-math.inf)))
    highs.run()
    status, info, statuses = highs.getModelStatus(), highs.getInfo(), highspy.HighsModelStatus
    if status == statuses.kInfeasible:
        return Ending(False, True, math.inf)
    optimal = status == statuses.kOptimal
    has_solution = info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
    values = highs.getSolution().col_value if has_solution else ()
    if is_integer and (optimal or status in (statuses.kTimeLimit, statuses.kSolutionLimit, statuses.kInterrupt)):
        return Ending(has_solution, optimal, info.mip_dual_bound, values)
    return Ending(has_solution, optimal, info.objective_function_value if optimal else -math.inf, values)


def _run_other(model: pulp.LpProblem, clock: Clock, start: Start, name: str) -> Ending:
    options: dict[str, Any] = {} if clock.is_stopped else {"timeLimit": max(clock.left_s(), 0.1)}
    if start and name.startswith(("COIN_CMD", "PULP_CBC", "GUROBI", "CPLEX")):
        options["warmStart"] = True
        for variable, value in start:
            variable.setInitialValue(value)
    try:
        model.solve(pulp.getSolver(name, msg=False, **options))
    except pulp.PulpSolverError as error:
        raise CheckmateError(f"The back end {name} failed: {error}") from error
    if model.sol_status == pulp.LpSolutionOptimal:
        return Ending(True, True, pulp.value(model.objective) or 0.0)
    infeasible = model.status == pulp.LpStatusInfeasible and clock.left_s() > 0
    return Ending(model.sol_status == pulp.LpSolutionIntegerFeasible, infeasible)
