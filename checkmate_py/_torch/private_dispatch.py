"""The uses of the dispatcher's private keys."""

import contextlib
from collections.abc import Iterator

import torch

_KEYS = torch._C.DispatchKey


@contextlib.contextmanager
def resolving_conjugates() -> Iterator[None]:
    """In a dispatch mode, the conjugate and negative views that a kernel makes for itself are read as plain ones."""
    guard = torch._C._SetExcludeDispatchKeyGuard
    with guard(_KEYS.Conjugate, False), guard(_KEYS.Negative, False):
        yield
