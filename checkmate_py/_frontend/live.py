"""The engine that runs the real `forward` at every step, and decides only which saved tensors stay."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._core.errors import CannotTrace, CheckmateError
from .._core.schedule import InputSpec, Schedule
from .._live import Costs, Directory, Forward, LiveStep, record
from .._measure.trainee import Trainee
from .._planning.captured import Call, input_specs
from .._planning.live import LiveCall
from .._planning.live_fitting import Fitted, LivePlanner
from .._planning.options import Options
from .._planning.planner import Planner
from .._torch import private, private_autograd
from .._torch.device import is_out_of_memory
from .._torch.flags import kernel_flags
from .checkpoints import note_replaced, run_again_in_backward
from .functions import Function, name_of

log = logging.getLogger("checkmate_py")

ASKED = 'it was given capture="live"'

_MOST_PROGRAMS = 32


class LiveEngine:
    """`reason` says why the model has no trace."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], planner: Planner, reason: str = ASKED) -> None:
        check_options(planner.options, name_of(module), reason)
        self.schedule: Schedule | None = None
        self._module, self.reason, self._plans = module, reason, LivePlanner(planner)
        self._recording = _Recording(module, forward)
        self._planner, self._programs = planner, dict[tuple[Any, ...], Fitted]()

    def run(self, call: Call) -> Any:
        inputs, outer = input_specs(call), private_autograd.outer_saving_hooks()
        self._count_before(call)
        followed = self._plans.nearest(inputs)
        limit_bytes, kept = self._plans.for_forward(followed, inputs) if followed else (0, None)
        checkpoint = outer if outer is not None and private_autograd.is_checkpoint(outer[0]) else None
        if checkpoint:
            outer = kept = None  # it wants nothing kept, and replays do its work
        output, forward = self._recording.run(call, limit_bytes, kept)
        if forward.met_checkpoint:
            note_replaced(self._module)
        if forward.saved or forward.returned:
            with private.modes_set_aside():
                fitted, recording = self._fitted(forward, inputs, followed), self._recording
                waiting = self._planner.begin_pass(recording.name, recording.costs.device, fitted.need)
                forward.follow(fitted.program, outer, waiting)
        if checkpoint and forward.saved:
            run_again_in_backward(forward.returned, *checkpoint)
        return output

    def _count_before(self, call: Call) -> None:
        """Afterwards, what forward has left would count twice. Before a function's first call, no model is known."""
        if (account := self._planner.account) and self._recording.directory.roots:
            with private.modes_set_aside():
                account.meet(self._recording.device(call), ())
                account.allowance()

    def _fitted(self, forward: Forward, inputs: tuple[InputSpec, ...], followed: Schedule | None) -> Fitted:
        changes, account = self._recording.costs.changes, self._planner.account
        identity = forward.identity()
        found = self._programs.get((id(followed), changes, identity))
        if found is None or (account and not account.allowance().admits(found.need)):
            found = self._plans.fit(self._recording.live_call(forward, inputs), followed)
            if found.schedule is followed:
                if len(self._programs) >= _MOST_PROGRAMS:
                    del self._programs[next(iter(self._programs))]
                self._programs[id(followed), changes, forward.identity()] = found
        self.schedule = found.schedule
        return found

    def prepare(self, call: Call) -> None:
        self._count_before(call)
        live_call = rehearse(self._module, self._recording.forward, call)
        self.schedule = self._plans.fit(live_call, self._plans.nearest(live_call.inputs)).schedule

    def listings(self) -> list[str]:
        raise CheckmateError(
            f"{name_of(self._module)} has no generated code, because it runs live: {self.reason}. "
            "checkmate_py.report(schedule) shows what it keeps and replays."
        )

    def forget(self) -> None:
        self._programs.clear()

    def release(self) -> None:
        """It keeps no memory between steps."""


def check_options(options: Options, name: str, reason: str) -> None:
    for option in ("arena", "drop_logits", "fuse"):
        if getattr(options, option):
            message = f"`{option}=True` needs a trace, and {name} has none: {reason}. Leave that option out."
            raise CannotTrace(message, reason)


def rehearse(module: nn.Module, forward: Callable[..., Any], call: Call) -> LiveCall:
    """Record and measure a forward, and undo it."""
    recording = _Recording(module, forward)
    with recording.undone(call), torch.enable_grad():
        _, recorded = recording.run(call, 0, None)
        if not recorded.returned and not recorded.held:
            raise CheckmateError(f"No output of {name_of(module)} needs a gradient, so there is nothing to plan.")
        with private.modes_set_aside():
            return recording.live_call(recorded, input_specs(call))


def own_error(module: nn.Module, forward: Callable[..., Any], call: Call) -> Exception | None:
    """What the call raises in eager. To a tracer, a mistake in it looks like any code that cannot be traced."""
    try:
        recording = _Recording(module, forward)
        with recording.undone(call):
            recording.run(call, 0, None)
    except Exception as error:
        return None if isinstance(error, CheckmateError) or is_out_of_memory(error) else error
    return None


def parts_of(function: Function, call: Call) -> tuple[list[nn.Module], list[Tensor]]:
    """The outermost modules that a function calls, and all the parameters that its result depends on."""
    recording = _Recording(function, function.function)
    with recording.undone(call), torch.enable_grad():
        _, recorded = recording.run(call, 0, None)
    pending, seen = [tensor.grad_fn for tensor in recorded.returned], {}
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = getattr(node, "variable", None)
            pending += [target for target, _ in node.next_functions]
    return recording.directory.roots, [leaf for leaf in seen.values() if isinstance(leaf, nn.Parameter)]


class _Recording:
    """What the forwards of one model share: the names of its modules, and the costs of its ops."""

    costs: Costs

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        if any(isinstance(inner, nn.DataParallel) and len(inner.device_ids) > 1 for inner in module.modules()):
            raise CheckmateError("nn.DataParallel runs on several threads. Use DistributedDataParallel instead.")
        if isinstance(module, torch.jit.ScriptModule):  # its optimizer would merge the ops into one autograd node
            forward = torch.jit.optimized_execution(False)(forward)
        self.name, self.forward = name_of(module), forward
        self.directory = Directory(None if isinstance(module, Function) else module)
        self._setting: tuple[Any, ...] | None = None

    def run(self, call: Call, limit_bytes: int, kept: Any) -> tuple[Any, Forward]:
        setting = self.device(call), torch.get_num_threads(), kernel_flags()
        if setting != self._setting:
            earlier = self.costs.changes + 1 if self._setting else 0
            self._setting, self.costs = setting, Costs(setting[0])
            self.costs.changes = earlier
        return record(self.forward, call, self.directory, self.costs, limit_bytes, kept)

    def device(self, call: Call) -> torch.device:
        """A GPU, if any input or model is on one. Before a function's first call, its models are not known."""
        roots = self.directory.roots
        tensors = [*private.tree_leaves(call), *(next(root.parameters(), None) for root in roots)]
        devices = [tensor.device for tensor in tensors if isinstance(tensor, Tensor)]
        if not roots and self._setting is None and torch.cuda.is_initialized() and torch.cuda.memory_allocated():
            devices.append(torch.device("cuda", torch.cuda.current_device()))
        return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))

    def live_call(self, forward: Forward, inputs: tuple[InputSpec, ...]) -> LiveCall:
        weights = list(nn.ModuleList(self.directory.roots).parameters())
        return LiveCall(LiveStep(self.name, forward, self.costs), inputs, weights, self.costs.device)

    @contextlib.contextmanager
    def undone(self, call: Call) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            def protect(root: nn.Module) -> None:
                with private_autograd.without_modes():
                    stack.enter_context(Trainee(root, (), {}).undone())

            stack.enter_context(Trainee(nn.ModuleList(self.directory.roots), *call).undone())
            self.directory.on_new_root = protect
            yield
