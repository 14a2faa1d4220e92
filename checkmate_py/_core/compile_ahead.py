"""Fills numba's disk cache from another process, while this one does other work.

A thread would not do: numba's compiler and the tracer are both Python, and would take turns. Nothing depends on
the process. If it fails, each kernel is compiled at its first call, and any error is raised there.
"""

import atexit
import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import psutil

log = logging.getLogger("checkmate_py")

_POLL_S = 0.5
_LEAST_CORE_SHARE = 0.25

# Its low priority keeps it from disturbing the timing of ops. The lock lets one rank's process compile for all.
_SCRIPT = """
import gc, os, pkgutil, sys
gc.disable()
getattr(os, "nice", int)(19)
jobs, lock, *sys.path[:] = sys.argv[1:]
import filelock
with filelock.FileLock(lock):
    for job in jobs.split():
        pkgutil.resolve_name(job)()
os._exit(0)
"""

_processes: dict[Any, "subprocess.Popen[bytes]"] = {}


class Job(NamedTuple):
    """`run` is a module's function that calls the `kernels`."""

    run: Callable[[], None]
    kernels: Sequence[Any]


def compile_ahead(*jobs: Job) -> None:
    """Run the jobs whose kernels are not compiled yet, in one process: starting numba costs as much as three loops."""
    missing = [kernel for job in jobs for kernel in job.kernels if kernel not in _processes and _is_missing(kernel)]
    if not missing or not sys.executable or getattr(sys, "frozen", False):
        return
    lock = os.path.join(missing[0].stats.cache_path, "compile_ahead.lock")
    names = [f"{run.__module__}:{run.__name__}" for run, kernels in jobs if any(each in missing for each in kernels)]
    command = [sys.executable, "-c", _SCRIPT, " ".join(names), lock, *map(str, sys.path)]
    quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    try:
        _processes.update(dict.fromkeys(missing, subprocess.Popen(command, **quiet)))
    except OSError as error:
        log.debug("Cannot compile in the background: %s", error)


def wait_for(kernel: Any) -> None:
    """Until the kernel is in the cache or its process ends. On a busy machine that one starves, and is given up."""
    process = _processes.get(kernel)
    if process is None or process.poll() is not None:
        return
    with contextlib.suppress(psutil.Error):
        watched = psutil.Process(process.pid)
        watched.cpu_percent()
        while _is_missing(kernel):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_S)
                return
            if watched.cpu_percent() < 100 * _LEAST_CORE_SHARE:
                return _stop(process)


def _is_missing(kernel: Any) -> bool:
    """From memory, and from a cache that could hold it."""
    if not hasattr(kernel, "stats") or kernel.signatures or kernel.stats.cache_path is None:
        return False
    return not kernel._cache._cache_file._load_index()


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """numba's files appear whole or not at all."""
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_POLL_S)


@atexit.register
def _stop_all() -> None:
    for process in set(_processes.values()):
        _stop(process)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_processes.clear)
