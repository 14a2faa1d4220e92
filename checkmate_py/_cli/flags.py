"""The solvers' options as flags. One that is not given keeps the library's default."""

import argparse
import re
from typing import Any

_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")  # one number, and no list


class Names(argparse.Action):
    """A list, typed with spaces, with commas or by repeating the flag."""

    def __call__(self, parser: Any, options: Any, values: Any, flag: Any = None) -> None:
        texts = [values] if isinstance(values, str) else values
        names = [name.strip() for text in texts for name in ([text] if _THOUSANDS.fullmatch(text) else text.split(","))]
        setattr(options, self.dest, [*(getattr(options, self.dest) or ()), *names])


_LIST: dict[str, Any] = {"action": Names}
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


def add_solver_flags(command: argparse.ArgumentParser, with_solver: bool) -> None:
    group = command.add_argument_group("solver options")
    for name, details in _FLAGS.items():
        if with_solver or name not in ("solver", "write_model"):
            group.add_argument(f"--{name.replace('_', '-')}", **details)


def solver_options(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _FLAGS if getattr(options, name, None) is not None}
