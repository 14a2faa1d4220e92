"""Limits that hold for every valid schedule, in any order and with any variants."""

from .numbered import NumberedProblem, remembered

_NO_OP, _SEVERAL = -1, -2


def first_run_variants(numbered: NumberedProblem, op: int) -> list[int]:
    """The variants that could be the op's first run: those that read nothing that only the op itself makes."""
    only_maker = _only_makers(numbered).__getitem__
    group = numbered.useful[op]
    return [k for k in group if {op, _NO_OP}.isdisjoint(map(only_maker, numbered.variants[k].inputs))]


@remembered
def _only_makers(numbered: NumberedProblem) -> list[int]:
    """For each value, the op that makes it."""
    makers = ({numbered.variants[k].op for k in producers} for producers in numbered.producers)
    return [_SEVERAL if len(ops) > 1 else ops.pop() if ops else _NO_OP for ops in makers]


def step_bytes(numbered: NumberedProblem, k: int) -> int:
    return numbered.bytes_of(numbered.variants[k].inputs) + numbered.variants[k].extra_bytes


@remembered
def least_peak(numbered: NumberedProblem) -> int:
    """Each op must fit on its own, and the results must fit together."""
    alone = (
        min((step_bytes(numbered, k) for k in first_run_variants(numbered, op)), default=0)
        for op, optional in enumerate(numbered.optional)
        if not optional
    )
    return max(numbered.bytes_of(numbered.results), max(alone, default=0))


@remembered
def least_time(numbered: NumberedProblem, budget_bytes: int) -> float:
    """Each op runs once, with its fastest variant that fits on its own."""
    return sum(
        min(
            (
                numbered.variants[k].time
                for k in first_run_variants(numbered, op)
                if step_bytes(numbered, k) <= budget_bytes
            ),
            default=0.0,
        )
        for op, optional in enumerate(numbered.optional)
        if not optional
    )
