"""All that the rest of the front end knows of how an optimized module runs."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from .._capture import is_capturing as is_capturing
from .._core.schedule import LIVE, TRACE, Schedule
from .._live import is_recording as is_recording
from .._planning.captured import Call
from .._planning.planner import Planner
from .automatic import AutomaticEngine
from .live import ASKED, LiveEngine
from .traced import TracedEngine


class Engine(Protocol):
    """Runs one module's `forward` by the schedules of its planner. It holds nothing that a copy or a file needs."""

    @property
    def schedule(self) -> Schedule | None:
        """That of the latest call."""

    def run(self, call: Call) -> Any:
        """What `forward` returns. Backward from it stays within the budget too."""

    def prepare(self, call: Call) -> None:
        """Plan for the call, and leave it unmade."""

    def listings(self) -> list[str]:
        """What it runs for each graph and shape that it has met, for reading."""

    def forget(self) -> None:
        """Ask the planner again at the next call, whose schedules have changed."""

    def release(self) -> None:
        """Let go of the memory that it keeps between steps."""


def start_engine(module: nn.Module, forward: Callable[..., Any], planner: Planner, is_frozen: bool) -> Engine:
    capture = planner.options.capture
    if is_frozen or capture == TRACE:
        return TracedEngine(module, forward, planner, is_frozen)
    if capture == LIVE or any(schedule.capture == LIVE for schedule in planner.schedules[-1:]):
        reason = ASKED if capture == LIVE and not planner.loaded else "its schedule was planned that way"
        return LiveEngine(module, forward, planner, reason)
    return AutomaticEngine(module, forward, planner)
