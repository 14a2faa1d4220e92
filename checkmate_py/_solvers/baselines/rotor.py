"""Rotor on a graph: linearize it, measure each group, and run the dynamic program."""

import numpy as np

from ..._errors import CheckmateError
from ..chain import Chain, linearize
from ..index import NOTHING, Index, Plan
from ..plans import keep_all, most_steps, swap_variants
from ..task import Outcome, Task, solver
from .rotor_table import Costs, Table

MOST_GROUPS = 128  # the program is cubic in them, so a longer chain has neighbours merged
_MOST_CELLS = 10**8
# The model holds a group's input and output throughout, which a real schedule need not. So the table reaches past
# the budget, and its schedules for these multiples of it are replayed too.
_REACH = (1.0, 1.02, 1.05, 1.1, 1.17, 1.25)


def _peak(index: Index, steps: Plan, counted: set[int], kept_after: set[int]) -> tuple[int, set[int]]:
    """The peak of the `counted` values and workspaces over `steps`, and which of them are live before."""
    live, peak = kept_after & counted, 0
    held = index.bytes_of(live)
    for c in reversed(steps):
        choice = index.choices[c]
        inputs, outputs = counted.intersection(choice.inputs), counted.intersection(choice.outputs)
        held += index.bytes_of(inputs - live) - index.bytes_of(outputs & live)
        live = live - outputs | inputs
        reused = index.sizes[choice.overwrites] if choice.overwrites in counted else 0
        peak = max(peak, held + index.bytes_of(outputs) + choice.workspace - reused)
    return peak, live


def _measure(chain: Chain) -> np.ndarray:
    """A row of `Costs` for each group, in bytes."""
    index, groups = chain.index, chain.groups
    order = [c for group in groups for c in group.forward] + [c for group in reversed(groups) for c in group.backward]
    eager = dict(zip(order, swap_variants(index, order), strict=True))
    flowing = {value for group in groups for c in group.backward for value in index.choices[c].outputs} - chain.kept
    rows, live = [], index.results & flowing
    for group in groups:
        forward, backward = ([eager[c] for c in part] for part in (group.forward, group.backward))
        own, saved, output = chain.made_by(group) - chain.kept, chain.saved(group), {group.output} - {NOTHING}
        backward_peak, live = _peak(index, backward, flowing | own, live)
        live -= own
        rows.append([
            index.time([c for c in forward if not index.once[index.choices[c].op]]),
            index.bytes_of(output & own), index.bytes_of(saved), index.bytes_of(live),
            _peak(index, forward, own, output)[0], _peak(index, forward, own, saved)[0], backward_peak,
        ])  # fmt: skip
    return np.array(rows, np.float64)


def _table(rows: np.ndarray, slot_bytes: float, slots: int) -> Table:
    if len(rows) * (len(rows) + 1) // 2 * slots > _MOST_CELLS:
        raise CheckmateError(f"Rotor's table for {len(rows)} groups would be too large. Lower mem_slots.")
    # Sizes round up, so what fits in slots fits in bytes.
    memory = np.ceil(np.minimum(rows[:, 1:].T / slot_bytes, slots + 1) - 1e-9).astype(np.int64)
    return Table(Costs(rows[:, 0].copy(), *map(np.ascontiguousarray, memory)), slots)


def _plan(chain: Chain, table: Table, slots: int) -> Plan | None:
    if np.isinf(table.times[slots]):
        return None
    actions = list(table.actions(slots))
    length = sum(len(chain.groups[at].forward) for kind, at in actions if kind == "F")
    return chain.plan(actions) if length <= most_steps(chain.index) else None


def _floor(task: Task) -> Plan | None:
    """The first schedules in a table that reaches up to keeping everything."""
    chain = linearize(task.index, task.settings.common_nodes, MOST_GROUPS)
    if chain is None:
        return None
    rows, slots = _measure(chain), task.settings.mem_slots
    table = _table(rows, max(rows[:, 2].sum() + rows[:, 3:].max(), 1) / slots, slots)
    feasible = np.flatnonzero(np.isfinite(table.times))
    picks = [int(feasible[at]) for at in (0, 1, 2, 4, 8, 16, 32) if at < len(feasible)]
    return task.best([keep_all(task.index), *(_plan(chain, table, slots) for slots in picks)])


@solver("rotor", _floor, direct=True)
def rotor(task: Task) -> Outcome:
    chain = linearize(task.index, task.settings.common_nodes, MOST_GROUPS)
    if chain is None:
        return Outcome(None)
    if task.fits(eager := keep_all(task.index)):
        return Outcome(eager, exhausted=True)
    room, slots = task.budget_bytes - task.index.bytes_of(chain.kept), task.settings.mem_slots
    if room <= 0:
        return Outcome(None)
    table = _table(_measure(chain), room / slots, int(slots * _REACH[-1]))
    plan = task.best([_plan(chain, table, int(slots * reach)) for reach in _REACH])
    return Outcome(plan, exhausted=bool(np.isfinite(table.times[slots])) and task.fits(plan))
