"""Says when a solve that was stored on disk may stand in for a new one."""

from pathlib import Path

from .._core import disk_cache
from . import auto, baselines  # noqa: F401
from .settings import Settings
from .task import SOLVERS

_SHIPPED = dict(SOLVERS)
_SOURCE = disk_cache.digest([path.read_text("utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))])


def identity_of(settings: Settings) -> str | None:
    """A digest of the settings and of the solvers' code. None if the solve must be done each time.

    Nothing tells whether a user's function, or anything that it calls, has changed.
    """
    is_shipped = settings.solver in _SHIPPED and SOLVERS[settings.solver] is _SHIPPED[settings.solver]
    return disk_cache.digest(_SOURCE, repr(settings)) if is_shipped and not settings.write_model else None
