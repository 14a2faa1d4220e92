"""The solvers. They see only a Problem, and import no torch. Importing a solver's module registers it."""

from . import auto, keep_all  # noqa: F401
from .solve import check_options, eager_cost, solve
from .task import SOLVERS

__all__ = ["SOLVERS", "check_options", "eager_cost", "solve"]
