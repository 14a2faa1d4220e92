"""Outputs that share memory. Autograd does not carry an in-place change of one into the gradient of another."""

import weakref
from collections.abc import Sequence
from itertools import combinations

import numpy
from torch import Tensor

from .._core.errors import AutogradError
from .._graph import Graph, Layout
from .._torch import private, private_autograd


def overlapping_outputs(graph: Graph) -> list[tuple[int, int]]:
    trained = [(at, ref) for at, ref in enumerate(graph.outputs) if graph.tangents[at] and ref.value.source is None]
    origin = numpy.empty(1, numpy.uint8)

    def addresses(layout: Layout) -> numpy.ndarray:
        """Never read."""
        return numpy.lib.stride_tricks.as_strided(origin, (2, *layout.size), (layout.offset, *layout.stride))[1, ...]

    return [
        (first, second)
        for (first, a), (second, b) in combinations(trained, 2)
        if a.value is b.value
        and (a.layout.dtype != b.layout.dtype or numpy.shares_memory(addresses(a.layout), addresses(b.layout)))
    ]


class Overlap:
    def __init__(self, outputs: Sequence[Tensor], pair: tuple[int, int]) -> None:
        self._pair, self._outputs = pair, [weakref.ref(outputs[at]) for at in pair]
        self._memory = outputs[pair[0]].detach()
        self._version = private.version(self._memory)

    def check(self, gradients: Sequence[Tensor | None]) -> None:
        """An output that is gone may have been the one that was changed."""
        if private.version(self._memory) == self._version:
            return
        for at, other in zip(self._pair, reversed([output() for output in self._outputs]), strict=True):
            if gradients[at] is not None and (other is None or not private_autograd.is_custom(other.grad_fn)):
                raise AutogradError(
                    "An output of a traced model was changed in place, and shares its memory with another. Clone it "
                    'before changing it, or pass capture="live" to optimize.'
                )
