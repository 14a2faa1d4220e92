"""The options that every entry point passes to the solvers."""

import math
import numbers
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from .._core.errors import CheckmateError, brief
from .._core.fields import read_names
from .._core.paths import check_writable, suffix_of
from .families import SWITCHES

FLOOR_SHARE, LEAST_FLOOR_S = 0.3, 0.4

_TIME_LIMIT_S = 30
_DERIVED = ("is_patient", "floor_s", "settles_for_eager", "good_gap", "wants_bound", "function")


def _floor_s(time_limit: float) -> float:
    return FLOOR_SHARE * time_limit + LEAST_FLOOR_S


@dataclass(frozen=True)
class Settings:
    """docs/solvers.md describes the options. The fields from `is_patient` on are not the user's to give.

    `is_patient` says that `time_limit` or `work` was given. `floor_s` is the ration of the search for the lowest
    peak. It stays when a caller passes on a part of the limit, so that the floor is the same in every call. With
    `settles_for_eager`, `auto` does not search if the given order fits with nothing dropped. If it is not
    patient, it stops within `good_gap` of the bound. With `wants_bound` it waits for the bound that other solvers
    report. `function` is the user's own solver, and `solver` is then its name.
    """

    solver: str = "auto"
    time_limit: float = _TIME_LIMIT_S
    seed: int = 0
    work: int | None = None
    margin: float = 0.0
    without: tuple[str, ...] = ()
    backend: str = "highs"
    write_model: str | None = None
    mem_slots: int = 500
    common_nodes: tuple[str, ...] = ()
    is_patient: bool = False
    floor_s: float = _floor_s(_TIME_LIMIT_S)
    settles_for_eager: bool = False
    good_gap: float = 0.01
    wants_bound: bool = True
    function: Callable[..., Any] | None = field(default=None, repr=False, compare=False)

    def usable_bytes(self, budget_bytes: int) -> int:
        return budget_bytes - math.ceil(budget_bytes * self.margin)

    def budget_for(self, peak_bytes: int) -> int:
        budget = max(int(peak_bytes / (1 - self.margin)), 1)
        while self.usable_bytes(budget) < peak_bytes:
            budget += max(budget >> 50, 1)
        return budget


def read_settings(options: dict[str, Any]) -> Settings:
    known = [each.name for each in fields(Settings) if each.name not in _DERIVED]
    for name in options.keys() - set(known):
        raise CheckmateError(f"There is no option {brief(name)}. The solvers take: {', '.join(known)}.")
    given = Settings(**options)

    def require(name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise CheckmateError(
                f"The {name.replace('_', ' ')} must be {expected}, found {brief(getattr(given, name))}."
            )

    require("solver", isinstance(given.solver, str), "a name or a function")
    require("backend", isinstance(given.backend, str), "a name")
    require(
        "time_limit",
        _is_number(given.time_limit) and 0 < given.time_limit <= sys.float_info.max,
        "a positive number of seconds",
    )
    require("seed", _is_whole(given.seed, 0), "a whole number, 0 or more")
    require("work", given.work is None or _is_whole(given.work, 1), "a positive number of moves for each op")
    require("margin", _is_number(given.margin) and 0 <= given.margin < 1, "a share from 0 to below 1, such as 0.05")
    require("mem_slots", _is_whole(given.mem_slots, 1) and given.mem_slots <= 100_000, "from 1 to 100,000")
    without = sorted({name.strip().lower().replace("_", "-") for name in read_names(given.without, "without")})
    for name in without:
        if name not in SWITCHES:
            raise CheckmateError(f"Cannot switch off {brief(name)}. Choose from: {', '.join(SWITCHES)}.")
    path = given.write_model
    if path is not None:
        is_named = isinstance(path, str | os.PathLike) and suffix_of(path) in (".lp", ".mps")
        require("write_model", is_named, "a path that ends in .lp or .mps")
        check_writable(path)
    return Settings(
        given.solver, float(given.time_limit), int(given.seed), given.work and int(given.work), float(given.margin),
        tuple(without), given.backend, path and os.fspath(path), int(given.mem_slots),
        read_names(given.common_nodes, "common_nodes"), "time_limit" in options or given.work is not None,
        _floor_s(_TIME_LIMIT_S if given.work else float(given.time_limit)),
    )  # fmt: skip


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_whole(value: Any, least: int) -> bool:
    return _is_number(value) and isinstance(value, numbers.Integral) and int(value) >= least
