"""Keeps the disk cache within its size, and removes what killed processes left in it.

The folder may hold other things. So a file is removed only if its place, its name and its first bytes are the cache's.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

BLOCK_BYTES = 4096
LEFT_AFTER_S = 600  # no living process takes this long over a draft

_ENTRY = re.compile(r"[0-9a-f]{32}\.json")
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp")
_LOCK = re.compile(r"[0-9a-f]{32}")
_HEAD = b'{"checksum":"'


def disk_bytes(size: int) -> int:
    """Most entries are far smaller than the block that each takes."""
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


def evict(folders: Iterable[Path], most_bytes: int) -> None:
    """Removes old drafts, and the entries that were used least recently until the rest take `most_bytes`."""
    entries = []
    for file, status in (found for folder in folders for found in _files(folder)):
        if _ENTRY.fullmatch(file.name):
            entries.append((status.st_mtime_ns, file.path, disk_bytes(status.st_size)))
        elif _DRAFT.fullmatch(file.name) and _is_left(status):
            _remove_if_ours(file.path, may_be_cut=True)
    kept_bytes = 0
    for _, path, size in sorted(entries, reverse=True):
        if size <= most_bytes:  # one that cannot fit must not drive out all the others
            kept_bytes += size
        if max(kept_bytes, size) > most_bytes:
            _remove_if_ours(path)


def remove_idle_locks(folder: Path) -> None:
    """At worst a process locks a file just as it goes, and repeats work that another is doing."""
    for file, status in _files(folder):
        if _LOCK.fullmatch(file.name) and not status.st_size and _is_left(status):
            with contextlib.suppress(OSError), filelock.FileLock(file.path, timeout=0):  # a Timeout is an OSError
                os.unlink(file.path)


def _files(folder: Path) -> Iterator[tuple[os.DirEntry[str], os.stat_result]]:
    """Other processes add and remove files meanwhile."""
    with contextlib.suppress(OSError), os.scandir(folder) as files:
        for file in files:
            with contextlib.suppress(OSError):
                if file.is_file(follow_symlinks=False):
                    yield file, file.stat()


def _is_left(status: os.stat_result) -> bool:
    return time.time() - status.st_mtime > LEFT_AFTER_S


def _remove_if_ours(path: str, may_be_cut: bool = False) -> None:
    with contextlib.suppress(OSError):
        with open(path, "rb") as file:
            head = file.read(len(_HEAD))
        if head == _HEAD or (may_be_cut and _HEAD.startswith(head)):
            os.unlink(path)
