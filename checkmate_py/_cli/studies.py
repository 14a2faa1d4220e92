"""The commands that study problems and schedules. Torch is loaded only for a model."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._core.files import check_writable
from .._core.problem import load_problem
from .._core.schedule import check_schedule_name, load
from .._studies.comparison import BUDGETS, compare
from .._studies.report import report
from .._studies.table import check_name
from .flags import solver_options


def _model(options: argparse.Namespace) -> tuple[Any, Any, Any]:
    from .models import build
    from .shapes import parse_input

    trainee = build(options.model, [parse_input(text) for text in options.input], options.device)
    return trainee.model, trainee.args, trainee.kwargs


def compare_solvers(options: argparse.Namespace) -> int:
    for path in options.output:
        check_name(path)
    is_file = options.model.lower().endswith(".json") or Path(options.model).is_file()
    comparison = compare(
        *((load_problem(options.model), (), None) if is_file else _model(options)),
        budgets=options.budgets or BUDGETS,
        solvers=options.solvers,
        measure=options.measure,
        jobs=options.jobs,
        capture=options.capture,
        **solver_options(options),
    )
    if is_file:
        comparison = replace(comparison, name=Path(options.model).stem)
    print(comparison)
    for path in options.output:
        comparison.save(path)
        print(f"Wrote {path}")
    return 0


def write_report(options: argparse.Namespace) -> int:
    path = options.output or Path(options.schedule).with_suffix(".html")
    report(load(options.schedule)).save(path)
    print(f"Wrote {path}")
    return 0


def find_max_batch(options: argparse.Namespace) -> int:
    from .._studies.max_batch import max_batch

    if options.output:
        check_schedule_name(options.output)
        check_writable(options.output)
    limit = max_batch(
        *_model(options),
        memory=options.memory,
        optimizer=options.optimizer,
        max_overhead=options.max_overhead,
        exact=options.exact,
        drop_logits=options.drop_logits,
        capture=options.capture,
        **solver_options(options),
    )
    print(limit)
    if options.output:
        limit.schedule.save(options.output)
        print(f"Wrote {options.output}")
    return 0
