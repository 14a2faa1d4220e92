"""The disk cache of profiles and schedules.

An entry is one file, named by a digest of all that it depends on, and replaced atomically. A stale entry is
therefore never found, and processes can share the folder.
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

from .errors import CheckmateError
from .files import read_data, write_data


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def folder() -> Path:
    return Path(os.environ.get("CHECKMATE_CACHE") or platformdirs.user_cache_dir("checkmate_py")).expanduser()


def read(kind: str, key: str) -> Any:
    """The stored data, or None if it is missing or damaged."""
    try:
        entry = read_data(folder() / kind / f"{key}.json")
    except CheckmateError:
        return None
    whole = isinstance(entry, dict) and entry.get("checksum") == digest(key, entry.get("data"))
    return entry["data"] if whole else None


def write(kind: str, key: str, data: Any) -> None:
    try:
        (folder() / kind).mkdir(parents=True, exist_ok=True)
        write_data(folder() / kind / f"{key}.json", {"checksum": digest(key, data), "data": data}, durable=False)
    except (OSError, CheckmateError):
        _warn_unwritable()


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
