"""The fastest way to train a PyTorch model within a memory budget.

    model = checkmate_py.optimize(model, budget="8GiB")

Names are loaded on first use, so that problems can be solved and schedules read without importing torch.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _old_paths
from ._core.errors import BudgetTooSmall, CheckmateError
from ._core.version import __version__ as __version__

if _TYPE_CHECKING:
    from ._core.problem import Op, Problem, Step, Variant, load_problem
    from ._core.schedule import Schedule, load
    from ._core.simulator import simulate
    from ._core.solution import Solution
    from ._frontend.api import extract, generated_code, optimize, plan, restore, schedules
    from ._frontend.frozen import freeze
    from ._frontend.verify import verify
    from ._sharing import share_buffers
    from ._solvers import solve
    from ._studies.comparison import compare
    from ._studies.max_batch import max_batch
    from ._studies.report import report

__all__ = [
    "BudgetTooSmall", "CheckmateError", "Op", "Problem", "Schedule", "Solution", "Step", "Variant", "compare",
    "extract", "freeze", "generated_code", "load", "load_problem", "max_batch", "optimize", "plan", "report", "restore",
    "schedules", "share_buffers", "simulate", "solve", "verify",
]  # fmt: skip

_HOMES = {
    "Op": "_core.problem",
    "Problem": "_core.problem",
    "Step": "_core.problem",
    "Variant": "_core.problem",
    "load_problem": "_core.problem",
    "Schedule": "_core.schedule",
    "load": "_core.schedule",
    "simulate": "_core.simulator",
    "Solution": "_core.solution",
    "solve": "_solvers",
    "share_buffers": "_sharing",
    "freeze": "_frontend.frozen",
    "verify": "_frontend.verify",
    "compare": "_studies.comparison",
    "max_batch": "_studies.max_batch",
    "report": "_studies.report",
}

_old_paths.register()


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f".{_HOMES.get(name, '_frontend.api')}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
