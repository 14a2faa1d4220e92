"""The solvers. They see only a Problem, and import no torch. Importing a solver's module registers it."""

from . import auto, baselines  # noqa: F401
from .families import keep_variants
from .kernels import WARM_UP, warm_up
from .refit import refit
from .refusal import Unsolved, unrestricted
from .settings import Settings
from .solve import check_settings, could_fit, eager_cost, eager_peak_bytes, leanest_steps, solve, solve_with
from .task import SOLVERS
from .time_limit import one_time_limit

__all__ = [
    "SOLVERS",
    "WARM_UP",
    "Settings",
    "Unsolved",
    "check_settings",
    "could_fit",
    "eager_cost",
    "eager_peak_bytes",
    "keep_variants",
    "leanest_steps",
    "one_time_limit",
    "refit",
    "solve",
    "solve_with",
    "unrestricted",
    "warm_up",
]
