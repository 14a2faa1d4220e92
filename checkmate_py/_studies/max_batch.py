"""The largest batch that fits a total amount of memory."""

import logging
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from .._core.budget import format_bytes, parse_size, unit_hint
from .._core.errors import BudgetTooSmall, CheckmateError, brief
from .._core.problem import Problem
from .._core.schedule import LIVE, Schedule
from .._frontend.api import check_module, read_call, restore
from .._frontend.planned import PlannedForward, own_forward_of
from .._frontend.steps import CapturedStep, work_on_step
from .._measure.optimizers import read_optimizer
from .._measure.trainee import Trainee
from .._planning.account import Account
from .._planning.allowance import Allowance
from .._planning.options import Options
from .._planning.planner import Planner
from .._planning.refusal import unread_refusals
from .._planning.search import Eager
from .._torch.device import hardware
from .batches import Batches, Measured
from .forecast import PRECISION, Forecast, Scaling, telling_batch

log = logging.getLogger("checkmate_py")

_TIME_LIMIT_S = 5
_GROWTH = 3  # of eager's trials, which may be as far over the memory
_TIME_NOISE = 0.02  # of the allowed time. A batch is not planned again for less


@dataclass(frozen=True)
class BatchLimit:
    """Both batches were run. `eager_batch` is 0 if eager fits none."""

    batch: int
    eager_batch: int
    memory_bytes: int
    measured_bytes: int
    fixed_bytes: int
    overhead: float
    schedule: Schedule = field(repr=False)

    def __str__(self) -> str:
        gain = f", x{self.batch / self.eager_batch:.1f}" if self.eager_batch else ""
        return (
            f"memory    {format_bytes(self.memory_bytes)}, of which weights and optimizer state take "
            f"{format_bytes(self.fixed_bytes)}\n"
            f"eager     a batch of {self.eager_batch}\n"
            f"planned   a batch of {self.batch}{gain}, for {self.overhead:+.1%} time a sample (predicted)\n"
            f"measured  {format_bytes(self.measured_bytes)} in all, with accumulation and the optimizer's step"
        )


def max_batch(
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    memory: int | str,
    optimizer: Any = "adamw",
    max_overhead: float | None = None,
    exact: bool = False,
    drop_logits: bool = False,
    capture: str = "auto",
    **solver_options: Any,
) -> BatchLimit:
    """The largest batch, to within 2%, that trains within `memory` as `optimize` counts it.

    The arguments are an example batch: each tensor as long as the first is repeated to size.
    optimizer: an optimizer, the name of a class of torch.optim, or "momentum" for SGD with it.
    max_overhead: the most added time, as a share of eager's. The default is one more forward pass.
    """
    if max_overhead is not None and not (isinstance(max_overhead, numbers.Real) and max_overhead >= 0):
        raise CheckmateError(f"The overhead must be a share of eager's time, such as 0.3, found {brief(max_overhead)}.")
    options = Options.read(1, {"time_limit": _TIME_LIMIT_S} | solver_options, exact, 0, drop_logits, capture=capture)
    if solver_options.keys().isdisjoint({"time_limit", "work"}):
        options = replace(options, settings=replace(options.settings, is_patient=False))
    model, call, memory_bytes = check_module(model), read_call(model, args, kwargs), parse_size(memory, "the memory")
    batches = Batches(Trainee(model, *call), memory_bytes, read_optimizer(optimizer))
    with batches.example.undone(), unread_refusals():
        eager_batch, sample = _largest_in_eager(batches, drop_logits)
        search = _Search(batches, options, max_overhead, sample)
        if (found := search.largest(eager_batch)) is None:
            raise _refusal(batches, search.was_too_slow)
    schedule, measured = found
    total, overhead = batches.allowance(measured.batch).total, schedule.time_s / schedule.eager_time_s - 1
    used_bytes = total.memory_bytes - total.margin_bytes - batches.spare_bytes(measured)
    fixed_bytes = total.parameter_bytes + total.buffer_bytes + total.state_bytes
    return BatchLimit(measured.batch, eager_batch, total.memory_bytes, used_bytes, fixed_bytes, overhead, schedule)


def _largest_in_eager(batches: Batches, drop_logits: bool) -> tuple[int, Measured | None]:
    """With the last step that ran. A line through two steps' memory gives the next batch to try.

    That memory is the highest of some lines, so beyond two batches that fit, it is at least what theirs says.
    It tries 2 before 1, which batch norm may reject.
    """
    low, high, batch, runs = 0, math.inf, 2, list[Measured]()
    while low < batch < high:
        measured = batches.attempt(lambda size: batches.measure(size, drop_logits), batch)
        runs += [measured] if measured else []
        low, high = (batch, high) if measured and batches.spare_bytes(measured) >= 0 else (low, batch)
        if measured is None or len(runs) < 2:
            batch = _GROWTH * low if high == math.inf else int(low + high) // 2
            continue
        before, last = (batches.spare_bytes(run) for run in runs[-2:])
        slope = max((before - last) / (runs[-1].batch - runs[-2].batch), 1)
        batch = int(min(runs[-1].batch + last // slope, _GROWTH * low, high - 1))
        batch = max(batch, low + 1) if min(before, last) < 0 else batch
    return low, runs[-1] if runs else None


class _Given(Account):
    """Each call has this allowance."""

    def __init__(self, given: Allowance) -> None:
        super().__init__(given.total.memory_bytes, None, for_any_pass=True)
        self._given = given

    def allowance(self) -> Allowance:
        return self._given


class _Search:
    """One capture foresees the batch, which is then planned and run. Each plan foresees whether to try another."""

    def __init__(self, batches: Batches, options: Options, max_overhead: float | None, sample: Measured | None) -> None:
        self._batches, self._options, self._overhead = batches, options, max_overhead
        self._sample, self.was_too_slow = sample or Measured(1, 0, 0, 0), False
        rounding = hardware(batches.example.device).rounding()
        self._counts = {weight.numel() for weight in batches.example.model.parameters()}
        self._scaling = Scaling(rounding, {rounding.most(count * size) for count in self._counts for size in (2, 4, 8)})

    def largest(self, eager_batch: int) -> tuple[Schedule, Measured] | None:
        if self._budget_for(1, is_reserved=False) <= 0:
            return None
        probe = self._batches.attempt(self._probe, telling_batch(eager_batch, self._counts))
        best, low, high, cut = None, 0, math.inf, PRECISION
        batch = max(probe.largest(0, high) if probe else 0, 1)
        while low * (1 + PRECISION) < batch < high:
            log.info("Trying a batch of %d.", batch)
            outcome = self._batches.attempt(self._run, batch)
            if isinstance(outcome, tuple):
                best, low = outcome, batch
                batch = self._after(outcome[0], batch).largest(low, high)
            elif batch == 1 and self._batches.fault_at_one:
                low, batch = 1, 2
            else:
                high, most, cut = batch, int(batch * (1 - cut)), min(2 * cut, 0.5)
                batch = max(min(self._below(outcome, low, batch), most), 1)
        return best

    def _probe(self, batch: int) -> Forecast:
        def study(step: CapturedStep) -> tuple[str, Problem, Eager]:
            return step.capture, *step.tight_problem(self._options)

        trainee = self._batches.sized(batch)
        capture, problem, eager = work_on_step(
            trainee.model, (trainee.args, dict(trainee.kwargs)), self._options, study
        )
        if capture == LIVE:  # no need to try a trace again
            self._options = replace(self._options, capture=LIVE)
        if self._overhead is None:
            self._overhead = eager.forward_s / eager.time_s
        self._scaling = replace(self._scaling, probed=problem.values)
        return self._forecast(problem, batch, eager.time_s * (1 - _TIME_NOISE / 2), is_reserved=True)

    def _after(self, schedule: Schedule, batch: int) -> Forecast:
        """A live schedule's problem has the room for a loss in it."""
        eager_s = schedule.eager_time_s * (1 - _TIME_NOISE)
        forecast = self._forecast(schedule.problem, batch, eager_s, is_reserved=schedule.capture != LIVE)
        return forecast if self._is_too_slow(schedule) else replace(forecast, known=schedule.steps)

    def _is_too_slow(self, schedule: Schedule) -> bool:
        return bool(schedule.recomputed) and schedule.time_s > self._allowed_s(schedule.problem, schedule.eager_time_s)

    def _forecast(self, problem: Problem, batch: int, eager_s: float, is_reserved: bool) -> Forecast:
        return Forecast(
            problem, batch, self._scaling, lambda size: self._budget_for(size, is_reserved),
            self._allowed_s(problem, eager_s), self._options.settings,
        )  # fmt: skip

    def _allowed_s(self, problem: Problem, eager_s: float) -> float:
        if self._overhead is None:
            return eager_s + Eager.of_problem(problem).forward_s
        return eager_s * (1 + self._overhead)

    def _budget_for(self, batch: int, is_reserved: bool) -> int:
        allowance, sample = self._batches.allowance(batch), self._sample
        if sample.output_bytes * batch // sample.batch > allowance.output_bytes:
            return 0
        outside_bytes = sample.outside_bytes * batch // sample.batch if is_reserved else 0
        return int(allowance.pass_bytes(True) * (1 - PRECISION / 2)) - allowance.loss_bytes(
            self._options, outside_bytes
        )

    def _run(self, batch: int) -> tuple[Schedule, Measured] | Schedule | BudgetTooSmall | None:
        """The schedule alone if it is too slow, and None if it is measured to be too large."""
        trainee, planner = self._batches.sized(batch), Planner(self._options)
        planner.account = _Given(self._batches.allowance(batch))
        forward = PlannedForward(trainee.model, planner, own_forward_of(trainee.model))
        forward.install()
        try:
            forward.prepare((trainee.args, dict(trainee.kwargs)))
            if planner.schedules[-1].capture == LIVE:  # its first backward measures what could not be called alone
                trainee.step()
            schedule = planner.schedules[-1]
            if self._is_too_slow(schedule):
                self.was_too_slow = True
                return schedule
            del trainee
            measured = self._batches.measure(batch, self._options.drop_logits)
        except BudgetTooSmall as refusal:
            return refusal.with_traceback(None)
        finally:
            restore(forward.module)
        return (planner.schedules[-1], measured) if self._batches.spare_bytes(measured) >= 0 else None

    def _below(self, outcome: Schedule | BudgetTooSmall | None, low: int, batch: int) -> int:
        """The batch to try after this one has failed."""
        if isinstance(outcome, Schedule):
            return self._after(outcome, batch).largest(low, batch)
        if outcome is None:
            return (low + batch) // 2
        allowance = self._batches.allowance(batch)
        needed_bytes = allowance.pass_bytes(True) + allowance.total.input_bytes
        return int(batch * needed_bytes / (needed_bytes + outcome.smallest - allowance.total.memory_bytes))


def _refusal(batches: Batches, was_too_slow: bool) -> CheckmateError:
    total = batches.allowance(1).total
    sentences = (
        f"No batch fits in {format_bytes(total.memory_bytes)}{' within the overhead' * was_too_slow}.",
        unit_hint(total.memory_bytes, total.standing_bytes, takes_shares=False),
        f"Beside the pass, it goes to: {total}.",
        batches.fault_at_one and f"The model rejects a batch of 1 ({batches.fault_at_one}), and 2 is too many.",
        f"Allow more memory{' or more overhead' * was_too_slow}.",
    )
    return CheckmateError(" ".join(filter(None, sentences)))
