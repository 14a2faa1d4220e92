"""The problem that solvers see: values, ops and their variants, as plain data. See docs/formats.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import networkx as nx

from .budget import MAX_BYTES
from .errors import CheckmateError, brief
from .fields import Fields, read_as
from .files import write_data
from .origin import Origin, origin_from_data, origin_to_data
from .paths import PathLike

FORMAT = "checkmate-problem"
VERSION = 1
MAX_OPS = 200_000

_ORIGIN = "checkmate_origin"  # a key that no hand-written file has by chance

Step = tuple[str, str]
"""An op's name, and the name of the variant that runs."""


@dataclass(frozen=True)
class Variant:
    """One way to run an op. `time` is in the problem's own unit, `workspace` in bytes."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    time: float
    workspace: int = 0
    overwrites: str | None = None
    family: str = ""


@dataclass(frozen=True)
class Op:
    """`kind`, `module` and `line` ("model.py:184") describe the op to people; they never decide what is valid."""

    name: str
    variants: tuple[Variant, ...]
    once: bool = False
    optional: bool = False
    kind: str = ""
    module: str = ""
    line: str = ""


@dataclass(frozen=True, repr=False)
class Problem:
    """A training step with its measured costs. `values` gives each buffer's size in bytes.

    `eager_peak_bytes` is what a budget such as "40%" is a share of, or 0 if that is the peak of the ops as they are
    listed. With an `origin`, a solution can be run on the model.
    """

    name: str
    values: Mapping[str, int]
    results: tuple[str, ...]
    ops: tuple[Op, ...]
    device: str = ""
    eager_peak_bytes: int = 0
    origin: Origin | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"<Problem {self.name!r}: {len(self.ops)} ops, {len(self.values)} values>"

    def save(self, path: PathLike) -> None:
        """Write the problem as JSON, atomically."""
        write_data(path, problem_to_data(self) | ({_ORIGIN: origin_to_data(self.origin)} if self.origin else {}))


def load_problem(path: PathLike) -> Problem:
    """Read and check a problem file."""
    return read_as(path, problem_from_data)


def problem_to_data(problem: Problem) -> dict[str, Any]:
    """Without its origin."""

    def given(**fields: Any) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if value}

    def variant(v: Variant) -> dict[str, Any]:
        data = {"name": v.name, "inputs": list(v.inputs), "outputs": list(v.outputs), "time": v.time}
        return data | given(workspace=v.workspace, overwrites=v.overwrites, family=v.family)

    ops = [
        {"name": op.name, "variants": [variant(v) for v in op.variants]}
        | given(once=op.once, optional=op.optional, kind=op.kind, module=op.module, line=op.line)
        for op in problem.ops
    ]
    head = {"format": FORMAT, "version": VERSION, "name": problem.name}
    head |= given(device=problem.device, eager_peak=problem.eager_peak_bytes)
    return head | {"values": dict(problem.values), "results": list(problem.results), "ops": ops}


def problem_from_data(data: Any) -> Problem:
    fields = Fields(data, "The problem")
    fields.check_format(FORMAT, VERSION)
    listed = fields.items("ops")
    if len(listed) > MAX_OPS:
        raise CheckmateError(f"The problem has {len(listed):,} ops, past the limit of {MAX_OPS:,}. Split the model.")
    sizes = Fields(fields.get("values"), "'values'")
    values = {name: sizes.count(name) for name in sizes.data}
    ops = tuple(_op_from_data(op, at, values) for at, op in enumerate(listed))
    name, results, device = fields.text("name", ""), fields.names("results", []), fields.text("device", "")
    origin = origin_from_data(Fields(data[_ORIGIN], brief(_ORIGIN))) if data.get(_ORIGIN) else None
    problem = Problem(name, values, results, ops, device, fields.count("eager_peak", 0), origin)
    _check_unique([op.name for op in ops], "The problem has two ops")
    if sum(values.values()) > MAX_BYTES:
        raise CheckmateError("The values add up to more than 2**60 bytes. Are their sizes in bytes?")
    _check_order(problem)
    return problem


def _op_from_data(data: Any, at: int, values: Mapping[str, int]) -> Op:
    fields = Fields(data, f"Op number {at}")
    name = fields.text("name")
    fields.where = f"Op {brief(name)}"
    variants = tuple(_variant_from_data(v, fields.where, values) for v in fields.items("variants"))
    if not variants:
        raise CheckmateError(f"{fields.where} has no variants. Give it at least one.")
    _check_unique([v.name for v in variants], f"{fields.where} has two variants")
    line = fields.get("line", "")  # earlier releases ignored this key, whatever it held
    described = fields.text("kind", ""), fields.text("module", ""), line if isinstance(line, str) else ""
    return Op(name, variants, fields.flag("once"), fields.flag("optional"), *described)


def _variant_from_data(data: Any, op: str, values: Mapping[str, int]) -> Variant:
    fields = Fields(data, f"{op}: a variant")
    name = fields.text("name")
    where = fields.where = f"{op}, variant {brief(name)}"
    inputs, outputs = fields.names("inputs"), fields.names("outputs")
    for value in inputs + outputs:
        if value not in values:
            raise CheckmateError(f"{where} names {brief(value)}, which is not listed in 'values'.")
    if both := set(inputs) & set(outputs):
        raise CheckmateError(f"{where} is a cycle: it reads its own output {brief(min(both))}. Use 'overwrites'.")
    old = fields.text("overwrites", "") or None
    if old and not (old in inputs and any(values[new] == values[old] for new in outputs)):
        raise CheckmateError(f"{where} overwrites {brief(old)}, which is not an input of an output's size.")
    time, workspace = fields.figure("time"), fields.count("workspace", 0)
    return Variant(name, inputs, outputs, time, workspace, old, fields.text("family", ""))


def _check_unique(names: list[str], fault: str) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise CheckmateError(f"{fault} named {brief(name)}. Rename one.")
        seen.add(name)


def _check_order(problem: Problem) -> None:
    """Each op needs a variant that earlier ops can feed. Others may read later values, as a recomputation does."""
    made: set[str] = set()
    for op in problem.ops:
        ready = [v for v in op.variants if made.issuperset(v.inputs)]
        if not ready:
            raise CheckmateError(_why_stuck(problem, op, made))
        made.update(value for v in ready for value in v.outputs)
    made.update(value for op in problem.ops for v in op.variants for value in v.outputs)
    if missing := [value for value in problem.results if value not in made]:
        raise CheckmateError(f"No op makes the result {brief(missing[0])}.")


def _why_stuck(problem: Problem, stuck: Op, made: set[str]) -> str:
    needs = nx.DiGraph()
    for op in problem.ops:
        for v in op.variants:
            needs.add_edges_from((("op", op.name), ("value", value)) for value in v.inputs if value not in made)
            needs.add_edges_from((("value", value), ("op", op.name)) for value in v.outputs if value not in made)
    try:
        cycle = [brief(name) for (kind, name), _ in nx.find_cycle(needs, ("op", stuck.name)) if kind == "op"]
    except nx.NetworkXNoCycle:
        value = next(value for value in stuck.variants[0].inputs if value not in made)
        late = needs.out_degree(("value", value))
        cause = "only a later op makes. List the ops in a valid order" if late else "no op makes"
        return f"Op {brief(stuck.name)} reads {brief(value)}, which {cause}."
    return f"The graph is cyclic: {' needs '.join([*cycle[:8], cycle[0]])}. Break the cycle."
