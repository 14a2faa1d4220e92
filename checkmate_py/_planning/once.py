"""Does each solve once, for all the processes that share the cache and for all the ranks of a job."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._core import disk_cache
from .._solvers import Settings, identity_of
from .._torch.ranks import once_for_all

T = TypeVar("T")


def solved_once(
    kind: str, identity: Sequence[Any], settings: Settings, solve: Callable[[], Any], read: Callable[[Any], T | None]
) -> tuple[T | None, Any]:
    """What `read` makes of the data that `solve` gives, here or elsewhere, and that data.

    `read` gives None for data that is of no use here. Then the solve is done after all.
    """
    if (solver := identity_of(settings)) is None:
        return read(data := solve()), data
    key = disk_cache.digest(*identity, solver)

    def here() -> Any:
        with disk_cache.lock(key):
            if read(data := disk_cache.read(kind, key)) is None:
                disk_cache.write(kind, key, data := solve())
        return data

    found = read(data := once_for_all(key, here))
    return (found, data) if found is not None else (read(data := here()), data)
