"""Draws zeros and ones from a Mersenne Twister (MT19937), a whole block of its words at a time."""

from typing import Any

import numpy as np

from .._core.jit import jit

WORDS = 624
_AHEAD = 397
_u32 = np.uint32

_kernel = jit()


@_kernel
def _mix(words: Any, following: Any, ahead: Any, out: Any) -> None:
    for i in range(len(out)):
        joined = _u32((words[i] & 0x80000000) | (following[i] & 0x7FFFFFFF))
        out[i] = ahead[i] ^ (joined >> 1) ^ (_u32(0x9908B0DF) if joined & 1 else _u32(0))


@_kernel
def _twist(words: Any, old: Any) -> None:
    """In stretches of which none reads its own results, so that LLVM vectorizes them."""
    back = WORDS - _AHEAD
    for i in range(WORDS):
        old[i] = words[i]
    _mix(old, old[1:], old[_AHEAD:], words[:back])
    _mix(old[back:], old[back + 1 :], words, words[back : 2 * back])
    _mix(old[2 * back :], old[2 * back + 1 :], words[back:], words[2 * back : -1])
    _mix(old[-1:], words, words[_AHEAD - 1 :], words[-1:])


@_kernel
def _temper(words: Any, out: Any) -> None:
    for i in range(len(words)):
        word = _u32(words[i] ^ (words[i] >> 11))
        word = _u32(word ^ ((word << 7) & 0x9D2C5680))
        word = _u32(word ^ ((word << 15) & 0xEFC60000))
        out[i] = word ^ (word >> 18)


@_kernel
def bernoulli(words: Any, at: int, limit: int, out: Any) -> int:
    """An element is one if the low 53 bits of two words are under `limit`. Takes and returns the next word's place."""
    old, drawn, held, done = np.empty(WORDS, _u32), np.empty(WORDS + 1, _u32), 0, 0
    while done < len(out):
        if at == WORDS:
            _twist(words, old)
            at = 0
        count = min(WORDS - at, 2 * (len(out) - done) - held)
        _temper(words[at : at + count], drawn[held:])
        at, held = at + count, held + count
        part = out[done : done + held // 2]
        for i in range(len(part)):
            number = (np.int64(drawn[2 * i] & 0x1FFFFF) << 32) | np.int64(drawn[2 * i + 1])
            part[i] = number < limit
        drawn[0], held, done = drawn[held - 1], held % 2, done + len(part)
    return at
