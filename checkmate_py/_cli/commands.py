"""The commands that work on a model."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from .._core.budget import format_seconds, is_like_a_percentage, parse_budget, unit_hint
from .._core.errors import BudgetTooSmall, CheckmateError
from .._core.schedule import Schedule, check_schedule_name, planned_for
from .._frontend.api import check_runnable, extract, optimize, plan
from .._frontend.verify import Verdict, as_eager, verify
from .._measure.trainee import median_times_s
from .._planning.account import Account
from .._planning.options import Options
from .._rewrites import RELEASE
from .flags import solver_options
from .models import build, own_faults_named
from .outputs import check_outputs
from .problems import given_schedule
from .shapes import parse_input

CHECK_FAILED = 1


def solve(options: argparse.Namespace) -> int:
    _check_options(options, for_solver := solver_options(options))
    trainee = build(options.model, [parse_input(text) for text in options.input], options.device)
    with own_faults_named(trainee), _without_second_hint(options.budget):
        schedule = plan(
            trainee.model, trainee.args, trainee.kwargs, options.budget, memory=options.memory,
            optimizer=options.optimizer or (options.memory and "adamw"), exact=options.exact, reserve=options.reserve,
            drop_logits=options.drop_logits, arena=options.arena, capture=options.capture, fuse=options.fuse,
            **for_solver,
        )  # fmt: skip
    problem = replace(schedule.problem, eager_peak_bytes=schedule.eager_peak_bytes)  # which rewrites may have moved
    print(schedule := replace(schedule, problem=problem, model=options.model))
    for path, result in ((options.output, schedule), (options.write_problem, schedule.problem)):
        if path:
            result.save(path)
            print(f"Wrote {path}")
    return 0


def _check_options(options: argparse.Namespace, for_solver: dict[str, Any]) -> None:
    """Refuse before the long work."""
    if options.budget is None:
        Account.read(options.memory, options.optimizer)
    elif options.optimizer is not None:
        raise CheckmateError("A budget is for the pass alone, and counts no optimizer. Use --memory with --optimizer.")
    else:
        parse_budget(options.budget)
    Options.read(1, for_solver, options.exact, options.reserve, capture=options.capture, fuse=options.fuse)
    check_outputs(options, check_schedule_name)


@contextlib.contextmanager
def _without_second_hint(budget: str | None) -> Iterator[None]:
    """`plan` warns of a budget that looks like a percentage before it starts, and says so again when it refuses."""
    try:
        yield
    except BudgetTooSmall as error:
        asked = parse_budget(budget or 1)
        if asked.kind != "bytes" or not is_like_a_percentage(int(asked.amount)):
            raise
        raise CheckmateError(str(error).replace(f" {unit_hint(int(asked.amount), 0)}", "")) from None


def export(options: argparse.Namespace) -> int:
    check_outputs(options)
    trainee = build(options.model, [parse_input(text) for text in options.input], options.device)
    with own_faults_named(trainee):
        problem = extract(trainee.model, trainee.args, trainee.kwargs, exact=options.exact, capture=options.capture)
    replace(problem, origin=problem.origin and replace(problem.origin, model=options.model)).save(options.output)
    print(f"Wrote {options.output}: {len(problem.ops)} ops, {len(problem.values)} values, timed on {problem.device}")
    return 0


@contextlib.contextmanager
def _saying_what_it_is_for(schedule: Schedule, model: str) -> Iterator[None]:
    """Another model can fail in any way on the schedule's inputs, before the two graphs are ever compared."""
    try:
        yield
    except CheckmateError as error:
        if model == schedule.model or planned_for(schedule) in str(error):
            raise
        raise CheckmateError(f"{error}\nThe schedule was planned for {planned_for(schedule)}.") from error


def run(options: argparse.Namespace) -> int:
    if options.steps < 1:
        raise CheckmateError(f"--steps must be at least 1, found {options.steps}.")
    schedule, typed = given_schedule(options), [parse_input(text) for text in options.input]
    check_runnable(schedule)
    with _saying_what_it_is_for(schedule, options.model):
        trainee = build(options.model, typed, options.device or schedule.device_type, schedule.inputs)
        optimize(trainee.model, schedule=schedule, capture=options.capture)
        with own_faults_named(trainee):
            trainee.step()
    if options.check:
        verdict = verify(trainee.model, trainee.args, trainee.kwargs)
        print(verdict)
    else:
        beside_bytes = trainee.gradient_bytes if RELEASE in schedule.rewrites else 0  # this step holds them all
        verdict = Verdict(trainee.peak_bytes(), schedule.budget_bytes + beside_bytes)
        print(verdict.memory)

    def eager_step() -> None:
        with as_eager(trainee.model):
            trainee.step()

    steps: dict[str, Callable[[], object]] = {"planned": trainee.step}
    if verdict.eager_peak_bytes is not None:
        steps["eager"] = eager_step
    times = median_times_s(steps, options.steps, trainee.device)
    beside = (
        f"; eager {format_seconds(times['eager'])}, so time x{times['planned'] / times['eager']:.2f}"
        if "eager" in times
        else ""
    )
    print(f"step     {format_seconds(times['planned'])} (measured){beside}")
    return 0 if verdict else CHECK_FAILED
