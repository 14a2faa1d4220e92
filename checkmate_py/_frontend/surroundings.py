"""What is in force around a call, or on the model, that a trace leaves out and its guards do not notice."""

from collections.abc import Iterable, MutableMapping

import torch
from torch import nn

from .._capture import Doubt
from .._torch import private_autograd


class Surroundings:
    """It is asked at every step, so the modules are searched only after something has registered a hook."""

    def __init__(self, model: nn.Module, minds_lazy: bool = True) -> None:
        self._model, self._minds_lazy = model, minds_lazy
        self._clean_at: tuple[int, int] | None = None

    def doubt(self, called: MutableMapping[int, nn.Module]) -> Doubt | None:
        """`called` are the modules that traces have met, which a function does not own."""
        if private_autograd.has_global_backward_hooks():
            return Doubt("all modules have a backward hook", is_certain=True)
        if private_autograd.in_forward_mode():
            return Doubt("it is called with forward-mode derivatives on", is_certain=True)
        if self._clean_at != (now := (private_autograd.hook_count(), len(called))):
            others = ((type(module).__name__, module) for module in called.values())
            if found := _in_modules([*self._model.named_modules(), *others], self._minds_lazy):
                return found
            self._clean_at = now
        if private_autograd.has_global_forward_hooks():
            return Doubt("all modules have a forward hook, which a trace can miss")
        if private_autograd.outer_saving_hooks() is not None:
            return Doubt("it is called under a checkpoint or saved-tensor hooks, which see nothing that a trace keeps")
        if torch.is_anomaly_enabled():
            return Doubt("anomaly detection is on, and cannot look inside a trace")
        return None


def _in_modules(modules: Iterable[tuple[str, nn.Module]], minds_lazy: bool) -> Doubt | None:
    lazy = None
    for path, module in modules:
        if private_autograd.has_backward_hooks(module):
            return Doubt(f"{path or 'it'} has a backward hook", is_certain=True)
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
            lazy = lazy or Doubt(f"{path or 'it'} is lazy, and a trace would draw other first weights than eager")
    return lazy if minds_lazy else None
