"""The disk cache of profiles and schedules.

An entry is one file, named by a digest of all that it depends on, and replaced atomically. A stale entry is
therefore never found, and processes can share the folder. A file's time of change is that of its last use.
"""

import contextlib
import hashlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from .budget import parse_size
from .errors import CheckmateError
from .eviction import BLOCK_BYTES, disk_bytes, evict, remove_idle_locks
from .files import read_data, write_data

KINDS = ("profiles", "workspaces", "schedules", "solutions", "comparisons")

_SIZE_VARIABLE, _DEFAULT_SIZE = "CHECKMATE_CACHE_SIZE", "256MiB"
_SWEEPS = 8  # for each time that a process fills the cache

_room_bytes: dict[tuple[Path, int], int] = {}  # what this process may write before it sweeps, by folder and limit


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def folder() -> Path:
    return Path(os.environ.get("CHECKMATE_CACHE") or platformdirs.user_cache_dir("checkmate_py")).expanduser()


def limit_bytes() -> int:
    limit = parse_size(os.environ.get(_SIZE_VARIABLE) or _DEFAULT_SIZE, _SIZE_VARIABLE)
    if 0 < limit < BLOCK_BYTES:
        raise CheckmateError(f"{_SIZE_VARIABLE} is {limit} bytes, too few for one entry. Add a unit, as in {limit}MiB.")
    return limit


def read(kind: str, key: str) -> Any:
    """The stored data, or None if it is missing or damaged."""
    path = folder() / kind / f"{key}.json"
    try:
        entry = read_data(path)
    except CheckmateError:
        return None
    if not isinstance(entry, dict) or entry.get("checksum") != digest(key, entry.get("data")):
        return None
    with contextlib.suppress(OSError):  # a cache that cannot be written can still be read
        os.utime(path)
    return entry["data"]


def write(kind: str, key: str, data: Any) -> None:
    path, limit = folder() / kind / f"{key}.json", limit_bytes()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_data(path, {"checksum": digest(key, data), "data": data}, durable=False)
    except (OSError, CheckmateError):
        _warn_unwritable()
        return
    with contextlib.suppress(FileNotFoundError):  # another process has swept it away
        _count(disk_bytes(path.stat().st_size), limit)


def _count(written_bytes: int, limit: int) -> None:
    """A process sweeps at its first write, and again when it has filled the room that its last sweep made."""
    place = folder(), limit
    _room_bytes[place] = _room_bytes.get(place, 0) - written_bytes
    if _room_bytes[place] < 0:
        _room_bytes[place] = limit // _SWEEPS
        evict((folder() / kind for kind in KINDS), limit - limit // _SWEEPS)
        remove_idle_locks(folder() / "locks")


@contextlib.contextmanager
def lock(key: str) -> Iterator[None]:
    """Let one process do the work for `key` while others wait for its result."""
    with contextlib.ExitStack() as stack:
        try:
            (folder() / "locks").mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder() / "locks" / key))
        except OSError:
            _warn_unwritable()
        yield


def _warn_unwritable() -> None:
    warnings.warn(
        f"Cannot write to the cache {folder()}, so the next run will plan again. "
        "Set CHECKMATE_CACHE to a folder that can be written.",
        stacklevel=1,
    )
