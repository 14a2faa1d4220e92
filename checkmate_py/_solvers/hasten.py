"""Makes results as early as the budget allows.

Time does not depend on the order, so the search leaves a weight's gradient wherever there was room. But hooks and
DDP want it soon.
"""

import numpy as np

from .numbered import NumberedProblem, Plan


def hasten_results(numbered: NumberedProblem, plan: Plan, budget_bytes: int) -> Plan:
    """Each step that makes only results moves up to the last use of its inputs, if that fits."""
    memory = np.array(numbered.memory(plan), np.int64)
    held = memory - [numbered.variants[k].extra_bytes for k in plan]  # before each step
    moved_in = np.zeros(len(plan), np.int64)  # the most that a step needs which was moved to just before this one
    last_read = {value: at for at, k in enumerate(plan) for value in numbered.variants[k].inputs}
    free_from: dict[int, int] = {}
    places = []
    for at, k in enumerate(plan):
        variant = numbered.variants[k]
        to = max((free_from.get(value, 0) for value in variant.inputs + variant.outputs), default=at)
        dying = [value for value in variant.inputs if last_read[value] == at and value not in numbered.results]
        growth = numbered.bytes_of(variant.outputs) - numbered.bytes_of(dying)
        movable = (
            to < at
            and bool(variant.inputs)
            and numbered.once[variant.op]
            and numbered.results.issuperset(variant.outputs)
        )
        if movable:
            passed = max(memory[to:at].max(), moved_in[to + 1 : at + 1].max()) + growth
            movable = max(passed, held[to] + variant.extra_bytes) <= budget_bytes
        if movable:
            moved_in[to] = max(moved_in[to], held[to] + variant.extra_bytes)
            memory[to:at] += growth
            moved_in[to + 1 : at + 1] += growth
            held[to : at + 1] += growth
        places.append((to, 0) if movable else (at, 1))
        free_from.update(dict.fromkeys(variant.inputs + variant.outputs, to if movable else at + 1))
    hastened = [plan[at] for at in sorted(range(len(plan)), key=places.__getitem__)]
    return hastened if numbered.is_valid(hastened) and numbered.peak(hastened) <= budget_bytes else plan
