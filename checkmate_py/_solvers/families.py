"""Takes families of variants, or recomputation, out of a problem."""

from collections.abc import Callable, Collection
from dataclasses import replace

from .._core.problem import Op, Problem, Variant

SWITCHES = (
    "in-place",
    "convolution",
    "output-activated",
    "intermediate",
    "saved-statistics",
    "shape-only",
    "compiled",
    "fold",
    "layout",
    "loss-head",
    "row-slices",
    "recompute",
)


def encodings(problem: Problem) -> set[str]:
    """The values that no required op makes with its first variant: masks, bits and the like."""
    usual = {value for op in problem.ops if not op.optional for value in op.variants[0].outputs}
    return set(problem.values) - usual


def _families(op: Op, variant: Variant, encoded: set[str] | None) -> set[str]:
    """With `encoded`, the problem names no families, and they are told by how a variant differs from the first."""
    families = {variant.family} | ({"in-place"} if variant.overwrites and variant.family != "boundary" else set())
    if encoded is None:
        return families
    if encoded.intersection(variant.inputs + variant.outputs):
        families.add("intermediate")
    elif set(variant.inputs) != set(op.variants[0].inputs):
        families.add("output-activated")
    effect = (variant.inputs, variant.outputs, variant.overwrites)
    if variant is not next(v for v in op.variants if (v.inputs, v.outputs, v.overwrites) == effect):
        families.add("convolution")
    return families


def switch_off(problem: Problem, names: Collection[str]) -> Problem:
    """A required op whose every variant is switched off keeps those that are least so."""
    if not names:
        return problem
    named = any(variant.family for op in problem.ops for variant in op.variants)
    encoded = None if named else encodings(problem)

    def allowed(op: Op) -> list[Variant]:
        faults = [len(_families(op, variant, encoded).intersection(names)) for variant in op.variants]
        return [v for v, count in zip(op.variants, faults, strict=True) if count == (0 if op.optional else min(faults))]

    problem = keep_variants(problem, allowed)
    return (
        replace(problem, ops=tuple(replace(op, once=True) for op in problem.ops)) if "recompute" in names else problem
    )


def keep_variants(problem: Problem, allowed: Callable[[Op], list[Variant]]) -> Problem:
    ops = (replace(op, variants=tuple(allowed(op))) for op in problem.ops)
    return replace(problem, ops=tuple(op for op in ops if op.variants))
