"""The commands that work on a model."""

import argparse
import copy
from dataclasses import replace

from .._api import extract, optimize, plan
from .._budget import format_bytes, format_seconds
from .._compare import Reference, describe_drift, median_times_s
from .._device import is_out_of_memory
from .._errors import CheckmateError
from .._files import check_writable
from .._schedule import check_schedule_name, load
from .._search import Options
from .flags import solver_options
from .models import build
from .shapes import parse_input

CHECK_FAILED = 1


def solve(options: argparse.Namespace) -> int:
    # Refuse before the long work.
    Options.read(options.budget, options.exact, options.reserve, options.drop_logits, solver_options(options))
    if options.output:
        check_schedule_name(options.output)
        check_writable(options.output)
    trainee = build(options.model, [parse_input(text) for text in options.input], options.device)
    schedule = plan(
        trainee.model,
        trainee.args,
        trainee.kwargs,
        options.budget,
        exact=options.exact,
        reserve=options.reserve,
        drop_logits=options.drop_logits,
        **solver_options(options),
    )
    print(schedule)
    if options.output:
        schedule.save(options.output)
        print(f"Wrote {options.output}")
    return 0


def export(options: argparse.Namespace) -> int:
    check_writable(options.output)
    trainee = build(options.model, [parse_input(text) for text in options.input], options.device)
    problem = extract(trainee.model, trainee.args, trainee.kwargs, exact=options.exact)
    problem.save(options.output)
    print(f"Wrote {options.output}: {len(problem.ops)} ops, {len(problem.values)} values, timed on {problem.device}")
    return 0


def run(options: argparse.Namespace) -> int:
    if options.steps < 1:
        raise CheckmateError(f"--steps must be at least 1, found {options.steps}.")
    schedule = load(options.schedule)
    typed = [parse_input(text) for text in options.input]
    eager = build(options.model, typed, options.device or schedule.device_type, schedule.inputs)
    planned = replace(
        eager, model=optimize(copy.deepcopy(eager.model) if options.check else eager.model, schedule=schedule)
    )
    planned.step()
    contenders = {"eager": eager, "planned": planned} if options.check else {"planned": planned}
    try:
        reference = Reference(eager) if options.check else None
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise CheckmateError("The eager step does not fit in memory. Run without --check.") from error
        raise
    drift = reference.drift(planned) if reference else None
    peaks = {name: trainee.peak_bytes() for name, trainee in contenders.items()}
    times = median_times_s({name: t.step for name, t in contenders.items()}, options.steps, planned.device)

    print(f"budget   {format_bytes(schedule.budget_bytes)}, predicted peak {format_bytes(schedule.peak_bytes)}")
    for name in contenders:
        print(f"{name:9}peak {format_bytes(peaks[name])}, step {format_seconds(times[name])} (measured)")
    if drift:
        print(
            f"share    memory x{peaks['planned'] / peaks['eager']:.2f}, time x{times['planned'] / times['eager']:.2f}"
        )
        print(f"results  {describe_drift(*drift)}")
    over = peaks["planned"] > schedule.budget_bytes
    if over:
        print("The measured peak is OVER the budget.")
    return CHECK_FAILED if over or (drift and drift[0] > 1) else 0
