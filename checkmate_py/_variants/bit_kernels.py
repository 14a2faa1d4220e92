"""The functions of `bits`, compiled for the CPU. They make one pass where plain ops make three, with no workspace."""

import numpy as np
import torch
from torch import Tensor

from .._graph import Layout
from .._kernels import bit_loops
from .arrays import flat_array


def applies_to(layout: Layout) -> bool:
    return layout.device.type == "cpu" and layout.dtype in (torch.float32, torch.float64)


def pack(tensor: Tensor, bits: Tensor, low: float | None = None, high: float | None = None) -> None:
    x = flat_array(tensor)
    bounds = x.dtype.type(low or 0), x.dtype.type(np.nan if high is None else high)
    bit_loops.pack(x, flat_array(bits), low is not None, *bounds)


def unpack(bits: Tensor, out: Tensor, factor: float = 1) -> None:
    into = flat_array(out)
    bit_loops.unpack(flat_array(bits), into, into.dtype.type(factor), into.dtype.type(0))


def _apply(x: Tensor, bits: Tensor, out: Tensor, on: float, off: float, blocks: bool) -> None:
    source, into = None if x.data_ptr() == out.data_ptr() else flat_array(x), flat_array(out)
    bit_loops.scale(source, flat_array(bits), into, into.dtype.type(on), into.dtype.type(off), blocks)


def mask(grad: Tensor, bits: Tensor, out: Tensor, slope: float | None = None) -> None:
    _apply(grad, bits, out, 1, slope or 0, slope is None)


def multiply(x: Tensor, bits: Tensor, out: Tensor, factor: float) -> None:
    _apply(x, bits, out, factor, 0, False)
