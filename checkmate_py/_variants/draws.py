"""Draws the CPU's dropout masks with a compiled kernel, to eager's bits and eager's next state of the generator.

PyTorch draws one element at a time on one core, which can take a fifth of a transformer's step.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._graph import GraphVariant, Node
from .._graph.sizes import at_first_shape
from .._kernels import draw_loops
from .arrays import flat_array
from .context import Context
from .registry import provides

_DRAW = torch.ops.aten.bernoulli_.float
_LEAST_ELEMENTS = 2**15
# How a generator's state begins. `left` counts down to the next twist, which comes when it is one.
_STATE = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", draw_loops.WORDS)])


@provides("compiled", _DRAW)
def compiled_draw(node: Node, context: Context) -> Iterator[GraphVariant]:
    """Where the kernel is of no use, a stored schedule that names it runs eager's."""
    variant = node.variants[0]
    if variant.function is not _DRAW or variant.kwargs.get("generator"):
        return
    out, chance = variant.args[0], (*variant.args, 0.5)[1]  # a trace leaves the default out
    is_plain = out.covers and out.layout.is_dense and out.layout.dtype in (torch.float32, torch.uint8)
    if is_plain and out.layout.device.type == "cpu" and isinstance(chance, float) and 0 <= chance <= 1:
        if at_first_shape(out.layout.numel) >= _LEAST_ELEMENTS and _draws_as_eager():
            yield replace(variant, name="compiled-draw", function=bernoulli, args=(out, chance))
        else:
            yield replace(variant, name="compiled-draw", spare=True)


def bernoulli(out: Tensor, chance: float, generator: torch.Generator | None = None) -> None:
    generator = generator or torch.default_generator
    state = generator.get_state()
    twister = _twister_in(state)
    words, at = twister["words"].astype(np.uint32), draw_loops.WORDS + 1 - int(twister["left"])
    if out.numel():
        at = draw_loops.bernoulli(words, at, math.ceil(chance * 2**53), flat_array(out))
        twister["words"], twister["next"], twister["left"] = words, at, draw_loops.WORDS + 1 - at
        generator.set_state(state)


def _twister_in(state: Tensor) -> Any:
    """A record of `_STATE`, whose fields write to the state."""
    return flat_array(state)[: _STATE.itemsize].view(_STATE)[0]


@cache
def _draws_as_eager() -> bool:
    """Some builds of PyTorch take the numbers from MKL. And the state's layout is private to it."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    got, want = (torch.zeros(1000, dtype=torch.float32, device="cpu") for _ in range(2))
    want.bernoulli_(0.3, generator=theirs)
    if _twister_in(theirs.get_state())["next"] != 2 * len(want) % draw_loops.WORDS:
        return False
    bernoulli(got, 0.3, ours)
    return torch.equal(got, want) and torch.equal(ours.get_state(), theirs.get_state())
