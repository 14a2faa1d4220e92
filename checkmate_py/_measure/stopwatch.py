"""Times the variants of one op against each other."""

import math
from collections.abc import Callable, Mapping

import torch

from .._torch.device import hardware, is_out_of_memory

_MOST_REPEATS = 5
_LEAST_REPEATS = 2
_ENOUGH_S = 0.06
_CLOSE, _CLOSE_REPEATS = 1.35, 3  # variants this near the best are told apart by more runs
_EVICTS_ITSELF = 8  # an op that touches this many times the caches' size finds next to nothing there anyway


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._hardware = hardware(device)
        self._evictor: torch.Tensor | None = None  # reading it empties the caches

    def times_s(self, steps: Mapping[int, Callable[[], object]], touched_bytes: int) -> dict[int, float]:
        """The least of several runs, interleaved so that a slow spell hits all alike. A step may run out of memory."""
        times: dict[int, list[float]] = {at: [] for at in steps}
        for repeat in range(_MOST_REPEATS):
            best = min((min(seen) for seen in times.values() if seen), default=0.0)
            close = [at for at, seen in times.items() if not seen or min(seen) <= _CLOSE * best]
            for at, seen in times.items():
                wanted = 1 if at not in close else _CLOSE_REPEATS if len(close) > 1 else _LEAST_REPEATS
                if repeat < wanted or sum(seen) < _ENOUGH_S:
                    seen.append(self._cold_time_s(steps[at], touched_bytes))
        return {at: min(seen) for at, seen in times.items() if min(seen) < math.inf}

    def release(self) -> None:
        self._evictor = None

    def _cold_time_s(self, step: Callable[[], object], touched_bytes: int) -> float:
        """In a real step, a large op does not find its tensors in the caches. One that leaves no room is timed warm."""
        for evict in (True, False):
            try:
                if evict:
                    self._evict(touched_bytes)
                return self._hardware.op_time_s(step)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self.release()
        return math.inf

    def _evict(self, touched_bytes: int) -> None:
        nbytes = self._hardware.cache_bytes()
        if touched_bytes > _EVICTS_ITSELF * nbytes:
            self.release()
        elif touched_bytes >= nbytes // 4:
            if self._evictor is None:
                self._evictor = torch.zeros(nbytes // 4, dtype=torch.float32, device=self._hardware.device)
            self._evictor.sum()
