"""Packs a flat array into bits, and applies them. Its eighth number k goes to bit k."""

from typing import Any

import numpy as np

from .._core.jit import jit

_kernel = jit()


@_kernel
def pack(x: Any, bits: Any, bounded: bool, low: float, high: float) -> None:
    bits[:] = 0
    for k in range(8):
        plane, bit = x[k * len(bits) : (k + 1) * len(bits)], np.uint8(1 << k)
        for i in range(len(plane)):
            is_set = (plane[i] > low) & (not plane[i] >= high) if bounded else plane[i] != 0
            bits[i] |= bit if is_set else np.uint8(0)


@_kernel
def unpack(bits: Any, out: Any, on: float, off: float) -> None:
    for k in range(8):
        plane, bit = out[k * len(bits) : (k + 1) * len(bits)], np.uint8(1 << k)
        for i in range(len(plane)):
            plane[i] = on if bits[i] & bit else off


@_kernel
def scale(x: Any, bits: Any, out: Any, on: float, off: float, blocks: bool) -> None:
    """`x` is None to work in place: LLVM does not vectorize a loop over two arrays that overlap."""
    for k in range(8):
        plane, bit = out[k * len(bits) : (k + 1) * len(bits)], np.uint8(1 << k)
        source = out[:0] if x is None else x[k * len(bits) : (k + 1) * len(bits)]
        for i in range(len(plane)):
            number, is_set = plane[i] if x is None else source[i], bits[i] & bit != 0
            product = number * (on if is_set else off)
            plane[i] = product if is_set | (not blocks) else off


def warm_up_bits() -> None:
    """Compiles for float32. A step calls `pack` first, and waits for that, so it comes last."""
    x, bits, one = np.ones(8, np.float32), np.zeros(1, np.uint8), np.float32(1)
    for source in (x, None):
        scale(source, bits, x, one, one, True)
    unpack(bits, x, one, one)
    pack(x, bits, False, one, one)
