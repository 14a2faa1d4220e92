"""What is measured of a variant, and the file in the disk cache that holds all of one step's measurements."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .._core import disk_cache


@dataclass(frozen=True)
class Measurement:
    """`peak_bytes` includes the outputs, and `padded_bytes` also the most that the allocator can add to each block.

    `surprises` has the shape, dtype and device type of outputs that the trace got wrong. `conforms` says that the
    others came with the strides and storage of the trace.
    """

    peak_bytes: int = 0
    padded_bytes: int = 0
    time_s: float | None = None
    surprises: dict[str, list[Any]] = field(default_factory=dict)
    conforms: bool = True


class StoredMeasurements:
    """If two processes write the file at once, what one of them added is measured again some day."""

    def __init__(self, file_key: str) -> None:
        self._file_key, self._has_changed = file_key, False

    @cached_property
    def _entries(self) -> dict[str, Any]:
        return disk_cache.read("profiles", self._file_key) or {}

    def get(self, key: str) -> Measurement | None:
        return Measurement(**self._entries[key]) if key in self._entries else None

    def add(self, measured: Mapping[str, Measurement | None]) -> None:
        for key, found in measured.items():
            if found is not None:
                self._entries[key], self._has_changed = vars(found), True

    def save(self) -> None:
        if self._has_changed:
            disk_cache.write("profiles", self._file_key, self._entries)
            self._has_changed = False
