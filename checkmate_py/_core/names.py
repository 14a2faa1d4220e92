"""A problem's ops and values in the user's words: by module and source line, and not as `mm_2`."""

import re
from collections.abc import Iterable

from .budget import format_bytes
from .problem import Op, Problem

NEW_GRADIENTS, OUTPUTS = "the new gradients", "the model's outputs and their gradients"

_COUNT = re.compile(r"_\d+(?=\.|$)")
_MOST_LISTED = 3
# How the tracer reached a model that a function calls. Stored schedules are matched by these paths, so they stay.
_WAY_TO_THE_MODEL = re.compile(r"^(?:.*\b__closure__\.\d+\.cell_contents|__import_\w+)\.?")


def short_name(op_name: str) -> str:
    """`convolution_backward.input` for `convolution_backward_12.input`. A live op's name begins with its module."""
    return _COUNT.sub("", op_name.rpartition("/")[2])


def module_name(path: str) -> str:
    """As in the model's `named_modules`."""
    return _WAY_TO_THE_MODEL.sub("", path)


def what_runs(op: Op) -> str:
    """An op that its problem does not describe is known only by its whole name."""
    if op.kind == "boundary":
        return "the start of backward"
    return short_name(op.name) if op.module or op.line or op.kind else op.name


def describe_op(op: Op) -> str:
    """Such as `mm in layers.3.mlp.up_proj (backward, modeling_llama.py:184)`."""
    details = ", ".join(filter(None, (op.kind if op.kind in ("forward", "backward") else "", op.line)))
    return what_runs(op) + _inside(op) + (f" ({details})" if details else "")


def _inside(op: Op) -> str:
    return f" in {name}" if (name := module_name(op.module)) else ""


class Names:
    """A problem whose ops have no `kind` keeps its own names for values."""

    def __init__(self, problem: Problem) -> None:
        self.sizes, self._results = problem.values, set(problem.results)
        self.maker = {value: op for op in reversed(problem.ops) for v in op.variants for value in v.outputs}

    def origin(self, value: str) -> Op:
        """The op that computed it. Another only hands an output over to the caller."""
        op = self.maker[value]
        first = op.variants[0]
        return (
            self.maker[first.inputs[0]] if op.kind == "forward" and first.family == "boundary" and first.inputs else op
        )

    def group_of(self, value: str) -> str | None:
        """What is held to the end is one of two things."""
        kind = self.maker[value].kind
        if value not in self._results or not kind:
            return None
        return NEW_GRADIENTS if kind == "backward" else OUTPUTS

    def results_in(self, group: str) -> list[str]:
        return [value for value in self._results if self.group_of(value) == group]

    def bytes_of(self, values: Iterable[str]) -> int:
        return sum(self.sizes[value] for value in values)

    def value(self, value: str) -> str:
        """Without its module and line."""
        op = self.maker[value]
        if not op.kind:
            return value
        if op.kind == "boundary":
            return OUTPUTS if value in self._results else "the gradient of an output"
        if op.kind == "backward":
            return f"a {'new ' * (value in self._results)}gradient from {what_runs(op)}"
        if op.kind == "intermediate":
            return "a packed tensor"
        return "an output of the model" if value in self._results else f"the result of {what_runs(op)}"

    def listed(self, values: Iterable[str]) -> str:
        """The largest, with their sizes. The new gradients count as one, and so do the outputs."""
        parts: dict[str, list[str]] = {}
        for value in sorted((value for value in values if self.sizes[value]), key=lambda value: -self.sizes[value]):
            parts.setdefault(self.group_of(value) or value, []).append(value)
        largest = sorted(parts.values(), key=lambda part: -self.bytes_of(part))
        texts = [self._part(part) for part in largest[:_MOST_LISTED]]
        if rest := largest[_MOST_LISTED:]:
            texts.append(f"{format_bytes(sum(map(self.bytes_of, rest)))} in {len(rest)} more")
        return joined(texts, " and ") or "nothing"

    def _part(self, values: list[str]) -> str:
        op, size = self.origin(values[0]), format_bytes(self.bytes_of(values))
        where = _inside(op) or (op.line and f" at {op.line}")
        if group := self.group_of(values[0]):
            return f"{group} ({size}{where and ', the largest made'}{where})"
        return f"{self.value(values[0])}{where} ({size})"


def joined(texts: list[str], last: str) -> str:
    return last.join(filter(None, (", ".join(texts[:-1]), *texts[-1:])))
