"""Plain data in JSON and pickle files: bounded reading that runs no code, and atomic writing."""

import contextlib
import io
import json
import os
import pickle
import pickletools
import re
import shutil
import uuid
from pathlib import Path
from typing import Any, NoReturn

from .errors import CheckmateError, brief

MAX_FILE_BYTES = 256 * 2**20
MAX_NESTING = 32

PathLike = str | os.PathLike[str]

_TOO_DEEP = f"its data is nested deeper than the limit of {MAX_NESTING}"
_PLAIN_OPCODE = re.compile(
    r"PROTO|FRAME|STOP|MARK|MEMOIZE|(LONG_)?(BIN)?(PUT|GET)|NONE|NEWTRUE|NEWFALSE|(BIN)?INT[12]?|LONG1?|(BIN)?FLOAT"
    r"|(SHORT_)?(BIN)?UNICODE8?|(EMPTY_)?(LIST|DICT)|APPENDS?|SETITEMS?"
)
_PLAIN_OPCODES = {opcode.name for opcode in pickletools.opcodes if _PLAIN_OPCODE.fullmatch(opcode.name)}


def read_data(path: PathLike) -> Any:
    """The data in a JSON file, or in a pickle of what JSON could hold. The content says which it is."""
    path = _as_path(path)
    try:
        with path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            raw = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
        if too_large or len(raw) > MAX_FILE_BYTES:
            raise CheckmateError(f"it is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        if not raw.strip():
            raise CheckmateError("it is empty; write it again")
        # Pickles before protocol 2 have no header.
        is_pickle = raw.startswith(pickle.PROTO) or (path.suffix.lower() == ".pkl" and raw[:1] in b"(}]c")
        data = _from_pickle(raw) if is_pickle else _from_json(raw)
        _check_nesting(data, most_items=16 * len(raw))
        return data
    except OSError as error:
        raise CheckmateError(f"Cannot read {path}: {error.strerror}.") from error
    except CheckmateError as error:
        raise CheckmateError(f"Cannot read {path}: {error}.") from None


def _from_json(raw: bytes) -> Any:
    try:
        return json.loads(raw, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise CheckmateError(_TOO_DEEP) from None
    except ValueError as error:
        raise CheckmateError(f"it is truncated, damaged or not JSON ({error}); write it again") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise CheckmateError(f"the key {brief(key)} appears twice in one object; keep one")
        result[key] = value
    return result


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise CheckmateError("the pickle names a class or function")


def _from_pickle(raw: bytes) -> Any:
    try:
        for opcode, argument, _ in pickletools.genops(raw):
            if opcode.name not in _PLAIN_OPCODES:
                raise CheckmateError(
                    f"the pickle holds code or objects (opcode {opcode.name}), which are never loaded; "
                    "only dicts, lists, text and numbers are, as `save` writes them"
                )
            if opcode.name.endswith("PUT") and int(argument or 0) > len(raw):  # the unpickler would allocate that many
                raise ValueError("a memo index is out of range")
        return _PlainUnpickler(io.BytesIO(raw)).load()
    except (ValueError, EOFError, pickle.UnpicklingError, LookupError, TypeError, AttributeError, OverflowError) as e:
        raise CheckmateError(f"the pickle is truncated or damaged ({e}); write it again") from None


def _check_nesting(data: Any, most_items: int) -> None:
    """`most_items` is for pickles. They can share containers, so a small one can stand for endless data."""
    level = [data]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return
        most_items -= sum(map(len, containers))
        if most_items < 0:
            raise CheckmateError("the pickle repeats its own parts too often to be a real file")
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    raise CheckmateError(_TOO_DEEP)


def write_data(path: PathLike, data: Any, durable: bool = True) -> None:
    """Write a pickle if the name ends in .pkl, and JSON otherwise."""
    if _as_path(path).suffix.lower() == ".pkl":
        write_bytes(path, pickle.dumps(data, protocol=4), durable)
    else:
        write_bytes(path, json.dumps(data, allow_nan=False, separators=(",", ":")).encode() + b"\n", durable)


def write_bytes(path: PathLike, raw: bytes, durable: bool = True) -> None:
    """A failure leaves an existing file whole."""
    path = _as_path(path)
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            path.write_bytes(raw)
        else:
            _replace(path.resolve(), raw, durable)
    except OSError as error:
        raise CheckmateError(f"Cannot write {path}: {error.strerror}.") from error


def _replace(path: Path, raw: bytes, durable: bool) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(raw)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: PathLike) -> None:
    """Refuse an output path before the long work, not after it."""
    path = _as_path(path)
    if path.is_dir():
        raise CheckmateError(f"Cannot write {path}: it is a folder. Name a file.")
    if not path.parent.is_dir():
        raise CheckmateError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CheckmateError(f"Cannot write {path}: permission denied.")


def _as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise CheckmateError(f"Expected a file's path, found {brief(path)}.")
    return Path(path).expanduser()
