"""The solvers' options as flags. One that is not given keeps the library's default."""

import argparse
from typing import Any


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


_LIST: dict[str, Any] = {"type": _names, "action": "extend"}
_FLAGS: dict[str, dict[str, Any]] = {
    "solver": {"metavar": "NAME", "help": "auto (the default), or a baseline such as checkmate, monet or rotor"},
    "time_limit": {"type": float, "metavar": "SECONDS", "help": "default: 30"},
    "seed": {"type": int, "help": "default: 0"},
    "work": {"type": int, "metavar": "MOVES", "help": "search moves for each op, in place of a time limit: repeatable"},
    "margin": {"type": float, "metavar": "SHARE", "help": "a share of the budget to hold back (default: 0)"},
    "without": {**_LIST, "metavar": "FAMILY", "help": "switch off in-place, convolution, intermediate, recompute, ..."},
    "backend": {"metavar": "NAME", "help": "for the integer programs: highs (the default), cbc, gurobi, scip"},
    "write_model": {"metavar": "FILE", "help": "also write the solver's program, as .lp or .mps"},
    "mem_slots": {"type": int, "metavar": "COUNT", "help": "rotor's steps of memory (default: 500)"},
    "common_nodes": {**_LIST, "metavar": "NAME", "help": "values that must not prevent a cut of the chain"},
}


def add_solver_flags(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("solver options")
    for name, details in _FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", **details)


def solver_options(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _FLAGS if getattr(options, name) is not None}
