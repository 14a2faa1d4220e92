"""The largest batch that fits a total amount of memory."""

import logging
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._core.budget import Budget, format_bytes, parse_size, unit_hint
from .._core.errors import BudgetTooSmall, CheckmateError, OpTooLarge, brief
from .._core.schedule import LIVE, Schedule
from .._frontend.api import check_module, optimize, read_call, restore
from .._frontend.steps import CapturedStep, capture_step
from .._measure.trainee import Trainee
from .._planning.refusal import unread_refusals
from .._planning.search import Options
from .._torch import private
from .._torch.device import hardware, is_out_of_memory
from .faults import fault_of, reason_of
from .twin import twin

log = logging.getLogger("checkmate_py")

T = TypeVar("T")

_PRECISION = 0.02
_TIME_LIMIT_S = 5


@dataclass(frozen=True)
class BatchLimit:
    """Both batches were run, with the optimizer's step. `eager_batch` is 0 if eager fits none."""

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
            f"measured  {format_bytes(self.measured_bytes)} in all, for a step with the optimizer"
        )


def max_batch(
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    memory: int | str,
    optimizer: str = "adamw",
    max_overhead: float | None = None,
    exact: bool = False,
    drop_logits: bool = False,
    capture: str = "auto",
    **solver_options: Any,
) -> BatchLimit:
    """The largest batch, to within 2%, for which weights, optimizer state, inputs and a step fit in `memory`.

    The arguments are an example batch: each tensor as long as the first is repeated to size.
    optimizer: a class of torch.optim, or "momentum" for SGD with it.
    max_overhead: the most added time, as a share of eager's. The default is one more forward pass.
    """
    if max_overhead is not None and not (isinstance(max_overhead, numbers.Real) and max_overhead >= 0):
        raise CheckmateError(f"The overhead must be a share of eager's time, such as 0.3, found {brief(max_overhead)}.")
    solver_options = {"time_limit": _TIME_LIMIT_S} | solver_options
    options = Options.read(1, solver_options, exact, drop_logits=drop_logits, capture=capture)
    model, call, memory_bytes = check_module(model), read_call(model, args, kwargs), parse_size(memory, "the memory")
    make_optimizer, example = _optimizer(optimizer), twin(Trainee(model, *call), shares_weights=True)
    with example.undone(), unread_refusals():
        trial = _Trial(example, memory_bytes, make_optimizer, options)
        attempt = trial.attempt
        eager_batch = _largest(lambda size: bool(attempt(trial.eager_fits, size)), 0, precision=0)
        while eager_batch and not attempt(trial.total_bytes, eager_batch):
            eager_batch = int(eager_batch * (1 - _PRECISION))
        plan = cache(partial(attempt, partial(trial.plan, max_overhead)))
        batch = _largest(lambda size: plan(size) is not None, eager_batch, _PRECISION)
        while batch:
            if (schedule := plan(batch)) and (total := attempt(trial.total_bytes, batch, schedule)):
                overhead = schedule.time_s / schedule.eager_time_s - 1
                return BatchLimit(batch, eager_batch, memory_bytes, total, trial.fixed_bytes, overhead, schedule)
            batch = int(batch * (1 - _PRECISION))
    raise trial.refusal()


def _largest(fits: Callable[[int], bool], low: int, precision: float) -> int:
    """Doubles from `low`, which fits or is zero, and then bisects. It tries 2 before 1, which batch norm may reject."""
    high = max(2 * low, 2)
    while fits(high):
        low, high = high, 2 * high
    while high - low > max(1, precision * low):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _optimizer(name: str) -> Callable[..., torch.optim.Optimizer]:
    kinds = {key.lower(): kind for key, kind in vars(torch.optim).items() if isinstance(kind, type)}
    known = {key: kind for key, kind in kinds.items() if key not in ("optimizer", "lbfgs", "sparseadam", "muon")}
    makers: dict[str, Any] = known | {"momentum": partial(torch.optim.SGD, momentum=0.9)}
    if not isinstance(name, str) or name.lower() not in makers:
        raise CheckmateError(f"There is no optimizer {brief(name)}. Choose from: {', '.join(sorted(makers))}.")
    return makers[name.lower()]


class _Trial:
    def __init__(self, example: Trainee, memory_bytes: int, optimizer: Callable[..., Any], options: Options) -> None:
        self.example, self.memory_bytes, self.options = example, memory_bytes, options
        self.weights = [weight for weight in example.model.parameters() if weight.requires_grad]
        if any(tensor.is_nested or tensor.layout != torch.strided for tensor in example.inputs):
            raise CheckmateError("max_batch cannot repeat a sparse or nested input. Pass a dense or padded one.")
        self.length = next((len(tensor) for tensor in example.inputs if tensor.ndim), 0)
        if not self.weights or not self.length:
            raise CheckmateError("max_batch needs a model with weights to train, and an example batch of tensors.")
        self.fault_at_one, self.was_too_slow = "", False
        try:
            self.optimizer = optimizer(self.weights, lr=1e-9)
            self._update()
        except (RuntimeError, ValueError) as error:
            raise CheckmateError(f"The optimizer fails with {reason_of(error)}. Choose another.") from error
        held = [
            *example.model.parameters(),
            *example.model.buffers(),
            *private.tree_leaves(list(self.optimizer.state.values())),
        ]
        self.fixed_bytes = sum(t.nbytes for t in held if isinstance(t, Tensor) and t.device == example.device)

    def _update(self) -> None:
        try:
            for weight in self.weights:
                weight.grad = torch.zeros_like(weight)
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()

    def _sized(self, batch: int) -> tuple[Trainee, int]:
        """The trainee at this batch, and the bytes that are left for its step."""

        def repeat(tensor: Tensor) -> Tensor:
            if not tensor.ndim or len(tensor) != self.length:
                return tensor
            return tensor.detach()[torch.arange(batch) % self.length].requires_grad_(tensor.requires_grad)

        args, kwargs = private.tree_map_only(Tensor, repeat, (self.example.args, dict(self.example.kwargs)))
        trainee = Trainee(self.example.model, args, kwargs)
        return trainee, self.memory_bytes - self.fixed_bytes - sum(tensor.nbytes for tensor in trainee.inputs)

    def attempt(self, work: Callable[..., T], batch: int, *args: Any) -> T | None:
        """None if the budget or the device runs out, or if the model rejects a batch of one, as batch norm does."""
        try:
            return work(batch, *args)
        except (BudgetTooSmall, OpTooLarge):
            return None
        except Exception as error:
            if is_out_of_memory(error) or self._rejects_one(batch):
                return None
            raise

    def _rejects_one(self, batch: int) -> bool:
        """After an error: raises the model's own, if it has one at any other size."""
        if (fault := fault_of(self._sized(batch)[0])) is None:
            return False
        if batch == 1:
            self.fault_at_one = reason_of(fault)
            return True
        if own := fault_of(self.example):
            raise own from None
        raise CheckmateError(
            f"The model fails at a batch of {batch}, with {reason_of(fault)}. max_batch repeats the samples of each "
            f"input whose first size is {self.length}. Let the model take any batch size, and give an example whose "
            "batch size is no other input's first size."
        ) from fault

    def refusal(self) -> CheckmateError:
        trained = sum(weight.nbytes for weight in self.weights)
        sentences = (
            f"No batch fits in {format_bytes(self.memory_bytes)}{' within the overhead' * self.was_too_slow}.",
            unit_hint(self.memory_bytes, self.fixed_bytes, takes_shares=False),
            f"The weights and the optimizer's state take {format_bytes(self.fixed_bytes)}, and the gradients "
            f"{format_bytes(trained)}.",
            self.fault_at_one and f"The model rejects a batch of 1 ({self.fault_at_one}), and 2 is too many.",
            f"Allow more memory{' or more overhead' * self.was_too_slow}.",
        )
        return CheckmateError(" ".join(filter(None, sentences)))

    def eager_fits(self, batch: int) -> bool:
        trainee, room = self._sized(batch)
        return room > 0 and self._step(trainee, replace(self.options, drop_logits=False)).eager_peak_bytes() <= room

    def _step(self, trainee: Trainee, options: Options) -> CapturedStep:
        """A model that has gone live at one size is not traced again at the next."""
        step = capture_step(trainee.model, (trainee.args, dict(trainee.kwargs)), options)
        if step.capture == LIVE and not self.options.drop_logits:
            self.options = replace(self.options, capture=LIVE)
        return step

    def plan(self, max_overhead: float | None, batch: int) -> Schedule | None:
        trainee, room = self._sized(batch)
        if room <= 0:
            return None
        log.info("Trying a batch of %d.", batch)
        step = self._step(trainee, self.options)
        schedule, eager = step.schedule(replace(self.options, budget=Budget("bytes", room))), step.eager()
        allowed_s = eager.forward_s if max_overhead is None else max_overhead * eager.time_s
        if schedule.time_s <= eager.time_s + allowed_s or not schedule.recomputed:
            return schedule
        self.was_too_slow = True
        return None

    def total_bytes(self, batch: int, schedule: Schedule | None = None) -> int | None:
        """Measured, or None if it is too much. The optimizer's own step holds the gradients and its temporaries."""
        hardware(self.example.device).release_cached()  # what other sizes left would fragment it
        trainee, room = self._sized(batch)
        try:
            if schedule:
                optimize(trainee.model, schedule=schedule)
            trainee.step()
            peak = max(trainee.peak_bytes(), hardware(trainee.device).peak_bytes(self._update))
        finally:
            restore(trainee.model)
        return self.memory_bytes - room + peak if peak <= room else None
