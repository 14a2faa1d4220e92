"""The module paths under which released versions pickled their classes, as `torch.save(optimized_model)` does.

A class that users can pickle gets a line here when it moves. It must also keep the attributes that it was stored with.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

_MOVED = {
    "_budget": "_core.budget",
    "_errors": "_core.errors",
    "_problem": "_core.problem",
    "_schedule": "_core.schedule",
    "_simulator": "_core.simulator",
    "_solution": "_core.solution",
    "_planner": "_planning.planner",
    "_search": "_planning.search",
    "_api": "_frontend.api",
    "_frozen": "_frontend.frozen",
    "_planned": "_frontend.planned",
    "_verify": "_frontend.verify",
    "_bench": "_studies",
    **{
        f"_bench.{name}": f"_studies.{name}"
        for name in ("analysis", "comparison", "max_batch", "plotting", "report", "table")
    },
}


def _forward(path: str, name: str) -> object:
    """Python and libraries look at every module's special names, which must not load torch."""
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(import_module(f".{path}", __package__), name)


def register() -> None:
    for old, new in _MOVED.items():
        stand_in = sys.modules[f"{__package__}.{old}"] = ModuleType(f"{__package__}.{old}")
        vars(stand_in)["__getattr__"] = partial(_forward, new)
