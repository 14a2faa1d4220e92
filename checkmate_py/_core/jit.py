"""numba's compiler, with a disk cache wherever one can be written."""

import contextlib
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numba

from . import disk_cache


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """numba caches beside the source or in the home folder, and raises if both are read-only. Ours may not be."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        compiled, usual = numba.njit(nogil=True, **options)(function), numba.config.CACHE_DIR
        for folder in (usual, str(disk_cache.folder() / "numba")):
            numba.config.CACHE_DIR = folder
            try:
                with contextlib.suppress(RuntimeError):
                    compiled.enable_caching()
                    return compiled
            finally:
                numba.config.CACHE_DIR = usual
        _warn_once()
        return compiled

    return compile_lazily


@cache
def _warn_once() -> None:
    warnings.warn(
        "No folder for compiled kernels can be written, so each process compiles them again. "
        "Set CHECKMATE_CACHE to a folder that can be written.",
        stacklevel=1,
    )
