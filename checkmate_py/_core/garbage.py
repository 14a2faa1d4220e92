"""Spares work that makes millions of small objects from Python's full collections."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_NEVER = 2**30
_lock = threading.Lock()


@contextlib.contextmanager
def only_young_collections() -> Iterator[None]:
    """A full one goes through all of torch's and transformers' objects, which takes a fifth of a trace's time.

    The setting is the whole process's, so the first to come in puts it back.
    """
    with _lock:
        young, middle, old = gc.get_threshold()
        gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:
            with _lock:
                gc.set_threshold(*gc.get_threshold()[:2], old)
