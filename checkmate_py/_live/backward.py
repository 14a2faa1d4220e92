"""Serves autograd the tensors that it saved: the kept ones as they are, and the others by replaying calls."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from .._core.errors import AutogradError
from .._torch import private
from .._torch.private_autograd import backward_pass, never_compiled, version
from .values import Call, Layout, Value, calls_behind, remake, replaying


@dataclass(frozen=True)
class Program:
    """A schedule, for one forward's numbers. Backward's nodes come in stages, each begun by a node that saved tensors.

    A stage's actions run as it begins. One that is not negative replays that call, and `~n` drops the value `n`.
    """

    kept: frozenset[int]
    stage_of: Mapping[int, int]  # by the saved tensor's number
    actions: tuple[tuple[int, ...], ...]


class Saved:
    """What autograd holds in place of a tensor. Hooks switch off its version check, so `witness` shares the counter.

    Without a `value`, the witness is the tensor itself.
    """

    __slots__ = ("__weakref__", "backward", "layout", "node", "number", "value", "version", "witness")

    def __init__(
        self, backward: "Backward", number: int, node: int, witness: Tensor, value: Value | None, layout: Layout | None
    ) -> None:
        self.backward, self.number, self.node, self.witness = backward, number, node, witness
        self.value, self.layout, self.version = value, layout, version(witness)


@never_compiled
def unpack(saved: Saved) -> Tensor:
    backward = saved.backward
    if backward.interceptor is not None:
        return backward.interceptor(saved)
    if version(saved.witness) != saved.version:
        check_version(saved)
    if backward.program is not None:
        backward.reach(backward.program, saved.number)
    value = saved.value
    if value is None:
        return saved.witness
    if not value.is_there():
        backward.improvise(value)
    assert saved.layout is not None
    return value.read(saved.layout)


def check_version(saved: Saved) -> None:
    if version(saved.witness) != saved.version:
        shape = list(saved.layout[1] if saved.layout else saved.witness.shape)
        raise AutogradError(
            f"A tensor of shape {shape} that backward needs has been modified by an inplace operation: it is at "
            f"version {version(saved.witness)}, and was saved at {saved.version}. Change it later, or change a clone."
        )


class Backward:
    """The state of the backward passes from one forward. The saved tensors own it, and it owns no value."""

    def __init__(
        self, calls: Mapping[int, Callable[[], Call | None]], values: Mapping[int, Callable[[], Value | None]]
    ) -> None:
        self.calls, self.values = calls, values
        self.program: Program | None = None
        self.on_end: Callable[[], None] | None = None  # of a backward that frees the saved tensors
        self.interceptor: Callable[[Saved], Tensor] | None = None  # during forward, and while nodes are measured
        self._pass, self._stage, self._is_fresh = -1, -1, True
        self._improvised: list[Callable[[], Value | None]] = []

    def reach(self, program: Program, saved: int) -> None:
        """Do all that the program has before the stage that reads this saved tensor."""
        running, stage = backward_pass(), program.stage_of.get(saved, -1)
        if running != self._pass:
            if running < 0:  # the user looks at a node's saved tensor
                return
            self._begin(program, running)
        while self._stage < stage:
            self._stage += 1
            actions = program.actions[self._stage]
            if actions and max(actions) >= 0:
                with replaying():
                    self._act(actions)
            else:
                self._act(actions)

    def _act(self, actions: tuple[int, ...]) -> None:
        """What belongs to nodes that have run in an earlier pass is gone."""
        for action in actions:
            if action < 0:
                if (value := self.values[~action]()) is not None:
                    value.drop()
            elif (call := self.calls[action]()) is not None and call.can_run():
                call.replay()

    def _begin(self, program: Program, running: int) -> None:
        """A later pass, after `retain_graph`, first makes again what forward had kept."""
        self._pass, self._stage = running, -1
        private.after_backward(self.drop_all if private.graph_is_retained() else self._end)
        if not self._is_fresh:
            kept = {value for number in program.kept if (value := self.values[number]()) is not None}
            remake(calls_behind(kept), kept)
        self._is_fresh = False

    def _end(self) -> None:
        on_end, self.on_end = self.on_end, None
        if on_end:
            on_end()
        self.drop_all()

    def drop_all(self) -> None:
        self._is_fresh = False
        for reference in self.values.values():
            if (value := reference()) is not None:
                value.drop()

    def improvise(self, value: Value, run: Callable[[Call], None] = Call.replay) -> list[Value]:
        """Make a value that no program has made. Returns those that stay until backward has passed them.

        Of n calls, the results of one in √n stay. So a pass without a program takes neither n² time nor n memory.
        """
        for reference in self._improvised:
            if (passed := reference()) is not None and passed.number > value.number:
                passed.drop()
        calls = calls_behind([value])
        stride = math.isqrt(len(calls)) + 1
        marks = [ref for call in calls[stride::stride] for _, ref in call.outputs]
        staying = [value, *(found for ref in marks if (found := ref()) is not None)]
        self._improvised = [ref for ref in self._improvised if (v := ref()) is not None and v.tensor is not None]
        self._improvised += [self.values[each.number] for each in staying]
        remake(calls, set(staying), run)
        return staying
