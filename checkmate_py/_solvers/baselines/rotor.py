"""Rotor on a graph: linearize it, measure each group, and run the dynamic program."""

import contextlib

import numpy as np

from ..._core.errors import CheckmateError
from ..chain import Chain, linearize
from ..clock import STEP_S, Clock, OutOfTime
from ..numbered import NOTHING, NumberedProblem, Plan
from ..plans import keep_all, most_steps, swap_variants
from ..task import Outcome, Task, solver
from .rotor_table import Costs, Table

MOST_GROUPS = 128  # the table is cubic in them, so a longer chain has neighbours merged
_MOST_CELLS = 10**8
_MEASURING_PLANS = 2  # measuring the groups takes as long as building so many plans
# The model holds a group's input and output throughout, which a real schedule need not. So the table reaches past
# the budget, and its schedules for these multiples of it are replayed too.
_REACH = (1.0, 1.02, 1.05, 1.1, 1.17, 1.25)


def _peak(numbered: NumberedProblem, steps: Plan, counted: set[int], kept_after: set[int]) -> tuple[int, set[int]]:
    """The peak of the `counted` values and workspaces over `steps`, and which of them are live before."""
    live, peak = kept_after & counted, 0
    held = numbered.bytes_of(live)
    for k in reversed(steps):
        variant = numbered.variants[k]
        inputs, outputs = counted.intersection(variant.inputs), counted.intersection(variant.outputs)
        held += numbered.bytes_of(inputs - live) - numbered.bytes_of(outputs & live)
        live -= outputs
        live |= inputs
        reused = numbered.sizes[variant.overwrites] if variant.overwrites in counted else 0
        peak = max(peak, held + numbered.bytes_of(outputs) + variant.workspace - reused)
    return peak, live


def _measure(chain: Chain) -> np.ndarray:
    """A row of `Costs` for each group, in bytes."""
    numbered, groups = chain.numbered, chain.groups
    order = [k for group in groups for k in group.forward] + [k for group in reversed(groups) for k in group.backward]
    eager = dict(zip(order, swap_variants(numbered, order), strict=True))
    flowing = {value for group in groups for k in group.backward for value in numbered.variants[k].outputs} - chain.kept
    rows, live = [], numbered.results & flowing
    for group in groups:
        forward, backward = ([eager[k] for k in part] for part in (group.forward, group.backward))
        own, saved, output = chain.made_by(group) - chain.kept, chain.saved(group), {group.output} - {NOTHING}
        backward_peak, live = _peak(numbered, backward, flowing | own, live)
        live -= own
        rows.append([
            numbered.time([k for k in forward if not numbered.once[numbered.variants[k].op]]),
            numbered.bytes_of(output & own), numbered.bytes_of(saved), numbered.bytes_of(live),
            _peak(numbered, forward, own, output)[0], _peak(numbered, forward, own, saved)[0], backward_peak,
        ])  # fmt: skip
    return np.array(rows, np.float64)


def _table(rows: np.ndarray, slot_bytes: float, slots: int, clock: Clock) -> Table:
    if len(rows) * (len(rows) + 1) // 2 * slots > _MOST_CELLS:
        raise CheckmateError(f"Rotor's table for {len(rows)} groups would be too large. Lower mem_slots.")
    # Sizes round up, so what fits in slots fits in bytes.
    memory = np.ceil(np.minimum(rows[:, 1:].T / slot_bytes, slots + 1) - 1e-9).astype(np.int64)
    return Table(Costs(rows[:, 0].copy(), *map(np.ascontiguousarray, memory)), slots, clock)


def _plan(chain: Chain, table: Table, slots: int, clock: Clock) -> Plan | None:
    if np.isinf(table.times[slots]):
        return None
    actions = list(table.actions(slots))
    length = sum(len(chain.groups[at].forward) for kind, at in actions if kind == "F")
    if length > most_steps(chain.numbered) or not clock.allows(STEP_S * (length + len(chain.numbered.of_op))):
        return None
    return chain.plan(actions)


def _floor(task: Task) -> Plan | None:
    """The first schedules in a table that reaches up to keeping everything."""
    chain = linearize(task.numbered, task.settings.common_nodes, MOST_GROUPS)
    if chain is None:
        return None
    plans, slots = [keep_all(task.numbered)], task.settings.mem_slots
    with contextlib.suppress(OutOfTime):
        task.check_plan(_MEASURING_PLANS)
        rows = _measure(chain)
        table = _table(rows, max(rows[:, 2].sum() + rows[:, 3:].max(), 1) / slots, slots, task.clock)
        feasible = np.flatnonzero(np.isfinite(table.times))
        picks = [int(feasible[at]) for at in (0, 1, 2, 4, 8, 16, 32) if at < len(feasible)]
        plans += [_plan(chain, table, pick, task.clock) for pick in picks]
    return task.best(plans)


@solver("rotor", _floor, direct=True)
def rotor(task: Task) -> Outcome:
    chain = linearize(task.numbered, task.settings.common_nodes, MOST_GROUPS)
    if chain is None:
        return Outcome(None)
    if task.fits(eager := keep_all(task.numbered)):
        return Outcome(eager, exhausted=True)
    room, slots = task.budget_bytes - task.numbered.bytes_of(chain.kept), task.settings.mem_slots
    if room <= 0:
        return Outcome(None)
    task.check_plan(_MEASURING_PLANS)
    table = _table(_measure(chain), room / slots, int(slots * _REACH[-1]), task.clock)
    plan = task.best([_plan(chain, table, int(slots * reach), task.clock) for reach in _REACH])
    return Outcome(plan, exhausted=bool(np.isfinite(table.times[slots])) and task.fits(plan))
