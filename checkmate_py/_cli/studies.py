"""The commands that study problems and schedules. Torch is loaded only for a model."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._core.schedule import check_schedule_name
from .._studies.comparison import BUDGETS, compare
from .._studies.report import check_page_name, report
from .._studies.table import check_name
from .flags import solver_options
from .outputs import check_outputs
from .problems import given_schedule
from .sources import solver_named


@contextlib.contextmanager
def _model(options: argparse.Namespace) -> Iterator[tuple[Any, Any, Any]]:
    from .models import build, own_faults_named
    from .shapes import parse_input

    trainee = build(options.model, [parse_input(text) for text in options.input], options.device)
    with own_faults_named(trainee):
        yield trainee.model, trainee.args, trainee.kwargs


def compare_solvers(options: argparse.Namespace) -> int:
    check_outputs(options, check_name)
    is_file = options.model.lower().endswith((".json", ".pkl")) or os.path.isfile(options.model)
    solvers = options.solvers and [solver_named(name) for name in dict.fromkeys(options.solvers)]
    with contextlib.nullcontext((options.model, (), None)) if is_file else _model(options) as call:
        comparison = compare(
            *call, budgets=options.budgets or BUDGETS, solvers=solvers, measure=options.measure,
            jobs=options.jobs, capture=options.capture, **solver_options(options),
        )  # fmt: skip
    if is_file:
        comparison = replace(comparison, name=Path(options.model).stem)
    print(comparison)
    for path in options.output:
        comparison.save(path)
        print(f"Wrote {path}")
    return 0


def write_report(options: argparse.Namespace) -> int:
    schedule = given_schedule(options)
    if options.output is None:
        options.output = str(Path(options.schedule).with_suffix(".html"))
    check_outputs(options, check_page_name)
    report(schedule).save(options.output)
    print(f"Wrote {options.output}")
    return 0


def find_max_batch(options: argparse.Namespace) -> int:
    from .._studies.max_batch import max_batch

    check_outputs(options, check_schedule_name)
    with _model(options) as call:
        limit = max_batch(
            *call, memory=options.memory, optimizer=options.optimizer, max_overhead=options.max_overhead,
            exact=options.exact, drop_logits=options.drop_logits, capture=options.capture, **solver_options(options),
        )  # fmt: skip
    print(limit)
    if options.output:
        replace(limit.schedule, model=options.model).save(options.output)
        print(f"Wrote {options.output}")
    return 0
