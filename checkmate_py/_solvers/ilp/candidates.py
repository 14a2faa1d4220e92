"""A search space for the MILP is a list of steps that may run, in the order that they would."""

import random
from collections import defaultdict
from dataclasses import dataclass

from ..numbered import NOTHING, NumberedProblem, Plan


@dataclass(frozen=True)
class Candidate:
    """At most one of `variants` runs here; exactly one if `forced`. `start` is the warm start's, or NOTHING."""

    variants: tuple[int, ...]
    forced: bool = False
    start: int = NOTHING


def around(numbered: NumberedProblem, plan: Plan, size: int, rng: random.Random) -> list[Candidate]:
    """The plan with about `size` values set free: their steps may change or go, and new steps may remake them."""
    touching: dict[int, list[int]] = defaultdict(list)
    gaps = []
    for at, k in enumerate(plan):
        for value in numbered.variants[k].inputs:
            if numbered.sizes[value] and at - touching[value][-1] > 3:
                gaps.append((at, value))
        for value in numbered.variants[k].inputs + numbered.variants[k].outputs:
            touching[value].append(at)
    ops = [numbered.variants[k].op for k in plan]
    first_run = {op: at for at, op in reversed(list(enumerate(ops)))}
    repeats = [at for at, op in enumerate(ops) if numbered.optional[op] or first_run[op] != at]

    added: dict[int, list[int]] = defaultdict(list)
    loose = {value for at in _sample(rng, repeats, size) for value in numbered.variants[plan[at]].outputs}
    for at, value in _sample(rng, gaps, size):
        chain = _chain(numbered, value, depth=rng.randint(1, 4))
        added[at] += [op for op in chain if op not in added[at]]
        loose.update(v for op in chain for k in numbered.useful[op] for v in numbered.variants[k].outputs)
    free = {at for value in loose for at in touching[value]} | set(_sample(rng, list(range(len(plan))), size))

    candidates, droppable = [], set(repeats)
    for at, k in enumerate(plan):
        candidates += [Candidate(tuple(numbered.useful[op])) for op in sorted(added[at])]
        variants = tuple(sorted({k, *numbered.useful[ops[at]]})) if at in free else (k,)
        candidates.append(Candidate(variants, forced=at not in free or at not in droppable, start=k))
    return candidates


def _sample(rng: random.Random, items: list, count: int) -> list:
    return rng.sample(items, min(count, len(items)))


def _chain(numbered: NumberedProblem, value: int, depth: int) -> list[int]:
    """The ops that could remake `value` from what lies up to `depth` levels above it."""
    ops: set[int] = set()
    wanted = {value}
    for _ in range(depth):
        makers = [
            numbered.variants[k]
            for v in wanted
            for k in numbered.producers[v]
            if not numbered.once[numbered.variants[k].op]
        ]
        ops.update(variant.op for variant in makers)
        wanted = {v for variant in makers for v in variant.inputs if 8 * numbered.sizes[v] > numbered.sizes[value]}
    return sorted(ops)
