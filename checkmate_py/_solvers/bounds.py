"""Limits that hold for every valid schedule, in any order and with any variants."""

from .index import Index


def first_run_variants(index: Index, op: int) -> list[int]:
    """The variants that could be the op's first run: those that read nothing that only the op itself makes."""
    return [
        c
        for c in index.useful[op]
        if not any(all(index.choices[p].op == op for p in index.producers[v]) for v in index.choices[c].inputs)
    ]


def step_bytes(index: Index, c: int) -> int:
    return index.bytes_of(index.choices[c].inputs) + index.choices[c].extra_bytes


def least_peak(index: Index) -> int:
    """Each op must fit on its own, and the results must fit together."""
    alone = (
        min((step_bytes(index, c) for c in first_run_variants(index, op)), default=0)
        for op, optional in enumerate(index.optional)
        if not optional
    )
    return max(index.bytes_of(index.results), max(alone, default=0))


def least_time(index: Index, budget_bytes: int) -> float:
    """Each op runs once, with its fastest variant that fits on its own."""
    return sum(
        min(
            (index.choices[c].time for c in first_run_variants(index, op) if step_bytes(index, c) <= budget_bytes),
            default=0.0,
        )
        for op, optional in enumerate(index.optional)
        if not optional
    )
