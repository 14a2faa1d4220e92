"""The fastest way to train a PyTorch model within a memory budget.

    model = checkmate_py.optimize(model, budget="8GiB")

Names are loaded on first use, so that problems can be solved and schedules read without importing torch.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._errors import BudgetTooSmall, CheckmateError
from ._version import __version__ as __version__

if _TYPE_CHECKING:
    from ._api import extract, generated_code, optimize, plan, restore, schedules
    from ._bench.comparison import compare
    from ._bench.max_batch import max_batch
    from ._bench.report import report
    from ._frozen import freeze
    from ._problem import Problem, load_problem
    from ._schedule import Schedule, load
    from ._sharing import share_buffers
    from ._simulator import simulate
    from ._solution import Solution
    from ._solvers import solve
    from ._verify import verify

__all__ = [
    "BudgetTooSmall", "CheckmateError", "Problem", "Schedule", "Solution", "compare", "extract", "freeze",
    "generated_code", "load", "load_problem", "max_batch", "optimize", "plan", "report", "restore", "schedules",
    "share_buffers", "simulate", "solve", "verify",
]  # fmt: skip

_HOMES = {
    "Problem": "_problem",
    "load_problem": "_problem",
    "Schedule": "_schedule",
    "load": "_schedule",
    "simulate": "_simulator",
    "Solution": "_solution",
    "solve": "_solvers",
    "compare": "_bench.comparison",
    "max_batch": "_bench.max_batch",
    "report": "_bench.report",
    "freeze": "_frozen",
    "share_buffers": "_sharing",
    "verify": "_verify",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f".{_HOMES.get(name, '_api')}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
