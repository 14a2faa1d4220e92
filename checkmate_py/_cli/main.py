"""The arguments, and how each kind of failure ends the program."""

import argparse
import os
import sys
from collections.abc import Sequence

from .._errors import CheckmateError
from .._version import __version__
from .flags import add_solver_flags

REFUSED, INTERRUPTED = 2, 130

_MODEL_HELP = "torchvision:NAME, timm:NAME, hf:NAME, file.py:function or package.module:function"
_INPUT_HELP = "an input's shape, with an optional name and dtype: 16x3x224x224, input_ids=4,512:int64; repeat for more"
_BUDGET_HELP = "bytes, a size (8GiB), a share of eager's peak (40%%), min, or auto"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="checkmate-py", description="Train a PyTorch model within a memory budget.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    solve = add("solve", "Plan a model's training step, and write the schedule.")
    run = add("run", "Run a model with a schedule, and measure it.")
    export = add("export", "Trace and profile a model, and write the problem.")
    solve_problem = add("solve-problem", "Solve a problem file, without torch.")

    for command in (solve, run, export):
        command.add_argument("model", help=_MODEL_HELP)
        command.add_argument("--input", action="append", default=[], metavar="SHAPE", help=_INPUT_HELP)
        command.add_argument("--device", help="cpu or cuda (default: the schedule's, or where the model is built)")
    solve_problem.add_argument("problem", help="a problem file")
    for command in (solve, solve_problem):
        command.add_argument("--budget", required=True, help=_BUDGET_HELP)
        add_solver_flags(command)
    for command in (solve, export):
        command.add_argument("--exact", action="store_true", help="only variants that equal eager bit for bit")
    for command, what in (
        (solve, "the schedule, .pkl or .json"),
        (export, "the problem"),
        (solve_problem, "the steps"),
    ):
        command.add_argument(
            "-o", "--output", required=command is export, metavar="FILE", help=f"where to write {what}"
        )
    solve.add_argument("--reserve", default="0", metavar="SIZE", help="bytes to leave for a loss outside the model")
    solve.add_argument("--drop-logits", action="store_true", help="leave the logits out of an output that has a loss")
    solve.add_argument("--arena", action="store_true", help="keep one block of memory between steps")
    run.add_argument("schedule", help="a .pkl or .json schedule")
    run.add_argument("--check", action="store_true", help="also run eager, and compare memory, time and results")
    run.add_argument("--steps", type=int, default=5, help="timed steps (default: 5)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = _parser().parse_args(argv)
        if options.command == "solve-problem":
            from .problems import solve_problem

            return solve_problem(options)
        from . import commands

        return {"solve": commands.solve, "run": commands.run, "export": commands.export}[options.command](options)
    except CheckmateError as error:
        print(f"checkmate-py: error: {error}", file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        print("checkmate-py: interrupted", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(INTERRUPTED)  # a solver's thread may be deep in compiled code
