"""The engine behind capture="auto": it traces for as long as that works, and is live from then on.

A cause that lies around the call, such as a checkpoint, makes only the calls live that it applies to.
"""

import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from .._core.errors import BudgetTooSmall, CannotTrace
from .._core.schedule import Schedule
from .._planning.captured import Call
from .._planning.options import Options
from .._planning.planner import Planner
from .functions import name_of
from .live import LiveEngine
from .traced import TracedEngine

log = logging.getLogger("checkmate_py")


class AutomaticEngine:
    def __init__(self, module: nn.Module, forward: Callable[..., Any], planner: Planner) -> None:
        self._module, self._forward, self._planner = module, forward, planner
        self._traced: TracedEngine | None = None
        self._live: LiveEngine | None = None
        self._latest: TracedEngine | LiveEngine | None = None
        self._told: set[str] = set()

    @property
    def schedule(self) -> Schedule | None:
        return self._latest.schedule if self._latest else None

    def run(self, call: Call) -> Any:
        return self._either(lambda engine: engine.run(call))

    def prepare(self, call: Call) -> None:
        self._either(lambda engine: engine.prepare(call))

    def listings(self) -> list[str]:
        return self._latest.listings() if self._latest else []

    def forget(self) -> None:
        for engine in (self._traced, self._live):
            if engine:
                engine.forget()

    def release(self) -> None:
        if self._traced:
            self._traced.release()

    def _either(self, work: Callable[[TracedEngine | LiveEngine], Any]) -> Any:
        if self._live and not self._traced:
            return work(self._live)
        try:
            self._traced = self._traced or TracedEngine(self._module, self._forward, self._planner, is_frozen=False)
            if self._traced.unmet_needs:
                raise CannotTrace("", f"it must {min(self._traced.unmet_needs)}")
            self._latest = self._traced
            return work(self._traced)
        except CannotTrace as error:
            reason, is_certain = error.reason, error.is_certain
        is_passing = self._traced is not None and (doubt := self._traced.doubt()) is not None and doubt.reason == reason
        # If the call is at fault, its own error comes from here, and the next call is traced again.
        live = self._live or LiveEngine(self._module, self._forward, self._planner, reason)
        live.reason = reason
        try:
            result = work(live)
        except BudgetTooSmall as error:
            self._switch(live, is_passing)
            if is_certain:
                raise
            raise with_trace_advice(error, reason) from None
        self._switch(live, is_passing)
        return result

    def _switch(self, live: LiveEngine, is_passing: bool) -> None:
        self._latest = self._live = live
        if not is_passing:
            self._traced = None
        if live.reason not in self._told:
            self._told.add(live.reason)
            note_live(self._module, live.reason, self._planner.options, is_passing)


def note_live(module: nn.Module, reason: str, options: Options, is_passing: bool = False) -> None:
    more = " for now" * is_passing + ", so its torch.compile does not mean fuse=True" * options.is_compiled
    log.warning("%s is captured live%s: %s.", name_of(module), more, reason)


def with_trace_advice(error: BudgetTooSmall, reason: str) -> BudgetTooSmall:
    advice = f'The model is captured live: {reason}. If that does no harm, capture="trace" may need less memory.'
    return BudgetTooSmall(f"{error} {advice}", error.smallest, error.status)
