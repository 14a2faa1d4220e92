"""Limits that hold for every valid schedule, in any order and with any variants."""

from .numbered import NumberedProblem


def first_run_variants(numbered: NumberedProblem, op: int) -> list[int]:
    """The variants that could be the op's first run: those that read nothing that only the op itself makes."""
    return [
        k
        for k in numbered.useful[op]
        if not any(
            all(numbered.variants[p].op == op for p in numbered.producers[v]) for v in numbered.variants[k].inputs
        )
    ]


def step_bytes(numbered: NumberedProblem, k: int) -> int:
    return numbered.bytes_of(numbered.variants[k].inputs) + numbered.variants[k].extra_bytes


def least_peak(numbered: NumberedProblem) -> int:
    """Each op must fit on its own, and the results must fit together."""
    alone = (
        min((step_bytes(numbered, k) for k in first_run_variants(numbered, op)), default=0)
        for op, optional in enumerate(numbered.optional)
        if not optional
    )
    return max(numbered.bytes_of(numbered.results), max(alone, default=0))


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
