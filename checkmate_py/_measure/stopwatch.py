"""Times the variants of one op against each other, in as few runs as will do."""

import math
import statistics
from collections.abc import Callable, Mapping

import torch

from .._torch.device import hardware, is_out_of_memory

_MOST_RUNS = 3
_ENOUGH_S = 1e-3
_LEAST_FIRST_S = 3e-4  # in a shorter first run, watching the allocator takes too large a share
_SUSPECT = 4  # times the fastest variant's: such a run may have compiled a kernel, or been interrupted
_EVICTS_ITSELF = 8  # an op that touches this many times the caches' size finds next to nothing there anyway


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._hardware = hardware(device)
        self._evictor: torch.Tensor | None = None  # reading it empties the caches

    def times_s(
        self, steps: Mapping[int, Callable[[], object]], touched_bytes: int, first_s: Mapping[int, float]
    ) -> dict[int, float]:
        """Each step has run once, which took `first_s` where that is known. A step may run out of memory.

        A first run is the best guide: a step of training does not find an op's code and tensors in the caches either.
        The others run again, in turn, so that a slow spell hits all alike. Their usual time counts, not their best.
        """
        most_s = _SUSPECT * min(first_s.values(), default=0)
        times = {at: [first_s[at]] if _LEAST_FIRST_S <= first_s.get(at, 0) <= most_s else [] for at in steps}
        again = {at: seen for at, seen in times.items() if not seen}
        for _ in range(_MOST_RUNS):
            for at, seen in again.items():
                if sum(seen) < _ENOUGH_S:
                    seen.append(self._time_s(steps[at], touched_bytes))
        return {at: statistics.median_low(seen) for at, seen in times.items() if max(seen) < math.inf}

    def release(self) -> None:
        self._evictor = None

    def _time_s(self, step: Callable[[], object], touched_bytes: int) -> float:
        """On a GPU, a large op is timed with cold caches, as a step runs it. One that leaves no room is timed warm."""
        for evict in (self._hardware.is_asynchronous, False):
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
