"""The arguments, and how each kind of failure ends the program."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from .._core.errors import CheckmateError
from .._core.version import __version__
from .flags import Budgets, Names, add_solver_flags

REFUSED, INTERRUPTED = 2, 130

_MODEL_HELP = "torchvision:NAME, timm:NAME, hf:NAME, file.py:function or package.module:function"
_INPUT_HELP = "an input's shape, with an optional name and dtype: 16x3x224x224, input_ids=4,512:int64; repeat for more"
_BUDGET_HELP = "bytes, a size (8GiB), a share of eager's peak (40%%), min, or auto"
_MEMORY_HELP = "a limit on everything: weights, gradients, the optimizer, the inputs and the pass"
_OPTIMIZER_HELP = "adamw (the default), sgd, momentum, adafactor, ..."
_CAPTURE_HELP = "trace, live, or auto (the default), which traces a model if it can"

# Each command's module is loaded when it runs, so that those without a model start without torch.
_COMMANDS = {
    "solve": ("commands", "solve", "Plan a model's training step, and write the schedule."),
    "run": ("commands", "run", "Run a model with a schedule, and measure it."),
    "export": ("commands", "export", "Capture and measure a model, and write the problem."),
    "solve-problem": ("problems", "solve_problem", "Solve a problem file, without torch."),
    "compare": ("studies", "compare_solvers", "Compare solvers and budgets on a model or a problem file."),
    "report": ("studies", "write_report", "Write a web page about a schedule."),
    "max-batch": ("studies", "find_max_batch", "Find the largest batch that fits a total amount of memory."),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="checkmate-py", description="Train a PyTorch model within a memory budget.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    solve, run, export, solve_problem, compare, report, max_batch = (
        commands.add_parser(name, help=summary, description=summary) for name, (*_, summary) in _COMMANDS.items()
    )
    for command in (solve, run, export, compare, max_batch):
        command.add_argument(
            "model", help=_MODEL_HELP + (", or a problem or schedule file" if command is compare else "")
        )
        command.add_argument("--input", action="append", default=[], metavar="SHAPE", help=_INPUT_HELP)
        command.add_argument("--device", help="cpu or cuda (default: the schedule's, or where the model is built)")
    solve_problem.add_argument("problem", help="a problem file")
    for command in (run, report):
        command.add_argument("schedule", help="a .pkl or .json schedule or, with --problem, a file of steps")
        command.add_argument("--problem", metavar="FILE", help="the problem that the steps are for")
        command.add_argument("--budget", help="with --problem (default: the steps file's, or else the steps' own peak)")
    solve_problem.add_argument("--budget", required=True, help=_BUDGET_HELP)
    limit = solve.add_mutually_exclusive_group(required=True)
    limit.add_argument("--budget", help=_BUDGET_HELP)
    limit.add_argument("--memory", metavar="SIZE", help=_MEMORY_HELP)
    solve.add_argument("--optimizer", metavar="NAME", help=f"for --memory: {_OPTIMIZER_HELP}")
    for command in (solve, solve_problem, compare, max_batch):
        add_solver_flags(command, with_solver=command is not compare)
    for command in (solve, export, max_batch):
        command.add_argument("--exact", action="store_true", help="only variants that equal eager bit for bit")
    for command in (solve, run, export, compare, max_batch):
        command.add_argument("--capture", default="auto", metavar="WAY", help=_CAPTURE_HELP)
    for command in (solve, max_batch):
        command.add_argument("--drop-logits", action="store_true", help="leave the logits out of an output with a loss")
    schedule, page = "the schedule, .pkl or .json", "the page (default: beside the schedule)"
    written = {solve: schedule, max_batch: schedule, export: "the problem", solve_problem: "the steps", report: page}
    for command, what in written.items():
        command.add_argument(
            "-o", "--output", required=command is export, metavar="FILE", help=f"where to write {what}"
        )
    solve.add_argument("--write-problem", metavar="FILE", help="also write the problem that the schedule solves")
    solve.add_argument("--reserve", default="0", metavar="SIZE", help="bytes to leave for a loss outside the model")
    solve.add_argument("--arena", action="store_true", help="keep one block of memory between steps")
    solve.add_argument("--fuse", action="store_true", help="compile pointwise ops, reductions and norms with Inductor")
    run.add_argument("--check", action="store_true", help="also run eager, and compare memory, time and results")
    run.add_argument("--steps", type=int, default=5, help="timed steps (default: 5)")
    _add_study_flags(compare, max_batch)
    return parser


def _add_study_flags(compare: argparse.ArgumentParser, max_batch: argparse.ArgumentParser) -> None:
    compare.add_argument("--budgets", nargs="+", action=Budgets, metavar="BUDGET", help="default: 80%% 60%% 45%% 33%%")
    compare.add_argument("--solvers", nargs="+", action=Names, metavar="NAME", help="default: all that ship")
    compare.add_argument("--measure", action="store_true", help="run each schedule, beside PyTorch's own methods")
    compare.add_argument("--jobs", type=int, help="cores to use (default: all)")
    compare.add_argument("-o", "--output", action="append", default=[], metavar="FILE", help=".csv, .png, .svg or .pdf")
    max_batch.add_argument("--memory", required=True, metavar="SIZE", help=_MEMORY_HELP)
    max_batch.add_argument("--optimizer", default="adamw", metavar="NAME", help=_OPTIMIZER_HELP)
    max_batch.add_argument("--max-overhead", type=float, metavar="SHARE", help="default: one more forward pass")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not lose the result
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = _parser().parse_args(argv)
        module, function, _ = _COMMANDS[options.command]
        return int(getattr(import_module(f".{module}", __package__), function)(options))
    except CheckmateError as error:
        print(f"checkmate-py: error: {error}", file=sys.stderr)
        return REFUSED
    except MemoryError:
        print("checkmate-py: error: Out of memory. Allow more, or use smaller inputs.", file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        print("checkmate-py: interrupted", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(INTERRUPTED)  # a solver's thread may be deep in compiled code
