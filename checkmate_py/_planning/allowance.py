"""What one pass may use of a limit on the whole run's memory, and how to plan within that."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from .._core.budget import Budget, format_bytes, unit_hint
from .._core.errors import BudgetTooSmall
from .._core.schedule import Schedule
from .._core.shortfall import Shortfall
from .._core.total import Total
from .options import Options
from .passes import ONE_FUNCTION, Need

_SPARE = 1 / 256  # of the pass, for the scalars that a training loop keeps between steps
_DIGITS = 8  # binary ones. A budget that differs by less still finds the cached schedule
_LOSS_COPIES = 3  # of the outputs, beside the one that a traced schedule has room for


@dataclass(frozen=True)
class Allowance:
    """A pass either holds its new gradients to the end, or releases each once autograd has it.

    `present_bytes` are the gradients that exist as the pass begins. The total has those that exist after it: all but
    the ones that hooks use up. `waiting_bytes` is for the passes that await their backward, and `hook_bytes` for an
    optimizer that steps during backward.
    """

    total: Total
    is_whole_device: bool
    is_optimizer_assumed: bool
    margin_for: Callable[[int], int]
    present_bytes: int
    prefers_release: bool
    hook_bytes: int = 0
    waiting_bytes: int = 0
    is_second_call: bool = False
    could_use_expandable_segments: bool = False

    @property
    def room_bytes(self) -> int:
        return self.total.memory_bytes - self.total.margin_bytes - self.total.standing_bytes

    def pass_bytes(self, releases: bool) -> int:
        gradients = self.total.gradient_bytes if releases else self.present_bytes
        return self.room_bytes - self.waiting_bytes - self.hook_bytes - gradients

    @property
    def output_bytes(self) -> int:
        """The most that the caller can hold during the optimizer's step."""
        return self.room_bytes - self.total.gradient_bytes - self.total.temporary_bytes

    def admits(self, need: Need) -> bool:
        return need.peak_bytes <= self.pass_bytes(need.releases_gradients) and need.output_bytes <= self.output_bytes

    def plan(self, options: Options, output_bytes: int, solve: Callable[[Options], Schedule]) -> Schedule:
        """`solve` gives a schedule for these options, which releases its gradients if that is preferred."""
        most = self.pass_bytes(self.prefers_release) if output_bytes <= self.output_bytes else 0
        grain = 2 ** max(most.bit_length() - _DIGITS, 0)
        budget_bytes = int(most * (1 - _SPARE)) // grain * grain
        while True:
            try:
                return replace(solve(replace(options, budget=Budget("bytes", max(budget_bytes, 1)))), total=self.total)
            except BudgetTooSmall as error:
                if budget_bytes == most or error.smallest > most:
                    raise self.refusal(error, output_bytes) from None
            budget_bytes = most

    def memory_with(self, more_bytes: int) -> int:
        """A limit that leaves this much more room, and a little to spare."""
        used = self.total.memory_bytes - self.total.margin_bytes + more_bytes
        used = limit = used + int(used * _SPARE)
        while limit - self.margin_for(limit) < used:
            limit = used + self.margin_for(limit)
        return limit

    def refusal(self, error: BudgetTooSmall, output_bytes: int) -> BudgetTooSmall:
        """`error` is about the pass alone. The new one's `smallest` is a value for `memory`."""
        total, pass_bytes = self.total, self.pass_bytes(self.prefers_release)
        if (behind := Shortfall.behind(error)) and behind.is_own and output_bytes <= self.output_bytes:
            smallest = self.memory_with(max(error.smallest - pass_bytes, 0))
            return BudgetTooSmall(f"{error} That budget is what the memory leaves for a pass.", smallest, error.status)
        for_pass, for_step = error.smallest - pass_bytes, output_bytes - self.output_bytes
        smallest = self.memory_with(max(for_pass, for_step))
        limit = "The device's" if self.is_whole_device else "A memory of"
        sentences = [
            f"{limit} {format_bytes(total.memory_bytes)} is too little for this training. The least found is "
            f"{smallest} bytes ({format_bytes(smallest)}).",
            "" if self.is_whole_device else unit_hint(total.memory_bytes, smallest, takes_shares=False),
            f"It goes to: {total}.",
        ]
        if self.waiting_bytes:
            whose = "this model" if self.is_second_call else "another model"
            sentences.append(
                f"An earlier call of {whose} still awaits its backward, and takes {format_bytes(self.waiting_bytes)}. "
                f"{ONE_FUNCTION}. A call that needs no backward belongs under torch.no_grad()."
            )
        ways = ["Free other memory" if self.is_whole_device else "Allow more memory"]
        if for_pass > 0:
            shortfall = Shortfall.behind(error)
            gradients = "beside the gradients" if self.prefers_release else "with its gradients"
            cause = f" That is set {shortfall.cause}." if shortfall else ""
            sentences.append(
                f"That leaves {format_bytes(max(pass_bytes, 0))} for a pass, which needs "
                f"{format_bytes(error.smallest)} {gradients}.{cause}"
            )
            ways += shortfall.other_ways() if shortfall and for_step <= 0 else []
        if for_step > 0:
            sentences.append("The optimizer's step does not fit, whatever the schedule.")
            ways += ["train fewer parameters", "use an optimizer with less state, or with fused=True"]
        if self.could_use_expandable_segments:
            ways.append("set PYTORCH_ALLOC_CONF=expandable_segments:True, which needs a smaller margin")
        if self.is_optimizer_assumed:
            ways.append(f"name your optimizer with `optimizer=` (none was found, so {total.optimizer} is assumed)")
        sentences.append(f"{', or '.join(ways)}.")
        return BudgetTooSmall(" ".join(filter(None, sentences)), smallest, error.status)

    def loss_bytes(self, options: Options, outside_bytes: int) -> int:
        """The reserve of a traced pass, from whose outputs, of this size, the caller has yet to compute the loss."""
        if options.reserve_bytes:
            return options.reserve_bytes
        return min(_LOSS_COPIES * outside_bytes, max(self.pass_bytes(self.prefers_release), 0) // 2)
