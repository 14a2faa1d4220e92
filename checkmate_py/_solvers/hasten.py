"""Makes results as early as the budget allows.

Time does not depend on the order, so the search leaves a weight's gradient wherever there was room. But hooks and
DDP want it soon.
"""

import numpy as np

from .index import Index, Plan


def hasten_results(index: Index, plan: Plan, budget_bytes: int) -> Plan:
    """Each step that makes only results moves up to the last use of its inputs, if that fits."""
    memory = np.array(index.memory(plan), np.int64)
    held = memory - [index.choices[c].extra_bytes for c in plan]  # before each step
    moved_in = np.zeros(len(plan), np.int64)  # the most that a step needs which was moved to just before this one
    last_read = {value: at for at, c in enumerate(plan) for value in index.choices[c].inputs}
    free_from: dict[int, int] = {}
    places = []
    for at, c in enumerate(plan):
        choice = index.choices[c]
        to = max((free_from.get(value, 0) for value in choice.inputs + choice.outputs), default=at)
        dying = [value for value in choice.inputs if last_read[value] == at and value not in index.results]
        growth = index.bytes_of(choice.outputs) - index.bytes_of(dying)
        movable = to < at and bool(choice.inputs) and index.once[choice.op] and index.results.issuperset(choice.outputs)
        if movable:
            passed = max(memory[to:at].max(), moved_in[to + 1 : at + 1].max()) + growth
            movable = max(passed, held[to] + choice.extra_bytes) <= budget_bytes
        if movable:
            moved_in[to] = max(moved_in[to], held[to] + choice.extra_bytes)
            memory[to:at] += growth
            moved_in[to + 1 : at + 1] += growth
            held[to : at + 1] += growth
        places.append((to, 0) if movable else (at, 1))
        free_from.update(dict.fromkeys(choice.inputs + choice.outputs, to if movable else at + 1))
    hastened = [plan[at] for at in sorted(range(len(plan)), key=places.__getitem__)]
    return hastened if index.is_valid(hastened) and index.peak(hastened) <= budget_bytes else plan
