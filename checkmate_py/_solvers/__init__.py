"""The solvers. They see only a Problem, and import no torch. Importing a solver's module registers it."""

from . import auto, baselines  # noqa: F401
from .answers import as_schedule, load_steps
from .families import keep_variants
from .identity import identity_of
from .kernels import WARM_UP, warm_up
from .own import is_own
from .refit import refit
from .refusal import Unsolved, unrestricted
from .settings import Settings
from .solve import (
    check_settings,
    could_fit,
    eager_cost,
    eager_peak_bytes,
    leanest_steps,
    solve,
    solve_with,
    warn_if_fallback,
)
from .task import SOLVERS
from .time_limit import one_time_limit

__all__ = [
    "SOLVERS",
    "WARM_UP",
    "Settings",
    "Unsolved",
    "as_schedule",
    "check_settings",
    "could_fit",
    "eager_cost",
    "eager_peak_bytes",
    "identity_of",
    "is_own",
    "keep_variants",
    "leanest_steps",
    "load_steps",
    "one_time_limit",
    "refit",
    "solve",
    "solve_with",
    "unrestricted",
    "warm_up",
    "warn_if_fallback",
]
