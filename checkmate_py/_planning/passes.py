"""What a pass needs, and the passes of this process that still await their backward."""

import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._core.problem import Problem, Step
from .._core.simulator import simulate
from .._torch import private_autograd

log = logging.getLogger("checkmate_py")

ONE_FUNCTION = "Call optimize on the function that makes all the calls and computes the loss"


@dataclass(frozen=True)
class Need:
    """One pass at one shape. `kept_bytes` are held between forward and backward, and the outputs after it too."""

    peak_bytes: int
    kept_bytes: int
    output_bytes: int
    releases_gradients: bool

    @staticmethod
    def of(
        problem: Problem, step_lists: Sequence[Sequence[Step]], reserve_bytes: int, output_bytes: int, releases: bool
    ) -> "Need":
        boundary = next(op for op in problem.ops if op.kind == "boundary")
        peak_bytes = kept_bytes = 0
        for steps in step_lists:
            replay, turn = simulate(problem, steps), next(at for at, s in enumerate(steps) if s[0] == boundary.name)
            peak_bytes = max(peak_bytes, replay.peak_bytes)
            kept_bytes = max(kept_bytes, replay.memory_bytes[turn] - boundary.variants[0].workspace)
        return Need(peak_bytes + reserve_bytes, kept_bytes, output_bytes, releases)


class Pass:
    """It counts until the executor calls it, once backward has freed the saved values, or lets go of it."""

    __slots__ = ("__weakref__", "_key", "caller", "device", "need")

    def __init__(self, caller: "Caller", device: torch.device, need: Need) -> None:
        self.caller, self.device, self.need = caller, device, need
        reference = weakref.ref(self, lambda gone: _waiting.pop(id(gone), None))
        self._key = id(reference)
        _waiting[self._key] = reference

    def __call__(self) -> None:
        _waiting.pop(self._key, None)


class Caller:
    """Stands for one optimized model."""

    def __init__(self) -> None:
        self._has_told = False

    def is_second_call(self, waiting: Sequence[Pass]) -> bool:
        return any(each.caller is self for each in waiting) and not _is_in_backward()

    def note_second_call(self, name: str, device: torch.device) -> None:
        """For a model with a budget, before a pass."""
        if not self._has_told and _waiting and self.is_second_call(waiting_passes(device)):
            self._has_told = True
            log.warning(
                "%s is called again before an earlier call's backward. Each call takes a budget of its own. %s.",
                name, ONE_FUNCTION,
            )  # fmt: skip


# A copy of a dict's values is taken in one go, so other threads can add to it. A WeakSet raises then.
_waiting: dict[int, weakref.ref[Pass]] = {}


def waiting_passes(device: torch.device) -> list[Pass]:
    return [found for reference in list(_waiting.values()) if (found := reference()) and found.device == device]


def claimed_bytes(passes: Sequence[Pass]) -> int:
    """What they keep, and for each model the most that one of them needs beyond that, in whichever order they run."""
    beyond: dict[Caller, int] = {}
    for each in () if _is_in_backward() else passes:
        beyond[each.caller] = max(beyond.get(each.caller, 0), each.need.peak_bytes - each.need.kept_bytes)
    return sum(each.need.kept_bytes for each in passes) + sum(beyond.values())


def _is_in_backward() -> bool:
    """A checkpoint around the model calls it there. That call is over before any waiting pass goes on."""
    return private_autograd.backward_pass() >= 0
