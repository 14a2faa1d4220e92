"""Keeps a whole training run within a limit: works out, call by call, what is left for the pass."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._core.budget import format_bytes, parse_size
from .._core.errors import BudgetTooSmall, CheckmateError, brief
from .._core.solution import NOT_FOUND
from .._core.total import Total
from .._measure.optimizers import OptimizerSpec, read_optimizer
from .._torch import private
from .._torch.device import expandable_margin_bytes, hardware
from .allowance import Allowance
from .census import Census, Optimizers, own_bytes
from .holdings import Holdings
from .hooks import GradientHooks
from .passes import Caller, Need, claimed_bytes, waiting_passes

T = TypeVar("T")
log = logging.getLogger("checkmate_py")

WHOLE_DEVICE_MARGIN = 0.1  # the least. Other programs, and libraries outside PyTorch's allocator, need room too

_TIGHT = 0.5  # of what is free. Where a pass's tensors differ much in size, their gaps can be half as large as they are
_FIRST_SEARCHES = 2  # calls that search the process. By the second, the optimizer has made its state
_SEARCH_SHARE = 0.01  # of the training's time, for later searches
_DIGITS = 5  # binary ones, of the CPU's free memory. It differs from run to run, and the cached schedule must be found


class Account:
    """Without `memory_bytes` the limit is the whole device. Without an `optimizer`, the process is searched for one.

    Call `begin` before each pass. A plan `for_any_pass` is not made for the gradients and the device as they are now.
    """

    def __init__(self, memory_bytes: int | None, optimizer: OptimizerSpec | None, for_any_pass: bool = False) -> None:
        self.memory_bytes, self.optimizer, self._for_any_pass = memory_bytes, optimizer, for_any_pass
        self.hooks = GradientHooks(self._check_kept)
        self.latest: Need | None = None  # of the latest pass
        self._met: dict[int, Tensor] = {}  # a function's weights, which only its capture shows
        self._device: torch.device | None = None
        self._census: Census | None = None
        self._allowance: Allowance | None = None
        self._capacity_bytes: int | None = None
        self._held_bytes: int | None = None  # by all tensors, if that is not to be counted now
        self._calls, self._next_search_s, self._may_search, self._other_bytes = 0, 0.0, True, 0
        self._counted: list[Tensor] = []
        self._signs: tuple[Any, ...] = ()
        self._shapes: list[torch.Size] = []  # of the latest pass's inputs
        self._shapes_change, self._can_spare_gaps = False, True

    @staticmethod
    def read(memory: object, optimizer: object, for_any_pass: bool = False) -> "Account":
        memory_bytes = None if memory is None else parse_size(memory, "the memory")
        if memory_bytes == 0:
            raise CheckmateError(f"The memory must be more than zero, found {brief(memory)}. Leave it out for all.")
        return Account(memory_bytes, None if optimizer is None else read_optimizer(optimizer), for_any_pass)

    def to_data(self) -> dict[str, Any]:
        return {"memory": self.memory_bytes, "optimizer": self.optimizer and self.optimizer.to_data()}

    @staticmethod
    def from_data(data: dict[str, Any]) -> "Account":
        return Account.read(data["memory"], data["optimizer"] and OptimizerSpec.from_data(data["optimizer"]))

    def copy(self) -> "Account":
        """For a copy of the model, whose weights the user's optimizer does not have."""
        return Account.from_data(self.to_data())

    def begin(self, module: nn.Module, call: Any, caller: Caller | None = None) -> None:
        self._module, self._caller, self._allowance = module, caller, None
        self._inputs = [leaf for leaf in private.tree_leaves(call) if isinstance(leaf, Tensor)]
        self._calls += 1
        self._may_search = self._calls <= _FIRST_SEARCHES or time.monotonic() >= self._next_search_s

    def end(self, was_refused: bool) -> None:
        """After a refusal all is counted again, as the user may have freed something."""
        self._inputs = []
        if was_refused:
            self._census, self._capacity_bytes, self._calls = None, None, 0

    @contextlib.contextmanager
    def as_it_is_now(self, device: torch.device) -> Iterator[None]:
        """What is allocated inside does not count: it is there for a check, and not for the training."""
        allocated_bytes = hardware(device).allocated_bytes()
        self._held_bytes = Holdings.find().nbytes(device) if allocated_bytes is None else allocated_bytes
        try:
            yield
        finally:
            self._held_bytes = None

    def meet(self, device: torch.device, arguments: Sequence[Any]) -> None:
        """Tells of the device that a captured call runs on, and of the tensors that it reads."""
        known = self._met.keys() | map(id, self._module.parameters() if arguments else ())
        new = {id(item): item for item in arguments if isinstance(item, nn.Parameter) and id(item) not in known}
        if device != self._device:
            self._device, self._capacity_bytes, self._census, self._allowance = device, None, None, None
        if new:
            self._met, self._census, self._allowance = self._met | new, None, None

    def within(self, plan: Callable[[Allowance], T]) -> T:
        """Until a backward has shown that hooks use up the gradients, that is relied on only if nothing else fits.

        The allocator's gaps are no reason to refuse a pass, as it may be able to use them.
        """
        allowance = self.allowance()
        try:
            return plan(allowance)
        except BudgetTooSmall:
            total, device = allowance.total, self._device
            assert device is not None
            if total.margin_bytes > _margin_bytes(device, allowance.is_whole_device, 0, total.memory_bytes):
                self._can_spare_gaps = False
                log.warning(
                    "This pass fits only if it can use the gaps between CUDA's tensors. If the memory runs out, set "
                    "PYTORCH_ALLOC_CONF=expandable_segments:True, which leaves smaller ones."
                )
            elif self.hooks.are_unknown:
                self.hooks.trust()
            else:
                raise
        self._allowance = None
        return self.within(plan)

    def admit(self, need: Need) -> None:
        """Call this as a pass starts. No margin of a fair size covers the gaps that a tight one can leave."""
        self.latest, allowance = need, self.allowance()
        free_bytes = allowance.pass_bytes(need.releases_gradients) + allowance.total.margin_bytes
        if self._device and need.peak_bytes > _TIGHT * free_bytes and hardware(self._device).avoid_gaps():
            log.warning(
                "Memory is tight, so CUDA's allocator now uses expandable segments, which leave smaller gaps. "
                "Set PYTORCH_ALLOC_CONF=expandable_segments:True to silence this, or :False to forbid it."
            )

    @property
    def has_gradients(self) -> bool:
        return self._census is not None and any(weight.grad is not None for weight, _ in self._census.trained)

    def allowance(self) -> Allowance:
        """For the call that has begun. It counts the device's memory as it is when first asked."""
        if self._allowance is None:
            assert self._device is not None
            self._allowance = self._count(self._device)
        return self._allowance

    def _count(self, device: torch.device) -> Allowance:
        hardware(device).set_up_libraries()
        if (shapes := [tensor.shape for tensor in self._inputs if not tensor.is_nested]) != self._shapes:
            self._shapes, self._shapes_change = shapes, bool(self._shapes)
            hardware(device).before_other_sizes()
        waiting = waiting_passes(device)
        is_unsure = self._calls <= _FIRST_SEARCHES or not hardware(device).is_asynchronous or not self._optimizers.found
        must_search = self._census is None or (self._may_search and is_unsure and not waiting)
        held_bytes = self._search(device) if must_search else None
        census = self._current_census(device)
        if (allocated_bytes := hardware(device).allocated_bytes()) is not None:
            held_bytes = allocated_bytes - sum(each.need.kept_bytes for each in waiting)
        held_bytes = held_bytes if self._held_bytes is None else self._held_bytes
        input_bytes = sum(own_bytes(tensor, device) for tensor in {id(t): t for t in self._inputs}.values())
        own, foreign = census.gradients(self.hooks.releasing)
        known_bytes = census.held_bytes + input_bytes + own.present_bytes + foreign.present_bytes
        if held_bytes is not None:
            self._other_bytes = max(held_bytes - known_bytes, 0)
        if self._capacity_bytes is None:
            self._capacity_bytes = _capacity_bytes(device, known_bytes + self._other_bytes)

        cost, is_whole, has_hooks = census.cost, self._is_whole_device(), bool(self.hooks.releasing)
        # At one shape, the gaps are where the last pass's tensors were, and this one's fit there again.
        gap_bytes = hardware(device).gap_bytes() if self._shapes_change and self._can_spare_gaps else 0
        margin_for = partial(_margin_bytes, device, is_whole, gap_bytes)
        staying_bytes = own.staying_bytes + foreign.staying_bytes
        limit_bytes = self._capacity_bytes if is_whole or not self.memory_bytes else self.memory_bytes
        temporary_bytes = cost.one_step_bytes if has_hooks and not staying_bytes else cost.step_bytes
        total = Total(
            limit_bytes, census.parameter_bytes, census.buffer_bytes, input_bytes, staying_bytes,
            max(cost.state_bytes, census.state_bytes), temporary_bytes, self._other_bytes, margin_for(limit_bytes),
            self._optimizers.counted.name,
        )  # fmt: skip
        is_second_call = self._caller is not None and self._caller.is_second_call(waiting)
        # Autograd sums the gradients of a model's waiting passes before it adds them to `.grad`.
        summed_bytes = census.trained_bytes if is_second_call else 0
        could_expand = hardware(device).margin_bytes(limit_bytes) > expandable_margin_bytes(limit_bytes)
        return Allowance(
            total, is_whole, self._optimizers.is_assumed, margin_for,
            present_bytes=own.present_bytes + foreign.staying_bytes,
            prefers_release=self._for_any_pass or has_hooks or census.has_bucket_views or own.present_bytes > 0,
            hook_bytes=cost.one_step_bytes if has_hooks else 0,
            waiting_bytes=claimed_bytes(waiting) + summed_bytes, is_second_call=is_second_call,
            could_use_expandable_segments=could_expand,
        )  # fmt: skip

    def _is_whole_device(self) -> bool:
        """A card of 24 GB has less than that for PyTorch."""
        if self.memory_bytes is None or self._for_any_pass:
            return self.memory_bytes is None
        return (self._capacity_bytes or 0) < self.memory_bytes

    def _weights(self) -> list[Tensor]:
        weights = ({id(weight): weight for weight in self._module.parameters()} | self._met).values()
        return [weight for weight in weights if not nn.parameter.is_lazy(weight)]

    def _search(self, device: torch.device) -> int:
        """Finds the optimizers and DDP. Returns the bytes of all tensors, where the allocator keeps no count."""
        began, holdings, weights = time.monotonic(), Holdings.find(), self._weights()
        self._optimizers = Optimizers.of(self.optimizer, holdings, weights, device)
        self._in_buckets = holdings.in_buckets()
        self._census, self._may_search = None, False
        found = 0 if hardware(device).allocated_bytes() is not None else holdings.nbytes(device)
        self._next_search_s = began + (time.monotonic() - began) / _SEARCH_SHARE
        return found

    def _current_census(self, device: torch.device) -> Census:
        if self._census is None or self._signs != self._signs_of(self._counted):
            self._counted = self._weights()
            buffers = [buffer for buffer in self._module.buffers() if not nn.parameter.is_lazy(buffer)]
            self._census = Census.take(self._counted, buffers, self._optimizers, self._in_buckets, device)
            self._signs = self._signs_of(self._counted)
            if not self._for_any_pass:
                self.hooks.watch(weight for weight, _ in (*self._census.trained, *self._census.foreign))
        return self._census

    def _signs_of(self, weights: Sequence[Tensor]) -> tuple[Any, ...]:
        """What is quick to check, and changes when the census does."""
        return [w.requires_grad for w in weights], [w.dtype for w in weights[:1]], self._optimizers.state_count()

    def _check_kept(self) -> None:
        allowance, need, census = self._allowance, self.latest, self._census
        if not (allowance and need and census):
            return
        kept = sum(nbytes for weight, nbytes in (*census.trained, *census.foreign) if weight.grad is not None)
        real = replace(
            allowance, total=replace(allowance.total, gradient_bytes=max(kept, allowance.total.gradient_bytes))
        )
        if not real.admits(need):
            over_bytes = max(need.peak_bytes - real.pass_bytes(True), need.output_bytes - real.output_bytes)
            raise BudgetTooSmall(
                f"This backward may have passed the memory of {format_bytes(real.total.memory_bytes)}: it was planned "
                f"for hooks that use up the gradients, and {format_bytes(kept)} of them have stayed. Set each `.grad` "
                "to None in its hook, or allow more memory.", real.memory_with(over_bytes), NOT_FOUND,
            )  # fmt: skip


def _capacity_bytes(device: torch.device, held_bytes: int) -> int:
    if hardware(device).allocated_bytes() is not None:
        return hardware(device).capacity_bytes()
    capacity = held_bytes + hardware(device).free_bytes()
    grain = 2 ** max(capacity.bit_length() - _DIGITS, 0)
    return int(capacity // grain * grain)


def _margin_bytes(device: torch.device, is_whole_device: bool, gap_bytes: int, limit_bytes: int) -> int:
    least_bytes = int(WHOLE_DEVICE_MARGIN * limit_bytes) * is_whole_device
    return max(hardware(device).margin_bytes(limit_bytes, gap_bytes), least_bytes)
