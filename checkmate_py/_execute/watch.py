"""Hooks and `retain_grad` on an output from which the model has computed other outputs.

To autograd a traced model's outputs are independent, so it would give such a hook only part of the gradient.
"""

import weakref
from collections import OrderedDict
from typing import Any

from torch import Tensor

from .._torch import private, private_autograd


class Watch(OrderedDict[int, Any]):
    """The output's table of hooks. Autograd does not know of it, and so calls none of them."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self._output, self._version, self._is_ours = weakref.ref(output), private.version(output), True
        private_autograd.set_hook_table(output, self)

    def __setitem__(self, key: int, hook: Any) -> None:
        if not self and self._is_ours and (output := self._output()) is not None and self._has_changed(output):
            self._is_ours = False  # the hook is meant for the result of an in-place op, which autograd follows
            private_autograd.show_hook_table(output)
        super().__setitem__(key, hook)

    def _has_changed(self, output: Tensor) -> bool:
        return private.version(output) != self._version and not private_autograd.is_custom(output.grad_fn)

    def _retaining(self) -> Tensor | None:
        output = self._output()
        return output if output is not None and output.retains_grad and not self._has_changed(output) else None

    @property
    def is_wanted(self) -> bool:
        return (self._is_ours and len(self) > 0) or self._retaining() is not None

    def pass_on(self, seen: Tensor | None, gradient: Tensor) -> Tensor:
        """The whole `gradient` after the hooks. Autograd has `seen` a part of it, and retained that if asked to."""
        for hook in list(self.values()) if self._is_ours else ():
            gradient = gradient if (changed := hook(gradient)) is None else changed
        if (output := self._retaining()) is not None and gradient is not seen:
            earlier = output.grad if seen is None or output.grad is None else output.grad - seen
            output.grad = gradient.clone() if earlier is None else earlier + gradient
        return gradient
