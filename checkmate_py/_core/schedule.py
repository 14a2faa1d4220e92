"""A solution together with what it was planned for, and its file format. See docs/formats.md."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from html import escape
from typing import Any

from .budget import format_bytes, format_seconds
from .errors import CheckmateError, InvalidSchedule, brief
from .fields import Fields, read_as
from .files import write_data
from .origin import LIVE as LIVE
from .origin import TRACE as TRACE
from .origin import InputSpec as InputSpec  # earlier releases pickled it under this name
from .origin import Origin, origin_from_data, origin_to_data
from .paths import PathLike, suffix_of
from .problem import Problem, Step, problem_from_data, problem_to_data
from .simulator import read_steps, simulate
from .solution import Solution, check_solution, solution_from_data, solution_to_data
from .total import Total, total_from_data, total_to_data

FORMAT = "checkmate-schedule"
VERSION = 2

_VERSIONS = {TRACE: 1, LIVE: 2}  # the oldest that can hold each, so that earlier releases read what they can run


@dataclass(frozen=True, repr=False)
class Schedule:
    """How one model's training step runs within a budget. Every figure is predicted from measured ops."""

    problem: Problem
    solution: Solution
    fingerprint: str
    weights_digest: str
    device_type: str
    inputs: tuple[InputSpec, ...]
    exact: bool
    reserve_bytes: int
    eager_peak_bytes: int
    eager_time_s: float
    rewrites: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    safe_steps: tuple[Step, ...] = ()  # run instead, if `steps` would divide by a norm's scale that is near zero
    drop_logits: bool = False
    arena: bool = False
    eager_memory: tuple[tuple[float, int], ...] = ()  # the time and the bytes of each of eager's steps
    capture: str = TRACE
    total: Total | None = None  # if it was planned for a limit on the whole run
    model: str = ""  # as it was named on the command line. It is only ever shown

    def __post_init__(self) -> None:
        """So that another solution of its problem can be run too."""
        origin = _origin_of(self)
        object.__setattr__(self, "problem", replace(self.problem, origin=origin if origin.fingerprint else None))
        object.__setattr__(self, "solution", replace(self.solution, problem=self.problem))

    @staticmethod
    def of(problem: Problem, solution: Solution, origin: Origin, **more: Any) -> "Schedule":
        return Schedule(problem, solution, **vars(origin), **more)

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.solution.steps

    @property
    def step_lists(self) -> tuple[tuple[Step, ...], ...]:
        """The steps and, if there are any, the safe steps."""
        return (self.steps, self.safe_steps) if self.safe_steps else (self.steps,)

    @property
    def budget_bytes(self) -> int:
        """The whole budget, the reserve included."""
        return self.solution.budget_bytes + self.reserve_bytes

    @property
    def peak_bytes(self) -> int:
        return self.solution.peak_bytes

    @property
    def time_s(self) -> float:
        return self.solution.time

    @property
    def recomputed(self) -> int:
        """How many steps repeat an op that has already run."""
        return len(self.steps) - len({op for op, _ in self.steps})

    def save(self, path: PathLike) -> None:
        """Write a .pkl or .json file, atomically."""
        check_schedule_name(path)
        check_schedule(self)
        write_data(path, schedule_to_data(self))

    def __repr__(self) -> str:
        return f"<Schedule for {self.problem.name!r}: {len(self.steps)} steps, peak {format_bytes(self.peak_bytes)}>"

    def __str__(self) -> str:
        title, rows = summary(self)
        return "\n".join([title, *(f"  {label:10}{text}" for label, text in rows.items())])

    def _repr_html_(self) -> str:
        title, rows = summary(self)
        cells = (
            f'<tr><th>{label}</th><td style="text-align:left">{escape(text)}</td></tr>' for label, text in rows.items()
        )
        return f"<table><caption>{escape(title)}</caption>{''.join(cells)}</table>"


def _origin_of(schedule: Schedule) -> Origin:
    return Origin(*(getattr(schedule, each.name) for each in fields(Origin)))


def planned_for(schedule: Schedule) -> str:
    """For an error's message."""
    kind, inputs = brief(schedule.problem.name), ", ".join(map(str, schedule.inputs))
    model = f"the model {brief(schedule.model, 200)}, of the class {kind}" if schedule.model else f"a model {kind}"
    return f"{model}, with {f'the inputs {inputs}' if inputs else 'no input tensors'}"


def load(path: PathLike) -> Schedule:
    """Read a schedule from a .pkl or .json file, and replay it. No code in the file is ever run."""
    return read_as(path, schedule_from_data)


def check_schedule(schedule: Schedule) -> None:
    check_solution(schedule.problem, schedule.solution)
    safe = schedule.safe_steps and simulate(schedule.problem, schedule.safe_steps)
    if safe and safe.peak_bytes > schedule.solution.budget_bytes:
        raise InvalidSchedule(f"The safe steps need {safe.peak_bytes} bytes, over the budget. Plan again.")


def check_schedule_name(path: PathLike) -> None:
    if suffix_of(path) not in (".pkl", ".json"):
        raise CheckmateError(f"Cannot tell the format of {path}. End the name in .pkl or .json.")


def schedule_to_data(schedule: Schedule) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": _VERSIONS[schedule.capture],
        **origin_to_data(_origin_of(schedule)),
        "safe_steps": [list(step) for step in schedule.safe_steps],
        **({"total": total_to_data(schedule.total)} if schedule.total else {}),
        **solution_to_data(schedule.solution),
        "problem": problem_to_data(schedule.problem),
    }


def schedule_from_data(data: Any) -> Schedule:
    if isinstance(data, list) or (isinstance(data, dict) and "steps" in data and "format" not in data):
        raise CheckmateError("It is not a schedule. If it lists steps, a command needs their problem as --problem.")
    given = Fields(data, "The schedule")
    given.check_format(FORMAT, VERSION)
    capture, version = given.text("capture", TRACE), given.count("version")
    if _VERSIONS.get(capture, VERSION + 1) > version:
        raise CheckmateError(f"A schedule of version {version} cannot have the capture {brief(capture)}.")
    schedule = Schedule.of(
        problem_from_data(given.get("problem")), solution_from_data(given), origin_from_data(given),
        safe_steps=read_steps(given.items("safe_steps", [])),
        total=total_from_data(given.get("total")) if "total" in data else None,
    )  # fmt: skip
    check_schedule(schedule)
    return schedule


def summary(schedule: Schedule) -> tuple[str, dict[str, str]]:
    solution = schedule.solution
    share = schedule.peak_bytes / (schedule.eager_peak_bytes or 1)
    overhead = schedule.time_s / schedule.eager_time_s - 1 if schedule.eager_time_s else 0
    reserve = f", of which {format_bytes(schedule.reserve_bytes)} is reserved" if schedule.reserve_bytes else ""
    beside = ", beside the weights' gradients" if "release" in schedule.rewrites else ""
    duration = format_seconds if schedule.fingerprint else "{:.6g}".format  # a problem may have any unit
    ending = solution.status + ", a stand-in plan" * solution.is_fallback
    rows = {
        "model": schedule.model if schedule.model.isprintable() else brief(schedule.model, 200),
        "capture": schedule.capture,
        "inputs": ", ".join(map(str, schedule.inputs)) or "none",
        "memory": f"{format_bytes(total.memory_bytes)} in all: {total}" if (total := schedule.total) else "",
        "budget": f"{format_bytes(schedule.budget_bytes)}{reserve}{beside}",
        "eager": f"peak {format_bytes(schedule.eager_peak_bytes)}, step {duration(schedule.eager_time_s)} (predicted)",
        "planned": f"peak {format_bytes(schedule.peak_bytes)}, step {duration(schedule.time_s)} (predicted)",
        "overhead": f"{overhead:+.1%} time for {share:.1%} of the memory",
        "bound": f"{duration(solution.lower_bound)}, a gap of {solution.gap:.1%} ({solution.solver}: {ending})",
        "changed": _changes(schedule),
        "results": "bit for bit as eager's" if schedule.exact else "as eager's, to rounding",
    }
    unknown = () if schedule.fingerprint else ("capture", "inputs", "results")
    title = " on ".join(filter(None, (schedule.problem.name, schedule.problem.device or schedule.device_type)))
    return f"Schedule for {title}", {label: text for label, text in rows.items() if text and label not in unknown}


def _changes(schedule: Schedule) -> str:
    variants = {(op.name, variant.name): variant for op in schedule.problem.ops for variant in op.variants}
    ran = [variants[step] for step in schedule.steps]
    in_place = sum(1 for v in ran if v.overwrites and v.family != "boundary")
    families = Counter(v.family for v in ran if v.family not in ("", "boundary", "in-place", "fuse"))
    text = f"{schedule.recomputed} of {len(ran)} steps recompute, {in_place} run in place"
    if families:
        text += "; other variants: " + ", ".join(f"{count} {family}" for family, count in families.most_common())
    if "fold" in schedule.rewrites:
        text += "; norms are folded"
    if "layout" in schedule.rewrites:
        text += f"; {len(schedule.rewrites['layout'])} ops are channels-last"
    if "fuse" in schedule.rewrites:
        text += f"; {len(schedule.rewrites['fuse'])} ops are fused"
    return text
