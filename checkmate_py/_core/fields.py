"""Typed access to data from a file or a caller, with errors that say where the fault is."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

from .budget import MAX_BYTES
from .errors import CheckmateError, brief
from .files import NO_MEMORY, read_data
from .paths import PathLike

T = TypeVar("T")

_REQUIRED: Any = object()
_MAX_FIGURE = 1e100  # sums of such figures stay finite


class Fields:
    """One JSON object. `where` names it in errors."""

    def __init__(self, data: Any, where: str) -> None:
        if not isinstance(data, dict):
            raise CheckmateError(f"{where} must be an object, found {brief(data)}.")
        self.data, self.where = data, where

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.data.get(key)
        if value is None and default is _REQUIRED:
            raise CheckmateError(f"{self.where} has no {brief(key)}.")
        return default if value is None else value

    def _refuse(self, key: str, expected: str) -> NoReturn:
        raise CheckmateError(f"{self.where}: {brief(key)} must be {expected}, found {brief(self.data[key])}.")

    def text(self, key: str, default: str = _REQUIRED) -> str:
        value = self.get(key, default)
        return value if isinstance(value, str) else self._refuse(key, "text")

    def flag(self, key: str) -> bool:
        value = self.get(key, False)
        return value if isinstance(value, bool) else self._refuse(key, "true or false")

    def figure(self, key: str, default: float = _REQUIRED) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value <= _MAX_FIGURE:
            self._refuse(key, "a finite number that is not negative")
        return float(value)

    def count(self, key: str, default: int = _REQUIRED) -> int:
        value = self.get(key, default)
        return int(value) if _is_count(value) else self._refuse(key, "a whole number from 0 to 2**60")

    def items(self, key: str, default: list[Any] = _REQUIRED) -> list[Any]:
        value = self.get(key, default)
        return value if isinstance(value, list) else self._refuse(key, "a list")

    def counts(self, key: str) -> tuple[int, ...]:
        value = self.items(key)
        return tuple(map(int, value)) if all(map(_is_count, value)) else self._refuse(key, "a list of whole numbers")

    def names(self, key: str, default: list[str] = _REQUIRED) -> tuple[str, ...]:
        """A list of names, without repeats."""
        value = self.items(key, default)
        if not all(isinstance(name, str) for name in value):
            self._refuse(key, "a list of names")
        return tuple(dict.fromkeys(value))

    def check_format(self, name: str, newest: int) -> None:
        found = self.data.get("format")
        if found != name:
            raise CheckmateError(f"Expected the format {name!r}, found {brief(found)}. Is this the right file?")
        version = self.count("version")
        if version > newest:
            raise CheckmateError(
                f"The {name} has format version {version}, newer than the {newest} that this release reads. "
                "Upgrade checkmate_py."
            )
        if version < 1:
            self._refuse("version", "1 or more")


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= MAX_BYTES and value == int(value)


def read_names(value: object, option: str) -> tuple[str, ...]:
    """A caller's one name, or several."""
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(name, str) for name in names):
        raise CheckmateError(f"`{option}` must be a list of names, found {brief(value)}.")
    return tuple(map(str, names))


def read_flag(value: Any, option: str) -> bool:
    with contextlib.suppress(TypeError):
        if value in {True, False, None}:
            return bool(value)
    raise CheckmateError(f"`{option}` must be True or False, found {brief(value)}.")


def read_as(path: PathLike, parse: Callable[[Any], T]) -> T:
    """Read and parse a file, and name it in any refusal."""
    data = read_data(path)
    try:
        return parse(data)
    except MemoryError:
        del data
        raise CheckmateError(f"Cannot read {path}: {NO_MEMORY}.") from None
    except CheckmateError as error:
        raise CheckmateError(f"{path}: {error}") from None
