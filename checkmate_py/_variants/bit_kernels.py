"""The functions of `bits`, compiled for the CPU. They make one pass where plain ops make three, with no workspace."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.jit import jit
from .._graph import Layout
from .arrays import flat_array

_kernel = jit()


def applies_to(layout: Layout) -> bool:
    return layout.device.type == "cpu" and layout.dtype in (torch.float32, torch.float64)


@_kernel
def _pack(x: Any, bits: Any, bounded: bool, low: float, high: float) -> None:
    bits[:] = 0
    for k in range(8):
        plane, bit = x[k * len(bits) : (k + 1) * len(bits)], np.uint8(1 << k)
        for i in range(len(plane)):
            is_set = (plane[i] > low) & (not plane[i] >= high) if bounded else plane[i] != 0
            bits[i] |= bit if is_set else np.uint8(0)


def pack(tensor: Tensor, bits: Tensor, low: float | None = None, high: float | None = None) -> None:
    x = flat_array(tensor)
    _pack(x, flat_array(bits), low is not None, x.dtype.type(low or 0), x.dtype.type(np.nan if high is None else high))


@_kernel
def _unpack(bits: Any, out: Any, on: float, off: float) -> None:
    for k in range(8):
        plane, bit = out[k * len(bits) : (k + 1) * len(bits)], np.uint8(1 << k)
        for i in range(len(plane)):
            plane[i] = on if bits[i] & bit else off


def unpack(bits: Tensor, out: Tensor, factor: float = 1) -> None:
    into = flat_array(out)
    _unpack(flat_array(bits), into, into.dtype.type(factor), into.dtype.type(0))


@_kernel
def _scale(x: Any, bits: Any, out: Any, on: float, off: float, blocks: bool) -> None:
    """`x` is None to work in place: LLVM does not vectorize a loop over two arrays that overlap."""
    for k in range(8):
        plane, bit = out[k * len(bits) : (k + 1) * len(bits)], np.uint8(1 << k)
        source = out[:0] if x is None else x[k * len(bits) : (k + 1) * len(bits)]
        for i in range(len(plane)):
            number, is_set = plane[i] if x is None else source[i], bits[i] & bit != 0
            product = number * (on if is_set else off)
            plane[i] = product if is_set | (not blocks) else off


def _apply(x: Tensor, bits: Tensor, out: Tensor, on: float, off: float, blocks: bool) -> None:
    source, into = None if x.data_ptr() == out.data_ptr() else flat_array(x), flat_array(out)
    _scale(source, flat_array(bits), into, into.dtype.type(on), into.dtype.type(off), blocks)


def mask(grad: Tensor, bits: Tensor, out: Tensor, slope: float | None = None) -> None:
    _apply(grad, bits, out, 1, slope or 0, slope is None)


def multiply(x: Tensor, bits: Tensor, out: Tensor, factor: float) -> None:
    _apply(x, bits, out, factor, 0, False)
