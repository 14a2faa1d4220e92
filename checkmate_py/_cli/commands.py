"""The commands that work on a model."""

import argparse
from collections.abc import Callable

from .._core.budget import format_seconds
from .._core.errors import CheckmateError
from .._core.schedule import check_schedule_name, load
from .._frontend.api import extract, optimize, plan
from .._frontend.verify import Verdict, as_eager, verify
from .._measure.trainee import median_times_s
from .._planning.search import Options
from .flags import solver_options
from .models import build, own_faults_named
from .outputs import check_outputs
from .shapes import parse_input

CHECK_FAILED = 1


def solve(options: argparse.Namespace) -> int:
    # Refuse before the long work.
    Options.read(options.budget, solver_options(options), reserve=options.reserve, capture=options.capture)
    check_outputs(options, check_schedule_name)
    trainee = build(options.model, [parse_input(text) for text in options.input], options.device)
    with own_faults_named(trainee):
        schedule = plan(
            trainee.model, trainee.args, trainee.kwargs, options.budget, exact=options.exact, reserve=options.reserve,
            drop_logits=options.drop_logits, arena=options.arena, capture=options.capture, **solver_options(options),
        )  # fmt: skip
    print(schedule)
    if options.output:
        schedule.save(options.output)
        print(f"Wrote {options.output}")
    return 0


def export(options: argparse.Namespace) -> int:
    check_outputs(options)
    trainee = build(options.model, [parse_input(text) for text in options.input], options.device)
    with own_faults_named(trainee):
        problem = extract(trainee.model, trainee.args, trainee.kwargs, exact=options.exact, capture=options.capture)
    problem.save(options.output)
    print(f"Wrote {options.output}: {len(problem.ops)} ops, {len(problem.values)} values, timed on {problem.device}")
    return 0


def run(options: argparse.Namespace) -> int:
    if options.steps < 1:
        raise CheckmateError(f"--steps must be at least 1, found {options.steps}.")
    schedule = load(options.schedule)
    typed = [parse_input(text) for text in options.input]
    trainee = build(options.model, typed, options.device or schedule.device_type, schedule.inputs)
    optimize(trainee.model, schedule=schedule, capture=options.capture)
    with own_faults_named(trainee):
        trainee.step()
    if options.check:
        verdict = verify(trainee.model, trainee.args, trainee.kwargs)
        print(verdict)
    else:
        verdict = Verdict(trainee.peak_bytes(), schedule.budget_bytes)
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
