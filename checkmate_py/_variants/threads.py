"""Shares a compiled kernel's work among PyTorch's own OpenMP threads.

A pool of Python threads gains nothing, because OpenMP's threads spin on the cores between ops. numba's `parallel`
changes OpenMP's thread count for the whole process, and aborts on some builds if two threads use it at once.
"""

import ctypes
from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import pairwise

import torch

from .._torch import private

_LEAST_PART_BYTES = 2**21  # a smaller part does not pay for waking a thread
_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _on_every_thread() -> Callable[..., None] | None:
    """What `#pragma omp parallel` compiles to, in the runtime that PyTorch is linked to. Not all builds have one."""
    entry = getattr(ctypes.CDLL(private.LIBRARY_PATH), "GOMP_parallel", None)
    if entry is not None:
        entry.argtypes, entry.restype = (_Work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return entry


def parts(rows: int, multiple: int, nbytes: int) -> list[slice]:
    """Even runs of rows that each start at a multiple, at most one for each thread."""
    groups = rows // multiple
    count = max(1, min(torch.get_num_threads() if _on_every_thread() else 1, groups, nbytes // _LEAST_PART_BYTES))
    return [slice(*ends) for ends in pairwise(groups * at // count * multiple for at in range(count + 1))]


def run_all(tasks: list[Callable[[], None]]) -> None:
    """The tasks run side by side if they release the GIL."""
    waiting, errors = deque(tasks), list[BaseException]()

    def work(_: object = None) -> None:
        try:
            while task := _take(waiting):
                task()
        except BaseException as error:  # ctypes would drop it, Ctrl-C included
            errors.append(error)

    if len(tasks) > 1 and (start := _on_every_thread()):
        start(_Work(work), None, torch.get_num_threads(), 0)
    work()
    if errors:
        raise errors[0]


def _take(waiting: deque[Callable[[], None]]) -> Callable[[], None] | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
