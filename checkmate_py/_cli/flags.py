"""The solvers' options as flags. One that is not given keeps the library's default."""

import argparse
import re
from typing import Any

from .._core.errors import CheckmateError, brief
from .sources import solver_named

# 1,5GB and 62,5% and 1,500.5MB; 0,4; 600,000; and 1,000,000,2GB
_COMMA_IN_A_NUMBER = re.compile(
    r"(^|,)\s*\d{1,4},(\d+|\d{3}\.\d+)\s*[kmgt%]|(^|,)\s*0,\d|^\d{1,3}(,\d{3})+$|\d,0\d", re.IGNORECASE
)


class Names(argparse.Action):
    """A list, typed with spaces, with commas or by repeating the flag."""

    def __call__(self, parser: Any, options: Any, values: Any, flag: Any = None) -> None:
        texts = [values] if isinstance(values, str) else values
        names = [name.strip() for text in texts for name in text.split(",")]
        setattr(options, self.dest, [*(getattr(options, self.dest) or ()), *names])


class Budgets(Names):
    def __call__(self, parser: Any, options: Any, values: Any, flag: Any = None) -> None:
        for text in filter(_COMMA_IN_A_NUMBER.search, values):
            raise CheckmateError(
                f"Cannot tell whether the comma in {brief(text)} is part of a number or separates two budgets. Write "
                "decimals with a point (1.5GB), and separate budgets with spaces, each with its own unit (90% 60%)."
            )
        super().__call__(parser, options, [text.strip(" ,") for text in values], flag)


_LIST: dict[str, Any] = {"action": Names}
_FLAGS: dict[str, dict[str, Any]] = {
    "solver": {"metavar": "NAME", "help": "auto (the default), a baseline such as rotor, or your file.py:function"},
    "time_limit": {"type": float, "metavar": "SECONDS", "help": "default: until little is gained, at most 30"},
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
    given = {name: getattr(options, name) for name in _FLAGS if getattr(options, name, None) is not None}
    return given | ({"solver": solver_named(given["solver"])} if "solver" in given else {})
