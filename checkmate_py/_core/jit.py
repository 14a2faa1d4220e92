"""numba's compiler, with a disk cache wherever one can be written."""

import contextlib
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock

from . import disk_cache
from .compile_ahead import wait_for
from .progress import phase


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def compile_lazily(function: Callable[..., Any]) -> Any:
        kernel = numba.njit(nogil=True, no_cfunc_wrapper=True, **options)(function)
        if not numba.config.DISABLE_JIT:
            _enable_caching(kernel)
            _compile_once(kernel)
        return kernel

    return compile_lazily


def _enable_caching(kernel: Any) -> None:
    """numba caches beside the source or in the home folder, and raises if both are read-only. Ours may not be."""
    usual = numba.config.CACHE_DIR
    for folder in (usual, str(disk_cache.folder() / "numba")):
        numba.config.CACHE_DIR = folder
        try:
            with contextlib.suppress(RuntimeError):
                kernel.enable_caching()
                kernel._cache._cache_file._source_stamp = _stamp(Path(kernel.py_func.__code__.co_filename).parent)
                return
        finally:
            numba.config.CACHE_DIR = usual
    _warn_once()


@cache
def _stamp(folder: Path) -> str:
    """numba looks only at the kernel's own file. After an upgrade it would go on using old code from the others."""
    return disk_cache.digest([path.read_text("utf-8") for path in sorted(folder.glob("*.py"))])


def _compile_once(kernel: Any) -> None:
    """The kernel's first call waits for a process that is compiling it already, and says what it waits for."""
    compile_here = kernel.compile

    def compile(signature: Any) -> Any:
        with global_compiler_lock, phase("Compiling kernels, once after installation"):
            wait_for(kernel)
            return compile_here(signature)

    kernel.compile = compile


@cache
def _warn_once() -> None:
    warnings.warn(
        "No folder for compiled kernels can be written, so each process compiles them again. "
        "Set CHECKMATE_CACHE to a folder that can be written.",
        stacklevel=1,
    )
