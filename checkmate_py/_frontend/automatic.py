"""The engine behind capture="auto": it traces for as long as that works, and is live from then on."""

import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from .._core.errors import BudgetTooSmall, CannotTrace
from .._core.schedule import Schedule
from .._planning.captured import Call
from .._planning.planner import Planner
from .._torch import private_autograd
from .functions import name_of
from .live import LiveEngine
from .traced import TracedEngine

log = logging.getLogger("checkmate_py")


class AutomaticEngine:
    def __init__(self, module: nn.Module, forward: Callable[..., Any], planner: Planner) -> None:
        self._module, self._forward, self._planner = module, forward, planner
        self._modules = dict(module.named_modules())
        self._engine: TracedEngine | LiveEngine | None = None

    @property
    def schedule(self) -> Schedule | None:
        return self._engine.schedule if self._engine else None

    def run(self, call: Call) -> Any:
        return self._either(lambda engine: engine.run(call))

    def prepare(self, call: Call) -> None:
        self._either(lambda engine: engine.prepare(call))

    def listings(self) -> list[str]:
        return self._engine.listings() if self._engine else []

    def release(self) -> None:
        if self._engine:
            self._engine.release()

    def _either(self, work: Callable[[TracedEngine | LiveEngine], Any]) -> Any:
        if isinstance(self._engine, LiveEngine):
            return work(self._engine)
        try:
            check_faithful(self._modules)
            self._engine = self._engine or TracedEngine(self._module, self._forward, self._planner, is_frozen=False)
            if self._engine.unmet_needs:
                raise CannotTrace("", f"it must {min(self._engine.unmet_needs)}")
            return work(self._engine)
        except CannotTrace as refusal:
            reason = refusal.reason
        # If the call is at fault, its own error comes from here, and the next call is traced again.
        live = LiveEngine(self._module, self._forward, self._planner, reason)
        try:
            result = work(live)
        except BudgetTooSmall:
            self._switch(live, reason)
            raise
        self._switch(live, reason)
        return result

    def _switch(self, live: LiveEngine, reason: str) -> None:
        self.release()
        self._engine = live
        note_live(self._module, reason)


def note_live(module: nn.Module, reason: str) -> None:
    log.warning("%s is captured live: %s.", name_of(module), reason)


def check_faithful(modules: dict[str, nn.Module]) -> None:
    """Refuses what a trace would leave out without a word."""
    for path, module in modules.items():
        if private_autograd.has_backward_hooks(module):
            raise CannotTrace("", f"{path or 'it'} has a backward hook")
    if private_autograd.has_global_backward_hooks():
        raise CannotTrace("", "all modules have a backward hook")
    if private_autograd.in_forward_mode():
        raise CannotTrace("", "it is called with forward-mode derivatives on")
