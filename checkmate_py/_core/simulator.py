"""Replays steps against a problem. It is the source of every reported peak and time.

It follows buffers as an allocator would, and shares no code with the solvers' accounting.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from .errors import CheckmateError, InvalidSchedule, brief
from .problem import Problem, Step, Variant


class HasSteps(Protocol):
    """A Solution or a Schedule."""

    @property
    def steps(self) -> tuple[Step, ...]: ...


@dataclass
class Buffer:
    value: str
    first_step: int
    last_step: int


@dataclass(frozen=True)
class Replay:
    """What a schedule costs. `time` is in the problem's unit; `memory_bytes` and `times` have one entry a step."""

    peak_bytes: int
    time: float
    memory_bytes: tuple[int, ...] = field(repr=False)
    held_at_peak: tuple[str, ...] = field(repr=False)
    times: tuple[float, ...] = field(repr=False)

    @property
    def peak_step(self) -> int:
        return self.memory_bytes.index(self.peak_bytes)


def simulate(problem: Problem, steps: Iterable[Sequence[str]] | HasSteps) -> Replay:
    """The cost of `steps`: pairs of an op's and a variant's name, or a Solution or a Schedule, which has them.

    Raises a CheckmateError if they are not valid.
    """
    if not isinstance(problem, Problem):
        raise CheckmateError(
            f"Expected a Problem, found {brief(problem)}. Read a file with checkmate_py.load_problem, or pass a "
            "schedule's `.problem`."
        )
    variants = _look_up(problem, listed := read_steps(steps))
    buffers = _buffers(problem, listed, variants)
    change = [0] * (len(variants) + 1)
    for buffer in buffers:
        change[buffer.first_step] += problem.values[buffer.value]
        change[buffer.last_step + 1] -= problem.values[buffer.value]
    held, memory = 0, []
    for at, variant in enumerate(variants):
        held += change[at]
        reused = problem.values[variant.overwrites] if variant.overwrites else 0
        memory.append(held + variant.workspace - reused)
    peak = max(memory, default=0)
    at = memory.index(peak) if memory else 0
    at_peak = tuple(buffer.value for buffer in buffers if buffer.first_step <= at <= buffer.last_step)
    times = tuple(variant.time for variant in variants)
    return Replay(peak, sum(times), tuple(memory), at_peak, times)


def check_within(steps: Sequence[Step], replay: Replay, budget_bytes: int) -> None:
    if replay.peak_bytes > budget_bytes:
        at = first_step_over(replay, budget_bytes)
        raise InvalidSchedule(
            f"The steps need {replay.peak_bytes} bytes, over the budget of {budget_bytes}. "
            f"{describe_step(at, steps[at])} is the first that passes it."
        )


def first_step_over(replay: Replay, budget_bytes: int) -> int:
    return next(at for at, nbytes in enumerate(replay.memory_bytes) if nbytes > budget_bytes)


def describe_step(at: int, step: Sequence[str]) -> str:
    return f"Step {at} ({brief(step[0])}, {brief(step[1])})"


def read_steps(given: Any) -> tuple[Step, ...]:
    steps = getattr(given, "steps", given)
    if isinstance(steps, str | Mapping) or not isinstance(steps, Iterable):
        raise InvalidSchedule(f"Expected a Solution, a Schedule or a list of steps, found {brief(given)}.")
    return tuple(_read_step(at, step) for at, step in enumerate(steps))


def _read_step(at: int, step: Any) -> Step:
    try:
        op, variant = step
    except (TypeError, ValueError):
        op = variant = None
    if isinstance(op, str) and isinstance(variant, str) and not isinstance(step, (str, dict)):
        return op, variant
    raise InvalidSchedule(f"Step {at} must be an op's name and a variant's name, found {brief(step)}.")


def buffers_of(problem: Problem, steps: Iterable[Sequence[str]]) -> list[Buffer]:
    """One for each time that a value is made, in order."""
    listed = list(steps)
    return _buffers(problem, listed, _look_up(problem, listed))


def _look_up(problem: Problem, steps: Iterable[Sequence[str]]) -> list[Variant]:
    known = {(op.name, variant.name): variant for op in problem.ops for variant in op.variants}
    once = {op.name for op in problem.ops if op.once}
    variants, first_runs = [], dict[str, int]()
    for at, (name, variant_name) in enumerate(steps):
        if (name, variant_name) not in known:
            names = ", ".join(brief(variant) for op, variant in known if op == name)
            fault = f"Step {at}: there is no op {brief(name)} with a variant {brief(variant_name)}."
            raise InvalidSchedule(f"{fault} That op has: {names}." if names else fault)
        if first_runs.setdefault(name, at) != at and name in once:
            raise InvalidSchedule(f"Step {at}: op {brief(name)} may run only once, and ran at step {first_runs[name]}.")
        variants.append(known[name, variant_name])
    return variants


def _buffers(problem: Problem, steps: Sequence[Sequence[str]], variants: list[Variant]) -> list[Buffer]:
    buffers: list[Buffer] = []
    current: dict[str, Buffer] = {}
    for at, variant in enumerate(variants):
        for value in variant.inputs:
            if value not in current:
                gone = [before for before in range(at) if variants[before].overwrites == value]
                cause = f"was overwritten at step {gone[-1]}" if gone else "is not made yet"
                raise InvalidSchedule(f"{describe_step(at, steps[at])} reads {brief(value)}, which {cause}.")
            current[value].last_step = at
        if variant.overwrites:
            del current[variant.overwrites]
        for value in variant.outputs:
            current[value] = Buffer(value, at, at)
            buffers.append(current[value])
    ran = {step[0] for step in steps}
    for op in problem.ops:
        if not op.optional and op.name not in ran:
            raise InvalidSchedule(f"Op {brief(op.name)} never runs.")
    for value in problem.results:
        if value not in current:
            raise InvalidSchedule(f"The result {brief(value)} is not there at the end.")
        current[value].last_step = len(variants) - 1
    return buffers
