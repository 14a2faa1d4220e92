"""Finds out which gradients are used up by the user's hooks, as they are when an optimizer steps in backward."""

from collections.abc import Callable, Iterable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._torch import private, private_autograd


class GradientHooks:
    """A hook may just as well log, so a weight is `releasing` once a backward has left it with no gradient.

    `on_kept` is called at the end of a backward that has left gradients which were expected to go.
    """

    def __init__(self, on_kept: Callable[[], None]) -> None:
        self.releasing: set[int] = set()  # the weights' ids
        self.has_news = False  # more weights have turned out to be releasing
        self._watched: dict[int, tuple[Tensor, RemovableHandle]] = {}
        self._on_kept, self._pass, self._has_seen = on_kept, -1, False

    @property
    def are_unknown(self) -> bool:
        return bool(self._watched) and not self._has_seen and not self.releasing

    def watch(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            if id(weight) not in self._watched and private_autograd.has_gradient_hooks(weight):
                self._watched[id(weight)] = weight, weight.register_post_accumulate_grad_hook(self._reached)

    def trust(self) -> None:
        self.releasing = set(self._watched)

    def remove(self) -> None:
        while self._watched:
            self._watched.popitem()[1][1].remove()

    def _reached(self, _: Tensor) -> None:
        if self._pass != (running := private_autograd.backward_pass()):
            self._pass = running
            private.after_backward(self._look)

    def _look(self) -> None:
        expected = self.releasing
        self.releasing = {key for key, (weight, _) in self._watched.items() if weight.grad is None}
        if self._has_seen:  # hooks that step only at every few passes are not relied on
            self.releasing &= expected
        self._has_seen = True
        self.has_news |= bool(self.releasing - expected)
        if expected - self.releasing:
            self._on_kept()
