"""Plain data in JSON and pickle files: bounded reading that runs no code, and writing."""

import io
import json
import os
import pickle
import pickletools
import re
from pathlib import Path
from typing import Any, NoReturn

from .errors import CheckmateError, brief
from .paths import PathLike, as_path, suffix_of, write_bytes

MAX_FILE_BYTES = 256 * 2**20
MAX_NESTING = 32
# A list or an object takes about 100 bytes of memory, and as little as one in a file. The shortest that a real file
# has many of is a step, `["",""],`.
MAX_CONTAINERS, BYTES_PER_CONTAINER = 4_000_000, 8
NO_MEMORY = "its data does not fit in the memory that this process may use; allow more, or use a smaller file"

_TOO_DEEP = f"its data is nested deeper than the limit of {MAX_NESTING}"
_CHUNK = 2**20
_CONTAINER_OPCODES = {"EMPTY_LIST", "EMPTY_DICT", "LIST", "DICT"}
_PLAIN_OPCODE = re.compile(
    r"PROTO|FRAME|STOP|MARK|MEMOIZE|(LONG_)?(BIN)?(PUT|GET)|NONE|NEWTRUE|NEWFALSE|(BIN)?INT[12]?|LONG1?|(BIN)?FLOAT"
    r"|(SHORT_)?(BIN)?UNICODE8?|(EMPTY_)?(LIST|DICT)|APPENDS?|SETITEMS?"
)
_PLAIN_OPCODES = {opcode.name for opcode in pickletools.opcodes if _PLAIN_OPCODE.fullmatch(opcode.name)}


def read_data(path: PathLike) -> Any:
    """The data in a JSON file, or in a pickle of what JSON could hold. The content says which it is."""
    path = as_path(path)
    try:
        raw = _read_bytes(path)
        if not raw or raw.isspace():
            raise CheckmateError("it is empty; write it again")
        # Pickles before protocol 2 have no header.
        is_pickle = raw.startswith(pickle.PROTO) or (path.suffix.lower() == ".pkl" and raw[:1] in b"(}]c")
        data = _from_pickle(raw) if is_pickle else _from_json(raw)
        _check_nesting(data, most_items=16 * len(raw))
        return data
    except OSError as error:
        raise CheckmateError(f"Cannot read {path}: {error.strerror}.") from error
    except MemoryError:
        raise CheckmateError(f"Cannot read {path}: {NO_MEMORY}.") from None
    except CheckmateError as error:
        raise CheckmateError(f"Cannot read {path}: {error}.") from None


def _read_bytes(path: Path) -> bytes:
    """A pipe has no size, and `read` allocates all that it is asked for."""
    with path.open("rb") as file:
        if (size := os.fstat(file.fileno()).st_size) <= MAX_FILE_BYTES:
            chunks = [file.read(size)]
            size = len(chunks[0])
            while size <= MAX_FILE_BYTES and (chunk := file.read(io.DEFAULT_BUFFER_SIZE)):
                chunks.append(chunk)
                size += len(chunk)
    if size > MAX_FILE_BYTES:
        raise CheckmateError(f"it is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return b"".join(chunks)


def _from_json(raw: bytes) -> Any:
    try:
        text = raw.decode(json.detect_encoding(raw), "surrogatepass")
        if len(text) > MAX_CONTAINERS:
            _check_density(_count_containers(text), len(text))
        return json.loads(text, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise CheckmateError(_TOO_DEEP) from None
    except ValueError as error:
        raise CheckmateError(f"it is truncated, damaged or not JSON ({error}); write it again") from None


def _count_containers(text: str) -> int:
    """The opening brackets outside quotes."""
    plain, count, is_quoted = text.replace("\\\\", "").replace('\\"', ""), 0, 0
    for at in range(0, len(plain), _CHUNK):
        parts = plain[at : at + _CHUNK].split('"')
        outside = "".join(parts[is_quoted::2])
        count, is_quoted = count + outside.count("[") + outside.count("{"), (is_quoted + len(parts) - 1) % 2
    return count


def _check_density(containers: int, length: int) -> None:
    if containers > MAX_CONTAINERS and containers * BYTES_PER_CONTAINER > length:
        raise CheckmateError(
            f"it has over {MAX_CONTAINERS:,} lists and objects, and past that the limit is one for every "
            f"{BYTES_PER_CONTAINER} bytes, which no problem or schedule reaches; check that it is the right file"
        )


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
    containers = 0
    try:
        for opcode, argument, position in pickletools.genops(raw):
            if opcode.name in _CONTAINER_OPCODES:
                containers += 1
                _check_density(containers, position or 0)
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
    if suffix_of(path) == ".pkl":
        write_bytes(path, pickle.dumps(data, protocol=4), durable)
    else:
        write_bytes(path, json.dumps(data, allow_nan=False, separators=(",", ":")).encode() + b"\n", durable)
