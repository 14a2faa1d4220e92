"""Finds the schedule for a captured step: one in use, one from the cache, or a new one."""

import logging
import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from . import _cache
from ._budget import Budget, format_bytes
from ._case import Case, one_at_a_time
from ._device import backend
from ._errors import BudgetTooSmall, CheckmateError, brief
from ._profile import machine, signature
from ._ranks import once_for_all
from ._schedule import Schedule, schedule_from_data, schedule_to_data
from ._search import Options, new_schedule

log = logging.getLogger("checkmate_py")

_REPAIR_SHARE = 0.25  # of the time limit: a smaller shape has room to spare
AUTO_MARGIN = 0.1
_OPTIMIZER_COPIES = 2  # Adam's two moments, which it allocates only after the first step


def make_schedule(case: Case, options: Options) -> Schedule:
    if options.budget.kind == "auto":
        options = replace(options, budget=Budget("bytes", _free_budget(case)))
    calls = [signature(node.calls[0]) for node in case.graph.nodes]
    identity = case.graph.fingerprint, calls, case.weights_digest, repr(case.inputs), repr(options)
    key, margin = _cache.digest(machine(case.graph.device), *identity), options.settings.margin

    def here() -> Any:
        with one_at_a_time, _cache.lock(_cache.digest(case.graph.fingerprint)):
            data = None if options.settings.write_model else _cache.read("schedules", key)
            if _usable(data, case, margin) is None:
                data = schedule_to_data(new_schedule(case, options))
                _cache.write("schedules", key, data)
        return data

    schedule = _usable(once_for_all(key, here), case, margin) or schedule_from_data(here())
    log.info("%s", schedule)
    return schedule


def _free_budget(case: Case) -> int:
    """Rounded down to five binary digits, so that a small change in free memory still finds the cached schedule."""
    trained = [item for item in case.arguments if isinstance(item, torch.nn.Parameter) and item.requires_grad]
    # With accumulation, an earlier step's gradients lie beside the new ones. Those that exist are not free memory.
    to_come = sum(weight.nbytes * (_OPTIMIZER_COPIES + (weight.grad is None)) for weight in trained)
    free = backend(case.graph.device).free_bytes() * (1 - AUTO_MARGIN) - to_come
    grain = 2 ** max(int(math.log2(max(free, 1))) - 4, 0)
    return max(int(free) // grain * grain, 1)


def _usable(data: Any, case: Case, margin: float) -> Schedule | None:
    try:
        schedule = schedule_from_data(data)
    except CheckmateError:
        return None
    return schedule if case.holds(schedule, margin) else None


class Planner:
    """The schedules of one model. Given `loaded`, it never plans for another model, mode or larger shape."""

    def __init__(self, options: Options, loaded: Schedule | None = None) -> None:
        self.options, self.loaded = options, loaded
        self.schedules = [loaded] if loaded else []
        self._modes: dict[int, set[Hashable]] = {}  # those in which each schedule, by its number, has served

    def copy(self) -> "Planner":
        twin = Planner(self.options, self.loaded)
        twin.schedules, twin._modes = list(self.schedules), {at: set(modes) for at, modes in self._modes.items()}
        return twin

    def schedule_for(self, case: Case, mode: Hashable) -> Schedule:
        """`mode` stands for all that changes the graph, but for the inputs."""
        schedule = self._find(case, mode)
        if all(schedule is not known for known in self.schedules):
            self.schedules.append(schedule)
        self._modes.setdefault(next(at for at, s in enumerate(self.schedules) if s is schedule), set()).add(mode)
        return schedule

    def _larger(self, case: Case, mode: Hashable) -> Schedule | None:
        """One for the same model at a larger shape. A size of one can take other ops, and keeps that budget."""
        alike = (s for at, s in enumerate(self.schedules) if mode in self._modes.get(at, ()) and case.is_covered_by(s))
        return next((s for s in alike if s.weights_digest == case.weights_digest and _shapes(s) != _shapes(case)), None)

    def _find(self, case: Case, mode: Hashable) -> Schedule:
        covering = [s for s in self.schedules if case.has_graph_of(s) and case.is_covered_by(s)]
        for schedule in reversed(covering):
            if case.holds(schedule, self.options.settings.margin):
                return schedule
        shapes = ", ".join(map(str, case.inputs))
        if covering:
            log.warning("The schedule does not hold for the inputs %s here. Solving again in its budget.", shapes)
            return self._repair(case, covering[0])
        if larger := self._larger(case, mode):
            log.warning("The inputs %s take other ops than the schedule's. Solving again in its budget.", shapes)
            return self._repair(case, larger)
        if own := next((s for s in self.schedules if case.is_covered_by(s) and case.has_model_of(s)), None):
            log.warning(
                "%s runs other kernels than its schedule was planned for (another attention mask, back-end flag or "
                "release). Planning again in its budget of %s.", case.name, format_bytes(own.budget_bytes),
            )  # fmt: skip
            return self._repair(case, own, share=1)
        if self.loaded:
            raise _mismatch(case, self.loaded)
        if self.schedules:
            known = any(map(case.has_graph_of, self.schedules))
            why = "no schedule covers their shapes" if known else "the graph has changed"
            log.warning("Planning %s anew for the inputs %s: %s.", case.name, shapes, why)
        return make_schedule(case, self.options)

    def _repair(self, case: Case, schedule: Schedule, share: float = _REPAIR_SHARE) -> Schedule:
        settings = replace(self.options.settings, time_limit=self.options.settings.time_limit * share)
        budget = Budget("bytes", schedule.budget_bytes)
        try:
            return make_schedule(case, replace(self.options, budget=budget, settings=settings))
        except BudgetTooSmall as error:
            if not self.loaded and self.options.budget.kind in ("min", "low", "share"):
                log.warning("That is too little here. Working the budget out anew, as it is not given in bytes.")
            elif case.has_graph_of(schedule):
                raise
            else:
                note = (
                    "This call takes other kernels than the schedule was planned for, as a padded batch or a changed "
                    "back-end flag does. Plan for such a call."
                )
                raise BudgetTooSmall(f"{note} {error}", error.smallest, error.status) from None
        return make_schedule(case, self.options)


def _shapes(owner: Case | Schedule) -> list[tuple[int, ...]]:
    return [spec.shape for spec in owner.inputs]


def _mismatch(case: Case, schedule: Schedule) -> CheckmateError:
    planned, given = (", ".join(map(str, inputs)) for inputs in (schedule.inputs, case.inputs))
    if schedule.device_type != case.graph.device.type:
        return CheckmateError(
            f"The schedule was planned for the device type {brief(schedule.device_type)}, and the model runs on "
            f"'{case.graph.device.type}'. Move the model, or plan again on this device."
        )
    same_weights = schedule.weights_digest == case.weights_digest
    if same_weights and not case.is_covered_by(schedule):
        return CheckmateError(
            f"The schedule covers input shapes up to {planned}, and this call has {given}. "
            "Plan again for the largest shape, or pass a budget instead of a schedule."
        )
    cause = "another mode (train or eval, autocast, frozen layers)" if same_weights else "weights of other shapes"
    return CheckmateError(
        f"The schedule was planned for another model ({brief(schedule.problem.name)}), or for {cause}: its "
        f"graph is not that of this {case.name}. Plan again for this model, or pass a budget instead."
    )
