"""Budgets and sizes as people type and read them. Every conversion of units is here."""

import logging
import math
import numbers
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from .errors import CheckmateError, brief

MAX_BYTES = 2**60

_PREFIXES = "kmgt"
_SIZE = re.compile(r"((?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:e[+-]?\d{1,2})?)\s*(?:(%)|([kmgt])(i?)b?|(b|bytes?))?")
# A bare float above this is more likely a mistyped percentage or a count of gigabytes than a share.
_LARGEST_BARE_SHARE = 4
_SMALLEST_BARE_BYTES = 1024
_PERCENTAGES = range(2, 101)  # a budget of 1 is how people ask for the smallest
_MISSING_UNIT = 1000  # a number below this, and this many times too small, has lost its unit


@dataclass(frozen=True)
class Budget:
    """A budget as it was asked for. `amount` is the bytes or the share. "low" is what `freeze` asks for."""

    kind: Literal["bytes", "share", "min", "low", "auto"]
    amount: float = 0

    def in_bytes(self, eager_peak_bytes: int) -> int | None:
        """The limit for a solver, or None for the least memory that it can find."""
        if self.kind == "auto":
            raise CheckmateError("The budget 'auto' needs a device to ask. For a problem, give bytes or a share.")
        if self.kind == "min":
            return None
        return min(int(self.amount * eager_peak_bytes if self.kind == "share" else self.amount), MAX_BYTES)


def parse_budget(budget: object) -> Budget:
    """Read bytes, a size, a share of eager's peak, "min" or "auto"."""
    word = budget.strip().lower() if isinstance(budget, str) else None
    if word == "min":
        return Budget("min")
    if word == "auto":
        return Budget("auto")
    parsed = _amount(budget)
    if parsed is None or parsed.amount <= 0:
        raise CheckmateError(
            f"Cannot read the budget {brief(budget)}. {_why_unread(budget, '%', 'GiB')}Give a positive number of bytes "
            "(600000000), a size ('8GiB', '500M'), a share of eager's peak ('40%', 0.4), 'min' or 'auto'."
        )
    return parsed


def parse_size(size: object, what: str) -> int:
    """Read bytes or a size. Zero is allowed."""
    parsed = _amount(size)
    if parsed is None or parsed.amount < 0 or (parsed.kind == "share" and parsed.amount):
        raise CheckmateError(
            f"Cannot read {what} {brief(size)}. {_why_unread(size, 'GiB')}Give bytes (1000000) or a size ('64MiB')."
        )
    return int(parsed.amount)


def _why_unread(value: object, *units: str) -> str:
    text = str(value).strip() if isinstance(value, str | float) else ""
    if re.search(r"\d,\d", text):
        return "Write decimals with a point (1.5GB), and thousands without a comma. "
    if re.fullmatch(r"\d{1,4}\.\d{0,6}", text) and (number := float(text)):
        return f"It needs a unit, as in {' or '.join(repr(f'{number:g}{unit}') for unit in units)}. "
    return ""


def is_like_a_percentage(nbytes: int) -> bool:
    return nbytes in _PERCENTAGES


def warn_if_like_a_percentage(budget: Budget) -> None:
    """For a model, whose refusal comes only after it has been measured."""
    if budget.kind == "bytes" and is_like_a_percentage(nbytes := int(budget.amount)):
        logging.getLogger("checkmate_py").warning("The budget is %d bytes. %s", nbytes, unit_hint(nbytes, 0))


def unit_hint(nbytes: int, needed_bytes: int, takes_shares: bool = True) -> str:
    """A sentence for an amount that is too small, if it may have been typed without its unit."""
    size = f"'{nbytes}{'GiB' if nbytes <= _PERCENTAGES[-1] else 'MiB'}'"
    if takes_shares and is_like_a_percentage(nbytes):
        return f"A plain number is bytes: write '{nbytes}%' for a share of eager's peak, or {size} for a size."
    if is_like_a_percentage(nbytes) or 1 < nbytes < min(_MISSING_UNIT, needed_bytes / _MISSING_UNIT):
        return f"A plain number is bytes: write {size} for a size."
    return ""


def _amount(value: object) -> Budget | None:
    if isinstance(value, bool):
        return None
    if isinstance(value, numbers.Integral):
        return Budget("bytes", min(int(value), MAX_BYTES))
    if isinstance(value, numbers.Real):
        return _bare_float(float(value))
    match = _SIZE.fullmatch(value.strip().lower().replace("_", "")) if isinstance(value, str) else None
    if match is None:
        return None
    number, percent, prefix, binary, in_bytes = match.groups()
    if percent:
        return Budget("share", float(number) / 100)
    if prefix or in_bytes or number.isdigit():
        unit = (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
        return Budget("bytes", min(int(Fraction(number) * unit), MAX_BYTES))
    return _bare_float(float(number))


def _bare_float(number: float) -> Budget | None:
    if number <= _LARGEST_BARE_SHARE:
        return Budget("share", number)
    if math.isfinite(number) and number >= _SMALLEST_BARE_BYTES:
        return Budget("bytes", min(int(number), MAX_BYTES))
    return None


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_seconds(time_s: float) -> str:
    return f"{time_s:.2f} s" if time_s >= 1 else f"{time_s * 1000:.1f} ms"
