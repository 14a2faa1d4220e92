"""Checks paths, and writes files atomically."""

import contextlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path

from .errors import CheckmateError, brief

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    with contextlib.suppress(UnicodeError):
        if isinstance(text, str) and text and b"\0" not in os.fsencode(text):
            return Path(os.path.expanduser(text))
    raise CheckmateError(f"Expected a file's path, found {brief(path)}.")


def suffix_of(path: PathLike) -> str:
    return as_path(path).suffix.lower()


def write_bytes(path: PathLike, raw: bytes, durable: bool = True) -> None:
    """A failure leaves an existing file whole."""
    with _writing(path) as (target, found):
        if found and not stat.S_ISREG(found.st_mode):  # a pipe or a device must not be replaced
            target.write_bytes(raw)
            return
        with _draft(target := target.resolve(), raw, durable) as draft:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            draft.replace(target)


def check_writable(path: PathLike) -> None:
    """Refuse an output before the long work, and not after it. This goes as far as a write can without replacing it."""
    with _writing(path) as (target, found):
        if (found and stat.S_ISDIR(found.st_mode)) or os.fspath(path).endswith(("/", os.sep)):
            raise CheckmateError(f"Cannot write {path}: it is a folder. Name a file.")
        if found and (stat.S_ISSOCK(found.st_mode) or not os.access(target, os.W_OK)):
            raise CheckmateError(f"Cannot write {path}: permission denied. Choose another name.")
        if found and not stat.S_ISREG(found.st_mode):
            return
        folder = (target := target.resolve()).parent
        if not folder.is_dir():
            raise CheckmateError(f"Cannot write {path}: the folder {folder} does not exist. Create it first.")
        shared = folder.stat()
        if found and shared.st_mode & stat.S_ISVTX and os.geteuid() not in (0, found.st_uid, shared.st_uid):
            raise CheckmateError(f"Cannot write {path}: only its owner may replace it. Choose another name.")
        with _draft(target, b"\n", durable=False):
            pass


def is_same_file(first: PathLike, second: PathLike) -> bool:
    """By any link or spelling, and whether or not it exists yet. Writing to a pipe or a device destroys nothing."""
    one, other = as_path(first), as_path(second)
    try:
        return one.samefile(other) and one.is_file()
    except OSError:
        return os.path.normcase(os.path.realpath(one)) == os.path.normcase(os.path.realpath(other))


@contextlib.contextmanager
def _writing(path: PathLike) -> Iterator[tuple[Path, os.stat_result | None]]:
    """The path, and what is there now."""
    target, found = as_path(path), None
    try:
        with contextlib.suppress(FileNotFoundError):
            found = target.stat()
        yield target, found
    except OSError as error:
        raise CheckmateError(f"Cannot write {target}: {error.strerror}. Choose another name or folder.") from error


@contextlib.contextmanager
def _draft(target: Path, raw: bytes, durable: bool) -> Iterator[Path]:
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(raw)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)
