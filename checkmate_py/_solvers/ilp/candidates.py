"""A search space for the program is a list of steps that may run, in the order that they would."""

import random
from collections import defaultdict
from dataclasses import dataclass

from ..index import NOTHING, Index, Plan


@dataclass(frozen=True)
class Candidate:
    """At most one of `choices` runs here; exactly one if `forced`. `start` is the warm start's, or NOTHING."""

    choices: tuple[int, ...]
    forced: bool = False
    start: int = NOTHING


def around(index: Index, plan: Plan, size: int, rng: random.Random) -> list[Candidate]:
    """The plan with about `size` values set free: their steps may change or go, and new steps may remake them."""
    touching: dict[int, list[int]] = defaultdict(list)
    gaps = []
    for at, c in enumerate(plan):
        for value in index.choices[c].inputs:
            if index.sizes[value] and at - touching[value][-1] > 3:
                gaps.append((at, value))
        for value in index.choices[c].inputs + index.choices[c].outputs:
            touching[value].append(at)
    ops = [index.choices[c].op for c in plan]
    first_run = {op: at for at, op in reversed(list(enumerate(ops)))}
    repeats = [at for at, op in enumerate(ops) if index.optional[op] or first_run[op] != at]

    added: dict[int, list[int]] = defaultdict(list)
    loose = {value for at in _sample(rng, repeats, size) for value in index.choices[plan[at]].outputs}
    for at, value in _sample(rng, gaps, size):
        chain = _chain(index, value, depth=rng.randint(1, 4))
        added[at] += [op for op in chain if op not in added[at]]
        loose.update(v for op in chain for c in index.useful[op] for v in index.choices[c].outputs)
    free = {at for value in loose for at in touching[value]} | set(_sample(rng, list(range(len(plan))), size))

    candidates, droppable = [], set(repeats)
    for at, c in enumerate(plan):
        candidates += [Candidate(tuple(index.useful[op])) for op in sorted(added[at])]
        choices = tuple(sorted({c, *index.useful[ops[at]]})) if at in free else (c,)
        candidates.append(Candidate(choices, forced=at not in free or at not in droppable, start=c))
    return candidates


def _sample(rng: random.Random, items: list, count: int) -> list:
    return rng.sample(items, min(count, len(items)))


def _chain(index: Index, value: int, depth: int) -> list[int]:
    """The ops that could remake `value` from what lies up to `depth` levels above it."""
    ops: set[int] = set()
    wanted = {value}
    for _ in range(depth):
        makers = [index.choices[c] for v in wanted for c in index.producers[v] if not index.once[index.choices[c].op]]
        ops.update(choice.op for choice in makers)
        wanted = {v for choice in makers for v in choice.inputs if 8 * index.sizes[v] > index.sizes[value]}
    return sorted(ops)
