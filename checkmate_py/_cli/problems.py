"""What the commands do with problem files. It imports no torch."""

import argparse

from .._core.budget import format_bytes
from .._core.errors import CheckmateError
from .._core.problem import load_problem
from .._core.schedule import Schedule, load
from .._solvers import as_schedule, load_steps, solve
from .flags import solver_options
from .outputs import check_outputs


def given_schedule(options: argparse.Namespace) -> Schedule:
    """From a schedule file, or from a steps file and its problem."""
    if options.problem is not None:
        return as_schedule(load_steps(options.schedule, load_problem(options.problem), options.budget))
    if options.budget is not None:
        raise CheckmateError("A schedule has its own budget. --budget is for a file of steps, with --problem.")
    return load(options.schedule)


def solve_problem(options: argparse.Namespace) -> int:
    check_outputs(options)
    problem = load_problem(options.problem)
    solution = solve(problem, options.budget, **solver_options(options))
    if options.output:
        solution.save(options.output)
    print(f"{solution.solver}: {solution.status}, {len(solution.steps)} steps for {len(problem.ops)} ops")
    print(f"  peak  {format_bytes(solution.peak_bytes)} of {format_bytes(solution.budget_bytes)}")
    print(f"  time  {solution.time:.6g}, with a lower bound of {solution.lower_bound:.6g} (gap {solution.gap:.1%})")
    return 0
