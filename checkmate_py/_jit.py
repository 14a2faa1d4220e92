"""numba's compiler, with a disk cache wherever one can be written."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba

from . import _cache


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """numba caches beside the source or in the home folder, and raises if both are read-only. Ours may not be."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        compiled, usual = numba.njit(nogil=True, **options)(function), numba.config.CACHE_DIR
        for folder in (usual, str(_cache.folder() / "numba")):
            numba.config.CACHE_DIR = folder
            try:
                with contextlib.suppress(RuntimeError):
                    compiled.enable_caching()
                    return compiled
            finally:
                numba.config.CACHE_DIR = usual
        _cache.warn_unwritable()
        return compiled

    return compile_lazily
