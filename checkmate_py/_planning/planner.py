"""Finds the schedule for a captured call: one in use, one from the cache, or a new one."""

import contextlib
import logging
import math
from collections.abc import Hashable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from .._core.budget import Budget, format_bytes
from .._core.errors import BudgetTooSmall, CheckmateError, brief
from .._core.fields import Fields
from .._core.schedule import InputSpec, Schedule, planned_for, schedule_from_data, schedule_to_data
from .._core.solution import REPAIR
from .._measure.profile import machine, signature
from .._rewrites import RELEASE
from .._rewrites.fusion import check_compiler
from .._solvers import Settings, warn_if_fallback
from .._torch.device import hardware
from .._torch.private_inductor import missing_compiler
from .account import Account
from .allowance import Allowance
from .captured import CapturedCall
from .once import solved_once
from .options import Options, note_not_fused
from .passes import Caller, Need, Pass
from .search import Eager, new_schedule

log = logging.getLogger("checkmate_py")

_FORMAT, _VERSION = "checkmate-saved-model", 2
_AGAIN_SHARE = 0.25  # of the time limit: a smaller shape has room to spare
_MOST_REPAIRED = 16
AUTO_MARGIN = 0.1
_OPTIMIZER_COPIES = 2  # Adam's two moments, which it allocates only after the first step


def make_schedule(captured: CapturedCall, options: Options) -> Schedule:
    if options.budget.kind == "auto":
        options = replace(options, budget=Budget("bytes", free_budget(captured.graph.device, captured.arguments)))
    if options.fuse:
        check_compiler(captured.graph.device)
    elif options.is_compiled and (missing := missing_compiler(captured.graph.device)):
        note_not_fused(captured.name, missing)
        options = replace(options, is_compiled=False)
    signatures = [signature(node.variants[0]) for node in captured.graph.nodes]
    identity = captured.graph.fingerprint, signatures, captured.weights_digest, repr(captured.inputs), repr(options)

    def solve() -> Any:
        schedule, released = _new_schedule(captured, options), {RELEASE: ("all",)} if captured.releases else {}
        return schedule_to_data(replace(schedule, rewrites={**schedule.rewrites, **released}))

    schedule, data = solved_once(
        "schedules", (machine(captured.graph.device), *identity, captured.releases), options.settings, solve,
        lambda data: _usable(data, captured, options.settings.margin),
    )  # fmt: skip
    schedule = schedule or schedule_from_data(data)
    warn_if_fallback(schedule.solution)
    log.info("%s", schedule)
    return schedule


def schedule_within(captured: CapturedCall, options: Options, allowance: Allowance) -> Schedule:
    options = replace(options, reserve_bytes=allowance.loss_bytes(options, captured.graph.outside_loss_bytes))
    captured = captured.releasing() if allowance.prefers_release else captured
    return allowance.plan(options, captured.graph.output_bytes, partial(make_schedule, captured))


def _new_schedule(captured: CapturedCall, options: Options) -> Schedule:
    """The room for copies of buffers must not cost a budget in which eager fits."""
    try:
        return new_schedule(captured, options)
    except BudgetTooSmall as error:
        copy_bytes = captured.copy_bytes()
        asked = copy_bytes and options.budget.in_bytes(Eager.of(captured).peak_bytes)
        if asked and error.smallest - asked <= copy_bytes:
            with contextlib.suppress(BudgetTooSmall):
                return new_schedule(captured.without_copies(), options)
        raise


def free_budget(device: torch.device, arguments: Sequence[Any]) -> int:
    """Rounded down to five binary digits, so that a small change in free memory still finds the cached schedule."""
    trained = [item for item in arguments if isinstance(item, torch.nn.Parameter) and item.requires_grad]
    # With accumulation, an earlier step's gradients lie beside the new ones. Those that exist are not free memory.
    to_come = sum(weight.nbytes * (_OPTIMIZER_COPIES + (weight.grad is None)) for weight in trained)
    free = hardware(device).free_bytes() * (1 - AUTO_MARGIN) - to_come
    grain = 2 ** max(int(math.log2(max(free, 1))) - 4, 0)
    return max(int(free) // grain * grain, 1)


def _usable(data: Any, captured: CapturedCall, margin: float) -> Schedule | None:
    try:
        schedule = schedule_from_data(data)
    except CheckmateError:
        return None
    return schedule if captured.holds(schedule, margin) and not captured.repeats_kept(schedule) else None


class Planner:
    """The schedules of one model. Given `loaded`, it never plans for another model, mode or larger shape.

    With an `account`, each call's allowance takes the place of the budget.
    """

    account: Account | None = None
    largest: tuple[InputSpec, ...] | None = None  # the inputs that the user has declared. They are planned first

    def __init__(self, options: Options, loaded: Schedule | None = None) -> None:
        self.options, self.loaded = options, loaded
        self.schedules = [loaded] if loaded else []
        self.caller = Caller()
        self._modes: dict[int, set[Hashable]] = {}  # those in which each schedule, by its number, has served
        self.trusts_traces = False  # it was saved with traced schedules by the release that had no other kind

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only that release pickled the planner itself."""
        vars(self).update({"trusts_traces": bool(state["schedules"]), "caller": Caller()} | state)

    def copy(self) -> "Planner":
        twin = Planner(self.options, self.loaded)
        twin.schedules, twin._modes = list(self.schedules), {at: set(modes) for at, modes in self._modes.items()}
        twin.trusts_traces, twin.account = self.trusts_traces, self.account and self.account.copy()
        return twin

    def start_fusing(self) -> None:
        self.options, self.schedules, self._modes = replace(self.options, is_compiled=True), [], {}

    def forget(self, schedule: Schedule) -> None:
        gone = next(at for at, known in enumerate(self.schedules) if known is schedule)
        del self.schedules[gone]
        self._modes = {at - (at > gone): modes for at, modes in self._modes.items() if at != gone}

    def schedule_for(self, captured: CapturedCall, mode: Hashable) -> Schedule:
        """`mode` stands for all that changes the graph, but for the inputs."""
        schedule = self._allowed(captured, self.account) if self.account else self._find(captured, mode)
        self.adopt(schedule, mode)
        return schedule

    def may_resize(self, captured: CapturedCall) -> bool:
        """For the first call of a trace. A stored schedule is checked in full, and so is one for these very inputs."""
        is_stored = self.loaded or self.trusts_traces
        return not is_stored and all(schedule.inputs != captured.inputs for schedule in self.covering(captured))

    def adopt(self, schedule: Schedule, mode: Hashable) -> None:
        """A new one takes the place of the repaired ones that it covers, and of the oldest if there are too many."""
        if all(schedule is not known for known in self.schedules):
            repaired = [known for known in self.schedules if known.solution.solver == REPAIR]
            staying = [k for k in repaired if _kind(k) != _kind(schedule) or not covers(schedule, k.inputs)]
            for known in repaired:
                if all(known is not other for other in staying[1 - _MOST_REPAIRED :]):
                    self.forget(known)
            self.schedules.append(schedule)
        self._modes.setdefault(next(at for at, s in enumerate(self.schedules) if s is schedule), set()).add(mode)

    def budget_holder(self, inputs: tuple[InputSpec, ...], weights_digest: str, mode: Hashable) -> Schedule | None:
        """The schedule whose bytes bind a call that none for its own graph covers."""
        return self._larger(inputs, weights_digest, mode) or self._of_largest(inputs, mode)

    def _of_largest(self, inputs: tuple[InputSpec, ...], mode: Hashable) -> Schedule | None:
        """A share is one of the declared batch's peak, whatever the call."""
        if self.options.budget.kind != "share" or self.largest in (None, inputs):
            return None
        found = [
            (mode in self._modes.get(at, ()), at) for at, s in enumerate(self.schedules) if s.inputs == self.largest
        ]
        return self.schedules[max(found)[1]] if found else None

    def begin_pass(self, name: str, device: torch.device, need: Need) -> Pass:
        """The executor holds the result until the pass's saved values are freed."""
        if self.account:
            self.account.admit(need)
        else:
            self.caller.note_second_call(name, device)
        return Pass(self.caller, device, need)

    def need(self, captured: CapturedCall, schedule: Schedule) -> Need:
        graph, reserve_bytes = captured.graph, schedule.reserve_bytes
        if self.account:
            reserve_bytes = self.account.allowance().loss_bytes(self.options, graph.outside_loss_bytes)
        problem, releases = captured.problem_of(schedule), RELEASE in schedule.rewrites
        return Need.of(problem, schedule.step_lists, reserve_bytes, graph.output_bytes, releases)

    def _allowed(self, captured: CapturedCall, account: Account) -> Schedule:
        allowance, margin = account.allowance(), self.options.settings.margin
        for schedule in reversed(self.covering(captured)):
            if captured.holds(schedule, margin) and allowance.admits(self.need(captured, schedule)):
                return schedule
        return account.within(partial(schedule_within, captured, self.options))

    def covering(self, captured: CapturedCall) -> list[Schedule]:
        """Those for the call's graph, at its shapes or larger ones."""
        return [s for s in self.schedules if captured.has_graph_of(s) and captured.is_covered_by(s)]

    def _larger(self, inputs: tuple[InputSpec, ...], weights_digest: str, mode: Hashable) -> Schedule | None:
        """One for the same model at a larger shape. A size of one can take other ops, and keeps that budget."""
        alike = (s for at, s in enumerate(self.schedules) if mode in self._modes.get(at, ()) and covers(s, inputs))
        return next(
            (s for s in alike if s.weights_digest == weights_digest and _shapes(s.inputs) != _shapes(inputs)), None
        )

    def _find(self, captured: CapturedCall, mode: Hashable) -> Schedule:
        covering = self.covering(captured)
        for schedule in reversed(covering):
            if not captured.holds(schedule, self.options.settings.margin):
                continue
            if not (repeated := captured.repeats_kept(schedule)):
                return schedule
            if self.loaded or self.trusts_traces:
                log.warning(
                    "The stored schedule computes %s again, which is wrong if that draws, or if its buffers or weights "
                    "move before backward. A new plan would not.", repeated,
                )  # fmt: skip
                return schedule
        shapes = ", ".join(map(str, captured.inputs))
        if covering:
            log.warning("The schedule does not hold for the inputs %s here. Solving again in its budget.", shapes)
            return self._solve_again(captured, covering[-1], mode)
        if larger := self._larger(captured.inputs, captured.weights_digest, mode):
            log.warning("The inputs %s take other ops than the schedule's. Solving again in its budget.", shapes)
            return self._solve_again(captured, larger, mode)
        if own := next((s for s in self.schedules if captured.is_covered_by(s) and captured.has_model_of(s)), None):
            log.warning(
                "%s runs other kernels than its schedule was planned for (another attention mask, back-end flag or "
                "release). Planning again in its budget of %s.", captured.name, format_bytes(own.budget_bytes),
            )  # fmt: skip
            return self._solve_again(captured, own, mode, share=1)
        if self.loaded:
            raise _mismatch(captured, self.loaded)
        if self.schedules:
            known = any(map(captured.has_graph_of, self.schedules))
            why = "no schedule can be repaired for their shapes" if known else "the graph has changed"
            log.warning("Planning %s anew for the inputs %s: %s.", captured.name, shapes, why)
        if largest := self._of_largest(captured.inputs, mode):
            return self._solve_again(captured, largest, mode, share=1)
        return make_schedule(captured, self.options)

    def plan_safely(self, captured: CapturedCall, schedule: Schedule, mode: Hashable) -> None:
        """Adds a schedule that can run whatever the norms' scales are."""
        log.warning(
            "The steps of the solver %s divide by a norm's scale, which is near zero or on a GPU. Solving again in "
            "their budget. To avoid such steps, solve with without=['output-activated'].", schedule.solution.solver,
        )  # fmt: skip
        self.adopt(self._solve_again(captured, schedule, mode, share=1), mode)

    def _solve_again(
        self, captured: CapturedCall, schedule: Schedule, mode: Hashable, share: float = _AGAIN_SHARE
    ) -> Schedule:
        """Within the schedule's bytes, and in a share of the time limit."""
        settings = replace(self.options.settings, time_limit=self.options.settings.time_limit * share)
        budget = Budget("bytes", schedule.budget_bytes)
        captured = captured.releasing() if RELEASE in schedule.rewrites else captured
        try:
            return make_schedule(captured, replace(self.options, budget=budget, settings=settings))
        except BudgetTooSmall as error:
            is_bound = self.loaded or self._of_largest(captured.inputs, mode)
            if not is_bound and self.options.budget.kind in ("min", "low", "share"):
                log.warning("That is too little here. Working the budget out anew, as it is not given in bytes.")
            elif captured.has_graph_of(schedule):
                raise
            else:
                note = (
                    "This call takes other kernels than the schedule was planned for, as a padded batch or a changed "
                    "back-end flag does. Plan for such a call."
                )
                raise BudgetTooSmall(f"{note} {error}", error.smallest, error.status) from None
        return make_schedule(captured, self.options)


def planner_to_data(planner: Planner) -> dict[str, Any]:
    """What a saved model holds. A loaded schedule is the first. Of the user's own solver it holds only the name."""
    options = asdict(replace(planner.options, settings=replace(planner.options.settings, function=None)))
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "options": options,
        "schedules": [schedule_to_data(schedule) for schedule in planner.schedules],
        "is_loaded": planner.loaded is not None,
        "trusts_traces": planner.trusts_traces,
        "modes": {at: list(modes) for at, modes in planner._modes.items()},
        "account": planner.account and planner.account.to_data(),
    }


def planner_from_data(data: dict[str, Any]) -> Planner:
    Fields(data, "The saved model").check_format(_FORMAT, _VERSION)
    given, schedules = data["options"], [schedule_from_data(schedule) for schedule in data["schedules"]]
    options = Options(**given | {"budget": Budget(**given["budget"]), "settings": Settings(**given["settings"])})
    if data["is_loaded"]:
        options = replace(options, capture=schedules[0].capture)
    planner = Planner(options, schedules[0] if data["is_loaded"] else None)
    planner.schedules, planner._modes = schedules, {at: set(modes) for at, modes in data["modes"].items()}
    planner.trusts_traces = data.get("trusts_traces", False)
    planner.account = Account.from_data(data["account"]) if data.get("account") else None
    return planner


def covers(schedule: Schedule, inputs: tuple[InputSpec, ...]) -> bool:
    return len(schedule.inputs) == len(inputs) and all(map(InputSpec.covers, schedule.inputs, inputs))


def _kind(schedule: Schedule) -> tuple[Any, ...]:
    return schedule.fingerprint, schedule.weights_digest, schedule.device_type, RELEASE in schedule.rewrites


def _shapes(inputs: tuple[InputSpec, ...]) -> list[tuple[int, ...]]:
    return [spec.shape for spec in inputs]


def _mismatch(captured: CapturedCall, schedule: Schedule) -> CheckmateError:
    planned, given = (", ".join(map(str, inputs)) for inputs in (schedule.inputs, captured.inputs))
    if schedule.device_type != captured.graph.device.type:
        return CheckmateError(
            f"The schedule was planned for the device type {brief(schedule.device_type)}, and the model runs on "
            f"'{captured.graph.device.type}'. Move the model, or plan again on this device."
        )
    same_weights = schedule.weights_digest == captured.weights_digest
    if same_weights and not captured.is_covered_by(schedule):
        return CheckmateError(
            f"The schedule covers input shapes up to {planned}, and this call has {given}. "
            "Plan again for the largest shape, or pass a budget instead of a schedule."
        )
    cause = "another mode (train or eval, autocast, frozen layers)" if same_weights else "weights of other shapes"
    return CheckmateError(
        f"The schedule was planned for another model, or for {cause}: its graph is not that of this {captured.name}. "
        f"It is for {planned_for(schedule)}. Plan again for this model, or pass a budget instead."
    )
